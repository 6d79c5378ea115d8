"""A picture of the run so far."""

import math
import time
import warnings
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .errors import SettingError
from .files import atomic
from .rows import VALIDATION_LOSSES, Row, RowLog

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer

REDRAW_SECONDS = 60  # Training waits about 0.3 s for a drawing.
MAX_POINTS = 2000  # For each curve. They travel in every checkpoint.
_CURVES = {"training": ("train/loss",), "validation": VALIDATION_LOSSES, "rate": ("lr",)}


class LossPlot(RowLog):
    """Keep `loss.png` up to date, with the training and validation loss and the learning rate.

    Args:
        dirpath: The folder to write in. None takes the Trainer's.
    """

    def __init__(self, dirpath: str | Path | None = None) -> None:
        super().__init__(dirpath)
        if find_spec("matplotlib") is None:
            raise SettingError("LossPlot needs matplotlib. Install it, or leave LossPlot out.")
        self._points: dict[str, list[tuple[float, float]]] = {curve: [] for curve in _CURVES}
        self._stale = False

    def begin(self, trainer: "Trainer") -> None:
        import_module("matplotlib.figure")  # A broken installation should show now, and not in the middle of the run.
        self._drawn_at = time.monotonic()
        for points in self._points.values():
            points[:] = [point for point in points if point[0] <= self.clock.step]

    def write(self, trainer: "Trainer", row: Row) -> None:
        if trainer.state.fn != "fit":
            return
        for curve, names in _CURVES.items():
            value = next((row[name] for name in names if name in row), math.nan)
            if math.isfinite(value):
                self._points[curve] = _thinned([*self._points[curve], (row["step"], value)])
                self._stale = True
        if time.monotonic() - self._drawn_at >= REDRAW_SECONDS:
            self._draw()

    def on_train_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._draw()  # Before the final checkpoint, after which a killed run would count as complete.

    def close(self) -> None:
        self._draw()
        super().close()

    def state_dict(self) -> dict[str, Any]:
        return {"points": self._points}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._points = state_dict["points"]

    def _draw(self) -> None:
        if not self._stale:
            return
        self._stale = False
        # A Figure of its own needs no display, and leaves the state of pyplot alone.
        from matplotlib.figure import Figure

        figure = Figure(figsize=(8, 5.5), dpi=110)
        losses, rates = figure.subplots(2, 1, sharex=True, height_ratios=(3, 1))
        figure.subplots_adjust(left=0.11, right=0.97, top=0.96, bottom=0.09, hspace=0.12)
        for curve, axes, color in (("training", losses, "C0"), ("validation", losses, "C1"), ("rate", rates, "C7")):
            if points := self._points[curve]:
                steps, values = zip(*points, strict=True)
                label = f"{curve} (last: {values[-1]:.4g})"
                axes.plot(steps, values, color=color, label=label, linewidth=1.3, marker="." * (len(steps) <= 50))
                axes.grid(True, alpha=0.3)
        if losses.lines:
            losses.legend(loc="upper right")
        losses.set_ylabel("loss")
        rates.set(xlabel="step", ylabel="learning rate", ylim=(0, None))
        try:
            with atomic(self.folder / "loss.png") as partial:
                figure.savefig(partial, format="png")
        except OSError as error:  # A picture is not worth a run.
            warnings.warn(f"Could not write {self.folder / 'loss.png'}: {error.strerror}.", stacklevel=2)
        self._drawn_at = time.monotonic()


def _thinned(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    """When there are too many points, average those that share a span. Powers of two keep the spans nested."""
    if len(points) <= MAX_POINTS:
        return points
    width = 2 ** math.ceil(math.log2((points[-1][0] - points[0][0] + 1) / (MAX_POINTS // 2)))
    spans: dict[float, list[tuple[float, float]]] = {}
    for point in points:
        spans.setdefault((point[0] - 1) // width, []).append(point)
    return [(span[-1][0], sum(value for _, value in span) / len(span)) for span in spans.values()]
