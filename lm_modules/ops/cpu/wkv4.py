"""Kernels for RWKV-4's recurrence. Channels are independent, so a task is one vector of them in one sequence.

A thread takes all its channels through a token before the next, to read memory in order. w and u are [C], k, v and y
are [B, T, C], and a state is [3, C]: the numerator `num`, the denominator `den`, and their largest exponent `top`.
"""

import torch
from torch import Tensor

from . import LANES
from .launch import Arguments, Kernel
from .simd import Vector, exp, if_less, inline, zero


@inline
def _channels(begin: int, end: int, sequence: int, C: int) -> tuple[int, int]:
    """The range of this sequence's channels that belong to the tasks from `begin` to `end`."""
    return max(begin * LANES - sequence * C, 0), min(end * LANES - sequence * C, C)


@inline
def _output_weights(top: Vector, u: Vector, k: Vector) -> tuple[Vector, Vector]:
    """The weights of the past and of the newest token in y. The larger is 1."""
    lead = top - k - u
    smaller = exp(if_less(lead, 0.0, lead, 0.0 - lead))
    return if_less(lead, 0.0, smaller, 1.0), if_less(lead, 0.0, 1.0, smaller)


@inline
def _update_weights(top: Vector, w: Vector, k: Vector) -> tuple[Vector, Vector, Vector]:
    """The weights of the past and of the newest token in the next state, and that state's `top`."""
    peak = if_less(top - w, k, k, top - w)
    # Subtracting w last makes up for the rounding of `peak`, which with large keys can be more than w itself.
    return exp(top - peak - w), exp(k - peak), peak


@Kernel
def _forward(thread: int, begin: int, end: int, arguments: Arguments) -> None:
    w, u, k, v, states, y, T, C = arguments[0]
    for sequence in range(begin * LANES // C, (end * LANES - 1) // C + 1):
        first, last = _channels(begin, end, sequence, C)
        state = states + sequence * 3 * C
        for row in range(sequence * T * C, (sequence + 1) * T * C, C):
            for c in range(first, last, LANES):
                k_t, v_t, num, den, top = k[row + c], v[row + c], state[c], state[C + c], state[2 * C + c]
                old, new = _output_weights(top, u[c], k_t)
                y[row + c] = (old * num + new * v_t) / (old * den + new)
                old, new, peak = _update_weights(top, w[c], k_t)
                state[c], state[C + c], state[2 * C + c] = old * num + new * v_t, old * den + new, peak


@Kernel
def _backward(thread: int, begin: int, end: int, arguments: Arguments) -> None:
    w, u, k, v, states, dy, dws, dus, dk, dv, dstates, scratch, by_thread, T, C = arguments[0]
    for sequence in range(begin * LANES // C, (end * LANES - 1) // C + 1):
        # [T + 2, 3, C]: the state before each token and after the last, and room for `dscale`.
        history = scratch + (thread if by_thread else sequence) * (T + 2) * 3 * C
        first, last = _channels(begin, end, sequence, C)
        state, dstate = states + sequence * 3 * C, dstates + sequence * 3 * C
        dw, du = dws + sequence * C, dus + sequence * C
        for c in range(first, last, LANES):
            history[c], history[C + c], history[2 * C + c] = state[c], state[C + c], state[2 * C + c]
        for t in range(T):
            row, state, after = (sequence * T + t) * C, history + t * 3 * C, history + (t + 1) * 3 * C
            for c in range(first, last, LANES):
                old, new, peak = _update_weights(state[2 * C + c], w[c], k[row + c])
                num, den = old * state[c] + new * v[row + c], old * state[C + c] + new
                after[c], after[C + c], after[2 * C + c] = num, den, peak

        # `dscale` is dnum·num + dden·den, the gradient for scaling both sums. The two terms nearly cancel while one
        # key dominates, so it has a recurrence of its own, in which nothing does.
        # No y depends on which exponent scales the sums. Only the final state does, and that part of the gradient
        # travels back in the exponent's slot until it meets the key that set the maximum.
        state, dscale = history + T * 3 * C, history + (T + 1) * 3 * C
        for c in range(first, last, LANES):
            dscale[c] = dstate[c] * state[c] + dstate[C + c] * state[C + c]
            dstate[2 * C + c] -= dscale[c]
            dw[c] = du[c] = zero()
        for t in range(T - 1, -1, -1):
            row, state = (sequence * T + t) * C, history + t * 3 * C
            for c in range(first, last, LANES):
                k_t, v_t, num, den, top = k[row + c], v[row + c], state[c], state[C + c], state[2 * C + c]
                dnum, dden, dpeak = dstate[c], dstate[C + c], dstate[2 * C + c]
                gap = v_t * den - num

                kept, added, _ = _update_weights(top, w[c], k_t)
                inverse = 1.0 / (kept * den + added)
                # The gradients of log(kept) and log(added).
                dkept = kept * inverse * (dscale[c] * den - dnum * added * gap)
                dadded = added * inverse * (dscale[c] + dnum * kept * gap)
                dtop = if_less(top - w[c], k_t, 0.0, dpeak)

                old, new = _output_weights(top, u[c], k_t)
                inverse = 1.0 / (old * den + new)
                y_t, g = (old * num + new * v_t) * inverse, dy[row + c] * inverse
                dnew = g * new * old * gap * inverse

                dk[row + c], dv[row + c] = dnew + dadded + (dpeak - dtop), g * new + added * dnum
                du[c] += dnew
                dw[c] -= dkept + dtop
                dscale[c] = dkept - dnew
                dstate[c], dstate[C + c], dstate[2 * C + c] = kept * dnum + g * old, kept * dden - g * old * y_t, dtop
        for c in range(first, last, LANES):
            dstate[2 * C + c] += dscale[c]


def forward(w: Tensor, u: Tensor, k: Tensor, v: Tensor, state: Tensor) -> list[Tensor]:
    """y and the next state."""
    B, T, C = k.shape
    y, state = torch.empty_like(v), state.clone()
    _forward(B * C // LANES, 4 * k.numel(), w, u, k, v, state, y, T, C)
    return [y, state]


def backward(w: Tensor, u: Tensor, k: Tensor, v: Tensor, state: Tensor, dy: Tensor, dstate: Tensor) -> list[Tensor]:
    """The gradients of the arguments of `forward`."""
    B, T, C = k.shape
    dw, du = k.new_empty(B, C), k.new_empty(B, C)
    dk, dv, dstate = torch.empty_like(k), torch.empty_like(v), dstate.clone()
    by_thread = int(torch.get_num_threads() < B)  # Each thread has a history, or each sequence: whichever are fewer.
    scratch = k.new_empty(min(torch.get_num_threads(), B), T + 2, 3, C)
    _backward(B * C // LANES, 8 * k.numel(), w, u, k, v, state, dy, dw, du, dk, dv, dstate, scratch, by_thread, T, C)
    return [dw.sum(0), du.sum(0), dk, dv, dstate]
