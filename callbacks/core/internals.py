"""All that the callbacks use of Lightning's private API. A test holds every private name to this file."""

import math
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

TESTED_LIGHTNING = (2, 6)
_STAGES = ("ready", "started", "processed", "completed")


def warn_if_untested(package: str, version: str) -> None:
    """Warn of another Lightning than the tested one. A project that copies this folder has no installer to pin it."""
    if tuple(map(int, re.findall(r"\d+", version)[:2])) != TESTED_LIGHTNING:
        warnings.warn(
            f"These callbacks were tested with Lightning {'.'.join(map(str, TESTED_LIGHTNING))}, and {package} is "
            f"{version}. They use some of its private state, so check that a resumed run repeats an unbroken one.",
            stacklevel=2,
        )


@dataclass(frozen=True)
class Position:
    """A point between two batches. The end of an epoch is the start of the next. Checkpoints store the fields."""

    epoch: int
    batch: int  # Micro-batches done in this epoch.
    total_batches: int  # Micro-batches done in the whole run.
    accumulation: int  # Micro-batches in an update.

    def with_accumulation(self, accumulation: int) -> "Position":
        """The position after the same number of updates, at another number of micro-batches to each."""
        if accumulation == self.accumulation:
            return self
        batch = self.batch // self.accumulation * accumulation
        total_batches = self.total_batches // self.accumulation * accumulation
        return Position(self.epoch, batch, total_batches, accumulation)

    def next_epoch(self) -> "Position":
        return replace(self, epoch=self.epoch + 1, batch=0)


def start_at(trainer: "Trainer", step: int, epoch: int) -> None:
    """Before `fit`, make a fresh Trainer count on as if `epoch` epochs with `step` updates in all had passed."""
    loop = trainer.fit_loop.epoch_loop
    _set_progress(trainer.fit_loop.epoch_progress.total, epoch)
    _set_progress(trainer.fit_loop.epoch_progress.current, epoch)
    _set_progress(loop.batch_progress.total, step * trainer.accumulate_grad_batches)
    loop.automatic_optimization.optim_progress.optimizer.step.total.increment_by(step)
    loop._batches_that_stepped = step
    trainer._checkpoint_connector._user_managed = True  # Or under SLURM it would load any hpc_ckpt file that it finds.


def position_after_batch(trainer: "Trainer") -> Position:
    """In `on_train_batch_end`, where the run stands."""
    batches = trainer.fit_loop.epoch_loop.batch_progress
    position = Position(
        trainer.current_epoch, batches.current.ready, batches.total.ready, trainer.accumulate_grad_batches
    )
    return position.next_epoch() if epoch_is_complete(trainer) else position


def epoch_is_complete(trainer: "Trainer") -> bool:
    """Whether the latest batch was its epoch's last. Lightning also ends an epoch when the run stops inside it."""
    return trainer.fit_loop.epoch_loop._num_ready_batches_reached()


def run_ends(trainer: "Trainer") -> bool:
    """Whether the latest batch was the run's last."""
    last_epoch = 0 <= (trainer.max_epochs or 0) <= trainer.current_epoch + 1
    stopped = trainer.should_stop and trainer.fit_loop._can_stop_early
    return stopped or 0 <= trainer.max_steps <= trainer.global_step or (last_epoch and epoch_is_complete(trainer))


def validation_follows(trainer: "Trainer") -> bool:
    """Whether Lightning validates before the next batch."""
    loop = trainer.fit_loop.epoch_loop
    empty = loop.val_loop._combined_loader is not None and loop.val_loop.skip
    return not empty and _validation_is_due(trainer)


def force_validation(trainer: "Trainer") -> Callable[[], None]:
    """Make Lightning validate after the latest batch. Returns the function that puts its intervals back."""
    forced = {"check_val_every_n_epoch": None, "val_check_batch": 1, "_last_val_time": -math.inf}
    before = {name: getattr(trainer, name) for name in forced if hasattr(trainer, name)}
    vars(trainer).update({name: forced[name] for name in before})
    return lambda: vars(trainer).update(before)


def logger_step(trainer: "Trainer") -> int:
    """The number under which Lightning gives its loggers the latest batch's metrics."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def current_metrics(trainer: "Trainer") -> dict[str, Any]:
    """What the running loop has logged, on the device. `callback_metrics` mixes in other loops' old values."""
    results: Any = trainer._results
    metrics = dict(trainer._logger_connector.metrics["callback"])
    for result in results.values():
        if result.meta.on_epoch and result.meta.dataloader_idx is not None:  # Lightning has moved these, by loader.
            names = results._forked_name(result, on_step=False)
            metrics |= {name: trainer.callback_metrics[name] for name in names if name in trainer.callback_metrics}
    return metrics


def mute_logger_rows(trainer: "Trainer") -> None:
    """Stop the loops from giving the loggers their own rows. What a callback sends them still arrives."""
    connector: Any = trainer._logger_connector
    connector.update_train_step_metrics = connector.log_eval_end_metrics = _nothing
    connector.update_train_epoch_metrics = connector.reset_results


