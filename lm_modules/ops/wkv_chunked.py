"""The backend of `wkv` for any device: chunked, in plain float32 PyTorch.

Decays are only ever multiplied together, and never divided by each other, so no input makes them overflow.
L is the length of a chunk.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from .custom_op import Outputs, Recurrence, register_recurrence

CHUNK = 64  # Tokens. A power of two.


def run(op: str, inputs: list[Tensor], state: Tensor, cu_seqlens: Tensor | None) -> Outputs:
    """Run `wkv4`, `wkv6` or `wkv7`. `wkv.run_on` describes the arguments."""
    return _OPS[op]([x.float() for x in (*inputs, state)], cu_seqlens)


def run_packed(recurrence: Recurrence, *tensors: Tensor, cu_seqlens: list[int] | None) -> Outputs:
    """Run a recurrence that knows no `cu_seqlens` on packed documents, in a few batches and without padding.

    Each length is a sum of powers of two. For each power, one call takes that many tokens from every document whose
    length has that bit set. The last of `tensors` is the state.
    """
    if cu_seqlens is None:
        return recurrence(*tensors)
    *inputs, state = tensors
    offsets = torch.tensor(cu_seqlens, device="cpu")
    lengths, next_token = offsets.diff(), offsets[:-1]

    calls = []  # For each call, its documents [rows] and the indices of its tokens [rows, size].
    for bit in range(int(lengths.max()).bit_length()):
        size = 1 << bit
        documents = (lengths & size).nonzero()[:, 0]
        if len(documents):
            calls.append((documents, next_token[documents, None] + torch.arange(size, device="cpu")))
            next_token = next_token + (lengths & size)

    # One gather for each input puts its tokens in the order of the calls.
    order = torch.cat([tokens.flatten() for _, tokens in calls]).to(state.device, non_blocking=True)
    batches: list[list[Tensor]] = [[] for _ in calls]
    for x in inputs:
        if x.dim() > 2:
            pieces = x[0].index_select(0, order).split([tokens.numel() for _, tokens in calls])
            for batch, piece, (_, tokens) in zip(batches, pieces, calls, strict=True):
                batch.append(piece.unflatten(0, tokens.shape))
        else:  # A parameter.
            for batch in batches:
                batch.append(x)

    ys = []
    for batch, (documents, _) in zip(batches, calls, strict=True):
        documents = documents.to(state.device, non_blocking=True)
        y, next_state = recurrence(*batch, state.index_select(0, documents))
        state = state.index_copy(0, documents, next_state)
        ys.append(y.flatten(0, 1))
    return torch.cat(ys).index_select(0, order.argsort())[None], state


def _wkv4(w: Tensor, u: Tensor, k: Tensor, v: Tensor, state: Tensor) -> Outputs:
    """The channels do not mix, so this is a parallel scan, in which each token is a state of its own."""
    tokens = torch.stack([v, torch.ones_like(v), k], dim=2)  # [B, T, 3, C]
    states = _scan(torch.cat([state[:, None], tokens], dim=1), w)  # [B, T + 1, 3, C]
    # A bonus for the newest token is the same as a decay of all the others.
    numerator, denominator, _ = _add_states(states[:, :-1], tokens, u).unbind(2)
    return numerator / denominator, states[:, -1].clone()


def _add_states(earlier: Tensor, later: Tensor, decay: Tensor) -> Tensor:
    """The sum of two RWKV-4 states [B, T, 3, C], the earlier one times exp(-decay)."""
    sums1, exponent1 = earlier.split(2, dim=2)
    sums2, exponent2 = later.split(2, dim=2)
    exponent = torch.maximum(exponent1 - decay, exponent2)
    # The large terms cancel first, so a small decay is not rounded away beside a large exponent.
    sums = sums1 * (exponent1 - exponent - decay).exp() + sums2 * (exponent2 - exponent).exp()
    return torch.cat([sums, exponent], dim=2)


def _scan(states: Tensor, decay: Tensor) -> Tensor:
    """The running sums of RWKV-4 states [B, T, 3, C]: add neighbours in pairs, and scan the pairs."""
    length = states.shape[1]
    if length == 1:
        return states
    even, odd = F.pad(states, (0, 0, 0, 0, 0, length % 2)).unflatten(1, (-1, 2)).unbind(2)
    odd = _scan(_add_states(even, odd, decay), 2 * decay)
    even = torch.cat([even[:, :1], _add_states(odd[:, :-1], even[:, 1:], decay)], dim=1)
    return torch.stack([even, odd], dim=2).flatten(1, 2)[:, :length]


def _wkv6(r: Tensor, k: Tensor, w: Tensor, u: Tensor, v: Tensor, state: Tensor) -> Outputs:
    shape = v.shape
    bonus = (r * u * k).sum(-1, keepdim=True)
    r, k, w, v, bonus = map(_to_chunks, (r, k, w, v, bonus))
    scores, r, k, decay = _decayed_scores(r, k, w)

    state = state.flatten(0, 1)
    chunk_states = []  # The state before each chunk.
    for factor, term in zip(decay.mT, k.mT @ v, strict=True):
        chunk_states.append(state)
        state = torch.addcmul(term, factor, state)
    y = r @ torch.stack(chunk_states) + scores @ v + bonus * v
    return _from_chunks(y, shape), state.unflatten(0, (shape[0], -1))


def _wkv7(r: Tensor, w: Tensor, k: Tensor, a: Tensor, b: Tensor, v: Tensor, state: Tensor) -> Outputs:
    """With z = S a, a token adds z bᵀ and v kᵀ to the decayed state. So b and k are keys, and a and r are queries."""
    shape = v.shape
    r, w, k, a, b, v = map(_to_chunks, (r, w, k, a, b, v))
    rb_diagonal = (r * b).sum(-1, keepdim=True)
    rk_diagonal = (r * k).sum(-1, keepdim=True)
    queries = torch.stack([a, r * w.exp()])[:, None]
    scores, queries, keys, decay = _decayed_scores(queries, torch.stack([b, k]), w)
    (ab, ak), (rb, rk) = scores
    a, r = queries.squeeze(1)
    b, k = keys

    # z = a S + ak v + ab z, solved as z = from_state S + from_values.
    inverse = _triangular_inverse(ab)
    from_state = inverse @ a
    from_values = inverse @ (ak @ v)

    factors = decay * torch.eye(shape[-1], dtype=w.dtype, device=w.device) + b.mT @ from_state
    state = state.flatten(0, 1).mT
    chunk_states = []  # The state before each chunk.
    for factor, term in zip(factors, b.mT @ from_values + k.mT @ v, strict=True):
        chunk_states.append(state)
        state = torch.baddbmm(term, factor, state)
    before = torch.stack(chunk_states)
    z = from_state @ before + from_values
    y = r @ before + rb @ z + rk @ v + rb_diagonal * z + rk_diagonal * v
    return _from_chunks(y, shape), state.mT.unflatten(0, (shape[0], -1))


def _decayed_scores(queries: Tensor, keys: Tensor, w: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each query times each earlier key of its chunk, decayed by the tokens strictly between the two.

    Blocks of 1, 2, 4... tokens are joined in pairs. Keys are kept decayed to the end of their block and queries from
    the start of theirs, so the scores between the two blocks of a pair are a plain matmul.

    Returns:
        The scores [..., L, L], the queries decayed from the chunk's start and the keys decayed to its end [..., L, N],
        and the whole chunk's decay [..., 1, N].
    """
    length = w.shape[-2]
    scores = w.new_zeros(*torch.broadcast_shapes(queries.shape[:-2], keys.shape[:-2]), length, length)
    for level in range(length.bit_length() - 1):
        scores = torch.where(_pair_mask(length, level, w.device), queries @ keys.mT, scores)
        left, right = w.unflatten(-2, (-1, 2)).unbind(-2)  # w holds the log decay of each block.
        zeros = torch.zeros_like(left)
        queries = _decay_blocks(queries, zeros, left)
        keys = _decay_blocks(keys, right, zeros)
        w = left + right
    return scores, queries, keys, w.exp()


