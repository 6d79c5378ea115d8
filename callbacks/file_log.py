"""Logs in plain files."""

import json
import math
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .core.base import Callback, Row
from .core.hooks import ModuleHooks
from .core.metrics import MetricsRecorder, run_settings
from .storage import files

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer


class FileLog(Callback):
    """Write `metrics.jsonl`, a row for each logged step and validation, and `train_log.txt`, a line for each epoch.

    Set the attribute `settings` to record those, in place of what the module and the Trainer tell.

    Args:
        dirpath: The folder to write in. None takes the Trainer's.
    """

    writes_files = True

    def __init__(self, dirpath: str | Path | None = None) -> None:
        super().__init__(dirpath)
        self.settings: dict[str, Any] | None = None

    @property
    def state_key(self) -> str:
        return self.state_key_with(dirpath=str(self.dirpath))

    @property
    def _metrics(self) -> Path:
        return self.folder / "metrics.jsonl"

    @property
    def _text_log(self) -> Path:
        return self.folder / "train_log.txt"

    def setup(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        MetricsRecorder.of(trainer)

    def on_log_start(self, trainer: "Trainer") -> None:
        if self._metrics.exists():
            with files.explain_failure(self._metrics):
                self._rewind(self.clock.step)
        start = f"RESUMED at step {self.clock.step}" if trainer.ckpt_path else "NEW RUN"
        settings = json.dumps(run_settings(trainer, self.settings), ensure_ascii=False)
        _append(self._text_log, f"{start} {datetime.now():%Y-%m-%d-%H-%M-%S}\n{settings}\n")
        _append(self._metrics, "")

    def on_log_row(self, trainer: "Trainer", row: Row) -> None:
        valid = {name: value if math.isfinite(value) else None for name, value in row.items()}  # JSON has no NaN.
        _append(self._metrics, json.dumps(valid) + "\n")

    def on_log_text(self, trainer: "Trainer", name: str, text: str) -> None:
        quoted = json.dumps(text, ensure_ascii=False)  # One line, which cannot pass for an epoch's.
        _append(self._text_log, f"{name} at step {self.clock.step}: {quoted}\n")

    def on_log_epoch(self, trainer: "Trainer", loss: float, learning_rate: float, epoch_in_run: int) -> None:
        if not ModuleHooks.of(trainer).reports_likelihood:
            perplexity = math.nan
        elif loss > 700:  # `exp` would overflow.
            perplexity = math.inf
        else:
            perplexity = math.exp(loss)
        numbers = f"{trainer.current_epoch} {loss:.6f} {perplexity:.4f} {learning_rate:.8f}"
        _append(self._text_log, f"{numbers} {datetime.now():%Y-%m-%d %H:%M:%S.%f} {epoch_in_run}\n")

    def on_save_checkpoint(self, trainer: "Trainer", pl_module: "LightningModule", checkpoint: dict[str, Any]) -> None:
        if trainer.is_global_zero and self._metrics.exists():
            files.sync(self._metrics)  # A run resumed from this checkpoint will not write these rows again.

    def _rewind(self, step: int) -> None:
        """Drop the rows that this run is about to write again, and a row that a kill cut short."""
        lines = self._metrics.read_bytes().splitlines(keepends=True)
        if step == 0 and any(map(_step_in, lines)):  # They may be another run's, so they are kept.
            self._metrics.replace(self.folder / "metrics.old.jsonl")
            return
        if step == 0 and self._text_log.exists():  # An earlier start died, and its rows of step 0 come again.
            step = -1
        kept = []
        for line in lines:
            logged_at = _step_in(line)
            if logged_at is not None and logged_at <= step:
                kept.append(line)
        files.write_bytes(self._metrics, b"".join(kept))


def _step_in(line: bytes) -> int | None:
    """The step of a row. None if the line is cut short or damaged."""
    if not line.endswith(b"\n"):
        return None
    try:
        return int(json.loads(line)["step"])
    except (ValueError, KeyError, TypeError):
        return None


def _append(path: Path, text: str) -> None:
    with files.explain_failure(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text)
