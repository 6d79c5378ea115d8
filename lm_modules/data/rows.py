"""A split as numbered rows: windows of a stream, or examples with answers."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .stream import Stream, TokenFile
from .vocabularies.base import Tokenizer

_STEP = 1 << 20


class Row(NamedTuple):
    tokens: np.ndarray  # At most ctx_len + 1: all but the last are inputs, and all but the first are targets.
    scored: np.ndarray | None = None  # For each token, whether the loss counts it. None: all.


@dataclass
class Windows:
    """Consecutive windows, which share one token so that each token after the first is a target once."""

    stream: Stream
    ctx_len: int
    training: bool  # Training leaves out a last, shorter window.
    fewest = 2  # The units that a split needs.

    @property
    def units(self) -> int:
        """What a corpus is split by: tokens."""
        return len(self.stream)

    def units_before(self, stop: int, tokens: int) -> int:
        """How many units before `stop` fit in so many tokens."""
        return tokens

    def part(self, start: int, stop: int, training: bool) -> "Windows":
        return Windows(self.stream.part(start, stop), self.ctx_len, training)

    def __len__(self) -> int:
        whole, rest = divmod(max(0, len(self.stream) - 1), self.ctx_len)
        return whole + (rest > 0 and not self.training)

    def __getitem__(self, index: int) -> Row:
        return Row(self.stream.read(index * self.ctx_len, (index + 1) * self.ctx_len + 1))

    @property
    def tokens(self) -> int:
        return len(self.stream)

    @property
    def targets(self) -> int:
        return min(len(self) * self.ctx_len, max(0, len(self.stream) - 1))

    @property
    def mean_length(self) -> float:
        return self.ctx_len

    def fingerprint(self) -> str:
        return self.stream.fingerprint()

    def measure(self, tokenizer: Tokenizer) -> np.ndarray:
        """The bytes and characters of the targets. For a long training split this is an estimate from 64 blocks."""
        starts, step = range(1, self.targets + 1, _STEP), _STEP
        if self.training and self.targets > _STEP:
            starts, step = range(1, self.targets + 1, self.targets // 64), _STEP // 64
        total, seen = np.zeros(2), 0
        for start in starts:
            for file, tokens in self.stream.runs(start, min(start + step, self.targets + 1)):
                total += tokenizer.measure(tokens) * file.scale
                seen += len(tokens)
        return total * (self.targets / max(1, seen))


@dataclass
class Examples:
    """One prepared example a row.

    An example that is too long loses the start of its prompt, down to half the context, and then its end.
    So every row keeps some of its answer.
    """

    stream: Stream
    scored: TokenFile  # A flag for each token.
    ends: TokenFile  # Where each example ends.
    answers: TokenFile  # Where each example's first answer starts, from the start of the example.
    numbers: range
    ctx_len: int
    fewest = 1

    @property
    def units(self) -> int:
        """What a corpus is split by: whole examples."""
        return len(self)

    def units_before(self, stop: int, tokens: int) -> int:
        start = self.start_of(stop) - tokens
        return stop if start <= 0 else stop - 1 - int(np.searchsorted(self.ends.array, start))

    def part(self, start: int, stop: int, training: bool) -> "Examples":
        return replace(self, numbers=self.numbers[start:stop])

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: int) -> Row:
        number = self.numbers[index]
        start, stop = map(int, self._kept(self.start_of(number), self.ends.array[number], self.answers.array[number]))
        return Row(self.stream.read(start, stop), self.scored.array[start:stop])

    def start_of(self, number: int) -> int:
        return int(self.ends.array[number - 1]) if number else 0

    def _kept(self, start: np.ndarray | int, end: np.ndarray, answer: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        excess = end - start - (self.ctx_len + 1)
        first = start + np.maximum(0, np.minimum(excess, answer - (self.ctx_len + 1) // 2))
        return first, np.minimum(end, first + self.ctx_len + 1)

    def _spans(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        chosen = slice(self.numbers.start, self.numbers.stop)
        ends = self.ends.array[chosen]
        return np.append(self.start_of(self.numbers.start), ends)[:-1], ends, self.answers.array[chosen]

    def _targets(self) -> Iterator[np.ndarray]:
        """The scored tokens that the rows keep, in blocks."""
        firsts, stops = self._kept(*self._spans())
        for i in range(0, len(self), 4096):
            first, stop = firsts[i : i + 4096], stops[i : i + 4096]
            edges = np.zeros(stop[-1] - first[0] + 1, np.int8)
            edges[first + 1 - first[0]] += 1
            edges[stop - first[0]] -= 1
            kept = edges[:-1].cumsum(dtype=np.int8).view(bool) & self.scored.array[first[0] : stop[-1]]
            yield self.stream.read(int(first[0]), int(stop[-1]))[kept]

    @property
    def tokens(self) -> int:
        return self.start_of(self.numbers.stop) - self.start_of(self.numbers.start)

    @cached_property
    def targets(self) -> int:
        return sum(map(len, self._targets()))

    @property
    def lengths(self) -> np.ndarray:
        """The context that each example needs."""
        starts, ends, _ = self._spans()
        return ends - starts - 1

    @property
    def mean_length(self) -> float:
        return float(self.lengths.clip(max=self.ctx_len).mean())

    def fingerprint(self) -> str:
        return f"{self.stream.fingerprint()} {self.numbers.start} {self.numbers.stop}"

    def measure(self, tokenizer: Tokenizer) -> np.ndarray:
        """The bytes and characters of the answers."""
        return sum(map(tokenizer.measure, self._targets()), np.zeros(2)) * self.stream.files[0].scale


Rows = Windows | Examples
