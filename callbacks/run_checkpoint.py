"""Checkpoints to resume from."""

import math
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import files
from .base import warn
from .checkpoint_files import newest_whole, step_path, write_checkpoint
from .divergence_guard import check_before_saving, weights_are_finite
from .errors import SettingError, require_at_least
from .progress import Place, current_metrics
from .ranks import from_all, largest, on_rank_zero
from .resume_point import Saver
from .rows import VALIDATION_LOSSES

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer


class RunCheckpoint(Saver):
    """Save all that a run needs to go on exactly: at intervals, at its best validation loss, and at its end.

    With no interval given, it saves after every epoch and every 30 minutes.

    Args:
        dirpath: The run's folder. Checkpoints go in `checkpoints` inside it. None takes the Trainer's.
        every_n_steps: Save after every so many updates.
        every_n_epochs: Save after every so many epochs.
        every_n_minutes: Save when this long has passed since the last save.
        keep_last: How many checkpoints to keep, besides the best. None keeps all.
        monitor: The validation metric whose lowest value marks `best.ckpt`. None takes `val/loss` or `val_loss`.
    """

    def __init__(
        self,
        dirpath: str | Path | None = None,
        every_n_steps: int | None = None,
        every_n_epochs: int | None = None,
        every_n_minutes: float | None = None,
        keep_last: int | None = 2,
        monitor: str | None = None,
    ) -> None:
        super().__init__(dirpath)
        require_at_least(1, every_n_steps=every_n_steps, every_n_epochs=every_n_epochs, keep_last=keep_last)
        require_at_least(0, every_n_minutes=every_n_minutes)
        if every_n_steps is None and every_n_epochs is None and every_n_minutes is None:
            every_n_epochs, every_n_minutes = 1, 30
        self.every_n_steps, self.every_n_epochs, self.every_n_minutes = every_n_steps, every_n_epochs, every_n_minutes
        self.keep_last, self.monitor = keep_last, monitor
        self.best_loss = math.inf
        self._steps: list[int] = []  # Those of the checkpoints that this run wrote. No other file is ever deleted.
        self._best_waits = False

    @property
    def _checkpoints(self) -> Path:
        return self.folder / "checkpoints"

    def latest(self) -> Path | None:
        """The newest whole checkpoint, to pass to `fit` as `ckpt_path`. It warns of newer ones that are broken."""
        return newest_whole(self._checkpoints)

    def setup(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == "fit":
            on_rank_zero(trainer, lambda: files.recover(self._checkpoints))
            if trainer.global_step == 0:
                self.best_loss, self._steps, self._best_waits = math.inf, [], False

    def on_train_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._saved_at = time.monotonic()
        self._saved_place: Place | None = None
        if trainer.global_step == 0 and any(self._checkpoints.glob("step-*.ckpt")):
            warn(trainer, f"This run starts from step 0, and may replace the checkpoints in {self._checkpoints}.")

    def on_validation_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if trainer.state.fn != "fit" or trainer.sanity_checking:
            return
        metrics = current_metrics(trainer)
        if self.monitor and self.monitor not in metrics:
            raise SettingError(f"RunCheckpoint monitors {self.monitor!r}, but validation logs only {sorted(metrics)}.")
        name = self.monitor or next((name for name in VALIDATION_LOSSES if name in metrics), None)
        loss = from_all(trainer, float(metrics[name]) if name else math.nan)[0]  # Unsynced ranks must agree.
        if loss < self.best_loss:
            self.best_loss, self._best_waits = loss, True
            if not self.point.between_updates:  # By the next resume point, these weights are gone.
                self._save_best(trainer)

    def on_resume_point(self, trainer: "Trainer", final: bool) -> None:
        # The best goes first: a run resumed from the other would believe that it was written.
        if self._best_waits:
            self._save_best(trainer)
        if final or self._is_due(trainer):
            self.save(trainer)

    def save(self, trainer: "Trainer") -> Path | None:
        """At a resume point, write its checkpoint unless that is done. Returns None if the weights are unfit."""
        step, path = self.clock.step, step_path(self._checkpoints, self.clock.step)
        if self._saved_place != self.point.place:
            if not self._is_healthy(trainer):
                return None
            self._steps = [*(earlier for earlier in self._steps if earlier != step), step]
            write_checkpoint(trainer, path)
            self._saved_place, self._saved_at = self.point.place, time.monotonic()
            self._prune(trainer)
        return path

    def state_dict(self) -> dict[str, Any]:
        return {"best_loss": self.best_loss, "steps": list(self._steps)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best_loss, self._steps = state_dict["best_loss"], state_dict["steps"]

    def _is_due(self, trainer: "Trainer") -> bool:
        place = self.point.place
        assert place is not None
        if self.every_n_steps and self.clock.step % self.every_n_steps == 0:
            return True
        if self.every_n_epochs and place.batch == 0 and place.epoch % self.every_n_epochs == 0:
            return True
        minutes = (time.monotonic() - self._saved_at) / 60
        return self.every_n_minutes is not None and bool(largest(trainer, int(minutes >= self.every_n_minutes)))

    def _is_healthy(self, trainer: "Trainer") -> bool:
        check_before_saving(trainer)
        healthy = weights_are_finite(trainer)
        if not healthy:
            warn(trainer, "The weights are not finite, so RunCheckpoint keeps its earlier checkpoints instead.")
        return healthy

    def _save_best(self, trainer: "Trainer") -> None:
        self._best_waits = False
        if self._is_healthy(trainer):
            write_checkpoint(trainer, self._checkpoints / "best.ckpt")

    def _prune(self, trainer: "Trainer") -> None:
        while self.keep_last and len(self._steps) > self.keep_last:
            oldest = step_path(self._checkpoints, self._steps.pop(0))
            if trainer.is_global_zero:
                files.remove(oldest)
