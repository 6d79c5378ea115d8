"""The projection to logits, with the loss fused into it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...batch import IGNORE, current_context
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

# A loss in place of the cross-entropy: from hidden states [tokens, C], the head's weights and the targets [tokens], to
# each token's loss. A network that has to hold its logits passes those and None.
TokenLoss = Callable[[Tensor, HeadWeights | None, Tensor], Tensor]
PerToken = bool | TokenLoss


class Mean(NamedTuple):
    """A metric with a count of its own, such as a reward for each completion. Every rank must give the same."""

    total: float
    count: float  # type: ignore[assignment]


class Scores(NamedTuple):
    """The result on a batch with targets.

    Attributes:
        loss: Summed over what counts, not averaged. The training step divides by the count of the whole update.
        predictions: The likeliest token at each scored target, [batch, time]. Only when gradients are off.
        metrics: Further scalars to log, each a mean over what counts in this batch, or a `Mean`.
        count: How many things the loss is summed over. By default, the targets that are not masked.
    """

    loss: Tensor
    predictions: Tensor | None = None
    metrics: Mapping[str, Tensor | Mean] | None = None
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

    def forward(self, hidden: Tensor, targets: Tensor | None = None, per_token: PerToken = False) -> Any:
        changes = None if self.token_rows is None else self.token_rows()
        if targets is None:
            return add_to_logits(super().forward(hidden), hidden, changes)
        return self.score(hidden, HeadWeights(self.weight, changes), targets, per_token)

    def score(self, hidden: Tensor, weights: HeadWeights, targets: Tensor, per_token: PerToken) -> Scores:
        context = current_context()
        scored = context.scored if context.describes(targets) else None
        if callable(per_token):
            return _own_losses(per_token, hidden, weights, targets, scored)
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

    def forward(self, hidden: Tensor, targets: Tensor | None = None, per_token: PerToken = False) -> Any:
        if hidden.is_floating_point():
            return super().forward(hidden, targets, per_token)
        vectors = F.embedding(hidden, self.weight)
        if self.upcasts:
            vectors = vectors.float()
        if self.token_rows is None:
            return vectors
        return vectors + embed_changes(hidden, self.token_rows()).to(vectors.dtype)


def score_logits(logits: Tensor, targets: Tensor, per_token: PerToken, logit_penalty: float = 0.0) -> Scores:
    """The `Scores` that `Head` would give, for a network that has to hold all its logits."""
    if callable(per_token):
        return _own_losses(per_token, logits, None, targets, None)
    loss = token_losses(logits, targets) if per_token else cross_entropy(logits, targets, logit_penalty)
    return Scores(loss, None if torch.is_grad_enabled() else logits.argmax(-1))


def _own_losses(
    function: TokenLoss, hidden: Tensor, weights: HeadWeights | None, targets: Tensor, scored: Tensor | None
) -> Scores:
    """`function` at the scored targets, and 0 at the others. It may be given some that are masked, too."""
    rows, row_targets, scored = scored_rows(hidden, targets, scored)
    losses = function(rows, weights, row_targets).where(row_targets != IGNORE, 0)
    if scored is not None:
        losses = losses.new_zeros(targets.numel()).index_copy(0, scored, losses)
    return Scores(losses.view(targets.shape))
