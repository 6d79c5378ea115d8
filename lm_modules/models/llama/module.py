"""LLaMA as a LightningModule."""

import math
from collections.abc import Mapping
from typing import Any, Literal

from ...errors import UserError, require_positive
from ..module import LanguageModel
from .network import LLaMANetwork
from .rotary import LLAMA3_SCALING

# Depth, heads and width.
SIZES = {"7B": (32, 32, 4096), "13B": (40, 40, 5120), "30B": (60, 52, 6656), "65B": (80, 64, 8192)}
SMALL = (4, 4, 128)


class LLaMA(LanguageModel):
    """LLaMA 1 to 3, Qwen2, Qwen3 and Mistral, with lit-llama's defaults and initial values.

    Args:
        size: A published size. It supplies whichever of `n_layer`, `n_head` and `n_embd` is not given.
        n_layer: The number of blocks. 4 without a `size`.
        n_embd: The width. 128 without a `size`.
        n_head: The number of query heads. 4 without a `size`.
        n_kv_head: The number of key and value heads. By default, `n_head`.
        n_ffn: The feed-forward width. By default, 8/3 of `n_embd`, rounded up to a multiple of 256.
        n_positions: The longest context that the weights were trained at, if that is more than `ctx_len`.
            Generation looks back this far, and an export records it.
        rope_base: The base of the rotary frequencies.
        rope_scaling: Llama 3's `factor`, `low_freq_factor`, `high_freq_factor` and `original_max_position_embeddings`.
        norm_eps: RMSNorm's epsilon.
        tie_head: Use one matrix as embedding and head.
        dropout: The share of attention weights that training drops.
        qkv_bias: Give the query, key and value projections biases, as Qwen2 does.
        qk_norm: Apply an RMSNorm to each head of the queries and keys, as Qwen3 does.
        head_size: The width of a head. By default, `n_embd / n_head`.
        sliding_window: Each token attends to at most this many, itself included, as in Mistral's first release.
        model_type: The name that transformers has for these weights, where the settings above do not tell it.
        emb_lr_scale: The embedding's learning rate, as a multiple of the blocks'.
        head_lr_scale: The head's learning rate, as a multiple of the blocks'.
    """

    architecture = "llama"

    def __init__(
        self,
        size: Literal["7B", "13B", "30B", "65B"] | None = None,
        n_layer: int | None = None,
        n_embd: int | None = None,
        n_head: int | None = None,
        n_kv_head: int | None = None,
        n_ffn: int | None = None,
        n_positions: int | None = None,
        rope_base: float = 10_000.0,
        rope_scaling: dict[str, float] | None = None,
        norm_eps: float = 1e-5,
        tie_head: bool = False,
        dropout: float = 0.0,
        qkv_bias: bool = False,
        qk_norm: bool = False,
        head_size: int | None = None,
        sliding_window: int | None = None,
        model_type: str | None = None,
        emb_lr_scale: float = 1.0,
        head_lr_scale: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if size is not None and size not in SIZES:
            raise UserError(f"LLaMA has no size {size!r}. Choose one of {', '.join(SIZES)}.")
        depth, heads, width = SMALL if size is None else SIZES[size]
        n_layer = depth if n_layer is None else n_layer
        n_head = heads if n_head is None else n_head
        n_embd = width if n_embd is None else n_embd
        n_kv_head = n_head if n_kv_head is None else n_kv_head
        n_ffn = 256 * math.ceil(8 * n_embd // 3 / 256) if n_ffn is None else n_ffn

        require_positive(n_layer=n_layer, n_embd=n_embd, n_head=n_head, n_kv_head=n_kv_head, n_ffn=n_ffn)
        optional = {"n_positions": n_positions, "sliding_window": sliding_window}
        require_positive(**{name: size for name, size in optional.items() if size is not None})
        if head_size is not None and (head_size < 2 or head_size % 2):
            raise UserError(f"head_size must be even and at least 2, not {head_size}: rotary positions turn pairs.")
        if head_size is None and n_embd % (2 * n_head):
            raise UserError(
                f"n_embd ({n_embd}) must be a multiple of twice n_head ({n_head}): "
                "rotary positions turn each head's channels in pairs."
            )
        if n_head % n_kv_head:
            raise UserError(f"n_head ({n_head}) must be a multiple of n_kv_head ({n_kv_head}).")
        if rope_base <= 0 or norm_eps <= 0:
            raise UserError(f"rope_base and norm_eps must be above 0, not {rope_base} and {norm_eps}.")
        if not 0 <= dropout < 1:
            raise UserError(f"dropout must be at least 0 and below 1, not {dropout}.")
        if rope_scaling is not None:
            _check_scaling(rope_scaling)
        scales = {"emb_lr_scale": emb_lr_scale, "head_lr_scale": head_lr_scale}
        for name, scale in scales.items():
            if not 0 < scale < math.inf:
                raise UserError(f"{name} must be above 0, not {scale}.")
            if scale != 1 and self.settings["lora_rank"] and not self.settings["added_tokens"]:
                raise UserError(f"LoRA freezes the embedding and the head, so {name} must be 1, not {scale}.")
        if tie_head and emb_lr_scale != head_lr_scale:
            raise UserError("With tie_head there is one matrix, so emb_lr_scale and head_lr_scale must be equal.")

        self.build(
            LLaMANetwork,
            n_layer=n_layer,
            n_embd=n_embd,
            n_head=n_head,
            n_kv_head=n_kv_head,
            n_ffn=n_ffn,
            n_positions=max(n_positions or 0, self.ctx_len),
            rope_base=rope_base,
            rope_scaling=rope_scaling,
            norm_eps=norm_eps,
            tie_head=tie_head,
            dropout=dropout,
            qkv_bias=qkv_bias,
            qk_norm=qk_norm,
            head_size=head_size,
            sliding_window=sliding_window,
            model_type=model_type,
            **scales,
        )


def size_of(settings: Mapping[str, Any]) -> str | None:
    """The name of the published size that has this depth, these heads and this width."""
    shape = tuple(settings.get(name) for name in ("n_layer", "n_head", "n_embd"))
    return next((name for name in SIZES if SIZES[name] == shape), None)


def _check_scaling(scaling: dict[str, float]) -> None:
    if set(scaling) != set(LLAMA3_SCALING):
        raise UserError(
            f"rope_scaling takes exactly {', '.join(LLAMA3_SCALING)}, not {', '.join(scaling) or 'nothing'}."
        )
    if min(scaling.values()) <= 0 or scaling["low_freq_factor"] >= scaling["high_freq_factor"]:
        raise UserError("rope_scaling's values must be above 0, with low_freq_factor below high_freq_factor.")
