"""The rows that FileLog, WandbLog and LossPlot all receive."""

import math
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor

from .base import Companion, FolderCallback, UpdateClock, find
from .meter import Meter
from .progress import current_metrics, epoch_is_whole, epoch_metrics

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer

Row = dict[str, float]
VALIDATION_LOSSES = ("val/loss", "val_loss")


def returned_loss(trainer: "Trainer", outputs: Any) -> Tensor | None:
    """The loss that `training_step` returned, on its device. Lightning has divided it by the accumulation."""
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
    if not isinstance(loss, Tensor):
        return None
    loss = loss.detach().float().mean() if loss.ndim else loss.detach().float()
    return loss * trainer.accumulate_grad_batches if trainer.accumulate_grad_batches > 1 else loss


class RowLog(FolderCallback):
    """A callback that is handed rows. These three methods are called on rank 0 alone."""

    def setup(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        RowRecorder.of(trainer)

    def begin(self, trainer: "Trainer") -> None:
        """Training starts or resumes, after `self.clock.step` updates."""

    def write(self, trainer: "Trainer", row: Row) -> None:
        """Take one row."""

    def end_epoch(self, epoch: int, loss: float, rate: float, epoch_in_run: int) -> None:
        """An epoch has ended, or the run has ended inside it, with this mean loss."""


class RowRecorder(Companion):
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
        if self._first_epoch is None:
            self._first_epoch = trainer.current_epoch
        for log in self._logs(trainer):
            log.begin(trainer)
        self._meter = Meter(trainer)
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
        self._update_tokens += self._meter.add(batch)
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
            rates = self._meter.read()
            if "tokens_per_s" in rates:
                own |= {"tokens": self._tokens, "tokens_per_s": rates["tokens_per_s"]}
            self._emit(trainer, own | self.additions | metrics, trainer.current_epoch)

    def on_validation_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if self._started is not None:
            self._meter.pause()

    def on_validation_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if not trainer.sanity_checking:
            self._emit(trainer, current_metrics(trainer), trainer.current_epoch)
        if self._started is not None:
            self._meter.proceed()

    def on_test_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._emit(trainer, current_metrics(trainer), trainer.current_epoch)

    def on_train_epoch_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        epoch = self._epoch_ended = trainer.current_epoch
        for log in self._logs(trainer):
            loss = float(self._loss_sum) / self._loss_count if self._loss_count else math.nan
            log.end_epoch(epoch, loss, float(self._rate), epoch - (self._first_epoch or 0))
        if epoch_is_whole(trainer):  # Otherwise a longer run may yet finish it.
            self._loss_sum, self._loss_count = 0.0, 0

    def on_train_epoch_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._emit_epoch_metrics(trainer)

    def on_train_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._emit_epoch_metrics(trainer)
        self._elapsed, self._started = self._seconds(), None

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

    def _logs(self, trainer: "Trainer") -> list[RowLog]:
        return find(trainer, RowLog) if trainer.is_global_zero else []

    def _emit_epoch_metrics(self, trainer: "Trainer") -> None:
        """The module logs these after the callbacks' `on_train_epoch_end`, so they are fetched a hook later."""
        if self._epoch_ended is not None:
            self._emit(trainer, epoch_metrics(trainer), self._epoch_ended)
            self._epoch_ended = None

    def _emit(self, trainer: "Trainer", metrics: Mapping[str, Any], epoch: int) -> None:
        if not metrics or not trainer.is_global_zero:
            return
        step = find(trainer, UpdateClock)[0].step
        row: Row = {"step": step, "epoch": epoch}
        row |= {name: value if isinstance(value, int) else float(value) for name, value in metrics.items()}
        datamodule = trainer.datamodule  # type: ignore[attr-defined]
        if hasattr(datamodule, "derived_metrics"):
            row |= datamodule.derived_metrics(row)
        row |= {"step": step, "elapsed_s": round(self._seconds(), 3)}
        for log in self._logs(trainer):
            log.write(trainer, row)
