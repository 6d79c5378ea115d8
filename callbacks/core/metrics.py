"""The rows of metrics that FileLog, WandbLog, LossPlot and the Trainer's loggers all receive."""

import math
import re
import time
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..storage.secrets import without_secrets
from . import internals
from .base import Callback, Priority, Row, find, keeps_files
from .hooks import ModuleHooks

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer

VALIDATION_LOSSES = ("val/loss", "val_loss")
_VALIDATION_LOSS = re.compile(r"val(_|/|/.+/)loss(/dataloader_idx_\d+)?")
_TRAINER = ("max_steps", "max_epochs", "accumulate_grad_batches", "gradient_clip_val", "precision", "world_size")


def add_row(trainer: "Trainer", metrics: Mapping[str, float]) -> None:
    """From any callback's hook: log these metrics now, as a row of the present step. Rank 0's values count."""
    set_callback_metrics(trainer, metrics)
    recorders = find(trainer, MetricsRecorder)
    if recorders:
        recorders[0].emit(trainer, metrics, trainer.current_epoch)
    if not (recorders and ModuleHooks.of(trainer).rows_to_loggers):
        for logger in trainer.loggers:
            logger.log_metrics(dict(metrics), step=trainer.global_step)


def add_text(trainer: "Trainer", name: str, text: str) -> None:
    """From any callback's hook: log a text, such as a sample, at the present step. Rank 0's counts."""
    for callback in _listeners(trainer):
        callback.on_log_text(trainer, name, text)


def set_callback_metrics(trainer: "Trainer", metrics: Mapping[str, float]) -> None:
    """Show metrics to callbacks such as EarlyStopping. `self.log` would be slow, and copy to the device."""
    for name, value in metrics.items():
        trainer.callback_metrics[name] = torch.tensor(float(value), device="cpu")


def validation_losses(names: Iterable[str]) -> list[str]:
    """Which of these metrics are validation losses: the overall one first, then each set's or loader's."""
    return sorted(filter(_VALIDATION_LOSS.fullmatch, names), key=lambda name: (name not in VALIDATION_LOSSES, name))


def returned_loss(trainer: "Trainer", outputs: Any) -> Tensor | None:
    """The loss that `training_step` returned, on its device, before Lightning divided it by the accumulation."""
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
    if not isinstance(loss, Tensor):
        return None
    loss = loss.detach().float().mean() if loss.ndim else loss.detach().float()
    if trainer.accumulate_grad_batches > 1:
        loss = loss * trainer.accumulate_grad_batches
    return loss


def run_settings(trainer: "Trainer", given: Mapping[str, Any] | None) -> dict[str, Any]:
    """The given settings, or else those of the module, the data and the Trainer, as plain data with no secret."""
    if given is None:
        given = {
            "model": {"class": type(trainer.lightning_module).__name__, **ModuleHooks.of(trainer).settings},
            "data": dict(getattr(trainer.datamodule, "hparams", {})),  # type: ignore[attr-defined]
            "trainer": {name: getattr(trainer, name) for name in _TRAINER},
        }
    return without_secrets(given)


