"""The one training step, and evaluation, for every architecture."""

from collections.abc import Sequence
from typing import Any

import torch
from pytorch_lightning import LightningModule
from torch import Tensor
from torch.optim import Optimizer

from ..ops.loss import IGNORE
from .network import Network, Scores
from .update import Gradients, Update, mean_over_ranks


class Steps(LightningModule):
    """Lightning's loop hooks over a network. Batches are (inputs, targets), and -100 masks a target.

    Each update logs `train/loss` and `train/grad_norm`. Evaluation logs a loss that is weighted by token.
    A strategy whose engine owns the gradients supplies `scale_gradients(factor)` and `gradient_norm()`.
    """

    network: Network

    def __init__(self) -> None:
        with torch.device("cpu"):  # Lightning takes `self.device` from here, and an empty model is filled on the CPU.
            super().__init__()
        self._update: Update | None = None  # None outside a Trainer.
        self._metrics: dict[str, Tensor] = {}
        self._tallies: list[dict[str, Tensor]] = []

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_current_fx_name":  # Lightning sets this some 40 times a step, and torch's own way is slow.
            self.__dict__[name] = value
        else:
            super().__setattr__(name, value)

    def on_train_start(self) -> None:
        self._update = Update()

    def on_train_end(self) -> None:
        self._update = None

    def on_fit_start(self) -> None:
        self.train()  # Lightning leaves the mode as it finds it, and `load` returns a model for evaluation.

    def training_step(self, batch: Sequence[Tensor], batch_idx: int = 0) -> Tensor:
        """The batch's mean cross-entropy. Its gradient also holds the batch's share of the update, and any penalty."""
        inputs, targets = batch
        scores: Scores = self.network(inputs, targets)
        count = (targets != IGNORE).sum().float()
        mean = scores.loss / count.clamp(min=1)
        if self._update is None:
            return mean
        self._metrics = {name: value.detach() for name, value in (scores.metrics or {}).items()}
        share = self._update.add(scores.loss, count)
        return mean.detach() + (share - share.detach())

    def optimizer_step(self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None) -> None:
        optimizer.step(closure=optimizer_closure)
        if hasattr(self.trainer.strategy, "gradient_norm"):
            self._metrics["grad_norm"] = self.trainer.strategy.gradient_norm()
        for name, value in self._metrics.items():
            self._log_update(f"train/{name}", value)
        self._update = Update()

    def _log_update(self, name: str, value: Any) -> None:
        """`self.log`, which takes a millisecond a call, with a short cut through Lightning's private results."""
        results, key = self.trainer._results, f"optimizer_step.{name}"
        if results is not None and key in results and isinstance(value, Tensor):
            results.update_metrics(key, value, 1)
        else:
            self.log(name, value, batch_size=1)

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        assert self._update is not None
        accumulation = self.trainer.accumulate_grad_batches
        self._metrics["loss"], factor = self._update.close(accumulation)
        if hasattr(self.trainer.strategy, "scale_gradients"):
            self.trainer.strategy.scale_gradients(factor)
            return
        gradients = Gradients(optimizer)
        if accumulation > 1:
            gradients.scale(factor)
        self._metrics["grad_norm"] = gradients.norm()

    def clip_gradients(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """Clip with the norm that is already known. Lightning's own would compute it again, and fails on DTensors."""
        if gradient_clip_algorithm == "value" or "grad_norm" not in self._metrics:
            super().clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)
        elif gradient_clip_val:
            Gradients(optimizer).scale((gradient_clip_val / (self._metrics["grad_norm"] + 1e-6)).clamp(max=1))

    def on_validation_epoch_start(self) -> None:
        self._tallies = []

    def validation_step(self, batch: Sequence[Tensor], batch_idx: int = 0) -> None:
        inputs, targets = batch
        scores: Scores = self.network(inputs, targets)
        counted = targets != IGNORE
        tokens, answered = counted.sum(), counted.any(1)
        right = ((scores.predictions == targets) | ~counted).all(1) & answered
        extras = {name: value * tokens for name, value in (scores.metrics or {}).items()}
        self._tallies.append(
            {"tokens": tokens, "rows": answered.sum(), "right": right.sum(), "loss": scores.loss, **extras}
        )

    def on_validation_epoch_end(self) -> None:
        self._log_tallies("val")

    on_test_epoch_start = on_validation_epoch_start
    test_step = validation_step

    def on_test_epoch_end(self) -> None:
        self._log_tallies("test")

    def _log_tallies(self, split: str) -> None:
        if not self._tallies:
            return
        names = list(self._tallies[0])
        table = torch.stack([torch.stack([tally[name].float() for name in names]) for tally in self._tallies])
        sums = table.cpu().double().sum(0).float().to(self.device)  # Not every device has float64.
        totals = dict(zip(names, mean_over_ranks(sums), strict=True))
        tokens, rows, right = totals.pop("tokens"), totals.pop("rows"), totals.pop("right")
        metrics = {name: total / tokens for name, total in totals.items()}
        metrics["ppl"] = metrics["loss"].exp()
        if getattr(getattr(self.trainer, "datamodule", None), "has_answers", False):
            metrics["accuracy"] = right / rows  # An answer is right if each of its tokens is the likeliest.
        self.log_dict({f"{split}/{name}": value for name, value in metrics.items()}, sync_dist=True, batch_size=1)
        self._tallies = []
