"""LLaMA: pre-norm blocks with RMSNorm, rotary positions, grouped queries and a SwiGLU feed-forward.

Qwen2 adds biases to query, key and value, Qwen3 a norm over each query and key head, and Mistral a sliding window.

Query, key and value are separate matrices, and the number of heads is read from their outputs,
so tensor parallelism can split each by whole heads with torch's stock plans.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ...ops.elementwise import rms_norm, rotate, silu_gate
from ...ops.linear import Linear
from ..network import Head, Network, State
from ..transformer import TiedHead, attend, places
from .rotary import rotation


class RMSNorm(nn.RMSNorm):
    eps: float

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, eps=self.eps)


class Attention(nn.Module):
    def __init__(
        self,
        n_embd: int,
        n_head: int,
        n_kv_head: int,
        head_size: int,
        qkv_bias: bool,
        qk_norm: bool,
        norm_eps: float,
        dropout: float,
    ) -> None:
        super().__init__()
        self.head_size, self.dropout = head_size, dropout
        self.query = Linear(n_embd, n_head * head_size, qkv_bias)
        self.key = Linear(n_embd, n_kv_head * head_size, qkv_bias)
        self.value = Linear(n_embd, n_kv_head * head_size, qkv_bias)
        self.output = Linear(n_head * head_size, n_embd, bias=False)
        self.query_norm = RMSNorm(head_size, norm_eps) if qk_norm else None
        self.key_norm = RMSNorm(head_size, norm_eps) if qk_norm else None

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor | None, cache: dict[str, Any] | None) -> Tensor:
        heads = (*x.shape[:2], -1, self.head_size)
        query, key, value = self.query(x).view(heads), self.key(x).view(heads), self.value(x).view(heads)
        if self.query_norm and self.key_norm:
            query, key = self.query_norm(query), self.key_norm(key)
        query, key = _turn(query, cos, sin), _turn(key, cos, sin)
        return self.output(attend(query, key, value, cache, self.dropout if self.training else 0.0, mask))


def _turn(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`rotate`, by angles that all rows share or by one for each token of the batch."""
    return rotate(x.reshape(-1, len(cos), *x.shape[2:]), cos, sin).view(x.shape)


class FeedForward(nn.Module):
    def __init__(self, n_embd: int, n_ffn: int) -> None:
        super().__init__()
        self.gate = Linear(n_embd, n_ffn, bias=False)
        self.up = Linear(n_embd, n_ffn, bias=False)
        self.down = Linear(n_ffn, n_embd, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(silu_gate(self.up(x), self.gate(x)))


class Block(nn.Module):
    def __init__(self, att: Attention, n_embd: int, n_ffn: int, norm_eps: float) -> None:
        super().__init__()
        self.att_norm = RMSNorm(n_embd, norm_eps)
        self.att = att
        self.ffn_norm = RMSNorm(n_embd, norm_eps)
        self.ffn = FeedForward(n_embd, n_ffn)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor | None, cache: dict[str, Any] | None) -> Tensor:
        x = x + self.att(self.att_norm(x), cos, sin, mask, cache)
        return x + self.ffn(self.ffn_norm(x))


class LLaMANetwork(Network):
    separates_documents = True

    def __init__(
        self,
        vocab_size: int,
        n_layer: int,
        n_embd: int,
        n_head: int,
        n_kv_head: int,
        n_ffn: int,
        n_positions: int,
        rope_base: float,
        rope_scaling: dict[str, float] | None,
        norm_eps: float,
        tie_head: bool,
        dropout: float,
        qkv_bias: bool,
        qk_norm: bool,
        head_size: int | None,
        sliding_window: int | None,
        model_type: str | None,  # It changes nothing here.
        emb_lr_scale: float = 1.0,
        head_lr_scale: float = 1.0,
    ) -> None:
        super().__init__()
        self.rate_scales = {"emb.weight": emb_lr_scale, "head.weight": head_lr_scale}
        head_size = head_size or n_embd // n_head
        self.n_att, self.n_positions, self.sliding_window = n_head * head_size, n_positions, sliding_window
        self.rotary = (head_size, rope_base, rope_scaling)
        self.emb = None if tie_head else nn.Embedding(vocab_size, n_embd)
        attention = (n_embd, n_head, n_kv_head, head_size, qkv_bias, qk_norm, norm_eps, dropout)
        self.blocks = nn.ModuleList(Block(Attention(*attention), n_embd, n_ffn, norm_eps) for _ in range(n_layer))
        self.norm = RMSNorm(n_embd, norm_eps)
        self.head = (TiedHead if tie_head else Head)(n_embd, vocab_size)

    def features(self, tokens: Tensor, state: State | None, positions: Tensor | None = None) -> Tensor:
        positions, mask = places(tokens, state, positions, self.sliding_window)
        cos, sin = rotation(positions.flatten(), *self.rotary)
        x = self.head(tokens) if self.emb is None else self.emb(tokens)
        for index, block in enumerate(self.blocks):
            x = self.run_block(block, x, cos, sin, mask, state and state.memory[index])
        return self.norm(x)

    def initial_value(self, name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
        if len(shape) == 1:
            return torch.zeros(shape) if name.endswith(".bias") else torch.ones(shape)
        return torch.empty(shape).normal_(std=0.02 / math.sqrt(2 * len(self.blocks)), generator=generator)

    def rate_scale(self, name: str) -> float:
        return self.rate_scales.get(name, 1.0)

    def attention_flops(self, ctx_len: int) -> int:
        return 6 * len(self.blocks) * self.n_att * ctx_len
