"""A frozen projection and its LoRA adapter as one op, with a backward pass of its own.

Its naive version is `F.linear(x, weight, bias) + F.linear(F.linear(x, down), up) * scale`. Here the matmuls themselves
scale and add, so no pass over a wide tensor is spent on either.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from .cuda import to_compute_type


def lora_linear(x: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, scale: float) -> Tensor:
    """For `down` [rank, inputs] and `up` [outputs, rank]. `weight` and `bias` get no gradient."""
    rows = to_compute_type(x).reshape(-1, x.shape[-1])
    return _LoRALinear.apply(rows, weight, bias, down, up, scale).view(*x.shape[:-1], -1)


class _LoRALinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, scale: float
    ) -> Tensor:
        weight, down, up = to_compute_type(weight), down.to(x.dtype), up.to(x.dtype)
        low = x @ down.T
        ctx.save_for_backward(x, weight, down, up, low)
        ctx.scale = scale
        return F.linear(x, weight, bias).addmm_(low, up.T, alpha=scale)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, down, up, low = ctx.saved_tensors
        # With beta 0, the first argument gives only the shape.
        dlow = torch.addmm(low, dy, up, beta=0, alpha=ctx.scale)
        dup = torch.addmm(up, dy.T, low, beta=0, alpha=ctx.scale)
        dx = (dy @ weight).addmm_(dlow, down) if ctx.needs_input_grad[0] else None
        return dx, None, None, dlow.T @ x, dup, None
