"""Kernels for the functions of `ops.elementwise` that treat each channel alone."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import LANES, applied
from .launch import Arguments, Kernel
from .rowwise import rowwise
from .simd import if_less, sigmoid, sqrt


@Kernel
def _squared_relu(part: int, begin: int, end: int, arguments: Arguments) -> None:
    x, y = arguments[0]
    for i in range(begin * LANES, end * LANES, LANES):
        y[i] = if_less(x[i], 0.0, 0.0, x[i] * x[i])


@Kernel
def _squared_relu_backward(part: int, begin: int, end: int, arguments: Arguments) -> None:
    y, dy, dx = arguments[0]
    for i in range(begin * LANES, end * LANES, LANES):
        dx[i] = 2.0 * sqrt(y[i]) * dy[i]


class _SquaredReLU(torch.autograd.Function):
    """Keeps its result and not its input, the largest tensor of a block: the next layer keeps the result anyway."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        y = x.new_empty(x.shape)
        _squared_relu(y.numel() // LANES, y.numel(), x.contiguous(), y)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        (y,) = ctx.saved_tensors
        dx = torch.empty_like(y)
        _squared_relu_backward(y.numel() // LANES, y.numel(), y, dy.contiguous(), dx)
        return dx


@Kernel
def _sigmoid_gate(part: int, begin: int, end: int, arguments: Arguments) -> None:
    (x, gate), (y,), C, _ = arguments[0]
    for i in range(begin * C, end * C, LANES):
        y[i] = x[i] * sigmoid(gate[i])


@Kernel
def _sigmoid_gate_backward(part: int, begin: int, end: int, arguments: Arguments) -> None:
    (x, gate), (dy,), (dx, dgate), C, _ = arguments[0]
    for i in range(begin * C, end * C, LANES):
        share = sigmoid(gate[i])
        dx[i], dgate[i] = dy[i] * share, dy[i] * x[i] * share * (1.0 - share)


@Kernel
def _mix_values7(part: int, begin: int, end: int, arguments: Arguments) -> None:
    (v, first, gate, v0), (y,), C, _ = arguments[0]
    for row in range(begin * C, end * C, C):
        for c in range(0, C, LANES):
            i = row + c
            y[i] = v[i] + (first[i] - v[i]) * sigmoid(v0[c] + gate[i])


@Kernel
def _mix_values7_backward(part: int, begin: int, end: int, arguments: Arguments) -> None:
    (v, first, gate, v0), (dy,), (dv, dfirst, dgate, dv0), C, _ = arguments[0]
    for row in range(begin * C, end * C, C):
        for c in range(0, C, LANES):
            i = row + c
            share = sigmoid(v0[c] + gate[i])
            dv[i], dfirst[i] = dy[i] * (1.0 - share), dy[i] * share
            dgate[i] = dy[i] * (first[i] - v[i]) * share * (1.0 - share)
            dv0[part * C + c] += dgate[i]


squared_relu = applied(_SquaredReLU)
sigmoid_gate = rowwise(_sigmoid_gate, _sigmoid_gate_backward)
mix_values7 = rowwise(_mix_values7, _mix_values7_backward, parameters=1)
