"""Tiny models with a tokenizer, prompts of unequal length, and rewards that differ within a group."""

import json

import torch

from lm_modules import HuggingFaceLM, TokenData
from lm_modules.data.tokenizers import from_record
from lm_modules.data.tokenizers.choice import WeightsVocabulary
from tests.models.tiny import NETWORKS, noisy
from tests.weights.tiny import save_checkpoint

LETTERS = "abcdefghijklmnopqrstuv"
VOCAB = len(LETTERS) + 1
_SIZE = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
_SIZE |= {"num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
WRAPPED = {
    "gemma": {"model_type": "gemma2", "head_dim": 16, "sliding_window": 4, "final_logit_softcapping": 2.0} | _SIZE,
    "gpt2": {"model_type": "gpt2", "n_layer": 2, "n_embd": 32, "n_head": 2, "n_positions": 64, "eos_token_id": 0},
    "mamba": {"model_type": "mamba", "num_hidden_layers": 2, "hidden_size": 16, "state_size": 4},
}
VARIANTS = {
    "head_qk": ("rwkv4", {"head_qk": 8}),
    "chunks": ("rwkv7", {"chunk_len": 3}),
    "state": ("rwkv7", {"state_tuning": True}),
    "lora": ("llama", {"lora_rank": 2, "lora_tokens": [1, 2], "tie_head": True}),
    "qlora": ("llama", {"lora_rank": 2, "frozen_dtype": "nf4", "grad_cp": True}),
    "grad_cp": ("qwen35", {"grad_cp": True}),
    "wrapped-grad_cp": ("gemma", {"grad_cp": True, "lora_rank": 2}),
}
NAMES = [*NETWORKS, *WRAPPED, *VARIANTS]


def tokenizer():
    """An id for each letter, and the last for EOS."""
    return from_record({"kind": "char", "chars": LETTERS}).with_tokens(["<end>"]).with_chat(end_token="<end>")


def make(name, **settings):
    name, own = VARIANTS.get(name, (name, {}))
    settings = own | settings
    if name in WRAPPED:
        torch.manual_seed(0)
        model = HuggingFaceLM(config=WRAPPED[name], vocab_size=VOCAB, ctx_len=64, **settings)
        for weight in model.parameters():
            weight.data += 0.1 * torch.randn_like(weight)
    else:
        model = noisy(name, **settings)
    model.tokenizer_record = tokenizer().record()
    return model


def save(name, path, **settings):
    save_checkpoint(make(name, **settings), path)
    return path


def write_prompts(path, count=40):
    records = []
    for number in range(count):
        prompt = "".join(LETTERS[(number * step + number // 22) % 22] for step in range(1, 2 + number % 6))
        records.append({"prompt": prompt, "answer": LETTERS[number % 5] * (1 + number % 3), "number": number})
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def data_of(path, **settings):
    arguments = {"path": path, "ctx_len": 16, "micro_bsz": 2, "prompts": True, "seed": 0} | settings
    return TokenData.for_command(arguments, weights=WeightsVocabulary(tokenizer().record(), VOCAB))


def early_letters(completions, **_):
    return [sum(letter < "h" for letter in text) for text in completions]


def even_records(completions, number, **_):
    """It applies to every other record."""
    return [None if own % 2 else len(text) / 4 for text, own in zip(completions, number, strict=True)]
