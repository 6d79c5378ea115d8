"""Resuming under each engine, on other numbers of ranks, and under another engine."""

import os
import threading
from functools import partial

import pytest
import torch
from pytorch_lightning import Callback

from lm_modules.errors import UserError
from lm_modules.strategies import checkpoints
from lm_modules.strategies.deepspeed import DeepSpeed

from .pool import on_pool
from .runs import Batches, build, make_trainer, result_of, train_all, update_batch

STRATEGIES = {
    "zero1": "deepspeed_stage_1",
    "zero2": "deepspeed_stage_2",
    "offload": "deepspeed_stage_2_offload",
    "dealt": partial(DeepSpeed, config={"zero_optimization": {"stage": 2, "round_robin_gradients": True}}),
    "pieces": partial(DeepSpeed, config={"zero_optimization": {"stage": 3, "sub_group_size": 999}}),
}
CASES = [
    ("rwkv7", "ddp", "ddp", 1),
    ("rwkv7", "ddp", "fsdp", 2),
    ("rwkv7", "ddp", "zero2", 2),
    ("rwkv7", "fsdp", "fsdp", 1),
    ("rwkv7", "fsdp", "fsdp", 4),
    ("rwkv7", "fsdp", "auto", 1),
    ("rwkv7", "fsdp", "ddp", 2),
    ("llama", "tensor_parallel", "fsdp", 2),
    ("llama", "tensor_parallel", "zero3", 2),
    ("llama", "ddp", "tensor_parallel", 2),
    ("gpt2", "fsdp", "fsdp", 1),
    ("lora", "fsdp", "auto", 1),
    ("distilled", "fsdp", "fsdp", 2),
    ("distilled", "zero3", "fsdp", 1),
    ("lora", "zero3", "zero3", 2),
    ("lora", "zero3", "zero2", 1),
    ("gpt2", "zero3", "zero3", 2),
    ("gpt2", "zero3", "auto", 1),
    ("llama", "zero2", "zero1", 2),
    ("llama", "zero2", "offload", 2),
    ("llama", "zero2", "zero2", 1),
    ("llama", "zero2", "zero3", 1),
    ("llama", "zero2", "zero3", 2),
    ("llama", "zero2", "dealt", 4),
    ("llama", "dealt", "pieces", 2),
    ("llama", "pieces", "fsdp", 2),
]
SAVED_AT, STEPS = 2, 4


class SaveBehind(Callback):
    """Saves in the background, and holds up the writing of files until the next update has changed everything."""

    def __init__(self, path):
        self.path = path

    def on_train_batch_start(self, trainer, model, batch, index):
        if trainer.global_step == SAVED_AT and index % 2 == 0:
            self.go = threading.Event()
            with trainer.strategy.background_save() as self.writes:
                trainer.strategy.submit_write(self.go.wait)
                trainer.save_checkpoint(self.path, weights_only=False)

    def on_train_end(self, trainer, model):
        assert not (self.path / "meta.pt").exists()
        trainer.strategy.barrier()
        self.go.set()
        for write in self.writes:
            write.result()


class SaveFirst(Callback):
    def __init__(self, path):
        self.path = path

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 1:
            trainer.save_checkpoint(self.path, weights_only=False)


def arguments(model, strategy, devices, **more):
    return {"model": model, "strategy": STRATEGIES.get(strategy, strategy), "devices": devices, "steps": STEPS} | more


