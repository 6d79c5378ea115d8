"""LLaMA: pre-norm blocks with RMSNorm, RoPE, grouped-query attention and a SwiGLU feed-forward.

Qwen2 adds biases to query, key and value, Qwen3 a norm over each query and key head, and Mistral a sliding window.
"""

import math

import torch
from torch import Tensor, nn

from ..layers.attention import AttentionMask, GroupedQueryAttention, KVCache, positions_and_mask
from ..layers.feed_forward import RMSNorm, SwiGLU
from ..layers.heads import Head, TiedHead
from ..layers.rope import rope_cos_sin
from ..network import Network, State
from .config import LLaMAConfig


class Block(nn.Module):
    def __init__(self, config: LLaMAConfig, head_size: int) -> None:
        super().__init__()
        qk_norm_eps = config.norm_eps if config.qk_norm else None
        self.att_norm = RMSNorm(config.n_embd, config.norm_eps)
        self.att = GroupedQueryAttention(
            config.n_embd, config.n_head, config.n_kv_head, head_size, config.qkv_bias, qk_norm_eps, config.dropout
        )
        self.ffn_norm = RMSNorm(config.n_embd, config.norm_eps)
        self.ffn = SwiGLU(config.n_embd, config.n_ffn)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: AttentionMask, cache: KVCache | None) -> Tensor:
        x = x + self.att(self.att_norm(x), cos, sin, mask, cache)
        return x + self.ffn(self.ffn_norm(x))


class LLaMANetwork(Network):
    separates_documents = True
    is_capturable = True

    def __init__(self, config: LLaMAConfig) -> None:
        super().__init__()
        self._config = config
        self.head_size = config.head_size or config.n_embd // config.n_head
        self.emb = None if config.tie_head else nn.Embedding(config.vocab_size, config.n_embd)
        self.blocks = nn.ModuleList(Block(config, self.head_size) for _ in range(config.n_layer))
        self.norm = RMSNorm(config.n_embd, config.norm_eps)
        head_class = TiedHead if config.tie_head else Head
        self.head = head_class(config.n_embd, config.vocab_size)

    def features(self, tokens: Tensor, state: State | None, positions: Tensor | None = None) -> Tensor:
        config = self._config
        positions, mask = positions_and_mask(tokens, state, positions, config.sliding_window)
        cos, sin = rope_cos_sin(positions.flatten(), self.head_size, config.rope_base, config.rope_scaling)
        x = self.head(tokens) if self.emb is None else self.emb(tokens)
        for index, block in enumerate(self.blocks):
            x = self.run_block(block, x, cos, sin, mask, state and state.memory[index])
        return self.norm(x)

    def initial_value(self, name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
        if name.endswith(".bias"):
            return torch.zeros(shape)
        if len(shape) == 1:
            return torch.ones(shape)
        return torch.empty(shape).normal_(std=0.02 / math.sqrt(2 * len(self.blocks)), generator=generator)

    def rate_scale(self, name: str) -> float:
        scales = {"emb.weight": self._config.emb_lr_scale, "head.weight": self._config.head_lr_scale}
        return scales.get(name, 1.0)

    def attention_flops(self, ctx_len: int) -> int:
        return 6 * len(self.blocks) * self._config.n_head * self.head_size * ctx_len
