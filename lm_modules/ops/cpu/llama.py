"""Kernels for the functions of `ops.elementwise` that LLaMA uses."""

import torch
from torch import Tensor

from . import LANES
from .launch import Arguments, Kernel
from .rowwise import rowwise
from .simd import Floats, Vector, helper, sigmoid, sqrt, total, zero


@helper
def _scale(x: Floats, eps: Floats, C: int) -> Vector:
    squares = zero()
    for c in range(0, C, LANES):
        squares += x[c] * x[c]
    return 1.0 / sqrt(total(squares) / C + eps[0])


@Kernel
def _rms_norm(part: int, begin: int, end: int, arguments: Arguments) -> None:
    (x, weight, eps), (y,), C, _ = arguments[0]
    for row in range(begin * C, end * C, C):
        scale = _scale(x + row, eps, C)
        for c in range(0, C, LANES):
            y[row + c] = x[row + c] * scale * weight[c]


@Kernel
def _rms_norm_backward(part: int, begin: int, end: int, arguments: Arguments) -> None:
    (x, weight, eps), (dy,), (dx, dweight, _deps), C, _ = arguments[0]
    for row in range(begin * C, end * C, C):
        scale, slope = _scale(x + row, eps, C), zero()
        for c in range(0, C, LANES):
            product = dy[row + c] * x[row + c] * scale
            dweight[part * C + c] += product
            slope += product * weight[c]
        slope = total(slope) * scale / C
        for c in range(0, C, LANES):
            dx[row + c] = (dy[row + c] * weight[c] - x[row + c] * slope) * scale


@Kernel
def _silu_gate(part: int, begin: int, end: int, arguments: Arguments) -> None:
    (x, gate), (y,), C, _ = arguments[0]
    for i in range(begin * C, end * C, LANES):
        y[i] = x[i] * gate[i] * sigmoid(gate[i])


@Kernel
def _silu_gate_backward(part: int, begin: int, end: int, arguments: Arguments) -> None:
    (x, gate), (dy,), (dx, dgate), C, _ = arguments[0]
    for i in range(begin * C, end * C, LANES):
        share = sigmoid(gate[i])
        dx[i], dgate[i] = dy[i] * gate[i] * share, dy[i] * x[i] * share * (1.0 + gate[i] * (1.0 - share))


silu_gate = rowwise(_silu_gate, _silu_gate_backward)
_normalise = rowwise(_rms_norm, _rms_norm_backward, parameters=2)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _normalise(x, weight, torch.full_like(weight, eps))
