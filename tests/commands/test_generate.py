import io
import json
import sys

import pytest
import torch

from lm_modules import load
from lm_modules.commands import generate as command
from lm_modules.commands.main import main
from lm_modules.inference import generation
from lm_modules.inference.text import stream
from tests.harness import cli
from tests.inference.local import OVER, TEMPLATE, network, save_chat_model, script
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
        return generate(checkpoint, "--max_tokens", 10, *flags).out

    assert text("--seed", 1) == text("--seed", 1) != text("--seed", 2)
    assert text("--top_k", 1) == text("--top_p", 1e-6) == text("--temperature", 0)
    assert len(text("--temperature", 100, "--max_tokens", 40)) == 40


@pytest.mark.parametrize("prompt", ["null", "123", "1.50", "yes", " a ", "a\nb"])
def test_a_prompt_is_taken_as_typed(checkpoint, prompt):
    assert generate(checkpoint, "--prompt", prompt, "--max_tokens", 0).out == prompt


def test_text_is_printed_as_it_is_sampled(checkpoint, monkeypatch, capsys):
    sample, printed = generation.sample, []
    monkeypatch.setattr(generation, "sample", lambda *args: printed.append(capsys.readouterr().out) or sample(*args))
    command.generate(str(checkpoint), "ab", max_tokens=4, device="cpu")
    assert list(map(len, printed)) == [2, 1, 1, 1]


def test_a_file_without_tokenizer_or_heads(tmp_path):
    model, source = tiny.ours("llama", vocab_size=256, n_kv_head=4), tmp_path / "lit-llama.pth"
    torch.save(tiny.to_lit_llama(model.plain_weights(model.state_dict()), 4), source)
    assert "--model.n_head" in generate(source, status=2).err
    assert "probably byte" in generate(source, "--model.n_head", 4, status=2).err
    assert "and 256 in the weights" in generate(source, "--model.n_head", 4, "--tokenizer", "world", status=2).err
    result = generate(source, "--model.n_head", 4, "--tokenizer", "byte", "--prompt=é", "--max_tokens=9", "--seed=0")
    expected = "é".encode() + bytes(generation.generate(model, list("é".encode()), 9, seed=0))
    assert result.out == expected.decode(errors="replace")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--prompt", "Q"], "'Q'"),
        (["--top_p", 2], "top_p must be"),
        (["--stop"], "--stop needs a text"),
        (["--prompt", "a", "--prompts", "file"], "not both"),
        (["--prompts", "absent.jsonl"], "absent.jsonl"),
        (["--ignore_keys", "[hint]"], "Give --prompts"),
        (["--state", "absent.pth"], "no state file absent.pth"),
        (["--tokenizer", "byte"], "Leave --tokenizer out"),
        (["--device", "abacus"], "no device 'abacus'"),
        (["--model.n_layer", 3], "n_layer 2, not 3"),
        (["--model.ctx_len", "long"], "wrong type"),
    ],
)
def test_mistakes_get_one_line_and_no_text(checkpoint, flags, message):
    result = generate(checkpoint, *flags, status=2)
    assert message in result.err
    assert (result.out, result.err.count("\n")) == ("", 1)


@pytest.mark.parametrize(
    ("stops", "text"), [(["no", "1.50"], "a "), (["1.50", "null"], "a no "), (["[x]", "\n"], "a no 1.50")]
)
def test_every_stop_string_counts_as_typed(checkpoint, monkeypatch, stops, text):
    script(monkeypatch, [tiny.CHARS.index(char) for char in "a no 1.50\nb"])
    assert generate(checkpoint, *(word for stop in stops for word in ("--stop", stop))).out == text


def test_a_backslash_in_a_stop_string_gets_a_warning(checkpoint):
    with pytest.warns(UserWarning, match="For a line break"):
        generate(checkpoint, "--stop", r"\n", "--max_tokens", 0)


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("chat"), eos_token_id=[1, OVER], do_sample=True, top_k=1)


def test_the_folders_generation_settings_are_the_defaults(chat_model):
    def text(*flags):
        return generate(chat_model, "--prompt", "the fox", "--max_tokens", 9, "--seed", 0, *flags).out

    assert text() == text("--temperature", 0) != text("--temperature", 1)
    assert text("--prompt", "<s>the fox") == text()


