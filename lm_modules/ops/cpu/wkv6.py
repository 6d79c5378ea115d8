"""The recurrence of RWKV-5 and 6. `matrix` explains the layout."""

import torch
from torch import Tensor

from . import LANES
from .launch import Arguments, Kernel, per_thread
from .matrix import AHEAD, CHUNK, copy_strip, locate, split_scratch, strip_scratch
from .simd import exp, prefetch, spread, total, zero


@Kernel
def _along_values(part: int, begin: int, end: int, arguments: Arguments) -> None:
    """y and the last state. Run backwards with r and k exchanged and dy for v, it gives dv and the first's gradient."""
    r, k, v, w, u, states, y, scratch, direction, T, H, N = arguments[0]
    decay, stride = scratch + part * N, direction * H * N
    for task in range(begin, end):
        head, at, column = locate(task, T, H, N)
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
                y_t += s * spread(r, at + i)
                state[i * N] = s * spread(decay, i) + v_t * spread(k, at + i)
            y[at + column] = y_t + total(newest) * v_t
            at += stride


@Kernel
def _along_keys(part: int, begin: int, end: int, arguments: Arguments) -> None:
    """The gradients of r, k, w and u. Both states come transposed."""
    r, k, v, w, u, states, dy, dstates, dr, dk, dw, du, scratch, T, H, N = arguments[0]
    dstate, history, starts = split_scratch(scratch, part, T, N)
    strip, stride, last_chunk = N * LANES, H * N, (T - 1) // CHUNK
    for task in range(begin, end):
        head, origin, column = locate(task, T, H, N)
        copy_strip(starts, states + (head * N * N + column), N, N)
        copy_strip(dstate, dstates + (head * N * N + column), N, N)
        for t in range(last_chunk * CHUNK):
            at = origin + t * stride
            prefetch((v,), at + 2 * AHEAD * stride, N)
            prefetch((k, w), at + 2 * AHEAD * stride + column, LANES)
            before, after = starts + (t + CHUNK - 1) // CHUNK * strip, starts + (t // CHUNK + 1) * strip
            decay, k_t = exp(w[at + column]), k[at + column]
            for j in range(N):
                after[j * LANES] = before[j * LANES] * decay + k_t * spread(v, at + j)

        bonus, dbonus = u[head % H * N + column], zero()
        for chunk in range(last_chunk, -1, -1):
            length = min(CHUNK, T - chunk * CHUNK)
            copy_strip(history, starts + chunk * strip, LANES, N)
            for t in range(length):
                at, before = origin + (chunk * CHUNK + t) * stride, history + t * strip
                prefetch((r, dk, dw, dr), at + column, LANES)
                decay, k_t = exp(w[at + column]), k[at + column]
                for j in range(N):
                    before[strip + j * LANES] = before[j * LANES] * decay + k_t * spread(v, at + j)
            for t in range(length - 1, -1, -1):
                at, before = origin + (chunk * CHUNK + t) * stride, history + t * strip
                prefetch((v, dy), at - CHUNK * stride, N)
                prefetch((k, w), at - CHUNK * stride + column, LANES)
                decay, r_t, k_t = exp(w[at + column]), r[at + column], k[at + column]
                dr_t, dk_t, ddecay, newest = zero(), zero(), zero(), zero()
                for j in range(N):
                    s, g, dy_j = before[j * LANES], dstate[j * LANES], spread(dy, at + j)
                    dr_t += s * dy_j
                    dk_t += g * spread(v, at + j)
                    ddecay += g * s
                    dstate[j * LANES] = g * decay + r_t * dy_j
                for j in range(0, N, LANES):
                    newest += v[at + j] * dy[at + j]
                newest = total(newest)
                dr[at + column], dk[at + column] = dr_t + newest * bonus * k_t, dk_t + newest * bonus * r_t
                dw[at + column] = ddecay * decay
                dbonus += newest * r_t * k_t
        du[head * N + column] = dbonus


def forward(r: Tensor, k: Tensor, v: Tensor, w: Tensor, u: Tensor, state: Tensor, direction: int = 1) -> list[Tensor]:
    B, T, H, N = k.shape
    y, state = torch.empty_like(v), state.clone()
    _along_values(B * H * N // LANES, k.numel() * N, r, k, v, w, u, state, y, per_thread(k, N), direction, T, H, N)
    return [y, state]


def backward(
    r: Tensor, k: Tensor, v: Tensor, w: Tensor, u: Tensor, state: Tensor, dy: Tensor, dstate: Tensor
) -> list[Tensor]:
    B, T, H, N = k.shape
    dr, dk, dw, du = torch.empty_like(r), torch.empty_like(k), torch.empty_like(w), k.new_empty(B, H, N)
    given = r, k, v, w, u, state.mT.contiguous(), dy, dstate.mT.contiguous()
    _along_keys(B * H * N // LANES, k.numel() * N, *given, dr, dk, dw, du, strip_scratch(k), T, H, N)
    dv, dstate = forward(k, r, dy, w, u, dstate, direction=-1)
    return [dr, dk, dv, dw, du.sum(0), dstate]
