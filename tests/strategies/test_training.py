"""Every engine, on real processes, against one process with the same global batch."""

from functools import cache
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from pytorch_lightning import Callback
from pytorch_lightning.strategies import DDPStrategy, DeepSpeedStrategy, ModelParallelStrategy

from lm_modules.ops import cpu, linear

from .pool import on_pool
from .runs import CLIP, MODELS, TIME, VOCAB, Batches, build, make_trainer, train, update_batch

pytestmark = pytest.mark.slow

ENGINES = ["ddp", "fsdp", "deepspeed_stage_1", "deepspeed_stage_2", "zero3"]
SHARDED = ["fsdp", "zero3", "tensor_parallel"]


# The second update has a micro-batch without targets, and the third shows what that did. LLaMA also makes ten.
STEPS = 3


@cache
def one_process(model, masked=True, steps=STEPS):
    return on_pool(1, train, model, "auto", 1, steps, masked, accumulate_grad_batches=1)[0]


def assert_same_run(run, expected, steps=STEPS):
    assert len(expected.losses) == steps and min(expected.norms) > CLIP
    assert run.losses == pytest.approx(expected.losses, abs=1e-4, rel=0)
    # RWKV-5 and 6 start with norms over 1,000, where one float32 rounding is more than 1e-4.
    assert run.norms == pytest.approx(expected.norms, abs=1e-4, rel=2e-6)
    torch.testing.assert_close(run.start, expected.start, atol=0, rtol=0)
    torch.testing.assert_close(run.end, expected.end, atol=3e-4, rtol=0)  # A tenth of one update.


def check(model, strategy, ranks=2, steps=STEPS, masked=True, **settings):
    """Hold a run to that of one process, and return the share of the weights that rank 0 holds."""
    first, *others = on_pool(ranks, train, model, strategy, ranks, steps, masked, silent=True, **settings)
    expected = one_process(model, masked, steps)
    assert_same_run(first, expected, steps)
    assert all(other.losses == first.losses for other in others)
    return first.held / expected.held


def models_of(strategy):
    return ["rwkv4", "rwkv7", "llama", "nanogpt", "lora"] if strategy == "deepspeed_stage_1" else list(MODELS)


@pytest.mark.parametrize(
    ("strategy", "model"), [(strategy, model) for strategy in ENGINES for model in models_of(strategy)]
)
def test_masked_batches_of_unequal_length_train_as_on_one_process(strategy, model):
    share = check(model, strategy, steps=10 if model == "llama" else STEPS)
    assert share < 0.65 if strategy in SHARDED else share == 1


@pytest.mark.parametrize("strategy", [*ENGINES, "tensor_parallel"])
def test_plain_batches_with_activation_checkpointing(strategy):
    check("llama", strategy, masked=False, options={"grad_cp": True})


@pytest.mark.parametrize("strategy", ["fsdp", "zero3"])
@pytest.mark.parametrize("model", ["rwkv7", "lora", "gpt2"])
def test_activation_checkpointing_with_unused_frozen_or_tied_weights(model, strategy):
    check(model, strategy, options={"grad_cp": True})


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_offload(stage):
    check("rwkv7", f"deepspeed_stage_{stage}_offload")


def train_on_our_matmul(*arguments):
    with mock.patch.object(cpu, "mkl_is_slow", return_value=True), mock.patch.object(linear, "_MIN_WORK", 1):
        return train(*arguments)


@pytest.mark.parametrize("strategy", ["fsdp", "zero3"])
def test_the_cpus_matmul_kernel_multiplies_gathered_weights(strategy):
    assert_same_run(on_pool(2, train_on_our_matmul, "rwkv7", strategy, 2, STEPS)[0], one_process("rwkv7"))


def test_tensor_parallelism():
    assert check("llama", "tensor_parallel") < 0.65


@pytest.mark.parametrize(("strategy", "ranks"), [("fsdp-and-tensor", 4), ("fsdp", 1), ("zero3", 1), ("zero3", 4)])
def test_other_numbers_of_ranks(strategy, ranks):
    check("llama", strategy, ranks)


@pytest.mark.parametrize("stock", [DDPStrategy, DeepSpeedStrategy, ModelParallelStrategy])
def test_lightnings_own_strategy_objects_give_the_right_loss(stock):
    run = on_pool(2, train, "llama", stock, 2, STEPS)[0]
    assert_same_run(run, one_process("llama"))


@pytest.mark.parametrize(
    ("model", "strategy", "precision"),
    [(model, strategy, "bf16-mixed") for model in ("rwkv4", "rwkv7", "nanogpt") for strategy in ("fsdp", "zero3")]
    + [("llama", strategy, "bf16-mixed") for strategy in [*ENGINES, "tensor_parallel"]]
    + [("llama", strategy, "bf16-true") for strategy in ("fsdp", "zero3")]
    + [("lora", "fsdp", "bf16-mixed"), ("gpt2", "zero3", "bf16-mixed")],
)
def test_half_precision_stays_close(model, strategy, precision):
    options = {"allow_bf16_true": strategy == "fsdp"}
    run = on_pool(2, train, model, strategy, 2, STEPS, precision=precision, options=options)[0]
    expected = one_process(model)
    assert run.losses != expected.losses
    assert run.losses == pytest.approx(expected.losses, rel=0.01)
    assert run.norms == pytest.approx(expected.norms, rel=0.05)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "tensor_parallel"])
