"""Rows of several examples, of pairs, of chats beside plain text, and of whole documents."""

import math
import random
from collections import Counter

import numpy as np
import pytest
import torch

from lm_modules import LLaMA, TokenData
from lm_modules.callbacks import FileLog, RunCheckpoint
from lm_modules.data.batches.loader import EvaluationLoader
from lm_modules.data.batches.rows import best_fit
from lm_modules.errors import UserError
from tests.harness import quiet_trainer, read_rows

from ..files import jsonl, scoring, write, write_binidx, write_numpy

RECORDS = [{"prompt": f"{i:02}" + "p" * (i * 7 % 23), "completion": "a" * (1 + i % 5)} for i in range(50)]


def pieces(batch):
    """The inputs and the scored targets of each document in a batch that has any."""
    found = []
    positions = batch.positions
    if positions is None:
        positions = torch.arange(batch.inputs.shape[1]).expand_as(batch.inputs)
    for inputs, targets, places in zip(*batch, positions, strict=True):
        starts = (places == 0).nonzero()[:, 0].tolist()
        for start, stop in zip(starts, [*starts[1:], len(places)], strict=True):
            assert places[start:stop].tolist() == list(range(stop - start))
            if scored := [token for token in targets[start:stop].tolist() if token >= 0]:
                found.append((bytes(inputs[start:stop].tolist()).rstrip(b"\0"), bytes(scored)))
    return found


def all_pieces(loader):
    return [piece for batch in loader for piece in pieces(batch)]


def model():
    torch.manual_seed(0)
    return LLaMA(vocab_size=256, n_layer=1, n_head=2, n_embd=16)


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "a.jsonl", jsonl(RECORDS))


@pytest.mark.parametrize("seed", range(20))
def test_rows_are_as_full_as_best_fit_decreasing_makes_them(seed):
    rng = random.Random(seed)
    capacity = rng.randrange(1, 60)
    lengths = [min(capacity, math.ceil(rng.expovariate(3 / capacity))) for _ in range(rng.randrange(1, 300))]
    filled = []
    for length in sorted(lengths, reverse=True):
        fullest = max((used for used in filled if used + length <= capacity), default=0)
        if fullest:
            filled.remove(fullest)
        filled.append(fullest + length)
    assert sorted(np.bincount(best_fit(np.array(lengths), capacity), lengths)) == sorted(filled)


def test_a_packed_pass_has_each_example_once_with_positions_of_its_own(path):
    settings = {"tokenizer": "byte", "ctx_len": 64, "micro_bsz": 1}
    alone, packed = TokenData(path, epoch_steps=45, **settings), TokenData(path, pack=True, **settings)
    packed.epoch_steps = rows = packed.samples_per_pass
    expected = all_pieces(alone.train_dataloader())
    tokens = sum(len(inputs) for inputs, _ in expected)
    assert (alone.samples_per_pass, rows) == (45, math.ceil(tokens / 64))
    loader = packed.train_dataloader()
    first, second = all_pieces(loader), all_pieces(loader)
    assert first != second and sorted(first) == sorted(second) == sorted(expected)
    assert sorted(all_pieces(packed.val_dataloader())) == sorted(all_pieces(alone.val_dataloader()))
    assert packed.tokens_per_sample == round(tokens / rows) and f"packed into {rows} rows" in packed.describe()
    assert packed.derived_metrics({"tokens": 3 * rows * packed.tokens_per_sample}) == {"passes": 3}
    assert packed.fingerprint != alone.fingerprint


def test_packing_changes_no_score(path):
    def scores(**settings):
        data = scoring(path, tokenizer="byte", ctx_len=64, **settings)
        [metrics] = quiet_trainer().validate(model(), data, verbose=False)
        return metrics | data.derived_metrics(metrics)

    assert scores(pack=True) == pytest.approx(scores(), rel=1e-5)


