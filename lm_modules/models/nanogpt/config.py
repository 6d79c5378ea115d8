"""nanoGPT's settings."""

from dataclasses import dataclass
from typing import Literal

from ...errors import UserError
from ..config import TRAINING, Count, ModelConfig, Share, setting


@dataclass(frozen=True, kw_only=True)
class NanoGPTConfig(ModelConfig):
    n_layer: Count = setting(4, "The number of blocks.")
    n_embd: Count = setting(128, "The width.")
    n_head: Count = setting(4, "The number of attention heads.")
    n_positions: Count = setting(None, "The number of learned positions. By default, `ctx_len`.")
    bias: bool = setting(False, "Give the projections and norms biases, as OpenAI's GPT-2 does.")
    gelu: Literal["exact", "tanh"] = setting("exact", "nanoGPT's GELU is `exact`. OpenAI's weights need `tanh`.")
    dropout: Share = setting(
        0.0, "The share of embeddings, attention weights and sublayer outputs that training drops.", TRAINING
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.resolve_defaults(n_positions=self.ctx_len)
        if self.n_embd % self.n_head:
            raise UserError(f"n_embd ({self.n_embd}) must be a multiple of n_head ({self.n_head}).")
        if self.ctx_len > self.n_positions:
            raise UserError(
                f"This model has {self.n_positions} positions, so ctx_len cannot be {self.ctx_len}. Lower it."
            )