def _decay_blocks(x: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Decay the left and the right block of each pair in x [..., L, N] by the log decays [..., pairs, N]."""
    factors = torch.stack([left, right], dim=-2).flatten(-3, -2).exp()
    return (x.unflatten(-2, (factors.shape[-2], -1)) * factors.unsqueeze(-2)).flatten(-3, -2)


def _triangular_inverse(lower: Tensor) -> Tensor:
    """The inverse of (1 - lower) for a strictly lower triangle, built up from the inverses of its diagonal blocks."""
    length = lower.shape[-1]
    inverse = torch.eye(length, dtype=lower.dtype, device=lower.device)
    for level in range(length.bit_length() - 1):
        inverse = inverse + inverse @ (lower * _pair_mask(length, level, lower.device)) @ inverse
    return inverse


def _pair_mask(length: int, level: int, device: torch.device) -> Tensor:
    """[L, L]: true where the row is in the right block, and the column in the left, of a pair of 2 ** level tokens."""
    block = torch.arange(length, device=device) // 2**level
    return (block[:, None] == block + 1) & (block % 2 == 0)


def _to_chunks(x: Tensor) -> Tensor:
    """[B, T, H, N] to [chunks, B × H, L, N]. The padding is zeros, which neither add to a state nor decay it."""
    length = min(CHUNK, 1 << (x.shape[1] - 1).bit_length())
    x = F.pad(x, (0, 0, 0, 0, 0, -x.shape[1] % length))
    return x.unflatten(1, (-1, length)).permute(1, 0, 3, 2, 4).flatten(1, 2).contiguous()


def _from_chunks(x: Tensor, shape: torch.Size) -> Tensor:
    """[chunks, B × H, L, N] to `shape`, which is [B, T, H, N]."""
    return x.unflatten(1, (shape[0], -1)).permute(1, 0, 3, 2, 4).flatten(1, 2)[:, : shape[1]]


_OPS = {
    "wkv4": register_recurrence("chunked_wkv4", partial(run_packed, _wkv4)),
    "wkv6": register_recurrence("chunked_wkv6", partial(run_packed, _wkv6)),
    "wkv7": register_recurrence("chunked_wkv7", partial(run_packed, _wkv7)),
}
