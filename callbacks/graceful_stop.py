"""Save and exit when the scheduler or the user asks."""

import os
import signal
import subprocess
import threading
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn

from .core.base import Callback, Priority, find, keeps_files
from .core.console import output_may_be_lost, report, warn
from .core.internals import release_ranks, requeue_signal, take_sigterm
from .core.ranks import all_reduce_max, broadcast, on_rank_zero
from .core.run_state import RunState
from .core.writer import CheckpointWriter, require_shared_folder
from .errors import RunError
from .run_checkpoint import RunCheckpoint
from .storage import files
from .storage.checkpoints import step_name

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer

_FOLDER_GONE = 1000  # A reason to stop, which travels between the ranks in place of a signal's number.


class GracefulStop(Callback):
    """On SIGTERM, SIGHUP, SIGUSR1 or Ctrl-C, finish the update, save, and exit with 128 plus the signal's number.

    One rank's signal stops all ranks. A second Ctrl-C exits at once. SLURM's requeue signal also requeues the job.
    The run also saves and stops if its folder is moved or deleted. If its output is lost, it trains on. If a mirror
    does not get the checkpoint, the stop is a RunError.

    Args:
        dirpath: The run's folder, for a Trainer that has no RunCheckpoint to do the saving. None takes the Trainer's.
    """

    priority = Priority.LATE  # The other callbacks must see a resume point before the run ends there.
    writes_files = True
    keeps_history = True

    def __init__(self, dirpath: str | Path | None = None) -> None:
        super().__init__(dirpath)
        # After a requeue, a script that passes no `ckpt_path` resumes from Lightning's own `hpc_ckpt_N.ckpt`.
        self.leaves_hpc_checkpoint = True
        self._signal = 0  # The first that has arrived.
        self._had_ctrl_c = False
        self._lightning_handlers: dict[int, Any] = {}
        self._output = ExitStack()

    def setup(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        self._signal, self._had_ctrl_c, self._lightning_handlers = 0, False, {}
        self._savers = find(trainer, RunCheckpoint)
        if self._savers:  # This callback then writes nothing, and needs no folder of its own.
            self.dirpath = self.dirpath or self._savers[0].dirpath
        super().setup(trainer, pl_module, stage)
        self.run_state = RunState.of(trainer)
        if stage == "fit":
            if keeps_files(trainer) and not self._savers:
                require_shared_folder(trainer, self.folder)
            self._output.enter_context(output_may_be_lost())

    def on_sanity_check_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._install_handlers(trainer)

    def on_train_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._install_handlers(trainer)
        self.run_state.begin(trainer)
        if _resumed_from_requeue(trainer):
            report(trainer, f"Resuming from {trainer.ckpt_path}, which Lightning left when it requeued a job.")

    def on_resume_point(self, trainer: "Trainer", final: bool) -> None:
        if final:  # The run is complete, and its exit status should say so.
            if _resumed_from_requeue(trainer) and self._save(trainer):
                _remove_hpc_checkpoint(trainer)  # Or the next job in this folder would resume from it.
            return
        reason = self._signal
        if not reason and trainer.is_global_zero and keeps_files(trainer) and not (self.folder / files.LOCK).exists():
            reason = _FOLDER_GONE
        reason = all_reduce_max(trainer, reason)
        if reason:
            self._stop(trainer, reason)

    def close(self) -> None:
        self._lightning_handlers = {}  # Lightning restores every handler, and these may not be picklable.
        self._output.close()
        super().close()

    def _install_handlers(self, trainer: "Trainer") -> None:
        """Replace Lightning's signal handlers, which it installs just before this is called and removes after `fit`."""
        if self._lightning_handlers or threading.current_thread() is not threading.main_thread():
            return
        numbers = {signal.SIGINT, signal.SIGTERM, requeue_signal(trainer)}
        if os.name == "posix":
            numbers |= {signal.SIGUSR1, signal.SIGHUP}
            if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # Under nohup it stays ignored.
                numbers.remove(signal.SIGHUP)
        self._lightning_handlers = {number: signal.signal(number, self._on_signal) for number in numbers if number}
        if take_sigterm(trainer):
            self._signal = signal.SIGTERM

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        # A handler can run in the middle of a collective or a write, so it only takes note.
        if number == signal.SIGINT:
            if self._had_ctrl_c:
                raise SystemExit(128 + number)
            self._had_ctrl_c = True
        self._signal = self._signal or int(number)

    def _stop(self, trainer: "Trainer", reason: int) -> NoReturn:
        path = self._save(trainer)
        saved = f"Saved {path}." if path else "Nothing was saved."
        faults = []
        if reason == _FOLDER_GONE:
            faults.append(
                f"{self.folder} was moved or deleted, so the run has stopped after step {self.clock.step}. {saved}"
            )
            if path:
                faults.append("To go on in the folder's new place, give that checkpoint as ckpt_path.")
        else:
            report(trainer, f"\nStopped by {signal.Signals(reason).name} after step {self.clock.step}. {saved}")
        for saver in self._savers:
            try:
                saver.flush_mirror()
            except RunError as error:
                faults.append(str(error))
        faults = broadcast(trainer, faults)
        if reason == requeue_signal(trainer):
            self._requeue(trainer, reason)
        release_ranks(trainer)
        all_reduce_max(trainer, 0)  # A barrier, since a launcher ends all ranks when the first one exits.
        if faults:
            raise RunError(" ".join(faults))
        raise SystemExit(128 + reason)

    def _save(self, trainer: "Trainer") -> Path | None:
        if self._savers:
            return self._savers[0].save(trainer)
        if not keeps_files(trainer):
            return None
        self.run_state.before_save(trainer)
        CheckpointWriter(self.run_dir, self.run_state).write(trainer, [step_name(self.clock.step)])
        return self.folder / step_name(self.clock.step)

    def _requeue(self, trainer: "Trainer", number: int) -> None:
        """Have SLURM run the job again, now that all ranks are between updates."""
        lightning_handler = self._lightning_handlers.get(number)
        if not callable(lightning_handler):
            return
        if self.leaves_hpc_checkpoint:
            _remove_hpc_checkpoint(trainer)  # Lightning would number a new one at every requeue.
            lightning_handler(number, None)
        elif trainer.is_global_zero:
            array = os.environ.get("SLURM_ARRAY_JOB_ID")
            job = f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}" if array else os.environ["SLURM_JOB_ID"]
            try:
                subprocess.run(["scontrol", "requeue", job], check=True)
            except (OSError, subprocess.CalledProcessError) as error:
                warn(trainer, f"Job {job} could not be requeued ({error}). Submit it again.")


def _resumed_from_requeue(trainer: "Trainer") -> bool:
    return Path(trainer.ckpt_path or "").name.startswith("hpc_ckpt_")


def _remove_hpc_checkpoint(trainer: "Trainer") -> None:
    """Delete the checkpoint of Lightning's that the run resumed from, if any. A newer one must have been saved."""
    if _resumed_from_requeue(trainer):
        on_rank_zero(trainer, partial(files.remove, Path(str(trainer.ckpt_path))))
