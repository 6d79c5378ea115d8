"""Tokens as numbered rows: windows of running text, whole documents, examples with a loss mask, or packed examples.

`Windows` and `Examples` have the same methods, so that the code which splits, measures and draws rows can take either.
A split is counted in *units*: tokens for `Windows`, and whole examples for `Examples`.
"""

import hashlib
from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ...batch import IGNORE
from ..examples.prompts import StoredRecords
from ..files.stream import TokenFile, TokenStream
from ..tokenizers import Tokenizer

_BLOCK = 1 << 20  # Tokens that are read at once, where a whole split is read.
_LONGEST_GAP = 1 << 14  # Tokens. Reading across a shorter gap between examples costs less than a second read.


class Row(NamedTuple):
    inputs: np.ndarray
    targets: np.ndarray  # IGNORE where the loss mask leaves one out.
    starts: np.ndarray | None = None  # In a packed row, where each document after the first starts.
    record: tuple[Any, dict[str, Any], str] | None = None  # Of a prompt, as `StoredRecords.read` gives it.


# A stretch of a split, with flags for the tokens that are inputs of a row, and flags for the scored targets.
MaskedTokens = tuple[np.ndarray, np.ndarray, np.ndarray]


@dataclass(frozen=True, eq=False)
class Windows:
    """Consecutive windows of a stream. Neighbours share one token, so each token after the first is a target once.

    Attributes:
        name: That of the validation set, or of the corpus in a mix.
        ctx_len: The sequence length. It is 0, and there are no rows yet, until `Splits` sets it.
        packed: Whether the documents in a window are kept apart. The first token of each is then no target.
        keeps_last: Whether a last, shorter window counts.
    """

    stream: TokenStream
    name: str | None = None
    ctx_len: int = 0
    packed: bool = False
    keeps_last: bool = True

    def __len__(self) -> int:
        return -(-self.input_tokens // self.ctx_len)

    def __getitem__(self, index: int) -> Row:
        start = index * self.ctx_len
        tokens = self.stream.read_range(start, start + self.ctx_len + 1)
        if not self.packed:
            return Row(tokens[:-1], tokens[1:])
        starts = self.stream.document_starts(start, start + len(tokens)) - start
        targets = tokens[1:].astype(np.int64)
        targets[starts - 1] = IGNORE
        return Row(tokens[:-1], targets, starts[starts < len(targets)])

    def whole(self) -> "Windows":
        """The same tokens with one document in a row, however long."""
        return WholeDocuments(self.stream, self.name, self.ctx_len, packed=True)

    # Splitting.

    fewest_units = 2  # An input and a target.

    @property
    def units(self) -> int:
        return len(self.stream)

    @property
    def edges(self) -> np.ndarray:
        """Where each document starts, and where the last one ends."""
        return np.concatenate([[0], self.stream.document_starts(0, len(self.stream)), [len(self.stream)]])

    def units_before(self, stop: int, tokens: int) -> int:
        """How many units before `stop` fit in so many tokens."""
        return tokens

    def units_at_end(self, size: int, tokenizer: Tokenizer) -> int:
        """How many tokens at the end spell no more than `size` bytes. A special token counts as one byte."""
        for stop in range(self.units, 0, -_BLOCK):
            backwards = self.stream.read_range(max(0, stop - _BLOCK), stop)[::-1]
            spelled = tokenizer.text_sizes[0][backwards].clip(min=1).cumsum()
            if spelled[-1] > size:
                return self.units - stop + int(np.searchsorted(spelled, size, "right"))
            size -= spelled[-1]
        return self.units

    def cut_before(self, unit: int) -> int:
        """The last unit, up to this one, at which a split may start."""
        return unit

    def part(self, start: int, stop: int) -> "Windows":
        return replace(self, stream=self.stream.part(start, stop))

    def fingerprint(self) -> str:
        return self.stream.fingerprint()

    # Counting.

    tokens = document_tokens = units

    @property
    def input_tokens(self) -> int:
        """The inputs of all rows."""
        count = max(0, len(self.stream) - 1)
        return count if self.keeps_last else count - count % self.ctx_len

    def masked_tokens(self) -> Iterator[MaskedTokens]:
        """All of a short stream, or 16 evenly spread blocks of a long one."""
        for start in range(0, len(self.stream), max(_BLOCK, len(self.stream) // 16)):
            tokens = self.stream.read_range(start, start + _BLOCK).astype(np.int64)
            everywhere = np.ones(len(tokens), bool)
            yield tokens, everywhere, everywhere

    def measure_targets(self, tokenizer: Tokenizer, estimate: bool) -> np.ndarray:
        """[3]: the bytes, the characters and the number of the targets. An estimate reads 64 short blocks."""
        end, stride, length = self.input_tokens + 1, _BLOCK, _BLOCK
        if estimate and self.input_tokens > _BLOCK:
            stride, length = self.input_tokens // 64, _BLOCK // 64
        total, seen = np.zeros(3), 0
        for start in range(1, end, stride):
            for file, tokens in self.stream.runs(start, min(start + length, end)):
                stop = start + len(tokens)
                seen += len(tokens)
                if self.packed:
                    tokens = np.delete(tokens, self.stream.document_starts(start - 1, stop) - start)
                total += np.append(tokenizer.measure(tokens) * file.scale, len(tokens))
                start = stop
        return total * (self.input_tokens / max(1, seen))


class WholeDocuments(Windows):
    """One whole document in a row. The longest come first, so that the rows of a batch have similar lengths."""

    @cached_property
    def _spans(self) -> np.ndarray:
        """[rows, 2]: the start and the end of each document that has a target."""
        edges = self.edges
        lengths = np.diff(edges)
        order = np.argsort(-lengths, kind="stable")[: (lengths > 1).sum()]
        return np.stack([edges[order], edges[order + 1]], 1)

    def __len__(self) -> int:
        return len(self._spans)

    def __getitem__(self, index: int) -> Row:
        start, stop = self._spans[index].tolist()
        tokens = self.stream.read_range(start, stop)
        return Row(tokens[:-1], tokens[1:])


@dataclass(frozen=True, eq=False)
class Examples:
    """Examples with a loss mask. A plain document among them takes as many rows as it needs.

    An example that is too long is truncated: it loses the start of its prompt, down to half the sequence length, and
    then its end. So every row keeps some of its answer.

    Attributes:
        stream: The tokens of all the examples that were prepared together, one after another.
        loss_mask: For each of those tokens, whether it is scored.
        ends: For each prepared example, where it ends.
        answer_starts: For each, where its first answer starts within it. 0 marks a plain document.
        same_record: For each, whether it comes from the same record as the one before.
        numbers: The prepared examples that belong to this split, in rising order.
        pairs: Whether examples 2i and 2i + 1 are the two sides of a preference pair.
        records: If the examples are prompts, their records.
        name: That of the validation set, or of the corpus in a mix.
        ctx_len: The sequence length. It is 0, and there are no rows yet, until `Splits` sets it.
        packed: Whether a row holds several examples.
    """

    stream: TokenStream
    loss_mask: TokenFile
    ends: TokenFile
    answer_starts: TokenFile
    same_record: TokenFile
    numbers: np.ndarray
    pairs: bool = False
    records: StoredRecords | None = None
    name: str | None = None
    ctx_len: int = 0
    packed: bool = False

    def __len__(self) -> int:
        return len(self._packing[1]) - 1 if self.packed else len(self.spans)

    def __getitem__(self, index: int) -> Row:
        if self.records:
            return self._read_span(index)._replace(record=self.records.read(self.numbers[index]))
        if not self.packed:
            return self._read_span(index)
        order, row_starts = self._packing
        parts = [self._read_span(number) for number in order[row_starts[index] : row_starts[index + 1]]]
        inputs = np.concatenate([part.inputs for part in parts])
        targets = np.concatenate([part.targets for part in parts])
        return Row(inputs, targets, np.cumsum([len(part.inputs) for part in parts])[:-1])

    def _read_span(self, index: int) -> Row:
        start, stop = self.spans[index].tolist()
        tokens = self.stream.read_range(start, stop).astype(np.int64)
        return Row(tokens[:-1], np.where(self.loss_mask.read_range(start + 1, stop), tokens[1:], IGNORE))

    @cached_property
    def _packing(self) -> tuple[np.ndarray, np.ndarray]:
        """The spans, row after row, and where each row starts among them. It depends on their lengths alone."""
        rows = best_fit(self.span_lengths, self.ctx_len)
        # Best fit opens its rows with the longest examples, and validation may be limited to the first few rows.
        rows = _scrambled(rows.max(initial=-1) + 1)[rows]
        return np.argsort(rows, kind="stable"), np.append(0, np.bincount(rows).cumsum())

    def whole(self) -> "Examples":
        """The same examples, with none truncated."""
        return replace(self, ctx_len=len(self.stream))

    @cached_property
    def spans(self) -> np.ndarray:
        """[spans, 2]: the first token and the end of each row, before any packing."""
        starts, ends, prompt_lengths = self._bounds()
        room = self.ctx_len + 1
        excess, spare_prompt = ends - starts - room, prompt_lengths - room // 2
        if self.pairs:  # Two answers can be compared only after the same prompt.
            excess = excess.reshape(-1, 2).max(1).repeat(2)
            spare_prompt = spare_prompt.reshape(-1, 2).min(1).repeat(2)
        kept_starts = starts + np.minimum(excess, spare_prompt).clip(min=0)

        document_rows = -((starts + 1 - ends) // self.ctx_len)
        row_counts = np.where(prompt_lengths > 0, 1, document_rows)
        first_rows = row_counts.cumsum() - row_counts
        row_in_example = np.arange(row_counts.sum()) - first_rows.repeat(row_counts)
        row_starts = kept_starts.repeat(row_counts) + row_in_example * self.ctx_len
        return np.stack([row_starts, np.minimum(ends.repeat(row_counts), row_starts + room)], 1)

    def _bounds(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each example of this split: its start, its end, and the length of its prompt."""
        edges = self.edges
        return edges[self.numbers], edges[self.numbers + 1], self.answer_starts.array[self.numbers]

    # Splitting. But for `select`, these take a corpus from which nothing has been selected yet.

    fewest_units = 1

    @property
    def units(self) -> int:
        return len(self.numbers)

    @property
    def edges(self) -> np.ndarray:
        """Where each prepared example starts, and where the last one ends."""
        return np.append(0, self.ends.array)

    def units_before(self, stop: int, tokens: int) -> int:
        """How many examples before `stop` fit in so many tokens."""
        start = int(self.edges[stop]) - tokens
        if start <= 0:
            return stop
        return stop - 1 - int(np.searchsorted(self.ends.array, start))

    def units_at_end(self, size: int, tokenizer: Tokenizer) -> int:
        """How many examples the last `size` records give."""
        return self.units - int(self.record_starts[-size:][0])

    def cut_before(self, unit: int) -> int:
        """The examples of one record share text, so they stay in one split."""
        while 0 < unit < self.units and self.same_record.array[unit]:
            unit -= 1
        return unit

    def part(self, start: int, stop: int) -> "Examples":
        return self.select(slice(start, stop))

    def select(self, which: np.ndarray | slice) -> "Examples":
        return replace(self, numbers=self.numbers[which])

    def fingerprint(self) -> str:
        start = stop = 0
        if self.units:
            start, stop = self.numbers[0], self.numbers[-1] + 1
        if stop - start == self.units:
            return f"{self.stream.fingerprint()} {start} {stop}"
        return f"{self.stream.fingerprint()} {hashlib.sha256(self.numbers.astype('<i8').tobytes()).hexdigest()}"

    # Counting.

    @property
    def record_starts(self) -> np.ndarray:
        """The index in `numbers` of each record's first example."""
        return np.flatnonzero(~self.same_record.array[self.numbers])

    @property
    def needed_lengths(self) -> np.ndarray:
        """The sequence length that each example needs. A plain document takes any, and counts as 0."""
        starts, ends, prompt_lengths = self._bounds()
        return np.where(prompt_lengths > 0, ends - starts - 1, 0)

    @property
    def span_lengths(self) -> np.ndarray:
        """The inputs in each of `spans`."""
        return self.spans[:, 1] - self.spans[:, 0] - 1

    @property
    def tokens(self) -> int:
        starts, ends, _ = self._bounds()
        return int((ends - starts).sum())

    @property
    def document_tokens(self) -> int:
        """The tokens of the plain documents among the examples."""
        starts, ends, prompt_lengths = self._bounds()
        return int((ends - starts)[prompt_lengths == 0].sum())

    @property
    def input_tokens(self) -> int:
        return int(self.span_lengths.sum())

    def masked_tokens(self) -> Iterator[MaskedTokens]:
        """Blocks that cover all rows."""
        after_gaps = np.flatnonzero(self.spans[1:, 0] - self.spans[:-1, 1] > _LONGEST_GAP) + 1
        first_rows = np.union1d(after_gaps, np.arange(0, len(self.spans), 4096))
        for spans in np.split(self.spans, first_rows)[1:]:
            start, stop = int(spans[0, 0]), int(spans[-1, 1])
            changes = np.zeros(stop - start, np.int8)  # +1 at the first input of a row, and -1 after its last.
            changes[spans[:, 0] - start] += 1
            changes[spans[:, 1] - 1 - start] -= 1
            is_input = changes.cumsum(dtype=np.int8).view(bool)
            is_target = np.roll(is_input, 1) & self.loss_mask.read_range(start, stop)
            yield self.stream.read_range(start, stop), is_input, is_target

    def measure_targets(self, tokenizer: Tokenizer, estimate: bool) -> np.ndarray:
        """[3]: the bytes, the characters and the number of the scored tokens. It is always exact."""
        total = np.zeros(3)
        for tokens, _, is_target in self.masked_tokens():
            targets = tokens[is_target]
            total += np.append(tokenizer.measure(targets) * self.stream.files[0].scale, len(targets))
        return total


Rows = Windows | Examples


def best_fit(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """The row for each length, by best-fit decreasing: from the longest down, into the fullest row that has room.

    Equal lengths are placed together, as are rows with equal room, so Python's share does not grow with the corpus.
    """
    row_of = np.empty(len(lengths), np.int64)
    row_count = 0
    rows_with_room: dict[int, np.ndarray] = {}
    rooms: list[int] = []  # Its keys, sorted.

    def put_back(rows: np.ndarray, room: int) -> None:
        if not (room and len(rows)):
            return
        if room in rows_with_room:
            rows = np.concatenate([rows_with_room[room], rows])
        else:
            insort(rooms, room)
        rows_with_room[room] = rows

    order = np.lexsort((_scrambled(len(lengths)), -lengths))  # A sorted corpus must not give rows of one topic.
    for waiting in np.split(order, np.flatnonzero(np.diff(lengths[order])) + 1):
        while len(waiting):
            length = int(lengths[waiting[0]])
            tightest = bisect_left(rooms, length)
            if tightest < len(rooms):
                room = rooms.pop(tightest)
                rows = rows_with_room.pop(room)
            else:
                room = capacity
                rows = row_count + np.arange(-(-len(waiting) // (capacity // length)))
                row_count += len(rows)
            per_row = room // length
            placed = min(len(waiting), per_row * len(rows))
            row_of[waiting[:placed]] = rows[np.arange(placed) // per_row]
            waiting = waiting[placed:]
            filled, rest = divmod(placed, per_row)
            put_back(rows[:filled], room - per_row * length)
            put_back(rows[filled : filled + 1], room - rest * length)
            put_back(rows[filled + 1 :], room)
    return row_of


def _scrambled(size: int) -> np.ndarray:
    """A permutation of range(size) that no version of NumPy changes."""
    return np.argsort(np.arange(size, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15))
