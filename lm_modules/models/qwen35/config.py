"""Qwen3.5's settings."""

import math
from dataclasses import dataclass
from typing import Any

from ...errors import UserError
from ..config import SPEED, TRAINING, Count, CountOrOff, ModelConfig, Positive, Share, setting

DELTA, ATTENTION = "linear_attention", "full_attention"  # transformers' names for the two kinds of block.


def periodic_layer_types(n_layer: int, interval: int = 4) -> list[str]:
    """The kinds of so many blocks, of which every `interval`th attends."""
    return [DELTA if (index + 1) % interval else ATTENTION for index in range(n_layer)]


@dataclass(frozen=True, kw_only=True)
class Qwen35Config(ModelConfig):
    n_layer: Count = setting(4, "The number of blocks.")
    n_embd: Count = setting(128, "The width.")
    n_head: Count = setting(4, "The number of query heads in attention.")
    n_kv_head: Count = setting(None, "The number of key and value heads in attention. By default, `n_head`.")
    head_size: Count = setting(None, "The width of a head in attention. By default, `n_embd / n_head`.")
    n_ffn: Count = setting(None, "The feed-forward width. By default, 3.5 times `n_embd`, up to a multiple of 32.")
    layer_types: list[str] = setting(
        None,
        "Each block's kind: `linear_attention` (Gated DeltaNet) or `full_attention`. By default every fourth attends.",
    )
    delta_key_heads: Count = setting(None, "The number of query and key heads in Gated DeltaNet. By default, `n_head`.")
    delta_value_heads: Count = setting(None, "The number of its value heads. By default, `delta_key_heads`.")
    delta_key_size: Count = setting(None, "The width of its queries and keys. By default, `n_embd / delta_key_heads`.")
    delta_value_size: Count = setting(None, "The width of its values. By default, `delta_key_size`.")
    conv_size: Count = setting(4, "The number of tokens that its causal convolution spans.")
    n_positions: Count = setting(
        None, "The longest context that the weights were trained at, if that is more than `ctx_len`."
    )
    rope_base: Positive = setting(10_000.0, "The base of RoPE's frequencies, which transformers calls `rope_theta`.")
    rope_share: Positive = setting(0.25, "The share of a head that RoPE rotates: `partial_rotary_factor`.")
    norm_eps: Positive = setting(1e-6, "RMSNorm's epsilon.")
    tie_head: bool = setting(False, "Use one matrix as embedding and head.")
    dropout: Share = setting(0.0, "The share of attention weights that training drops.", TRAINING)
    chunk_len: CountOrOff = setting(
        0, "Read a longer sample in chunks of this many tokens, with the exact gradient. 0 reads it at once.", SPEED
    )
    source_config: dict[str, Any] | None = setting(
        None, "The config.json that the weights came with. Only an export reads it, to keep its keys."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.resolve_defaults(n_kv_head=self.n_head, delta_key_heads=self.n_head, n_positions=self.ctx_len)
        self.resolve_defaults(
            head_size=math.ceil(self.n_embd / self.n_head), n_ffn=32 * math.ceil(self.n_embd * 7 / 64)
        )
        self.resolve_defaults(delta_key_size=math.ceil(self.n_embd / self.delta_key_heads))
        self.resolve_defaults(delta_value_heads=self.delta_key_heads, delta_value_size=self.delta_key_size)
        self.resolve_defaults(layer_types=periodic_layer_types(self.n_layer))
        self.resolve(n_positions=max(self.n_positions, self.ctx_len), layer_types=list(self.layer_types))
        if len(self.layer_types) != self.n_layer or not all(kind in (DELTA, ATTENTION) for kind in self.layer_types):
            raise UserError(f"layer_types must be {DELTA} or {ATTENTION} for each of the {self.n_layer} blocks.")
        for many, few in ("n_head", "n_kv_head"), ("delta_value_heads", "delta_key_heads"):
            if getattr(self, many) % getattr(self, few):
                raise UserError(f"{many} ({getattr(self, many)}) must be a multiple of {few} ({getattr(self, few)}).")
        if self.rope_size % 2 or not 2 <= self.rope_size <= self.head_size:
            raise UserError(
                f"rope_share ({self.rope_share}) of head_size ({self.head_size}) must be an even number of channels, "
                f"and at most all: RoPE rotates pairs."
            )

    @property
    def rope_size(self) -> int:
        return int(self.head_size * self.rope_share)
