"""A plot of the run's loss curves so far."""

import math
import re
import time
import warnings
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .core.base import Callback, Row, find
from .core.hooks import ModuleHooks
from .core.metrics import VALIDATION_LOSSES, MetricsRecorder, validation_losses
from .errors import SettingError
from .storage.files import atomic

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer

REDRAW_SECONDS = 60  # Training waits about 0.3 s for a drawing.
MAX_POINTS = 2000  # For each curve. They travel in every checkpoint.
SCORES = "benchmark/"  # The start of a benchmark's columns.
# Checkpoints hold these curves under these names, and any other under its column's.
_CURVE_NAMES = {"train/loss": "training", "lr": "rate"} | dict.fromkeys(VALIDATION_LOSSES, "validation")
MAX_METRICS = 16  # Of the module's own, beside the losses.
# What a metric's name says of the split that it was measured on.
_SPLIT = re.compile(r"^(train|training|val|valid|validation|eval)[_/]|[_/](train|val|valid)$")
# Metrics that tell of the run and not of the model, or that repeat the loss in another unit.
_NOT_DRAWN = re.compile(r".*_per_s|peak_memory_gb|utilization|skipped_.*|train/grad_norm|val/(.*/)?ppl")
_ERRORS = re.compile(r"loss|mse|mae|err")  # In the name of a metric that is best where it is lowest.

Point = tuple[float, float]  # A step and a value.


