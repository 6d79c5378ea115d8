"""The training and evaluation steps that all models share, around any loss. Training never waits for the device."""

import functools
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, Protocol, runtime_checkable

import torch
import torch.distributed as dist
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from ..batch import IGNORE, Batch, current_context
from ..errors import UserError
from .layers.heads import Mean
from .network import Network, Scores


@runtime_checkable
class OwnsGradients(Protocol):
    """A strategy whose engine keeps the gradients out of the parameters, and clips them itself."""

    def scale_gradients(self, factor: Tensor) -> None:
        """Multiply the gradient of the update that is about to be made."""

    def gradient_norm(self) -> Tensor:
        """The norm of the last update's gradient, before clipping."""


def in_batch_context(method: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a `loss` or a `training_step`, so that it and its backward pass run in the batch's context."""

    @functools.wraps(method)
    def run(self: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        context = current_context()
        if isinstance(batch, Batch):
            batch = Batch.of(batch)
            # A loss may make a batch of its own from packed tokens, and leave their positions out.
            if batch.positions is not None or context.positions is None:
                context = batch.context
        with context:
            result = method(self, batch, *args, **kwargs)
        # `loss` returns `Scores`. A training step returns a tensor, or a dict that holds one.
        loss = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", result)
        if isinstance(loss, Tensor):
            context.extend_to_backward(loss)
        return result

    return run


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
        self._accumulation: Accumulation | None = None  # None outside a Trainer's automatic optimisation.
        self._update_metrics: dict[str, Tensor] = {}
        self._unscales_gradients = False  # Lightning leaves that to a fused optimiser, which is too late for clipping.
        self._evaluation: defaultdict[str, Sums] = defaultdict(Sums)  # By the pattern of their metrics' names.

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

    def _setup(self, stage: str) -> None:
        """The module's part of Lightning's `setup`."""

    def _restore_weights(self, only_if_trained: bool = False) -> None:
        """Undo the cast of the frozen weights to the compute type: at the end, or if one of them is to be trained."""

    def _take_tokenizer(self) -> None:
        """Note the DataModule's tokenizer as the model's."""

    def _add_record(self, checkpoint: dict[str, Any]) -> None:
        """Add to a checkpoint all that is needed to rebuild the model."""

    def training_step(self, batch: Any, batch_idx: int = 0) -> Tensor:
        """The batch's mean loss. Its gradient is that of the batch's share of the update, with any penalty."""
        scores, count = self._loss_and_count(Batch.of(batch))
        mean = scores.loss / count.clamp(min=1)
        if self._accumulation is None:
            return mean
        share = self._accumulation.add_micro_batch(scores.loss, count, scores.metrics or {})
        return mean.detach() + (share - share.detach())

    def validation_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int | None = None) -> None:
        batch = Batch.of(batch)
        scores, count = self._loss_and_count(batch)
        sums = _weighted_sums(scores.loss, count, scores.metrics or {})
        if scores.predictions is not None:
            sums["_answers"], sums["_right"] = _count_right_answers(batch, scores.predictions)
        for pattern in self._metric_patterns(batch, dataloader_idx):
            self._evaluation[pattern].add(sums)

    def test_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int | None = None) -> None:
        Steps.validation_step(self, batch, batch_idx, dataloader_idx)

    def clip_gradients(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """Clip with the norm that is logged. Lightning's own would compute it again, and fails on DTensors."""
        if gradient_clip_val is not None and not gradient_clip_val >= 0:
            raise UserError(f"gradient_clip_val must be at least 0, not {gradient_clip_val}.")
        if isinstance(self.trainer.strategy, OwnsGradients):
            return
        gradients = Gradients(optimizer)
        norm = gradients.norm().to(self.device)
        self._update_metrics["grad_norm"] = norm
        if gradient_clip_algorithm == "value":
            super().clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)
        elif gradient_clip_val:
            gradients.scale((gradient_clip_val / (norm + 1e-6)).clamp(max=1))

    def _loss_and_count(self, batch: Batch) -> tuple[Scores, Tensor]:
        scores = self.loss(batch)
        if not isinstance(scores, Scores) or scores.loss.ndim:
            raise UserError(
                f"{type(self).__name__}.loss must return Scores(total), with one number: the sum over the batch."
            )
        count = (batch.targets != IGNORE).sum() if scores.count is None else scores.count
        if isinstance(count, int):  # Copying a number to the device would wait for it.
            count = torch.full((), count, device=scores.loss.device)
        return scores, torch.as_tensor(count, dtype=torch.float32, device=scores.loss.device)

    def _metric_patterns(self, batch: Batch, loader: int | None) -> list[str]:
        """The names under which the batch counts, with `{}` for a metric: that of all sets, and of its own set."""
        if batch.source is not None:
            return ["{}", f"{batch.source}/{{}}"]
        if loader is None:
            return ["{}"]
        loaders = self.trainer.test_dataloaders if self.trainer.testing else self.trainer.val_dataloaders
        if isinstance(loaders, Mapping):
            return ["{}", f"{list(loaders)[loader]}/{{}}"]
        return ["{}", f"{{}}/dataloader_idx_{loader}"]  # As Lightning names it.

    def _finish_accumulation(self, optimizer: Optimizer) -> None:
        """Make the accumulated gradient that of the mean loss over the update."""
        accumulation, self._accumulation = self._accumulation, None
        if not accumulation:  # A subclass's own `training_step` made this update.
            return
        micro_batches, strategy = self.trainer.accumulate_grad_batches, self.trainer.strategy
        self._update_metrics, factor = accumulation.finish(micro_batches)
        if isinstance(strategy, OwnsGradients):
            strategy.scale_gradients(factor)
        elif micro_batches > 1:
            Gradients(optimizer).scale(factor)

    def _log_update(self) -> None:
        metrics, self._update_metrics = self._update_metrics, {}
        if isinstance(self.trainer.strategy, OwnsGradients):
            metrics["grad_norm"] = self.trainer.strategy.gradient_norm()
        for name, value in metrics.items():
            self.log(f"train/{name}", value, batch_size=1)

    def _log_evaluation(self, split: str) -> None:
        has_answers = getattr(self.trainer.datamodule, "has_answers", False)  # type: ignore[attr-defined]
        for pattern, sums in self._evaluation.items():
            totals = sums.over_ranks(exact=True)
            metrics = {name: total / totals["_count"] for name, total in totals.items() if not name.startswith("_")}
            metrics |= sums.means()
            if self.reports_likelihood:
                metrics["ppl"] = metrics["loss"].exp()
            if has_answers and "_right" in totals:
                metrics["accuracy"] = totals["_right"] / totals["_answers"]
            named = {f"{split}/{pattern.replace('{}', name)}": value for name, value in metrics.items()}
            self.log_dict(named, sync_dist=True, batch_size=1, add_dataloader_idx=False)
        self._evaluation.clear()


