"""Past a limit on records, templates or prompts comes one quick message. Below it, the cost follows the work."""

import gzip
import json

import pytest
import transformers.utils.chat_template_utils  # noqa: F401  # So that the capped forks need not import it.

from lm_modules.data.examples.chat import Chat
from lm_modules.data.tokenizers import open_tokenizer
from lm_modules.data.tokenizers.huggingface import HuggingFaceTokenizer
from tests.capped import capped, refusal
from tests.data.files import jsonl, write
from tests.data.templates import CHATML, assistant, examples_of, opened, tokenizer_for, user
from tests.weights import tiny

pytestmark = pytest.mark.slow

REWRITING = CHATML.replace("if m.reasoning_content", "if loop.last and m.reasoning_content")


def preview(path, *flags, **caps):
    return refusal("preview", "--data.path", path, "--data.tokenizer", "byte", *flags, **caps)


def long_chat(turns, words=1):
    chat = [(user(f"What is {i}?"), assistant("the value " * words, reasoning=f"Think {i}.")) for i in range(turns)]
    return [message for turn in chat for message in turn]


@pytest.mark.parametrize(
    ("program", "message"),
    [
        ("{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}", "runs for more than"),
        ("{% set s = 'a' * 9999 %}{% for a in s %}{% for b in s %}{% for c in s %}{% endfor %}{% endfor %}{% endfor %}",
         "runs for more than"),
        ("{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}", "runs for more than"),
        ("{{ 'a' * 10**10 }}", "makes a text of more than 67,108,864"),
        ("{% set n = namespace(s='a') %}{% for i in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}", "makes a text"),
        ("{% set s = 'a' * 10**6 %}{% for i in range(99999) %}{{ s }}{% endfor %}", "makes a text"),
        ("{{ 'a' | center(10**10) }}", "pads a text"),
        ("{{ 9**(9**9) }}", "makes a number"),
    ],
    ids=["ranges", "loops", "recursion", "repetition", "doubling", "output", "padding", "power"],
)  # fmt: skip
def test_a_template_is_bounded_in_time_and_size(tmp_path, monkeypatch, program, message):
    if message == "runs for more than":
        monkeypatch.setattr("lm_modules.data.examples.template.MAX_SECONDS", 0.05)
    path = write(tmp_path / "a.jsonl", jsonl([{"messages": long_chat(1)}]))
    template = write(tmp_path / "a.jinja", program + CHATML)
    assert f"the chat template {message}" in preview(path, "--data.chat_template", template, seconds=5)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (lambda: {"messages": [user("word " * 2_000_000), assistant("Yes.")]}, "longer than 4,194,304 characters"),
        (lambda: {"prompt": "Go on.", "completion": "word " * 1_000_000}, "longer than 4,194,304 characters"),
        (lambda: {"messages": long_chat(5000)}, "10,000 messages, and the limit is 2,048"),
        (lambda: {"messages": long_chat(1000, 200)}, "1,000 answers, and the limit on their product"),
    ],
    ids=["message", "completion", "messages", "product"],
)
def test_a_giant_example_is_refused(tmp_path, record, message):
    said = preview(write(tmp_path / "a.jsonl", jsonl([record()])))
    assert "a.jsonl, line 1" in said and message in said


def test_a_table_may_be_as_wide_as_a_spreadsheet_and_no_wider(tmp_path):
    def table(columns):
        return write(
            tmp_path / "a.csv", ",".join(["text", *map(str, range(1, columns))]) + "\nabc" + ",0" * (columns - 1)
        )

    assert "60,000 columns, and the limit is 16,384" in preview(table(60_000), seconds=3)
    assert "documents from text" in capped(lambda: opened(table(16_384), tokenizer="byte").describe(), seconds=3)


@pytest.mark.parametrize(
    ("line", "megabytes", "message"),
    [("a" * 1023 + "\n", 2000, "268,435,456 bytes"), ("\n", 2000, "10,000,000 lines"), ("a\n", 3, "50,000 prompts"),
     ("a", 5, "longer than 4,194,304 characters")],
    ids=["bytes", "lines", "prompts", "one prompt"],
)  # fmt: skip
def test_a_file_of_prompts_that_expands_hugely_is_refused(tmp_path, monkeypatch, line, megabytes, message):
    monkeypatch.setattr("lm_modules.commands.generate.MAX_PROMPTS", 50_000)
    path = write(tmp_path / "prompts.txt.gz", gzip.compress(line.encode() * (2**20 // len(line))) * megabytes)
    weights = tiny.save_checkpoint(tiny.ours("nanogpt"), tmp_path / "a.ckpt")
    assert message in refusal("generate", "--weights", weights, "--prompts", path)


def test_a_long_chat_that_the_template_rewrites_is_tokenized_once(tmp_path, bpe_file, monkeypatch):
    folder, messages = tokenizer_for(REWRITING, bpe_file, tmp_path / "tokenizer"), long_chat(200, 30)
    path = write(tmp_path / "a.jsonl", jsonl([{"messages": messages}]))
    sizes, encode = [], HuggingFaceTokenizer.encode_marked

    def counting(self, texts):
        sizes.append(sum(map(len, texts)))
        return encode(self, texts)

    def prepare():
        return opened(path, tokenizer=folder, ctx_len=1 << 16).describe(), sum(sizes)

    monkeypatch.setattr(HuggingFaceTokenizer, "encode_marked", counting)
    summary, tokenized = capped(prepare, megabytes=300)
    assert "200 examples" in summary and tokenized < 3 * path.stat().st_size


@pytest.mark.parametrize("kind", ["bpe", "sentencepiece"])
def test_pieces_of_a_chat_give_the_tokens_of_each_whole_prompt(tmp_path, bpe_file, sentencepiece_files, kind):
    messages = long_chat(6)
    messages[4]["content"] = " A <|im_end|> and </s> stay text. "
    template = REWRITING if kind == "bpe" else REWRITING.replace("<|im_start|>", "<s> ").replace("<|im_end|>", "</s>")
    name = tokenizer_for(template, bpe_file, tmp_path / "tokenizer") if kind == "bpe" else sentencepiece_files["bpe"]
    data = opened(
        write(tmp_path / "a.jsonl", json.dumps({"messages": messages})), tokenizer=name, chat_template=template
    )
    chat = Chat(open_tokenizer(str(name)).with_chat(template=template))
    assert [ids[: scored.index(True)] for ids, scored in examples_of(data)] == [
        chat.prompt(messages[:end]) for end in range(1, 12, 2)
    ]
