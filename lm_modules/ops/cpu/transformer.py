"""Kernels for the layers of a transformer: RMSNorm, SwiGLU, RoPE and causal attention.

`ops.elementwise` and `ops.attention` have the naive version of each.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import LANES, fast_apply
from .launch import Arguments, Kernel, per_thread, shape_error, tokenwise
from .matmul import tiled_matmul
from .simd import (
    Pointer,
    Vector,
    exp,
    if_less,
    inline,
    lane_numbers,
    load_transposed,
    noinline,
    sigmoid,
    sqrt,
    store_transposed,
    sum_lanes,
    swap_halves,
    zero,
)

# Element-wise functions. A task is a token of width C.


@inline
def _inverse_rms(x: Pointer, eps: Pointer, C: int) -> Vector:
    squares = zero()
    for c in range(0, C, LANES):
        squares += x[c] * x[c]
    return 1.0 / sqrt(sum_lanes(squares) / C + eps[0])


@Kernel
def _rms_norm(thread: int, begin: int, end: int, arguments: Arguments) -> None:
    (x, weight, eps), (y,), C, _ = arguments[0]
    for row in range(begin * C, end * C, C):
        scale = _inverse_rms(x + row, eps, C)
        for c in range(0, C, LANES):
            y[row + c] = x[row + c] * scale * weight[c]


@Kernel
def _rms_norm_backward(thread: int, begin: int, end: int, arguments: Arguments) -> None:
    (x, weight, eps), (dy,), (dx, dweight, _deps), C, _ = arguments[0]
    for row in range(begin * C, end * C, C):
        scale, slope = _inverse_rms(x + row, eps, C), zero()
        for c in range(0, C, LANES):
            product = dy[row + c] * x[row + c] * scale
            dweight[thread * C + c] += product
            slope += product * weight[c]
        slope = sum_lanes(slope) * scale / C
        for c in range(0, C, LANES):
            dx[row + c] = (dy[row + c] * weight[c] - x[row + c] * slope) * scale


@Kernel
def _swiglu(thread: int, begin: int, end: int, arguments: Arguments) -> None:
    (x, gate), (y,), C, _ = arguments[0]
    for i in range(begin * C, end * C, LANES):
        y[i] = x[i] * gate[i] * sigmoid(gate[i])


@Kernel
def _swiglu_backward(thread: int, begin: int, end: int, arguments: Arguments) -> None:
    (x, gate), (dy,), (dx, dgate), C, _ = arguments[0]
    for i in range(begin * C, end * C, LANES):
        sig = sigmoid(gate[i])
        dx[i], dgate[i] = dy[i] * gate[i] * sig, dy[i] * x[i] * sig * (1.0 + gate[i] * (1.0 - sig))


swiglu = tokenwise(_swiglu, _swiglu_backward)
_rms_norm_with_eps = tokenwise(_rms_norm, _rms_norm_backward, parameters=2)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    # A launch passes no floats, so eps goes as a tensor.
    return _rms_norm_with_eps(x, weight, torch.full_like(weight, eps, dtype=torch.float32))


@Kernel
def _apply_rope(thread: int, begin: int, end: int, arguments: Arguments) -> None:
    """x and y are [tokens, H, N]. cos and sin are [T, N], and repeat after T tokens. `direction` is 1 or -1."""
    x, cos, sin, y, direction, T, H, N = arguments[0]
    for token in range(begin, end):
        angles = token % T * N
        for head in range(token * H * N, (token + 1) * H * N, N):
            for n in range(0, N, LANES):
                if N == LANES:
                    partner = swap_halves(x[head])
                elif 2 * n < N:
                    partner = x[head + n + N // 2]
                else:
                    partner = x[head + n - N // 2]
                y[head + n] = x[head + n] * cos[angles + n] + partner * sin[angles + n] * direction


class _ApplyRoPE(torch.autograd.Function):
    """The gradient of a rotation is the rotation back."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
        B, T, H, N = x.shape
        if cos.shape != sin.shape or cos.shape not in ((T, 1, N), (B * T, 1, N)):
            raise shape_error(x, cos, sin)
        y = x.new_empty(x.shape)
        tensors = x.contiguous(), cos.contiguous(), sin.contiguous(), y
        _apply_rope(B * T, 2 * x.numel(), *tensors, direction, len(cos), H, N)
        ctx.save_for_backward(cos, sin)
        ctx.direction = direction
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _ApplyRoPE.apply(dy, cos, sin, -ctx.direction), None, None, None


