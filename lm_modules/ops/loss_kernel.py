"""`loss.to_gradient` in Triton, for CUDA. It reads each logit twice and writes it once, and copies none to float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK, WARPS = 4096, 8


@triton.jit
def kernel(
    logits: tl.tensor, targets: tl.tensor, losses: tl.tensor, size: tl.tensor, penalty: tl.tensor, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    own, target = logits + row * size, tl.load(targets + row)
    top, weight, wanted = tl.full((), float("-inf"), tl.float32), tl.zeros((), tl.float32), tl.zeros((), tl.float32)
    likeliest = tl.zeros((), tl.int32)
    for start in range(0, size, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        x = tl.load(own + ids, ids < size, float("-inf")).to(tl.float32)
        best, place = tl.max(x, 0, return_indices=True)
        likeliest = tl.where(best > top, start + place, likeliest)
        best = tl.maximum(best, top)
        weight = weight * tl.exp(top - best) + tl.sum(tl.exp(x - best), 0)
        wanted += tl.sum(tl.where(ids == target, x, 0.0), 0)
        top = best
    # torch would stop at a target beyond the vocabulary. A kernel can only make the loss say so.
    tl.store(losses + row, tl.where((target >= 0) & (target < size), tl.log(weight) + (top - wanted), float("nan")))
    for start in range(0, size, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        p = tl.exp(tl.load(own + ids, ids < size, float("-inf")).to(tl.float32) - top) / weight
        gradient = tl.where(ids == target, p - 1, p) + tl.where(ids == likeliest, 2 * penalty * top, 0.0)
        tl.store(own + ids, gradient.to(logits.dtype.element_ty), ids < size)


def to_gradient(logits: Tensor, targets: Tensor, penalty: float) -> Tensor:
    losses = logits.new_empty(targets.shape, dtype=torch.float32)
    with torch.cuda.device_of(logits):
        kernel[(len(logits),)](logits, targets.contiguous(), losses, logits.shape[1], penalty, BLOCK, num_warps=WARPS)
    return losses
