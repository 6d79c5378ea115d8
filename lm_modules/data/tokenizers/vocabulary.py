"""Settle a run's tokenizer and vocabulary size from the settings, the weights and the files."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from ...errors import UserError
from ..files.formats import Source
from ..files.locate import beside
from ..files.stream import TokenFile
from . import Tokenizer, from_record, open_tokenizer, read_json
from .tables import character_table, read_meta
from .training import TRAINED_AS, bpe_size

if TYPE_CHECKING:
    from ..examples.fields import Fields

META_SUFFIX = ".meta.json"  # What `prepare` writes beside binidx.
META_VERSION = 1
_SCAN_LIMIT = 10**9
_LARGEST = 1 << 24  # A scan that finds a higher id has met something other than tokens.
_GPT2 = "openai-community/gpt2"
_USUAL = {256: "byte", 50257: _GPT2, 50304: _GPT2, 50277: "EleutherAI/gpt-neox-20b", 65536: "world"}


def guess_from_size(size: int) -> str:
    """A sentence for a message that asks for a tokenizer, if the vocabulary's size suggests one."""
    return f" With {size:,} ids, that is probably {_USUAL[size]}." if size in _USUAL else ""


@dataclass
class Pretrained:
    """What the weights that a run starts from say about their tokens."""

    record: dict | None
    vocab_size: int


class Vocabulary:
    """Collects what each party says, and refuses a contradiction.

    `char` asks for nothing in particular: a new table is made only if nobody else names a tokenizer.
    """

    def __init__(self, spec: str | None, vocab_size: int, pretrained: Pretrained | None) -> None:
        self.tokenizer: Tokenizer | None = None
        self._origin, self._stated, self._listed, self._pretrained = "", vocab_size, 0, pretrained
        if pretrained and vocab_size and vocab_size != pretrained.vocab_size:
            raise UserError(
                f"data.vocab_size is {vocab_size}, and the weights have {pretrained.vocab_size}. Leave the setting out."
            )
        self.bpe_size, self._added = bpe_size(spec), 0
        if self.bpe_size and pretrained and not _is_bpe_of(pretrained, self.bpe_size):
            raise UserError(
                f"data.tokenizer is {spec}, a new vocabulary, and the weights were trained with another. Leave it out."
            )
        if spec and spec.lower() != "char" and not self.bpe_size:
            self.offer(open_tokenizer(spec), f"data.tokenizer ({spec})")
        if pretrained and pretrained.record:
            self.offer(from_record(pretrained.record), "the weights' tokenizer")

    def offer(self, tokenizer: Tokenizer, origin: str) -> None:
        """The first offer is taken, and the later ones must agree with it."""
        if self.tokenizer is None:
            self.tokenizer, self._origin = tokenizer, origin
        elif tokenizer.record() != self.tokenizer.record() and not tokenizer.agrees_with(self.tokenizer):
            remedy = "Leave data.tokenizer out." if self._origin.startswith("data.") else "Tokenize the text again."
            raise UserError(f"The same ids mean other text in {self._origin} than in {origin}. {remedy}")

    def settle(
        self, fields: "Fields", answered: Sequence[Source], added_tokens: Sequence[str] = (), date: str | None = None
    ) -> None:
        """Give the tokenizer its added tokens, and the template, end token and date to read these answers with."""
        if self.tokenizer is None:
            if added_tokens or fields.chat_template or fields.end_token:
                raise UserError("Added tokens, a chat template or an end token need a tokenizer. Set data.tokenizer.")
            return
        extended = self.tokenizer.with_tokens(added_tokens)
        self._added = extended.vocab_size - self.tokenizer.vocab_size
        self.tokenizer = fields.settle(extended, answered, date)

    def look_beside(self, file: TokenFile) -> TokenFile:
        """Read what `prepare` or nanoGPT left beside a token file. It may add to what is known of the file."""
        path = file.path.with_suffix(META_SUFFIX)
        if path.is_file() and {"format_version", "tokenizer"} <= (meta := read_json(path)).keys():
            if meta["format_version"] != META_VERSION:
                raise UserError(f"{path} was written by a newer lm-modules. Upgrade, or prepare the data again.")
            if meta.get("tokens") != file.count:
                raise UserError(f"{path} describes other tokens than {file.path.name}. Prepare it again, or delete it.")
            if self.tokenizer is None or self.tokenizer.record() != meta["tokenizer"]:
                self.offer(from_record(meta["tokenizer"]), f"the tokenizer of {file.path}")
            return replace(file, scale=tuple(meta.get("scale", file.scale)))
        if not beside(file.path, file.path.stem + ".idx") and (pickled := beside(file.path, "meta.pkl")):
            meta = read_meta(pickled)
            self._listed = max(self._listed, meta.get("vocab_size", 0))
            if table := character_table(meta.get("itos")):
                self.offer(table, str(pickled))
        return file

    def refuse_new_table(self, has_token_files: bool) -> None:
        """Text has no tokenizer yet. A new character table is right only if no ids exist that it would contradict."""
        if self._pretrained:
            guess = guess_from_size(self._pretrained.vocab_size)
            raise UserError(
                "The weights do not say which tokenizer they were trained with. Set data.tokenizer to it: world, byte, "
                f"a hub name, or a tokenizer.json, tokenizer.model, vocab.json or meta.pkl.{guess}"
            )
        if has_token_files:
            raise UserError(
                "The data has both text and token files. Set data.tokenizer to the one that made the tokens."
            )

    def size(self, files: Sequence[TokenFile]) -> int:
        given = self._pretrained.vocab_size if self._pretrained else self._stated
        if self.tokenizer is None:
            return given or self._listed or _scan(files)
        needed = self.tokenizer.vocab_size
        if self._pretrained and given >= needed - self._added:
            return max(given, needed)  # The model grows by the added tokens.
        if given and given < needed:
            if self._pretrained:
                raise UserError(
                    f"There are {needed} ids in {self._origin}, and {given} in the weights. Use their own tokenizer."
                )
            raise UserError(
                f"There are {needed} ids in {self._origin}, more than vocab_size, {given}. Leave vocab_size out."
            )
        return given or max(self._listed, -(-needed // self.tokenizer.pad_to) * self.tokenizer.pad_to)


def _is_bpe_of(pretrained: Pretrained, size: int) -> bool:
    """Whether the weights come from a run with this very setting, whose config may be given again."""
    return (pretrained.record or {}).get("config", {}).get(TRAINED_AS) == f"bpe:{size}"


def _scan(files: Sequence[TokenFile]) -> int:
    size = sum(file.count * file.dtype.itemsize for file in files)
    if size >= _SCAN_LIMIT:
        raise UserError(
            f"{files[0].path} names no tokenizer, and {size / 1e9:.1f} GB is too much to scan for the largest id. "
            "Set data.tokenizer, or data.vocab_size (50304 for GPT-2, 65536 for World)."
        )
    largest, step = 0, 1 << 21
    for file in files:
        for start in range(0, file.count, step):
            count, offset = min(step, file.count - start), file.offset + start * file.dtype.itemsize
            tokens = np.fromfile(file.path, file.dtype, count, offset=offset)
            file.check(tokens, start, _LARGEST)
            largest = max(largest, int(tokens.max()))
    return largest + 1
