"""Products with a weight, on the fastest kernel that a CPU has for them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from . import cpu

# Multiplications. Below these, torch's quicker call wins. A single row is bound by memory, and MKL gives it one thread.
_LEAST, _LEAST_FOR_A_ROW = 2**21, 2**15


def _suits(rows: int, x: Tensor, weight: Tensor) -> bool:
    return (
        cpu.takes(x, weight)
        and cpu.outruns_mkl()
        and rows * weight.numel() >= (_LEAST_FOR_A_ROW if rows == 1 else _LEAST)
        and x.dtype is weight.dtype is torch.float32
        and weight.is_contiguous()
        and not torch.is_autocast_enabled("cpu")
    )


@functools.cache
def _kernel() -> Callable[..., Tensor]:
    from .cpu.product import product

    return product


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, outputs_first: bool) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        ctx.outputs_first = outputs_first
        out = None if bias is None else x.new_empty((*x.shape[:-1], len(bias))).copy_(bias)
        return _kernel()(x, weight, transpose_b=outputs_first, out=out, add=bias is not None)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (needs_x, needs_weight, needs_bias, _) = ctx.saved_tensors, ctx.needs_input_grad
        dy, dx, dweight = dy.contiguous(), None, None
        if needs_x:
            dx = _kernel()(dy, weight, transpose_b=not ctx.outputs_first)
        if needs_weight:
            dweight = _kernel()(*((dy, x) if ctx.outputs_first else (x, dy)), transpose_a=True)
        return dx, dweight, dy.view(-1, dy.shape[-1]).sum(0) if needs_bias else None, None


_apply = cpu.applied(_Linear)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, for a weight [outputs, inputs]."""
    if _suits(x.numel() // x.shape[-1], x, weight):
        return _apply(x.contiguous(), weight, bias, True)
    return F.linear(x, weight, bias)


def times(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight`, for a weight [inputs, outputs]."""
    if _suits(x.numel() // x.shape[-1], x, weight):
        return _apply(x.contiguous(), weight, None, False)
    return x @ weight


def product(a: Tensor, b: Tensor, out: Tensor, add: bool = False) -> Tensor:
    """Write `a @ b` to `out`, or add it there, without a gradient. A sum may be of a more precise type."""
    turned = not a.is_contiguous(), not b.is_contiguous()
    stored = a.T if turned[0] else a, b.T if turned[1] else b
    if _suits(len(a), *stored) and stored[0].is_contiguous() and out.is_contiguous():
        return _kernel()(*stored, *turned, out=out, add=add)
    if not add:
        return torch.mm(a, b, out=out)
    return out.addmm_(a, b) if out.dtype == a.dtype else out.add_(a @ b)


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)
