"""The loss at each distance from a document's start, which shows whether a model uses a long context."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import nn

from ..batch import IGNORE, Batch
from ..errors import UserError
from ..models.module import LanguageModel
from ..models.network import Scores

_SPAN_COUNT = 40  # Span n holds the context lengths above 2ⁿ⁻¹, up to 2ⁿ.


def read_any_length(model: LanguageModel, chunk_len: int) -> None:
    """Let a recurrent model score rows of any length, in chunks of `chunk_len` tokens unless it has its own size."""
    if not model.network.takes_chunks:
        raise UserError(
            f"Only RWKV and Qwen35 have a state to carry through whole documents, and this is a "
            f"{type(model).__name__}. For longer windows, raise --data.ctx_len."
        )
    model.network.chunk_len = model.network.chunk_len or chunk_len


class Span(NamedTuple):
    """The targets within a range of context lengths."""

    first: int  # The shortest context.
    last: int  # The longest.
    tokens: int  # The number of targets.
    loss: float  # Their mean loss.


class LossByPosition(Callback):
    """Break the loss of each validation or test down by the length of a target's context, with no extra forward pass.

    Attributes:
        spans: The latest result over all ranks, in spans that double in length. Those with no target are left out.
    """

    def __init__(self) -> None:
        self.spans: list[Span] = []

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not (isinstance(pl_module, LanguageModel) and pl_module.reports_likelihood):
            raise UserError(f"The loss by position is the cross-entropy, and {type(pl_module).__name__} has another.")
        self._sums = torch.zeros(_SPAN_COUNT, 2, dtype=torch.float64, device="cpu")  # Each span's count and loss.

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, *_: Any, **__: Any
    ) -> None:
        """Hook the network, so that it gives the loss of each token, and the step still gets their sum."""

        def ask_for_each_token(network: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
            return args, kwargs | {"per_token": True}

        def record_and_sum(network: nn.Module, args: Any, scores: Scores) -> Scores:
            self._record(Batch.of(batch), scores.loss)
            return scores._replace(loss=scores.loss.sum())

        network = pl_module.get_submodule("network")
        self._hooks = [
            network.register_forward_pre_hook(ask_for_each_token, with_kwargs=True),
            network.register_forward_hook(record_and_sum),
        ]

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        for hook in self._hooks:
            hook.remove()

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        sums = self._sums
        layout = trainer.distributed_sampler_kwargs
        if layout:  # A plain sum would count a batch twice where tensor-parallel ranks share it.
            sums = trainer.strategy.reduce(sums.to(pl_module.device), reduce_op="mean") * layout["num_replicas"]
        self.spans = []
        for index, (count, total_loss) in enumerate(sums.tolist()):
            if count:
                last = 2**index
                self.spans.append(Span(last // 2 + 1, last, round(count), total_loss / count))

    on_test_epoch_start = on_validation_epoch_start
    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end

    def _record(self, batch: Batch, token_losses: torch.Tensor) -> None:
        scored = batch.targets.cpu() != IGNORE
        position_ids = batch.positions
        if position_ids is None:
            position_ids = torch.arange(scored.shape[1]).expand_as(scored)
        context_lengths = position_ids.cpu()[scored] + 1
        span_indices = torch.bucketize(context_lengths, 2 ** torch.arange(_SPAN_COUNT))
        losses = token_losses.cpu().double()[scored]
        self._sums.index_add_(0, span_indices, torch.stack([torch.ones_like(losses), losses], dim=1))

    def table(self) -> str:
        """The spans as lines of text."""
        rows = [("Tokens of context", "Targets", "Loss")]
        for span in self.spans:
            lengths = f"{span.last:,}"
            if span.first < span.last:
                lengths = f"{span.first:,} to {span.last:,}"
            rows.append((lengths, f"{span.tokens:,}", f"{span.loss:.4f}"))
        return "\n".join(f"{lengths:>20}{tokens:>14}{loss:>9}" for lengths, tokens, loss in rows)

    def plot(self, path: str | Path, trained_at: int | None = None) -> None:
        """Plot the spans, with a line at the sequence length that the model was `trained_at`."""
        from matplotlib.figure import Figure  # It needs no display, and leaves the state of pyplot alone.

        figure = Figure(figsize=(8, 5.5), dpi=110, layout="constrained")
        loss_axes, count_axes = figure.subplots(2, 1, sharex=True, height_ratios=[3, 1])
        ends = [span.last for span in self.spans]
        loss_axes.plot(ends, [span.loss for span in self.spans], marker="o")
        count_axes.plot(ends, [span.tokens for span in self.spans], marker=".", color="C7")
        loss_axes.set(ylabel="loss")
        count_axes.set(ylabel="targets", yscale="log", xlabel="tokens of context (each point ends a span)")
        count_axes.set_xscale("log", base=2)
        count_axes.xaxis.set_major_formatter("{x:,.0f}")
        if trained_at:
            loss_axes.axvline(trained_at, color="C1", linestyle="--", label=f"ctx_len {trained_at:,}")
            loss_axes.legend()
        for axes in (loss_axes, count_axes):
            axes.grid(True, alpha=0.3)
        try:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            figure.savefig(path)
        except (OSError, ValueError) as error:  # The latter for a suffix that names no image format.
            raise UserError(f"The plot cannot be written to {path}: {error}.") from error
