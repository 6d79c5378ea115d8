"""RWKV's recurrences, one token at a time. Every faster form is tested against these.

All forms share these signatures. They compute in float32 (here in float64, if given that), return y in the dtype
of v, and are differentiable in every tensor. A state of None is an empty history.

With `lengths`, integers [D] on the CPU, B is 1 and that row holds D documents end to end. Each has its own row of the
state, going in and coming out, and sees no other.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from .documents import has_tokens

NO_EXPONENT = -1e38  # The largest exponent of an empty sum. It is finite, so that differences of two are too.


def precise(x: Tensor) -> Tensor:
    """`x` in float32 or better."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def empty_state(v: Tensor, lengths: Tensor | None = None) -> Tensor:
    """The state before any token, for values [B, T, C] (RWKV-4) or [B, T, H, N]."""
    rows = (v if lengths is None else lengths).shape[0]
    if v.dim() == 4:
        return precise(v.new_zeros(rows, *v.shape[2:], v.shape[3]))
    zero = precise(v.new_zeros(rows, v.shape[2]))
    return torch.stack([zero, zero, zero + NO_EXPONENT], 1)


def _each_alone(
    recurrence: Callable[..., tuple[Tensor, Tensor]], inputs: list[Tensor], state: Tensor, lengths: Tensor
) -> tuple[Tensor, Tensor]:
    ys, states, begin = [], [], 0
    for row, end in enumerate(lengths.cumsum(0).tolist()):
        y, last = recurrence(*(x[:, begin:end] if has_tokens(x) else x for x in inputs), state[row : row + 1])
        ys.append(y)
        states.append(last)
        begin = end
    return torch.cat(ys, 1), torch.cat(states)


def wkv4(
    w: Tensor, u: Tensor, k: Tensor, v: Tensor, state: Tensor | None = None, lengths: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """RWKV-4: a mean of the values so far, weighted by exp(key - age × w), and by exp(key + u) for the newest.

    Args:
        w: The positive rate of decay, [C].
        u: The newest token's bonus, [C].
        k, v: [B, T, C].
        state: [B, 3, C]: the numerator and the denominator, both divided by exp(top), and top, their largest exponent.
    """
    state = empty_state(v, lengths) if state is None else state
    if lengths is not None:
        return _each_alone(wkv4, [w, u, k, v], state, lengths)
    w, u = precise(w), precise(u)
    num, den, top = state.unbind(1)
    ys = []
    for k_t, v_t in zip(precise(k).unbind(1), precise(v).unbind(1), strict=True):
        peak = torch.maximum(top, u + k_t)
        old, new = torch.exp(top - peak), torch.exp(u + k_t - peak)
        ys.append((old * num + new * v_t) / (old * den + new))
        peak = torch.maximum(top - w, k_t)
        old, new = torch.exp(top - peak - w), torch.exp(k_t - peak)
        num, den, top = old * num + new * v_t, old * den + new, peak
    return torch.stack(ys, 1).to(v.dtype), torch.stack([num, den, top], 1)


def wkv6(
    r: Tensor, k: Tensor, v: Tensor, w: Tensor, u: Tensor, state: Tensor | None = None, lengths: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """RWKV-5 and 6: y = rᵀ(S + diag(u) k vᵀ), then S ← diag(exp w) S + k vᵀ.

    Args:
        r, k, v: [B, T, H, N].
        w: The logarithm of the decay, at most 0, [B, T, H, N].
        u: The newest token's bonus, [H, N].
        state: S, [B, H, N key, N value].
    """
    state = empty_state(v, lengths) if state is None else state
    if lengths is not None:
        return _each_alone(wkv6, [r, k, v, w, u], state, lengths)
    ys = []
    with torch.autocast(k.device.type, enabled=False):
        for r_t, k_t, v_t, w_t in zip(*(precise(x).unbind(1) for x in (r, k, v, w)), strict=True):
            outer = k_t[..., :, None] * v_t[..., None, :]
            ys.append((r_t[..., None, :] @ (state + u[..., None] * outer)).squeeze(-2))
            state = w_t.exp()[..., None] * state + outer
    return torch.stack(ys, 1).to(v.dtype), state


def wkv7(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    state: Tensor | None = None,
    lengths: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """RWKV-7: S ← S diag(exp w) + (S a) bᵀ + v kᵀ, then y = S r.

    Args:
        r, k, v, a, b: [B, T, H, N].
        w: The logarithm of the decay, at most 0, [B, T, H, N].
        state: S, [B, H, N value, N key].
    """
    state = empty_state(v, lengths) if state is None else state
    if lengths is not None:
        return _each_alone(wkv7, [r, w, k, v, a, b], state, lengths)
    ys = []
    with torch.autocast(k.device.type, enabled=False):
        for r_t, w_t, k_t, v_t, a_t, b_t in zip(*(precise(x).unbind(1) for x in (r, w, k, v, a, b)), strict=True):
            erased = (state @ a_t[..., None]) * b_t[..., None, :]
            state = state * w_t.exp()[..., None, :] + erased + v_t[..., :, None] * k_t[..., None, :]
            ys.append((state @ r_t[..., None]).squeeze(-1))
    return torch.stack(ys, 1).to(v.dtype), state