class LossPlot(Callback):
    """Keep `loss.png` up to date, with the losses, the module's other metrics, benchmark scores and the learning rate.

    The best validation is marked, by the metric that a checkpoint callback monitors, or else by the loss.

    Args:
        dirpath: The folder to write in. None takes the Trainer's.
    """

    writes_files = True

    def __init__(self, dirpath: str | Path | None = None) -> None:
        super().__init__(dirpath)
        if find_spec("matplotlib") is None:
            raise SettingError("LossPlot needs matplotlib. Install it, or leave LossPlot out.")
        self._points: dict[str, list[Point]] = {curve: [] for curve in ("training", "validation")}
        self._best: dict[str, Point] = {}  # Of the monitored curve. Thinning would average that point away.
        self._stale = False

    def setup(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        MetricsRecorder.of(trainer)

    def on_log_start(self, trainer: "Trainer") -> None:
        import_module("matplotlib.figure")  # A broken installation should show now, and not in the middle of the run.
        self._drawn_at = time.monotonic()
        for points in self._points.values():
            points[:] = [point for point in points if point[0] <= self.clock.step]
        self._best = {curve: point for curve, point in self._best.items() if point[0] <= self.clock.step}

    def on_log_row(self, trainer: "Trainer", row: Row) -> None:
        if trainer.state.fn != "fit":
            return
        names = ["train/loss", "lr", *validation_losses(row)]
        names += [name for name in row if name.startswith(SCORES) and "stderr" not in name]
        monitor, mode = _monitored(trainer, row) if trainer.validating else (None, "min")
        if monitor:
            names.append(monitor)
        names += self._other_metrics(trainer, row)
        for name in dict.fromkeys(names):
            if not math.isfinite(row.get(name, math.nan)):
                continue
            curve, point = _CURVE_NAMES.get(name, name), (row["step"], row[name])
            self._points[curve] = _thinned([*self._points.get(curve, []), point])
            self._stale = True
            if name == monitor:
                candidates = [self._best.get(curve), *self._points[curve], point]
                best = max if mode == "max" else min
                self._best = {curve: best(filter(None, candidates), key=lambda point: point[1])}
        if time.monotonic() - self._drawn_at >= REDRAW_SECONDS:
            self._draw()

    def _other_metrics(self, trainer: "Trainer", row: Row) -> list[str]:
        """What else the module has logged in this row, as far as the picture has room."""
        names = [name for name in row if name in trainer.callback_metrics and name not in _CURVE_NAMES]
        names = [name for name in names if not (name.startswith(SCORES) or _NOT_DRAWN.fullmatch(name))]
        if not trainer.validating:  # The training loss has its curve already.
            names = [name for name in names if _panel_of(name) != "loss"]
        drawn = [name for name in self._points if not name.startswith(SCORES) and name not in _CURVE_NAMES.values()]
        with_room = list(dict.fromkeys(drawn + names))[:MAX_METRICS]
        return [name for name in with_room if name in names]

    def on_train_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._draw()  # Before the final checkpoint, after which a killed run would count as complete.

    def close(self) -> None:
        self._draw()
        super().close()

    def state_dict(self) -> dict[str, Any]:
        return {"points": self._points, "best": self._best}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._points, self._best = state_dict["points"], state_dict.get("best", {})

    def _draw(self) -> None:
        if not self._stale:
            return
        self._stale = False
        # A Figure of its own needs no display, and leaves the state of pyplot alone.
        from matplotlib.figure import Figure

        curves = {curve: points for curve, points in self._points.items() if points}
        others = sorted(set(map(_panel_of, curves)) - {"loss", "learning rate"})
        heights = {"loss": 3, **dict.fromkeys(others, 2), "learning rate": 1}
        figure = Figure(figsize=(8, 1.5 + sum(heights.values())), dpi=110)
        stack = figure.subplots(len(heights), 1, sharex=True, height_ratios=list(heights.values()))
        panels = dict(zip(heights, stack, strict=True))
        figure.subplots_adjust(left=0.11, right=0.97, top=0.96, bottom=0.09, hspace=0.12)
        for curve, points in curves.items():
            steps, values = zip(*points, strict=True)
            label = _literal(f"{curve.removeprefix(SCORES)} (last: {values[-1]:.4g})")
            color = "C7" if curve == "rate" else None
            marker = "." if len(steps) <= 50 else ""
            panels[_panel_of(curve)].plot(steps, values, label=label, color=color, marker=marker, linewidth=1.3)
        for curve, (step, value) in self._best.items():
            label = f"best: {value:.4g} at step {step:,.0f}"
            panels[_panel_of(curve)].scatter(step, value, s=120, color="C3", marker="*", zorder=3, label=label)
        for name, axes in panels.items():
            axes.set(ylabel=_literal(name), yscale="log" if name == "perplexity" else "linear")
            axes.grid(True, alpha=0.3)
            if axes.lines and name != "learning rate":
                axes.legend(loc="upper left" if name == "score" else "upper right")
        panels["learning rate"].set(xlabel="step", ylim=(0, None))
        try:
            with atomic(self.folder / "loss.png") as partial:
                figure.savefig(partial, format="png")
        except OSError as error:  # A picture is not worth a run.
            warnings.warn(f"Could not write {self.folder / 'loss.png'}: {error.strerror}.", stacklevel=2)
        self._drawn_at = time.monotonic()


def _panel_of(curve: str) -> str:
    """The name of the panel in which a curve is drawn."""
    if curve.startswith(SCORES):
        return "perplexity" if "perplexity" in curve else "score"
    if curve == "rate":
        return "learning rate"
    if curve in ("training", "validation") or validation_losses([curve]):
        return "loss"
    # `train_mse`, `valid_mse` and `val/web/mse` share one.
    name = _SPLIT.sub("", curve.partition("/dataloader_idx_")[0])
    return re.sub(r"^.*/|_(step|epoch)$", "", name)


def _monitored(trainer: "Trainer", row: Row) -> tuple[str | None, str]:
    """The column of a validation that tells the best step, and whether `min` or `max` is best."""
    for callback in find(trainer, object):
        monitor = getattr(callback, "monitor", None)  # As RunCheckpoint, ModelCheckpoint and EarlyStopping have.
        for name in (monitor, f"{monitor}/dataloader_idx_0"):
            if isinstance(name, str) and name in row:
                return name, getattr(callback, "mode", "min")
    best_metric = ModuleHooks.of(trainer).best_metric
    if best_metric and best_metric[0] in row:
        return best_metric
    errors = validation_losses(row) or [name for name in row if _ERRORS.search(name)]
    if not errors:
        return None, "min"
    return errors[0], "min"


def _literal(label: str) -> str:
    return label.replace("$", r"\$")  # matplotlib would read mathematics there.


def _thinned(points: list[Point]) -> list[Point]:
    """When there are too many points, average those that share a span. Powers of two keep the spans nested."""
    if len(points) <= MAX_POINTS:
        return points
    width = 2 ** math.ceil(math.log2((points[-1][0] - points[0][0] + 1) / (MAX_POINTS // 2)))
    spans: dict[float, list[Point]] = {}
    for point in points:
        spans.setdefault((point[0] - 1) // width, []).append(point)
    return [(span[-1][0], sum(value for _, value in span) / len(span)) for span in spans.values()]
