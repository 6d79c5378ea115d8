"""Exact resume of a stranger's project, whose loaders keep no state."""

import shutil
from functools import partial

import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

from lm_modules.callbacks import FileLog, LRSchedule, RunCheckpoint
from lm_modules.callbacks.core.base import UpdateClock, find
from lm_modules.callbacks.errors import SettingError
from lm_modules.commands.fit_callbacks import FinalValidation
from tests.callbacks.strangers import (
    At,
    Regressor,
    Stream,
    TwoOptimizers,
    column,
    fit,
    points,
    rows,
    same_weights,
    saved,
)

noisy = partial(Regressor, dropout=0.3)
shuffled = partial(points, shuffle=True)
two_batches = partial(points, 10)


class Scheduled(Regressor):
    """Its rate changes at each epoch's end, after the callbacks' turn there."""

    def __init__(self):
        super().__init__(dropout=0.3)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.99)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "val_loss"}}


class OneCycle(Regressor):
    """Asking for the run's length opens the loader early."""

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": cycle, "interval": "step"}}


class Steps(pl.loggers.Logger):
    name, version = "steps", 0

    def __init__(self):
        super().__init__()
        self.seen = []

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step):
        self.seen.append(step)


CASES = {
    "by steps": {"max_steps": 12},
    "by epochs": {"max_epochs": 3, "num_sanity_val_steps": 1},
    "validation inside epochs": {"max_steps": 12, "val_check_interval": 2},
    "validation across epochs": {"max_epochs": 2, "val_check_interval": 3, "check_val_every_n_epoch": None},
    "accumulation with a short last update": {"max_epochs": 3, "accumulate_grad_batches": 2},
    "a loader with no length": {"max_steps": 12, "train": lambda: DataLoader(Stream(), batch_size=4)},
    "limited epochs": {"max_epochs": 3, "limit_train_batches": 3},
    "reloaded loaders": {"max_epochs": 2, "reload_dataloaders_every_n_epochs": 1},
    "a plateau scheduler": {"max_epochs": 3, "model": Scheduled},
    "a step scheduler": {"max_epochs": 2, "model": OneCycle},
    "two optimisers": {"max_epochs": 2, "model": partial(TwoOptimizers, dropout=0.3)},
    "workers": {"max_steps": 7, "train": partial(shuffled, num_workers=1)},
}


def timeless(folder):
    return [{name: value for name, value in row.items() if not name.endswith("_s")} for row in rows(folder, "step")]


@pytest.mark.slow
@pytest.mark.parametrize("options", CASES.values(), ids=CASES)
def test_resuming_from_any_step_gives_the_unbroken_run(tmp_path, options, recwarn):
    def run(folder, every_n_steps, **more):
        saver = RunCheckpoint(every_n_steps=every_n_steps, keep_last=None)
        callbacks = [saver, FileLog()]  # The saver first, to test the order.
        return fit(folder, callbacks, **{"model": noisy, "train": shuffled, "val": two_batches, **options, **more})

    whole = run(tmp_path / "whole", 1, logger=Steps())
    last = find(whole, UpdateClock)[0].step
    assert len(saved(tmp_path / "whole")) == last + 1
    for step in range(1, last):
        folder = shutil.copytree(tmp_path / "whole", tmp_path / str(step))
        resumed = run(folder, step + 1, ckpt_path=folder / f"checkpoints/step-{step}.ckpt", logger=Steps())
        assert same_weights(whole, resumed), step
        assert timeless(folder) == timeless(tmp_path / "whole"), step
        assert resumed.current_epoch == whole.current_epoch
        assert resumed.logger.seen == [seen for seen in whole.logger.seen if seen >= step], step
    assert not [warning for warning in recwarn if "resuming" in str(warning.message)]


@pytest.mark.parametrize("first", [3, 5, 7])
def test_a_finished_run_extends_exactly_despite_its_final_validation(tmp_path, first):
    def run(folder, max_steps):
        saver = RunCheckpoint(folder)
        callbacks = [saver, FileLog(), FinalValidation(), LRSchedule(0.05, total_steps=12)]
        options = {"max_steps": max_steps, "check_val_every_n_epoch": 2, "ckpt_path": saver.latest()}
        return fit(folder, callbacks, noisy, shuffled, points, **options)

    whole = run(tmp_path / "whole", 12)
    run(tmp_path / "parts", first)
    assert saved(tmp_path / "parts")[0] == "best.ckpt"
    assert same_weights(whole, run(tmp_path / "parts", 12))
    assert column(tmp_path / "whole", "step", of="val_loss") == [10, 12]
    assert column(tmp_path / "parts", "step", of="val_loss") == [first, 10, 12]
    lines = [(tmp_path / name / "train_log.txt").read_text().splitlines() for name in ("whole", "parts")]
    whole_epochs, part_epochs = ({line[0]: line.split()[:4] for line in log if line[0].isdigit()} for log in lines)
    assert whole_epochs == part_epochs


def test_resuming_a_complete_run_trains_nothing(tmp_path):
    for limit in ({"max_steps": 7}, {"max_epochs": 2}):
        saver = RunCheckpoint(tmp_path / next(iter(limit)))
        first = fit(tmp_path, [saver], **limit)
        again = fit(tmp_path, [saver], ckpt_path=saver.latest(), **limit)
        assert same_weights(first, again) and not again.lightning_module.losses


def test_a_stop_inside_an_accumulation_waits_for_the_update(tmp_path):
    stop = At(3, lambda trainer: setattr(trainer, "should_stop", True))
    options = {"model": noisy, "train": partial(shuffled, 2), "accumulate_grad_batches": 2, "max_steps": 8}
    saver = RunCheckpoint(tmp_path)
    assert len(fit(tmp_path, [saver, stop], **options).lightning_module.losses) == 4
    assert same_weights(fit(tmp_path, [], **options), fit(tmp_path, [saver], ckpt_path=saver.latest(), **options))


def test_saving_does_not_change_the_run(tmp_path):
    options = {"model": noisy, "train": shuffled, "val": points, "max_epochs": 2}
    assert same_weights(fit(tmp_path, [], **options), fit(tmp_path, [RunCheckpoint(every_n_steps=1)], **options))


def test_a_newer_format_is_refused(tmp_path):
    saver = RunCheckpoint(tmp_path)
    fit(tmp_path, [saver], max_steps=2)
    checkpoint = torch.load(saver.latest(), weights_only=True)
    checkpoint["resume_point"]["version"] += 1
    torch.save(checkpoint, saver.latest())
    with pytest.raises(SettingError, match="newer release"):
        fit(tmp_path, [saver], ckpt_path=saver.latest(), max_steps=4)


def test_checkpoints_keep_the_callbacks_state_keys_of_earlier_releases(tmp_path):
    saver = RunCheckpoint()
    fit(tmp_path, [saver, FileLog()], max_steps=1)
    assert set(torch.load(saver.latest())["callbacks"]) == {"UpdateClock", "RowRecorder", "Descent", "RunCheckpoint"}
