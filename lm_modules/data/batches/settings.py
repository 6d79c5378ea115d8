"""The data's settings, and the format of its rows. Both are frozen."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ...errors import UserError, require_positive
from ..examples.settings import RecordSettings, label_key
from ..files.formats import check_format
from ..files.hub import HubChoice, hub_repositories
from ..tokenizers.choice import WeightsVocabulary

DEFAULT_CTX_LEN = 1024


class LengthLimit(NamedTuple):
    """The longest sequence length that may be chosen. `reason` ends a message, as in "the model's limit"."""

    tokens: int
    reason: str


@dataclass(frozen=True)
class RowFormat:
    """The sequence length and the packing, with any `auto` resolved, and the limit under which they were chosen."""

    ctx_len: int
    pack: bool
    limit: LengthLimit | None = None

    @property
    def limited_by(self) -> str:
        """Why the sequence length cannot be longer. Empty if it can."""
        return self.limit.reason if self.limit and self.limit.tokens == self.ctx_len else ""


@dataclass(frozen=True)
class DataSettings:
    """All that decides the tokens, the splits and the rows. `TokenData` documents the settings that users give.

    Attributes:
        val_paths: The validation sets by name. A single set without a name is under None.
        hub: Which part of a data set of the hub is read, and at which commit.
        records: How records become documents or examples.
        weights: The vocabulary of the weights that the command starts from.
        added_tokens: Strings to add to the tokenizer, each as one token.
        date: The day to give a chat template that reads the clock, where a checkpoint has fixed it.
        limit: On the sequence length, where that is chosen.
        hold_every_example: Raise `ctx_len` until no example is too long for it.
        score_all: Make all of `paths` the validation and the test split.
        score_documents: Score a whole document in a row, however long, in place of windows.
    """

    # Which files, and how they are read.
    paths: list[str]
    val_paths: dict[str | None, list[str]] = field(default_factory=dict)
    hub: HubChoice = field(default_factory=HubChoice)
    mix: list[float] | None = None
    format: str = "auto"
    encoding: str | None = None
    records: RecordSettings = field(default_factory=RecordSettings)
    # The tokens.
    tokenizer: str | None = None
    vocab_size: int = 0
    weights: WeightsVocabulary | None = None
    added_tokens: Sequence[str] = ()
    date: str | None = None
    # The held-out splits.
    holdout: Literal["hash", "end"] = "hash"
    holdout_seed: int = 42
    val_fraction: float = 0.1
    val_tokens: int = 1_000_000
    test_fraction: float = 0.0
    score_all: bool = False
    # The rows.
    ctx_len: int | Literal["auto"] = DEFAULT_CTX_LEN
    limit: LengthLimit | None = None
    hold_every_example: bool = False
    overlong: Literal["drop", "truncate"] | None = None
    pack: bool | Literal["auto"] = False
    magic_prime: int | None = None
    score_documents: bool = False

    @classmethod
    def from_arguments(cls, given: Mapping[str, Any]) -> "DataSettings":
        """From the arguments of `TokenData`. Each goes to the field of its name, here or in `RecordSettings`."""
        val_sets = given["val_path"] or {}
        if isinstance(val_sets, Mapping):
            val_paths = {str(name): _path_list(paths) for name, paths in val_sets.items()}
        else:
            val_paths = {None: _path_list(val_sets)}  # type: ignore[dict-item]
        values = {
            **given,
            "paths": _path_list(given["path"]),
            "val_paths": val_paths,
            "hub": HubChoice(given["subset"], given["split"]),
            "format": (given["format"] or "auto").lower(),
            "tokenizer": given["tokenizer"] and str(given["tokenizer"]),
            "chat_template": given["chat_template"] and str(given["chat_template"]),
            "label_words": {label_key(value): word for value, word in (given["label_words"] or {}).items()} or None,
            "ignore_keys": tuple(given["ignore_keys"] or ()),
            "pack": "auto" if given["pack"] == "auto" else bool(given["pack"]),
        }
        if given["holdout_seed"] is None:
            values["holdout_seed"] = given["seed"]
        values["records"] = RecordSettings(**{name: values[name] for name in RecordSettings.__dataclass_fields__})
        return cls(**{name: values[name] for name in cls.__dataclass_fields__ if name in values})

    @property
    def mix_weights(self) -> list[float]:
        """A weight for each corpus. Without `mix`, all paths together are one corpus."""
        return self.mix or [1.0]

    @property
    def rows_per_sample(self) -> int:
        return 2 if self.records.pairs else 1

    @property
    def auto_names(self) -> list[str]:
        """The settings that are given as `auto`."""
        return [name for name in ("ctx_len", "pack") if getattr(self, name) == "auto"]

    def check(self) -> None:
        """Refuse values that are out of range or contradict each other."""
        if not self.paths:
            raise UserError("There is no data. Set --data.path to a file, a folder, a glob or a URL.")
        for part in ("subset", "split"):
            if getattr(self.hub, part) is not None and not hub_repositories(self.paths):
                raise UserError(
                    f"data.{part} is for a data set of the hub, and data.path names none. owner/name counts as a path "
                    "if a folder `owner` exists. For files, give data.path only those that are wanted."
                )
        check_format(self.format, self.encoding)
        self.records.check()
        if self.ctx_len != "auto":
            require_positive(**{"data.ctx_len": self.ctx_len})
        require_positive(**{"data.val_tokens": self.val_tokens})
        if self.overlong not in (None, "drop", "truncate"):
            raise UserError(f"data.overlong must be drop or truncate, not {self.overlong!r}.")
        if self.holdout not in ("hash", "end"):
            raise UserError(f"data.holdout must be hash or end, not {self.holdout!r}.")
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
        for name, paths in self.val_paths.items():
            if name is not None and not (paths and re.fullmatch(r"[\w.-]+", name)):
                raise UserError(
                    f"data.val_path has the set {name!r}. Give it a path, and a name of letters, digits, _ . or -."
                )
        if self.pack is True and self.records.pairs:
            raise UserError("data.pairs needs a row for each answer, so it cannot go with data.pack. Turn that off.")
        if self.pack is True and self.records.prompts:
            raise UserError("Each prompt to sample from needs a row of its own. Turn data.pack off.")
        if self.magic_prime and self.ctx_len == "auto":
            raise UserError("data.magic_prime suits one context length. Give that as data.ctx_len, in place of auto.")
        if self.magic_prime and (self.pack is True or self.mix):
            raise UserError("data.magic_prime orders the windows of one corpus. Leave it, or data.mix and pack, out.")


def data_paths(setting: Any) -> list[str]:
    """The paths in a data setting: one path, a list, a mix of paths with their weights, or named sets of those."""
    if isinstance(setting, Mapping):
        setting = [key if isinstance(item, int | float) else item for key, item in setting.items()]
    if not isinstance(setting, list):
        return [str(setting)]
    paths = []
    for item in setting:
        paths += data_paths(item)
    return paths


def _path_list(paths: Any) -> list[str]:
    if paths and isinstance(paths, str | os.PathLike):
        return [str(paths)]
    return [str(path) for path in paths or ()]
