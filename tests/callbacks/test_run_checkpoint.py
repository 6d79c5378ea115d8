"""When RunCheckpoint saves, what it prunes, and which checkpoint is the best."""

from functools import partial

import pytest
import pytorch_lightning as pl
import torch

from lm_modules.callbacks import EpochCheckpoint, FileLog, GracefulStop, RunCheckpoint, run_checkpoint
from lm_modules.callbacks.errors import RunError, SettingError
from tests.callbacks.damage import room_for
from tests.callbacks.strangers import At, Regressor, fit, points, saved, step_of, steps


class Scripted(Regressor):
    """Its validation loss is lowest after step 4."""

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", abs(self.global_step - 4.0))
        self.log("error", -float(self.global_step))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [10, 12]),
        ({"keep_last": None}, [5, 10, 12]),
        ({"every_n_steps": 4, "keep_last": None}, [4, 8, 12]),
        ({"every_n_steps": 7, "every_n_epochs": 2, "keep_last": None}, [7, 10, 12]),
        ({"every_n_steps": 1, "keep_last": 3}, [10, 11, 12]),
    ],
    ids=str,
)
def test_intervals_count_updates_and_the_end_is_saved(tmp_path, settings, expected):
    fit(tmp_path, [RunCheckpoint(**settings)], train=partial(points, 2), max_steps=12, accumulate_grad_batches=2)
    assert saved(tmp_path) == steps(*expected)
    assert [step_of(tmp_path / f"checkpoints/step-{step}.ckpt") for step in expected] == expected


def test_minutes_count_from_the_last_save(tmp_path, monkeypatch):
    class Minutes(pl.Callback):
        now = 0

        def monotonic(self):
            return self.now

        def on_train_batch_start(self, *_):
            self.now += 60

    monkeypatch.setattr(run_checkpoint, "time", clock := Minutes())
    fit(tmp_path, [clock, RunCheckpoint(every_n_minutes=2.5, keep_last=None)], max_steps=7)
    assert saved(tmp_path) == steps(3, 6, 7)


def test_pruning_spares_the_best_the_weights_and_other_files_across_a_resume(tmp_path):
    def run(max_steps):
        saver = RunCheckpoint(tmp_path, every_n_steps=1, keep_last=1)
        used = [saver, EpochCheckpoint(tmp_path / "checkpoints")]
        fit(tmp_path, used, Scripted, val=points, val_check_interval=2, max_steps=max_steps, ckpt_path=saver.latest())

    run(5)
    (tmp_path / "checkpoints/step-1.ckpt").write_text("the user's own")
    run(10)
    assert saved(tmp_path) == [".lineage.json", ".lock", "best.ckpt", "scripted-0.pth", "scripted-1.pth", *steps(1, 10)]
    assert step_of(tmp_path / "checkpoints/best.ckpt") == 4


def test_another_metric_can_mark_the_best(tmp_path):
    fit(tmp_path, [RunCheckpoint(monitor="error")], Scripted, val=points, max_epochs=2)
    assert step_of(tmp_path / "checkpoints/best.ckpt") == 10
    with pytest.raises(SettingError, match=r"'eror', but validation logs only \['error', 'val_loss'\]"):
        fit(tmp_path / "typo", [RunCheckpoint(monitor="eror")], Scripted, val=points, max_epochs=1)


@pytest.mark.parametrize(("saver", "name"), [(RunCheckpoint, "step-10.ckpt"), (EpochCheckpoint, "regressor-1.pth")])
def test_a_full_disk_gives_a_clear_error_and_spares_earlier_files(tmp_path, capsys, saver, name):
    with room_for(1000) as fill_disk, pytest.raises(RunError, match=f"Could not write .*{name}: File too large"):
        fit(tmp_path, [saver(), At(7, fill_disk)], max_epochs=3)
    [earlier] = [path for path in tmp_path.rglob("*") if path.is_file() and path.name not in (".lock", ".lineage.json")]
    assert earlier.name in ("step-5.ckpt", "regressor-0.pth") and torch.load(earlier, weights_only=True)


def test_starting_afresh_among_checkpoints_warns(tmp_path):
    fit(tmp_path, [RunCheckpoint()], max_steps=3)
    with pytest.warns(UserWarning, match="starts from step 0"):
        fit(tmp_path, [RunCheckpoint(every_n_steps=1, keep_last=1)], max_steps=2)
    assert saved(tmp_path) == steps(2) and saved(tmp_path / "earlier-1") == steps(3)


class Classifier(Regressor):
    """Its accuracy is highest after step 10. A second loader's loss is lowest after step 15."""

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_acc", 1 - abs(self.global_step - 10) / 10)
        if len(self.trainer.num_val_batches) > 1:
            self.log("val_loss", abs(self.global_step - 5.0 - 10 * dataloader_idx))


def test_the_highest_value_can_be_the_best_also_across_a_resume(tmp_path):
    for epochs in (2, 3):
        saver = RunCheckpoint(tmp_path, monitor="val_acc", mode="max")
        fit(tmp_path, [saver], Classifier, val=points, max_epochs=epochs, ckpt_path=saver.latest())
    assert step_of(tmp_path / "checkpoints/best.ckpt") == 10
    with pytest.raises(SettingError, match="min or max"):
        RunCheckpoint(mode="highest")


@pytest.mark.parametrize(("monitor", "best"), [(None, 5), ("val_loss", 5), ("val_loss/dataloader_idx_1", 15)])
def test_of_two_validation_loaders_the_first_marks_the_best_unless_another_is_named(tmp_path, monitor, best):
    fit(tmp_path, [RunCheckpoint(monitor=monitor)], Classifier, val=lambda: [points(), points()], max_epochs=3)
    assert step_of(tmp_path / "checkpoints/best.ckpt") == best


def test_nothing_to_monitor_warns(tmp_path):
    with pytest.warns(UserWarning, match=r"nothing to monitor.*val_acc"):
        fit(tmp_path / "a", [RunCheckpoint()], Classifier, val=points, max_epochs=1)
    with pytest.warns(UserWarning, match="no validation ran"):
        fit(tmp_path / "b", [RunCheckpoint(monitor="val_acc")], max_epochs=1)


def test_a_fast_dev_run_keeps_nothing(tmp_path):
    used = [RunCheckpoint(every_n_steps=1), EpochCheckpoint(final=True), GracefulStop(), FileLog()]
    assert fit(tmp_path / "run", used, val=points, fast_dev_run=3).global_step == 3
    assert not list(tmp_path.iterdir())
