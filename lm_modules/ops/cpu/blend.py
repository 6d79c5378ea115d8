"""Kernels for `ops.elementwise.blend`. A task is a token."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import LANES, applied
from .launch import Arguments, Kernel, per_thread
from .simd import Floats, Vector, helper, is_set, zero

MOST = 6  # The blends of one call. Shorter lists are padded, so that one compiled kernel serves all.


@helper
def _share(shares: Floats, offsets: Floats, has_offsets: int, c: int) -> Vector:
    return shares[c] + offsets[c] if has_offsets else shares[c]


@helper
def _starts(starts: Floats, has_starts: int, token: int) -> bool:
    return is_set(starts, token) if has_starts else False


@Kernel
def _forward(part: int, begin: int, end: int, arguments: Arguments) -> None:
    xs, last, shares, offsets, starts, zeros, outputs, has_offsets, has_starts, J, B, T, C = arguments[0]
    for token in range(begin, end):
        x = xs + token * C
        before = xs + (token - 1) * C if token % T else last + token // T * C
        if _starts(starts, has_starts, token):
            before = zeros
        for j in range(J):
            y, share, offset = outputs[j] + token * C, shares + j * C, offsets + (j * B * T + token) * C
            for c in range(0, C, LANES):
                y[c] = x[c] + _share(share, offset, has_offsets, c) * (before[c] - x[c])


@Kernel
def _backward(part: int, begin: int, end: int, arguments: Arguments) -> None:
    xs, last, shares, offsets, starts, zeros, dys, dxs, dlast, dshares, doffsets = arguments[0][:11]
    has_offsets, has_starts, J, B, T, C = arguments[0][11:]
    for token in range(begin, end):
        x, dx, is_first, is_last = xs + token * C, dxs + token * C, token % T == 0, token % T == T - 1
        before = last + token // T * C if is_first else xs + (token - 1) * C
        is_last = is_last or _starts(starts, has_starts, token + 1)
        if _starts(starts, has_starts, token):
            before, is_first = zeros, False
        for j in range(J):
            dy, share, dshare = dys[j] + token * C, shares + j * C, dshares + (part * J + j) * C
            offset, doffset = offsets + (j * B * T + token) * C, doffsets + (j * B * T + token) * C
            for c in range(0, C, LANES):
                passed_back, dstep = dy[c] * _share(share, offset, has_offsets, c), dy[c] * (before[c] - x[c])
                received = zero() if is_last else dy[C + c] * _share(share, offset + C, has_offsets, c)
                dx[c] = (dx[c] if j else zero()) + (dy[c] - passed_back + received)
                dshare[c] += dstep
                if has_offsets:
                    doffset[c] = dstep
                if is_first:
                    dlast[token // T * C + c] += passed_back


def _padded(tensors: list[Tensor]) -> list[Tensor]:
    return tensors + tensors[:1] * (MOST - len(tensors))


class _Blend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, last: Tensor, shares: Tensor, offsets: Tensor | None = None, starts: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        (B, T, C), J = x.shape, len(shares)
        given, wanted = (last, shares, offsets, starts), [(B, C), (J, C), (J, B, T, C), (B, T)]
        shapes = [shape if tensor is None else tuple(tensor.shape) for tensor, shape in zip(given, wanted, strict=True)]
        if J > MOST or shapes != wanted:
            raise ValueError(f"These shapes do not belong with an input of {(B, T, C)}: {shapes}.")
        ctx.sizes = int(offsets is not None), int(starts is not None), J, B, T, C
        last, shares = last.to(x.dtype), shares.float()
        zeros = last if starts is None else x.new_zeros(C)
        # The kernels read no tensor that is absent, so any other can stand in its place.
        inputs = [
            (shares if tensor is None else tensor).contiguous() for tensor in (x, last, shares, offsets, starts, zeros)
        ]
        rounds = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") is torch.bfloat16
        outputs = [x.new_empty(x.shape, dtype=torch.bfloat16 if rounds else None) for _ in range(J)]
        _forward(B * T, J * x.numel(), *inputs, _padded(outputs), *ctx.sizes)
        ctx.save_for_backward(*inputs)
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *dys: Tensor) -> tuple[Tensor | None, ...]:
        x, last, _, offsets, _, _ = inputs = ctx.saved_tensors
        has_offsets, _, J, _, _, C = ctx.sizes
        dx, dlast, doffsets = torch.empty_like(x), torch.zeros_like(last), torch.empty_like(offsets)
        dshares = per_thread(x, J, C).zero_()
        given = _padded([dy.contiguous() for dy in dys])
        _backward(x.numel() // C, J * x.numel(), *inputs, given, dx, dlast, dshares, doffsets, *ctx.sizes)
        return dx, dlast, dshares.sum(0), doffsets if has_offsets else None, None


blend = applied(_Blend)
