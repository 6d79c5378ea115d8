"""The base class of all callbacks, their order, and the clock that counts updates."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from enum import IntEnum
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from ..storage.files import FolderLock, local_folder
from ..storage.history import History
from ..storage.run_dir import RunDir
from .hooks import ModuleHooks
from .internals import warn_if_untested
from .meter import Meter
from .ranks import data_parallel_size, on_rank_zero

if TYPE_CHECKING:
    from pytorch_lightning import Callback as LightningCallback
    from pytorch_lightning import LightningModule, Trainer
else:
    _bases = []
    for _package in ("pytorch_lightning", "lightning.pytorch"):
        with suppress(ImportError):
            _lightning = import_module(_package)
            _bases.append(_lightning.Callback)
            warn_if_untested(_package, _lightning.__version__)
    if not _bases:
        raise ImportError("These callbacks need pytorch-lightning or lightning. Install either.")

    class LightningCallback(*_bases):
        """Each package's Trainer and command line accept only descendants of its own Callback."""


Row = dict[str, float]  # Metrics by their names, with `step` and `epoch`.
T = TypeVar("T")
C = TypeVar("C", bound="Callback")


class Priority(IntEnum):
    """The order in which callbacks run in each hook. Those of one priority keep the order that the user gave."""

    CLOCK = 0
    EARLY = 1
    NORMAL = 2  # Other projects' callbacks too.
    LATE = 3
    METRICS = 4
    MODEL_CHECKPOINT = 5  # Lightning's own, which must find an update's metrics complete.
    LAST = 6


