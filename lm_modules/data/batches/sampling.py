"""Which rows make up a batch. Sample n is a pure function of the seed and n."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from ...batch import IGNORE, Batch
from .contents import Settings
from .splits import Row, Rows

_WORD = (1 << 64) - 1
_ALIGN = 8  # Short batches are padded to a multiple of this, which suits matrix units.
_NOTHING = Row(np.array([0]), np.array([IGNORE]))


def permute(index: int, size: int, key: str) -> int:
    """Element `index` of the permutation of range(size) that `key` selects, with no table.

    A Feistel network permutes the next power of 4. Applying it until the result is in range permutes the range.
    """
    bits = max(2, ((size - 1).bit_length() + 1) // 2)
    mask = (1 << bits) - 1
    round_keys = _round_keys(key)
    while True:
        left, right = index >> bits, index & mask
        for round_key in round_keys:
            mixed = (right + round_key) * 0x9E3779B97F4A7C15 & _WORD
            mixed = (mixed ^ mixed >> 32) * 0xBF58476D1CE4E5B9 & _WORD
            left, right = right, left ^ mixed >> 64 - bits
        index = left << bits | right
        if index < size:
            return index


@lru_cache(maxsize=64)
def _round_keys(key: str) -> list[int]:
    return np.frombuffer(hashlib.sha256(key.encode()).digest(), "<u8").tolist()


def cubic(sample: int, prime: int) -> int:
    """RWKV-LM's order. Cubing permutes the numbers below a prime of the form 3n + 2."""
    return int(prime * (math.sqrt(5) - 1) / 2) * (sample + 1) ** 3 % prime


class Sampler:
    """An endless order over the training corpora. Each pass over a corpus visits all its samples, in a new order."""

    def __init__(self, corpora: Sequence[Rows], weights: Sequence[Fraction], seed: int, settings: Settings) -> None:
        self.corpora, self.seed, self.settings, self.group = corpora, seed, settings, settings.rows_per_sample
        scale = math.lcm(*(weight.denominator for weight in weights))
        self.weights = [int(weight * scale) for weight in weights]
        self.sizes = [len(rows) // self.group for rows in corpora]

    def locate(self, sample: int) -> tuple[int, int]:
        """The corpus of a sample, and its number there."""
        if self.settings.magic_prime:
            return 0, cubic(sample, self.settings.magic_prime)
        total = sum(self.weights)
        for corpus, weight in enumerate(self.weights):
            # This corpus takes its exact share of the samples, evenly spaced. The later ones divide the rest.
            taken = sample * weight // total
            if (sample + 1) * weight // total > taken:
                size = self.sizes[corpus]
                return corpus, permute(taken % size, size, f"{self.seed} {corpus} {taken // size}")
            sample, total = sample - taken, total - weight
        raise AssertionError("the last corpus takes every sample that reaches it")

    def __call__(self, first_sample: int, count: int) -> Batch:
        places, group = map(self.locate, range(first_sample, first_sample + count)), self.group
        rows = [self.corpora[corpus][number * group + i] for corpus, number in places for i in range(group)]
        return collate(rows, self.settings)


class EvaluationLoader:
    """Every row once, over all ranks. A rank that runs out of rows gets fully masked ones.

    The sets take turns, a batch each, so that the first few batches reach them all.
    """

    def __init__(self, sets: Sequence[Rows], settings: Settings, micro_bsz: int, ranks: int = 1, rank: int = 0) -> None:
        self.sets, self.settings, self.ranks, self.rank = sets, settings, ranks, rank
        self.size = micro_bsz * settings.rows_per_sample

    def __len__(self) -> int:
        return sum(-(-len(rows) // (self.size * self.ranks)) for rows in self.sets)

    def __iter__(self) -> Iterator[Batch]:
        for first in range(0, max(map(len, self.sets)), self.size * self.ranks):
            yield from (self._batch(rows, first) for rows in self.sets if first < len(rows))

    def _batch(self, rows: Rows, first: int) -> Batch:
        def read(start: int, count: int) -> list[Row]:
            return [rows[index] for index in range(start, min(start + count, len(rows)))]

        own = read(first + self.rank * self.size, self.size) or [_NOTHING] * self.settings.rows_per_sample
        # Sharded weights are gathered for each chunk of a document, so all ranks need as many.
        peers = read(first, self.size * self.ranks) if self.settings.score_documents else []
        return collate(own, self.settings, rows.name, max((len(row.inputs) for row in peers), default=0))


def collate(rows: Sequence[Row], settings: Settings, source: str | None = None, least: int = 0) -> Batch:
    """Padding comes last, where a causal model cannot see it."""
    longest = max(least, *(len(row.inputs) for row in rows))
    shape = len(rows), max(longest, min(settings.ctx_len, -(-longest // _ALIGN) * _ALIGN))
    inputs, targets = np.zeros(shape, np.int64), np.full(shape, IGNORE, np.int64)
    for i, row in enumerate(rows):
        inputs[i, : len(row.inputs)], targets[i, : len(row.inputs)] = row.inputs, row.targets
    positions = _positions(rows, shape[1]) if settings.pack and not settings.score_documents else None
    return Batch(torch.from_numpy(inputs), torch.from_numpy(targets), positions, settings.fields.pairs, source)


def _positions(rows: Sequence[Row], width: int) -> Tensor:
    """The padding is a document of its own."""
    starts = np.zeros((len(rows), width + 1), np.int64)
    for i, row in enumerate(rows):
        starts[i, len(row.inputs)] = len(row.inputs)
        if row.starts is not None:
            starts[i, row.starts] = row.starts
    return torch.from_numpy(np.arange(width) - np.maximum.accumulate(starts[:, :width], 1))
