import gzip
import json
import random

import pyarrow
import pyarrow.parquet
import pytest

from lm_modules.data.files import records, source
from lm_modules.errors import UserError
from tests.data.files import jsonl, scoring, text_of, write

TEXTS = ['First: "café"\nsecond line', "今天 😀 [a] {b}, \u2028 \\", "last"]
RECORDS = [{"id": str(i), "text": text, "meta": {"tags": [1]}} for i, text in enumerate(TEXTS)]
CLEAN = jsonl(RECORDS)
EXPECTED = "".join(text + "\n\n" for text in TEXTS)
FORMS = {
    "clean": CLEAN,
    "mark": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16le"),
    "blank lines": "\n" + CLEAN.replace("\n", "\n \n\n"),
    "no final newline": CLEAN.rstrip(),
    "joined files": "".join("\ufeff" + jsonl([record]) for record in RECORDS),
    "escapes": "\n".join(map(json.dumps, RECORDS)),
    "array": json.dumps(RECORDS),
    "indented array": json.dumps(RECORDS, indent=2),
    "jq": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "only one string": jsonl({"n": 1, "content": text} for text in TEXTS),
    "capital": jsonl({"id": "a", "Text": text} for text in TEXTS),
    "gzip": gzip.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("name", ["a.jsonl", "A.JSON", "a.txt"])
@pytest.mark.parametrize("form", FORMS)
def test_records_as_people_save_them(tmp_path, form, name):
    assert text_of(write(tmp_path / name, FORMS[form])) == EXPECTED


def test_prose_that_opens_like_json_is_text(tmp_path):
    for i, text in enumerate(['{"a": 1} is a dict.\nMore.', "[1] A footnote.\n", "{{Infobox}}\n"]):
        assert text_of(write(tmp_path / f"{i}.txt", text)) == text


def test_another_field_is_asked_for(tmp_path):
    path = write(tmp_path / "a.jsonl", jsonl({"title": "t", "page": {"body": text}, "url": "u"} for text in TEXTS))
    with pytest.raises(UserError, match="a.jsonl, line 1: .*'title', 'page', 'url'.*data.text_key"):
        scoring(path)
    assert text_of(path, text_key="page.body") == EXPECTED
    assert text_of(path, text_key="title") == "t\n\n" * 3


@pytest.mark.parametrize("first", [{"topic": "a"}, {"topic": "a", "body": None}])
@pytest.mark.parametrize("key", ["text", "body"])
def test_a_first_record_without_its_text_does_not_choose_another_field(tmp_path, first, key):
    with pytest.raises(UserError, match="line 2: .*data.text_key"):
        scoring(write(tmp_path / "a.jsonl", jsonl([first, {"topic": "b", key: "words"}])))


@pytest.mark.parametrize("record", [{"doc_id": "a", "page": {"body": "b"}}, {"topic": "a", "lines": ["b"]}])
def test_the_only_string_is_not_always_the_text(tmp_path, record):
    with pytest.raises(UserError, match="line 1: .*data.text_key"):
        scoring(write(tmp_path / "a.jsonl", jsonl([record])))


def test_parquet(tmp_path):
    path = tmp_path / "train-00000"
    table = pyarrow.Table.from_pylist([*RECORDS, {"id": "3"}])
    table = table.append_column("time", pyarrow.array(range(4), pyarrow.timestamp("ns")))
    pyarrow.parquet.write_table(table, path, row_group_size=2)
    assert text_of(path) == EXPECTED
    assert "1 records left out" in scoring(path).describe()
    with pytest.raises(UserError, match="train-00000, row 1: the field 'meta' is .* not text"):
        scoring(path, text_key="meta")
    with pytest.raises(UserError, match="cut.parquet is damaged or truncated"):
        scoring(write(tmp_path / "cut.parquet", path.read_bytes()[:-9]))


@pytest.mark.parametrize("array", [False, True])
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "a" "b"}', ", column 14: broken JSON"),
        ("{'text': 'a'}", ", column 2: broken JSON"),
        ('{"body": "a"}', ": there is no field 'text'"),
        ('{"text": 5}', ": the field 'text' is 5"),
        ('{"text": "\\ud83d"}', ": .* is half of a character"),
        ('{"text": "a", "x": ' + "[" * 100 + "]" * 100 + "}", ": the record is nested more than 100"),
        ('{"text": "a", "x": ' + "[" * 100_000, ": the record is nested more than 100"),
        ('{"text": "a", "x": ' + "1" * 5000 + "}", ": broken JSON"),
    ],
    ids=range(8),
)
def test_a_bad_record_is_named_with_its_line(tmp_path, line, message, array):
    content = f'[{{"text": "a"}},\n\n{line}]' if array else f'{{"text": "a"}}\n\n{line}\n'
    with pytest.raises(UserError, match=f"a.json, line 3{message}"):
        scoring(write(tmp_path / "a.json", content))


@pytest.mark.parametrize("opening", ['{"text": "', '[{"text": "'])
def test_an_endless_record_is_refused_at_the_limit(monkeypatch, tmp_path, opening):
    def endless(self, size=None):
        yield opening.encode()
        for _ in range(10):
            yield b"a" * (records.MAX_SIZE // 4)
        raise AssertionError("read far beyond the limit")

    monkeypatch.setattr(source.Source, "blocks", endless)
    with pytest.raises(UserError, match="line 1: the record is longer than 67,108,864"):
        scoring(write(tmp_path / "a.json", opening))


def random_value(rng, depth=0):
    text = "".join(rng.choices('ab \n\r\t"\\{}[],:é😀\u2028', k=rng.randrange(30)))
    if depth > 2 or (depth and rng.random() < 0.6):
        return rng.choice([text, -1.5e-7, 123456789, None, True])
    children = [random_value(rng, depth + 1) for _ in range(rng.randrange(4))]
    return children if depth and rng.random() < 0.5 else {"text": text, **dict(zip("xyz", children, strict=False))}


@pytest.mark.parametrize("seed", range(30))
def test_any_records_survive_any_block_size_and_a_cut_is_noticed(monkeypatch, tmp_path, seed):
    rng = random.Random(seed)
    values, escape = [random_value(rng) for _ in range(20)], rng.random() < 0.5
    if seed % 2:
        content = json.dumps(values, indent=rng.choice([None, 1]), ensure_ascii=escape)
    else:
        content = "\n".join(json.dumps(value, ensure_ascii=escape) for value in values)
    blocks, size = source.Source.blocks, rng.randrange(1, 50)
    monkeypatch.setattr(source.Source, "blocks", lambda self: blocks(self, size))

    def read(text):
        file = source.Source(write(tmp_path / "a", text), None, "jsonl", "utf-8")
        return [record for _, record in records.read_records(file)]

    assert read(" " * rng.randrange(60) + content) == values
    for end in rng.sample(range(1, len(content)), 10):
        if seed % 2 or "\n" not in content[end - 1 : end + 1]:
            with pytest.raises(UserError, match=r"a, line \d+"):
                read(content[:end])
