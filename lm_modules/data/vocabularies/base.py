"""What every tokenizer offers."""

import codecs
from array import array
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np


class Tokenizer:
    """Text to ids and back. A kind supplies `encode`, `pieces`, `record` and `save_pretrained`."""

    name: str  # For messages.
    vocab_size: int
    eos_id: int | None = None
    pad_to = 1  # Models round the vocabulary up to a multiple of this.
    chat_template: str | None = None
    holds_gil = False  # Whether its library stops Python while it works, so that only processes use all cores.
    context_free = False  # Whether a text can be cut anywhere without changing its tokens.

    def encode(self, text: str) -> list[int]:
        """The ids of the text alone, with no token for its start or end."""
        raise NotImplementedError

    def encode_batch(self, texts: list[str]) -> Sequence[Sequence[int] | np.ndarray]:
        return [self.encode(text) for text in texts]

    @cached_property
    def pieces(self) -> list[bytes]:
        """The UTF-8 bytes that each id stands for. A special token has none."""
        raise NotImplementedError

    def record(self) -> dict[str, Any]:
        """JSON values from which `from_record` rebuilds the tokenizer."""
        raise NotImplementedError

    def save_pretrained(self, folder: str | Path) -> None:
        """Write the files that transformers' `AutoTokenizer` loads."""
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what is cached, which is large or, like World's library, cannot be pickled."""
        cached = {name for name in vars(self) if isinstance(getattr(type(self), name, None), cached_property)}
        return {name: value for name, value in vars(self).items() if name not in cached}

    @cached_property
    def start_ids(self) -> list[int]:
        """What the model expects before a document or a prompt."""
        return []

    @cached_property
    def end_ids(self) -> list[int]:
        """What follows a document or an answer: the end token, or else a blank line."""
        return self.encode("\n\n") if self.eos_id is None else [self.eos_id]

    def decode(self, ids: Iterable[int]) -> str:
        return "".join(self.stream(ids))

    def stream(self, ids: Iterable[int]) -> Iterator[str]:
        """Text as the ids arrive, in whole characters. Special tokens and a model's padding ids give none."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        pieces = self.pieces
        for token in ids:
            if 0 <= token < len(pieces) and (text := decoder.decode(pieces[token])):
                yield text
        if text := decoder.decode(b"", True):
            yield text

    @cached_property
    def sizes(self) -> np.ndarray:
        """[2, vocab]: the bytes of each id, and the characters that start in it."""
        lengths = np.fromiter(map(len, self.pieces), np.int64)
        starts = np.append(0, (np.frombuffer(b"".join(self.pieces), np.uint8) >> 6 != 2).cumsum())
        return np.stack([lengths, np.diff(starts[lengths.cumsum()], prepend=0)])

    def measure(self, ids: np.ndarray) -> np.ndarray:
        """The bytes and characters that these ids spell."""
        if len(ids) < self.vocab_size:
            return self.sizes[:, ids[ids < self.vocab_size]].sum(1)
        return self.sizes @ np.bincount(ids.astype(np.intp), minlength=self.vocab_size)[: self.vocab_size]

    def agrees_with(self, other: "Tokenizer") -> bool:
        """Whether the ids that both know mean the same, whatever special tokens either has added."""
        return all(a == b for a, b in zip(self.pieces, other.pieces, strict=False) if a and b)


def flatten(runs: Sequence[Sequence[int] | np.ndarray]) -> np.ndarray:
    """Join runs of ids. For Python lists `array` is several times faster than NumPy."""
    joined = array("I")
    for run in runs:
        if isinstance(run, np.ndarray):
            joined.frombytes(run.astype(np.uintc, copy=False).tobytes())
        else:
            joined.fromlist(run)  # type: ignore[arg-type]
    return np.frombuffer(joined, np.uintc)
