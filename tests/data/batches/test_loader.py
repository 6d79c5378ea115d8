import threading
from itertools import islice
from types import SimpleNamespace

import pytest
import torch

from lm_modules import Batch
from lm_modules.data.batches.loader import SampleCursor, TrainLoader
from lm_modules.errors import UserError


def numbers(first, count):
    samples = torch.arange(first, first + count)
    return Batch(samples, samples + 1)


def rank_of(ranks=1, rank=0, accumulation=1, step=0):
    """What the loader reads from a Trainer. tests/test_resume.py and tests/strategies use real ones."""
    return SimpleNamespace(
        distributed_sampler_kwargs={"num_replicas": ranks, "rank": rank},
        accumulate_grad_batches=accumulation,
        global_step=step,
        strategy=SimpleNamespace(root_device=torch.device("cpu")),
    )


def samples(batches):
    return [number for inputs, _ in batches for number in inputs.tolist()]


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize(("ranks", "accumulation", "micro_bsz"), [(1, 1, 12), (1, 4, 3), (2, 3, 2), (6, 1, 2)])
def test_every_division_gives_an_update_the_same_samples(ranks, accumulation, micro_bsz, workers):
    epochs = [
        list(TrainLoader(numbers, rank_of(ranks, rank, accumulation), SampleCursor(), micro_bsz, 5, workers))
        for rank in range(ranks)
    ]
    assert {len(epoch) for epoch in epochs} == {5 * accumulation}
    for update in range(5):
        batches = [batch for epoch in epochs for batch in epoch[update * accumulation : (update + 1) * accumulation]]
        assert sorted(samples(batches)) == list(range(12 * update, 12 * update + 12))


@pytest.mark.parametrize(("micro_bsz", "read_first"), [(5000, 4), (20_000, 1)])
def test_without_workers_only_small_batches_are_read_ahead(micro_bsz, read_first):
    firsts = []
    batches = iter(
        TrainLoader(lambda *span: firsts.append(span[0]) or numbers(*span), None, SampleCursor(), micro_bsz, 9)
    )
    first = next(batches)
    assert len(firsts) == read_first
    assert samples([first, *batches]) == list(range(9 * micro_bsz))


@pytest.mark.parametrize("workers", [0, 2])
def test_the_cursor_counts_batches_handed_out_and_not_those_read_ahead(workers):
    cursor, restored = SampleCursor(), SampleCursor()
    list(islice(TrainLoader(numbers, rank_of(2, 1), cursor, 3, 100, workers), 4))
    assert cursor.state_dict() == {"sample": 24}
    batches = iter(TrainLoader(numbers, rank_of(step=4), restored, 5, 100))  # Lightning may open it this early.
    restored.load_state_dict(cursor.state_dict())
    assert samples([next(batches)]) == [24, 25, 26, 27, 28]


def test_without_a_saved_position_the_step_decides():
    cursor = SampleCursor()
    assert samples(TrainLoader(numbers, rank_of(2, 1, 2, step=10), cursor, 1, 1)) == [41, 43]
    assert samples(TrainLoader(numbers, rank_of(), cursor, 1, 2)) == [0, 1]  # Another Trainer starts afresh.


def test_without_a_trainer_epochs_follow_one_another():
    loader = TrainLoader(numbers, None, SampleCursor(), 2, 2)
    assert samples([*loader, *loader]) == list(range(8))


def test_a_workers_error_arrives_unchanged_at_its_batch_and_the_workers_end():
    def read(first, count):
        if first == 2:
            raise UserError("Token 9 is too large.")
        return numbers(first, count)

    batches = iter(TrainLoader(read, None, SampleCursor(), 1, 50, workers=2))
    assert samples(islice(batches, 2)) == [0, 1]
    workers = [thread for thread in threading.enumerate() if thread.name.startswith("train-loader")]
    with pytest.raises(UserError, match=r"^Token 9 is too large\.$"):
        next(batches)
    for thread in workers:
        thread.join(30)
    assert workers and not any(thread.is_alive() for thread in workers)
