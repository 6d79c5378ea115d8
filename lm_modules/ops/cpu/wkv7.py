"""RWKV-7's recurrence. `matrix` explains the layout.

Only `found` = S a, what the state holds under the key that is being erased, ties a matrix's columns together.
The passes along the values record it and its gradient for each token, which frees the pass along the keys.
"""

import torch
from torch import Tensor

from . import LANES
from .launch import Arguments, Kernel, per_thread
from .matrix import AHEAD, CHUNK, copy_strip, locate, split_scratch, strip_scratch
from .panels import pack_transposed, unpack_transposed
from .simd import Floats, Vector, exp, helper, prefetch, spread, zero


@helper
def _step(
    state: Floats, decay: Floats, found: Vector, b: Floats, v: Vector, k: Floats, r: Floats, a: Floats, N: int
) -> tuple[Vector, Vector]:
    """S ← S diag(decay) + found bᵀ + v kᵀ on a strip of the transposed state. Returns S r and S a."""
    read_r, read_a = zero(), zero()
    for i in range(N):
        s = state[i * LANES] * spread(decay, i) + found * spread(b, i) + v * spread(k, i)
        state[i * LANES] = s
        read_r += s * spread(r, i)
        read_a += s * spread(a, i)
    return read_r, read_a


@Kernel
def _forward(part: int, begin: int, end: int, arguments: Arguments) -> None:
    r, w, k, v, a, b, states, y, found, lasts, scratch, T, H, N = arguments[0]
    state, stride = scratch + part * (LANES + 1) * N, H * N
    decay = state + LANES * N
    for task in range(begin, end):
        head, origin, column = locate(task, T, H, N)
        own, found_t = (head * N + column) * N, zero()
        pack_transposed(state, (states + own, N), N, LANES)
        for i in range(N):
            found_t += state[i * LANES] * spread(a, origin + i)
        for t in range(T):
            at, following = origin + t * stride, origin + min(t + 1, T - 1) * stride
            prefetch((r, w, k, a, b), at + AHEAD * stride, N)
            prefetch((v, y, found), at + AHEAD * stride + column, LANES)
            for i in range(0, N, LANES):
                decay[i] = exp(w[at + i])
            found[at + column] = found_t
            y_t, found_t = _step(state, decay, found_t, b + at, v[at + column], k + at, r + at, a + following, N)
            y[at + column] = y_t
        unpack_transposed((lasts + own, N), state, N, LANES)


@Kernel
def _along_values(part: int, begin: int, end: int, arguments: Arguments) -> None:
    """The gradients of v and `found`. The state's gradient obeys the same recurrence, backwards."""
    r, w, k, a, b, dy, dstates, dv, dfound, scratch, T, H, N = arguments[0]
    dstate, stride = scratch + part * (LANES + 1) * N, H * N
    decay = dstate + LANES * N
    for task in range(begin, end):
        head, origin, column = locate(task, T, H, N)
        dfound_t = zero()
        pack_transposed(dstate, (dstates + (head * N + column) * N, N), N, LANES)
        for i in range(0, N, LANES):
            decay[i] = zero() + 1.0
        for t in range(T - 1, -1, -1):
            at, following = origin + t * stride, origin + min(t + 1, T - 1) * stride
            prefetch((r, w, k, a, b), at - AHEAD * stride, N)
            prefetch((dy, dv, dfound), at - AHEAD * stride + column, LANES)
            dv_t, dfound_t = _step(dstate, decay, dfound_t, a + following, dy[at + column], r + at, k + at, b + at, N)
            dv[at + column], dfound[at + column] = dv_t, dfound_t
            for i in range(0, N, LANES):
                decay[i] = exp(w[at + i])