def test_a_cp1252_stdout_gets_text(chat_model, tmp_path, monkeypatch):
    def printed(*flags):
        monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
        assert main(["generate", "--weights", str(chat_model), "--max_tokens=0", *flags]) == 0
        return sys.stdout.buffer.getvalue()

    assert printed("--prompt", "café 中") == b"caf\xe9 \\u4e2d"
    (tmp_path / "prompts.txt").write_text("café 😀", encoding="utf-8")
    assert json.loads(printed("--prompts", str(tmp_path / "prompts.txt")))["prompt"] == "café 😀"


ASKED = [{"role": "user", "content": "the fox"}]


@pytest.mark.parametrize(
    ("name", "content", "prompts"),
    [
        ("a.txt", "\ufeffthe fox\r\n\r\n a, dog \r\n", ["the fox", " a, dog "]),
        ("a.csv", 'id,prompt\n1,the fox\n2,"a, dog"\n', ["the fox", "a, dog"]),
        ("a.json", '["the fox", "a dog"]', ["the fox", "a dog"]),
        (
            "a.jsonl",
            [{"id": 7, "prompt": "the lazy dog"}, {"prompt": ASKED}, {"text": "a"}],
            ["the lazy dog", ASKED, "a"],
        ),
        ("a.jsonl", [{"messages": [*ASKED, {"role": "assistant", "content": "jumps"}]}], [ASKED]),
        ("a.jsonl", [{"conversations": [{"from": "human", "value": "the fox"}]}], [ASKED]),
        ("a.jsonl", [{"instruction": "the fox", "input": "", "output": "jumps"}], [ASKED]),
        ("a.jsonl", [{"instruction": "the fox"}, {"instruction": "the fox", "output": ""}], [ASKED, ASKED]),
        ("a.csv", "prompt,instruction,text\na dog,,\n,the fox,\n,,a\n", ["a dog", ASKED, "a"]),
        ("a.csv", 'prompt\n"[{""role"": ""user"", ""content"": ""the fox""}]"\n', [ASKED]),
        ("a.jsonl", [{"Question": "the fox"}, {"prompt": "a", "answer": [1]}], [ASKED, "a"]),
        ("a.jsonl", json.dumps(ASKED) + "\n" + json.dumps(ASKED), [ASKED, ASKED]),
        ("a.jsonl", [{"system": "a", "messages": ASKED}], [[{"role": "system", "content": "a"}, *ASKED]]),
    ],
)
def test_a_file_of_prompts_gives_each_record_its_completion(chat_model, tmp_path, name, content, prompts):
    records = content if isinstance(content, list) else [{}] * len(prompts)
    (tmp_path / name).write_bytes(
        (content if isinstance(content, str) else "\n".join(map(json.dumps, content))).encode()
    )
    out = generate(chat_model, "--prompts", tmp_path / name, "--max_tokens", 6, "--batch_size", 2, "--top_k", 1).out
    model = load(chat_model)
    for line, record, prompt in zip(out.removesuffix("\n").split("\n"), records, prompts, strict=True):
        assert (
            json.loads(line).items()
            >= (record | {"completion": "".join(stream(model, prompt, max_tokens=6, top_k=1))}).items()
        )


@pytest.mark.parametrize(
    ("key", "record"),
    [
        ("documents", {"question": "a", "documents": [{"text": "b"}]}),
        ("mood", {"question": "a", "chat_template_kwargs": {"mood": "b"}}),
        ("hint", {"messages": [{"role": "user", "content": "a", "hint": "b"}]}),
    ],
)
def test_a_prompt_that_would_lose_a_part_is_refused_unless_that_is_ignored(chat_model, tmp_path, key, record):
    (tmp_path / "a.jsonl").write_text(json.dumps(record))
    flags = ["--prompts", tmp_path / "a.jsonl", "--max_tokens", 6, "--top_k", 1]
    refused = generate(chat_model, *flags, status=2)
    assert f"line 1: the chat template has no place for {key}," in refused.err and "--ignore_keys" in refused.err
    expected = "".join(stream(load(chat_model), [{"role": "user", "content": "a"}], max_tokens=6, top_k=1))
    printed = generate(chat_model, *flags, "--ignore_keys", f"[{key}]").out
    assert json.loads(printed) == record | {"completion": expected}


