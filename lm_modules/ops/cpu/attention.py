"""Causal attention, from the tiles of `product`. A task is one row's head of keys, with the query heads that share it.

Vectors run along LANES queries, so scores are held transposed, [key, query], and a softmax sums across vectors.
Keys come SPAN at a time. No score is kept: the backward pass computes them again, from each query's largest and sum.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import LANES, applied
from .launch import Arguments, Kernel, per_thread
from .panels import pack_transposed, unpack_transposed
from .product import multiply
from .simd import Floats, exp, helper, if_less, lane_numbers, routine, zero

SPAN = 128
UNSEEN = -1e38


@routine
def _copy(target: Floats, target_row: int, source: Floats, source_row: int, rows: int, N: int) -> None:
    for i in range(rows):
        for n in range(0, N, LANES):
            target[i * target_row + n] = source[i * source_row + n]


@helper
def _score(scores: Floats, keys: Floats, queries: Floats, first: int, count: int, t: int, N: int) -> None:
    """The scores of `count` keys from `first`, for the queries from t."""
    multiply(keys + first * N, N, 1, (queries, LANES), 0, N, (scores, LANES), count, LANES, False)
    for key in range(max(first, t), first + count):
        at = (key - first) * LANES
        scores[at] = if_less(lane_numbers(), key - t, UNSEEN, scores[at])


@helper
def _scale(panel: Floats, factor: Any, N: int) -> None:
    for n in range(0, N * LANES, LANES):
        panel[n] = panel[n] * factor


@Kernel
def _forward(part: int, begin: int, end: int, arguments: Arguments) -> None:
    q, k, v, y, moments, scratch, size, T, H, G, N = arguments[0]
    keys = scratch + part * size
    values, queries, mixed, scores = (
        keys + T * N,
        keys + 2 * T * N,
        keys + (2 * T + LANES) * N,
        keys + 2 * (T + LANES) * N,
    )
    row, blocks = H * G * N, (T + LANES - 1) // LANES
    for task in range(begin, end):
        origin = (task // H * T * H + task % H) * N
        _copy(keys, N, k + origin, H * N, T, N)
        _copy(values, N, v + origin, H * N, T, N)
        for block in range(G * blocks):
            t = block % blocks * LANES
            at, rows = origin * G + block // blocks * N + t * row, min(LANES, T - t)
            pack_transposed(queries, (q + at, row), N, rows)
            _scale(queries, N**-0.5, N)
            top, weight = zero() + UNSEEN, zero()
            for first in range(0, t + rows, SPAN):
                count, before = min(SPAN, t + rows - first), top
                _score(scores, keys, queries, first, count, t, N)
                for i in range(0, count * LANES, LANES):
                    top = if_less(top, scores[i], scores[i], top)
                fading = exp(before - top)
                weight = weight * fading
                for i in range(0, count * LANES, LANES):
                    scores[i] = exp(scores[i] - top)
                    weight += scores[i]
                _scale(mixed, fading, N)
                multiply(values + first * N, 1, N, (scores, LANES), 0, count, (mixed, LANES), N, LANES, first > 0)
            _scale(mixed, 1.0 / weight, N)
            unpack_transposed((y + at, row), mixed, N, rows)
            own = moments + (task * G * blocks + block) * 2 * LANES
            own[0], own[LANES] = top, 1.0 / weight


@Kernel
def _backward(part: int, begin: int, end: int, arguments: Arguments) -> None:
    q, k, v, y, moments, dy, dq, dk, dv, scratch, size, T, H, G, N = arguments[0]
    keys, whole, panel = scratch + part * size, T * N, LANES * N
    values, dkeys, dvalues, queries = keys + whole, keys + 2 * whole, keys + 3 * whole, keys + 4 * whole
    dmixed, dqueries, q_rows, dy_rows = queries + panel, queries + 2 * panel, queries + 3 * panel, queries + 4 * panel
    scores, dscores = queries + 5 * panel, queries + (5 * panel + SPAN * LANES)
    row, blocks, scale = H * G * N, (T + LANES - 1) // LANES, N**-0.5
    for task in range(begin, end):
        origin = (task // H * T * H + task % H) * N
        _copy(keys, N, k + origin, H * N, T, N)
        _copy(values, N, v + origin, H * N, T, N)
        for i in range(0, 2 * whole, LANES):
            dkeys[i] = zero()
        for block in range(G * blocks):
            t = block % blocks * LANES
            at, rows = origin * G + block // blocks * N + t * row, min(LANES, T - t)
            _copy(q_rows, N, q + at, row, rows, N)
            _copy(dy_rows, N, dy + at, row, rows, N)
            pack_transposed(queries, (q + at, row), N, rows)
            pack_transposed(dmixed, (dy + at, row), N, rows)
            pack_transposed(dqueries, (y + at, row), N, rows)
            _scale(queries, scale, N)
            own, mean = moments + (task * G * blocks + block) * 2 * LANES, zero()
            for n in range(0, panel, LANES):
                mean += dmixed[n] * dqueries[n]
            top, share = own[0], own[LANES]
            for first in range(0, t + rows, SPAN):
                count, start = min(SPAN, t + rows - first), first * N
                _score(scores, keys, queries, first, count, t, N)
                multiply(values + start, N, 1, (dmixed, LANES), 0, N, (dscores, LANES), count, LANES, False)
                for i in range(0, count * LANES, LANES):
                    p = exp(scores[i] - top) * share
                    scores[i], dscores[i] = p, p * (dscores[i] - mean) * scale
                multiply(scores, LANES, 1, (dy_rows, N), 1, rows, (dvalues + start, N), count, N, True)
                multiply(dscores, LANES, 1, (q_rows, N), 1, rows, (dkeys + start, N), count, N, True)
                multiply(keys + start, 1, N, (dscores, LANES), 0, count, (dqueries, LANES), N, LANES, first > 0)
            unpack_transposed((dq + at, row), dqueries, N, rows)
        _copy(dk + origin, H * N, dkeys, N, T, N)
        _copy(dv + origin, H * N, dvalues, N, T, N)


def _launch(kernel: Kernel, q: Tensor, k: Tensor, *others: Tensor) -> None:
    B, T, H, N = k.shape
    size = (4 * T + 5 * LANES) * N + 2 * SPAN * LANES
    kernel(B * H, q.numel() * T // LANES, q, k, *others, per_thread(q, size), size, T, H, q.shape[2] // H, N)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        B, T, heads, N = query.shape
        if not key.shape == value.shape == (B, T, key.shape[2], N) or heads % key.shape[2]:
            raise ValueError(f"These shapes do not belong together: {[tuple(x.shape) for x in (query, key, value)]}.")
        moments = query.new_empty((B, heads, (T + LANES - 1) // LANES, 2, LANES), dtype=torch.float32)
        tensors = query.contiguous(), key.contiguous(), value.contiguous(), query.new_empty(query.shape), moments
        _launch(_forward, *tensors)
        ctx.save_for_backward(*tensors)
        return tensors[3]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, ...]:
        tensors = ctx.saved_tensors
        grads = tuple(torch.empty_like(x) for x in tensors[:3])
        _launch(_backward, *tensors, dy.contiguous(), *grads)
        return grads


causal_attention = applied(_Attention)
