"""The cross-entropy of a language model, with RWKV's logit penalty."""

import torch.nn.functional as F
from torch import Tensor

IGNORE = -100  # A target that counts in no loss.


def cross_entropy(logits: Tensor, targets: Tensor, penalty: float = 0.0) -> Tensor:
    """Sum the cross-entropy over the targets that are not masked.

    The gradient also holds that of `penalty` × (the largest logit)² at those positions. The value does not.
    """
    logits, targets = logits.flatten(0, -2).float(), targets.flatten()
    loss = F.cross_entropy(logits, targets, ignore_index=IGNORE, reduction="sum")
    if penalty:
        extra = penalty * (logits.max(-1).values.square() * (targets != IGNORE)).sum()
        loss = loss + (extra - extra.detach())
    return loss


def linear_cross_entropy(hidden: Tensor, weight: Tensor, targets: Tensor, penalty: float = 0.0) -> Tensor:
    """`cross_entropy` of `hidden @ weight.T`."""
    return cross_entropy(F.linear(hidden, weight), targets, penalty)


def linear_scores(hidden: Tensor, weight: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """For evaluation: the summed cross-entropy, and the likeliest token at each position."""
    logits = F.linear(hidden, weight)
    return cross_entropy(logits, targets), logits.argmax(-1)
