"""Ending a run that has diverged, and skipping gradient spikes."""

import math
from functools import partial

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins import MixedPrecision

from lm_modules.callbacks import DivergenceGuard, EpochCheckpoint, FileLog, RunCheckpoint
from lm_modules.callbacks.errors import RunError, SettingError
from tests.callbacks.strangers import (
    At,
    Regressor,
    TwoOptimizers,
    column,
    fit,
    points,
    same_weights,
    saved,
)


def spoil_weights(batch):
    return At(batch, lambda trainer: trainer.lightning_module.net[3].bias.data.fill_(math.nan))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*.*") if path.is_file()}


@pytest.mark.parametrize(("log_every", "save_every"), [(3, 6), (1000, 6), (1000, 3)])
def test_a_nan_loss_ends_the_run_and_replaces_no_checkpoint(tmp_path, log_every, save_every):
    before = {}
    saver = RunCheckpoint(every_n_steps=save_every, keep_last=1)
    used = [saver, EpochCheckpoint(), DivergenceGuard(), At(8, lambda _: before.update(contents(tmp_path)))]
    with pytest.raises(RunError, match=r"loss became nan at step 8\. The last good checkpoint is .*step-6\.ckpt"):
        fit(tmp_path, [*used, spoil_weights(8)], val=points, max_steps=20, log_every_n_steps=log_every)
    assert contents(tmp_path) == before


def test_the_guard_works_alone_and_names_the_update(tmp_path):
    options = {"train": partial(points, 1), "accumulate_grad_batches": 4, "max_steps": 8}
    with pytest.raises(RunError, match="nan at step 3. No checkpoint was saved"):
        fit(tmp_path, [DivergenceGuard(), spoil_weights(10)], log_every_n_steps=50, val=points, **options)


def test_the_guard_finds_bad_weights_where_no_loss_is_returned(tmp_path):
    with pytest.raises(RunError, match="weights are not finite after step 4"):
        fit(tmp_path, [DivergenceGuard(), spoil_weights(3)], TwoOptimizers, max_epochs=2, log_every_n_steps=2)


def test_a_bad_gradient_is_caught_before_the_projects_own_checkpoint(tmp_path):
    overflow = At(5, lambda trainer: trainer.lightning_module.net[3].bias.register_hook(lambda grad: grad * math.inf))
    theirs = pl.callbacks.ModelCheckpoint(tmp_path / "checkpoints", "{step}", every_n_train_steps=1)
    with pytest.raises(RunError, match=r"weights are not finite after step 5\. .*step=4\.ckpt"):
        fit(tmp_path, [theirs, DivergenceGuard(), overflow], max_steps=9, enable_checkpointing=True)
    assert saved(tmp_path) == ["step=4.ckpt"]


def test_without_the_guard_bad_weights_still_replace_nothing(tmp_path):
    with pytest.warns(UserWarning, match="keeps its earlier checkpoints"):
        fit(tmp_path, [RunCheckpoint(every_n_steps=1, keep_last=1), spoil_weights(3)], max_steps=4)
    assert saved(tmp_path) == ["step-2.ckpt"]


def test_updates_that_fp16_skips_do_not_end_the_run(tmp_path):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22)
    used = [DivergenceGuard(), RunCheckpoint(every_n_steps=1)]
    trainer = fit(tmp_path, used, max_steps=12, plugins=[MixedPrecision("16-mixed", "cpu", scaler)])
    taken = next(iter(trainer.optimizers[0].state.values()))["step"]
    assert 0 < taken < 10 and saved(tmp_path) == ["step-11.ckpt", "step-12.ckpt"]


class Spiky(Regressor):
    """Its gradient, and not its loss, is multiplied at some steps. A factor of None leaves the step out."""

    def __init__(self, factors):
        super().__init__()
        self.factors = factors

    def on_after_backward(self):
        factor = self.factors.get(self.global_step + 1, 1)
        for weight in self.parameters():
            weight.grad = None if factor is None else weight.grad * factor


def run(folder, factors, *used, max_steps=16, **options):
    return fit(folder, [FileLog(), *used], partial(Spiky, factors), max_steps=max_steps, gradient_clip_val=1, **options)


def skipped(folder):
    return column(folder, "step", of="skipped_updates")


@pytest.mark.parametrize("factor", [1e3, math.nan])
def test_a_spike_changes_no_weight_or_moment_and_is_logged(tmp_path, capsys, factor):
    guarded = run(tmp_path, {12: factor, 15: factor}, DivergenceGuard(spike_factor=20))
    assert same_weights(guarded, run(tmp_path / "left out", {12: None, 15: None}))
    assert skipped(tmp_path) == [12, 15] and column(tmp_path, "skipped_updates", of="skipped_updates") == [1, 2]
    assert "Skipped the update of step 12" in capsys.readouterr().err


def test_a_lasting_rise_becomes_the_new_level(tmp_path):
    run(tmp_path, dict.fromkeys(range(11, 99), 1e3), DivergenceGuard(spike_factor=20), max_steps=30)
    assert skipped(tmp_path)[:5] == [11, 12, 13, 14, 15] and max(skipped(tmp_path)) <= 22


def test_a_resumed_run_knows_the_recent_norms(tmp_path):
    for steps in (11, 16):
        saver = RunCheckpoint(tmp_path)
        resumed = run(tmp_path, {12: 1e3}, DivergenceGuard(20), saver, max_steps=steps, ckpt_path=saver.latest())
    assert skipped(tmp_path) == [12] and same_weights(resumed, run(tmp_path / "left out", {12: None}))


def test_what_cannot_work_is_refused(tmp_path):
    class Fused(Regressor):
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), fused=True)

    with pytest.raises(SettingError, match="above 1"):
        DivergenceGuard(spike_factor=0.5)
    with pytest.raises(SettingError, match="fused"):
        fit(tmp_path, [DivergenceGuard(5)], Fused, max_steps=1, plugins=MixedPrecision("16-mixed", "cpu"))
