import json
import os
import pickle
import random
import time

import pytest

from lm_modules import TokenData
from lm_modules.data.files import cache, stream
from lm_modules.errors import UserError
from tests.data.files import batches_of, jsonl, scoring, text_of, tokens_of, write
from tests.harness import cli, read_rows

RECORDS = [{"prompt": f"{i}+1?", "completion": f" {i + 1}"} for i in range(30)]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LM_MODULES_CACHE", str(tmp_path / "cache"))
    return cache.cache_folder()


def flip(path, byte, bit=0):
    content = bytearray(path.read_bytes())
    content[byte] ^= 1 << bit
    with path.open("r+b") as file:
        file.write(content)


@pytest.mark.filterwarnings("ignore:The cache entry")
def test_no_flipped_bit_changes_a_batch_or_the_fingerprint(tmp_path, folder):
    def opened():
        data = TokenData(path, epoch_steps=3)
        return data.fingerprint, data.describe(), batches_of(data, 3)

    path, rng = write(tmp_path / "a.jsonl", jsonl(RECORDS)), random.Random(0)
    expected = opened()
    for file in sorted(folder.glob("*/*/*")):
        flip(file, rng.randrange(file.stat().st_size), rng.randrange(8))
        assert opened() == expected, file


@pytest.fixture
def large(tmp_path, manual, folder, monkeypatch):
    """A corpus whose entry is checked as it is read, and its file of tokens."""
    monkeypatch.setattr(cache, "_CHECKED_AT_ONCE", 0)
    data = scoring(path := write(tmp_path / "a.txt", manual[:70_000]), tokenizer="byte", micro_bsz=1)
    return path, data, next(folder.glob("tokens/*/tokens"))


@pytest.mark.parametrize("byte", [0, cache.CHECKED_BLOCK, 3 * cache.CHECKED_BLOCK - 1, -1])
def test_a_damaged_block_of_a_large_entry_stops_the_reader_and_the_next_start_mends_it(large, byte):
    path, data, tokens = large
    data = pickle.loads(pickle.dumps(data))  # As Lightning's spawning strategies pass it on.
    flip(tokens, byte)
    block_start = byte % path.stat().st_size // cache.CHECKED_BLOCK * cache.CHECKED_BLOCK
    with pytest.raises(UserError, match=f"damaged, in `tokens` from byte {block_start:,}. Give the same command again"):
        list(data.val_dataloader())
    with pytest.warns(UserWarning, match="damaged, and is made again"):
        assert bytes(tokens_of(path, tokenizer="byte")) == tokens.read_bytes() == path.read_bytes()


def test_a_damaged_entry_that_cannot_be_marked_asks_for_another_cache(large, monkeypatch):
    def read_only(self):
        raise PermissionError

    _, data, tokens = large
    monkeypatch.setattr(cache.CacheEntry, "invalidate", read_only)
    flip(tokens, 5)
    with pytest.raises(UserError, match=f"{tokens.parent} is damaged.*read-only, set LM_MODULES_CACHE"):
        list(data.val_dataloader())


@pytest.mark.filterwarnings("ignore:The cache entry")
def test_a_run_that_meets_damage_stops_and_then_ends_as_an_unbroken_one(tmp_path, manual, folder, monkeypatch):
    monkeypatch.setattr(cache, "_CHECKED_AT_ONCE", 0)
    path = write(tmp_path / "a.txt", manual[:3000])
    command = ["fit", "--model=LLaMA", "--n_layer=1", "--n_embd=16", "--ctx_len=8", "--lr=null", "--data.path", path]
    command.append("--loss_plot=null")

    def fit(name, steps, status=0):
        limits = f"--trainer.max_steps={steps}", "--trainer.log_every_n_steps=1"
        return cli(*command, "--run_dir", tmp_path / name, *limits, status=status)

    fit("whole", 2)
    fit("broken", 1)
    flip(next(folder.glob("tokens/*/tokens")), 5)
    assert "is damaged" in fit("broken", 2, status=2).err
    assert "Resuming from" in fit("broken", 2).out
    whole, broken = (read_rows(tmp_path / name, "train/loss") for name in ("whole", "broken"))
    assert [row["train/loss"] for row in broken] == [row["train/loss"] for row in whole] and len(whole) == 2


def test_tokens_that_are_deleted_before_a_process_maps_them_are_named(large):
    _, data, tokens = large
    tokens.unlink()
    stream._memory_map.cache_clear()  # As in a rank that was spawned after the data was opened.
    with pytest.raises(UserError, match="tokens was deleted while it was in use"):
        list(data.val_dataloader())


def test_a_run_survives_pruning(large):
    path, data, tokens = large
    cli("cache", "--keep_gb", 0)
    assert not tokens.exists()
    assert next(iter(data.val_dataloader())).inputs[0, :9].tolist() == list(path.read_bytes()[:9])


def released_entry(folder, key, tokens):
    """An entry as the first release wrote it for one document, with no checksums."""
    files = {"tokens": tokens, "ends": len(tokens).to_bytes(8, "little"), "scored": b"", "answers": b""}
    summary = {"dtype": "|u1", "tokens": len(tokens), "documents": 1, "left_out": 0, "scale": [1, 1], "digest": "0"}
    sizes = {name: write(folder / "tokens" / key / name, content).stat().st_size for name, content in files.items()}
    write(folder / "tokens" / key / "summary.json", json.dumps({"sizes": sizes, "summary": summary}))


def test_the_first_releases_entries_serve_for_text_and_never_for_records(tmp_path, folder):
    released_entry(folder, "b669d483744bb7ca9b4e719c0a3979be", b"from the entry")
    released_entry(folder, "c372c3881413a84eefdf1c34f3ab787f", b"from the entry")
    assert text_of(write(tmp_path / "a.txt", "some text"), tokenizer="byte") == "from the entry"
    assert text_of(write(tmp_path / "a.jsonl", '{"text": "some text"}'), tokenizer="byte") == "some text\n\n"


def test_pruning_deletes_what_was_used_longest_ago(tmp_path, folder):
    def left():
        return sorted(path.read_bytes()[:1] for path in folder.glob("tokens/*/tokens"))

    for letter in "abcd":
        scoring(write(tmp_path / letter, letter * 100_000), tokenizer="byte")
    for path in folder.glob("tokens/*/tokens"):
        os.utime(
            path.parent, (0, time.time() - 86400 * {b"a": 50, b"b": 40, b"c": 20, b"d": 10}[path.read_bytes()[:1]])
        )
    scoring(tmp_path / "a", tokenizer="byte")
    assert "holds 40" in cli("cache").out and len(left()) == 4
    assert "Deleted 1 entries" in cli("cache", "--keep_days", 30).out and left() == [b"a", b"c", b"d"]
    cli("cache", "--keep_gb", 0.00025)
    assert left() == [b"a", b"d"]
    with cache.locked("tokens", next(folder.glob("tokens/*/tokens")).parent.name):  # As while it is made.
        cli("cache", "--keep_gb", 0)
    assert len(left()) == 1
    assert "at least 0" in cli("cache", "--keep_days=-1", status=2).err
