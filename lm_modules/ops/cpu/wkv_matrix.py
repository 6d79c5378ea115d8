"""Kernels for the recurrences of RWKV-5, 6 and 7, whose state is a matrix [N, N] for each head.

A sum along a vector is slow, and a sum across vectors is free. So a pass whose results are indexed by value (y, dv)
lays its vectors along the values, and a pass whose results are indexed by key (dr, dk, dw) along the keys. Either way
the columns of the matrix are independent, and a task is a strip [N, LANES] of them, which stays in the L1 cache.

The backward pass needs the states in reverse order. It keeps one for every CHUNK tokens and recomputes the others,
a chunk at a time. Undoing the decay instead would divide by numbers near zero.

Inputs and their gradients are [B, T, H, N], and states [B, H, N, N]. `at` is the offset of one token's head.
"""

import torch
from torch import Tensor

from . import LANES
from .launch import Arguments, Kernel, per_thread
from .simd import Pointer, Vector, exp, inline, load_transposed, prefetch, splat, store_transposed, sum_lanes, zero

CHUNK = 16
AHEAD = 2  # Tokens to prefetch. One head's rows lie too far apart for the processor to foresee them.


@inline
def _locate(task: int, T: int, H: int, N: int) -> tuple[int, int, int]:
    """A task's head, counted through the batch; the offset of that head's first token; and the strip's first column."""
    head = task * LANES // N
    return head, (head // H * T * H + head % H) * N, task * LANES % N


@inline
def _copy_strip(target: Pointer, source: Pointer, source_stride: int, N: int) -> None:
    for j in range(N):
        target[j * LANES] = source[j * source_stride]


def _backward_scratch(k: Tensor) -> Tensor:
    """For each thread, the strips that `_split_scratch` hands out."""
    _, T, _, N = k.shape
    return per_thread(k, 2 + CHUNK + (T + CHUNK - 1) // CHUNK, N, LANES)


@inline
def _split_scratch(scratch: Pointer, thread: int, T: int, N: int) -> tuple[Pointer, Pointer, Pointer]:
    """One strip for the state's gradient, CHUNK + 1 for the states of a chunk, and one for each chunk's start."""
    strip = N * LANES
    own = scratch + thread * (2 + CHUNK + (T + CHUNK - 1) // CHUNK) * strip
    return own, own + strip, own + (2 + CHUNK) * strip


# RWKV-5 and 6.


@Kernel
def _wkv6_along_values(thread: int, begin: int, end: int, arguments: Arguments) -> None:
    """Computes y and the last state, in place of the first.

    Run backwards, with r and k exchanged and dy for v, it computes dv and the gradient of the first state.
    """
    r, k, v, w, u, states, y, scratch, direction, T, H, N = arguments[0]
    decay, stride = scratch + thread * N, direction * H * N
    for task in range(begin, end):
        head, at, column = _locate(task, T, H, N)
        state, bonus = states + (head * N * N + column), u + head % H * N
        if direction < 0:
            at += (T - 1) * H * N
        for _ in range(T):
            prefetch((r, k, w), at + AHEAD * stride, N)
            prefetch((v, y), at + AHEAD * stride + column, LANES)
            v_t, y_t, newest = v[at + column], zero(), zero()
            for i in range(0, N, LANES):
                decay[i] = exp(w[at + i])
                newest += r[at + i] * bonus[i] * k[at + i]
            for i in range(N):
                s = state[i * N]
                y_t += s * splat(r, at + i)
                state[i * N] = s * splat(decay, i) + v_t * splat(k, at + i)
            y[at + column] = y_t + sum_lanes(newest) * v_t
            at += stride


@Kernel
def _wkv6_along_keys(thread: int, begin: int, end: int, arguments: Arguments) -> None:
    """Computes the gradients of r, k, w and u. The first state and the gradient of the last come transposed."""
    r, k, v, w, u, states, dy, dstates, dr, dk, dw, du, scratch, T, H, N = arguments[0]
    dstate, history, starts = _split_scratch(scratch, thread, T, N)
    strip, stride, last_chunk = N * LANES, H * N, (T - 1) // CHUNK
    for task in range(begin, end):
        head, origin, column = _locate(task, T, H, N)
        _copy_strip(starts, states + (head * N * N + column), N, N)
        _copy_strip(dstate, dstates + (head * N * N + column), N, N)
        # Forwards: the state at the start of each chunk.
        for t in range(last_chunk * CHUNK):
            at = origin + t * stride
            prefetch((v,), at + 2 * AHEAD * stride, N)
            prefetch((k, w), at + 2 * AHEAD * stride + column, LANES)
            before, after = starts + (t + CHUNK - 1) // CHUNK * strip, starts + (t // CHUNK + 1) * strip
            decay, k_t = exp(w[at + column]), k[at + column]
            for j in range(N):
                after[j * LANES] = before[j * LANES] * decay + k_t * splat(v, at + j)

        bonus, dbonus = u[head % H * N + column], zero()
        # Backwards by chunk: recompute its states, then take its tokens in reverse.
        for chunk in range(last_chunk, -1, -1):
            length = min(CHUNK, T - chunk * CHUNK)
            _copy_strip(history, starts + chunk * strip, LANES, N)
            for t in range(length):
                at, before = origin + (chunk * CHUNK + t) * stride, history + t * strip
                prefetch((r, dk, dw, dr), at + column, LANES)
                decay, k_t = exp(w[at + column]), k[at + column]
                for j in range(N):
                    before[strip + j * LANES] = before[j * LANES] * decay + k_t * splat(v, at + j)
            for t in range(length - 1, -1, -1):
                at, before = origin + (chunk * CHUNK + t) * stride, history + t * strip
                prefetch((v, dy), at - CHUNK * stride, N)
                prefetch((k, w), at - CHUNK * stride + column, LANES)
                decay, r_t, k_t = exp(w[at + column]), r[at + column], k[at + column]
                dr_t, dk_t, ddecay, newest = zero(), zero(), zero(), zero()
                for j in range(N):
                    s, g, dy_j = before[j * LANES], dstate[j * LANES], splat(dy, at + j)
                    dr_t += s * dy_j
                    dk_t += g * splat(v, at + j)
                    ddecay += g * s
                    dstate[j * LANES] = g * decay + r_t * dy_j
                for j in range(0, N, LANES):
                    newest += v[at + j] * dy[at + j]
                newest = sum_lanes(newest)
                dr[at + column], dk[at + column] = dr_t + newest * bonus * k_t, dk_t + newest * bonus * r_t
                dw[at + column] = ddecay * decay
                dbonus += newest * r_t * k_t
        du[head * N + column] = dbonus


def forward6(r: Tensor, k: Tensor, w: Tensor, u: Tensor, v: Tensor, state: Tensor, direction: int = 1) -> list[Tensor]:
    """y and the next state."""
    B, T, H, N = k.shape
    y, state = torch.empty_like(v), state.clone()
    _wkv6_along_values(B * H * N // LANES, k.numel() * N, r, k, v, w, u, state, y, per_thread(k, N), direction, T, H, N)
    return [y, state]


def backward6(
    r: Tensor, k: Tensor, w: Tensor, u: Tensor, v: Tensor, state: Tensor, dy: Tensor, dstate: Tensor
) -> list[Tensor]:
    """The gradients of the arguments of `forward6`."""
    B, T, H, N = k.shape
    dr, dk, dw, du = torch.empty_like(r), torch.empty_like(k), torch.empty_like(w), k.new_empty(B, H, N)
    given = r, k, v, w, u, state.mT.contiguous(), dy, dstate.mT.contiguous()
    _wkv6_along_keys(B * H * N // LANES, k.numel() * N, *given, dr, dk, dw, du, _backward_scratch(k), T, H, N)
    dv, dstate = forward6(k, r, w, u, dy, dstate, direction=-1)
    return [dr, dk, dw, du.sum(0), dv, dstate]


# RWKV-7. Only sa = S a, what the state holds under the key that is being erased, ties the columns together. The passes
# along the values store sa and its gradient for each token, so the pass along the keys can take one strip at a time.


@inline
def _wkv7_step(
    state: Pointer, decay: Pointer, sa: Vector, b: Pointer, v: Vector, k: Pointer, r: Pointer, a: Pointer, N: int
) -> tuple[Vector, Vector]:
    """S ← S diag(decay) + sa bᵀ + v kᵀ on a strip of the transposed state. Returns S r and S a."""
    read_r, read_a = zero(), zero()
    for i in range(N):
        s = state[i * LANES] * splat(decay, i) + sa * splat(b, i) + v * splat(k, i)
        state[i * LANES] = s
        read_r += s * splat(r, i)
        read_a += s * splat(a, i)
    return read_r, read_a


@Kernel
def _wkv7_forward(thread: int, begin: int, end: int, arguments: Arguments) -> None:
    """Computes y, sa and the last state."""
    r, w, k, v, a, b, states, y, sa, lasts, scratch, T, H, N = arguments[0]
    state, stride = scratch + thread * (LANES + 1) * N, H * N
    decay = state + LANES * N
    for task in range(begin, end):
        head, origin, column = _locate(task, T, H, N)
        own, sa_t = (head * N + column) * N, zero()
        load_transposed(state, (states + own, N), N, LANES)
        for i in range(N):
            sa_t += state[i * LANES] * splat(a, origin + i)
        for t in range(T):
            at, following = origin + t * stride, origin + min(t + 1, T - 1) * stride
            prefetch((r, w, k, a, b), at + AHEAD * stride, N)
            prefetch((v, y, sa), at + AHEAD * stride + column, LANES)
            for i in range(0, N, LANES):
                decay[i] = exp(w[at + i])
            sa[at + column] = sa_t
            y_t, sa_t = _wkv7_step(state, decay, sa_t, b + at, v[at + column], k + at, r + at, a + following, N)
            y[at + column] = y_t
        store_transposed((lasts + own, N), state, N, LANES)


@Kernel
def _wkv7_along_values(thread: int, begin: int, end: int, arguments: Arguments) -> None:
    """Computes the gradients of v and sa. The state's gradient obeys the same recurrence, backwards."""
    r, w, k, a, b, dy, dstates, dv, dsa, scratch, T, H, N = arguments[0]
    dstate, stride = scratch + thread * (LANES + 1) * N, H * N
    decay = dstate + LANES * N
    for task in range(begin, end):
        head, origin, column = _locate(task, T, H, N)
        dsa_t = zero()
        load_transposed(dstate, (dstates + (head * N + column) * N, N), N, LANES)
        for i in range(0, N, LANES):
            decay[i] = zero() + 1.0
        for t in range(T - 1, -1, -1):
            at, following = origin + t * stride, origin + min(t + 1, T - 1) * stride
            prefetch((r, w, k, a, b), at - AHEAD * stride, N)
            prefetch((dy, dv, dsa), at - AHEAD * stride + column, LANES)
            dv_t, dsa_t = _wkv7_step(dstate, decay, dsa_t, a + following, dy[at + column], r + at, k + at, b + at, N)
            dv[at + column], dsa[at + column] = dv_t, dsa_t
            for i in range(0, N, LANES):
                decay[i] = exp(w[at + i])


@Kernel
def _wkv7_along_keys(thread: int, begin: int, end: int, arguments: Arguments) -> None:
    """Computes the gradients of r, w, k, a and b, and turns the gradient of the last state into that of the first."""
    r, w, k, v, a, b, states, sa, dy, dsa, dstates, dr, dw, dk, da, db, scratch, T, H, N = arguments[0]
    dstate, history, starts = _split_scratch(scratch, thread, T, N)
    strip, stride, last_chunk = N * LANES, H * N, (T - 1) // CHUNK
    for task in range(begin, end):
        head, origin, column = _locate(task, T, H, N)
        _copy_strip(starts, states + (head * N * N + column), N, N)
        _copy_strip(dstate, dstates + (head * N * N + column), N, N)
        # Forwards: the state at the start of each chunk.
        for t in range(last_chunk * CHUNK):
            at = origin + t * stride
            prefetch((v, sa), at + 2 * AHEAD * stride, N)
            prefetch((w, k, b), at + 2 * AHEAD * stride + column, LANES)
            before, after = starts + (t + CHUNK - 1) // CHUNK * strip, starts + (t // CHUNK + 1) * strip
            decay, k_t, b_t = exp(w[at + column]), k[at + column], b[at + column]
            for j in range(N):
                after[j * LANES] = before[j * LANES] * decay + b_t * splat(sa, at + j) + k_t * splat(v, at + j)

        # Backwards by chunk: recompute its states, then take its tokens in reverse.
        for chunk in range(last_chunk, -1, -1):
            length = min(CHUNK, T - chunk * CHUNK)
            _copy_strip(history, starts + chunk * strip, LANES, N)
            for t in range(length):
                at, before = origin + (chunk * CHUNK + t) * stride, history + t * strip
                prefetch((r, a, dw, dk, db), at + column, LANES)
                prefetch((dr, da), at + AHEAD * stride + column, LANES)
                decay, k_t, b_t, dr_t, da_t = exp(w[at + column]), k[at + column], b[at + column], zero(), zero()
                for j in range(N):
                    s = before[j * LANES]
                    da_t += s * splat(dsa, at + j)
                    s = s * decay + b_t * splat(sa, at + j) + k_t * splat(v, at + j)
                    dr_t += s * splat(dy, at + j)
                    before[strip + j * LANES] = s
                dr[at + column], da[at + column] = dr_t, da_t
            for t in range(length - 1, -1, -1):
                at, before = origin + (chunk * CHUNK + t) * stride, history + t * strip
                prefetch((v, sa, dy, dsa), at - CHUNK * stride, N)
                prefetch((w, k, b), at - CHUNK * stride + column, LANES)
                decay, r_t, a_t = exp(w[at + column]), r[at + column], a[at + column]
                dk_t, db_t, ddecay = zero(), zero(), zero()
                for j in range(N):
                    g = dstate[j * LANES] + r_t * splat(dy, at + j)
                    dk_t += g * splat(v, at + j)
                    db_t += g * splat(sa, at + j)
                    ddecay += g * before[j * LANES]
                    dstate[j * LANES] = g * decay + a_t * splat(dsa, at + j)
                dw[at + column], dk[at + column], db[at + column] = ddecay * decay, dk_t, db_t
        for j in range(N):
            dstates[(head * N + j) * N + column] = dstate[j * LANES]


def forward7(r: Tensor, w: Tensor, k: Tensor, a: Tensor, b: Tensor, v: Tensor, state: Tensor) -> list[Tensor]:
    """y, the next state, and sa for the backward pass."""
    B, T, H, N = k.shape
    y, sa, last = torch.empty_like(v), torch.empty_like(v), torch.empty_like(state)
    scratch = per_thread(k, LANES + 1, N)
    _wkv7_forward(B * H * N // LANES, k.numel() * N, r, w, k, v, a, b, state, y, sa, last, scratch, T, H, N)
    return [y, last, sa]


def backward7(*tensors: Tensor) -> list[Tensor]:
    """The gradients of the arguments of `forward7`."""
    r, w, k, a, b, v, state, sa, dy, dstate = tensors
    B, T, H, N = k.shape
    tasks, work = B * H * N // LANES, k.numel() * N
    dr, dw, dk, dv, da, db, dsa = (torch.empty_like(k) for _ in range(7))
    _wkv7_along_values(tasks, work, r, w, k, a, b, dy, dstate, dv, dsa, per_thread(k, LANES + 1, N), T, H, N)
    dstate, scratch = dstate.clone(), _backward_scratch(k)
    _wkv7_along_keys(tasks, work, r, w, k, v, a, b, state, sa, dy, dsa, dstate, dr, dw, dk, da, db, scratch, T, H, N)
    return [dr, dw, dk, da, db, dv, dstate]
