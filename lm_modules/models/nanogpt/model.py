"""GPT-2 as nanoGPT has it: learned positions, pre-norm LayerNorm blocks, and a head tied to the embedding."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...errors import UserError
from ...ops.linear import Linear
from ..layers.attention import AttentionMask, KVCache, attend, positions_and_mask
from ..layers.heads import TiedHead
from ..network import Network, State
from .config import NanoGPTConfig


class Attention(nn.Module):
    def __init__(self, config: NanoGPTConfig) -> None:
        super().__init__()
        self.n_head = config.n_head
        self.dropout = config.dropout
        self.c_attn = Linear(config.n_embd, 3 * config.n_embd, config.bias)
        self.c_proj = Linear(config.n_embd, config.n_embd, config.bias)

    def forward(self, x: Tensor, mask: AttentionMask, cache: KVCache | None) -> Tensor:
        query, key, value = self.c_attn(x).view(*x.shape[:2], 3, self.n_head, -1).unbind(2)
        dropout = self.dropout if self.dropout and self.training else 0.0
        return self.c_proj(attend(query, key, value, mask, cache, dropout))


class MLP(nn.Module):
    def __init__(self, config: NanoGPTConfig) -> None:
        super().__init__()
        self.approximate = {"exact": "none", "tanh": "tanh"}[config.gelu]
        self.c_fc = Linear(config.n_embd, 4 * config.n_embd, config.bias)
        self.c_proj = Linear(4 * config.n_embd, config.n_embd, config.bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.c_proj(F.gelu(self.c_fc(x), approximate=self.approximate))


class Block(nn.Module):
    def __init__(self, config: NanoGPTConfig) -> None:
        super().__init__()
        self.drop = nn.Dropout(config.dropout) if config.dropout else nn.Identity()
        self.ln_1 = nn.LayerNorm(config.n_embd, bias=config.bias)
        self.attn = Attention(config)
        self.ln_2 = nn.LayerNorm(config.n_embd, bias=config.bias)
        self.mlp = MLP(config)

    def forward(self, x: Tensor, mask: AttentionMask, cache: KVCache | None) -> Tensor:
        x = x + self.drop(self.attn(self.ln_1(x), mask, cache))
        return x + self.drop(self.mlp(self.ln_2(x)))


class NanoGPTNetwork(Network):
    max_positions: int
    separates_documents = True
    is_capturable = True

    def __init__(self, config: NanoGPTConfig) -> None:
        super().__init__()
        self.max_positions = config.n_positions
        self.dropout = config.dropout
        self.wpe = nn.Embedding(config.n_positions, config.n_embd)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.n_layer))
        self.ln_f = nn.LayerNorm(config.n_embd, bias=config.bias)
        self.head = TiedHead(config.n_embd, config.vocab_size)

    def features(self, tokens: Tensor, state: State | None, positions: Tensor | None = None) -> Tensor:
        end = tokens.shape[1] if state is None else state.position + tokens.shape[1]
        is_generating = state is not None and state.capacity > 0  # That keeps within the limit, and must not wait.
        if (
            end > self.max_positions
            and not is_generating
            and (positions is None or positions.max() >= self.max_positions)
        ):
            raise UserError(f"This model has {self.max_positions} positions, so it cannot read {end} tokens.")
        positions, mask = positions_and_mask(tokens, state, positions)
        x = F.dropout(self.head(tokens) + self.wpe(positions), self.dropout, self.training)
        for index, block in enumerate(self.blocks):
            x = self.run_block(block, x, mask, state and state.memory[index])
        return self.ln_f(x)

    def initial_value(self, name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
        if name.endswith(".bias"):
            return torch.zeros(shape)
        if len(shape) == 1:
            return torch.ones(shape)
        std = 0.02
        if name.endswith("c_proj.weight"):  # Each block adds two of these to the residual stream.
            std /= math.sqrt(2 * len(self.blocks))
        return torch.empty(shape).normal_(std=std, generator=generator)

    def attention_flops(self, ctx_len: int) -> int:
        return 6 * len(self.blocks) * self.wpe.embedding_dim * ctx_len
