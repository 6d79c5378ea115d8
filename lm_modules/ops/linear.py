"""Matmuls with a weight, through the faster of torch's two CPU libraries.

torch sends float32 matmuls to MKL. Where that is slow, these functions call oneDNN, which torch also ships.
Everywhere else they are `F.linear` and `@`.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from . import cpu

# In multiplications. Below these, oneDNN's slower call costs more than it saves. MKL gives a single row one thread.
_MIN_WORK, _MIN_WORK_FOR_ONE_ROW = 2**23, 2**18


class Linear(nn.Linear):
    """`nn.Linear` on `linear`."""

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, for a weight [outputs, inputs]."""
    if _suits_onednn(x, weight):
        return _OneDNNLinear.apply(x, weight, bias)
    return F.linear(x, weight, bias)


def matmul(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight`, for a weight [inputs, outputs]."""
    if _suits_onednn(x, weight):
        return _OneDNNLinear.apply(x, weight.T, None)
    return x @ weight


def matmul_into(out: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Write `a @ b` to `out`, without a gradient, and return `out`."""
    if _suits_onednn(a, b):
        return out.copy_(_onednn_linear(a, b.T))
    return torch.mm(a, b, out=out)


def add_matmul(total: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Add `a @ b` to `total`, which may have a more precise dtype, without a gradient, and return `total`."""
    if _suits_onednn(a, b):
        return total.add_(_onednn_linear(a, b.T))
    if total.dtype == a.dtype:
        return total.addmm_(a, b)
    return total.add_(a @ b)


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    if not (cpu.supports(x, weight) and cpu.mkl_is_slow()) or torch.is_autocast_enabled("cpu"):
        return False
    if x.dtype != torch.float32 or weight.dtype != torch.float32:
        return False
    rows = x.numel() // x.shape[-1]
    return rows * weight.numel() >= (_MIN_WORK_FOR_ONE_ROW if rows == 1 else _MIN_WORK)


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` without a gradient. The op is private to torch, whose compiler calls it. It copies a strided `x`."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class _OneDNNLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        needs_dweight = ctx.needs_input_grad[1]
        ctx.save_for_backward(x if needs_dweight else None, weight)
        return _onednn_linear(x, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_dx, needs_dweight, needs_dbias = ctx.needs_input_grad
        dy_rows = dy.reshape(-1, dy.shape[-1]).contiguous()
        dx = _onednn_linear(dy, weight.T) if needs_dx else None
        dweight = _onednn_linear(dy_rows.T, x.reshape(len(dy_rows), -1).contiguous().T) if needs_dweight else None
        dbias = dy_rows.sum(0) if needs_dbias else None
        return dx, dweight, dbias
