"""DivergenceGuard's skipping of an update whose gradient is far above the recent ones."""

import math
from functools import partial

import pytest
import torch
from pytorch_lightning.plugins import MixedPrecision

from lm_modules.callbacks import DivergenceGuard, FileLog, RunCheckpoint
from lm_modules.callbacks.errors import SettingError

from .strangers import Regressor, column, fit, same_weights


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