@pytest.mark.slow
def test_a_packed_run_resumes_exactly_with_another_batch_size_but_not_unpacked(path, tmp_path):
    def fit(steps, micro_bsz=4, resume=None, pack=True):
        data = TokenData(path, None, "auto", "byte", 64, micro_bsz, 3, pack=pack, val_fraction=0)
        folder = tmp_path / f"{steps} {micro_bsz} {pack} {bool(resume)}"
        settings = {"accumulate_grad_batches": 4 // micro_bsz, "log_every_n_steps": 1}
        trainer = quiet_trainer(
            max_steps=steps, callbacks=[FileLog(folder), saver := RunCheckpoint(folder)], **settings
        )
        trainer.fit(model(), data, ckpt_path=resume)
        return [row["train/loss"] for row in read_rows(folder, "train/loss")], saver.latest()

    expected, (_, saved) = fit(7)[0][2:], fit(2)
    assert fit(7, resume=saved)[0] == expected
    assert fit(7, 2, saved)[0] == pytest.approx(expected, abs=1e-5)
    with pytest.raises(UserError, match="data.pack differs"):
        fit(7, resume=saved, pack=False)


DOCUMENTS = [bytes([65 + i]) * length for i, length in enumerate([3, 1, 12, 8, 2, 20, 5])]


@pytest.fixture(params=["records", "binidx", "files"])
def documents(request, tmp_path):
    """A corpus, and the tokens of its documents."""
    if request.param == "records":
        path = write(tmp_path / "a.jsonl", jsonl({"text": text.decode()} for text in DOCUMENTS))
        return path, [text + b"\n\n" for text in DOCUMENTS]
    for i, half in enumerate([DOCUMENTS[:3], DOCUMENTS[3:]] if request.param == "binidx" else []):
        write_binidx(tmp_path / str(i), list(map(list, half)))
    for i, text in enumerate(DOCUMENTS if request.param == "files" else []):
        write(tmp_path / f"{i}.txt", text)
    return tmp_path, DOCUMENTS


@pytest.mark.parametrize("ctx_len", [4, 7, 100])
def test_packed_documents_see_and_predict_only_themselves(documents, ctx_len):
    path, texts = documents
    data = scoring(path, tokenizer="byte", ctx_len=ctx_len, pack=True)
    found = all_pieces(data.val_dataloader())
    assert all(len(set(inputs + targets) - {10}) <= 1 for inputs, targets in found)
    assert b"".join(targets for _, targets in found) == b"".join(text[1:] for text in texts)
    assert len(found) <= len(texts) + sum(map(len, texts)) // ctx_len


def test_packing_refuses_tokens_without_documents(tmp_path):
    with pytest.raises(UserError, match="data.pack .*a.npy does not record where they end"):
        TokenData(write_numpy(tmp_path / "a.npy", np.arange(99)), ctx_len=8, pack=True).open()


def whole_documents(path, **settings):
    arguments = {"path": path, "tokenizer": "byte", "ctx_len": 4} | settings
    return TokenData.for_command(arguments, score_all=True, score_documents=True)


def test_whole_documents_have_one_width_on_all_ranks(documents):
    path, texts = documents
    splits = whole_documents(path).open()
    ranks = [list(EvaluationLoader(splits, "val", 2, rank, 2)) for rank in range(2)]
    assert [batch.inputs.shape[1] for batch in ranks[0]] == [batch.inputs.shape[1] for batch in ranks[1]]
    assert sorted(all_pieces(ranks[0] + ranks[1])) == sorted((text[:-1], text[1:]) for text in texts if text[1:])


def test_whole_examples_are_not_truncated(path, recwarn):
    data = whole_documents(path, pack=True)
    assert all_pieces(data.val_dataloader()) == all_pieces(scoring(path, tokenizer="byte").val_dataloader())
    assert not recwarn.list


@pytest.mark.filterwarnings("ignore:.*truncated")
@pytest.mark.parametrize("ctx_len", [64, 16])
def test_pairs_stay_together_with_one_prompt(tmp_path, ctx_len):
    records = [{"prompt": "p" * 12 + f"{i:02}:", "chosen": "+" * (1 + i), "rejected": "-" * (9 - i)} for i in range(9)]
    path = write(tmp_path / "a.jsonl", jsonl(records))
    splits = {"val_fraction": 0.15, "test_fraction": 0.05, "holdout": "end"}
    data = TokenData(path, None, "auto", "byte", ctx_len, 3, 2, pairs=True, overlong="truncate", **splits)
    assert data.samples_per_pass == 6 and "6 pairs for training, 2 for validation, 1 for testing" in data.describe()
    numbers = []
    for batch in [*data.train_dataloader(), *data.val_dataloader(), *data.test_dataloader()]:
        rows = pieces(batch)
        assert batch.paired and len(rows) == len(batch.inputs)
        for (good, chosen), (bad, rejected) in zip(rows[::2], rows[1::2], strict=True):
            assert good.split(b":")[0] == bad.split(b":")[0] and (chosen[:1], rejected[:1]) == (b"+", b"-")
            numbers.append(int(good.split(b":")[0][-2:]))
    assert sorted(numbers[:6]) + numbers[6:] == list(range(9))
    with pytest.raises(UserError, match="data.pairs .* data.pack"):
        TokenData(path, pairs=True, pack=True).open()


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("one_file", [False, True])
def test_answers_and_plain_text_share_a_run_and_a_pass_scores_all_once(tmp_path, one_file, pack):
    text = "".join(random.Random(0).choices("XYZ", k=150))
    paths = [write(tmp_path / "a.jsonl", jsonl(RECORDS[:9] + [{"text": text}] * one_file))]
    paths += [] if one_file else [write(tmp_path / "b.txt", text)]
    data = TokenData(paths, tokenizer="byte", ctx_len=40, micro_bsz=1, val_fraction=0, pack=pack)
    data.epoch_steps = data.samples_per_pass
    expected = text[1:] + "\n\n" * one_file + "".join(record["completion"] + "\n\n" for record in RECORDS[:9])
    assert Counter(b"".join(scored for _, scored in all_pieces(data.train_dataloader()))) == Counter(expected.encode())
    assert not data.has_answers and "0 truncated" in data.describe()
    sources = {batch.source for batch in TokenData(paths, tokenizer="byte", pack=pack).val_dataloader()}
    assert sources == ({None} if one_file else {"text", "answers"})


def test_the_examples_of_one_chat_stay_in_one_split(tmp_path):
    """This template shows only the last question, so each answer makes an example of its own."""
    template = (
        "{% set last = messages | selectattr('role', '==', 'user') | list | last %}{{ last.content }}="
        "{% if messages[-1].role == 'assistant' %}{{ messages[-1].content }}\n\n{% endif %}"
    )
    turns = [("user", "?"), ("assistant", "!")] * 3
    chats = [{"messages": [{"role": role, "content": f"{i}{mark}"} for role, mark in turns]} for i in range(5)]
    path = write(tmp_path / "a.jsonl", jsonl(chats))
    data = TokenData(path, tokenizer="byte", chat_template=template, val_fraction=0.1, test_fraction=0.1)
    val, test = (
        [inputs[:1] for inputs, _ in all_pieces(each)] for each in (data.val_dataloader(), data.test_dataloader())
    )
    assert (val, test) == (val[:1] * 3, test[:1] * 3) and val != test
    assert data.samples_per_pass == 9
