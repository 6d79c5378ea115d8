"""Matmuls with a weight.

torch sends float32 matmuls on a CPU to MKL. Where that is slow, these functions call our own kernel. Everywhere else
they are `F.linear` and `@`.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from . import cpu

# In multiplications. Below these, our slower call costs more than it saves. MKL gives a single row only one thread.
_MIN_WORK, _MIN_WORK_FOR_ONE_ROW = 2**21, 2**15
_MOST_DECODED_ROWS, _MIN_DECODED_WEIGHT = 64, 2**16


class Linear(nn.Linear):
    """`nn.Linear` on `linear`."""

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, for a weight [outputs, inputs]."""
    if _suits_decoding_kernel(x, weight):
        y = _cpu_kernels().decoding_linear(x.contiguous(), weight)
        return y if bias is None else y.add_(bias)
    if _suits_cpu_kernel(x.numel() // x.shape[-1], x, weight):
        return _cpu_linear(x.contiguous(), weight, bias, True)
    return F.linear(x, weight, bias)


def matmul(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight`, for a weight [inputs, outputs]."""
    if _suits_cpu_kernel(x.numel() // x.shape[-1], x, weight):
        return _cpu_linear(x.contiguous(), weight, None, False)
    return x @ weight


def stacked_matmul(x: Tensor, weights: Tensor) -> Tensor:
    """Several small products as one: [J, rows, outputs], from x [rows, J, inputs] and weights [J, inputs, outputs]."""
    if _suits_cpu_kernel(len(x), x, weights) and weights.shape[1] % cpu.LANES == weights.shape[2] % cpu.LANES == 0:
        from .cpu.matmul import stacked_matmul

        return stacked_matmul(x, weights)
    return x.transpose(0, 1) @ weights


def matmul_into(out: Tensor, a: Tensor, b: Tensor, add: bool = False) -> Tensor:
    """Write `a @ b` to `out`, without a gradient, or add it to an `out` that may have a more precise dtype."""
    transpose_a, transpose_b = not a.is_contiguous(), not b.is_contiguous()
    stored_a = a.T if transpose_a else a
    stored_b = b.T if transpose_b else b
    if _suits_cpu_kernel(len(a), stored_a, stored_b) and stored_a.is_contiguous() and out.is_contiguous():
        return _cpu_kernels().matmul(stored_a, stored_b, transpose_a, transpose_b, out, add)
    if not add:
        return torch.mm(a, b, out=out)
    if out.dtype == a.dtype:
        return out.addmm_(a, b)
    return out.add_(a @ b)


def _is_float32_product(x: Tensor, weight: Tensor) -> bool:
    """Whether it is computed in float32 on a contiguous weight, as all the kernels need."""
    is_float32 = x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return is_float32 and weight.is_contiguous()


def _suits_cpu_kernel(rows: int, x: Tensor, weight: Tensor) -> bool:
    if not (cpu.supports(x, weight) and cpu.mkl_is_slow() and _is_float32_product(x, weight)):
        return False
    return rows * weight.numel() >= (_MIN_WORK_FOR_ONE_ROW if rows == 1 else _MIN_WORK)


def _suits_decoding_kernel(x: Tensor, weight: Tensor) -> bool:
    """On any AMD processor, MKL is slow for the few rows of a decoding step, and packing does not repay them."""
    if torch.is_grad_enabled() or not (cpu.supports(x, weight) and cpu.has_mkl_on_amd()):
        return False
    width = x.shape[-1]
    is_large = weight.numel() >= _MIN_DECODED_WEIGHT and width % cpu.LANES == 0
    return is_large and 0 < x.numel() <= _MOST_DECODED_ROWS * width and _is_float32_product(x, weight)


@functools.cache
def _cpu_kernels() -> Any:
    """The kernels' module, imported on first use. An import statement in each call would slow decoding down."""
    from .cpu import matmul

    return matmul


class _CPULinear(torch.autograd.Function):
    """`outputs_first` says whether the weight is [outputs, inputs], or [inputs, outputs]."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, outputs_first: bool) -> Tensor:
        needs_dweight = ctx.needs_input_grad[1]
        ctx.save_for_backward(x if needs_dweight else None, weight)
        ctx.outputs_first = outputs_first
        if bias is None:
            return _cpu_kernels().matmul(x, weight, transpose_b=outputs_first)
        y = x.new_empty((*x.shape[:-1], len(bias))).copy_(bias)
        return _cpu_kernels().matmul(x, weight, transpose_b=outputs_first, out=y, add=True)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_dx, needs_dweight, needs_dbias, _ = ctx.needs_input_grad
        dy = dy.contiguous()
        dx = dweight = dbias = None
        if needs_dx:
            dx = _cpu_kernels().matmul(dy, weight, transpose_b=not ctx.outputs_first)
        if needs_dweight and ctx.outputs_first:
            dweight = _cpu_kernels().matmul(dy, x, transpose_a=True)
        elif needs_dweight:
            dweight = _cpu_kernels().matmul(x, dy, transpose_a=True)
        if needs_dbias:
            dbias = dy.view(-1, dy.shape[-1]).sum(0)
        return dx, dweight, dbias, None


_cpu_linear = cpu.fast_apply(_CPULinear)