def apply_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return _ApplyRoPE.apply(x, cos, sin, 1)


# Causal attention, in the manner of FlashAttention: no score is kept, and the backward pass computes them again from
# each query's largest score and sum of weights. q and y are [B, T, H × G, N], and k and v [B, T, H, N].
#
# A task is one head of keys in one row, with the G query heads that share it. Vectors run along LANES queries, so
# scores are held as [key, query], and a softmax sums across vectors. A panel is a matrix [N, LANES].

KEY_BLOCK = 128  # The keys that are scored at a time.
MASKED = -1e38


@noinline
def _copy_rows(target: Pointer, target_stride: int, source: Pointer, source_stride: int, rows: int, N: int) -> None:
    for i in range(rows):
        for n in range(0, N, LANES):
            target[i * target_stride + n] = source[i * source_stride + n]


@inline
def _masked_scores(scores: Pointer, keys: Pointer, queries: Pointer, first: int, count: int, t: int, N: int) -> None:
    """Fill `scores` [count, LANES] for the keys from position `first` and the queries from position t."""
    tiled_matmul(keys + first * N, N, 1, (queries, LANES), N, (scores, LANES), count, LANES, False)
    for key in range(max(first, t), first + count):
        at = (key - first) * LANES
        scores[at] = if_less(lane_numbers(), key - t, MASKED, scores[at])


@inline
def _scale_panel(panel: Pointer, factor: Any, N: int) -> None:
    for n in range(0, N * LANES, LANES):
        panel[n] = panel[n] * factor