class MetricsRecorder(Callback):
    """Builds each row once, and hands it to the `on_log_*` hooks. Only a logged step waits for the device."""

    priority = Priority.METRICS

    def __init__(self) -> None:
        self.extra_columns: Row = {}  # Another callback's metrics for the coming training row.
        self._tokens: int | None = None  # Of the whole run.
        self._first_epoch: int | None = None
        self._elapsed = 0.0
        self._started_at: float | None = None
        self._loss_sum: Tensor | float = 0.0  # Over this epoch's updates.
        self._loss_count = 0
        self._ended_epoch: int | None = None  # The epoch whose `on_epoch` metrics are still to be logged.

    @property
    def state_key(self) -> str:
        return "RowRecorder"  # As checkpoints store it.

    def emit(self, trainer: "Trainer", metrics: Mapping[str, Any], epoch: int) -> None:
        """On rank 0, complete a row and log it."""
        if not metrics or not trainer.is_global_zero:
            return
        hooks = ModuleHooks.of(trainer)
        row: Row = {"step": self.clock.step, "epoch": epoch}
        for name, value in metrics.items():
            row[name] = value if isinstance(value, int) else float(value)
        if hooks.reports_likelihood:
            row |= hooks.derived_metrics(dict(row))
        else:  # No bits or perplexity may be derived from such a loss.
            row |= hooks.derived_metrics({name: value for name, value in row.items() if not name.endswith("/loss")})
        row |= {"step": self.clock.step, "elapsed_s": round(self._seconds(), 3)}
        for callback in _listeners(trainer):
            callback.on_log_row(trainer, row)
        if hooks.rows_to_loggers:
            for logger in trainer.loggers:
                logger.log_metrics({name: x for name, x in row.items() if name != "step"}, step=self.clock.step)
                logger.save()

    def setup(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if ModuleHooks(pl_module).rows_to_loggers:
            internals.mute_logger_rows(trainer)

    def on_train_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if self._first_epoch is None:
            self._first_epoch = trainer.current_epoch
        with self.clock.paused():
            for callback in _listeners(trainer):
                callback.on_log_start(trainer)
        self._started_at = time.monotonic() - self._elapsed
        self._micro_losses: list[Tensor] = []
        self._update_tokens = 0
        self._learning_rate: Tensor | float = math.nan

    def on_train_epoch_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._emit_epoch_metrics(trainer)

    def on_train_batch_start(self, trainer: "Trainer", *_: Any, **__: Any) -> None:
        if trainer.optimizers:  # By the batch's end, a torch scheduler has set the next update's learning rate.
            rate = trainer.optimizers[0].param_groups[0].get("lr", math.nan)
            self._learning_rate = rate.clone() if isinstance(rate, Tensor) else rate

    def on_train_batch_end(
        self, trainer: "Trainer", pl_module: "LightningModule", outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._update_tokens += self.clock.batch_tokens
        loss = returned_loss(trainer, outputs)
        if loss is not None:
            self._micro_losses.append(loss)
        if not self.clock.updated:
            return
        if self._tokens is None:  # A run that begins at a later step counts as if those updates had been like this.
            self._tokens = (self.clock.step - 1) * self._update_tokens
        self._tokens += self._update_tokens
        metrics = internals.current_metrics(trainer)
        if self._micro_losses and "train/loss" not in metrics:
            metrics["train/loss"] = sum(self._micro_losses) / len(self._micro_losses)
        self._micro_losses, self._update_tokens = [], 0
        if "train/loss" in metrics:
            self._loss_sum = self._loss_sum + metrics["train/loss"]
            self._loss_count += 1
        if self.clock.logs_now(trainer):
            row = {"lr": self._learning_rate}
            speeds = self.clock.speeds()
            if "tokens_per_s" in speeds:
                row |= {"tokens": self._tokens, "tokens_per_s": speeds["tokens_per_s"]}
            self.emit(trainer, row | self.extra_columns | metrics, trainer.current_epoch)

    def on_train_epoch_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._ended_epoch = trainer.current_epoch
        if trainer.is_global_zero:
            loss = float(self._loss_sum) / self._loss_count if self._loss_count else math.nan
            learning_rate, epoch_in_run = float(self._learning_rate), trainer.current_epoch - (self._first_epoch or 0)
            for callback in _listeners(trainer):
                callback.on_log_epoch(trainer, loss, learning_rate, epoch_in_run)
        if internals.epoch_is_complete(trainer):  # Otherwise a longer run may yet finish it.
            self._loss_sum, self._loss_count = 0.0, 0

    def on_train_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._emit_epoch_metrics(trainer)
        self._elapsed, self._started_at = self._seconds(), None

    def on_validation_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if not trainer.sanity_checking:
            self.emit(trainer, internals.current_metrics(trainer), trainer.current_epoch)

    def on_test_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self.emit(trainer, internals.current_metrics(trainer), trainer.current_epoch)

    def teardown(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        internals.unmute_logger_rows(trainer)

    def state_dict(self) -> dict[str, Any]:
        return {
            "tokens": self._tokens,
            "first_epoch": self._first_epoch,
            "elapsed_s": self._seconds(),
            "loss_sum": float(self._loss_sum),
            "loss_count": self._loss_count,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._tokens, self._first_epoch = state_dict["tokens"], state_dict["first_epoch"]
        self._elapsed, self._started_at = state_dict["elapsed_s"], None
        self._loss_sum, self._loss_count = state_dict["loss_sum"], state_dict["loss_count"]

    def _seconds(self) -> float:
        """The seconds of training so far, summed over resumes."""
        return self._elapsed if self._started_at is None else time.monotonic() - self._started_at

    def _emit_epoch_metrics(self, trainer: "Trainer") -> None:
        """The module logs these after the callbacks' `on_train_epoch_end`, so they are fetched a hook later."""
        if self._ended_epoch is not None:
            self.emit(trainer, internals.epoch_metrics(trainer), self._ended_epoch)
            self._ended_epoch = None


def _listeners(trainer: "Trainer") -> list[Callback]:
    """The callbacks whose `on_log_*` hooks this rank calls."""
    return find(trainer, Callback) if trainer.is_global_zero and keeps_files(trainer) else []
