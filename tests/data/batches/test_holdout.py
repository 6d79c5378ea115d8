"""Which records are held out."""

import random
from collections import Counter

import pytest

from lm_modules import TokenData
from lm_modules.batch import IGNORE

from ..files import jsonl, write

TOPICS = ("ash", "birch", "cedar", "elm", "fir")


def sorted_texts(each=20, copies=2):
    return [f"{topic} {number}." for topic in TOPICS for number in range(each) for _ in range(copies)]


def records(texts, kind):
    """Twins differ in a field that is not read."""
    if kind == "documents":
        return [{"id": number, "text": text} for number, text in enumerate(texts)]
    return [{"id": number, "prompt": "Tree:", "completion": text} for number, text in enumerate(texts)]


def opened(tmp_path, texts, kind, **settings):
    path = write(tmp_path / "trees.jsonl", jsonl(records(texts, kind)))
    return TokenData(path, **{"tokenizer": "char", "ctx_len": 32} | settings)


def texts_in(data, split):
    """The documents, or the answers, of a split."""
    found = []
    for rows in getattr(data.open(), split):
        if data.has_answers:
            targets = [rows[index].targets for index in range(len(rows))]
            found += [data.tokenizer.decode(ids[ids != IGNORE].tolist()) for ids in targets]
        else:
            text = data.tokenizer.decode(rows.stream.read_range(0, len(rows.stream)).tolist())
            found += [part + "." for part in text.split(".")[:-1]]
    return [text.strip() for text in found]


both_kinds = pytest.mark.parametrize("kind", ["answers", "documents"])


@both_kinds
def test_a_sorted_file_holds_out_no_whole_topic_and_keeps_twins_together(tmp_path, kind):
    data = opened(tmp_path, sorted_texts(), kind, test_fraction=0.1)
    train, val, test = (texts_in(data, split) for split in ("train", "val", "test"))
    assert Counter(train + val + test) == Counter(sorted_texts())
    assert (len(val), len(test)) == (20, 20)
    assert not set(train) & set(val) and not set(train) & set(test) and not set(val) & set(test)
    assert {text.split()[0] for text in train} == set(TOPICS)
    assert len({text.split()[0] for text in val}) >= 3


@both_kinds
def test_the_split_follows_the_content_and_the_seed_alone(tmp_path, kind):
    def held_out(texts, **settings):
        return set(texts_in(opened(tmp_path, texts, kind, **settings), "val"))

    texts = sorted_texts()
    usual = held_out(texts, seed=1)
    assert held_out(random.Random(0).sample(texts, len(texts)), seed=1) == usual
    assert held_out(texts, seed=1, tokenizer="byte", ctx_len=24, test_fraction=0.2) == usual
    assert held_out(texts, seed=2) != usual
    assert held_out(texts, seed=2, holdout_seed=1) == usual


@both_kinds
def test_the_end_is_held_out_on_request(tmp_path, kind):
    texts = sorted_texts(copies=1)
    assert texts_in(opened(tmp_path, texts, kind, holdout="end"), "val")[-9:] == texts[-9:]


def test_running_text_keeps_its_tail(tmp_path):
    texts = sorted_texts(copies=1)
    data = TokenData(write(tmp_path / "trees.txt", "\n".join(texts)), ctx_len=32)
    assert texts_in(data, "val")[-9:] == texts[-9:]


@both_kinds
def test_a_record_that_fills_half_the_file_is_trained_on(tmp_path, kind):
    texts = sorted_texts(each=5, copies=1) + ["oak 0."] * 25
    for seed in range(12):
        val = texts_in(opened(tmp_path, texts, kind, seed=seed), "val")
        assert len(val) == 5 and "oak 0." not in val


@both_kinds
def test_val_tokens_limits_what_is_held_out_and_the_rest_is_trained_on(tmp_path, kind):
    data = opened(tmp_path, sorted_texts(), kind, val_tokens=80)
    assert 0 < data.open().val[0].tokens <= 80
    assert Counter(texts_in(data, "train") + texts_in(data, "val")) == Counter(sorted_texts())


def test_packed_documents_start_anew_where_a_held_out_one_lay(tmp_path):
    data = opened(tmp_path, sorted_texts(copies=1), "documents", pack=True, epoch_steps=4, micro_bsz=8)
    for batch in [*data.train_dataloader(), *data.val_dataloader()]:
        for inputs, positions in zip(batch.inputs.tolist(), batch.positions.tolist(), strict=True):
            text = data.tokenizer.decode(inputs)
            starts = [place for place in range(1, len(text)) if text[place - 1] == "\n" and text[place].isalpha()]
            assert starts == [place for place in range(1, len(text)) if not positions[place] and text[place].isalpha()]


@both_kinds
def test_a_new_tokenizer_is_not_trained_on_held_out_records(tmp_path, kind):
    """Each record has a word of its own, often enough to become a token."""
    words = [f"{first}{second}qz" for first in "bcdfg" for second in "aeiou"]
    texts = [f" {word}" * 30 + "." for word in words]
    data = opened(tmp_path, texts, kind, tokenizer="bpe:400", ctx_len=128)
    held_out = {text.split()[0] for text in texts_in(data, "val")}
    assert held_out and held_out <= {word for word in words if len(data.tokenizer.encode(f" {word}")) > 1}
    assert sum(len(data.tokenizer.encode(f" {word}")) > 1 for word in words) == 3
