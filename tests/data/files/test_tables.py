import csv
import gzip
import io
import random

import pyarrow
import pyarrow.feather
import pyarrow.ipc
import pytest

from lm_modules import TokenData
from lm_modules.data.files.formats import recognise
from lm_modules.data.files.records import read_records
from lm_modules.errors import UserError
from tests.data.files import jsonl, scoring, text_of, write

SUMS = [{"prompt": f'Add {i}, then "{i}";\nwell?', "completion": f" {2 * i}\té"} for i in range(12)]


def table(records, **dialect):
    writer = csv.DictWriter(text := io.StringIO(), list(records[0]), **dialect)
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


def records_of(path, format="auto"):
    [source] = recognise(path, format, None, False)
    return [record for _, record in read_records(source)]


FORMS = {
    "a.csv": table(SUMS),
    "a.tsv": table(SUMS, delimiter="\t"),
    "semicolons.CSV": "\ufeff" + table(SUMS, delimiter=";"),
    "hint.csv": "sep=;\n" + table(SUMS, delimiter=";"),
    "quoted.csv": table(SUMS, quoting=csv.QUOTE_ALL).rstrip(),
    "unicode text.txt": table(SUMS, delimiter="\t").encode("utf-16"),
    "pandas.csv": table([{"": i} | record for i, record in enumerate(SUMS)]),
    "empty cells.csv": "\n" + table(SUMS, lineterminator=",,\n") + ",,,\n\n",
    "joined.csv": table(SUMS[:5]) + "\ufeff" + table(SUMS[5:]),
    "a.csv.gz": gzip.compress(table(SUMS).encode()),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_table_gives_the_examples_of_the_same_json(tmp_path, name):
    path = write(tmp_path / name, FORMS[name])
    assert records_of(path) == SUMS
    assert scoring(path).fingerprint == scoring(write(tmp_path / "a.jsonl", jsonl(SUMS))).fingerprint


def test_a_table_is_text_on_request_and_prose_is_no_table(tmp_path):
    assert text_of(write(tmp_path / "a.csv", "text,id\nhi,1\n"), format="text") == "text,id\nhi,1\n"
    assert text_of(write(tmp_path / "a.txt", "Some text, then\nmore\n")) == "Some text, then\nmore\n"
    assert records_of(write(tmp_path / "b.dat", "a\tb\n1\t2"), "tsv") == [{"a": "1", "b": "2"}]


def test_a_tsv_that_never_quotes_keeps_its_quotes(tmp_path):
    for rows in [('"No," she said', "1"), ("x", "2")], [('"Open', "1"), ('shut"', "2")]:
        path = write(tmp_path / "a.tsv", "a\tb\n" + "".join(f"{a}\t{b}\n" for a, b in rows))
        assert records_of(path) == [{"a": a, "b": b} for a, b in rows]


@pytest.mark.parametrize("seed", range(10))
def test_any_cells_survive(tmp_path, seed):
    rng = random.Random(seed)
    records = [{key: "x" + "".join(rng.choices('a ,;\t\n"é', k=rng.randrange(9))) for key in "abc"} for _ in range(30)]
    records[0]["a"] *= 30_000  # Beyond the limit of Python's own reader.
    assert records_of(write(tmp_path / "a.csv", table(records, delimiter=rng.choice(",;\t")))) == records


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('a,b\n"1\n1",2\n3,4,5\n', "line 4: .*3 cells, and the header 2"),
        ("a,b\n1,2\n3", "line 3: .*1 cells"),
        ('a,b\n1,2\n3,"cut\nshort', "line 3: .*end of data"),
        ("a,a\n1,2\n", "line 1: .*two columns are named 'a'"),
        ("My table,\na,b\n", "line 2: .*has no name.*first line must name"),
    ],
)
def test_a_broken_table_is_named_with_its_line(tmp_path, content, message):
    with pytest.raises(UserError, match=f"a.csv, {message}"):
        records_of(write(tmp_path / "a.csv", content))


def test_arrow_as_a_stream_and_as_a_file(tmp_path):
    rows = pyarrow.Table.from_pylist(SUMS)
    with pyarrow.ipc.new_stream(tmp_path / "stream", rows.schema) as writer:
        writer.write_table(rows, max_chunksize=5)
    pyarrow.feather.write_feather(rows, tmp_path / "a.feather", chunksize=5)
    for path in tmp_path / "stream", tmp_path / "a.feather":
        assert records_of(path) == SUMS
        with pytest.raises(UserError, match="cut is damaged or truncated Arrow"):
            records_of(write(tmp_path / "cut", path.read_bytes()[:-30]))


@pytest.mark.slow
def test_a_folder_from_save_to_disk(tmp_path):
    from datasets import Dataset, DatasetDict, Features, Json, List, load_from_disk

    chats = [[{"role": "user", "content": f"{i}?"}, {"role": "assistant", "content": f"{i}!"}] for i in range(12)]
    records = [{"messages": chat} for chat in chats]
    expected = scoring(write(tmp_path / "a.jsonl", jsonl(records))).fingerprint
    Dataset.from_list(records).save_to_disk(tmp_path / "one", num_shards=3)
    load_from_disk(tmp_path / "one").map(lambda record: {"more": 1})  # Leaves a file of its own in the folder.
    assert len(list(tmp_path.glob("one/*.arrow"))) == 4 and scoring(tmp_path / "one").fingerprint == expected
    Dataset.from_list(records, Features(messages=List(Json()))).save_to_disk(tmp_path / "json")
    assert scoring(tmp_path / "json").fingerprint == expected

    splits = {"train": Dataset.from_list(records[:9]), "validation": Dataset.from_list(records[9:])}
    DatasetDict(splits).save_to_disk(tmp_path / "two")
    assert "9 examples for training, 3 for validation" in TokenData(tmp_path / "two").describe()
    DatasetDict(splits | {"extra": splits["train"]}).save_to_disk(tmp_path / "three")
    with pytest.raises(UserError, match="belong to none: extra"):
        TokenData(tmp_path / "three").open()
