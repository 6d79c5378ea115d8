"""The recurrences in plain PyTorch, for any device: float32 matrix products and element-wise work, nothing else.

Decays are only ever multiplied together, and never divided by each other, so no input makes them overflow.
`reference.py` states what each function computes.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from .documents import side_by_side
from .opaque import Op, opaque
from .reference import empty_state

CHUNK = 64  # Tokens. A power of two.


def wkv4(
    w: Tensor, u: Tensor, k: Tensor, v: Tensor, state: Tensor | None = None, lengths: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    return _run(_wkv4_op, [w, u, k], v, state, lengths)


def wkv6(
    r: Tensor, k: Tensor, v: Tensor, w: Tensor, u: Tensor, state: Tensor | None = None, lengths: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    return _run(_wkv6_op, [r, k, w, u], v, state, lengths)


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
    return _run(_wkv7_op, [r, w, k, a, b], v, state, lengths)


def _run(
    op: Op, others: list[Tensor], v: Tensor, state: Tensor | None, lengths: Tensor | None
) -> tuple[Tensor, Tensor]:
    y, state = op([x.float() for x in (*others, v, empty_state(v, lengths) if state is None else state)], lengths)
    return y.to(v.dtype), state


def _wkv4(w: Tensor, u: Tensor, k: Tensor, v: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    # The channels do not mix, so this one is a parallel scan. Each token is a state of its own.
    tokens = torch.stack([v, torch.ones_like(v), k], dim=2)
    states = _scan(torch.cat([state[:, None], tokens], dim=1), w)  # [B, T + 1, 3, C]
    numerator, denominator, _ = _join(states[:, :-1], tokens, u).unbind(2)  # A bonus for one is a decay for the rest.
    return numerator / denominator, states[:, -1].clone()


def _join(earlier: Tensor, later: Tensor, decay: Tensor) -> Tensor:
    """The sum of two RWKV-4 states [B, T, 3, C], the earlier one times exp(-decay)."""
    (sums1, exponent1), (sums2, exponent2) = earlier.split(2, dim=2), later.split(2, dim=2)
    exponent = torch.maximum(exponent1 - decay, exponent2)
    # The large terms cancel first, so a small decay is not rounded away beside a large exponent.
    sums = sums1 * (exponent1 - exponent - decay).exp() + sums2 * (exponent2 - exponent).exp()
    return torch.cat([sums, exponent], dim=2)


def _scan(states: Tensor, decay: Tensor) -> Tensor:
    """The running sums of states [B, T, 3, C], from those of half as many pairs."""
    length = states.shape[1]
    if length == 1:
        return states
    even, odd = F.pad(states, (0, 0, 0, 0, 0, length % 2)).unflatten(1, (-1, 2)).unbind(2)
    odd = _scan(_join(even, odd, decay), 2 * decay)
    even = torch.cat([even[:, :1], _join(odd[:, :-1], even[:, 1:], decay)], dim=1)
    return torch.stack([even, odd], dim=2).flatten(1, 2)[:, :length]


def _wkv6(r: Tensor, k: Tensor, w: Tensor, u: Tensor, v: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    shape = v.shape
    r, k, w, v, bonus = map(_to_chunks, (r, k, w, v, (r * u * k).sum(-1, keepdim=True)))
    scores, r, k, decay = _decayed_scores(r, k, w)
    state = state.flatten(0, 1)
    starts = []
    for factor, term in zip(decay.mT, k.mT @ v, strict=True):
        starts.append(state)
        state = torch.addcmul(term, factor, state)
    y = r @ torch.stack(starts) + scores @ v + bonus * v
    return _from_chunks(y, shape), state.unflatten(0, (shape[0], -1))


def _wkv7(r: Tensor, w: Tensor, k: Tensor, a: Tensor, b: Tensor, v: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    # With z = S a, a token adds both z bT and v kT to the decayed state: two keys, b and k, read by a and by r.
    shape = v.shape
    r, w, k, a, b, v = map(_to_chunks, (r, w, k, a, b, v))
    own_b, own_k = (r * b).sum(-1, keepdim=True), (r * k).sum(-1, keepdim=True)
    scores, queries, keys, decay = _decayed_scores(torch.stack([a, r * w.exp()])[:, None], torch.stack([b, k]), w)
    ((ab, ak), (rb, rk)), (a, r), (b, k) = scores, queries.squeeze(1), keys

    # z = a S + ak v + ab z, solved as z = from_state S + from_values.
    inverse = _inverse(ab)
    from_state, from_values = inverse @ a, inverse @ (ak @ v)
    factors = decay * torch.eye(shape[-1], dtype=w.dtype, device=w.device) + b.mT @ from_state
    state = state.flatten(0, 1).mT
    starts = []
    for factor, term in zip(factors, b.mT @ from_values + k.mT @ v, strict=True):
        starts.append(state)
        state = torch.baddbmm(term, factor, state)
    start = torch.stack(starts)
    z = from_state @ start + from_values
    y = r @ start + rb @ z + rk @ v + own_b * z + own_k * v
    return _from_chunks(y, shape), state.mT.unflatten(0, (shape[0], -1))


def _decayed_scores(queries: Tensor, keys: Tensor, w: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each query times each earlier key of its chunk, decayed by the tokens strictly between the two.

    Blocks of 1, 2, 4... tokens are joined in pairs. Keys are kept decayed to the end of their block and queries from
    the start of theirs, so across the seam of a pair a score is a plain product.

    Returns:
        The scores [..., L, L], the queries decayed from the chunk's start and the keys decayed to its end [..., L, N],
        and the whole chunk's decay [..., 1, N].
    """
    length = w.shape[-2]
    scores = w.new_zeros(*torch.broadcast_shapes(queries.shape[:-2], keys.shape[:-2]), length, length)
    for level in range(length.bit_length() - 1):
        scores = torch.where(_seams(length, level, w.device), queries @ keys.mT, scores)
        left, right = w.unflatten(-2, (-1, 2)).unbind(-2)  # w holds the log decay of each block.
        zero = torch.zeros_like(left)
        queries, keys = _decay_blocks(queries, zero, left), _decay_blocks(keys, right, zero)
        w = left + right
    return scores, queries, keys, w.exp()


