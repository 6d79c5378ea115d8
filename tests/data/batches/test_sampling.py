import numpy as np
import pytest
import torch

from lm_modules import NanoGPT, TokenData
from lm_modules.data.batches.loader import EvaluationLoader, permute
from lm_modules.errors import UserError
from tests.harness import History, quiet_trainer

from ..files import batches_of, served, write, write_numpy


@pytest.fixture
def counter(tmp_path):
    """A corpus whose ids are their positions."""
    return write_numpy(tmp_path / "counter.npy", np.arange(1000))


def starts(data, count):
    return [row[0] for inputs, _ in batches_of(data, count) for row in inputs]


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 255, 1000, 4097])
def test_the_order_is_a_permutation(size):
    assert sorted(permute(index, size, "key") for index in range(size)) == list(range(size))


def test_the_order_is_well_mixed_at_any_size():
    for size in (5000, 10**12):
        order = np.array([permute(index, size, "key") for index in range(5000)]) / size
        assert abs(np.corrcoef(order[:-1], order[1:])[0, 1]) < 0.05
        assert np.histogram(order[:1000], 10, (0, 1))[0].min() > 65


def test_a_corpus_smaller_than_an_epoch_wraps_and_each_pass_visits_every_window_once(counter):
    data = TokenData(counter, ctx_len=10, micro_bsz=7, epoch_steps=100)
    passes = np.reshape(starts(data, 100)[: 89 * 7], (7, 89)).tolist()
    assert all(sorted(visited) == list(range(0, 890, 10)) for visited in passes)
    assert len(set(map(tuple, passes))) == 7
    assert data.derived_metrics({"tokens": 890 * 7}) == {"passes": 7}


def test_a_corpus_shorter_than_the_context_is_refused_with_both_lengths(counter):
    with pytest.raises(UserError, match="counter.npy has 1000 tokens, 900 of them for training.* context of 900"):
        TokenData(counter, ctx_len=900).open()
    assert starts(TokenData(counter, ctx_len=899, micro_bsz=2), 1) == [0, 0]


def test_sample_n_depends_on_the_seed_and_n_alone(counter):
    expected = starts(TokenData(counter, ctx_len=10, micro_bsz=12, seed=1), 20)
    torch.manual_seed(5)
    state = torch.get_rng_state()
    assert starts(TokenData(counter, ctx_len=10, micro_bsz=5, workers=2, seed=1), 48) == expected
    assert torch.equal(state, torch.get_rng_state())
    assert starts(TokenData(counter, ctx_len=10, micro_bsz=12, seed=2), 20) != expected


def test_the_order_and_the_fingerprint_stay_as_saved_runs_know_them(counter, tmp_path):
    data = TokenData(counter, ctx_len=10, micro_bsz=6, seed=42)
    text = TokenData(write(tmp_path / "a.txt", "to be or not to be"), ctx_len=4)
    assert starts(data, 1) == [640, 40, 790, 240, 10, 360]
    assert (data.fingerprint, text.fingerprint) == ("57c89891c5eae981", "7eb116f98b94567e")


def test_the_fingerprint_follows_content_tokenizer_and_split(tmp_path, manual):
    def fingerprint(name="a.txt", text=manual, **settings):
        return TokenData(write(tmp_path / name, text), **settings).fingerprint

    assert fingerprint() == fingerprint("moved.txt", ctx_len=7, micro_bsz=1, seed=3)
    swapped = manual[:70_000] + manual[70_001] + manual[70_000] + manual[70_002:]
    assert (
        len({fingerprint(), fingerprint(text=swapped), fingerprint(tokenizer="byte"), fingerprint(val_tokens=9)}) == 4
    )


@pytest.mark.parametrize(
    ("settings", "val", "test"),
    [({}, 900, 1000), ({"val_tokens": 30}, 970, 1000), ({"val_fraction": 0.05, "test_fraction": 0.05}, 900, 950)],
)
def test_the_splits_do_not_overlap(counter, settings, val, test):
    data = TokenData(counter, ctx_len=1, micro_bsz=100, epoch_steps=10, **settings)
    assert {row[0] for _, targets in batches_of(data, 10) for row in targets} == set(range(1, val))
    assert served(data.val_dataloader()) == list(range(val, test))
    assert served(data.test_dataloader()) == list(range(test, 1000) or range(val, 1000))


@pytest.mark.parametrize(("ranks", "ctx_len"), [(1, 16), (3, 7), (2, 128)])
def test_evaluation_gives_each_token_to_one_rank_and_all_ranks_as_many_batches(counter, ranks, ctx_len):
    splits = TokenData(counter, ctx_len=ctx_len).open()
    loaders = [EvaluationLoader(splits, "val", 2, rank, ranks) for rank in range(ranks)]
    assert {len(list(loader)) for loader in loaders} == {len(loaders[0])}
    pairs = [(x[y >= 0], y[y >= 0]) for loader in loaders for x, y in loader]
    assert all(torch.equal(x + 1, y) for x, y in pairs)
    assert sorted(torch.cat([y for _, y in pairs]).tolist()) == list(range(901, 1000))


def test_corpora_are_mixed_by_weight_and_each_makes_whole_passes(tmp_path):
    sizes = [1000, 200, 500]
    paths = [write_numpy(tmp_path / f"{i}.npy", 1000 * i + np.arange(size)) for i, size in enumerate(sizes)]
    data = TokenData(paths, mix=[0.5, 0.3, 0.2], ctx_len=10, micro_bsz=10)
    drawn = np.array(starts(data, 30))
    assert all(np.bincount(batch // 1000).tolist() == [5, 3, 2] for batch in drawn.reshape(30, 10))
    assert all(
        sorted(visited) == list(range(1000, 1170, 10)) for visited in drawn[drawn // 1000 == 1][:85].reshape(5, 17)
    )
    assert served(data.val_dataloader()) == [*range(900, 1000), *range(1181, 1200), *range(2451, 2500)]


def test_a_trainer_runs_without_validation_and_refuses_to_resume_on_other_data(counter, tmp_path, recwarn):
    def fit(path, steps, ckpt_path=None):
        history, model = History(), NanoGPT(vocab_size=1000, ctx_len=8, n_layer=1, n_head=1, n_embd=8)
        trainer = quiet_trainer(max_steps=steps, callbacks=[history])
        trainer.fit(model, TokenData(path, ctx_len=8, val_fraction=0), ckpt_path=ckpt_path)
        return trainer

    trainer = fit(counter, 2)
    assert trainer.global_step == 2 and "val/loss" not in trainer.callback_metrics
    assert not [str(w.message) for w in recwarn if "loader" in str(w.message).lower() or "length" in str(w.message)]
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    other = write_numpy(tmp_path / "other.npy", np.arange(999))
    with pytest.raises(UserError, match="other data.*--weights"):
        fit(other, 3, tmp_path / "a.ckpt")
    scores = quiet_trainer().validate(trainer.model, TokenData(other, ctx_len=8), tmp_path / "a.ckpt", verbose=False)
    assert scores[0]["val/loss"] == pytest.approx(np.log(1000), abs=0.2)
