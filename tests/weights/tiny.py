"""Tiny models with noisy weights, ours and transformers'."""

import json
import os

import torch

from lm_modules import RWKV, HuggingFaceLM, LLaMA, NanoGPT, Qwen35
from lm_modules.models.conversion import count_blocks, renamed
from lm_modules.models.llama.convert import LIT_LLAMA_NAMES, interleave
from lm_modules.models.nanogpt.convert import NAMES as NANOGPT_NAMES

VOCAB = 41
CHARS = "\n abcdefghijklmnopqrstuvwxyz0123456789é.😀"
TEXT = "Où est le café? It's 12345 o'clock,  naïve señor.\n\n東京へ行きます 😀👍🏽\t<b>a\\n</b> I'LL pay 2024.\r\nEnd"
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<over>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
TOKENS = torch.randint(VOCAB, (2, 19), generator=torch.Generator().manual_seed(0))
OLD_COMMIT, NEW_COMMIT = "a" * 40, "b" * 40
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
OWN_CODE = """
import pathlib
from transformers import GPTJConfig, GPTJForCausalLM
pathlib.Path({marker!r}).touch()
class OwnConfig(GPTJConfig):
    model_type = "own"
class OwnModel(GPTJForCausalLM):
    config_class = OwnConfig
"""

_SHAPE = {"num_hidden_layers": 2, "hidden_size": 32}
_ATTENTION = {**_SHAPE, "num_attention_heads": 4, "max_position_embeddings": 32}
CONFIGS = {
    "llama": {**_ATTENTION, "num_key_value_heads": 2, "intermediate_size": 48},
    "mistral": {**_ATTENTION, "num_key_value_heads": 2, "intermediate_size": 48, "sliding_window": 5},
    "qwen2": {**_ATTENTION, "num_key_value_heads": 2, "intermediate_size": 48},
    "qwen3": {**_ATTENTION, "num_key_value_heads": 2, "intermediate_size": 48, "head_dim": 12},
    "gpt2": {"n_layer": 2, "n_embd": 32, "n_head": 4, "n_positions": 32},
    "gptj": {"n_layer": 2, "n_embd": 32, "n_head": 4, "n_positions": 32, "rotary_dim": 4},
    "rwkv": _SHAPE,
    "mixtral": {**_ATTENTION, "num_key_value_heads": 2, "intermediate_size": 16, "num_local_experts": 3},
    "gemma2": {**_ATTENTION, "num_key_value_heads": 2, "head_dim": 8, "intermediate_size": 16, "sliding_window": 4},
    "gpt_neox": {**_ATTENTION, "intermediate_size": 16},
    "mamba": {**_SHAPE, "state_size": 4},
    "openai-gpt": {"n_layer": 2, "n_embd": 32, "n_head": 4, "n_positions": 32},
}


def config_of(kind, **changes):
    no_tokens = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    return {"model_type": kind, "vocab_size": VOCAB, **no_tokens, **CONFIGS[kind], **changes}


def noisy(model):
    """Fresh weights hide mistakes: biases are 0, norms are 1, and attention is nearly uniform."""
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.15 * torch.randn(weight.shape, generator=generator)
    return model.eval()


def theirs(kind, **changes):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    return noisy(AutoModelForCausalLM.from_config(AutoConfig.for_model(**config_of(kind, **changes))))


def ours(kind, **changes):
    """`kind` is rwkv, llama, qwen35, nanogpt, or hf- and one of CONFIGS."""
    torch.manual_seed(0)
    shared = {"vocab_size": VOCAB, "ctx_len": 32}
    if kind.startswith("hf-"):
        model = HuggingFaceLM(config_of(kind.removeprefix("hf-")), **shared | changes)
    else:
        own = {"llama": {"n_kv_head": 2, "n_ffn": 48}}.get(kind, {})
        model_class = {"rwkv": RWKV, "llama": LLaMA, "qwen35": Qwen35, "nanogpt": NanoGPT}[kind]
        model = model_class(**{"n_layer": 2, "n_embd": 32} | shared | own | changes)
    model.tokenizer_record = {"kind": "char", "chars": CHARS}
    return noisy(model)


def bpe(special=("<s>", "</s>", "<turn>", "<over>"), pre_tokenizer=None, **model):
    """A byte-level `tokenizers.Tokenizer` of 330 ids that starts a text with its first special token."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

    backend = Tokenizer(models.BPE(**model))
    backend.pre_tokenizer = pre_tokenizer or pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=330, special_tokens=list(special), initial_alphabet=alphabet)
    backend.train_from_iterator([TEXT], trainer)
    backend.post_processor = processors.TemplateProcessing([special[0], "$A"], special_tokens=[(special[0], 0)])
    return backend


def bpe_record(backend=None, **config):
    return {"kind": "huggingface", "json": (backend or bpe()).to_str(), "config": config}


def to_lit_llama(tensors, n_head):
    """The tensors of a LLaMA without grouped queries or a tied head, as lit-llama stores them."""
    theirs = dict(tensors)
    for index in range(count_blocks(tensors)):
        query, key, value = (theirs.pop(f"blocks.{index}.att.{part}.weight") for part in ("query", "key", "value"))
        theirs[f"blocks.{index}.att.qkv.weight"] = torch.cat(
            [interleave(query, n_head), interleave(key, n_head), value]
        )
    return renamed(theirs, LIT_LLAMA_NAMES)


def to_nanogpt(tensors):
    """The tensors of a NanoGPT, as nanoGPT stores them."""
    return renamed(tensors, NANOGPT_NAMES) | {"lm_head.weight": tensors["head.weight"]}


def save_checkpoint(model, path):
    """What a Trainer saves, without the optimiser."""
    checkpoint = {"state_dict": model.state_dict()}
    model.on_save_checkpoint(checkpoint)
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(checkpoint, path)
    return path


@torch.no_grad()
def logits(model, tokens=TOKENS):
    output = model(tokens)
    return getattr(output, "logits", output)


def assert_same_logits(first, second, tokens=TOKENS, atol=1e-4):
    torch.testing.assert_close(logits(first, tokens), logits(second, tokens), atol=atol, rtol=0)


def assert_same_gradients(model, reference, to_theirs):
    """`to_theirs` maps the network's tensors to the names and layout of transformers' `reference`."""
    inputs, targets = TOKENS[:, :-1], TOKENS[:, 1:]
    model.training_step((inputs, targets), 0).backward()
    torch.nn.functional.cross_entropy(reference(inputs).logits.transpose(1, 2), targets).backward()
    gradients = to_theirs({name: weight.grad for name, weight in model.network.named_parameters()})
    for name, weight in reference.named_parameters():
        assert (gradients[name] - weight.grad).norm() <= 1e-4 * weight.grad.norm(), name


@torch.no_grad()
def assert_continues(model):
    """One pass, chunks and single tokens agree."""
    whole = model(TOKENS)
    for sizes in ([7, 1, 2, 9], 1):
        state = model.new_state()
        pieces = [model(chunk, state) for chunk in TOKENS.split(sizes, 1)]
        torch.testing.assert_close(torch.cat(pieces, 1), whole, atol=1e-4, rtol=0)
        assert state.position == TOKENS.shape[1]


def edit_config(folder, without=(), **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: x for key, x in config.items() if key not in without}))


def give_own_code(folder, marker=os.devnull):
    """Make a gptj folder that of a model with code of its own, which touches the file `marker` when it runs."""
    (folder / "own.py").write_text(OWN_CODE.format(marker=str(marker)))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    edit_config(folder, model_type="own", auto_map=classes)
