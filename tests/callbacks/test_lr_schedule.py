import math
from functools import partial

import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

from lm_modules.callbacks import FileLog, LRSchedule, RunCheckpoint
from lm_modules.callbacks.errors import SettingError

from .strangers import At, Regressor, Stream, TwoOptimizers, column, fit, points


def applied(trainer, group=0):
    return [rates[group] for rates in trainer.lightning_module.applied]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"final": 0.01}, [1, 10**-0.5, 0.1, 10**-1.5, 0.01]),
        ({"final": 0.01, "warmup_steps": 2}, [1 / 3, 2 / 3, 1, 0.1, 0.01]),
        ({"final": 0.01, "warmup_steps": 0.4}, [1 / 3, 2 / 3, 1, 0.1, 0.01]),
        ({"final": 0}, [1, 0.75, 0.5, 0.25, 0]),
        ({"init": 0, "final": 1}, [0, 0.25, 0.5, 0.75, 1]),
        ({"final": 0.2, "decay": "linear"}, [1, 0.8, 0.6, 0.4, 0.2]),
        ({"final": 0, "decay": "cosine"}, [1, 0.5 + 0.125**0.5, 0.5, 0.5 - 0.125**0.5, 0]),
        ({"decay": "constant", "warmup_steps": 1}, [0.5, 1, 1, 1, 1]),
        ({"final": 0, "decay": "wsd", "decay_fraction": 0.5}, [1, 1, 1, 0.5, 0]),
        ({"total_steps": 2}, [1, 0.1, 0.1, 0.1, 0.1]),
        ({"warmup_steps": 5}, [1 / 6, 2 / 6, 3 / 6, 4 / 6, 5 / 6]),
        ({"warmup_steps": 4}, [0.2, 0.4, 0.6, 0.8, 1]),
    ],
    ids=str,
)
def test_the_optimiser_steps_at_the_scheduled_rates(tmp_path, settings, expected):
    trainer = fit(tmp_path, [LRSchedule(**{"init": 1.0, **settings})], max_steps=5)
    assert applied(trainer) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("warmup_steps", [1, 100])
def test_the_first_update_of_a_warm_up_moves_the_weights(tmp_path, warmup_steps):
    before = []
    note = At(1, lambda trainer: before.append(trainer.lightning_module.net[0].weight.clone()))
    trainer = fit(tmp_path, [LRSchedule(0.1, warmup_steps=warmup_steps), note], max_steps=1)
    moved = (trainer.lightning_module.net[0].weight - before[0]).abs().max().item()
    assert moved == pytest.approx(0.1 / (warmup_steps + 1), rel=1e-3)  # Adam's first step is the rate itself.


def test_groups_keep_their_ratio_through_a_rate_of_zero_and_a_resume(tmp_path):
    model, saver = partial(Regressor, rates=(0.01, 0.03)), RunCheckpoint(tmp_path)
    first = fit(tmp_path, [LRSchedule(0.5, 0, warmup_steps=1), saver], model, max_steps=4)
    assert applied(first)[-1] == 0
    second = fit(tmp_path, [LRSchedule(0.5, 0.1), saver], model, max_steps=8, ckpt_path=saver.latest())
    for trainer in (first, second):
        assert applied(trainer, 1) == pytest.approx([3 * rate for rate in applied(trainer)])
    assert applied(second)[-1] == pytest.approx(0.1)


def test_a_group_added_during_the_run_keeps_its_ratio(tmp_path):
    def add(trainer):
        optimizer = trainer.optimizers[0]
        optimizer.add_param_group({"params": torch.zeros(1), "lr": optimizer.param_groups[0]["lr"] / 10})

    trainer = fit(tmp_path, [At(3, add), LRSchedule(0.5, 0.1)], max_steps=5)
    assert [rates[2] / rates[0] for rates in trainer.lightning_module.applied[2:]] == pytest.approx([0.1] * 3)


def test_the_peak_can_come_from_the_optimiser(tmp_path):
    trainer = fit(tmp_path, [LRSchedule(final=0, decay="linear")], partial(Regressor, rates=(0.2, 0.1)), max_steps=3)
    assert trainer.lightning_module.applied == [[0.2, 0.1], [0.1, 0.05], [0, 0]]


@pytest.mark.parametrize(
    ("options", "updates"),
    [
        ({"max_epochs": 2}, 10),
        ({"max_epochs": 2, "accumulate_grad_batches": 2}, 6),
        ({"max_epochs": 2, "max_steps": 7}, 7),
        ({"max_epochs": 2, "model": TwoOptimizers}, 10),
        ({"max_steps": 8, "model": TwoOptimizers}, 4),  # Lightning counts the steps of both.
        ({"max_steps": 8, "model": partial(TwoOptimizers, every=2)}, 4),
        ({"max_steps": 7, "train": lambda: DataLoader(Stream(), batch_size=4)}, 7),
    ],
)
def test_the_schedule_spans_the_run_in_updates(tmp_path, options, updates):
    fit(tmp_path, [LRSchedule(1.0, 0.0), FileLog()], **options)
    assert column(tmp_path, "step", of="lr") == list(range(1, updates + 1))
    assert column(tmp_path, "lr", of="lr") == pytest.approx(torch.linspace(1, 0, updates).tolist())


@pytest.mark.parametrize(
    "options", [{"max_epochs": -1}, {"max_epochs": 2, "train": lambda: DataLoader(Stream(), batch_size=4)}]
)
def test_a_run_of_unknown_length_is_refused_unless_the_rate_is_constant(tmp_path, options):
    with pytest.raises(SettingError, match="max_steps or the schedule's total_steps"):
        fit(tmp_path, [LRSchedule(0.1)], **options)
    stop = At(2, lambda trainer: setattr(trainer, "should_stop", True))
    assert applied(fit(tmp_path, [LRSchedule(0.1, decay="constant"), stop], **options)) == [0.1, 0.1]