@Kernel
def _attention(thread: int, begin: int, end: int, arguments: Arguments) -> None:
    q, k, v, y, softmax_stats, scratch, scratch_size, T, H, G, N = arguments[0]
    keys = scratch + thread * scratch_size  # [T, N]
    values = keys + T * N  # [T, N]
    queries = values + T * N  # A panel.
    outputs = queries + LANES * N  # A panel.
    scores = outputs + LANES * N  # [KEY_BLOCK, LANES]
    stride, blocks = H * G * N, (T + LANES - 1) // LANES
    for task in range(begin, end):
        origin = (task // H * T * H + task % H) * N
        _copy_rows(keys, N, k + origin, H * N, T, N)
        _copy_rows(values, N, v + origin, H * N, T, N)
        for block in range(G * blocks):  # LANES queries of one head, from position t.
            t = block % blocks * LANES
            at, rows = origin * G + block // blocks * N + t * stride, min(LANES, T - t)
            load_transposed(queries, (q + at, stride), N, rows)
            _scale_panel(queries, N**-0.5, N)
            top, total = zero() + MASKED, zero()
            for first in range(0, t + rows, KEY_BLOCK):
                count, old_top = min(KEY_BLOCK, t + rows - first), top
                _masked_scores(scores, keys, queries, first, count, t, N)
                for i in range(0, count * LANES, LANES):
                    top = if_less(top, scores[i], scores[i], top)
                rescale = exp(old_top - top)
                total = total * rescale
                for i in range(0, count * LANES, LANES):
                    scores[i] = exp(scores[i] - top)
                    total += scores[i]
                _scale_panel(outputs, rescale, N)
                tiled_matmul(values + first * N, 1, N, (scores, LANES), count, (outputs, LANES), N, LANES, first > 0)
            _scale_panel(outputs, 1.0 / total, N)
            store_transposed((y + at, stride), outputs, N, rows)
            stats = softmax_stats + (task * G * blocks + block) * 2 * LANES
            stats[0], stats[LANES] = top, 1.0 / total


@Kernel
def _attention_backward(thread: int, begin: int, end: int, arguments: Arguments) -> None:
    q, k, v, y, softmax_stats, dy, dq, dk, dv, scratch, scratch_size, T, H, G, N = arguments[0]
    head, panel = T * N, LANES * N
    keys = scratch + thread * scratch_size
    values, dkeys, dvalues = keys + head, keys + 2 * head, keys + 3 * head  # Like `keys`, [T, N].
    queries = keys + 4 * head
    doutputs, dqueries = queries + panel, queries + 2 * panel  # Like `queries`, panels.
    q_rows, dy_rows = queries + 3 * panel, queries + 4 * panel  # [LANES, N]
    scores, dscores = queries + 5 * panel, queries + (5 * panel + KEY_BLOCK * LANES)  # [KEY_BLOCK, LANES]
    stride, blocks, scale = H * G * N, (T + LANES - 1) // LANES, N**-0.5
    for task in range(begin, end):
        origin = (task // H * T * H + task % H) * N
        _copy_rows(keys, N, k + origin, H * N, T, N)
        _copy_rows(values, N, v + origin, H * N, T, N)
        for i in range(0, 2 * head, LANES):  # And `dvalues`, which follows it.
            dkeys[i] = zero()
        for block in range(G * blocks):
            t = block % blocks * LANES
            at, rows = origin * G + block // blocks * N + t * stride, min(LANES, T - t)
            _copy_rows(q_rows, N, q + at, stride, rows, N)
            _copy_rows(dy_rows, N, dy + at, stride, rows, N)
            load_transposed(queries, (q + at, stride), N, rows)
            load_transposed(doutputs, (dy + at, stride), N, rows)
            _scale_panel(queries, scale, N)

            # The softmax's gradient subtracts y · dy. `dqueries` is still free, and holds y for this.
            load_transposed(dqueries, (y + at, stride), N, rows)
            y_dot_dy = zero()
            for n in range(0, panel, LANES):
                y_dot_dy += doutputs[n] * dqueries[n]

            stats = softmax_stats + (task * G * blocks + block) * 2 * LANES
            top, inverse_total = stats[0], stats[LANES]
            for first in range(0, t + rows, KEY_BLOCK):
                count, start = min(KEY_BLOCK, t + rows - first), first * N
                _masked_scores(scores, keys, queries, first, count, t, N)
                tiled_matmul(values + start, N, 1, (doutputs, LANES), N, (dscores, LANES), count, LANES, False)
                for i in range(0, count * LANES, LANES):
                    p = exp(scores[i] - top) * inverse_total
                    scores[i], dscores[i] = p, p * (dscores[i] - y_dot_dy) * scale
                tiled_matmul(scores, LANES, 1, (dy_rows, N), rows, (dvalues + start, N), count, N, True)
                tiled_matmul(dscores, LANES, 1, (q_rows, N), rows, (dkeys + start, N), count, N, True)
                tiled_matmul(keys + start, 1, N, (dscores, LANES), count, (dqueries, LANES), N, LANES, first > 0)
            store_transposed((dq + at, stride), dqueries, N, rows)
        _copy_rows(dk + origin, H * N, dkeys, N, T, N)
        _copy_rows(dv + origin, H * N, dvalues, N, T, N)


def _launch_attention(kernel: Kernel, q: Tensor, k: Tensor, *others: Tensor) -> None:
    B, T, H, N = k.shape
    scratch_size = (4 * T + 5 * LANES) * N + 2 * KEY_BLOCK * LANES
    scratch = per_thread(q, scratch_size)
    kernel(B * H, q.numel() * T // LANES, q, k, *others, scratch, scratch_size, T, H, q.shape[2] // H, N)


class _CausalAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        B, T, heads, N = q.shape
        kv_heads = k.shape[2]
        if k.shape != (B, T, kv_heads, N) or v.shape != k.shape or heads % kv_heads:
            raise shape_error(q, k, v)
        y = q.new_empty(q.shape)
        softmax_stats = q.new_empty((B, heads, (T + LANES - 1) // LANES, 2, LANES), dtype=torch.float32)
        tensors = q.contiguous(), k.contiguous(), v.contiguous(), y, softmax_stats
        _launch_attention(_attention, *tensors)
        ctx.save_for_backward(*tensors)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, ...]:
        tensors = ctx.saved_tensors
        grads = tuple(torch.empty_like(x) for x in tensors[:3])
        _launch_attention(_attention_backward, *tensors, dy.contiguous(), *grads)
        return grads


causal_attention = fast_apply(_CausalAttention)
