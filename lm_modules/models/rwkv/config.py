"""RWKV's settings."""

import math
from dataclasses import dataclass

from ...errors import UserError, require_positive
from ..config import SPEED, TRAINING, Count, CountOrOff, ModelConfig, NotNegative, Share, run_setting, setting


@dataclass(frozen=True, kw_only=True)
class RWKVConfig(ModelConfig):
    version: int = setting(4, "4, 5, 6 or 7.")
    n_layer: Count = setting(4, "The number of blocks.")
    n_embd: Count = setting(128, "The width.")
    n_ffn: Count = setting(
        None, "The feed-forward width. By default 4 × `n_embd`; in versions 5 and 6, 3.5 ×, cut to a multiple of 32."
    )
    head_size: Count = setting(None, "The width of a head, from version 5 on. By default 64, or `n_embd` if less.")
    ranks: dict[str, int] = setting(
        None, "Low ranks that differ from RWKV-LM's: `mix` and `w` in version 6; `w`, `a`, `v` and `g` in version 7."
    )
    pre_ffn: bool | int = setting(False, "Version 4: block 0 has a second channel mix in place of its time mix.")
    head_qk: CountOrOff = setting(0, "Version 4: the width of an extra head that copies earlier tokens.")
    dropout: Share = setting(0.0, "The share of embeddings and sublayer outputs that training drops.", TRAINING)
    weight_decay: NotNegative = setting(0.0, "The weight decay of projections, embedding and head.", TRAINING)
    betas: tuple[float, float] = setting((0.9, 0.99), "Adam's two averaging factors.", TRAINING)
    chunk_len: CountOrOff = setting(
        0,
        "Read a longer sample in chunks of this many tokens, with the state carried and the gradient exact. Memory "
        "then holds one chunk's activations. 0 reads it at once.",
        SPEED,
    )
    state_tuning: bool = run_setting(
        False, "From version 5 on: freeze the weights, and train only the state that each document starts from."
    )
    time_state: bool = setting(
        False, "Whether that state is among the weights. `state_tuning`, or a file that has one, turns this on."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.version not in (4, 5, 6, 7):
            raise UserError(f"RWKV's version must be 4, 5, 6 or 7, not {self.version!r}.")
        self.resolve(pre_ffn=bool(self.pre_ffn), state_tuning=bool(self.state_tuning))
        self.resolve(time_state=bool(self.time_state or self.state_tuning))
        if self.version > 4 and (self.pre_ffn or self.head_qk):
            raise UserError(f"Only RWKV-4 has pre_ffn and head_qk. Set both to 0 for version {self.version}.")
        if self.version == 4 and self.time_state:
            raise UserError("RWKV-4 has no matrix state to tune. Choose version 5, 6 or 7, or use --config lora.yaml.")
        if self.version == 4 and self.head_size is not None:
            raise UserError("RWKV-4 has no heads. Leave head_size out, or choose version 5, 6 or 7.")
        for name in ("lora_rank", "added_tokens"):
            if self.state_tuning and getattr(self, name):
                raise UserError(f"state_tuning trains the state alone, so it cannot go with {name}. Leave one out.")
        self._resolve_sizes()

    def _resolve_sizes(self) -> None:
        width = self.n_embd
        if self.version > 4:
            self.resolve_defaults(head_size=min(64, width))
            if width % self.head_size:
                raise UserError(f"n_embd ({width}) must be a multiple of head_size ({self.head_size}). Change either.")
        if self.version in (5, 6):
            self.resolve_defaults(n_ffn=max(32, 7 * width // 64 * 32))
        self.resolve_defaults(n_ffn=4 * width)

        defaults = default_ranks(self.version, width)
        self.resolve(ranks=defaults | (self.ranks or {}))
        for name, rank in self.ranks.items():
            if name not in defaults:
                known = ", ".join(defaults) or "none"
                raise UserError(f"RWKV-{self.version} has no rank {name!r}. Its ranks: {known}.")
            require_positive(**{f"ranks.{name}": rank})


def default_ranks(version: int, n_embd: int) -> dict[str, int]:
    """RWKV-LM's ranks for the low-rank maps of this version."""
    if version == 7:
        factors = {"w": 2.5, "a": 2.5, "v": 1.7, "g": 5}
        return {name: 32 * max(1, round(factor * math.sqrt(n_embd) / 32)) for name, factor in factors.items()}
    if version == 6:
        return {"mix": 32, "w": 64}
    return {}
