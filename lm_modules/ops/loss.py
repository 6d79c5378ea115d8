"""The cross-entropy of a language model, with RWKV's logit penalty.

`cross_entropy` and `token_losses` are the naive versions, which take logits. The two `linear_` functions take the
head's input and weight instead, and hold only one chunk of logits at a time. A target of IGNORE is masked.
"""

import math
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from ..batch import IGNORE
from .linear import linear, matmul_into
from .numerics import TOLERANCE, Comparison, check_kernel, upcast

# The most logits in a chunk. Each chunk reads the whole head again, and an accelerator needs more work to be busy.
CPU_CHUNK, ACCELERATOR_CHUNK = 2**24, 2**28
_VOCAB_MULTIPLE = 64  # Tensor cores are much slower on a vocabulary that is no multiple of this, such as GPT-2's.

LossAndGradient = Callable[[Tensor, Tensor, float], Tensor]


class RowChanges(NamedTuple):
    """`values` [rows, C] that count as added to the rows `ids` of a frozen head, without a copy of the head."""

    ids: Tensor
    values: Tensor


def add_to_logits(logits: Tensor, hidden: Tensor, changes: RowChanges | None) -> Tensor:
    """Turn the frozen head's logits for `hidden` into those of the head with these changes."""
    if changes is None:
        return logits
    return logits.index_add(-1, changes.ids, F.linear(hidden, changes.values).to(logits.dtype))


def cross_entropy(logits: Tensor, targets: Tensor, penalty: float = 0.0) -> Tensor:
    """The sum of the cross-entropy over the targets that are not masked.

    The gradient also holds that of `penalty` × (the largest logit)² at those positions. The value does not.
    """
    logits, targets = upcast(logits.flatten(0, -2)), targets.flatten()
    loss = F.cross_entropy(logits, targets, ignore_index=IGNORE, reduction="sum")
    if penalty:
        extra = penalty * (logits.max(-1).values.square() * (targets != IGNORE)).sum()
        loss = loss + (extra - extra.detach())
    return loss


def token_losses(logits: Tensor, targets: Tensor) -> Tensor:
    """The cross-entropy at each target, and 0 at those that are masked."""
    losses = F.cross_entropy(upcast(logits.flatten(0, -2)), targets.flatten(), ignore_index=IGNORE, reduction="none")
    return losses.view(targets.shape)


def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, targets: Tensor, penalty: float = 0.0, changes: RowChanges | None = None
) -> Tensor:
    """`cross_entropy` of the logits `hidden @ weight.T`."""
    hidden, targets = hidden.flatten(0, -2), targets.flatten()
    rows = _chunk_rows(hidden, weight)

    def naive(hidden: Tensor, targets: Tensor) -> Tensor:
        return cross_entropy(add_to_logits(linear(hidden, weight), hidden, changes), targets, penalty)

    if rows >= len(hidden):
        return naive(hidden, targets)
    device_type, dtype = hidden.device.type, weight.dtype
    if torch.is_autocast_enabled(device_type):
        dtype = torch.get_autocast_dtype(device_type)
    if dtype == torch.float16:
        # Its gradients are in range only once the loss scale is in them, so they must wait for the backward pass.
        chunks = zip(hidden.split(rows), targets.split(rows), strict=True)
        return torch.stack([checkpoint(naive, *chunk, use_reentrant=False) for chunk in chunks]).sum()
    with torch.autocast(device_type, enabled=False):
        ids, values = changes or (None, None)
        return _FusedCrossEntropy.apply(hidden, weight, values, ids, targets, penalty, rows, dtype)


