"""Kernels for the functions of `ops.elementwise` that LLaMA uses."""

from typing import Any

import torch
from torch import Tensor

from .. import elementwise
from . import LANES
from .launch import Arguments, Kernel
from .rowwise import rowwise
from .simd import Floats, Vector, helper, sigmoid, sqrt, swap_halves, total, zero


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


@Kernel
def _rotate(part: int, begin: int, end: int, arguments: Arguments) -> None:
    x, cos, sin, y, direction, T, H, N = arguments[0]
    for token in range(begin, end):
        angles = token % T * N
        for head in range(token * H * N, (token + 1) * H * N, N):
            for n in range(0, N, LANES):
                partner = swap_halves(x[head]) if N == LANES else x[head + n + (N // 2 if 2 * n < N else -N // 2)]
                y[head + n] = x[head + n] * cos[angles + n] + partner * sin[angles + n] * direction


class _Rotate(torch.autograd.Function):
    """The gradient of a rotation is the rotation back."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
        (B, T, H, N), y = x.shape, x.new_empty(x.shape)
        if not cos.shape == sin.shape == (T, 1, N):
            raise ValueError(f"These shapes do not belong together: {[tuple(t.shape) for t in (x, cos, sin)]}.")
        _rotate(B * T, 2 * x.numel(), x.contiguous(), cos.contiguous(), sin.contiguous(), y, direction, T, H, N)
        ctx.save_for_backward(cos, sin)
        ctx.direction = direction
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return _Rotate.apply(dy, *ctx.saved_tensors, -ctx.direction), None, None, None


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    if x.shape[-1] > LANES and x.shape[-1] % (2 * LANES):  # A vector would straddle the two halves of a head.
        return elementwise.rotate.__wrapped__(x, cos, sin)  # type: ignore[attr-defined]
    return _Rotate.apply(x, cos, sin, 1)


silu_gate = rowwise(_silu_gate, _silu_gate_backward)
_normalise = rowwise(_rms_norm, _rms_norm_backward, parameters=2)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _normalise(x, weight, torch.full_like(weight, eps, dtype=torch.float32))
