"""A folder's held-out files are never trained on, and a token file is known by all its ids."""

import os
import zipfile

import numpy as np
import pytest

from lm_modules import TokenData
from lm_modules.errors import UserError
from tests.data.files import jsonl, scoring, write, write_numpy


def folder_of(root, *names):
    """Each file holds a letter of its own: a, b, c and so on."""
    for letter, name in zip("abcdefgh", names, strict=False):
        write(root / name, jsonl([{"text": letter * 40}]) if name.endswith(".jsonl") else letter * 40)
    return root


def letters(path, **settings):
    """Those of the training, the validation and the test split."""
    corpus = TokenData(path, tokenizer="byte", ctx_len=4, val_fraction=0, **settings).open()
    found = [b"".join(bytes(rows.stream.read_range(0, len(rows.stream)).tolist()) for rows in split) for split in
             (corpus.train, corpus.val, corpus.test)]  # fmt: skip
    return tuple("".join(sorted(set(text.decode()) - {"\n"})) for text in found)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["train.jsonl", "eval.jsonl", "test.jsonl"], ("a", "", "bc")),
        (["Training Set.txt", "DEV.txt", "testing.txt"], ("a", "b", "c")),
        (["train/test_drive.txt", "test/night_train.txt"], ("a", "", "b")),
        (["data/train-00000-of-00002.jsonl", "data/train-00001-of-00002.jsonl", "data/evaluation-00000-of-00001.jsonl"],
         ("ab", "", "c")),
        (["training_news.jsonl", "training_books.jsonl", "val.jsonl"], ("ab", "c", "")),
    ],
)  # fmt: skip
def test_files_are_placed_by_the_names_that_datasets_knows(tmp_path, names, expected):
    assert letters(folder_of(tmp_path / "corpus", *names)) == expected


@pytest.mark.parametrize(
    "names",
    [
        ["The Last Train.txt", "The Test.txt", "Emma.txt"],
        ["the_acid_test.txt", "night_train.txt", "emma.txt"],
        ["training.md", "evaluation.md", "index.md"],
        ["test/test_a.py", "train.py", "model.py"],
    ],
)
def test_a_shelf_or_a_manual_is_no_layout(tmp_path, names):
    assert letters(folder_of(tmp_path / "corpus", *names)) == ("abc", "", "")


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train.jsonl", "test.jsonl", "unsupervised.jsonl"], "belong to none: unsupervised.jsonl"),
        (["train/1.txt", "test/1.txt", "unsupervised/1.txt", "unsupervised/2.txt"], "belong to none: unsupervised\\."),
        (["wiki.train.txt", "wiki.test.txt", "wiki.extra.txt"], "belong to none: wiki.extra.txt"),
        (["corpus.txt", "test.txt"], "belong to none: corpus.txt"),
        (["validation.jsonl", "test.jsonl"], "nothing to train on.*validation.jsonl, .*test.jsonl"),
        (["en/train.jsonl", "en/test.jsonl", "de/train.jsonl"], "several configs.*: de/train.jsonl, en/train.jsonl"),
        (["en_train.jsonl", "en_test.jsonl", "de_train.jsonl", "de_test.jsonl"], "several configs.*de_train"),
        (["train_sft-00000-of-00001.jsonl", "train_gen-00000-of-00001.jsonl"], "several configs.*train_gen.*train_sft"),
    ],
)
def test_what_cannot_be_placed_is_refused_by_name_but_can_be_scored(tmp_path, names, message):
    folder = folder_of(tmp_path / "corpus", *names)
    with pytest.raises(UserError, match=message):
        letters(folder)
    assert f"{len(names)} files" in scoring(folder).describe()


def test_the_configs_that_a_card_lists_are_not_joined(tmp_path):
    folder = folder_of(tmp_path / "corpus", "news/0.jsonl", "books/0.jsonl")
    write(folder / "README.md", "---\nconfigs:\n- config_name: news\n- config_name: books\n---\n# Words\n")
    with pytest.raises(UserError, match="several configs of a data set: news, books"):
        letters(folder)
    assert letters([folder / "news", folder / "books"]) == ("ab", "", "")


def test_a_glob_or_a_val_path_places_the_rest(tmp_path):
    folder = folder_of(tmp_path / "corpus", "train.jsonl", "test.jsonl", "extra.jsonl")
    assert letters(folder / "*.jsonl") == ("ac", "", "b")
    assert letters(folder, val_path=folder / "extra.jsonl") == ("a", "c", "b")
    assert letters(folder / "test.jsonl") == letters(folder / "te*") == ("b", "", "")


def test_an_archive_with_a_test_set_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "wiki.zip", "w") as archive:
        for name in ("wiki/wiki.train.raw", "wiki/wiki.test.raw"):
            archive.writestr(name, name * 9)
    with pytest.raises(UserError, match="wiki.zip has held-out data.*wiki/wiki.test.raw. Unpack it"):
        letters(tmp_path / "wiki.zip")


def test_a_large_token_file_is_hashed_whole_and_once(tmp_path, monkeypatch):
    from lm_modules.data.files import stream

    def fingerprint(path):
        return TokenData(path, vocab_size=256).fingerprint

    tokens = np.resize(np.arange(251, dtype="u1"), 3_000_000)
    path = write_numpy(tmp_path / "a.npy", tokens)
    before = fingerprint(path)
    assert fingerprint(write_numpy(tmp_path / "wider.npy", tokens.astype("<u2"))) == before

    status = path.stat()
    tokens[25_000] += 1  # Between the first two sampled blocks.
    os.utime(write_numpy(path, tokens), ns=(status.st_atime_ns, status.st_mtime_ns))
    after = fingerprint(path)
    assert after != before
    monkeypatch.setattr(stream, "xxh3_128", None)
    assert fingerprint(path) == after
