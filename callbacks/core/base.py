"""The base class of all callbacks, their order, and the clock that counts updates."""

import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import fields, is_dataclass
from enum import IntEnum
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import torch
from torch import Tensor

from ..storage.files import local_folder
from ..storage.history import History
from ..storage.run_dir import RunDir
from .hooks import ModuleHooks
from .internals import warn_if_untested
from .ranks import on_rank_zero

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
    _lock: ExitStack | None = None

    def __init__(self, dirpath: str | Path | None = None) -> None:
        if dirpath is not None:
            self.dirpath = local_folder(dirpath)

    @classmethod
    def of(cls: type[C], trainer: "Trainer") -> C:
        """In `setup`: the Trainer's one instance of an internal callback, which the first caller adds."""
        added = [] if find(trainer, cls) else [cls()]
        callbacks = sorted(find(trainer, object) + added, key=lambda callback: _priority_of(callback, trainer))
        # A new list, because Lightning is going through the old one.
        trainer.callbacks = callbacks  # type: ignore[attr-defined]
        for callback in added:
            callback.setup(trainer, trainer.lightning_module, trainer.state.fn or "")
        return find(trainer, cls)[0]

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
            lock = self._lock = self._lock or ExitStack()
            on_rank_zero(trainer, lambda: lock.enter_context(self.run_dir.lock()))

    def teardown(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        self.close()

    def on_exception(self, trainer: "Trainer", pl_module: "LightningModule", exception: BaseException) -> None:
        self.close()

    def close(self) -> None:
        """Called when the Trainer's work ends, well or badly."""
        if self._lock:
            self._lock.close()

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


class UpdateClock(Callback):
    """Counts updates, and measures their speed. An update is a batch after which an optimiser has stepped.

    Lightning's `global_step` differs in that it counts each optimiser's steps.
    """

    priority = Priority.CLOCK

    def __init__(self) -> None:
        self.step = 0  # Updates done.
        self.updated = False  # Whether the latest batch ended one.
        self.batch_tokens = 0  # The tokens of the latest batch, on all ranks together.
        self.ctx_len = 0  # Its sequence length.
        self._global_step = 0
        self._pauses = 0  # They may be nested.
        self._counts = {"samples_per_s": 0, "tokens_per_s": 0}  # Since the speeds were last read.
        self._seconds, self._running_since = 0.0, time.perf_counter()
        self._speeds: dict[str, float] | None = None  # Those that were read after the latest batch.

    def logs_now(self, trainer: "Trainer") -> bool:
        """Whether the latest batch ended an update that is logged."""
        interval = trainer.log_every_n_steps  # type: ignore[attr-defined]
        return self.updated and interval > 0 and self.step % interval == 0

    def speeds(self) -> dict[str, float]:
        """Samples and tokens a second, since the last batch after which this was asked. It waits for the device."""
        if self._speeds is None:
            with self.paused():
                self._speeds = {name: count / self._seconds for name, count in self._counts.items() if count}
            self._reset_counts()
        return dict(self._speeds)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Keep work that is not training, such as a benchmark, out of the logged speeds."""
        self._pause()
        try:
            yield
        finally:
            self._resume()

    def setup(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        self._device = trainer.strategy.root_device

    def on_train_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if trainer.global_step != self._global_step:  # The run starts from a checkpoint that has no count of ours.
            self.step = trainer.global_step // max(1, len(trainer.optimizers))
            self._global_step = trainer.global_step
        hooks = ModuleHooks.of(trainer)
        self._rows_per_sample, self._tokens_per_sample = hooks.rows_per_sample, hooks.tokens_per_sample
        self._replicas = (trainer.distributed_sampler_kwargs or {}).get("num_replicas", 1)
        self._pauses = 0
        self._reset_counts()

    def on_train_batch_end(
        self, trainer: "Trainer", pl_module: "LightningModule", outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self.updated = trainer.global_step != self._global_step
        if self.updated:
            self.step += 1
        self._global_step = trainer.global_step
        self._speeds, self.batch_tokens = None, 0
        inputs = _inputs_of(batch)
        if inputs is None:
            return
        samples = inputs.size(0) // self._rows_per_sample * self._replicas  # As if all ranks' batches were this size.
        if inputs.ndim == 2 and not inputs.is_floating_point() and not inputs.is_nested:  # It holds tokens.
            self.ctx_len = inputs.shape[1]
            self.batch_tokens = samples * (self._tokens_per_sample or self.ctx_len * self._rows_per_sample)
        self._counts["samples_per_s"] += samples
        self._counts["tokens_per_s"] += self.batch_tokens

    def on_validation_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._pause()

    def on_validation_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._resume()

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.step, "global_step": self._global_step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.step, self._global_step = state_dict["step"], state_dict["global_step"]

    def _reset_counts(self) -> None:
        self._counts = dict.fromkeys(self._counts, 0)
        self._seconds, self._running_since = 0.0, time.perf_counter()

    def _pause(self) -> None:
        if not self._pauses:
            if self._device.type != "cpu" and hasattr(torch, self._device.type):
                getattr(torch, self._device.type).synchronize()
            self._seconds += time.perf_counter() - self._running_since
        self._pauses += 1

    def _resume(self) -> None:
        self._pauses -= 1
        self._running_since = time.perf_counter()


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


def _inputs_of(batch: Any) -> Tensor | None:
    """The model's input, as far as a batch tells: `input_ids`, or else the first tensor."""
    if isinstance(batch, Tensor) and batch.ndim:
        return batch
    if is_dataclass(batch):
        batch = {each.name: getattr(batch, each.name, None) for each in fields(batch)}
    if isinstance(batch, Mapping):
        if "input_ids" in batch:
            return _inputs_of(batch["input_ids"])
        batch = list(batch.values())
    if isinstance(batch, list | tuple):
        for item in batch:
            inputs = _inputs_of(item)
            if inputs is not None:
                return inputs
    return None
