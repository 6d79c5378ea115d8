import pytest
import torch

from lm_modules.commands import generate as command
from lm_modules.models import generation
from lm_modules.models.llama.mapping import to_lit_llama
from tests.harness import cli
from tests.weights import tiny


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Its vocabulary is padded beyond its characters."""
    return tiny.save_checkpoint(tiny.ours("nanogpt", vocab_size=64), tmp_path_factory.mktemp("run") / "a.ckpt")


def generate(source, *flags, status=0):
    return cli("generate", "--weights", source, "--device", "cpu", *flags, status=status)


@pytest.mark.parametrize("kind", ["rwkv", "llama", "nanogpt", "hf-gptj"])
def test_stdout_is_the_prompt_and_the_greedy_text(tmp_path, kind):
    model, text = tiny.ours(kind), "a cat"
    source = tiny.save_checkpoint(model, tmp_path / "a.ckpt")
    result = generate(source, "--prompt", text, "--max_tokens", 8, "--temperature", 0)
    for _ in range(8):
        text += tiny.CHARS[
            tiny.logits(model, torch.tensor([[tiny.CHARS.index(char) for char in text]]))[0, -1].argmax()
        ]
    assert (result.out, result.err) == (text, "")
    assert len(generate(source, "--max_tokens", 8, "--dtype", "bfloat16").out) == 8


def test_sampling_flags(checkpoint):
    def text(*flags):
        return generate(checkpoint, "--max_tokens", 40, *flags).out

    assert text("--seed", 1) == text("--seed", 1) != text("--seed", 2)
    assert text("--top_k", 1) == text("--top_p", 1e-6) == text("--temperature", 0)
    assert len(text("--temperature", 100)) == 40


@pytest.mark.parametrize("prompt", ["null", "123", "1.50", "yes", " a ", "a\nb"])
def test_a_prompt_is_taken_as_typed(checkpoint, prompt):
    assert generate(checkpoint, "--prompt", prompt, "--max_tokens", 0).out == prompt


def test_text_is_printed_as_it_is_drawn(checkpoint, monkeypatch, capsys):
    draw, printed = generation.draw, []
    monkeypatch.setattr(generation, "draw", lambda *args: printed.append(capsys.readouterr().out) or draw(*args))
    command.generate(str(checkpoint), "ab", max_tokens=4, device="cpu")
    assert list(map(len, printed)) == [2, 1, 1, 1]


def test_a_file_without_tokenizer_or_heads(tmp_path):
    model, source = tiny.ours("llama", vocab_size=256, n_kv_head=4), tmp_path / "lit-llama.pth"
    torch.save(to_lit_llama(model.plain_weights(model.state_dict()), 4), source)
    assert "--model.n_head" in generate(source, status=2).err
    assert "probably byte" in generate(source, "--model.n_head", 4, status=2).err
    assert "the model only 256" in generate(source, "--model.n_head", 4, "--tokenizer", "world", status=2).err
    result = generate(source, "--model.n_head", 4, "--tokenizer", "byte", "--prompt=é", "--max_tokens=9", "--seed=0")
    expected = "é".encode() + bytes(generation.generate(model, list("é".encode()), 9, seed=0))
    assert result.out == expected.decode(errors="replace")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--prompt", "Q"], "'Q'"),
        (["--top_p", 2], "top_p must be"),
        (["--tokenizer", "byte"], "tokenizer of its own"),
        (["--device", "abacus"], "no device 'abacus'"),
        (["--model.n_layer", 3], "n_layer 2, not 3"),
        (["--model.ctx_len", "long"], "wrong type"),
    ],
)
def test_mistakes_get_one_line_and_no_text(checkpoint, flags, message):
    result = generate(checkpoint, *flags, status=2)
    assert message in result.err
    assert (result.out, result.err.count("\n")) == ("", 1)