def linear_token_losses(
    hidden: Tensor, weight: Tensor, targets: Tensor, changes: RowChanges | None = None, scored: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """`token_losses` of the logits `hidden @ weight.T`, and, with gradients off, the likeliest token at each target.

    Only scored positions get logits, and the backward pass computes them again. `scored` is as in `scored_rows`.
    """
    hidden, scored_targets, scored = scored_rows(hidden, targets, scored)
    rows = _chunk_rows(hidden, weight)
    chunks = zip(hidden.split(rows), scored_targets.split(rows), strict=True)

    def naive(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        return token_losses(add_to_logits(linear(hidden, weight), hidden, changes), targets)

    def shaped_like_targets(parts: list[Tensor], where_masked: int) -> Tensor:
        values = torch.cat(parts)
        if scored is not None:
            values = values.new_full((targets.numel(),), where_masked).index_copy(0, scored, values)
        return values.view(targets.shape)

    losses, predictions = [], []
    if torch.is_grad_enabled():
        for inputs, wanted in chunks:
            losses.append(checkpoint(naive, inputs, weight, wanted, use_reentrant=False, determinism_check="none"))
        return shaped_like_targets(losses, 0), None
    for inputs, wanted in chunks:
        logits = add_to_logits(linear(inputs, weight), inputs, changes)
        losses.append(token_losses(logits, wanted))
        predictions.append(logits.argmax(-1))
    return shaped_like_targets(losses, 0), shaped_like_targets(predictions, IGNORE)


def scored_rows(hidden: Tensor, targets: Tensor, scored: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor | None]:
    """Drop the masked positions.

    Args:
        hidden: [..., C].
        targets: [...].
        scored: The flat indices of the targets that are not masked. Finding them here waits for an accelerator.

    Returns:
        The remaining features [rows, C] and targets [rows], and their flat indices, or None if none was dropped.
    """
    hidden, targets = hidden.flatten(0, -2), targets.flatten()
    if scored is None:
        scored = (targets != IGNORE).nonzero()[:, 0]
    if len(scored) == len(targets):
        return hidden, targets, None
    if not len(scored):  # One masked row still gives every weight its gradient, for which the other ranks wait.
        scored = scored.new_zeros(1)
    return hidden.index_select(0, scored), targets[scored], scored


def _chunk_rows(hidden: Tensor, weight: Tensor) -> int:
    """The number of tokens in a chunk, such that all chunks are about equal."""
    max_logits = CPU_CHUNK if hidden.is_cpu else ACCELERATOR_CHUNK
    max_rows = max(1, max_logits // len(weight))
    chunks = math.ceil(len(hidden) / max_rows)
    return math.ceil(len(hidden) / chunks)


def naive_loss_and_gradient(logits: Tensor, targets: Tensor, penalty: float) -> Tensor:
    """Return each row's loss, [rows, 1], for its target in [rows, 1], and overwrite `logits` with its gradient."""
    if penalty:
        top, argmax = logits.max(1, keepdim=True)
    log_p = upcast(logits)
    torch.log_softmax(log_p, 1, out=log_p)
    losses = -log_p.gather(1, targets)
    # The gradient is p, less 1 at the target. Subtracting after rounding p would lose that of a confident answer.
    torch.exp(log_p, out=logits).scatter_(1, targets, torch.expm1(-losses).to(logits.dtype))
    if penalty:
        logits.scatter_add_(1, argmax, 2 * penalty * top)
    return losses


@cache
def checked_kernel(device: torch.device, dtype: torch.dtype, vocab_size: int) -> LossAndGradient:
    """The Triton kernel if it agrees with `naive_loss_and_gradient` on this device, and otherwise that function."""

    def triton_kernel(logits: Tensor, targets: Tensor, penalty: float) -> Tensor:
        from . import loss_triton

        return loss_triton.loss_and_gradient(logits, targets, float(penalty))

    def compare() -> Comparison:
        logits = (3 * torch.randn(3, vocab_size, generator=torch.Generator().manual_seed(0))).to(device, dtype)
        exact = logits.double()
        targets = torch.tensor([[0], [vocab_size // 2], [vocab_size - 1]], device=device)
        return [triton_kernel(logits, targets, 0.1), logits], [naive_loss_and_gradient(exact, targets, 0.1), exact]

    if dtype in TOLERANCE and check_kernel("The loss's kernel", "triton", dtype, compare):
        return triton_kernel
    return naive_loss_and_gradient


def _can_use_triton(x: Tensor) -> bool:
    return x.is_cuda and not torch.compiler.is_compiling() and find_spec("triton") is not None


class _FusedCrossEntropy(torch.autograd.Function):
    """Takes each chunk's gradients in the forward pass, while its logits are at hand, so nothing is computed twice."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,  # [tokens, C]
        weight: Tensor,  # [vocabulary, C]
        values: Tensor | None,  # These two are the `RowChanges`.
        ids: Tensor,
        targets: Tensor,  # [tokens]
        penalty: float,
        rows: int,  # Of a chunk.
        dtype: torch.dtype,  # Of the matmuls.
    ) -> Tensor:
        is_scored = (targets != IGNORE)[:, None]
        targets = targets[:, None].where(is_scored, 0)
        hidden = hidden.to(dtype).where(is_scored, 0)  # So masked rows add nothing to `dweight`.
        weight = weight.to(dtype)
        vocab_size = len(weight)
        if dtype == torch.bfloat16 and vocab_size % _VOCAB_MULTIPLE:
            weight = F.pad(weight, (0, 0, 0, -vocab_size % _VOCAB_MULTIPLE))
        loss_and_gradient: LossAndGradient = naive_loss_and_gradient
        if _can_use_triton(hidden):
            loss_and_gradient = checked_kernel(hidden.device, dtype, len(weight))

        losses = upcast(hidden.new_empty(len(hidden), 1))
        dhidden = torch.empty_like(hidden) if ctx.needs_input_grad[0] else None
        dweight = losses.new_zeros(weight.shape) if ctx.needs_input_grad[1] else None
        dvalues = None
        if values is not None:
            values = values.to(dtype)
            dvalues = losses.new_zeros(values.shape)
        buffer = hidden.new_empty(rows, len(weight))

        for start in range(0, len(hidden), rows):
            chunk = slice(start, start + rows)
            inputs = hidden[chunk]
            logits = matmul_into(buffer[: len(inputs)], inputs, weight.T)
            logits[:, vocab_size:] = -torch.inf
            if values is not None:
                logits.index_add_(1, ids, inputs @ values.T)
            losses[chunk] = loss_and_gradient(logits, targets[chunk], penalty)
            dlogits = logits
            if dhidden is not None:
                matmul_into(dhidden[chunk], dlogits, weight)
            if dweight is not None:
                matmul_into(dweight, dlogits.T, inputs, add=True)
            if values is not None and dvalues is not None:
                dvalues += dlogits[:, ids].T @ inputs
                if dhidden is not None:
                    dhidden[chunk].addmm_(dlogits[:, ids], values)

        if dhidden is not None:
            dhidden = upcast(dhidden) * is_scored
        if dweight is not None:
            dweight = dweight[:vocab_size]
        ctx.save_for_backward(dhidden, dweight, dvalues)
        return losses.where(is_scored, 0).sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor | None, ...]:
        dhidden, dweight, dvalues = (None if grad is None else grad * dloss for grad in ctx.saved_tensors)
        return dhidden, dweight, dvalues, None, None, None, None, None
