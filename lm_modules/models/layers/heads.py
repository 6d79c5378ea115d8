"""The projection to logits, with the loss fused into it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...batch import current_context
from ...ops.linear import Linear
from ...ops.loss import (
    HeadWeights,
    RowChanges,
    add_to_logits,
    cross_entropy,
    linear_cross_entropy,
    linear_token_losses,
    scored_rows,
    token_losses,
)


class Scores(NamedTuple):
    """The result on a batch with targets.

    Attributes:
        loss: Summed over what counts, not averaged. The training step divides by the count of the whole update.
        predictions: The likeliest token at each scored target, [batch, time]. Only when gradients are off.
        metrics: Further scalars to log, each a mean over what counts in this batch.
        count: How many things the loss is summed over. By default, the targets that are not masked.
    """

    loss: Tensor
    predictions: Tensor | None = None
    metrics: dict[str, Tensor] | None = None
    count: Tensor | int | None = None  # type: ignore[assignment]


class TokenRows(nn.Module):
    """Trains the rows `ids` of a frozen embedding or head, by a change that starts at zero and is added to them.

    Adam moves every weight by about the learning rate, whatever its size. The frozen `scale` makes that step
    proportional to the matrix's own values, which differ tenfold between models.
    """

    ids: Tensor

    def __init__(self, ids: Sequence[int], width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(len(ids), width))
        self.scale = nn.Parameter(torch.empty(1), requires_grad=False)
        self.register_buffer("ids", torch.tensor(ids, device="cpu"), persistent=False)
        self.strength = 1.0

    def set_strength(self, strength: float) -> None:
        """0 gives the frozen matrix, as `lora.without_adapters` needs."""
        self.strength = strength

    def forward(self) -> RowChanges:
        return RowChanges(self.ids, self.weight * self.scale * self.strength)


def embed_changes(tokens: Tensor, changes: RowChanges) -> Tensor:
    """What trained rows add to each token's embedding."""
    is_token = tokens[..., None] == changes.ids
    return F.linear(is_token.to(changes.values.dtype), changes.values.T)


class Head(Linear):
    """The projection to logits. Given targets, it returns `Scores` and never holds all the logits.

    The loss is computed in `forward` because sharding engines gather a weight only while its module runs.
    """

    def __init__(self, n_embd: int, vocab_size: int, logit_penalty: float = 0.0) -> None:
        super().__init__(n_embd, vocab_size, bias=False)
        self.logit_penalty = logit_penalty
        self.token_rows: TokenRows | None = None

    def forward(self, hidden: Tensor, targets: Tensor | None = None, per_token: bool = False) -> Any:
        changes = None if self.token_rows is None else self.token_rows()
        if targets is None:
            return add_to_logits(super().forward(hidden), hidden, changes)
        return self.score(hidden, HeadWeights(self.weight, changes), targets, per_token)

    def score(self, hidden: Tensor, weights: HeadWeights, targets: Tensor, per_token: bool) -> Scores:
        context = current_context()
        scored = context.scored if context.describes(targets) else None
        if per_token or not torch.is_grad_enabled():
            losses, predictions = linear_token_losses(hidden, weights, targets, scored)
            return Scores(losses if per_token else losses.sum(), predictions)
        if not torch.compiler.is_compiling():  # Masked targets need no logits.
            hidden, targets, _ = scored_rows(hidden, targets, scored)
        return Scores(linear_cross_entropy(hidden, weights, targets, self.logit_penalty))


class TiedHead(Head):
    """One matrix as both embedding and head: token ids are looked up in it, and hidden states are projected by it.

    Two modules that share a parameter come untied on the meta device and in some sharding engines. One owner cannot.
    """

    upcasts = False  # Whether it gives float32 vectors from a matrix that is held in 16 bits.

    def forward(self, hidden: Tensor, targets: Tensor | None = None, per_token: bool = False) -> Any:
        if hidden.is_floating_point():
            return super().forward(hidden, targets, per_token)
        vectors = F.embedding(hidden, self.weight)
        if self.upcasts:
            vectors = vectors.float()
        if self.token_rows is None:
            return vectors
        return vectors + embed_changes(hidden, self.token_rows()).to(vectors.dtype)


def score_logits(logits: Tensor, targets: Tensor, per_token: bool, logit_penalty: float = 0.0) -> Scores:
    """The `Scores` that `Head` would give, for a network that has to hold all its logits."""
    loss = token_losses(logits, targets) if per_token else cross_entropy(logits, targets, logit_penalty)
    return Scores(loss, None if torch.is_grad_enabled() else logits.argmax(-1))
