"""`loss.naive_loss_and_gradient` in Triton, for CUDA. It reads each logit twice and writes it once, with no copy."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK, WARPS = 4096, 8


@triton.jit
def kernel(
    logits: tl.tensor,
    targets: tl.tensor,
    scales: tl.tensor,
    losses: tl.tensor,
    size: tl.tensor,
    penalty: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """One program takes one row of logits [rows, size], BLOCK ids at a time. The other tensors are [rows, 1]."""
    row = tl.program_id(0).to(tl.int64)
    row_logits = logits + row * size
    target = tl.load(targets + row)

    # An online softmax: `top` is the largest logit so far, and `total` the sum of exp(logit - top).
    top = tl.full((), float("-inf"), tl.float32)
    total = tl.zeros((), tl.float32)
    target_logit = tl.zeros((), tl.float32)
    argmax = tl.zeros((), tl.int32)
    for start in range(0, size, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        x = tl.load(row_logits + ids, ids < size, float("-inf")).to(tl.float32)
        best, place = tl.max(x, 0, return_indices=True)
        argmax = tl.where(best > top, start + place, argmax)
        best = tl.maximum(best, top)
        total = total * tl.exp(top - best) + tl.sum(tl.exp(x - best), 0)
        target_logit += tl.sum(tl.where(ids == target, x, 0.0), 0)
        top = best
    # torch would raise at a target beyond the vocabulary. A kernel can only make the loss NaN.
    in_range = (target >= 0) & (target < size)
    tl.store(losses + row, tl.where(in_range, tl.log(total) + (top - target_logit), float("nan")))

    scale = tl.load(scales + row)
    for start in range(0, size, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        p = tl.exp(tl.load(row_logits + ids, ids < size, float("-inf")).to(tl.float32) - top) / total
        gradient = tl.where(ids == target, p - 1, p) + tl.where(ids == argmax, 2 * penalty * top, 0.0)
        tl.store(row_logits + ids, (gradient * scale).to(logits.dtype.element_ty), ids < size)


@torch.library.custom_op("lm_modules::loss_and_gradient", mutates_args=["logits"])
def loss_and_gradient(logits: Tensor, targets: Tensor, penalty: float, scales: Tensor | None) -> Tensor:
    """Return each row's loss, [rows, 1], and overwrite `logits` with its gradient times the row's scale."""
    losses = _empty_losses(logits)
    scales = torch.ones_like(losses) if scales is None else scales.float().contiguous()
    arguments = logits, targets.contiguous(), scales, losses, logits.shape[1], penalty, BLOCK
    with torch.cuda.device_of(logits):
        kernel[(len(logits),)](*arguments, num_warps=WARPS)
    return losses


@loss_and_gradient.register_fake
def _empty_losses(logits: Tensor, *_: object) -> Tensor:
    return logits.new_empty((len(logits), 1), dtype=torch.float32)
