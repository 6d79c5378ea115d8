"""Causal self-attention, with a KV cache, packed documents and a sliding window."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...batch import context_on_host, implied_positions
from ...ops.attention import attention, prefers_cu_seqlens
from ...ops.attention_varlen import varlen_attention, varlen_is_usable
from ...ops.cuda import to_compute_type
from ...ops.elementwise import apply_rope
from ...ops.linear import Linear
from ..state import State
from .feed_forward import RMSNorm

KVCache = dict[str, Any]  # A block's `key` and `value` of earlier calls, each [batch, heads, time, head size].


class Varlen(NamedTuple):
    """A mask in the terms of `varlen_attention`, with the position ids for a layer that cannot use that kernel."""

    cu_seqlens: Tensor
    max_seqlen: int
    window: int | None
    positions: Tensor


class AttentionMask(NamedTuple):
    """The keys that each token sees. A forward pass works it out once, for all its blocks.

    Attributes:
        dense: [batch or 1, 1, time, keys]. If neither this nor `varlen` is given, attention is plainly causal.
        cu_seqlens: On a CPU, the same as the documents' offsets, where attending within each is the faster way.
        varlen: On CUDA, in place of both.
        capacity: If not 0, the KV cache has this fixed length.
        slot: Where the new token goes in such a cache. As in `State`, a tensor has attention run over all of it.
    """

    dense: Tensor | None = None
    cu_seqlens: Tensor | None = None
    varlen: Varlen | None = None
    capacity: int = 0
    slot: int | Tensor = 0


def positions_and_mask(
    tokens: Tensor, state: State | None, positions: Tensor | None, window: int | None = None
) -> tuple[Tensor, AttentionMask]:
    """The position ids, [batch or 1, time], and the attention mask, from the arguments of `Network.features`.

    A token sees back to the start of its document, and at most `window` tokens with itself.
    """
    state = state or State()
    (rows, new), past = tokens.shape, state.position
    if state.slot is None:
        queries, keys = torch.arange(past, past + new, device=tokens.device)[None], past + new
        mask = AttentionMask(capacity=state.capacity, slot=past)
    else:
        queries, keys = state.slot[None], state.capacity
        mask = AttentionMask(capacity=state.capacity, slot=state.slot)

    if positions is None:
        positions = implied_positions(tokens)
    cu_seqlens, max_seqlen = None, new
    if positions is None:
        positions = queries
        # Causal attention aligns the first query with the first key, so after a past it serves only a single token.
        is_causal = past == 0 or (new == 1 and state.slot is None)
        if is_causal and (window is None or keys <= window):
            return positions, mask
        if tokens.is_cuda and past == 0:
            cu_seqlens = torch.arange(0, (rows + 1) * new, new, device="cpu")
    elif past == 0 and len(positions) == rows and not torch.compiler.is_compiling():
        context = context_on_host(positions)
        cu_seqlens, max_seqlen = context.cu_seqlens, context.max_seqlen

    if cu_seqlens is not None:
        if tokens.is_cuda:
            on_device = cu_seqlens.int().to(tokens.device, non_blocking=True)
            return positions, mask._replace(varlen=Varlen(on_device, max_seqlen, window, positions))
        if (window is None or max_seqlen <= window) and prefers_cu_seqlens(cu_seqlens, new, tokens.device):
            mask = mask._replace(cu_seqlens=cu_seqlens)
    return positions, mask._replace(dense=_dense_mask(queries, keys, positions, window))


def _dense_mask(queries: Tensor, keys: int, positions: Tensor, window: int | None) -> Tensor:
    """`queries` [1, time] are the new tokens' indices among so many keys."""
    distance = queries[..., None] - torch.arange(keys, device=queries.device)
    reach = positions if window is None else positions.clamp(max=window - 1)
    return ((distance >= 0) & (distance <= reach[..., None]))[:, None]


def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: AttentionMask, cache: KVCache | None, dropout: float
) -> Tensor:
    """Attention from [batch, time, heads, head size] to [batch, time, width]. `cache` gains the keys and values."""
    if cache is not None:
        key, value = _cached(cache, "key", key, mask), _cached(cache, "value", value, mask)
    varlen, time = mask.varlen, query.shape[1]
    if varlen is None:
        # A compiled block takes the dense mask, whose shape is the same for every batch.
        if torch.compiler.is_compiling() or mask.cu_seqlens is None:
            return attention(query, key, value, mask=mask.dense, dropout=dropout).flatten(2)
        return attention(query, key, value, cu_seqlens=mask.cu_seqlens, dropout=dropout).flatten(2)
    if not dropout and varlen_is_usable(query, value):
        # Compiled, each number would get its own graph.
        max_seqlen = time if torch.compiler.is_compiling() else varlen.max_seqlen
        return varlen_attention(query, key, value, varlen.cu_seqlens, max_seqlen, varlen.window).flatten(2)
    dense = _dense_mask(torch.arange(time, device=query.device)[None], time, varlen.positions, varlen.window)
    return attention(query, key, value, mask=dense, dropout=dropout).flatten(2)


def _cached(cache: KVCache, name: str, new: Tensor, mask: AttentionMask) -> Tensor:
    """Add keys or values [batch, time, heads, head size] to the cache, and return all to attend to, in that layout."""
    new = new.transpose(1, 2)
    if not mask.capacity:
        cache[name] = torch.cat((cache[name], new), 2) if name in cache else new
        return cache[name].transpose(1, 2)
    room = mask.capacity - cache[name].shape[2]
    if room:
        cache[name] = F.pad(cache[name], (0, 0, 0, room)).contiguous()
    if isinstance(mask.slot, Tensor):
        return cache[name].index_copy_(2, mask.slot, new).transpose(1, 2)
    cache[name][:, :, mask.slot : mask.slot + 1] = new
    return cache[name][:, :, : mask.slot + 1].transpose(1, 2)


class GroupedQueryAttention(nn.Module):
    """Attention with RoPE, in which several query heads may share a key and a value head (GQA).

    The three projections are separate, and the number of heads is read from their outputs. So tensor parallelism can
    split each by whole heads, with torch's stock plans.

    Args:
        qk_norm_eps: If given, an RMSNorm with this epsilon acts on each head of the queries and keys.
    """

    def __init__(
        self,
        n_embd: int,
        n_head: int,
        n_kv_head: int,
        head_size: int,
        qkv_bias: bool = False,
        qk_norm_eps: float | None = None,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.head_size = head_size
        self.dropout = dropout
        self.query = Linear(n_embd, n_head * head_size, qkv_bias)
        self.key = Linear(n_embd, n_kv_head * head_size, qkv_bias)
        self.value = Linear(n_embd, n_kv_head * head_size, qkv_bias)
        self.output = Linear(n_head * head_size, n_embd, bias=False)
        self.has_qk_norm = qk_norm_eps is not None
        if self.has_qk_norm:
            self.query_norm = RMSNorm(head_size, qk_norm_eps)
            self.key_norm = RMSNorm(head_size, qk_norm_eps)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: AttentionMask, cache: KVCache | None) -> Tensor:
        heads = (*x.shape[:2], -1, self.head_size)
        x = to_compute_type(x)
        query = self.query(x).view(heads)
        key = self.key(x).view(heads)
        value = self.value(x).view(heads)
        if self.has_qk_norm:
            query, key = to_compute_type(self.query_norm(query)), to_compute_type(self.key_norm(key))
        query, key = apply_rope(query, cos, sin), apply_rope(key, cos, sin)
        dropout = self.dropout if self.dropout and self.training else 0.0  # Without any, one graph serves both modes.
        return self.output(attend(query, key, value, mask, cache, dropout))
