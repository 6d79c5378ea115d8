"""GGUF files, in the real llama.cpp."""

import base64
import io
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from lm_modules.data.examples.chat import Chat
from lm_modules.data.tokenizers import from_record, open_tokenizer
from lm_modules.data.tokenizers.builtin import PLAIN_CHAT, RWKV_CHAT
from tests.conftest import missing
from tests.harness import cli, loader, quiet_trainer, shifted
from tests.weights import tiny

QWEN = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
QWEN35 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
HYBRID = {"n_embd": 64, "n_head": 2, "n_kv_head": 1, "layer_types": ["linear_attention", "full_attention"]}
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}"
    r"\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
EXACT = ("-ctk", "f32", "-ctv", "f32", "-fa", "off")  # By default it keeps keys and values in float16.


def llama_cpp(program, *args):
    if not shutil.which(program):
        missing(f"needs llama.cpp's {program} on the PATH")
    result = subprocess.run([program, *map(str, args)], capture_output=True, stdin=subprocess.DEVNULL, timeout=120)
    assert result.returncode == 0, result.stderr.decode(errors="replace")[-2000:]
    return result.stdout.decode(errors="replace")


def their_result(path, text=tiny.TEXT):
    """llama.cpp's ids for the text, and its logits after them."""
    out = path.with_name("result")
    options = ("-c", 256, "-t", 1, "--no-escape", "--no-warmup", "--tensor-filter", "none", *EXACT)
    llama_cpp("llama-debug", "-m", path, "-p", text, "--save-logits", "--logits-output-dir", out, *options)
    ids = np.fromfile(out / f"llamacpp-{path.stem}-tokens.bin", np.int32)
    return ids.tolist(), torch.from_numpy(np.fromfile(out / f"llamacpp-{path.stem}.bin", np.float32))


def export(model, tmp_path, *flags, status=0):
    checkpoint, path = tiny.save_checkpoint(model, tmp_path / "a.ckpt"), tmp_path / "a.gguf"
    path.unlink(missing_ok=True)
    result = cli("export", "--weights", checkpoint, "--format", "gguf", "--out", path, *flags, status=status)
    return result.err if status else path


def with_tokenizer(kind, record, **settings):
    """Its vocabulary is padded, as most are."""
    model = tiny.ours(kind, **{"vocab_size": from_record(record).vocab_size + 6, "ctx_len": 256} | settings)
    model.tokenizer_record = record
    return model


def split_by(pattern, **model):
    from tokenizers import Regex, pre_tokenizers

    first = pre_tokenizers.Split(Regex(pattern), "isolated")
    steps = pre_tokenizers.Sequence([first, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])
    return tiny.bpe_record(tiny.bpe(pre_tokenizer=steps, **model))


def sentencepiece(**settings):
    from sentencepiece import SentencePieceTrainer

    llama = {"model_type": "bpe", "byte_fallback": True, "vocab_size": 360, "normalization_rule_name": "identity"}
    settings = settings or llama | {"remove_extra_whitespaces": False}
    file = io.BytesIO()
    lines = iter(tiny.TEXT.split("\n") * 3)
    SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=file, hard_vocab_limit=False, minloglevel=2, **settings
    )
    return {"kind": "sentencepiece", "model": base64.b64encode(file.getvalue()).decode()}


def without_merges():
    content = json.loads(tiny.bpe().to_str())
    content["model"]["merges"] = []
    return tiny.bpe_record() | {"json": json.dumps(content)}


def smollm():
    from tokenizers import pre_tokenizers

    steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    return tiny.bpe_record(tiny.bpe(pre_tokenizer=pre_tokenizers.Sequence(steps)))


