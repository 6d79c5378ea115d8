"""LLaMA's settings."""

import math
from dataclasses import dataclass
from typing import Literal

from ...errors import UserError
from ..config import TRAINING, Count, ModelConfig, Positive, Share, run_setting, setting
from ..layers.rope import LLAMA3_SCALING

# Depth, heads and width.
SIZES = {"7B": (32, 32, 4096), "13B": (40, 40, 5120), "30B": (60, 52, 6656), "65B": (80, 64, 8192)}
SMALL = (4, 4, 128)


@dataclass(frozen=True, kw_only=True)
class LLaMAConfig(ModelConfig):
    size: Literal["7B", "13B", "30B", "65B"] = setting(
        None, "A published size. It supplies whichever of `n_layer`, `n_head` and `n_embd` is not given.", stored=False
    )
    n_layer: Count = setting(None, "The number of blocks. 4 without a `size`.")
    n_embd: Count = setting(None, "The width. 128 without a `size`.")
    n_head: Count = setting(None, "The number of query heads. 4 without a `size`.")
    n_kv_head: Count = setting(None, "The number of key and value heads, for GQA. By default, `n_head`.")
    n_ffn: Count = setting(None, "The feed-forward width. By default, 8/3 of `n_embd`, up to a multiple of 256.")
    n_positions: Count = setting(
        None,
        "The longest context that the weights were trained at, if that is more than `ctx_len`. Generation looks back "
        "this far, and an export records it.",
    )
    rope_base: Positive = setting(10_000.0, "The base of RoPE's frequencies, which transformers calls `rope_theta`.")
    rope_scaling: dict[str, float] | None = setting(
        None, "Llama 3's `factor`, `low_freq_factor`, `high_freq_factor` and `original_max_position_embeddings`."
    )
    norm_eps: Positive = setting(1e-5, "RMSNorm's epsilon.")
    tie_head: bool = setting(False, "Use one matrix as embedding and head.")
    dropout: Share = setting(0.0, "The share of attention weights that training drops.", TRAINING)
    qkv_bias: bool = setting(False, "Give the query, key and value projections biases, as Qwen2 does.")
    qk_norm: bool = setting(False, "Apply an RMSNorm to each head of the queries and keys, as Qwen3 does.")
    head_size: int | None = setting(None, "The width of a head. By default, `n_embd / n_head`.")
    sliding_window: Count = setting(
        None, "Each token attends to at most this many, itself included, as in Mistral's first release."
    )
    model_type: str | None = setting(None, "transformers' name for these weights, where no other setting tells it.")
    emb_lr_scale: Positive = run_setting(1.0, "The embedding's learning rate, as a multiple of the blocks'.")
    head_lr_scale: Positive = run_setting(1.0, "The head's learning rate, as a multiple of the blocks'.")

    def __post_init__(self) -> None:
        super().__post_init__()
        depth, heads, width = SMALL if self.size is None else SIZES[self.size]
        self.resolve_defaults(n_layer=depth, n_head=heads, n_embd=width, n_positions=self.ctx_len)
        self.resolve_defaults(n_kv_head=self.n_head, n_ffn=256 * math.ceil(8 * self.n_embd // 3 / 256))
        self.resolve(n_positions=max(self.n_positions, self.ctx_len))
        self._check_attention()
        self._check_learning_rates()

    def _check_attention(self) -> None:
        if self.head_size is None and self.n_embd % (2 * self.n_head):
            raise UserError(
                f"n_embd ({self.n_embd}) must be a multiple of twice n_head ({self.n_head}): "
                "RoPE rotates each head's channels in pairs."
            )
        if self.head_size is not None and (self.head_size < 2 or self.head_size % 2):
            raise UserError(f"head_size must be even and at least 2, not {self.head_size}: RoPE rotates pairs.")
        if self.n_head % self.n_kv_head:
            raise UserError(f"n_head ({self.n_head}) must be a multiple of n_kv_head ({self.n_kv_head}).")
        scaling = self.rope_scaling
        if scaling is None:
            return
        if set(scaling) != set(LLAMA3_SCALING):
            given = ", ".join(scaling) or "nothing"
            raise UserError(f"rope_scaling takes exactly {', '.join(LLAMA3_SCALING)}, not {given}.")
        if min(scaling.values()) <= 0 or scaling["low_freq_factor"] >= scaling["high_freq_factor"]:
            raise UserError("rope_scaling's values must be above 0, with low_freq_factor below high_freq_factor.")

    def _check_learning_rates(self) -> None:
        for name in ("emb_lr_scale", "head_lr_scale"):
            scale = getattr(self, name)
            if scale != 1 and self.lora_rank and not self.added_tokens:
                raise UserError(f"LoRA freezes the embedding and the head, so {name} must be 1, not {scale}.")
        if self.tie_head and self.emb_lr_scale != self.head_lr_scale:
            raise UserError("With tie_head there is one matrix, so emb_lr_scale and head_lr_scale must be equal.")