def _decay_blocks(x: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Decay the left and the right block of each pair in x [..., L, N] by their logarithms [..., pairs, N]."""
    factors = torch.stack([left, right], dim=-2).flatten(-3, -2).exp()
    return (x.unflatten(-2, (factors.shape[-2], -1)) * factors.unsqueeze(-2)).flatten(-3, -2)


def _inverse(lower: Tensor) -> Tensor:
    """The inverse of (1 - lower) for a strictly lower triangle, from the inverses of its diagonal blocks."""
    length = lower.shape[-1]
    inverse = torch.eye(length, dtype=lower.dtype, device=lower.device)
    for level in range(length.bit_length() - 1):
        inverse = inverse + inverse @ (lower * _seams(length, level, lower.device)) @ inverse
    return inverse


def _seams(length: int, level: int, device: torch.device) -> Tensor:
    """[L, L]: whether the row is in the right, and the column in the left, of one pair of blocks of 2 ** level."""
    block = torch.arange(length, device=device) // 2**level
    return (block[:, None] == block + 1) & (block % 2 == 0)


def _to_chunks(x: Tensor) -> Tensor:
    """[B, T, H, N] to [chunks, B * H, L, N]. The padding is zeros, which neither add to a state nor decay it."""
    length = min(CHUNK, 1 << (x.shape[1] - 1).bit_length())
    x = F.pad(x, (0, 0, 0, 0, 0, -x.shape[1] % length))
    return x.unflatten(1, (-1, length)).permute(1, 0, 3, 2, 4).flatten(1, 2).contiguous()


def _from_chunks(x: Tensor, shape: torch.Size) -> Tensor:
    return x.unflatten(1, (shape[0], -1)).permute(1, 0, 3, 2, 4).flatten(1, 2)[:, : shape[1]]


_wkv4_op, _wkv6_op, _wkv7_op = (opaque(f"chunked{f.__name__}", partial(side_by_side, f)) for f in (_wkv4, _wkv6, _wkv7))
