"""The kernels of `elementwise.causal_conv_silu`. A task is a strip of one row's channels, taken token after token."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import LANES, fast_apply
from .launch import Arguments, Kernel, per_thread, shape_error
from .simd import Pointer, Vector, inline, sigmoid, splat, zero

STRIP = 8 * LANES


@inline
def _convolve(x: Pointer, weight: Pointer, reach: Pointer, K: int, C: int) -> Vector:
    total = zero()
    for tap in range(K):
        total += x[tap * C] * weight[tap * C] * splat(reach, tap)
    return total


@Kernel
def _conv_silu(thread: int, begin: int, end: int, arguments: Arguments) -> None:
    x, weight, reach, y, strips, T, K, C = arguments[0]
    for task in range(begin, end):
        row, first = task // strips, task % strips * STRIP
        for token in range(row * T, (row + 1) * T):
            window = (token + row * (K - 1)) * C
            for c in range(first, min(first + STRIP, C), LANES):
                total = _convolve(x + (window + c), weight + c, reach + token * K, K, C)
                y[token * C + c] = total * sigmoid(total)


@Kernel
def _conv_silu_backward(thread: int, begin: int, end: int, arguments: Arguments) -> None:
    x, weight, reach, dy, dx, dweights, strips, T, K, C = arguments[0]
    dweight = dweights + thread * K * C
    for task in range(begin, end):
        row, first = task // strips, task % strips * STRIP
        for token in range(row * T, (row + 1) * T):
            window = (token + row * (K - 1)) * C
            for c in range(first, min(first + STRIP, C), LANES):
                total = _convolve(x + (window + c), weight + c, reach + token * K, K, C)
                sig = sigmoid(total)
                dtotal = dy[token * C + c] * sig * (1.0 + total * (1.0 - sig))
                for tap in range(K):
                    share = dtotal * splat(reach, token * K + tap)
                    dx[window + tap * C + c] += share * weight[tap * C + c]
                    dweight[tap * C + c] += share * x[window + tap * C + c]


def _launch(kernel: Kernel, x: Tensor, weight: Tensor, reach: Tensor, *others: Tensor) -> None:
    (B, T, K), C = reach.shape, x.shape[2]
    if x.shape != (B, K - 1 + T, C) or weight.shape != (K, C):
        raise shape_error(x, weight, reach)
    strips = (C + STRIP - 1) // STRIP
    kernel(B * strips, B * T * K * C, x, weight, reach, *others, strips, T, K, C)


class _ConvSiLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, reach: Tensor) -> Tensor:
        inputs = x.contiguous(), weight.float().contiguous(), reach.contiguous()
        y = x.new_empty(*reach.shape[:2], x.shape[2])
        _launch(_conv_silu, *inputs, y)
        ctx.save_for_backward(*inputs)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, reach = ctx.saved_tensors
        dx, dweights = torch.zeros_like(x, dtype=torch.float32), per_thread(x, *weight.shape).zero_()
        _launch(_conv_silu_backward, x, weight, reach, dy.contiguous(), dx, dweights)
        return dx, dweights.sum(0), None


causal_conv_silu = fast_apply(_ConvSiLU)