def test_tool_calls_in_a_history_are_refused_if_the_template_writes_none(chat_model, tmp_path):
    call = {"type": "function", "function": {"name": "clock", "arguments": {"city": "Oslo"}}}
    messages = [*ASKED, {"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "9"}]
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": messages}))
    flags = ["--prompts", tmp_path / "a.jsonl", "--max_tokens", 0]
    refused = generate(chat_model, *flags, status=2)
    assert "line 1" in refused.err and "tool calls" in refused.err and refused.out == ""
    # Like SmolLM3's, this one writes no calls, but tells the model how to.
    generate(save_chat_model(tmp_path / "model", template="Call in <tool_call> tags." + TEMPLATE), *flags)


def test_template_variables_need_a_chat_among_the_prompts(tmp_path):
    folder = save_chat_model(tmp_path / "model", template=TEMPLATE + "{{ mood }}")
    flags = ["--chat_template_kwargs.mood", "lazy", "--max_tokens", 6, "--temperature", 0]
    (tmp_path / "texts.txt").write_text("the fox")
    for prompt in (["--prompt", "the fox"], ["--prompts", tmp_path / "texts.txt"]):
        refused = generate(folder, *prompt, *flags, status=2)
        assert "chat_template_kwargs (mood) would have no effect" in refused.err and refused.out == ""

    (tmp_path / "mixed.jsonl").write_text(json.dumps({"text": "a"}) + "\n" + json.dumps({"messages": ASKED}))
    out = generate(folder, "--prompts", tmp_path / "mixed.jsonl", *flags).out
    model, settings = load(folder), {"max_tokens": 6, "temperature": 0}
    expected = "".join(stream(model, ASKED, chat_template_kwargs={"mood": "lazy"}, **settings))
    assert json.loads(out.split("\n")[1])["completion"] == expected != "".join(stream(model, ASKED, **settings))


def test_a_records_own_completion_is_kept(checkpoint, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"prompt": "a", "completion": "b"}')
    out = generate(checkpoint, "--prompts", tmp_path / "a.jsonl", "--max_tokens", 0).out
    assert json.loads(out) == {"prompt": "a", "completion": "", "reference": "b"}


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ('{"prompt": "Q"}', "'Q'"),
        ('{"riddle": "a"}', "riddle"),
        ('{"instruction": "", "output": "a"}', "`instruction` is empty"),
        pytest.param(
            json.dumps({"messages": ASKED, "tools": '[{"a":' + "[" * 700 + "]" * 700 + "}]"}), "too deep", id="deep"
        ),
        ("{", "broken JSON"),
        ("3", "prompt"),
    ],
)
def test_a_bad_record_is_found_before_any_text(checkpoint, tmp_path, record, message):
    (tmp_path / "a.jsonl").write_text('{"prompt": "a"}\n' + record)
    result = generate(checkpoint, "--prompts", tmp_path / "a.jsonl", status=2)
    assert message in result.err and "a.jsonl, line 2" in result.err and result.out == ""


def test_a_state_file_starts_every_prompt(tmp_path):
    model = network("rwkv7")
    source = tiny.save_checkpoint(model, tmp_path / "a.ckpt")
    torch.save({f"blocks.{i}.att.time_state": 3 * torch.randn(2, 16, 16) for i in range(2)}, tmp_path / "state.pth")
    (tmp_path / "prompts.txt").write_text("a\nthe cat\n")
    flags = ["--temperature", 0, "--max_tokens", 6, "--state", tmp_path / "state.pth"]
    rows = map(json.loads, generate(source, "--prompts", tmp_path / "prompts.txt", *flags).out.splitlines())
    for row in rows:
        text = generate(source, "--prompt", row["prompt"], *flags).out
        assert row["prompt"] + row["completion"] == text != generate(source, "--prompt", row["prompt"], *flags[:4]).out
