"""End a run whose loss is no longer finite, and skip the gradient spikes that might lead there."""

import math
import statistics
from collections import defaultdict
from itertools import chain
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .core.base import Callback, find, stock_names
from .core.console import report
from .core.hooks import StrategyHooks
from .core.internals import release_ranks
from .core.metrics import add_row, returned_loss
from .core.ranks import all_gather, on_any_rank, weights_are_finite
from .errors import RunError, SettingError
from .run_checkpoint import RunCheckpoint

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer

MAX_UNCHECKED = 1000  # Updates between checks, however rarely the run logs.
SPIKE_WINDOW = 50  # Updates. Skipped ones count too, so that a lasting rise soon becomes the new level.
SPIKE_WARMUP = 10  # Before so many updates, no finite norm is a spike.


class DivergenceGuard(Callback):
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
        self._filters: dict[int, _SpikeFilter] = {}  # By the optimiser's index in the Trainer.
        self._stepping: list[_SpikeFilter] = []  # Those whose optimisers have stepped in this batch.
        self._skipped = 0
        self._unchecked_losses: list[tuple[int, Tensor]] = []  # Each with its step.
        self._is_training = False
        self._weights_checked_at: int | None = None
        self._good_stock_checkpoint: str | None = None

    def on_train_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._unchecked_losses, self._is_training = [], True
        self._weights_checked_at = self._good_stock_checkpoint = None
        if trainer.global_step == 0:
            self._filters, self._skipped = {}, 0
        if self.spike_factor:
            _require_reachable_gradients(trainer)

    def on_before_optimizer_step(self, trainer: "Trainer", pl_module: "LightningModule", optimizer: Optimizer) -> None:
        if self.spike_factor:
            index = trainer.optimizers.index(optimizer) if optimizer in trainer.optimizers else 0
            spike_filter = self._filters.setdefault(index, _SpikeFilter(self.spike_factor, []))
            spike_filter.before_step(trainer, optimizer)
            self._stepping.append(spike_filter)

    def on_train_batch_end(
        self, trainer: "Trainer", pl_module: "LightningModule", outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        while self._stepping:
            norm, was_skipped = self._stepping.pop(0).after_step(trainer)
            if was_skipped:
                self._skipped += 1
                report(trainer, f"Skipped the update of step {self.clock.step}: its gradient's norm is {norm:.4g}.")
                add_row(trainer, {"skipped_updates": self._skipped, "skipped_grad_norm": norm})
        loss = returned_loss(trainer, outputs)
        if loss is not None:
            step = self.clock.step if self.clock.updated else self.clock.step + 1
            self._unchecked_losses.append((step, loss))
        if self.clock.logs_now(trainer) or (self.clock.updated and self.clock.step % MAX_UNCHECKED == 0):
            self._check_losses(trainer)
            if not on_any_rank(trainer, loss is not None):  # Manual optimisation need not return its loss.
                self._check(trainer)

    def on_before_save(self, trainer: "Trainer") -> None:
        self._check(trainer)

    def on_save_checkpoint(self, trainer: "Trainer", pl_module: "LightningModule", checkpoint: dict[str, Any]) -> None:
        self._check(trainer)

    def on_train_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._check(trainer)
        self._is_training = False

    def state_dict(self) -> dict[str, Any]:
        if not self._filters:
            return {}
        return {"norms": {index: each.norms for index, each in self._filters.items()}, "skipped": self._skipped}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.spike_factor:
            saved = state_dict["norms"]
            self._filters = {index: _SpikeFilter(self.spike_factor, norms) for index, norms in saved.items()}
            self._skipped = state_dict["skipped"]

    def _check(self, trainer: "Trainer") -> None:
        """On every rank, check the losses since the last check, and the weights."""
        if not self._is_training:
            return
        self._check_losses(trainer)
        if self._weights_checked_at != self.clock.step and not weights_are_finite(trainer):
            self._fail(trainer, f"The weights are not finite after step {self.clock.step}")
        self._weights_checked_at = self.clock.step
        # ModelCheckpoint names its file before the save, so the name is good only once a check has passed.
        stock = trainer.checkpoint_callback
        self._good_stock_checkpoint = getattr(stock, "last_model_path", None) or getattr(stock, "best_model_path", None)

    def _check_losses(self, trainer: "Trainer") -> None:
        losses, self._unchecked_losses = self._unchecked_losses, []
        values = torch.stack([loss for _, loss in losses]).tolist() if losses else []
        bad = [(step, str(value)) for (step, _), value in zip(losses, values, strict=True) if not math.isfinite(value)]
        if on_any_rank(trainer, bool(bad)):
            step, shown = min(chain.from_iterable(all_gather(trainer, bad[:1])))
            self._fail(trainer, f"The loss became {shown} at step {step}")

    def _fail(self, trainer: "Trainer", what: str) -> None:
        self._is_training = False
        savers = find(trainer, RunCheckpoint)
        latest = savers[0].latest() if savers else None
        good = latest or self._good_stock_checkpoint or trainer.ckpt_path
        where = f"The last good checkpoint is {good}." if good else "No checkpoint was saved before that."
        release_ranks(trainer)
        raise RunError(f"{what}. {where} Try a lower learning rate or a longer warm-up.")


class _SpikeFilter:
    """Skips one optimiser's updates by its recent gradient norms. Every rank calls each method at the same point."""

    def __init__(self, factor: float, norms: list[float]) -> None:
        self.factor, self.norms = factor, norms
        self._limit = math.inf
        self._norm, self._skips = math.nan, False  # Of the present update.

    def before_step(self, trainer: "Trainer", optimizer: Optimizer) -> None:
        """Make the step change nothing if its gradient is a spike."""
        level = statistics.median(self.norms) if len(self.norms) >= SPIKE_WARMUP else 0.0
        self._limit = self.factor * level if level else math.inf
        strategy = _skipping_strategy(trainer)
        if strategy:
            strategy.skip_update_above(self._limit)
            return
        weights = list(chain.from_iterable(group["params"] for group in optimizer.param_groups))
        self._norm = _total_norm([weight.grad for weight in weights if weight.grad is not None])
        self._skips = on_any_rank(trainer, self._is_spike(trainer))
        if self._skips:
            for weight in weights:  # An optimiser passes over a weight that has no gradient.
                weight.grad = None

    def after_step(self, trainer: "Trainer") -> tuple[float, bool]:
        """The update's gradient norm, and whether it was skipped."""
        strategy = _skipping_strategy(trainer)
        if strategy:
            self._norm = float(strategy.gradient_norm())
            self._skips = self._is_spike(trainer)
        if math.isfinite(self._norm):
            self.norms = [*self.norms, self._norm][-SPIKE_WINDOW:]
        return self._norm, self._skips

    def _is_spike(self, trainer: "Trainer") -> bool:
        if math.isfinite(self._norm):
            return self._norm > self._limit
        return not str(trainer.precision).startswith("16")  # An overflow in fp16 is the loss scaler's to handle.


def _skipping_strategy(trainer: "Trainer") -> StrategyHooks | None:
    """The Trainer's strategy, if its engine holds the gradients, and so skips an update itself."""
    strategy: Any = trainer.strategy
    return strategy if hasattr(strategy, "skip_update_above") else None


def _require_reachable_gradients(trainer: "Trainer") -> None:
    is_stock_sharded = bool(stock_names(trainer.strategy) & {"DeepSpeedStrategy", "FSDPStrategy"})
    if is_stock_sharded and not _skipping_strategy(trainer):
        raise SettingError(f"spike_factor cannot reach the gradients under {type(trainer.strategy).__name__}.")
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    if scaler is not None and any(optimizer.defaults.get("fused") for optimizer in trainer.optimizers):
        raise SettingError("spike_factor needs unscaled gradients, which a fused optimiser hides under 16-mixed.")


def _total_norm(gradients: list[Any]) -> float:
    by_mesh = defaultdict(list)  # DTensors can be combined only with those of their own device mesh.
    for gradient in gradients:
        values = gradient.coalesce().values() if gradient.is_sparse else gradient
        by_mesh[getattr(gradient, "device_mesh", None)].append(values)
    norms = []
    for mesh, tensors in by_mesh.items():
        norm: Any = torch.nn.utils.get_total_norm(tensors)
        if mesh is not None:
            norm = norm.full_tensor()
        norms.append(float(norm))
    return math.hypot(*norms)