def train_silently(ranks, runs):
    return on_pool(ranks, train_all, runs, silent=True)[0]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Every unbroken run by its model, and every resumed one by its case."""
    folder = tmp_path_factory.mktemp("saved")
    firsts = {(model, first): folder / f"{model}-{first}.ckpt" for model, first, *_ in CASES}
    saves = {key: arguments(*key, 2, steps=SAVED_AT, save_to=path) for key, path in firsts.items()}
    for strategy in ("fsdp", "zero2", "zero3"):
        firsts["llama", f"behind {strategy}"] = path = folder / f"behind-{strategy}.ckpt"
        saves[path] = arguments("llama", strategy, 2, steps=SAVED_AT + 1, callbacks=[SaveBehind(path)])
    saved = train_silently(2, saves)
    for name in saves:
        result_of(saved, name)

    # Another seed shows that every weight comes from the checkpoint, the frozen ones too.
    starts = {ranks: {} for ranks in (1, 2, 4)}
    starts[1] |= {model: arguments(model, "auto", 1) for model, _ in firsts}
    behind = [("llama", f"behind {strategy}", strategy, 2) for strategy in ("fsdp", "zero2", "zero3")]
    for case in sorted(CASES + behind, key=lambda case: case[2] != "auto"):  # Those go before any process group.
        model, first, then, ranks = case
        starts[ranks][case] = arguments(model, then, ranks, ckpt_path=firsts[model, first], options={"seed": 1})
    for then in ("fsdp", "zero2"):
        resume = {"ckpt_path": firsts["llama", "zero2"]}
        starts[2]["wider", then] = arguments("llama", then, 2, **resume, options={"n_ffn": 64})
        starts[2]["deeper", then] = arguments("llama", then, 2, **resume, options={"n_layer": 3})
    starts[2]["unclipped"] = arguments("llama", "zero2", 2, **resume, gradient_clip_val=1e-9)
    return {name: run for ranks, wanted in starts.items() for name, run in train_silently(ranks, wanted).items()}


def assert_goes_on(runs, case):
    run, expected = result_of(runs, case), result_of(runs, case[0])
    assert run.losses == pytest.approx(expected.losses[SAVED_AT:], abs=1e-5, rel=0)
    assert run.norms == pytest.approx(expected.norms[SAVED_AT:], abs=1e-4, rel=0)
    torch.testing.assert_close(run.end, expected.end, atol=3e-4, rtol=0)  # A tenth of one update.


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_resumed_run_keeps_its_optimiser_state(runs, case):
    assert_goes_on(runs, case)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fsdp", "zero2", "zero3"])
def test_a_background_save_holds_the_state_of_its_own_step(runs, strategy):
    assert_goes_on(runs, ("llama", f"behind {strategy}", strategy, 2))


@pytest.mark.slow
@pytest.mark.parametrize("then", ["fsdp", "zero2"])
@pytest.mark.parametrize("change", ["wider", "deeper"])
def test_another_models_checkpoint_is_refused(runs, change, then):
    error = runs[change, then].error
    assert isinstance(error, UserError) and "another model" in str(error)


@pytest.mark.slow
def test_a_resumed_zero_run_clips_as_it_is_told_now(runs):
    assert abs(result_of(runs, "unclipped").losses[1] - result_of(runs, "llama").losses[-1]) > 1e-3


def scores_of_a_checkpoint(path):
    """The last weights' loss. Then the first update's, by the same Trainer and by new ones under other strategies."""

    def score(trainer, model, **options):
        return trainer.validate(model, iter([update_batch(9, masked=True)]), verbose=False, **options)[0]["val/loss"]

    model = build("llama", n_layer=1)
    trainer = make_trainer(model, "zero3", 2, max_steps=2, callbacks=[SaveFirst(path)])
    trainer.fit(model, Batches(trainer, masked=True))
    scores = [score(trainer, model), score(trainer, model, ckpt_path=path)]
    for strategy in ("deepspeed_stage_2", "fsdp", "ddp"):
        model = build("llama", n_layer=1, seed=1)
        scores.append(score(make_trainer(model, strategy, 2), model, ckpt_path=path))
    return scores


@pytest.mark.slow
def test_a_checkpoint_is_scored_under_any_strategy(tmp_path):
    last, *saved = on_pool(2, scores_of_a_checkpoint, tmp_path / "first.ckpt")[0]
    assert saved == pytest.approx([saved[-1]] * 4, abs=1e-5) and abs(last - saved[-1]) > 1e-3


def test_a_folder_without_its_description_or_from_a_later_release_is_refused(tmp_path):
    with pytest.raises(UserError, match="not a whole checkpoint"):
        checkpoints.open_lazily(tmp_path)
    torch.save({"shards": {"format_version": checkpoints.SHARDS_VERSION + 1}}, tmp_path / "meta.pt")
    with pytest.raises(UserError, match="Upgrade"):
        checkpoints.open_lazily(tmp_path)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def open_trapped(folder):
    (folder / "checkpoint").mkdir()
    torch.save({"shards": {"format_version": 1, "engine": "DeepSpeed", "ranks": 1}}, folder / "meta.pt")
    torch.save(Trap(folder / "ran"), folder / "checkpoint/zero_pp_rank_0_mp_rank_00_optim_states.pt")
    with pytest.raises(UserError, match="holds more than tensors"):
        checkpoints.open_lazily(folder)


@pytest.mark.slow
def test_a_zero_checkpoint_runs_no_code(tmp_path):
    on_pool(1, open_trapped, tmp_path)
    assert not (tmp_path / "ran").exists()