class StepHooks(Callback):
    """The work of `Steps` between its batches. It comes first, so other hooks see final gradients and metrics."""

    def __init__(self) -> None:
        self._module: Steps | None = None  # None under a module that only holds one of ours.
        self._stepped = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._module = pl_module if isinstance(pl_module, Steps) else None
        if self._module:
            self._module._setup(stage)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._module:
            self._module._restore_weights()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module = self._module
        if not module:
            return
        module._accumulation, module._update_metrics = None, {}
        others = [child for child in module.children() if child is not module.network]
        frozen = [child for child in others if {weight.requires_grad for weight in child.parameters()} == {False}]
        if not module.training:  # Lightning leaves the mode as it finds it, and `load` gives a model for evaluation.
            module.train()
            for child in frozen:
                child.eval()
        if frozen:
            warnings.filterwarnings("ignore", r"Found \d+ module\(s\) in eval mode")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._module:  # Only now has a checkpoint told the data which date its chat template goes by.
            self._module._take_tokenizer()

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self._module:
            self._module._restore_weights(only_if_trained=True)
        if self._module and self._module._accumulation is None and self._module.automatic_optimization:
            self._module._accumulation = Accumulation()

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if self._module:
            scaler = getattr(trainer.precision_plugin, "scaler", None)
            if scaler and self._module._unscales_gradients:
                scaler.unscale_(optimizer)
            self._module._finish_accumulation(optimizer)
            self._stepped = True

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self._module and self._stepped:
            self._stepped = False
            self._module._log_update()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._module:
            self._module._accumulation = None

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._module:
            self._module._evaluation.clear()

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._module:
            self._module._log_evaluation("test" if trainer.testing else "val")

    on_test_epoch_start = on_validation_epoch_start
    on_test_epoch_end = on_validation_epoch_end

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self.describe_weights(checkpoint)

    def describe_weights(self, checkpoint: dict[str, Any]) -> None:
        """Our checkpoint callbacks also call this for a file that holds the weights alone."""
        if self._module:
            self._module._add_record(checkpoint)


