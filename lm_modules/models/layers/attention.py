"""Causal self-attention, with a KV cache, packed documents and a sliding window."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...batch import context_on_host, implied_positions
from ...ops.attention import attention, prefers_cu_seqlens
from ...ops.elementwise import apply_rope
from ...ops.linear import Linear
from ..state import State
from .feed_forward import RMSNorm

KVCache = dict[str, Any]  # A block's `key` and `value` of earlier calls, each [batch, heads, time, head size].


class AttentionMask(NamedTuple):
    """The keys that each token sees. A forward pass works it out once, for all its blocks.

    Attributes:
        dense: [batch or 1, 1, time, past + time]. None: plain causal attention.
        cu_seqlens: The same as the documents' offsets, where attending within each document is the faster way.
    """

    dense: Tensor | None = None
    cu_seqlens: Tensor | None = None


def positions_and_mask(
    tokens: Tensor, state: State | None, positions: Tensor | None, window: int | None = None
) -> tuple[Tensor, AttentionMask]:
    """The position ids, [batch or 1, time], and the attention mask, from the arguments of `Network.features`.

    A token sees back to the start of its document, and at most `window` tokens with itself.
    """
    past = 0 if state is None else state.position
    new = tokens.shape[1]
    queries = torch.arange(past, past + new, device=tokens.device)[None]
    cu_seqlens = None
    if positions is None:
        positions = implied_positions(tokens)
    if positions is None:
        positions = queries
        # Causal attention aligns the first query with the first key, so after a past it serves only a single token.
        is_causal = past == 0 or new == 1
        if is_causal and (window is None or past + new <= window):
            return positions, AttentionMask()
    elif state is None:
        cu_seqlens = _faster_cu_seqlens(positions, len(tokens), window)
    distance = queries[..., None] - torch.arange(past + new, device=tokens.device)
    reach = positions if window is None else positions.clamp(max=window - 1)
    dense = (distance >= 0) & (distance <= reach[..., None])
    return positions, AttentionMask(dense[:, None], cu_seqlens)


def _faster_cu_seqlens(positions: Tensor, rows: int, window: int | None) -> Tensor | None:
    """The documents' offsets, if attention within each gives the same as the dense mask in less time."""
    if not positions.is_cpu or len(positions) != rows or torch.compiler.is_compiling():
        return None
    cu_seqlens = context_on_host(positions).cu_seqlens
    assert cu_seqlens is not None
    if window is not None and cu_seqlens.diff().max() > window:
        return None
    return cu_seqlens if prefers_cu_seqlens(cu_seqlens, positions.shape[1], positions.device) else None


def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: AttentionMask, cache: KVCache | None, dropout: float
) -> Tensor:
    """Attention from [batch, time, heads, head size] to [batch, time, width]. `cache` gains the keys and values."""
    if cache is not None:
        key, value = key.transpose(1, 2), value.transpose(1, 2)
        if cache:
            key = torch.cat((cache["key"], key), 2)
            value = torch.cat((cache["value"], value), 2)
        cache.update(key=key, value=value)
        key, value = key.transpose(1, 2), value.transpose(1, 2)
    # A compiled block takes the dense mask, whose shape is the same for every batch.
    if torch.compiler.is_compiling() or mask.cu_seqlens is None:
        return attention(query, key, value, mask=mask.dense, dropout=dropout).flatten(2)
    return attention(query, key, value, cu_seqlens=mask.cu_seqlens, dropout=dropout).flatten(2)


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
        query = self.query(x).view(heads)
        key = self.key(x).view(heads)
        value = self.value(x).view(heads)
        if self.has_qk_norm:
            query, key = self.query_norm(query), self.key_norm(key)
        query, key = apply_rope(query, cos, sin), apply_rope(key, cos, sin)
        dropout = self.dropout if self.training else 0.0
        return self.output(attend(query, key, value, mask, cache, dropout))
