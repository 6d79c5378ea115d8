"""The rows that FileLog, WandbLog, LossPlot and the Trainer's loggers all receive."""

import math
import re
import time
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .base import Companion, FolderCallback, UpdateClock, find, keeps_files
from .internals import current_metrics, epoch_is_whole, epoch_metrics, mute_logger_rows, unmute_logger_rows
from .meter import Metered
from .offers import derived_metrics_of, reports_likelihood, shares_rows

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer

Row = dict[str, float]
VALIDATION_LOSSES = ("val/loss", "val_loss")
_VALIDATION_LOSS = re.compile(r"val(_|/|/.+/)loss(/dataloader_idx_\d+)?")


def validation_losses(names: Iterable[str]) -> list[str]:
    """Which of these metrics are validation losses: the overall one first, then each set's or loader's."""
    return sorted(filter(_VALIDATION_LOSS.fullmatch, names), key=lambda name: (name not in VALIDATION_LOSSES, name))


def add_row(trainer: "Trainer", metrics: Mapping[str, float]) -> None:
    """From any callback's hook: log these columns now, as a row of the present step. Rank 0's values count."""
    trainer.callback_metrics.update({name: torch.tensor(float(x), device="cpu") for name, x in metrics.items()})
    recorders = find(trainer, RowRecorder)
    for recorder in recorders:
        recorder.emit(trainer, metrics, trainer.current_epoch)
    if not (recorders and shares_rows(trainer.lightning_module)):
        for logger in trainer.loggers:
            logger.log_metrics(dict(metrics), step=trainer.global_step)


def add_text(trainer: "Trainer", name: str, text: str) -> None:
    """From any callback's hook: log a text, such as a sample, at the present step. Rank 0's counts."""
    for log in _logs(trainer):
        log.write_text(trainer, name, text)


def returned_loss(trainer: "Trainer", outputs: Any) -> Tensor | None:
    """The loss that `training_step` returned, on its device. Lightning has divided it by the accumulation."""
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
    if not isinstance(loss, Tensor):
        return None
    loss = loss.detach().float().mean() if loss.ndim else loss.detach().float()
    return loss * trainer.accumulate_grad_batches if trainer.accumulate_grad_batches > 1 else loss


