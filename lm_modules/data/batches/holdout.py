"""Choose the held-out splits: records by a hash of their content, and running text at its end."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction

import numpy as np

from ..files.cache import digest
from ..files.locate import SplitFiles
from ..files.source import Source
from ..files.stream import TokenFile, TokenStream
from .rows import Examples, Rows
from .settings import DataSettings

# A corpus of fewer documents, such as a few books, is running text: any one of them would be too large a part of it.
_FEWEST_DOCUMENTS = 20

Partition = tuple[Rows, Rows | None, Rows | None]  # For training, for validation and for the test.


def held_out_counts(settings: DataSettings, files: SplitFiles, size: int) -> tuple[int, int]:
    """How much of `size` is for validation and for the test. A split that has files of its own takes nothing."""
    val = test = 0
    if not (files.val or settings.val_paths):
        val = math.ceil(size * Fraction(str(settings.val_fraction)))
    if not files.test:
        test = math.ceil(size * Fraction(str(settings.test_fraction)))
    return val, test


def holds_out_by_hash(settings: DataSettings, items: Sequence[Source | TokenFile]) -> bool:
    """Whether these files are split record by record. Text and token files are split at their end."""
    are_records = all(isinstance(item, Source) and item.format != "text" for item in items)
    return are_records and settings.holdout == "hash" and settings.records.reading > 1


def split_at_end(rows: Rows, val: int, test: int) -> Partition:
    """Training comes first, then about `val` units for validation, then about `test` for the test."""
    if test:
        test = max(rows.fewest_units, test)
    test_start = rows.cut_before(max(0, rows.units - test))
    val_start = rows.cut_before(max(0, test_start - val))
    return (
        rows.part(0, val_start),
        rows.part(val_start, test_start) if val else None,
        rows.part(test_start, rows.units) if test else None,
    )


def held_out_keys(settings: DataSettings, files: SplitFiles, keys: np.ndarray, answers: bool) -> list[np.ndarray]:
    """The keys of the records for validation, and of those for the test, each in the seed's order.

    `keys` has the hash of each record's content, so that duplicates stay together. `answers` says whether the records
    are examples or documents. The result is empty if nothing is to be held out, or if too few records differ.
    """
    val, test = held_out_counts(settings, files, len(keys))
    distinct, copies = np.unique(keys, return_counts=True)
    splits_left = 1 + bool(val) + bool(test)
    fewest = splits_left if answers else _FEWEST_DOCUMENTS
    if len(distinct) < fewest or not (val or test):
        return []
    free = np.argsort(_rehash(distinct, settings.holdout_seed))
    chosen = []
    for wanted in (val, test):
        taken = free[:0]
        if wanted:
            splits_left -= 1
            # A record with more copies than the split should hold would crowd out all others.
            taken = free[copies[free] <= max(wanted, copies[free].min())]
            count = np.searchsorted(copies[taken].cumsum(), wanted) + 1
            taken = taken[: min(count, len(free) - splits_left)]
            free = free[~np.isin(free, taken)]
        chosen.append(distinct[taken])
    return chosen


def _rehash(keys: np.ndarray, seed: int) -> np.ndarray:
    """SplitMix64's mixing step, which no version of NumPy changes."""
    mixed = keys ^ np.frombuffer(hashlib.sha256(f"holdout {seed}".encode()).digest(), "<u8")[0]
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return mixed ^ (mixed >> np.uint64(31))


def split_by_keys(
    rows: Rows, keys: np.ndarray, val_keys: np.ndarray, test_keys: np.ndarray, val_tokens: int
) -> Partition:
    """`keys` has one item for each example or document. What `val_tokens` has no room for is trained on."""
    edges = rows.edges
    if len(val_keys):
        val_keys = _keys_that_fit(val_keys, keys, np.diff(edges), val_tokens)
    in_val, in_test = np.isin(keys, val_keys), np.isin(keys, test_keys)

    def select(chosen: np.ndarray) -> Rows:
        if isinstance(rows, Examples):
            return rows.select(chosen)
        changes = np.flatnonzero(np.diff(chosen, prepend=False, append=False))
        return replace(rows, stream=_Excerpts(rows.stream, edges[changes].reshape(-1, 2)))

    return (
        select(~in_val & ~in_test),
        select(in_val) if in_val.any() else None,
        select(in_test) if in_test.any() else None,
    )


def _keys_that_fit(wanted: np.ndarray, keys: np.ndarray, lengths: np.ndarray, most_tokens: int) -> np.ndarray:
    """The first of the wanted keys whose records fit in `most_tokens` together, or else that of the shortest."""
    matches = np.flatnonzero(np.isin(keys, wanted))
    order = np.argsort(wanted)
    index_in_wanted = order[np.searchsorted(wanted, keys[matches], sorter=order)]
    sizes = np.bincount(index_in_wanted, lengths[matches], len(wanted))
    fits = sizes <= most_tokens
    fits &= (sizes * fits).cumsum() <= most_tokens
    return wanted[fits] if fits.any() else wanted[[sizes.argmin()]]


class _Excerpts(TokenStream):
    """Some spans of a stream, read as one. `spans` is [spans, 2]: a start and an end. Each span starts a document."""

    def __init__(self, whole: TokenStream, spans: np.ndarray) -> None:
        self._whole, self._spans = whole, spans
        self._offsets = np.append(0, np.diff(spans).cumsum())
        super().__init__(whole.files, whole.vocab_size, 0, int(self._offsets[-1]))

    def _overlaps(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """For each span that a range meets: where the overlap starts here, and its start and end in the whole."""
        stop = min(stop, len(self))
        index = int(np.searchsorted(self._offsets, start, "right")) - 1
        while start < stop:
            first = int(self._spans[index, 0] + start - self._offsets[index])
            size = min(stop, int(self._offsets[index + 1])) - start
            yield start, first, first + size
            start, index = start + size, index + 1

    def part(self, start: int, stop: int) -> "_Excerpts":
        spans = [(first, last) for _, first, last in self._overlaps(start, stop)]
        return _Excerpts(self._whole, np.array(spans, np.int64).reshape(-1, 2))

    def runs(self, start: int, stop: int) -> Iterator[tuple[TokenFile, np.ndarray]]:
        for _, first, last in self._overlaps(start, stop):
            yield from self._whole.runs(first, last)

    def document_starts(self, start: int, stop: int) -> np.ndarray:
        found = [np.empty(0, np.int64)]
        for offset, first, last in self._overlaps(start, stop):
            found += [np.array([offset]), self._whole.document_starts(first, last) - first + offset]
        return np.concatenate(found)[1:]

    def fingerprint(self) -> str:
        return digest(self._whole.fingerprint(), hashlib.sha256(self._spans.astype("<i8").tobytes()).hexdigest())