def unmute_logger_rows(trainer: "Trainer") -> None:
    """Undo `mute_logger_rows`."""
    for name in ("update_train_step_metrics", "log_eval_end_metrics", "update_train_epoch_metrics"):
        vars(trainer._logger_connector).pop(name, None)


def epoch_metrics(trainer: "Trainer") -> dict[str, Any]:
    """After a training epoch, the values that were logged with `on_epoch`."""
    results = trainer.fit_loop.epoch_loop._results.values()
    names = [result.meta.forked_name(on_step=False) for result in results if result.meta.on_epoch]
    return {name: trainer.callback_metrics[name] for name in names if name in trainer.callback_metrics}


# Resuming takes three calls. Lightning guesses from its counters which hook saved them, and then repeats or skips
# validations, epochs and scheduler steps. These calls leave it nothing to guess.


def write_position(checkpoint: dict[str, Any], position: Position, step: int) -> None:
    """In `on_load_checkpoint`, replace the counters that Lightning is about to read."""
    loop = checkpoint["loops"]["fit_loop"]
    begun = position.epoch
    if position.batch > 0:  # Lightning restores a loader's state only in an unfinished epoch.
        begun += 1
    epochs = {"ready": begun, "started": begun, "processed": position.epoch, "completed": position.epoch}
    loop["epoch_progress"] = {"total": epochs, "current": epochs}
    loop["epoch_loop.batch_progress"] = {
        "total": dict.fromkeys(_STAGES, position.total_batches),
        "current": dict.fromkeys(_STAGES, position.batch),
        "is_last_batch": False,
    }
    loop["epoch_loop.state_dict"]["_batches_that_stepped"] = step


def resume_run(trainer: "Trainer", position: Position) -> None:
    """In `on_train_start`, make the outer loop begin the position's epoch as it would any other."""
    _set_progress(trainer.fit_loop.epoch_progress.total, position.epoch)
    _set_progress(trainer.fit_loop.epoch_progress.current, position.epoch)
    trainer.fit_loop.on_iteration_done()
    trainer.fit_loop.epoch_loop.val_loop.on_iteration_done()


def resume_epoch(trainer: "Trainer", position: Position) -> None:
    """In `on_train_epoch_start`, make the inner loop go on with the position's next batch."""
    loop = trainer.fit_loop.epoch_loop
    _set_progress(loop.batch_progress.total, position.total_batches)
    _set_progress(loop.batch_progress.current, position.batch)
    if position.batch == 0:
        loop.on_iteration_done()
    elif _validation_is_due(trainer):
        loop._batches_that_stepped -= 1  # Lightning skips that validation in an empty turn, which it counts.


def loader_is_stateful(trainer: "Trainer") -> bool:
    """Whether Lightning saves and restores the training loader's own state."""
    loaders = trainer.fit_loop._combined_loader
    return loaders is not None and any(hasattr(loader, "load_state_dict") for loader in loaders.flattened)


def restart_loader(trainer: "Trainer") -> None:
    """Begin the training loader's epoch again, drawing the random numbers that it drew the first time."""
    fetcher: Any = trainer.fit_loop._data_fetcher
    if trainer.current_epoch == 0:
        fetcher.teardown()  # Persistent workers draw a seed only when they start.
    iter(fetcher)


def skip_batches(trainer: "Trainer", count: int) -> None:
    """Read and drop the training loader's next batches."""
    fetcher: Any = trainer.fit_loop._data_fetcher
    for _ in range(count):
        next(fetcher, None)
    fetcher.fetched -= count  # The loop adds them again.
    warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before the epoch ended")


def take_sigterm(trainer: "Trainer") -> bool:
    """Whether Lightning's handler has seen SIGTERM. The flag is cleared, or it would exit with status 0 and no save."""
    received, trainer._signal_connector.received_sigterm = trainer.received_sigterm, False
    return received


def requeue_signal(trainer: "Trainer") -> int | None:
    """The signal on which Lightning requeues a SLURM job, if it does."""
    environment: Any = trainer._accelerator_connector.cluster_environment
    return environment.requeue_signal if getattr(environment, "auto_requeue", False) else None


def group_timeout(strategy: Any) -> timedelta | None:
    """How long a strategy's ranks wait for each other, if it says."""
    return getattr(strategy, "_timeout", None)


def release_ranks(trainer: "Trainer") -> None:
    """Let the ranks that this process launched exit with any status. Lightning's watcher would SIGKILL us all."""
    getattr(trainer.strategy.launcher, "procs", []).clear()


def _nothing(*_: Any) -> None:
    pass


def _validation_is_due(trainer: "Trainer") -> bool:
    fetcher: Any = trainer.fit_loop._data_fetcher
    return trainer.fit_loop.epoch_loop._should_check_val_fx(fetcher)


def _set_progress(tracker: Any, count: int) -> None:
    tracker.load_state_dict(dict.fromkeys(_STAGES, count))
