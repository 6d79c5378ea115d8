"""The one training step, and evaluation, around any objective."""

import warnings
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from ..batch import IGNORE, Batch
from ..errors import UserError
from .network import Head, Network, Scores
from .protocols import MarksAnswers, OwnsGradients
from .update import Gradients, Sums, Update


class Steps(LightningModule):
    """Lightning's steps around `loss`.

    Each update logs `train/loss` and `train/grad_norm`. Evaluation logs the mean loss over all its batches and ranks.
    The work between the steps is done by the callback `StepHooks`, so a subclass may override any hook without
    calling `super()`.
    """

    network: Network

    def __init__(self) -> None:
        with torch.device("cpu"):  # Lightning takes `self.device` from here, and an empty model is filled on the CPU.
            super().__init__()
        self._update: Update | None = None  # None outside a Trainer's automatic optimisation.
        self._metrics: dict[str, Tensor] = {}
        self._tallies: defaultdict[str, Sums] = defaultdict(Sums)  # By the pattern of their metrics' names.

    @LightningModule.trainer.setter  # type: ignore[attr-defined]
    def trainer(self, trainer: Any) -> None:
        LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]
        if isinstance(trainer, Trainer) and not any(isinstance(each, StepHooks) for each in trainer.callbacks):  # type: ignore[attr-defined]
            trainer.callbacks = [StepHooks(), *trainer.callbacks]  # type: ignore[attr-defined]

    def loss(self, batch: Batch) -> Scores:
        """The objective, summed over what counts in this batch."""
        raise NotImplementedError

    @property
    def reports_likelihood(self) -> bool:
        """Whether the loss is the cross-entropy of the targets, from which perplexity and bits follow."""
        raise NotImplementedError

    def _prepare(self, stage: str) -> None:
        """What `setup` would do, were that hook not left to subclasses."""

    def _take_tokenizer(self) -> None:
        """Note the DataModule's tokenizer as the model's."""

    def _add_record(self, checkpoint: dict[str, Any]) -> None:
        """What `on_save_checkpoint` does, also where a subclass has overridden that."""

    def training_step(self, batch: Any, batch_idx: int = 0) -> Tensor:
        """The batch's mean loss. Its gradient also holds the batch's share of the update, and any penalty."""
        scores, count = self._score(Batch.of(batch))
        mean = scores.loss / count.clamp(min=1)
        if self._update is None:
            return mean
        share = self._update.share(scores.loss, count, scores.metrics or {})
        return mean.detach() + (share - share.detach())

    def clip_gradients(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """Clip with the norm that is logged. Lightning's own would compute it again, and fails on DTensors."""
        if gradient_clip_val is not None and not gradient_clip_val >= 0:
            raise UserError(f"gradient_clip_val must be at least 0, not {gradient_clip_val}.")
        if isinstance(self.trainer.strategy, OwnsGradients):
            return
        gradients = Gradients(optimizer)
        norm = self._metrics["grad_norm"] = gradients.norm().to(self.device)
        if gradient_clip_algorithm == "value":
            super().clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)
        elif gradient_clip_val:
            gradients.scale((gradient_clip_val / (norm + 1e-6)).clamp(max=1))

    def validation_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int | None = None) -> None:
        batch = Batch.of(batch)
        scores, count = self._score(batch)
        sums = {name: value * count for name, value in (scores.metrics or {}).items()}
        if scores.predictions is not None:
            sums["_answers"], sums["_right"] = _right_answers(batch, scores.predictions)
        for pattern in ("{}", *self._patterns(batch, dataloader_idx)):
            self._tallies[pattern].add({"_count": count, "loss": scores.loss, **sums})

    def test_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int | None = None) -> None:
        Steps.validation_step(self, batch, batch_idx, dataloader_idx)

    def _score(self, batch: Batch) -> tuple[Scores, Tensor]:
        scores = self.loss(batch)
        if not isinstance(scores, Scores) or scores.loss.ndim:
            raise UserError(
                f"{type(self).__name__}.loss must return Scores(total), with one number: the sum over the batch."
            )
        count = (batch.targets != IGNORE).sum() if scores.count is None else scores.count
        return scores, torch.as_tensor(count, dtype=torch.float32, device=scores.loss.device)

    def _patterns(self, batch: Batch, loader: int | None) -> list[str]:
        """How this batch's set names its own metrics: after its source or its loader's key, else as Lightning does."""
        name: Any = batch.source
        if name is None and loader is not None:
            loaders = self.trainer.test_dataloaders if self.trainer.testing else self.trainer.val_dataloaders
            if not isinstance(loaders, Mapping):
                return [f"{{}}/dataloader_idx_{loader}"]
            name = list(loaders)[loader]
        return [] if name is None else [f"{name}/{{}}"]

    def _close_update(self, optimizer: Optimizer) -> None:
        """Make the accumulated gradient that of the mean over the update."""
        update, self._update = self._update, None
        if not update:  # A subclass's own `training_step` made this one.
            return
        accumulation, strategy = self.trainer.accumulate_grad_batches, self.trainer.strategy
        self._metrics, factor = update.close(accumulation)
        if isinstance(strategy, OwnsGradients):
            strategy.scale_gradients(factor)
        elif accumulation > 1:
            Gradients(optimizer).scale(factor)

    def _log_tallies(self, split: str) -> None:
        datamodule = self.trainer.datamodule  # type: ignore[attr-defined]
        has_answers = isinstance(datamodule, MarksAnswers) and datamodule.has_answers
        for pattern, sums in self._tallies.items():
            totals = sums.over_ranks(exact=True)
            metrics = {name: total / totals["_count"] for name, total in totals.items() if not name.startswith("_")}
            if self.reports_likelihood:
                metrics["ppl"] = metrics["loss"].exp()
            if has_answers and "_right" in totals:
                metrics["accuracy"] = totals["_right"] / totals["_answers"]
            named = {f"{split}/{pattern.replace('{}', name)}": value for name, value in metrics.items()}
            self.log_dict(named, sync_dist=True, batch_size=1, add_dataloader_idx=False)
        self._tallies.clear()