def test_fp16_stays_close(strategy):
    run = on_pool(2, train, "llama", strategy, 2, STEPS, masked=False, precision="16-mixed")[0]
    assert run.losses != one_process("llama", False).losses
    assert run.losses == pytest.approx(one_process("llama", False).losses, rel=1e-3)


def overflow_on_rank_1():
    """Spoil a single number of the gradient's last shard, in the only update."""

    class Spoil(Callback):
        def on_after_backward(self, trainer, model):
            if trainer.global_rank == 1 and model.network.head.weight.grad is not None:  # After the last micro-batch.
                model.network.head.weight.grad.to_local()[-1, -1] = torch.inf

    return train("llama", "fsdp", 2, steps=1, masked=False, precision="16-mixed", callbacks=[Spoil()])


def test_an_fp16_overflow_in_one_shard_skips_the_update_on_every_rank():
    run = on_pool(2, overflow_on_rank_1)[0]
    torch.testing.assert_close(run.end, run.start, atol=0, rtol=0)


def short_epochs(strategy, devices):
    """Three micro-batches an epoch, two to an update: every second update is short."""
    model = build("llama", n_layer=1)
    trainer = make_trainer(model, strategy, devices, max_epochs=3, accumulate_grad_batches=2, gradient_clip_val=CLIP)

    class Three:
        def __len__(self):
            return 3

        def __iter__(self):
            for step in range(3):
                yield [part.chunk(devices)[trainer.global_rank] for part in update_batch(step, masked=True)]

    trainer.fit(model, Three())
    return trainer.global_step, *(float(trainer.callback_metrics[f"train/{name}"]) for name in ("loss", "grad_norm"))


@pytest.mark.parametrize("strategy", ["deepspeed_stage_1", "deepspeed_stage_2_offload", "zero3"])
def test_an_epoch_that_ends_in_a_short_update(strategy):
    expected = on_pool(1, short_epochs, "auto", 1)[0]
    assert expected[0] == 6
    assert on_pool(2, short_epochs, strategy, 2)[0] == pytest.approx(expected, abs=1e-4)


def dropout_masks(strategy):
    class Masks(Callback):
        def on_train_batch_start(self, *_):
            masks.append(F.dropout(torch.ones(64)).tolist())

    masks, model = [], build("llama", n_layer=1, dropout=0.1)
    trainer = make_trainer(model, strategy, 2, max_steps=2, callbacks=[Masks()])
    trainer.fit(model, Batches(trainer, masked=False))
    return masks


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "zero3", "tensor_parallel"])
def test_ranks_drop_differently_unless_they_share_a_batch(strategy):
    first, second = on_pool(2, dropout_masks, strategy)
    assert [a == b for a, b in zip(first, second, strict=True)] == [strategy == "tensor_parallel"] * 2


def scored(strategy, devices, after_fit):
    """Rank 0 has one window to score, and any other rank only padding."""
    model = build("nanogpt", n_layer=1)
    trainer = make_trainer(model, strategy, devices, max_steps=2)
    if after_fit:
        trainer.fit(model, Batches(trainer, masked=False))
    inputs, targets = (part[:1] for part in update_batch(99, masked=False))
    window = (inputs, targets if trainer.global_rank == 0 else torch.full_like(targets, -100))
    return trainer.validate(model, iter([window]), verbose=False)[0]["val/loss"]


@pytest.mark.parametrize("after_fit", [False, True])
@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "deepspeed_stage_2", "zero3"])
def test_one_validation_window_on_two_ranks(strategy, after_fit):
    expected = on_pool(1, scored, "auto", 1, after_fit)[0]
    assert on_pool(2, scored, strategy, 2, after_fit) == pytest.approx([expected] * 2, abs=1e-5)


def unequal_validation(strategy):
    """Rank 0 scores one token at a loss of 2, and rank 1 nine tokens at 10 each."""
    model = build("llama", n_layer=1)
    chances = torch.full((VOCAB,), 1e-30)
    chances[:2] = torch.tensor([-2.0, -10.0]).exp()
    chances[2] = 1 - chances.sum()
    # With constant embeddings and empty blocks, the head reads a vector of ones.
    model.source = {name: torch.zeros(weight.shape) for name, weight in model.network.named_parameters()}
    model.source |= {"emb.weight": torch.full((VOCAB, 32), 100.0), "norm.weight": torch.ones(32)}
    model.source["head.weight"] = chances.log()[:, None].expand(VOCAB, 32) / 32
    trainer = make_trainer(model, strategy, 2)
    targets = torch.full((1, TIME), -100)
    targets[0, : (1, 9)[trainer.global_rank]] = trainer.global_rank
    return trainer.validate(model, iter([(torch.zeros_like(targets), targets)]), verbose=False)[0]["val/loss"]


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "zero3"])
def test_validation_weights_ranks_by_token(strategy):
    assert on_pool(2, unequal_validation, strategy) == pytest.approx([9.2, 9.2], abs=1e-4)
