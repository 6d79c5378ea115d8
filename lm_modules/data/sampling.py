"""Which rows make up a batch. Sample n is a pure function of the seed and n."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from .rows import Row, Rows

MASKED = -100
_WORD = (1 << 64) - 1
_ALIGN = 8  # Short batches are padded to a multiple of this, which suits matrix units.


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


class Sampler:
    """An endless order over one or more corpora. Each pass over a corpus visits all its rows, in a new order."""

    def __init__(self, corpora: Sequence[Rows], weights: Sequence[float], seed: int, ctx_len: int) -> None:
        self.corpora, self.seed, self.ctx_len = corpora, seed, ctx_len
        fractions = [Fraction(str(weight)) for weight in weights]
        scale = math.lcm(*(fraction.denominator for fraction in fractions))
        self.weights = [int(fraction * scale) for fraction in fractions]

    def locate(self, sample: int) -> tuple[int, int]:
        """The corpus of a sample, and its row there."""
        total = sum(self.weights)
        for corpus, weight in enumerate(self.weights):
            # This corpus takes its exact share of the samples, evenly spaced. The later ones divide the rest.
            taken = sample * weight // total
            if (sample + 1) * weight // total > taken:
                size = len(self.corpora[corpus])
                return corpus, permute(taken % size, size, f"{self.seed} {corpus} {taken // size}")
            sample, total = sample - taken, total - weight
        raise AssertionError("the last corpus takes every sample that reaches it")

    def __call__(self, first_sample: int, count: int) -> tuple[Tensor, Tensor]:
        places = map(self.locate, range(first_sample, first_sample + count))
        return collate([self.corpora[corpus][row] for corpus, row in places], self.ctx_len)


class EvaluationLoader:
    """Every row once, in order, over all ranks. A rank that runs out of rows gets a fully masked one."""

    def __init__(self, corpora: Sequence[Rows], ctx_len: int, micro_bsz: int, ranks: int = 1, rank: int = 0) -> None:
        self.corpora, self.ctx_len, self.micro_bsz, self.ranks, self.rank = corpora, ctx_len, micro_bsz, ranks, rank
        self.rows = sum(map(len, corpora))

    def __len__(self) -> int:
        return -(-self.rows // (self.micro_bsz * self.ranks))

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        for batch in range(len(self)):
            first = (batch * self.ranks + self.rank) * self.micro_bsz
            rows = [self._row(index) for index in range(first, min(first + self.micro_bsz, self.rows))]
            yield collate(rows or [Row(np.zeros(2, np.int64), np.zeros(2, bool))], self.ctx_len)

    def _row(self, index: int) -> Row:
        for corpus in self.corpora:
            if index < len(corpus):
                return corpus[index]
            index -= len(corpus)
        raise IndexError(index)


def collate(rows: Sequence[Row], ctx_len: int) -> tuple[Tensor, Tensor]:
    """Inputs and targets [batch, time]. Padding comes last, where a causal model cannot see it."""
    longest = max(len(row.tokens) for row in rows) - 1
    shape = len(rows), min(ctx_len, -(-longest // _ALIGN) * _ALIGN)
    inputs, targets = np.zeros(shape, np.int64), np.full(shape, MASKED, np.int64)
    for i, (tokens, scored) in enumerate(rows):
        length = len(tokens) - 1
        inputs[i, :length], targets[i, :length] = tokens[:-1], tokens[1:]
        if scored is not None:
            targets[i, :length][~scored[1:]] = MASKED
    return torch.from_numpy(inputs), torch.from_numpy(targets)
