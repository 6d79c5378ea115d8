"""The callbacks that belong to the command line alone: its validations at both ends of a run, and its progress bar."""

import sys
from collections.abc import Callable
from typing import Any

from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import ProgressBar
from tqdm import tqdm

from ..callbacks.core.base import Callback
from ..callbacks.core.internals import current_metrics, force_validation, run_ends, validation_follows
from ..callbacks.core.metrics import add_row
from ..callbacks.core.run_state import get_random_state, set_random_state


class FinalValidation(Callback):
    """Validate after the run's last update, when Lightning's intervals would not.

    A longer run would not validate here, so the random state is put back, and extending the run stays exact.
    """

    def __init__(self) -> None:
        self._undo: Callable[[], None] | None = None

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self.clock.updated and run_ends(trainer) and not validation_follows(trainer):
            self._random_state = get_random_state(trainer.strategy.root_device)
            self._undo = force_validation(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._undo:
            self._undo()
            self._undo = None
            set_random_state(self._random_state, trainer.strategy.root_device)


class ValidationHistory(Callback):
    """Remember the validation loss or reward before the first update, and the best since, for the closing lines.

    Args:
        data: The data's fingerprint. Losses that a checkpoint has from other data are not compared with these.
        from_start: Whether Lightning's sanity check covers the whole validation set. Its result is then logged as the
            validation before the first update.
        metric: The model's `best_metric`.
    """

    def __init__(self, data: str, from_start: bool, metric: tuple[str, str] = ("val/loss", "min")) -> None:
        self.data, self.from_start = data, from_start
        self._metric, self._sign = metric[0], 1 if metric[1] == "min" else -1
        self.before: float | None = None
        self.best: tuple[float, int] | None = None  # The value, and its step.
        self._has_history = False  # False after a resume from a checkpoint that was saved without this callback.
        self._unlogged: dict[str, float] = {}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._has_history |= trainer.ckpt_path is None

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        metrics = {name: float(value) for name, value in current_metrics(trainer).items()}
        if self._metric not in metrics or (trainer.sanity_checking and not self.from_start):
            return
        if trainer.sanity_checking:
            self.before, self._unlogged = metrics[self._metric], metrics
        elif self.best is None or self._is_better(metrics[self._metric], self.best[0]):
            self.best = metrics[self._metric], self.clock.step

    def _is_better(self, value: float, other: float) -> bool:
        return self._sign * value < self._sign * other

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._unlogged:  # The logs were not open during the sanity check.
            add_row(trainer, self._unlogged)
            for name in self._unlogged:  # Or EarlyStopping and ModelCheckpoint would take them for this epoch's.
                del trainer.callback_metrics[name]
            self._unlogged = {}

    def describe(self, last: float) -> str:
        """How the `last` value compares with the first and the best. Empty if there is nothing to add."""
        if not self._has_history or self.best is None:
            return ""
        best, step = self.best
        since = f"The best was {best:.4f}, at step {step:,}, and the last {last:.4f}."
        if self.before is None:
            return since if self._is_better(best, last) else ""
        lines = f"Before tuning it was {self.before:.4f}. {since}"
        if not self._is_better(best, self.before):
            verb = "lower" if self._sign > 0 else "raise"
            lines += f"\nTuning did not {verb} it. Check the data with `preview`, or try another --lr.init."
        return lines

    def state_dict(self) -> dict[str, Any]:
        return {"data": self.data, "before": self.before, "best": self.best} if self._has_history else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._has_history = True
        if state_dict["data"] == self.data:
            self.before, self.best = state_dict["before"], state_dict["best"]


class StepProgressBar(ProgressBar):
    """One bar that counts the run's updates, and a line for each validation, on standard error.

    It reads nothing from the device between logged steps.

    Args:
        total_steps: The update at which the run ends, if that is known.
    """

    def __init__(self, total_steps: int | None = None) -> None:
        super().__init__()
        self.total_steps = total_steps
        self._enabled = True
        self._shown = 0  # The update that the bar stands at.
        self._training: tqdm[Any] | None = None
        self._scoring: tqdm[Any] | None = None

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def _bar(self, name: str, **options: Any) -> "tqdm[Any]":
        seconds = 0.2 if sys.stderr.isatty() else 10  # A log file keeps every refresh.
        return tqdm(desc=name, disable=not self._enabled, dynamic_ncols=True, mininterval=seconds, **options)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._training = self._bar("Training", total=self.total_steps, initial=trainer.global_step, unit="step")
        self._shown = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        if self._training is None or trainer.global_step == self._shown:
            return
        interval = trainer.log_every_n_steps  # type: ignore[attr-defined]
        if interval and trainer.global_step % interval == 0 and "train/loss" in trainer.callback_metrics:
            self._training.set_postfix_str(_latest_metrics(trainer), refresh=False)
        self._training.update(trainer.global_step - self._shown)
        self._shown = trainer.global_step

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._training is not None and not sys.stderr.isatty():
            return  # A second bar moves the cursor, with codes that a log file would keep.
        batches = trainer.num_test_batches if trainer.testing else trainer.num_val_batches
        self._scoring = self._bar("Scoring", total=sum(batches) or None, unit="batch", leave=False, delay=2)

    def on_validation_batch_end(self, *args: Any, **kwargs: Any) -> None:
        if self._scoring is not None:
            self._scoring.update()

    def on_validation_epoch_end(self, *args: Any, **kwargs: Any) -> None:
        if self._scoring is not None:
            self._scoring.close()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        name = main_metric(pl_module)
        if self._training is not None and self._enabled and f"val/{name}" in trainer.callback_metrics:
            value = float(trainer.callback_metrics[f"val/{name}"])
            tqdm.write(f"Step {trainer.global_step}: validation {name} {value:.4f}", file=sys.stderr)

    on_test_start = on_validation_start
    on_test_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end

    def on_train_end(self, *args: Any) -> None:
        for bar in (self._scoring, self._training):
            if bar is not None:
                bar.close()

    def on_exception(self, *args: Any) -> None:
        self.on_train_end()


def main_metric(module: Any) -> str:
    """What tells how well a run goes: `loss`, or `reward`."""
    return getattr(module, "best_metric", ["val/loss"])[0].removeprefix("val/")


def _latest_metrics(trainer: Trainer) -> str:
    """The figures of the update that has just been logged. A narrow terminal cuts the last ones off."""
    metrics = trainer.callback_metrics
    rate = float(trainer.optimizers[0].param_groups[0]["lr"])
    name = main_metric(trainer.lightning_module)
    name = name if f"train/{name}" in metrics else "loss"
    figures = [f"{name} {float(metrics[f'train/{name}']):.4f}", f"lr {rate:.2e}"]
    if "tokens_per_s" in metrics:
        figures.append(f"{float(metrics['tokens_per_s']):,.0f} tokens/s")
    return ", ".join([*figures, f"epoch {trainer.current_epoch}"])
