"""What decides the tokens and the splits. `TokenData` documents each setting."""

import math
from dataclasses import dataclass, field

from ..errors import UserError, require_positive
from .fields import Fields
from .formats import check_names


@dataclass
class Settings:
    paths: list[str]
    val_paths: list[str] = field(default_factory=list)
    mix: list[float] | None = None
    format: str = "auto"
    encoding: str | None = None
    fields: Fields = field(default_factory=Fields)
    tokenizer: str | None = None
    vocab_size: int = 0
    ctx_len: int = 1024
    val_fraction: float = 0.1
    val_tokens: int = 1_000_000
    test_fraction: float = 0.0

    @property
    def weights(self) -> list[float]:
        return self.mix or [1.0]

    def check(self) -> None:
        if not self.paths:
            raise UserError("There is no data. Set --data.path to a file, a folder, a glob or a URL.")
        check_names(self.format, self.encoding)
        self.fields.check()
        require_positive(**{"data.ctx_len": self.ctx_len, "data.val_tokens": self.val_tokens})
        if self.vocab_size < 0:
            raise UserError(
                f"data.vocab_size is {self.vocab_size}. Give a positive size, or 0 to take it from the data."
            )
        if not (self.val_fraction >= 0 and self.test_fraction >= 0 and self.val_fraction + self.test_fraction < 1):
            raise UserError(
                f"data.val_fraction is {self.val_fraction} and data.test_fraction is {self.test_fraction}. "
                "Each must be at least 0, and their sum below 1."
            )
        if self.mix and (len(self.mix) != len(self.paths) or not all(0 < weight < math.inf for weight in self.mix)):
            raise UserError(f"data.mix is {self.mix}. Give a positive weight for each of the {len(self.paths)} paths.")