class StepHooks(Callback):
    """The shared step's work between its batches. It comes first, so other hooks see final gradients and metrics."""

    def __init__(self) -> None:
        self._module: Steps | None = None  # None under a module that only holds one of ours.
        self._stepped = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._module = pl_module if isinstance(pl_module, Steps) else None
        if self._module:
            self._module._prepare(stage)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not (module := self._module):
            return
        module._update, module._metrics = None, {}
        others = [child for child in module.children() if child is not module.network]
        frozen = [child for child in others if {weight.requires_grad for weight in child.parameters()} == {False}]
        if not module.training:  # Lightning leaves the mode as it finds it, and `load` gives a model for evaluation.
            module.train()
            for child in frozen:
                child.eval()
        if frozen:
            warnings.filterwarnings("ignore", r"Found \d+ module\(s\) in eval mode")
        datamodule = trainer.datamodule  # type: ignore[attr-defined]
        if isinstance(module.network.head, Head):
            module.network.head.expects_masks = isinstance(datamodule, MarksAnswers) and datamodule.has_answers

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._module:  # Only now has a checkpoint told the data which date its chat template goes by.
            self._module._take_tokenizer()

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self._module and self._module._update is None and self._module.automatic_optimization:
            self._module._update = Update()

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if self._module:
            self._module._close_update(optimizer)
            self._stepped = True

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self._module and self._stepped:
            metrics, self._module._metrics, self._stepped = self._module._metrics, {}, False
            if isinstance(trainer.strategy, OwnsGradients):
                metrics["grad_norm"] = trainer.strategy.gradient_norm()
            for name, value in metrics.items():
                self._module.log(f"train/{name}", value, batch_size=1)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._module:
            self._module._update = None

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._module:
            self._module._tallies.clear()

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._module:
            self._module._log_tallies("test" if trainer.testing else "val")

    on_test_epoch_start = on_validation_epoch_start
    on_test_epoch_end = on_validation_epoch_end

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self.describe_weights(checkpoint)

    def describe_weights(self, checkpoint: dict[str, Any]) -> None:
        if self._module:
            self._module._add_record(checkpoint)


def _right_answers(batch: Batch, predictions: Tensor) -> tuple[Tensor, Tensor]:
    """The examples that have an answer, and those in which each of its tokens is the likeliest."""
    starts = torch.zeros_like(batch.targets, dtype=torch.bool) if batch.positions is None else batch.positions == 0
    starts[:, 0] = True
    example = starts.flatten().cumsum(0) - 1
    scored = batch.targets != IGNORE
    answered, wrong = (
        torch.zeros_like(example).index_add_(0, example, flags.flatten().long()) > 0
        for flags in (scored, scored & (predictions != batch.targets))
    )
    return answered.sum(), (answered & ~wrong).sum()
