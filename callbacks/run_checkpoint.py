"""Checkpoints to resume from."""

import math
import time
import warnings
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from .core.base import Callback, keeps_files
from .core.console import warn
from .core.hooks import ModuleHooks
from .core.internals import Position, current_metrics
from .core.metrics import validation_losses
from .core.ranks import broadcast, on_any_rank, on_rank_zero, weights_are_finite
from .core.run_state import RunState, loaded_checkpoint
from .core.writer import CheckpointWriter, FrozenWeightsIO, has_plugin, require_shared_folder
from .errors import RunError, SettingError, require_at_least
from .storage import files
from .storage.checkpoints import BEST, has_checksums, is_valid, step_name, step_of
from .storage.history import History
from .storage.mirror import Mirror
from .storage.run_dir import check_run_url

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer


class RunCheckpoint(Callback):
    """Save all that a run needs to go on exactly: at intervals, at its best validation loss, and at its end.

    With no interval given, it saves after every epoch and every 30 minutes.

    Args:
        dirpath: The run's folder. Checkpoints go in `checkpoints` inside it. None takes the Trainer's.
        every_n_steps: Save after every so many updates.
        every_n_epochs: Save after every so many epochs.
        every_n_minutes: Save when this long has passed since the last save.
        keep_last: How many checkpoints to keep, besides the best. None keeps all.
        monitor: The validation metric whose best value marks `best.ckpt`. None takes the module's
            `best_metric` with its mode, or else `val/loss` or `val_loss`.
        mode: Whether the lowest or the highest value is the best.
        background: Copy the state to main memory, and write it while training goes on.
        mirror: A URL for a second copy of the run, such as `s3://bucket/run`. An empty folder continues from it.
            The run fails if its last checkpoint does not get there.
        frozen_once: Write the weights that do not train once, beside the checkpoints, and not into each of them.
    """

    writes_files = True
    keeps_history = True

    def __init__(
        self,
        dirpath: str | Path | None = None,
        every_n_steps: int | None = None,
        every_n_epochs: int | None = None,
        every_n_minutes: float | None = None,
        keep_last: int | None = 2,
        monitor: str | None = None,
        mode: Literal["min", "max"] = "min",
        background: bool = False,
        mirror: str | None = None,
        frozen_once: bool = False,
    ) -> None:
        super().__init__(dirpath)
        require_at_least(1, every_n_steps=every_n_steps, every_n_epochs=every_n_epochs, keep_last=keep_last)
        require_at_least(0, every_n_minutes=every_n_minutes)
        if mode not in ("min", "max"):
            raise SettingError(f"mode must be min or max, not {mode!r}.")
        if mirror:
            check_run_url(mirror)
        if every_n_steps is None and every_n_epochs is None and every_n_minutes is None:
            every_n_epochs, every_n_minutes = 1, 30
        self.every_n_steps, self.every_n_epochs, self.every_n_minutes = every_n_steps, every_n_epochs, every_n_minutes
        self.keep_last, self.monitor, self.mode = keep_last, monitor, mode
        self._has_own_monitor = monitor is not None
        self.background, self.mirror, self.frozen_once = background, mirror, frozen_once
        self.best_loss = self._worst
        self._steps: list[int] = []  # Of the checkpoints that this run wrote. No other file is ever deleted.
        self._best_is_pending = False
        self._has_validated = False
        self._writer: CheckpointWriter | None = None  # Only during a `fit` that keeps files.
        self._mirror: Mirror | None = None  # Only on rank 0.

    def latest(self) -> Path | None:
        """The newest valid checkpoint, to pass to `fit` as `ckpt_path`. It warns of newer ones that are damaged.

        If the mirror has a newer one than the folder, it is fetched. If the mirror does not answer, this raises.
        """
        if self._writer:
            self._writer.wait_for_stage()
        elif self.mirror:
            with self.run_dir.lock(wait_for_ranks=True):
                Mirror(self.mirror, self.folder).restore()
        return self.run_dir.latest_checkpoint()

    def save(self, trainer: "Trainer") -> Path | None:
        """At a resume point, write its checkpoint unless that is done. Returns None if the weights are not finite."""
        if not self._writer:
            return None
        self._write(trainer, with_step=True)
        self._writer.advance(trainer)
        return self.folder / step_name(self.clock.step) if self._saved_position == self.run_state.position else None

    def save_before_failure(self, trainer: "Trainer") -> Path | None:
        """Save the last update, for a module that is about to raise on every rank and has changed nothing since."""
        if not (self._writer and self.run_state.return_to_resume_point()):
            return None
        return self.save(trainer)

    def flush_mirror(self) -> None:
        """Wait until the mirror has all that is saved, or raise a RunError. Nothing is mirrored afterwards."""
        mirror, self._mirror = self._mirror, None
        if mirror:
            mirror.flush()

    def setup(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self.run_state = RunState.of(trainer)
        best_metric: Any = ModuleHooks(pl_module).best_metric
        if best_metric and not self._has_own_monitor:
            self.monitor, self.mode = best_metric
        strategy: Any = trainer.strategy
        if self.frozen_once and not has_plugin(trainer) and not isinstance(strategy.checkpoint_io, FrozenWeightsIO):
            strategy.checkpoint_io = FrozenWeightsIO(strategy.checkpoint_io)
        if stage != "fit" or not keeps_files(trainer):
            return
        require_shared_folder(trainer, self.folder)
        if has_plugin(trainer) and (self.background or self.frozen_once):
            warn(trainer, "The Trainer's CheckpointIO does the writing, so background and frozen_once have no effect.")
        on_rank_zero(trainer, partial(files.recover, self.folder / "checkpoints"))
        self._writer = CheckpointWriter(self.run_dir, self.run_state, self.background, self.frozen_once)
        on_rank_zero(trainer, self._open_mirror)
        self._has_validated = False
        if trainer.global_step == 0:
            self.best_loss, self._steps, self._best_is_pending = self._worst, [], False

    def on_load_checkpoint(self, trainer: "Trainer", pl_module: "LightningModule", checkpoint: dict[str, Any]) -> None:
        on_rank_zero(trainer, partial(_refuse_damaged, Path(trainer.ckpt_path or "")))

    def files_in_the_way(self, trainer: "Trainer", history: History) -> list[str]:
        """The checkpoints after the one that was loaded. If that is another run's, all of them."""
        origin, present = self.run_state.origin, self.run_dir.checkpoints()
        is_own_run = origin is not None and (
            origin.last_start in history.start_ids or loaded_checkpoint(trainer, self.run_dir) is not None
        )
        if is_own_run:
            present = [name for name in present if (step_of(name) or 0) > self.clock.step]
            if not present:
                return []
        if (self.folder / BEST).exists():
            present.append(BEST)
        return present

    def on_train_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self.run_state.begin(trainer)
        self._saved_at = time.monotonic()
        self._saved_position: Position | None = None
        if self._writer:
            on_rank_zero(trainer, partial(self._reconcile_with_folder, trainer))
            self.best_loss, self._steps = broadcast(trainer, (self.best_loss, self._steps))

    def on_validation_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if trainer.state.fn != "fit" or trainer.sanity_checking or not self._writer:
            return
        value = broadcast(trainer, self._monitored_value(trainer))  # The module may not have synced it.
        is_best = value < self.best_loss if self.mode == "min" else value > self.best_loss
        if is_best:
            self.best_loss, self._best_is_pending = value, True
            if not self.run_state.between_updates:  # By the next resume point, these weights are gone.
                self._write(trainer, with_step=False)

    def on_resume_point(self, trainer: "Trainer", final: bool) -> None:
        if not self._writer:
            return
        self._writer.advance(trainer, block=False)
        if not final:
            self._write(trainer, with_step=self._is_due(trainer))
            return
        self.save(trainer)
        if self._has_own_monitor and not self._has_validated and not math.isfinite(self.best_loss):
            warn(trainer, f"RunCheckpoint monitors {self.monitor!r}, but no validation ran, so it kept no best.")

    def on_exception(self, trainer: "Trainer", pl_module: "LightningModule", exception: BaseException) -> None:
        # GracefulStop has already waited for the save and the mirror. After a second Ctrl-C, nothing should.
        if isinstance(exception, KeyboardInterrupt | SystemExit):
            self._writer = self._mirror = None
        try:
            self.close()
        except RunError as error:  # It must not hide what ended the run.
            warnings.warn(str(error), stacklevel=2)

    def close(self) -> None:
        try:
            if self._writer:
                self._writer.wait_for_stage()
            self.flush_mirror()
        finally:
            self._writer = None
            super().close()

    def state_dict(self) -> dict[str, Any]:
        return {"best_loss": self.best_loss, "steps": list(self._steps), "monitor": [self.monitor, self.mode]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        is_same_metric = state_dict.get("monitor", [self.monitor, "min"]) == [self.monitor, self.mode]
        self.best_loss = state_dict["best_loss"] if is_same_metric else self._worst
        self._steps = state_dict["steps"]

    @property
    def _worst(self) -> float:
        return math.inf if self.mode == "min" else -math.inf

    def _open_mirror(self) -> None:
        if self.mirror:
            mirror = Mirror(self.mirror, self.folder)
            mirror.check()
            self._mirror = mirror

    def _reconcile_with_folder(self, trainer: "Trainer") -> None:
        """Make the loaded checkpoint the folder's latest, and forget the files that it knew and the folder lacks."""
        origin, loaded = self.run_state.origin, loaded_checkpoint(trainer, self.run_dir)
        with self.run_dir.edit_history() as history:
            if origin and loaded and step_of(loaded) is not None:
                self.run_dir.set_latest(history, loaded, origin.last_start, origin.step)
        known = {*history.files, *self.run_dir.listing()}  # Some may be only in the mirror.
        self._steps = [step for step in self._steps if step_name(step) in known]
        if BEST not in known:
            self.best_loss = self._worst

    def _monitored_value(self, trainer: "Trainer") -> float:
        metrics = current_metrics(trainer)
        is_first, self._has_validated = not self._has_validated, True
        names = [self.monitor, f"{self.monitor}/dataloader_idx_0"] if self.monitor else validation_losses(metrics)
        for name in names:
            if name in metrics:
                return float(metrics[name])
        if self.monitor:
            raise SettingError(f"RunCheckpoint monitors {self.monitor!r}, but validation logs only {sorted(metrics)}.")
        if is_first:
            warn(
                trainer,
                f"RunCheckpoint has nothing to monitor, so it keeps no best.ckpt: validation logs {sorted(metrics)}, "
                "and neither val/loss nor val_loss. Set monitor, with mode='max' if higher is better.",
            )
        return math.nan

    def _is_due(self, trainer: "Trainer") -> bool:
        position = self.run_state.position
        assert position is not None
        if self.every_n_steps and self.clock.step % self.every_n_steps == 0:
            return True
        if self.every_n_epochs and position.batch == 0 and position.epoch % self.every_n_epochs == 0:
            return True
        minutes = (time.monotonic() - self._saved_at) / 60
        return self.every_n_minutes is not None and on_any_rank(trainer, minutes >= self.every_n_minutes)

    def _write(self, trainer: "Trainer", with_step: bool) -> None:
        """Write `best.ckpt` if that is pending, and with `with_step` this step's checkpoint, unless that is done."""
        assert self._writer is not None
        with_best, self._best_is_pending = self._best_is_pending, False
        with_step = with_step and self._saved_position != self.run_state.position
        if not (with_best or with_step):
            return
        self.run_state.before_save(trainer)
        if not weights_are_finite(trainer):
            warn(trainer, "The weights are not finite, so RunCheckpoint keeps its earlier checkpoints instead.")
            return
        names, expired = [], []
        if with_best:  # It goes first: a run resumed from the step's checkpoint would believe that it was written.
            names.append(BEST)
        if with_step:
            names.append(step_name(self.clock.step))
            self._steps = [step for step in self._steps if step != self.clock.step] + [self.clock.step]
            if self.keep_last:
                expired = self._steps[: -self.keep_last]
        # The checkpoint lists the expired steps too, so a run that is killed before pruning them prunes them later.
        self._writer.write(trainer, names, on_done=partial(self._prune_and_mirror, trainer, expired))
        self._steps = self._steps[len(expired) :]
        if with_step:
            self._saved_position, self._saved_at = self.run_state.position, time.monotonic()

    def _prune_and_mirror(self, trainer: "Trainer", expired: list[int]) -> None:
        with self.run_dir.edit_history() as history:
            for name in map(step_name, expired):
                if history.writer_of(name) is not None and not self.run_dir.owns(history, name):
                    continue  # Someone has replaced it.
                saved = history.files.pop(name, None)
                if saved and saved.by_plugin:
                    trainer.strategy.checkpoint_io.remove_checkpoint(self.folder / name)
                else:
                    files.remove(self.folder / name)
        if self._mirror:
            self._mirror.update()


def _refuse_damaged(path: Path) -> None:
    if has_checksums(path) and not is_valid(path):
        raise SettingError(f"{path} is damaged: it fails its checksums. Resume from an earlier checkpoint.")