class Callback(LightningCallback):
    """A callback for either Lightning package. It has the step in `self.clock`, and a few more hooks.

    Args:
        dirpath: The folder of a callback that writes files. None takes the Trainer's `default_root_dir`.
    """

    priority: ClassVar[Priority] = Priority.NORMAL
    writes_files: ClassVar[bool] = False  # If so, it keeps other runs out of `self.folder` while it trains.
    keeps_history: ClassVar[bool] = False  # If so, RunState records each start there, and archives other runs' files.

    clock: "UpdateClock"
    dirpath: Path | None = None
    _default_folder = Path()
    _lock: FolderLock | None = None

    def __init__(self, dirpath: str | Path | None = None) -> None:
        if dirpath is not None:
            self.dirpath = local_folder(dirpath)

    @classmethod
    def of(cls: type[C], trainer: "Trainer") -> C:
        """In `setup`: the Trainer's one instance of an internal callback, which the first caller adds."""
        callbacks = find(trainer, object)  # A new list, because Lightning is going through the old one.
        if not find(trainer, cls):
            callbacks.append(cls())
        callbacks.sort(key=lambda callback: _priority_of(callback, trainer))
        trainer.callbacks = callbacks  # type: ignore[attr-defined]
        instance = find(trainer, cls)[0]
        instance.clock = find(trainer, UpdateClock)[0]
        return instance

    @property
    def folder(self) -> Path:
        return self.dirpath or self._default_folder

    @property
    def run_dir(self) -> RunDir:
        return RunDir(self.folder)

    def state_key_with(self, **settings: Any) -> str:
        """A state key in Lightning's form, for a callback of which one Trainer may have several."""
        return f"{type(self).__qualname__}{settings!r}"

    def setup(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        self.clock = UpdateClock.of(trainer)
        if not self.writes_files:
            return
        if self.dirpath is None:
            self._default_folder = local_folder(trainer.default_root_dir)
        if stage == "fit" and keeps_files(trainer):
            on_rank_zero(trainer, self._lock_folder)

    def teardown(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        self.close()

    def on_exception(self, trainer: "Trainer", pl_module: "LightningModule", exception: BaseException) -> None:
        self.close()

    def close(self) -> None:
        """Called when the Trainer's work ends, well or badly."""
        if self._lock:
            self._lock.release()
            self._lock = None

    # Hooks for callbacks that log. MetricsRecorder calls them on rank 0.

    def on_log_start(self, trainer: "Trainer") -> None:
        """Training starts or resumes, after `self.clock.step` updates."""

    def on_log_row(self, trainer: "Trainer", row: Row) -> None:
        """A row of metrics is complete."""

    def on_log_text(self, trainer: "Trainer", name: str, text: str) -> None:
        """A callback has a text to log, such as a sample."""

    def on_log_epoch(self, trainer: "Trainer", loss: float, learning_rate: float, epoch_in_run: int) -> None:
        """An epoch has ended, or the run has ended inside it, with this mean loss."""

    # Hooks for callbacks that save. RunState calls them.

    def files_in_the_way(self, trainer: "Trainer", history: History) -> Iterable[str]:
        """On rank 0 as training starts: the names to archive, unless `history` says that they led to this point."""
        return ()

    def on_before_save(self, trainer: "Trainer") -> None:
        """On every rank, before weights or a checkpoint are written. Raise to end the run without that save."""

    def on_resume_point(self, trainer: "Trainer", final: bool) -> None:
        """On every rank, when an update is over with its validation. A checkpoint made now resumes exactly."""

    def _lock_folder(self) -> None:
        if self._lock is None:
            lock = FolderLock(self.folder)
            lock.acquire()
            self._lock = lock


class UpdateClock(Callback):
    """Counts updates, and measures their speed. An update is a batch after which an optimiser has stepped.

    Lightning's `global_step` differs in that it counts each optimiser's steps.
    """

    priority = Priority.CLOCK

    def __init__(self) -> None:
        self.step = 0  # Updates done.
        self.updated = False  # Whether the latest batch ended one.
        self.batch_tokens = 0  # The tokens of the latest batch, on all ranks together.
        self.meter = Meter()
        self._global_step = 0
        self._speeds: dict[str, float] | None = None

    def logs_now(self, trainer: "Trainer") -> bool:
        """Whether the latest batch ended an update that is logged."""
        interval = trainer.log_every_n_steps  # type: ignore[attr-defined]
        return self.updated and interval > 0 and self.step % interval == 0

    def speeds(self) -> dict[str, float]:
        """Samples and tokens a second, since the last batch after which this was asked. It waits for the device."""
        if self._speeds is None:
            self._speeds = self.meter.take_reading()
        return dict(self._speeds)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Keep work that is not training, such as a benchmark, out of the logged speeds."""
        self.meter.pause()
        try:
            yield
        finally:
            self.meter.resume()

    def on_train_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if trainer.global_step != self._global_step:  # The run starts from a checkpoint that has no count of ours.
            self.step = trainer.global_step // max(1, len(trainer.optimizers))
            self._global_step = trainer.global_step
        hooks = ModuleHooks.of(trainer)
        device, replicas = trainer.strategy.root_device, data_parallel_size(trainer)
        self.meter = Meter(device, replicas, hooks.rows_per_sample, hooks.tokens_per_sample)

    def on_train_batch_end(
        self, trainer: "Trainer", pl_module: "LightningModule", outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self.updated = trainer.global_step != self._global_step
        if self.updated:
            self.step += 1
        self._global_step = trainer.global_step
        self.batch_tokens = self.meter.add(batch)
        self._speeds = None

    def on_validation_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self.meter.pause()

    def on_validation_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self.meter.resume()

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.step, "global_step": self._global_step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.step, self._global_step = state_dict["step"], state_dict["global_step"]


def find(trainer: "Trainer", kind: type[T]) -> list[T]:
    """The Trainer's callbacks of one class."""
    return [callback for callback in trainer.callbacks if isinstance(callback, kind)]  # type: ignore[attr-defined]


def stock_names(instance: Any) -> set[str]:
    """The names of Lightning's own classes, of either package, of which a callback or a strategy is an instance."""
    packages = ("pytorch_lightning.", "lightning.pytorch.")
    return {kind.__name__ for kind in type(instance).__mro__ if kind.__module__.startswith(packages)}


def keeps_files(trainer: "Trainer") -> bool:
    """False in a `fast_dev_run`, which must leave nothing for a real run to find."""
    return not trainer.fast_dev_run  # type: ignore[attr-defined]


def _priority_of(callback: Any, trainer: "Trainer") -> Priority:
    if isinstance(callback, Callback):
        return callback.priority
    if callback in trainer.checkpoint_callbacks:
        return Priority.MODEL_CHECKPOINT
    return Priority.NORMAL
