"""RWKV as a LightningModule."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ...errors import UserError, require_positive
from ..module import LanguageModel
from .mapping import to_file
from .network import RWKVNetwork


class RWKV(LanguageModel):
    """RWKV-4, 5.2, 6 and 7, with RWKV-LM's defaults and initial values.

    Args:
        version: 4, 5, 6 or 7.
        n_layer: The number of blocks.
        n_embd: The width.
        n_ffn: The feed-forward width. By default 4 × `n_embd`; in versions 5 and 6, 3.5 ×, cut to a multiple of 32.
        head_size: The width of a head, from version 5 on. By default 64, or `n_embd` if that is less.
        ranks: Low ranks that differ from RWKV-LM's: `mix` and `w` in version 6; `w`, `a`, `v` and `g` in version 7.
        pre_ffn: Version 4: block 0 has a second feed-forward sublayer in place of its recurrence.
        head_qk: Version 4: the width of an extra head that copies earlier tokens. 0 leaves it out.
        dropout: The share of the embeddings and of each sublayer's output that training drops.
        weight_decay: AdamW's decay, which reaches the projections, the embedding and the head.
        betas: Adam's two averaging factors.
        chunk_len: Read a longer sample in chunks of this many tokens, with the state carried and the gradient exact.
            Memory then holds one chunk's activations. 0 reads it at once.
        state_tuning: From version 5 on: freeze the weights, and train only the state that each document starts from.
        time_state: Whether that state is among the weights. `state_tuning`, or a file that has one, turns this on.
    """

    architecture = "rwkv"

    def __init__(
        self,
        version: int = 4,
        n_layer: int = 4,
        n_embd: int = 128,
        n_ffn: int | None = None,
        head_size: int | None = None,
        ranks: dict[str, int] | None = None,
        pre_ffn: bool | int = False,
        head_qk: int = 0,
        dropout: float = 0.0,
        weight_decay: float = 0.0,
        betas: tuple[float, float] = (0.9, 0.99),
        chunk_len: int = 0,
        state_tuning: bool = False,
        time_state: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(weight_decay=weight_decay, betas=betas, **kwargs)
        if version not in (4, 5, 6, 7):
            raise UserError(f"RWKV's version must be 4, 5, 6 or 7, not {version!r}.")
        require_positive(n_layer=n_layer, n_embd=n_embd)
        if not 0 <= dropout < 1:
            raise UserError(f"dropout must be at least 0 and below 1, not {dropout}.")
        if head_qk < 0:
            raise UserError(f"head_qk must be 0 (off) or a width, not {head_qk}.")
        if version > 4 and (pre_ffn or head_qk):
            raise UserError(f"Only RWKV-4 has pre_ffn and head_qk. Set both to 0 for version {version}.")
        if chunk_len < 0:
            raise UserError(f"chunk_len must be 0 (off) or a number of tokens, not {chunk_len}.")
        if version == 4 and (state_tuning or time_state):
            raise UserError("RWKV-4 has no matrix state to tune. Choose version 5, 6 or 7, or use --config lora.yaml.")
        for name in ("lora_rank", "added_tokens") if state_tuning else ():
            if self.settings[name]:
                raise UserError(f"state_tuning trains the state alone, so it cannot go with {name}. Leave one out.")

        if version == 4 and head_size is not None:
            raise UserError("RWKV-4 has no heads. Leave head_size out, or choose version 5, 6 or 7.")
        if version > 4:
            head_size = min(64, n_embd) if head_size is None else head_size
            require_positive(head_size=head_size)
            if n_embd % head_size:
                raise UserError(f"n_embd ({n_embd}) must be a multiple of head_size ({head_size}). Change either.")

        if n_ffn is None:
            n_ffn = max(32, 7 * n_embd // 64 * 32) if version in (5, 6) else 4 * n_embd
        defaults = default_ranks(version, n_embd)
        ranks = defaults | (ranks or {})
        if unknown := [name for name in ranks if name not in defaults]:
            raise UserError(f"RWKV-{version} has no rank {unknown[0]!r}. Its ranks: {', '.join(defaults) or 'none'}.")
        require_positive(n_ffn=n_ffn, **{f"ranks.{name}": rank for name, rank in ranks.items()})

        self.build(
            RWKVNetwork,
            version=version,
            n_layer=n_layer,
            n_embd=n_embd,
            n_ffn=n_ffn,
            head_size=head_size,
            ranks=ranks,
            pre_ffn=bool(pre_ffn),
            head_qk=head_qk,
            dropout=dropout,
            chunk_len=chunk_len,
            state_tuning=bool(state_tuning),
            time_state=bool(time_state or state_tuning),
        )

    def plain_weights(self, state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """This module's state dict in RWKV-LM's layout, with any adapters merged in."""
        return to_file(super().plain_weights(state_dict), self.ctx_len)


def default_ranks(version: int, n_embd: int) -> dict[str, int]:
    if version == 7:
        factors = {"w": 2.5, "a": 2.5, "v": 1.7, "g": 5}
        return {name: 32 * max(1, round(factor * math.sqrt(n_embd) / 32)) for name, factor in factors.items()}
    return {"mix": 32, "w": 64} if version == 6 else {}
