"""Telling a spike in the gradient's norm, and skipping its update."""

import math
import statistics
from collections import defaultdict
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer

from ..errors import SettingError
from .base import stock_names
from .offers import SkipsUpdates
from .ranks import largest

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

WINDOW = 50  # Updates. Skipped ones count too, so that a lasting rise soon becomes the new level.
FEWEST = 10  # Before so many, no norm is a spike.


class Spikes:
    """One optimiser's recent gradient norms. Every rank calls each method at the same point."""

    def __init__(self, factor: float, norms: list[float]) -> None:
        self.factor, self.norms = factor, norms
        self._limit = math.inf
        self._verdict: tuple[float, bool] | None = None

    def before_step(self, trainer: "Trainer", optimizer: Optimizer) -> None:
        """Make the step change nothing if this is a spike. An optimiser passes over a weight without a gradient."""
        level = statistics.median(self.norms) if len(self.norms) >= FEWEST else 0.0
        self._limit = self.factor * level or math.inf
        if isinstance(trainer.strategy, SkipsUpdates):
            trainer.strategy.skip_update_above(self._limit)
            return
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        norm = _norm([weight.grad for weight in weights if weight.grad is not None])
        self._verdict = norm, bool(largest(trainer, int(self._is_spike(trainer, norm))))
        for weight in weights if self._verdict[1] else ():
            weight.grad = None

    def after_step(self, trainer: "Trainer") -> float | None:
        """The norm of the update, if it was skipped."""
        if isinstance(trainer.strategy, SkipsUpdates):  # The engine's norm is the same on all ranks.
            norm = float(trainer.strategy.gradient_norm())
            self._verdict = norm, self._is_spike(trainer, norm)
        assert self._verdict is not None
        norm, skipped = self._verdict
        if math.isfinite(norm):
            self.norms = [*self.norms, norm][-WINDOW:]
        return norm if skipped else None

    def _is_spike(self, trainer: "Trainer", norm: float) -> bool:
        if math.isfinite(norm):
            return norm > self._limit
        return not str(trainer.precision).startswith("16")  # An overflow in fp16 is the loss scaler's to handle.


def check_skipping(trainer: "Trainer") -> None:
    """Refuse a Trainer under which the gradients are out of a callback's reach."""
    strategies = stock_names(trainer.strategy)
    if not isinstance(trainer.strategy, SkipsUpdates) and strategies & {"DeepSpeedStrategy", "FSDPStrategy"}:
        raise SettingError(f"spike_factor cannot reach the gradients under {type(trainer.strategy).__name__}.")
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    if scaler is not None and any(optimizer.defaults.get("fused") for optimizer in trainer.optimizers):
        raise SettingError("spike_factor needs unscaled gradients, which a fused optimiser hides under 16-mixed.")


def _norm(gradients: list[Any]) -> float:
    by_mesh = defaultdict(list)  # DTensors go together only with those of their own mesh.
    for gradient in gradients:
        values = gradient.coalesce().values() if gradient.is_sparse else gradient
        by_mesh[getattr(gradient, "device_mesh", None)].append(values)
    norms: dict[Any, Any] = {mesh: torch.nn.utils.get_total_norm(part) for mesh, part in by_mesh.items()}
    return math.hypot(*(float(norm if mesh is None else norm.full_tensor()) for mesh, norm in norms.items()))
