"""End a run whose loss is no longer a number."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .base import Callback, find
from .errors import RunError
from .progress import release_ranks
from .ranks import from_all, largest
from .rows import returned_loss

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer

MAX_UNCHECKED = 1000  # Updates between checks, however rarely the run logs.


class DivergenceGuard(Callback):
    """Raise a RunError, naming the step and the last good checkpoint, once the training loss is not finite.

    Losses stay on the device until the next logged step or save. Before a save the weights are checked too.
    An update that fp16's scaler skips has a finite loss and changes no weight, so it passes.
    """

    def __init__(self) -> None:
        self._losses: list[tuple[int, Tensor]] = []
        self._active = False
        self._weights_checked_at: int | None = None
        self._stock_path: str | None = None

    def on_train_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._losses, self._active, self._weights_checked_at = [], True, None
        self._stock_path = None

    def on_train_batch_end(
        self, trainer: "Trainer", pl_module: "LightningModule", outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        loss = returned_loss(trainer, outputs)
        if loss is not None:
            self._losses.append((self.clock.step + (not self.clock.updated), loss))
        if self.clock.logs_now(trainer) or (self.clock.updated and self.clock.step % MAX_UNCHECKED == 0):
            self._check_losses(trainer)
            if not largest(trainer, int(loss is not None)):  # Manual optimisation need not return its loss.
                self.check(trainer)

    def on_save_checkpoint(self, trainer: "Trainer", pl_module: "LightningModule", checkpoint: dict[str, Any]) -> None:
        self.check(trainer)

    def on_train_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self.check(trainer)
        self._active = False

    def check(self, trainer: "Trainer") -> None:
        """Check the losses since the last check, and the weights. Every rank calls this."""
        if not self._active:
            return
        self._check_losses(trainer)
        if self._weights_checked_at != self.clock.step and not weights_are_finite(trainer):
            self._fail(trainer, f"The weights are not finite after step {self.clock.step}")
        self._weights_checked_at = self.clock.step
        # ModelCheckpoint names its file before the save, so the name is good only once a check has passed.
        stock = trainer.checkpoint_callback
        self._stock_path = getattr(stock, "last_model_path", None) or getattr(stock, "best_model_path", None)

    def _check_losses(self, trainer: "Trainer") -> None:
        pending, self._losses = self._losses, []
        values = torch.stack([loss for _, loss in pending]).cpu() if pending else torch.empty(0)
        bad = [(pending[index][0], str(values[index].item())) for index in (~values.isfinite()).nonzero()[:1, 0]]
        if largest(trainer, len(bad)):
            step, value = min(found for rank in from_all(trainer, bad) for found in rank)
            self._fail(trainer, f"The loss became {value} at step {step}")

    def _fail(self, trainer: "Trainer", what: str) -> None:
        self._active = False
        good = _run_checkpoint(trainer) or self._stock_path or trainer.ckpt_path
        where = f"The last good checkpoint is {good}." if good else "No checkpoint was saved before that."
        release_ranks(trainer)
        raise RunError(f"{what}. {where} Try a lower learning rate or a longer warm-up.")


def check_before_saving(trainer: "Trainer") -> None:
    """Give the Trainer's guard, if it has one, the chance to end the run first."""
    for guard in find(trainer, DivergenceGuard):
        guard.check(trainer)


def weights_are_finite(trainer: "Trainer") -> bool:
    """Whether every trained weight is finite, on every rank. Each rank reads its own shards."""
    shards = (_own_part(weight) for weight in trainer.lightning_module.parameters() if weight.requires_grad)
    device = trainer.strategy.root_device
    flags = [shard.isfinite().all().to(device) for shard in shards]
    return not largest(trainer, int(bool(flags) and not torch.stack(flags).all()))


def _own_part(weight: Any) -> Tensor:
    part = getattr(weight, "ds_tensor", weight).detach()  # Under ZeRO-3 the parameter itself is empty.
    return part.to_local() if hasattr(part, "to_local") else part


def _run_checkpoint(trainer: "Trainer") -> Path | None:
    from .run_checkpoint import RunCheckpoint  # It imports this module.

    return next((saver.latest() for saver in find(trainer, RunCheckpoint)), None)
