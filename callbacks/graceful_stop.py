"""Save and exit when the scheduler or the user asks."""

import signal
import threading
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any

from .base import find, report
from .checkpoint_files import step_path, write_checkpoint
from .divergence_guard import check_before_saving
from .progress import release_ranks, requeue_signal, take_sigterm
from .ranks import largest
from .resume_point import Saver
from .run_checkpoint import RunCheckpoint

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer


class GracefulStop(Saver):
    """On SIGTERM, SIGUSR1 or Ctrl-C, finish the update, save, and exit with 128 plus the signal's number.

    One rank's signal stops all ranks. A second Ctrl-C exits at once. SLURM's requeue signal also requeues the job.

    Args:
        dirpath: The run's folder, for a Trainer that has no RunCheckpoint to do the saving. None takes the Trainer's.
    """

    ends_run = True

    def __init__(self, dirpath: str | Path | None = None) -> None:
        super().__init__(dirpath)
        self._signal = 0
        self._interrupted = False
        self._previous: dict[int, Any] = {}

    def setup(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        self._signal, self._interrupted, self._previous = 0, False, {}
        self._checkpoints = find(trainer, RunCheckpoint)
        if self._checkpoints:  # This one then writes nothing, and needs no folder of its own.
            self.dirpath = self.dirpath or self._checkpoints[0].dirpath
        super().setup(trainer, pl_module, stage)

    def on_sanity_check_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._listen(trainer)

    def on_train_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._listen(trainer)

    def on_resume_point(self, trainer: "Trainer", final: bool) -> None:
        if final:  # The run is complete, and its status should say so.
            return
        number = largest(trainer, self._signal)
        if not number:
            return
        path = self._save(trainer)
        saved = f"Saved {path}." if path else "Nothing was saved."
        report(trainer, f"\nStopped by {signal.Signals(number).name} after step {self.clock.step}. {saved}")
        self._requeue(trainer, number)
        release_ranks(trainer)
        largest(trainer, 0)  # A launcher ends all ranks when the first one exits.
        raise SystemExit(128 + number)

    def close(self) -> None:
        self._previous = {}  # Lightning restores every handler, and these may not be picklable.
        super().close()

    def _listen(self, trainer: "Trainer") -> None:
        """Replace Lightning's handlers, which it installs just before these hooks and undoes when `fit` ends."""
        if self._previous or threading.current_thread() is not threading.main_thread():
            return
        numbers = {signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGUSR1", None), requeue_signal(trainer)}
        self._previous = {number: signal.signal(number, self._receive) for number in numbers if number}
        if take_sigterm(trainer):
            self._signal = signal.SIGTERM

    def _receive(self, number: int, frame: FrameType | None) -> None:
        # A handler can run in the middle of a collective or a write, so it only takes note.
        if number == signal.SIGINT:
            if self._interrupted:
                raise SystemExit(128 + number)
            self._interrupted = True
        self._signal = self._signal or int(number)

    def _save(self, trainer: "Trainer") -> Path | None:
        if self._checkpoints:
            return self._checkpoints[0].save(trainer)
        check_before_saving(trainer)
        path = step_path(self.folder / "checkpoints", self.clock.step)
        write_checkpoint(trainer, path)
        return path

    def _requeue(self, trainer: "Trainer", number: int) -> None:
        """Run the handler that Lightning has for SLURM, now that all ranks are between updates."""
        if number == requeue_signal(trainer) and callable(self._previous.get(number)):
            self._previous[number](number, None)
