"""LLaMA: pre-norm blocks with RMSNorm, rotary positions, grouped queries and a SwiGLU feed-forward, without biases.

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
from ..transformer import TiedHead, attend
from .rotary import rotation


class RMSNorm(nn.RMSNorm):
    eps: float

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, eps=self.eps)


class Attention(nn.Module):
    def __init__(self, n_embd: int, n_head: int, n_kv_head: int, dropout: float) -> None:
        super().__init__()
        self.head_size, self.dropout = n_embd // n_head, dropout
        self.query = Linear(n_embd, n_embd, bias=False)
        self.key = Linear(n_embd, n_kv_head * self.head_size, bias=False)
        self.value = Linear(n_embd, n_kv_head * self.head_size, bias=False)
        self.output = Linear(n_embd, n_embd, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, cache: dict[str, Any] | None) -> Tensor:
        heads = (*x.shape[:2], -1, self.head_size)
        query = rotate(self.query(x).view(heads), cos, sin)
        key = rotate(self.key(x).view(heads), cos, sin)
        value = self.value(x).view(heads)
        return self.output(attend(query, key, value, cache, self.dropout if self.training else 0.0))


class FeedForward(nn.Module):
    def __init__(self, n_embd: int, n_ffn: int) -> None:
        super().__init__()
        self.gate = Linear(n_embd, n_ffn, bias=False)
        self.up = Linear(n_embd, n_ffn, bias=False)
        self.down = Linear(n_ffn, n_embd, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(silu_gate(self.up(x), self.gate(x)))


class Block(nn.Module):
    def __init__(self, n_embd: int, n_head: int, n_kv_head: int, n_ffn: int, norm_eps: float, dropout: float) -> None:
        super().__init__()
        self.att_norm = RMSNorm(n_embd, norm_eps)
        self.att = Attention(n_embd, n_head, n_kv_head, dropout)
        self.ffn_norm = RMSNorm(n_embd, norm_eps)
        self.ffn = FeedForward(n_embd, n_ffn)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, cache: dict[str, Any] | None = None) -> Tensor:
        x = x + self.att(self.att_norm(x), cos, sin, cache)
        return x + self.ffn(self.ffn_norm(x))


class LLaMANetwork(Network):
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
    ) -> None:
        super().__init__()
        self.n_embd, self.n_positions = n_embd, n_positions
        self.rotary = (n_embd // n_head, rope_base, rope_scaling)
        self.emb = None if tie_head else nn.Embedding(vocab_size, n_embd)
        self.blocks = nn.ModuleList(Block(n_embd, n_head, n_kv_head, n_ffn, norm_eps, dropout) for _ in range(n_layer))
        self.norm = RMSNorm(n_embd, norm_eps)
        self.head = (TiedHead if tie_head else Head)(n_embd, vocab_size)

    def features(self, tokens: Tensor, state: State | None) -> Tensor:
        start = 0 if state is None else state.position
        cos, sin = rotation(torch.arange(start, start + tokens.shape[1], device=tokens.device), *self.rotary)
        x = self.head(tokens) if self.emb is None else self.emb(tokens)
        for index, block in enumerate(self.blocks):
            # Recomputing a block would extend its cache a second time.
            x = self.run_block(block, x, cos, sin) if state is None else block(x, cos, sin, state.memory[index])
        return self.norm(x)

    def initial_value(self, name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
        if len(shape) == 1:
            return torch.ones(shape)
        return torch.empty(shape).normal_(std=0.02 / math.sqrt(2 * len(self.blocks)), generator=generator)

    def attention_flops(self, ctx_len: int) -> int:
        return 6 * len(self.blocks) * self.n_embd * ctx_len