TOKENIZERS = {
    "byte": lambda: {"kind": "byte"},
    "char": lambda: {"kind": "char", "chars": "".join(sorted(set(tiny.TEXT)))},
    "world": lambda: {"kind": "world"},
    "gpt-2": tiny.bpe_record,
    "smollm": smollm,
    "qwen": lambda: split_by(QWEN),
    "qwen 3.5": lambda: split_by(QWEN35),
    "llama 3": lambda: split_by(QWEN.replace(r"\p{N}|", r"\p{N}{1,3}|"), ignore_merges=True),
    "llama 3, always merging": lambda: split_by(QWEN.replace(r"\p{N}|", r"\p{N}{1,3}|")),
    "tekken": lambda: split_by(TEKKEN, ignore_merges=True),
    "no merges": without_merges,
    "sentencepiece": sentencepiece,
    "sentencepiece as json": lambda: tiny.bpe_record(from_record(sentencepiece()).to_huggingface()[0]),
    "unigram": lambda: sentencepiece(vocab_size=70),
    "added to bytes": lambda: from_record({"kind": "byte"}).with_tokens(["café", "東京"]).record(),
    "added to bpe": lambda: from_record(tiny.bpe_record()).with_tokens(["le café", "<b>"]).record(),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings", "tokenizer"),
    [
        ("rwkv", {"version": 6, "n_embd": 64, "head_size": 32}, "char"),
        ("rwkv", {"version": 7, "n_embd": 128, "ranks": {"w": 8, "a": 16, "v": 24, "g": 40}, "lora_rank": 2}, "byte"),
        ("rwkv", {"version": 7, "n_embd": 64, "n_layer": 1}, "world"),
        ("llama", {"lora_rank": 2}, "sentencepiece"),
        ("llama", {"tie_head": True, "rope_scaling": tiny.LLAMA3, "rope_base": 500.0, "head_size": 16}, "llama 3"),
        ("llama", {"sliding_window": 200, "model_type": "mistral"}, "sentencepiece as json"),
        ("llama", {"qkv_bias": True}, "qwen"),
        ("llama", {"qkv_bias": True, "head_size": 16}, "smollm"),
        ("llama", {"qk_norm": True, "head_size": 16, "tie_head": True}, "qwen"),
        ("qwen35", HYBRID | {"tie_head": True, "lora_rank": 2, "rope_base": 500.0}, "qwen 3.5"),
        ("qwen35", {"n_layer": 4, "n_head": 2, "head_size": 256, "delta_value_heads": 6, "delta_key_size": 32}, "byte"),
    ],
)
def test_a_trained_model_gives_our_ids_and_logits(tmp_path, kind, settings, tokenizer):
    model = with_tokenizer(kind, TOKENIZERS[tokenizer](), **settings)
    ids = trained(model)
    their_ids, logits = their_result(export(model, tmp_path))
    assert their_ids == ids[0].tolist()
    torch.testing.assert_close(logits, tiny.logits(model, ids)[0, -1], atol=1e-3, rtol=0)


def trained(model):
    ids = torch.tensor([from_record(model.tokenizer_record).encode_prompt(tiny.TEXT)])
    quiet_trainer(max_steps=3).fit(model.train(), loader(shifted(ids[None, :, :17])))
    model.eval()
    return ids


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"bias": True, "gelu": "tanh"}, {"lora_rank": 2}])
def test_gpt2_differs_only_by_llama_cpps_table_of_gelu(tmp_path, monkeypatch, settings):
    """It looks GELU up by its input in float16, and the table holds the tanh form in float16."""
    model = with_tokenizer("nanogpt", tiny.bpe_record(), **settings)
    ids = trained(model)
    their_ids, logits = their_result(export(model, tmp_path))
    assert their_ids == ids[0].tolist()
    exact, gelu = tiny.logits(model, ids)[0, -1], F.gelu
    monkeypatch.setattr(F, "gelu", lambda x, **_: gelu(x.half().float(), approximate="tanh").half().float())
    torch.testing.assert_close(logits, tiny.logits(model, ids)[0, -1], atol=1e-4, rtol=0)
    torch.testing.assert_close(logits, exact, atol=5e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in TOKENIZERS if name not in ("world", "char")])
def test_llama_cpp_gives_our_ids(tmp_path, name):
    record = TOKENIZERS[name]()
    path, tokenizer = export(with_tokenizer("llama", record), tmp_path), from_record(record)
    text = tiny.TEXT + "".join(f"{token}End " for token in tokenizer.special_tokens[-1:])
    ids = llama_cpp("llama-tokenize", "-m", path, "-p", text, "--ids", "--no-escape", "--log-disable")
    assert json.loads(ids) == tokenizer.encode_prompt(text)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "settings"), [("llama", {}), ("rwkv", {"version": 7}), ("rwkv", {"version": 6})])
def test_smaller_types_stay_close(tmp_path, kind, settings):
    from gguf import GGUFReader

    model = with_tokenizer(kind, {"kind": "byte"}, n_embd=64, **settings)
    expected = tiny.logits(model, torch.tensor([list(tiny.TEXT.encode())]))[0, -1]
    # Each bound is some tens of the type's own relative step: 2^-11, 2^-8, and 2^-8 of a block's largest value.
    for dtype, stored, bound in ("float16", "F16", 0.01), ("bfloat16", "BF16", 0.08), ("q8_0", "Q8_0", 0.12):
        path = export(model, tmp_path, "--dtype", dtype)
        types = {tensor.name: tensor.tensor_type.name for tensor in GGUFReader(path).tensors}
        assert (types["output.weight"], types["output_norm.weight"]) == (stored, "F32")
        error = (their_result(path)[1] - expected).norm() / expected.norm()
        assert error < bound


