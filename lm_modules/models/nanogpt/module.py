"""nanoGPT as a LightningModule."""

from typing import Any, Literal

from ...errors import UserError, require_positive
from ..module import LanguageModel
from .network import NanoGPTNetwork


class NanoGPT(LanguageModel):
    """GPT-2, with nanoGPT's defaults and initial values.

    Args:
        n_layer: The number of blocks.
        n_embd: The width.
        n_head: The number of attention heads.
        n_positions: The number of learned positions. By default, `ctx_len`.
        bias: Give the projections and norms biases, as OpenAI's GPT-2 does.
        gelu: nanoGPT uses the `exact` GELU. OpenAI's weights need its `tanh` approximation.
        dropout: The share of embeddings, attention weights and sublayer outputs that training drops.
    """

    architecture = "nanogpt"

    def __init__(
        self,
        n_layer: int = 4,
        n_embd: int = 128,
        n_head: int = 4,
        n_positions: int | None = None,
        bias: bool = False,
        gelu: Literal["exact", "tanh"] = "exact",
        dropout: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        n_positions = self.ctx_len if n_positions is None else n_positions
        require_positive(n_layer=n_layer, n_embd=n_embd, n_head=n_head, n_positions=n_positions)
        if n_embd % n_head:
            raise UserError(f"n_embd ({n_embd}) must be a multiple of n_head ({n_head}).")
        if self.ctx_len > n_positions:
            raise UserError(f"This model has {n_positions} positions, so ctx_len cannot be {self.ctx_len}. Lower it.")
        if gelu not in ("exact", "tanh"):
            raise UserError(f"gelu must be exact or tanh, not {gelu!r}.")
        if not 0 <= dropout < 1:
            raise UserError(f"dropout must be at least 0 and below 1, not {dropout}.")
        self.build(
            NanoGPTNetwork,
            n_layer=n_layer,
            n_embd=n_embd,
            n_head=n_head,
            n_positions=n_positions,
            bias=bias,
            gelu=gelu,
            dropout=dropout,
        )
