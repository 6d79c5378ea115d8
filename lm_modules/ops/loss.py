"""The cross-entropy of a language model, with RWKV's logit penalty, and without ever holding all the logits."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from .reference import precise

IGNORE = -100  # A target that counts in no loss.

# The most logits in a chunk. Each chunk reads the whole head again, and an accelerator needs more work to be busy.
CPU_CHUNK, ACCELERATOR_CHUNK = 2**24, 2**28


def cross_entropy(logits: Tensor, targets: Tensor, penalty: float = 0.0) -> Tensor:
    """Sum the cross-entropy over the targets that are not masked.

    The gradient also holds that of `penalty` × (the largest logit)² at those positions. The value does not.
    """
    logits, targets = precise(logits.flatten(0, -2)), targets.flatten()
    loss = F.cross_entropy(logits, targets, ignore_index=IGNORE, reduction="sum")
    if penalty:
        extra = penalty * (logits.max(-1).values.square() * (targets != IGNORE)).sum()
        loss = loss + (extra - extra.detach())
    return loss


def linear_cross_entropy(hidden: Tensor, weight: Tensor, targets: Tensor, penalty: float = 0.0) -> Tensor:
    """`cross_entropy` of `hidden @ weight.T`, a chunk of positions at a time."""
    hidden, targets = hidden.flatten(0, -2), targets.flatten()
    rows = _chunk_rows(hidden, weight)

    def plain(hidden: Tensor, targets: Tensor) -> Tensor:
        return cross_entropy(F.linear(hidden, weight), targets, penalty)

    if rows >= len(hidden):
        return plain(hidden, targets)
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    if dtype == torch.float16:
        # Its gradients are in range only once the loss scale is in them, so they must wait for the backward pass.
        chunks = zip(hidden.split(rows), targets.split(rows), strict=True)
        return torch.stack([checkpoint(plain, *chunk, use_reentrant=False) for chunk in chunks]).sum()
    with torch.autocast(device, enabled=False):
        return _ChunkedLoss.apply(hidden, weight, targets, penalty, rows, dtype)


def linear_scores(hidden: Tensor, weight: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """For evaluation: the summed cross-entropy, and the likeliest token at each position."""
    hidden = hidden.flatten(0, -2)
    rows = _chunk_rows(hidden, weight)
    losses, predictions = [], []
    for inputs, wanted in zip(hidden.split(rows), targets.flatten().split(rows), strict=True):
        logits = F.linear(inputs, weight)
        losses.append(cross_entropy(logits, wanted))
        predictions.append(logits.argmax(-1))
    return torch.stack(losses).sum(), torch.cat(predictions).view(targets.shape)


def _chunk_rows(hidden: Tensor, weight: Tensor) -> int:
    """The positions in a chunk, such that all chunks are about equal."""
    most = max(1, (CPU_CHUNK if hidden.is_cpu else ACCELERATOR_CHUNK) // len(weight))
    return math.ceil(len(hidden) / math.ceil(len(hidden) / most))


class _ChunkedLoss(torch.autograd.Function):
    """Takes each chunk's gradients while its logits are at hand, so nothing is computed twice."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, penalty: float, rows: int, dtype: torch.dtype
    ) -> Tensor:
        counted = (targets != IGNORE)[:, None]
        targets = targets[:, None].where(counted, 0)
        hidden, weight = hidden.to(dtype).where(counted, 0), weight.to(dtype)  # Masked rows add nothing to `dweight`.
        losses = precise(hidden.new_empty(len(hidden), 1))
        dhidden = torch.empty_like(hidden) if ctx.needs_input_grad[0] else None
        dweight = losses.new_zeros(weight.shape) if ctx.needs_input_grad[1] else None
        buffer = hidden.new_empty(rows, len(weight))

        for start in range(0, len(hidden), rows):
            chunk = slice(start, start + rows)
            inputs, wanted = hidden[chunk], targets[chunk]
            logits = torch.mm(inputs, weight.T, out=buffer[: len(inputs)])
            if penalty:
                top, likeliest = logits.max(1, keepdim=True)
            log_p = precise(logits)
            torch.log_softmax(log_p, 1, out=log_p)
            losses[chunk] = -log_p.gather(1, wanted)
            # The gradient is p, less 1 at the target. Subtracting after rounding p would lose a confident answer's.
            dlogits = torch.exp(log_p, out=logits).scatter_(1, wanted, torch.expm1(-losses[chunk]).to(dtype))
            if penalty:
                dlogits.scatter_add_(1, likeliest, 2 * penalty * top)
            if dhidden is not None:
                torch.mm(dlogits, weight, out=dhidden[chunk])
            if dweight is not None and dweight.dtype == dtype:
                dweight.addmm_(dlogits.T, inputs)
            elif dweight is not None:
                dweight += dlogits.T @ inputs

        ctx.save_for_backward(None if dhidden is None else precise(dhidden) * counted, dweight)
        return losses.where(counted, 0).sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if grad is None else grad * dloss for grad in ctx.saved_tensors), None, None, None, None