class RowLog(FolderCallback):
    """A callback that is handed rows. These methods are called on rank 0 alone."""

    def setup(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        RowRecorder.of(trainer)

    def begin(self, trainer: "Trainer") -> None:
        """Training starts or resumes, after `self.clock.step` updates."""

    def write(self, trainer: "Trainer", row: Row) -> None:
        """Take one row."""

    def write_text(self, trainer: "Trainer", name: str, text: str) -> None:
        """Take one text."""

    def end_epoch(self, epoch: int, loss: float, rate: float, epoch_in_run: int) -> None:
        """An epoch has ended, or the run has ended inside it, with this mean loss."""


def _logs(trainer: "Trainer") -> list[RowLog]:
    return find(trainer, RowLog) if trainer.is_global_zero and keeps_files(trainer) else []


class RowRecorder(Companion, Metered):
    """Builds each row once. Between logged steps, it reads nothing back from the device."""

    runs = "before checkpoints"

    def __init__(self) -> None:
        self.additions: Row = {}  # Another callback's columns for the coming training row.
        self._tokens: int | None = None
        self._first_epoch: int | None = None
        self._elapsed = 0.0
        self._started: float | None = None
        self._loss_sum: Tensor | float = 0.0  # Over this epoch's updates.
        self._loss_count = 0
        self._epoch_ended: int | None = None

    def on_train_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._clock = find(trainer, UpdateClock)[0]
        self._take_over_loggers(trainer)
        if self._first_epoch is None:
            self._first_epoch = trainer.current_epoch
        for log in _logs(trainer):
            log.begin(trainer)
        super().on_train_start(trainer, pl_module)
        self._started = time.monotonic() - self._elapsed
        self._micro_losses: list[Tensor] = []
        self._update_tokens = 0
        self._rate: Tensor | float = math.nan

    def on_train_batch_start(self, trainer: "Trainer", *_: Any, **__: Any) -> None:
        if trainer.optimizers:  # By the batch's end, a torch scheduler has set the next update's rate.
            rate = trainer.optimizers[0].param_groups[0].get("lr", math.nan)
            self._rate = rate.clone() if isinstance(rate, Tensor) else rate

    def on_train_batch_end(
        self, trainer: "Trainer", pl_module: "LightningModule", outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        assert self.meter is not None
        self._update_tokens += self.meter.add(batch)
        if (loss := returned_loss(trainer, outputs)) is not None:
            self._micro_losses.append(loss)
        if not self._clock.updated:
            return
        if self._tokens is None:  # A run that begins at a later step counts as if those updates had been like this.
            self._tokens = (self._clock.step - 1) * self._update_tokens
        self._tokens += self._update_tokens
        metrics = dict(current_metrics(trainer))
        if self._micro_losses and "train/loss" not in metrics:
            metrics["train/loss"] = sum(self._micro_losses) / len(self._micro_losses)
        self._micro_losses, self._update_tokens = [], 0
        if "train/loss" in metrics:
            self._loss_sum = self._loss_sum + metrics["train/loss"]
            self._loss_count += 1
        if self._clock.logs_now(trainer):
            own = {"lr": self._rate}
            rates = self.meter.read()
            if "tokens_per_s" in rates:
                own |= {"tokens": self._tokens, "tokens_per_s": rates["tokens_per_s"]}
            self.emit(trainer, own | self.additions | metrics, trainer.current_epoch)

    def on_validation_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        super().on_validation_start(trainer, pl_module)
        self._take_over_loggers(trainer)

    def on_validation_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if not trainer.sanity_checking:
            self.emit(trainer, current_metrics(trainer), trainer.current_epoch)
        super().on_validation_end(trainer, pl_module)

    def on_test_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._take_over_loggers(trainer)

    def on_test_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self.emit(trainer, current_metrics(trainer), trainer.current_epoch)

    def on_train_epoch_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        epoch = self._epoch_ended = trainer.current_epoch
        for log in _logs(trainer):
            loss = float(self._loss_sum) / self._loss_count if self._loss_count else math.nan
            log.end_epoch(epoch, loss, float(self._rate), epoch - (self._first_epoch or 0))
        if epoch_is_whole(trainer):  # Otherwise a longer run may yet finish it.
            self._loss_sum, self._loss_count = 0.0, 0

    def on_train_epoch_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._emit_epoch_metrics(trainer)

    def on_train_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._emit_epoch_metrics(trainer)
        self._elapsed, self._started = self._seconds(), None

    def teardown(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        unmute_logger_rows(trainer)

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
        self._elapsed, self._started = state_dict["elapsed_s"], None
        self._loss_sum, self._loss_count = state_dict["loss_sum"], state_dict["loss_count"]

    def _seconds(self) -> float:
        return self._elapsed if self._started is None else time.monotonic() - self._started

    def _take_over_loggers(self, trainer: "Trainer") -> None:
        if shares_rows(trainer.lightning_module):
            mute_logger_rows(trainer)

    def _emit_epoch_metrics(self, trainer: "Trainer") -> None:
        """The module logs these after the callbacks' `on_train_epoch_end`, so they are fetched a hook later."""
        if self._epoch_ended is not None:
            self.emit(trainer, epoch_metrics(trainer), self._epoch_ended)
            self._epoch_ended = None

    def emit(self, trainer: "Trainer", metrics: Mapping[str, Any], epoch: int) -> None:
        if not metrics or not trainer.is_global_zero:
            return
        module, step = trainer.lightning_module, find(trainer, UpdateClock)[0].step
        row: Row = {"step": step, "epoch": epoch}
        row |= {name: value if isinstance(value, int) else float(value) for name, value in metrics.items()}
        telling = {name: x for name, x in row.items() if reports_likelihood(module) or not name.endswith("/loss")}
        row |= derived_metrics_of(trainer.datamodule, telling)  # type: ignore[attr-defined]
        row |= {"step": step, "elapsed_s": round(self._seconds(), 3)}
        for log in _logs(trainer):
            log.write(trainer, row)
        for logger in trainer.loggers if shares_rows(module) else []:
            logger.log_metrics({name: value for name, value in row.items() if name != "step"}, step=step)
            logger.save()