def test_a_competing_scheduler_is_named_and_overridden(tmp_path):
    class Competing(Regressor):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [{"scheduler": torch.optim.lr_scheduler.LinearLR(optimizer, 0.1), "interval": "step"}]

    with pytest.warns(UserWarning, match="overrides the module's scheduler, LinearLR"):
        trainer = fit(tmp_path, [LRSchedule(decay="constant"), FileLog()], Competing, max_steps=3)
    assert applied(trainer) == column(tmp_path, "lr") == [0.01] * 3


def test_a_resumed_run_reports_a_changed_schedule_and_only_that(tmp_path, capsys):
    def resume(schedule, max_steps):
        saver = RunCheckpoint(tmp_path)
        trainer = fit(tmp_path, [schedule, saver], train=points, max_steps=max_steps, ckpt_path=saver.latest())
        return applied(trainer), [line for line in capsys.readouterr().err.splitlines() if "learning rate" in line]

    resume(LRSchedule(0.1, decay="constant"), 2)
    assert resume(LRSchedule(0.1, decay="constant"), 3) == ([0.1], [])
    rates, [message] = resume(LRSchedule(0.4, decay="constant"), 4)
    assert rates == [0.4] and "from 0.1 to 0.4 after step 3" in message
    resume(LRSchedule(0.8, 0.0), 5)
    rates, [message] = resume(LRSchedule(0.8, 0.0), 9)
    assert rates == pytest.approx([0.3, 0.2, 0.1, 0]) and "from 0 to 0.3 after step 5" in message


def test_describe():
    schedule = LRSchedule(6e-4, 1e-5, 0.1, "cosine")
    assert schedule.describe(2000) == "cosine from 0.0006 to 1e-05 over 2,000 steps, with 200 of warm-up"
    assert LRSchedule(decay="constant").describe(math.inf) == "constant at the optimiser's learning rate"


@pytest.mark.parametrize(
    "bad",
    [{"init": -1}, {"final": math.nan}, {"warmup_steps": 1.5}, {"decay": "step"}, {"total_steps": 0}],
    ids=str,
)
def test_impossible_settings_are_named(bad):
    with pytest.raises(SettingError, match=next(iter(bad))):
        LRSchedule(**bad)


@pytest.mark.parametrize(("warmup", "warns"), [(4, False), (5, True), (500, True)])
def test_a_warm_up_that_outlasts_the_run_is_pointed_out(tmp_path, recwarn, warmup, warns):
    fit(tmp_path, [LRSchedule(warmup_steps=warmup)], max_steps=5)
    assert any("never reaches its peak" in str(warning.message) for warning in recwarn) == warns


class Tunable(Regressor):
    learning_rate = 0.01

    def __init__(self):
        super().__init__(rates=(0.01, 0.03))


@pytest.mark.parametrize("order", [1, -1])
def test_a_finders_suggestion_becomes_the_peak_and_the_groups_keep_their_ratios(tmp_path, order):
    finder = pl.callbacks.LearningRateFinder(min_lr=1e-4, num_training_steps=15, early_stop_threshold=None)
    used = [finder, LRSchedule(final=0), FileLog(), RunCheckpoint()][::order]
    trainer = fit(tmp_path, used, Tunable, max_steps=3, max_epochs=9)
    found = finder.optimal_lr.suggestion()
    assert found != 0.01 and column(tmp_path, "lr") == pytest.approx([found, found / 2, 0])
    assert applied(trainer, 1)[-3:] == pytest.approx([3 * found, 1.5 * found, 0])


def finder(**settings):
    return pl.callbacks.LearningRateFinder(min_lr=1e-4, num_training_steps=15, early_stop_threshold=None, **settings)


def test_a_finders_suggestion_replaces_a_given_peak_and_the_end_keeps_its_ratio(tmp_path, capsys):
    used = [finder(), LRSchedule(0.5, 0.1), FileLog()]
    fit(tmp_path, used, Tunable, max_steps=2, max_epochs=9)
    found = used[0].optimal_lr.suggestion()
    assert column(tmp_path, "lr") == pytest.approx([found, found / 5])
    assert f"suggests a learning rate of {found:.3g}" in capsys.readouterr().err
    assert (tmp_path / "train_log.txt").read_text().startswith("NEW RUN")


def test_a_finder_that_is_told_to_set_nothing_leaves_the_peak(tmp_path):
    trainer = fit(tmp_path, [finder(update_attr=False), LRSchedule(0.5)], Tunable, max_steps=1, max_epochs=9)
    assert applied(trainer)[-1] == 0.5


@pytest.mark.parametrize("release", ["this", "earlier"])
def test_a_resumed_run_keeps_the_suggestion_and_does_not_search_again(tmp_path, release):
    def run(max_steps, ckpt_path=None):
        used = [finder(), LRSchedule(0.5, decay="constant"), RunCheckpoint()]
        return applied(fit(tmp_path, used, Tunable, max_steps=max_steps, max_epochs=9, ckpt_path=ckpt_path))

    found, path = run(2)[-1], tmp_path / "checkpoints/step-2.ckpt"
    if release == "earlier":
        checkpoint = torch.load(path)
        del checkpoint["callbacks"]["LRSchedule"]["found"]
        torch.save(checkpoint, path)
    assert found != 0.5 and run(4, path) == [found, found]
