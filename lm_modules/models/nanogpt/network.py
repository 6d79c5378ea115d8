"""GPT-2 as nanoGPT has it: learned positions, pre-norm LayerNorm blocks, and a head tied to the embedding."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...errors import UserError
from ...ops.linear import Linear
from ..network import Network, State
from ..transformer import TiedHead, attend, places


class Attention(nn.Module):
    def __init__(self, n_embd: int, n_head: int, bias: bool, dropout: float) -> None:
        super().__init__()
        self.n_head, self.dropout = n_head, dropout
        self.c_attn = Linear(n_embd, 3 * n_embd, bias)
        self.c_proj = Linear(n_embd, n_embd, bias)

    def forward(self, x: Tensor, mask: Tensor | None, cache: dict[str, Any] | None) -> Tensor:
        query, key, value = self.c_attn(x).view(*x.shape[:2], 3, self.n_head, -1).unbind(2)
        return self.c_proj(attend(query, key, value, cache, self.dropout if self.training else 0.0, mask))


class FeedForward(nn.Module):
    def __init__(self, n_embd: int, bias: bool, gelu: str) -> None:
        super().__init__()
        self.approximate = "tanh" if gelu == "tanh" else "none"
        self.c_fc = Linear(n_embd, 4 * n_embd, bias)
        self.c_proj = Linear(4 * n_embd, n_embd, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.c_proj(F.gelu(self.c_fc(x), approximate=self.approximate))


class Block(nn.Module):
    def __init__(self, n_embd: int, n_head: int, bias: bool, gelu: str, dropout: float) -> None:
        super().__init__()
        self.dropout = dropout
        self.ln_1 = nn.LayerNorm(n_embd, bias=bias)
        self.attn = Attention(n_embd, n_head, bias, dropout)
        self.ln_2 = nn.LayerNorm(n_embd, bias=bias)
        self.mlp = FeedForward(n_embd, bias, gelu)

    def forward(self, x: Tensor, mask: Tensor | None, cache: dict[str, Any] | None) -> Tensor:
        x = x + F.dropout(self.attn(self.ln_1(x), mask, cache), self.dropout, self.training)
        return x + F.dropout(self.mlp(self.ln_2(x)), self.dropout, self.training)


class NanoGPTNetwork(Network):
    max_positions: int
    separates_documents = True

    def __init__(
        self,
        vocab_size: int,
        n_layer: int,
        n_embd: int,
        n_head: int,
        n_positions: int,
        bias: bool,
        gelu: str,
        dropout: float,
    ) -> None:
        super().__init__()
        self.n_embd, self.max_positions, self.dropout = n_embd, n_positions, dropout
        self.wpe = nn.Embedding(n_positions, n_embd)
        self.blocks = nn.ModuleList(Block(n_embd, n_head, bias, gelu, dropout) for _ in range(n_layer))
        self.ln_f = nn.LayerNorm(n_embd, bias=bias)
        self.head = TiedHead(n_embd, vocab_size)

    def features(self, tokens: Tensor, state: State | None, positions: Tensor | None = None) -> Tensor:
        end = tokens.shape[1] + (state.position if state else 0)
        if end > self.max_positions and (positions is None or positions.max() >= self.max_positions):
            raise UserError(f"This model has {self.max_positions} positions, so it cannot read {end} tokens.")
        positions, mask = places(tokens, state, positions)
        x = F.dropout(self.head(tokens) + self.wpe(positions), self.dropout, self.training)
        for index, block in enumerate(self.blocks):
            x = self.run_block(block, x, mask, state and state.memory[index])
        return self.ln_f(x)

    def initial_value(self, name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
        if len(shape) == 1:
            return torch.zeros(shape) if name.endswith(".bias") else torch.ones(shape)
        std = 0.02 / math.sqrt(2 * len(self.blocks)) if name.endswith("c_proj.weight") else 0.02
        return torch.empty(shape).normal_(std=std, generator=generator)

    def attention_flops(self, ctx_len: int) -> int:
        return 6 * len(self.blocks) * self.n_embd * ctx_len