@pytest.mark.slow
@pytest.mark.parametrize("template", [PLAIN_CHAT, RWKV_CHAT, tiny.TEMPLATE], ids=["plain", "rwkv", "own"])
def test_llama_cpp_renders_the_chat_as_it_was_trained(tmp_path, template):
    tokenizer = from_record(tiny.bpe_record(bos_token="<s>")).with_chat(template=template)
    path = export(with_tokenizer("llama", tokenizer.record()), tmp_path)
    options = ("--jinja", "--single-turn", "--special", "-n", 1, "-c", 256, "-t", 1)
    output = llama_cpp("llama-completion", "-m", path, "-sys", "Be brief.", "-p", "Hi\n\nthere", *options)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi\n\nthere"}]
    assert output.startswith("<s>" + Chat(tokenizer).prompt_text(messages).removeprefix("<s>"))


def test_the_file_names_its_stops_template_and_sampling(tmp_path):
    from gguf import GGUFReader

    model = with_tokenizer("hf-qwen2", tiny.bpe_record(chat_template=tiny.TEMPLATE), ctx_len=32)
    model.generation = {"eos_token_id": [3, 1], "temperature": 0.5}
    fields = {name: field.contents() for name, field in GGUFReader(export(model, tmp_path)).fields.items()}
    assert [fields[f"tokenizer.ggml.{name}_token_id"] for name in ("bos", "eos", "eot")] == [0, 1, 3]
    assert fields["tokenizer.chat_template"] == tiny.TEMPLATE
    assert (fields["general.architecture"], fields["general.sampling.temp"]) == ("qwen2", 0.5)


def lowercasing():
    from tokenizers import normalizers

    backend = tiny.bpe()
    backend.normalizer = normalizers.Lowercase()
    return tiny.bpe_record(backend)


@pytest.mark.parametrize(
    ("kind", "settings", "record", "message"),
    [
        ("rwkv", {}, TOKENIZERS["byte"], "cannot run RWKV-4"),
        ("rwkv", {"version": 5}, TOKENIZERS["byte"], "cannot run RWKV-5"),
        ("rwkv", {"version": 7, "head_size": 16}, TOKENIZERS["byte"], "head_size 16"),
        ("rwkv", {"version": 6, "state_tuning": True}, TOKENIZERS["byte"], "time_state"),
        ("qwen35", HYBRID | {"delta_value_size": 16}, TOKENIZERS["byte"], "delta_value_size"),
        ("qwen35", {}, TOKENIZERS["byte"], "layer_types"),
        ("hf-gptj", {"ctx_len": 32}, TOKENIZERS["byte"], "model_type gptj. Export it with --format hf"),
        ("llama", {}, lowercasing, "normalizer Lowercase"),
        ("llama", {}, lambda: split_by(r"\w+"), "no name for"),
        ("llama", {}, lambda: tiny.bpe_record(tiny.bpe(special=["<start>"])), "no end token"),
        ("llama", {}, lambda: sentencepiece(model_type="bpe", vocab_size=70), "normalizes text"),
    ],
)
def test_what_llama_cpp_would_get_wrong_is_refused(tmp_path, kind, settings, record, message):
    assert message in export(with_tokenizer(kind, record(), **settings), tmp_path, status=2)
    assert [path.name for path in tmp_path.iterdir()] == ["a.ckpt"]


def test_a_missing_package_or_tokenizer_gets_one_message(tmp_path, monkeypatch):
    model = tiny.ours("llama")
    model.tokenizer_record = None
    assert "--tokenizer" in export(model, tmp_path, status=2)
    monkeypatch.setitem(sys.modules, "gguf", None)
    assert "pip install gguf" in export(model, tmp_path, status=2)


@pytest.mark.slow
def test_smollm2_in_q8_0_answers_and_stops(hub, tmp_path):
    folder, path = hub("HuggingFaceTB/SmolLM2-135M-Instruct"), tmp_path / "smol.gguf"
    cli("export", "--weights", folder, "--format", "gguf", "--dtype", "q8_0", "--out", path)
    assert path.stat().st_size < 150e6
    tokenizer = open_tokenizer(str(folder))
    ids = llama_cpp("llama-tokenize", "-m", path, "-p", tiny.TEXT, "--ids", "--no-escape", "--log-disable")
    assert json.loads(ids) == tokenizer.encode_prompt(tiny.TEXT)

    question = "What is the capital of France?"
    options = ("--jinja", "--single-turn", "--special", "--temp", 0, "-n", 60, "-c", 256, "-t", 1, "--no-warmup")
    output = llama_cpp("llama-completion", "-m", path, "-p", question, *options)
    prompt = Chat(tokenizer).prompt_text([{"role": "user", "content": question}])
    answer, stop, rest = output.removeprefix(prompt).partition("<|im_end|>")
    assert "Paris" in answer
    assert stop
    assert rest.strip() == "[end of text]"
