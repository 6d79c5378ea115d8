"""nanoGPT's settings."""

from dataclasses import dataclass
from typing import Literal

from ...errors import UserError, require_positive
from ..config import TRAINING, ModelConfig, require_share, setting


@dataclass(frozen=True, kw_only=True)
class NanoGPTConfig(ModelConfig):
    n_layer: int = setting(4, "The number of blocks.")
    n_embd: int = setting(128, "The width.")
    n_head: int = setting(4, "The number of attention heads.")
    n_positions: int = setting(None, "The number of learned positions. By default, `ctx_len`.")
    bias: bool = setting(False, "Give the projections and norms biases, as OpenAI's GPT-2 does.")
    gelu: Literal["exact", "tanh"] = setting("exact", "nanoGPT's GELU is `exact`. OpenAI's weights need `tanh`.")
    dropout: float = setting(
        0.0, "The share of embeddings, attention weights and sublayer outputs that training drops.", TRAINING
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.resolve_defaults(n_positions=self.ctx_len)
        require_positive(n_layer=self.n_layer, n_embd=self.n_embd, n_head=self.n_head, n_positions=self.n_positions)
        require_share(dropout=self.dropout)
        if self.n_embd % self.n_head:
            raise UserError(f"n_embd ({self.n_embd}) must be a multiple of n_head ({self.n_head}).")
        if self.ctx_len > self.n_positions:
            raise UserError(
                f"This model has {self.n_positions} positions, so ctx_len cannot be {self.ctx_len}. Lower it."
            )
        if self.gelu not in ("exact", "tanh"):
            raise UserError(f"gelu must be exact or tanh, not {self.gelu!r}.")
