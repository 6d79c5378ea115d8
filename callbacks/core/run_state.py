"""What a run needs beyond Lightning's own state to go on exactly, and to spare the files of other runs."""

import random
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ..errors import SettingError
from ..storage.checkpoints import step_of
from ..storage.history import Lineage, SavedFile
from ..storage.run_dir import RunDir
from . import internals
from .base import Callback, Priority, find, keeps_files
from .console import say, warn
from .internals import Position
from .ranks import all_gather, on_rank_zero

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer

KEY = "resume_point"  # In a checkpoint.
VERSION = 1


class RunState(Callback):
    """Carries a run's lineage, its position in the loop and its random state through checkpoints.

    The callbacks that save share one instance. It tells them of each *resume point*: the moment when an update is over,
    with its validation and the end of its epoch, so that a resumed run has nothing to repeat or to skip.
    """

    priority = Priority.LAST

    def __init__(self) -> None:
        self.starts: tuple[tuple[str, int], ...] = ()  # The id and the first step of each start that led here.
        self.origin: Lineage | None = None  # The point from which this start began. None is a fresh start.
        self.position: Position | None = None  # After the latest batch.
        self.between_updates = False  # Whether no gradient is half accumulated.
        self._has_begun = False
        self._archives: dict[Path, Path] = {}  # For each folder, the `earlier-N/` that this start has made in it.
        self._at_resume_point = False
        self._stop_is_deferred = False
        self._epoch_start: dict[str, Any] = {}  # The random state from which the loader began this epoch.
        self._loaded: dict[str, Any] | None = None  # The resume point of a checkpoint, until training has reached it.

    @property
    def state_key(self) -> str:
        return "Descent"  # As checkpoints store it.

    # For the callbacks that save.

    def begin(self, trainer: "Trainer") -> None:
        """Record this start in each run folder, and archive the files there that do not lead to it.

        Call this from `on_train_start`, before writing anything. Only the first call in each `fit` does the work.
        """
        if self._has_begun or not keeps_files(trainer):
            return
        self._has_begun = True
        if trainer.ckpt_path and not self.starts:  # It is from the first release, or a run without these callbacks.
            self.starts = (("", 0),)
        if self.starts and trainer.global_step:
            self.origin = Lineage(self.starts, trainer.global_step)
        else:
            self.origin, self.starts = None, ()
        self.starts += ((secrets.token_hex(4), trainer.global_step),)
        by_folder: dict[Path, list[Callback]] = {}
        for callback in find(trainer, Callback):
            if callback.keeps_history:
                by_folder.setdefault(callback.folder, []).append(callback)
        for folder, callbacks in by_folder.items():
            on_rank_zero(trainer, partial(self._begin_in, trainer, RunDir(folder), callbacks))

    def before_save(self, trainer: "Trainer") -> None:
        """On every rank, give callbacks such as DivergenceGuard the chance to end the run before a save."""
        for callback in find(trainer, Callback):
            callback.on_before_save(trainer)

    def return_to_resume_point(self) -> bool:
        """Count a batch that has changed nothing as not begun. False if no update of this start lies behind."""
        self._at_resume_point = self.position is not None and self.between_updates
        return self._at_resume_point

    def describe(self, trainer: "Trainer") -> SavedFile:
        """What a history says of a file with the present weights, apart from its stamp."""
        start = self.starts[-1][0] if self.starts else None
        return SavedFile(start, trainer.global_step, stamp=None)

    @contextmanager
    def recording(self, run_dir: RunDir, name: str, saved: SavedFile) -> Iterator[None]:
        """On rank 0, around the moment in which a file takes its name. Another run's file there is archived first."""
        with run_dir.edit_history() as history:
            if (run_dir.path / name).exists() and not run_dir.owns(history, name):
                self._announce(run_dir, run_dir.archive(history, [name], self._archives.get(run_dir.path)))
            yield
            if not saved.by_plugin:
                saved = replace(saved, stamp=run_dir.stamp(name))
            history.files[name] = saved
            if step_of(name) is not None and saved.start is not None:
                history.latest = (saved.start, saved.step)

    # Lightning's hooks.

    def on_fit_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._has_begun, self._archives = False, {}
        self.position, self._at_resume_point = None, False
        # Lightning opens the loader for the first epoch before that epoch's hooks, or even before this one.
        self._note_epoch_start(trainer, loader_open=trainer.train_dataloader is not None)

    def on_train_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if self._loaded:
            position = Position(**self._loaded["place"])
            if position.with_accumulation(trainer.accumulate_grad_batches).batch >= trainer.num_training_batches:
                position = position.next_epoch()  # Epochs have become shorter.
            self.position = position
            internals.resume_run(trainer, position)

    def on_train_epoch_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if self._loaded:
            self._resume(trainer, self._loaded["ranks"])
            self._loaded = None
            return
        if trainer.current_epoch > 0:
            self._note_epoch_start(trainer)
        if self.position:
            if self.position.batch:  # The module or the loader ended the epoch early.
                self.position = self.position.next_epoch()
            self._reach_resume_point(trainer)

    def on_train_batch_start(self, trainer: "Trainer", *_: Any, **__: Any) -> None:
        self._at_resume_point = False

    def on_train_batch_end(self, trainer: "Trainer", pl_module: "LightningModule", *_: Any, **__: Any) -> None:
        self.position = internals.position_after_batch(trainer)
        self.between_updates = self.clock.updated or internals.epoch_is_complete(trainer)
        if pl_module.automatic_optimization:  # A stop, such as that of max_time, waits for the update's end.
            wants_stop = trainer.should_stop or self._stop_is_deferred
            trainer.should_stop = wants_stop and self.between_updates
            self._stop_is_deferred = wants_stop and not self.between_updates
        if not internals.validation_follows(trainer):
            self._after_batch_and_validation(trainer)

    def on_validation_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._after_batch_and_validation(trainer)

    def on_train_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if self.position:
            self._reach_resume_point(trainer, final=True)

    def on_save_checkpoint(self, trainer: "Trainer", pl_module: "LightningModule", checkpoint: dict[str, Any]) -> None:
        if self._at_resume_point and self.position and trainer.state.fn == "fit" and not trainer.state.finished:
            own = {"now": get_random_state(trainer.strategy.root_device), "epoch_start": self._epoch_start}
            checkpoint[KEY] = {
                "version": VERSION,
                "step": self.clock.step,
                "place": asdict(self.position),
                "ranks": all_gather(trainer, own),
            }

    def on_load_checkpoint(self, trainer: "Trainer", pl_module: "LightningModule", checkpoint: dict[str, Any]) -> None:
        self._loaded = checkpoint.get(KEY) if trainer.state.fn == "fit" else None
        if self._loaded:
            if self._loaded["version"] > VERSION:
                raise SettingError(f"{trainer.ckpt_path} was saved by a newer release. Upgrade to resume from it.")
            internals.write_position(checkpoint, Position(**self._loaded["place"]), self._loaded["step"])

    def state_dict(self) -> dict[str, Any]:
        return {"starts": [list(start) for start in self.starts]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.starts = tuple((start, step) for start, step in state_dict["starts"])

    def _begin_in(self, trainer: "Trainer", run_dir: RunDir, callbacks: list[Callback]) -> None:
        with run_dir.edit_history() as history:
            in_the_way: list[str] = []
            for callback in callbacks:
                in_the_way += callback.files_in_the_way(trainer, history)
            archive = run_dir.rewind(history, self.origin, in_the_way, keep=loaded_checkpoint(trainer, run_dir))
            start = {"id": self.starts[-1][0], "step": trainer.global_step, "time": f"{datetime.now():%F %T}"}
            start["from"] = str(trainer.ckpt_path) if self.origin and trainer.ckpt_path else None
            start["set_aside"] = archive.name if archive else None
            history.starts.append(start)
        if archive and trainer.global_step == 0:
            self._archives[run_dir.path] = archive
            warn(trainer, f"This run starts from step 0. The weights that were in {run_dir.path} are now in {archive}.")
        elif archive:
            self._announce(run_dir, archive)

    def _announce(self, run_dir: RunDir, archive: Path) -> None:
        if run_dir.path not in self._archives:
            self._archives[run_dir.path] = archive
            say(f"The files in {run_dir.path} that this run must not replace are now in {archive}.")

    def _after_batch_and_validation(self, trainer: "Trainer") -> None:
        # An epoch's last update is over only when the next epoch starts, after the module's and schedulers' hooks.
        if self.between_updates and not internals.epoch_is_complete(trainer) and not internals.run_ends(trainer):
            self._reach_resume_point(trainer)

    def _reach_resume_point(self, trainer: "Trainer", final: bool = False) -> None:
        self._at_resume_point = True
        for callback in find(trainer, Callback):
            callback.on_resume_point(trainer, final)

    def _note_epoch_start(self, trainer: "Trainer", loader_open: bool = False) -> None:
        self._epoch_start = {"random": get_random_state(trainer.strategy.root_device), "loader_open": loader_open}

    def _resume(self, trainer: "Trainer", random_states: list[dict[str, Any]]) -> None:
        """Bring the loop, the loader and the random generators to the loaded resume point."""
        assert self.position is not None
        self.position = self.position.with_accumulation(trainer.accumulate_grad_batches)
        internals.resume_epoch(trainer, self.position)
        device = trainer.strategy.root_device
        own = random_states[trainer.global_rank % len(random_states)]
        # On another number of ranks the saved generators cannot be shared out, so each rank keeps its present state.
        final_state = own["now"] if len(random_states) == trainer.world_size else get_random_state(device)
        if self.position.batch and not internals.loader_is_stateful(trainer):  # Replay the epoch up to here.
            self._epoch_start = own["epoch_start"]
            set_random_state(self._epoch_start["random"], device)
            if not self._epoch_start["loader_open"]:
                internals.restart_loader(trainer)
            internals.skip_batches(trainer, self.position.batch)
        set_random_state(final_state, device)
        if not self.position.batch:
            self._note_epoch_start(trainer)


def loaded_checkpoint(trainer: "Trainer", run_dir: RunDir) -> str | None:
    """The name of the checkpoint that the Trainer has loaded, if it lies in this run's `checkpoints/`."""
    path = Path(trainer.ckpt_path or "").resolve()
    is_own = trainer.ckpt_path and path.parent == (run_dir.path / "checkpoints").resolve()
    return f"checkpoints/{path.name}" if is_own else None


def get_random_state(device: torch.device) -> dict[str, Any]:
    """The state of Python's, NumPy's and torch's global generators, in a form that loads with `weights_only=True`."""
    name, key, *rest = np.random.get_state()
    by_device = {"cpu": torch.get_rng_state()}
    if device.type != "cpu" and hasattr(torch, device.type):
        by_device[device.type] = getattr(torch, device.type).get_rng_state(device)
    return {"python": random.getstate(), "numpy": (name, np.asarray(key).tolist(), *rest), "torch": by_device}


def set_random_state(state: dict[str, Any], device: torch.device) -> None:
    version, words, spare_normal = state["python"]
    random.setstate((version, tuple(words), spare_normal))
    np.random.set_state(tuple(state["numpy"]))
    torch.set_rng_state(state["torch"]["cpu"].cpu())
    if device.type != "cpu" and device.type in state["torch"]:
        getattr(torch, device.type).set_rng_state(state["torch"][device.type].cpu(), device)
