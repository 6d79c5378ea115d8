"""`prepare`."""

import os

import pytest

from lm_modules.errors import UserError
from tests.data.files import jsonl, read_binidx, scoring, text_of, tokens_of, write
from tests.harness import cli


@pytest.fixture
def bpe_file(tmp_path):
    """A byte-level tokenizer.json whose EOS token has id 0."""
    from tokenizers import ByteLevelBPETokenizer

    tokenizer, path = ByteLevelBPETokenizer(), tmp_path / "tokenizer.json"
    tokenizer.train_from_iterator(["one two one"], special_tokens=["<|endoftext|>"], show_progress=False)
    tokenizer.save(str(path))
    return path


def test_speeches_give_the_documents_of_rwkv_lm(shared, tmp_path):
    result = cli("prepare", shared / "data/speeches.jsonl", "--tokenizer", "world", "--out", tmp_path / "new/speeches")
    assert "600 documents, 24,023 tokens" in result.out
    documents = read_binidx(tmp_path / "new/speeches")
    assert sorted(documents) == sorted(read_binidx(shared / "data/speeches"))
    assert sorted(os.listdir(tmp_path / "new")) == ["speeches.bin", "speeches.idx", "speeches.meta.json"]
    assert tokens_of(shared / "data/speeches.jsonl", tokenizer="world") == sum(documents, [])
    assert scoring(tmp_path / "new/speeches").tokenizer_record == {"kind": "world"}


def test_prepared_files_carry_their_tokenizer(tmp_path, bpe_file):
    files = write(tmp_path / "a.txt", "one"), write(tmp_path / "b.jsonl", jsonl([{"id": "1", "body": "two"}]))
    cli("prepare", files[0], "--tokenizer", bpe_file, "--out", tmp_path / "out.bin")
    assert read_binidx(tmp_path / "out") == [[*scoring(tmp_path / "out").tokenizer.encode("one"), 0]]
    assert "--text_key" in cli("prepare", *files, "--tokenizer", "char", "--out", tmp_path / "out", status=2).err
    assert text_of(tmp_path / "out") == "one"
    cli("prepare", files[1], "--tokenizer", "char", "--text_key", "body", "--out", tmp_path / "out")
    assert text_of(tmp_path / "out") == "two\n\n"
    with pytest.raises(UserError, match="same ids mean other text"):
        scoring(tmp_path / "out", tokenizer="byte")


def test_prepare_refuses_what_would_lose_something(tmp_path):
    def refusal(path, out="out"):
        return cli("prepare", path, "--tokenizer", "byte", "--out", tmp_path / "to" / out, status=2).err

    foreign = write(tmp_path / "to/mine.bin", "precious")
    assert "did not write it" in refusal(write(tmp_path / "splits/train.txt", "text"), "mine")
    assert "held-out" in refusal(write(tmp_path / "splits/val.txt", "text").parent)
    assert "cannot mark answers" in refusal(write(tmp_path / "a.jsonl", jsonl([{"prompt": "a", "completion": "b"}])))
    assert "line 2" in refusal(write(tmp_path / "b.jsonl", '{"text": "a"}\n{'))
    assert os.listdir(foreign.parent) == ["mine.bin"] and foreign.read_text() == "precious"
