"""Chunks and state tuning under every strategy, on two real processes."""

import pytest
from numpy.linalg import norm

from lm_modules import RWKV, Batch
from tests.strategies.ranks import on_ranks
from tests.strategies.runs import Watch, make_trainer

from .tiny import PACKED, noisy

CASES = {
    "chunks": ("7", {"chunk_len": 8}),
    "chunks and LoRA": ("4", {"chunk_len": 8, "lora_rank": 2}),
    "state": ("6", {"state_tuning": True, "grad_cp": True}),
    "state and chunks": ("7", {"state_tuning": True, "chunk_len": 8, "grad_cp": True}),
}
STEPS = 3
STRATEGIES = ["ddp", "fsdp", "deepspeed_stage_2", "zero3"]


def batches(rank):
    """The ranks' samples differ in length, and so in their number of chunks, as padded examples do."""
    for lengths in [(21, 5), (9, 17), (6, 3)]:
        for own in [0, 1] if rank is None else [rank]:
            yield Batch(*(x[own, None, : lengths[own]].clone() for x in (*PACKED, PACKED.positions)))


class Copying(RWKV):
    """Only the batch's context tells its network where the documents lie."""

    def loss(self, batch):
        return super().loss((batch.inputs.clone(), batch.targets))


def train(strategy, devices, **overrides):
    found = {}
    for name, (variant, settings) in CASES.items():
        kind = Copying if name == "chunks" and devices > 1 else RWKV
        model, watch = noisy(variant, kind, **settings | overrides), Watch(None)
        accumulation = {"accumulate_grad_batches": 2 // devices, "max_steps": STEPS}
        trainer = make_trainer(model, strategy, devices, callbacks=[watch], gradient_clip_val=0.3, **accumulation)
        trainer.fit(model, batches(None if devices == 1 else trainer.global_rank))
        changes = {key: (x - watch.start[key]).numpy() for key, x in watch.end.items() if not x.equal(watch.start[key])}
        found[name] = watch.losses, watch.norms, changes
    return found


@pytest.fixture(scope="module")
def alone():
    return train("auto", 1, chunk_len=0, grad_cp=False)


def train_under_each():
    return {strategy: train(strategy, 2) for strategy in STRATEGIES}


@pytest.fixture(scope="module")
def together():
    return on_ranks(2, train_under_each)[0]


@pytest.mark.slow
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_two_ranks_train_as_one_process_does_on_whole_samples(strategy, alone, together):
    for name, (losses, norms, changes) in together[strategy].items():
        assert losses == pytest.approx(alone[name][0], abs=1e-5), name
        assert norms == pytest.approx(alone[name][1], rel=1e-4), name
        assert len(losses) == STEPS
        assert changes.keys() == alone[name][2].keys(), name
        for key, wanted in alone[name][2].items():  # A loss hardly shows it if two small weights swap gradients.
            assert norm(changes[key] - wanted) <= 1e-2 * norm(wanted), (name, key)
        if "state" in name:
            assert set(changes) == {f"network.blocks.{index}.att.time_state" for index in (0, 1)}
