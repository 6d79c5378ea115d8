"""Records as prompts to sample from."""

import datetime
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lm_modules import TokenData
from lm_modules.data.examples import prompts as prompt_reading
from lm_modules.errors import UserError
from tests.harness import cli

USER = [{"role": "user", "content": "Why?"}]
ANSWER = [{"role": "assistant", "content": "So."}]
ASKED = "User: Why?\n\nAssistant:"


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read(path, **settings):
    """All prompts, in the file's order, each with the text of its ids."""
    settings = {"tokenizer": "byte", "prompts": True, "val_fraction": 0, "micro_bsz": 8} | settings
    found = {each.place: each for each in next(iter(TokenData(path, **settings).train_dataloader())).prompts.all}
    return [(bytes(each.ids).decode(), each) for _, each in sorted(found.items())]


@pytest.mark.parametrize(
    ("record", "text", "content"),
    [
        ({"prompt": "Why?"}, "Why?", "Why?"),
        ("Why?", "Why?", "Why?"),
        ({"text": "Why?"}, "Why?", "Why?"),
        ({"prompt": "Why?", "completion": " So."}, "Why?", "Why?"),
        ({"prompt": "Why?", "answer": {"any": [1]}}, "Why?", "Why?"),
        ({"prompt": USER, "level": 3}, ASKED, USER),
        ({"messages": USER}, ASKED, USER),
        ({"messages": USER + ANSWER}, ASKED, USER),
        ({"conversations": [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "So."}]}, ASKED, USER),
        ({"question": "Why?", "answer": 4}, ASKED, USER),
        ({"problem": "Why?", "tests": ["a"]}, ASKED, USER),
        ({"instruction": "Why?", "input": "", "output": "So."}, ASKED, USER),
        ({"prompt": USER, "chosen": ANSWER, "rejected": ANSWER}, ASKED, USER),
    ],
)
def test_every_form_gives_its_prompt_and_its_other_fields(record, text, content, tmp_path):
    [(found, prompt)] = read(write(tmp_path / "a.jsonl", [record]))
    fields = {name: value for name, value in record.items() if name != "prompt"} if isinstance(record, dict) else {}
    assert (found, prompt.content, prompt.fields) == (text, content, fields)
    assert prompt.place == f"{tmp_path / 'a.jsonl'}, line 1"


def test_text_csv_and_parquet(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"One\r\n\r\nTwo\r\n")
    assert [(text, each.place[-1]) for text, each in read(tmp_path / "a.txt")] == [("One", "1"), ("Two", "3")]
    (tmp_path / "a.csv").write_text('prompt,answer\n"[{""role"": ""user"", ""content"": ""Why?""}]",4\n,5\n')
    assert [(text, each.fields) for text, each in read(tmp_path / "a.csv")] == [(ASKED, {"answer": "4"})]
    row = {"prompt": USER, "reward_model": {"ground_truth": "4"}, "day": datetime.date(2026, 1, 2)}
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "a.parquet")
    [(_, prompt)] = read(tmp_path / "a.parquet")
    assert prompt.fields == {"reward_model": {"ground_truth": "4"}, "day": "2026-01-02"}


def test_a_field_that_a_record_lacks_is_none_and_one_chat_makes_all_chats(tmp_path):
    found = read(write(tmp_path / "a.jsonl", [{"prompt": "Why?", "a": 1}, {"prompt": USER, "b": 2}]))
    assert [(text, each.fields) for text, each in found] == [(ASKED, {"a": 1, "b": None}), (ASKED, {"a": None, "b": 2})]


def test_templates_and_text_key_name_the_fields(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"x": "Why", "y": 1}])
    assert read(path, text_key="x")[0][0] == "Why"
    assert read(path, prompt_template="{x}?", as_chat=True)[0][0] == ASKED
    [(text, prompt)] = read(path, prompt_template="{x}?", answer_template="{y}", label_words={1: "yes"})
    assert (text, prompt.fields) == ("Why?", {"x": "Why", "y": 1, "answer": "yes"})


def test_equal_prompts_stay_in_one_split_and_sft_holds_out_the_same(tmp_path):
    def held_out(records, prompts):
        data = TokenData(write(tmp_path / "a.jsonl", records), tokenizer="byte", prompts=prompts, micro_bsz=200)
        rows = [bytes(row.tolist())[:3] for row in next(iter(data.val_dataloader())).inputs]
        return sorted(rows)

    records = [{"prompt": f"{number:03}", "answer": "a"} for number in range(100)]
    assert held_out(records, True) == held_out(records, False) and len(held_out(records, True)) == 10
    twice = held_out(records + [record | {"answer": "b"} for record in records], True)
    assert twice[::2] == twice[1::2]


def test_a_changed_field_is_other_data_and_a_renamed_file_is_not(tmp_path):
    def opened(name, answer):
        path = write(tmp_path / name, [{"prompt": "a", "level": answer}])
        return TokenData(path, tokenizer="byte", prompts=True, val_fraction=0).fingerprint

    assert opened("a.jsonl", 1) == opened("b.jsonl", 1) != opened("c.jsonl", 2)
    assert "b.jsonl" in read(tmp_path / "b.jsonl")[0][1].place


def test_a_long_prompt_loses_its_start_if_it_is_truncated(tmp_path):
    with pytest.warns(UserWarning, match="1 of 1 prompts are truncated"):
        [(text, _)] = read(write(tmp_path / "a.jsonl", ["0123456789"]), ctx_len=4, overlong="truncate")
    assert text == "6789"


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"question": "Which?", "choices": ["a", "b"]}, "line 1: the question would be asked without its `choices`"),
        ({"level": 3}, "line 1: there is no `prompt`"),
        ({"prompt": "a", "image": "a.png"}, "image"),
        (3, "line 1: the record is 3, which holds no prompt"),
        ({"prompt": ""}, "gives no prompt"),
        ({"prompt": "a", "b": 1, "c": 1, "d": 1, "e": 1}, "more than 3 different fields"),
    ],
)
def test_what_is_no_prompt_is_refused(record, message, tmp_path, monkeypatch):
    monkeypatch.setattr(prompt_reading, "MAX_FIELDS", 3)
    with pytest.raises(UserError, match=message):
        read(write(tmp_path / "a.jsonl", [record]))


def test_preview_shows_prompts_with_their_fields(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"prompt": USER, "answer": "\x1b4"}])
    out = cli("preview", "--config=grpo.yaml", "--data.path", path, "--data.tokenizer=byte").out
    assert out.endswith(f'--- prompt 1: 22 tokens\n{ASKED}\n--- answer: "\\u001b4"\n')