class Sums:
    """Named scalars, added up over batches and then over ranks. All ranks must give the same names."""

    def __init__(self) -> None:
        self._names: list[str] = []
        self._rows: list[Tensor] = []
        self._means: dict[str, Mean] = {}

    def __len__(self) -> int:
        return len(self._rows)

    def add(self, given: Mapping[str, Tensor | Mean]) -> None:
        values = {}
        for name, value in given.items():
            if isinstance(value, Mean):
                total, count = self._means.get(name, (0, 0))
                self._means[name] = Mean(total + value.total, count + value.count)
            else:
                values[name] = value
        self._names = self._names or list(values)
        if values.keys() != set(self._names):
            raise UserError(f"Every batch must give the same metrics, and {min(values.keys() ^ self._names)} varies.")
        self._rows.append(torch.stack([values[name].detach().float() for name in self._names]))

    def means(self) -> dict[str, Tensor]:
        """The metrics that came as a `Mean`, but for those of which nothing was counted."""
        device = self._rows[0].device
        counted = {name: mean for name, mean in self._means.items() if mean.count}
        return {name: torch.full((), mean.total / mean.count, device=device) for name, mean in counted.items()}

    def over_ranks(self, exact: bool = False) -> dict[str, Tensor]:
        """Each total, averaged over the ranks. `exact` adds in float64, on the CPU since not every device has that."""
        if exact:
            total = torch.stack(self._rows).cpu().double().sum(0).float().to(self._rows[0].device)
        else:
            total = functools.reduce(torch.add, self._rows)
        return dict(zip(self._names, _mean_over_ranks(total).unbind(), strict=True))


class Accumulation(Sums):
    """Gradient accumulation that gives the mean loss over all that counts in an update, however it is divided.

    That count is known only after the last micro-batch. So every summed loss is divided by the first micro-batch's
    count, and `finish` gives the factor that corrects the accumulated gradient. Without a loss mask the factor is 1.
    """

    def add_micro_batch(self, loss: Tensor, count: Tensor, metrics: Mapping[str, Tensor | Mean]) -> Tensor:
        """Take a micro-batch's summed loss, its count and its mean metrics, and return what to differentiate."""
        if not self:
            self._divisor = _one_if_zero(_mean_over_ranks(count))
        self.add(_weighted_sums(loss, count, metrics))
        return loss / self._divisor

    def finish(self, micro_batches: int) -> tuple[dict[str, Tensor], Tensor]:
        """The mean loss and metrics, and the factor for a gradient that Lightning has divided by `micro_batches`."""
        totals = self.over_ranks()
        count = _one_if_zero(totals.pop("_count"))
        means = {name: total / count for name, total in totals.items()}
        return means | self.means(), micro_batches * self._divisor / count


class Gradients:
    """The gradients of an optimiser's parameters, whether they are whole or sharded as DTensors."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._by_mesh: dict[Any, list[Any]] = defaultdict(list)
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._by_mesh[getattr(parameter.grad, "device_mesh", None)].append(parameter.grad)

    def norm(self) -> Tensor:
        norms: list[Tensor] = []
        for mesh, gradients in self._by_mesh.items():
            if gradients[0].dtype.itemsize < 4:
                # A sum of squares in 16 bits overflows. In torch 2.14, `_foreach_norm` takes no dtype for DTensors.
                parts = [torch.linalg.vector_norm(gradient, dtype=torch.float32) for gradient in gradients]
            else:
                parts = list(torch._foreach_norm(gradients))
            norm: Any = torch.linalg.vector_norm(torch.stack(parts))
            norms.append(norm if mesh is None else norm.full_tensor())
        if not norms:
            return torch.zeros(())
        return functools.reduce(torch.hypot, norms)

    def scale(self, factor: Tensor) -> None:
        for mesh, gradients in self._by_mesh.items():
            if mesh is not None:
                gradients = [gradient.to_local() for gradient in gradients]
            torch._foreach_mul_(gradients, factor.to(gradients[0].device))


def _weighted_sums(loss: Tensor, count: Tensor, metrics: Mapping[str, Tensor | Mean]) -> dict[str, Tensor | Mean]:
    """A batch's count, its summed loss, and its mean metrics as sums. A name with an underscore is not logged."""
    sums = {name: value if isinstance(value, Mean) else value * count for name, value in metrics.items()}
    return {"_count": count, "loss": loss} | sums


def _mean_over_ranks(values: Tensor) -> Tensor:
    """A mean and not a sum, so that ratios stay right where tensor parallelism gives several ranks one batch."""
    if not (dist.is_available() and dist.is_initialized()):
        return values
    values = values.clone()
    dist.all_reduce(values)
    return values / dist.get_world_size()


def _one_if_zero(count: Tensor) -> Tensor:
    return count + count.logical_not()  # `where` with a Python number takes longer.


def _count_right_answers(batch: Batch, predictions: Tensor) -> tuple[Tensor, Tensor]:
    """The number of examples that have an answer, and of those in which each of its tokens is the likeliest."""
    starts = torch.zeros_like(batch.targets, dtype=torch.bool) if batch.positions is None else batch.positions == 0
    starts[:, 0] = True
    example = starts.flatten().cumsum(0) - 1

    def in_each_example(flags: Tensor) -> Tensor:
        return torch.zeros_like(example).index_add_(0, example, flags.flatten().long()) > 0

    scored = batch.targets != IGNORE
    answered = in_each_example(scored)
    wrong = in_each_example(scored & (predictions != batch.targets))
    return answered.sum(), (answered & ~wrong).sum()
