"""What LossPlot draws, and when."""

from functools import partial
from itertools import count

import pytest
from matplotlib.figure import Figure

from lm_modules.callbacks import FileLog, LossPlot, RunCheckpoint, loss_plot
from tests.callbacks.strangers import At, Regressor, fit, points, rows
from tests.commands.tiny import fit_args, write_corpus
from tests.harness import cli, read_rows

MSE = {5: 0.9, 10: 0.2, 15: 0.4, 20: 0.6}  # By step.
R2 = {5: 0.1, 10: 0.3, 15: 0.8, 20: 0.5}


class Scripted(Regressor):
    def training_step(self, batch, batch_idx):
        self.log("train_mse", 1.0)
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        self.log_dict({"valid_mse": MSE[self.global_step], "r2": R2[self.global_step]})


@pytest.fixture
def drawn(monkeypatch):
    """The last picture: from each panel's name, to each of its lines' labels, to the line's points."""
    panels = {}

    def note(figure, path, **_):
        path.touch()
        panels.clear()
        for axes in figure.axes:
            lines = {line.get_label(): line.get_xydata() for line in axes.lines}
            lines |= {mark.get_label(): mark.get_offsets() for mark in axes.collections}
            panels[axes.get_ylabel()] = {label: places.round(3).tolist() for label, places in lines.items()}

    monkeypatch.setattr(Figure, "savefig", note)
    return panels


def test_each_metric_has_a_panel_and_the_lowest_error_is_marked(tmp_path, drawn):
    fit(tmp_path, [LossPlot()], Scripted, val=points, max_epochs=4)
    assert list(drawn) == ["loss", "mse", "r2", "learning rate"]
    assert drawn["mse"]["valid_mse (last: 0.6)"] == [list(point) for point in MSE.items()]
    assert drawn["mse"]["best: 0.2 at step 10"] == [[10, 0.2]] and "train_mse (last: 1)" in drawn["mse"]


def test_the_mark_is_at_the_best_checkpoints_step_also_after_a_resume_and_thinning(tmp_path, drawn, monkeypatch):
    monkeypatch.setattr(loss_plot, "MAX_POINTS", 2)
    for epochs, start in ((3, None), (4, tmp_path / "checkpoints/step-15.ckpt")):
        callbacks = [LossPlot(), RunCheckpoint(monitor="r2", mode="max")]
        fit(tmp_path, callbacks, Scripted, val=points, max_epochs=epochs, ckpt_path=start)
    assert [label for lines in drawn.values() for label in lines if "best" in label] == ["best: 0.8 at step 15"]


def test_a_metric_for_each_of_many_classes_does_not_fill_the_picture(tmp_path, drawn):
    class ByClass(Regressor):
        def validation_step(self, batch, batch_idx):
            self.log_dict({f"recall_{index}": 0.5 for index in range(50)} | {"val_loss": 1.0})

    fit(tmp_path, [LossPlot()], ByClass, val=points, max_epochs=2)
    assert sum(name.startswith("recall") for name in drawn) == 16 and "best: 1 at step 5" in drawn["loss"]


def test_a_run_of_ours_has_no_panel_for_bits_passes_or_speed(tmp_path, drawn):
    command = fit_args(write_corpus(tmp_path / "words.txt"), "--run_dir", tmp_path / "run", "--lr.init=1")
    cli(*(word for word in command if word != "--loss_plot=null"))
    best = min(read_rows(tmp_path / "run", "val/loss"), key=lambda row: row["val/loss"])
    assert list(drawn) == ["loss", "learning rate"]
    assert f"best: {best['val/loss']:.4g} at step {best['step']}" in drawn["loss"]


def test_the_plot_is_drawn_during_the_run_and_spans_a_resume(tmp_path, monkeypatch):
    from matplotlib.figure import Figure

    drawn, savefig = [], Figure.savefig

    def note(figure, *args, **kwargs):
        drawn.append([line.get_xydata().tolist() for axes in figure.axes for line in axes.lines])
        savefig(figure, *args, **kwargs)

    def run(max_steps, *more):
        saver = RunCheckpoint(tmp_path)
        used = [LossPlot(), FileLog(), saver, *more]
        fit(tmp_path, used, val=points, max_steps=max_steps, ckpt_path=saver.latest())

    monkeypatch.setattr(Figure, "savefig", note)
    ticks = count(step=loss_plot.REDRAW_SECONDS / 4)
    monkeypatch.setattr(loss_plot, "time", type("Clock", (), {"monotonic": partial(next, ticks)}))
    seen = []
    run(6, At(5, lambda _: seen.append((tmp_path / "loss.png").read_bytes()[:4])))
    assert seen == [b"\x89PNG"]
    run(7)
    keys = ("train/loss", "val_loss", "lr")
    assert drawn[-1] == [[[row["step"], row[key]] for row in rows(tmp_path, key)] for key in keys]


def test_a_long_curve_is_thinned_evenly():
    curve = []
    for step in range(1, 7001):
        curve = loss_plot._thinned([*curve, (step, float(step))])
    assert len(curve) <= loss_plot.MAX_POINTS and curve[0][0] < 10 and curve[-1][0] == 7000
    assert all(0 <= step - value < 10 for step, value in curve)