@Kernel
def _along_keys(part: int, begin: int, end: int, arguments: Arguments) -> None:
    """The other gradients. That of the last state becomes that of the first."""
    r, w, k, v, a, b, states, found, dy, dfound, dstates, dr, dw, dk, da, db, scratch, T, H, N = arguments[0]
    dstate, history, starts = split_scratch(scratch, part, T, N)
    strip, stride, last_chunk = N * LANES, H * N, (T - 1) // CHUNK
    for task in range(begin, end):
        head, origin, column = locate(task, T, H, N)
        copy_strip(starts, states + (head * N * N + column), N, N)
        copy_strip(dstate, dstates + (head * N * N + column), N, N)
        for t in range(last_chunk * CHUNK):
            at = origin + t * stride
            prefetch((v, found), at + 2 * AHEAD * stride, N)
            prefetch((w, k, b), at + 2 * AHEAD * stride + column, LANES)
            before, after = starts + (t + CHUNK - 1) // CHUNK * strip, starts + (t // CHUNK + 1) * strip
            decay, k_t, b_t = exp(w[at + column]), k[at + column], b[at + column]
            for j in range(N):
                after[j * LANES] = before[j * LANES] * decay + b_t * spread(found, at + j) + k_t * spread(v, at + j)

        for chunk in range(last_chunk, -1, -1):
            length = min(CHUNK, T - chunk * CHUNK)
            copy_strip(history, starts + chunk * strip, LANES, N)
            for t in range(length):
                at, before = origin + (chunk * CHUNK + t) * stride, history + t * strip
                prefetch((r, a, dw, dk, db), at + column, LANES)
                prefetch((dr, da), at + AHEAD * stride + column, LANES)
                decay, k_t, b_t, dr_t, da_t = exp(w[at + column]), k[at + column], b[at + column], zero(), zero()
                for j in range(N):
                    s = before[j * LANES]
                    da_t += s * spread(dfound, at + j)
                    s = s * decay + b_t * spread(found, at + j) + k_t * spread(v, at + j)
                    dr_t += s * spread(dy, at + j)
                    before[strip + j * LANES] = s
                dr[at + column], da[at + column] = dr_t, da_t
            for t in range(length - 1, -1, -1):
                at, before = origin + (chunk * CHUNK + t) * stride, history + t * strip
                prefetch((v, found, dy, dfound), at - CHUNK * stride, N)
                prefetch((w, k, b), at - CHUNK * stride + column, LANES)
                decay, r_t, a_t = exp(w[at + column]), r[at + column], a[at + column]
                dk_t, db_t, ddecay = zero(), zero(), zero()
                for j in range(N):
                    g = dstate[j * LANES] + r_t * spread(dy, at + j)
                    dk_t += g * spread(v, at + j)
                    db_t += g * spread(found, at + j)
                    ddecay += g * before[j * LANES]
                    dstate[j * LANES] = g * decay + a_t * spread(dfound, at + j)
                dw[at + column], dk[at + column], db[at + column] = ddecay * decay, dk_t, db_t
        for j in range(N):
            dstates[(head * N + j) * N + column] = dstate[j * LANES]


def forward(r: Tensor, w: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, state: Tensor) -> list[Tensor]:
    B, T, H, N = k.shape
    y, found, last = torch.empty_like(v), torch.empty_like(v), torch.empty_like(state)
    scratch = per_thread(k, LANES + 1, N)
    _forward(B * H * N // LANES, k.numel() * N, r, w, k, v, a, b, state, y, found, last, scratch, T, H, N)
    return [y, last, found]


def backward(*tensors: Tensor) -> list[Tensor]:
    r, w, k, v, a, b, state, found, dy, dstate = tensors
    B, T, H, N = k.shape
    size = B * H * N // LANES, k.numel() * N
    dr, dw, dk, dv, da, db, dfound = (torch.empty_like(k) for _ in range(7))
    _along_values(*size, r, w, k, a, b, dy, dstate, dv, dfound, per_thread(k, LANES + 1, N), T, H, N)
    dstate = dstate.clone()
    _along_keys(
        *size, r, w, k, v, a, b, state, found, dy, dfound, dstate, dr, dw, dk, da, db, strip_scratch(k), T, H, N
    )
    return [dr, dw, dk, dv, da, db, dstate]
