"""End a run whose loss is no longer a number, and skip the updates that might lead there."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ._shared.base import report
from ._shared.health import Guard, latest_checkpoint, weights_are_finite
from ._shared.internals import release_ranks
from ._shared.ranks import from_all, largest
from ._shared.rows import add_row, returned_loss
from ._shared.spikes import Spikes, check_skipping
from .errors import RunError, SettingError

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer

MAX_UNCHECKED = 1000  # Updates between checks, however rarely the run logs.


class DivergenceGuard(Guard):
    """Raise a RunError, naming the step and the last good checkpoint, once the training loss is not finite.

    Losses stay on the device until the next logged step or save. Before a save the weights are checked too.
    An update that fp16's scaler skips has a finite loss and changes no weight, so it passes.

    Args:
        spike_factor: Skip an update whose gradient norm is more than this many times the median of the last 50.
            It waits for the device at every update. None skips nothing.
    """

    def __init__(self, spike_factor: float | None = None) -> None:
        if spike_factor is not None and not spike_factor > 1:
            raise SettingError(f"spike_factor must be above 1, not {spike_factor}.")
        self.spike_factor = spike_factor
        self._spikes: dict[int, Spikes] = {}  # By the optimiser's place in the Trainer's list.
        self._stepping: list[Spikes] = []
        self._skipped = 0
        self._losses: list[tuple[int, Tensor]] = []
        self._active = False
        self._weights_checked_at: int | None = None
        self._stock_path: str | None = None

    def on_train_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._losses, self._active, self._weights_checked_at = [], True, None
        self._stock_path = None
        if trainer.global_step == 0:
            self._spikes, self._skipped = {}, 0
        if self.spike_factor:
            check_skipping(trainer)

    def on_before_optimizer_step(self, trainer: "Trainer", pl_module: "LightningModule", optimizer: Optimizer) -> None:
        if self.spike_factor:
            index = next((index for index, known in enumerate(trainer.optimizers) if known is optimizer), 0)
            spikes = self._spikes.setdefault(index, Spikes(self.spike_factor, []))
            spikes.before_step(trainer, optimizer)
            self._stepping.append(spikes)

    def on_train_batch_end(
        self, trainer: "Trainer", pl_module: "LightningModule", outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        while self._stepping:
            if (norm := self._stepping.pop(0).after_step(trainer)) is not None:
                self._skipped += 1
                report(trainer, f"Skipped the update of step {self.clock.step}: its gradient's norm is {norm:.4g}.")
                add_row(trainer, {"skipped_updates": self._skipped, "skipped_grad_norm": norm})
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

    def state_dict(self) -> dict[str, Any]:
        norms = {index: spikes.norms for index, spikes in self._spikes.items()}
        return {"norms": norms, "skipped": self._skipped} if norms else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.spike_factor:
            self._spikes = {index: Spikes(self.spike_factor, norms) for index, norms in state_dict["norms"].items()}
            self._skipped = state_dict["skipped"]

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
        good = latest_checkpoint(trainer) or self._stock_path or trainer.ckpt_path
        where = f"The last good checkpoint is {good}." if good else "No checkpoint was saved before that."
        release_ranks(trainer)
        raise RunError(f"{what}. {where} Try a lower learning rate or a longer warm-up.")
