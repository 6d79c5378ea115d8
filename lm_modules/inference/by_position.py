"""The loss at each distance from a document's start, which shows whether a model uses a long context."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor, nn

from ..batch import IGNORE
from ..errors import UserError
from ..models.module import LanguageModel
from ..models.network import Scores
from ..models.rwkv.network import RWKVNetwork

_SPANS = 40  # Span n ends at 2ⁿ tokens of context, and starts after the one before.


def read_any_length(model: LanguageModel, chunk_len: int) -> None:
    """Have an RWKV carry its state through rows of any length, `chunk_len` tokens at a time unless it has its own."""
    if not isinstance(model.network, RWKVNetwork):
        raise UserError(
            f"Only RWKV has a state to carry through whole documents, and this is a {type(model).__name__}. "
            "For longer windows, raise --data.ctx_len."
        )
    model.network.chunk_len = model.network.chunk_len or chunk_len


class Span(NamedTuple):
    """The `tokens` targets that had from `first` to `last` tokens of context, and their mean loss."""

    first: int
    last: int
    tokens: int
    loss: float


class LossByPosition(Callback):
    """Sorts the targets of each validation or test by the length of their context, in the same pass.

    Attributes:
        spans: The last pass's result over all ranks, in spans that double in length. Those with no target are left out.
    """

    def __init__(self) -> None:
        self.spans: list[Span] = []

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not (isinstance(pl_module, LanguageModel) and pl_module.reports_likelihood):
            raise UserError(f"The loss by position is the cross-entropy, and {type(pl_module).__name__} has another.")
        self._sums = torch.zeros(2, _SPANS, dtype=torch.float64, device="cpu")  # Targets, and their losses.

    def on_validation_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        network = pl_module.get_submodule("network")
        self._hooks = [
            network.register_forward_pre_hook(self._ask_for_each_token, with_kwargs=True),
            network.register_forward_hook(self._tally, with_kwargs=True),
        ]

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        for hook in self._hooks:
            hook.remove()

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        sums = self._sums
        if layout := trainer.distributed_sampler_kwargs:  # Under tensor parallelism, several ranks share a batch.
            sums = trainer.strategy.reduce(sums.to(pl_module.device), reduce_op="mean") * layout["num_replicas"]
        self.spans = [
            Span(2**index // 2 + 1, 2**index, round(count), total / count)
            for index, (count, total) in enumerate(sums.T.tolist())
            if count
        ]

    on_test_epoch_start, on_test_epoch_end = on_validation_epoch_start, on_validation_epoch_end
    on_test_batch_start, on_test_batch_end = on_validation_batch_start, on_validation_batch_end

    def _ask_for_each_token(self, network: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        return args, kwargs | {"per_token": True}

    def _tally(self, network: nn.Module, args: Any, kwargs: dict[str, Any], scores: Scores) -> Scores:
        targets: Tensor = args[1].cpu()
        positions = kwargs.get("positions")
        positions = torch.arange(targets.shape[1]).expand_as(targets) if positions is None else positions.cpu()
        scored = targets != IGNORE
        spans = torch.bucketize(positions[scored] + 1, 2 ** torch.arange(_SPANS))
        losses = scores.loss.cpu().double()[scored]
        self._sums.index_add_(1, spans, torch.stack([torch.ones_like(losses), losses]))
        return scores._replace(loss=scores.loss.sum())

    def table(self) -> str:
        rows = [("Tokens of context", "Targets", "Loss")]
        for first, last, tokens, loss in self.spans:
            rows.append((f"{last:,}" if first == last else f"{first:,} to {last:,}", f"{tokens:,}", f"{loss:.4f}"))
        return "\n".join(f"{context:>20}{tokens:>14}{loss:>9}" for context, tokens, loss in rows)

    def plot(self, path: str | Path, trained_at: int | None = None) -> None:
        """Draw the spans, with a line at the context length that the model was `trained_at`."""
        from matplotlib.figure import Figure  # It needs no display, and leaves the state of pyplot alone.

        figure = Figure(figsize=(8, 5.5), dpi=110, layout="constrained")
        losses, counts = figure.subplots(2, 1, sharex=True, height_ratios=[3, 1])
        ends = [span.last for span in self.spans]
        losses.plot(ends, [span.loss for span in self.spans], marker="o")
        counts.plot(ends, [span.tokens for span in self.spans], marker=".", color="C7")
        losses.set(ylabel="loss")
        counts.set(ylabel="targets", yscale="log", xlabel="tokens of context (each point ends a span)")
        counts.set_xscale("log", base=2)
        counts.xaxis.set_major_formatter("{x:,.0f}")
        if trained_at:
            losses.axvline(trained_at, color="C1", linestyle="--", label=f"ctx_len {trained_at:,}")
            losses.legend()
        for axes in (losses, counts):
            axes.grid(True, alpha=0.3)
        try:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            figure.savefig(path)
        except (OSError, ValueError) as error:  # The latter for an ending that names no kind of picture.
            raise UserError(f"The plot cannot be written to {path}: {error}.") from error
