"""Draw rows and make batches of them.

Sample n is a pure function of the seed and n. So ranks, micro-batches and workers only divide the same samples among
themselves, and one integer resumes a run.
"""

import hashlib
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...batch import IGNORE, Batch, Prompt, PromptSet
from .rows import Row, Rows
from .splits import Splits

_UINT64 = (1 << 64) - 1
_PAD_TO = 8  # Short batches are padded to a multiple of this, which suits matrix units.
_BURST_TOKENS = 1 << 14
_MASKED_ROW = Row(np.array([0]), np.array([IGNORE]))


def data_parallel_rank(trainer: Any) -> tuple[int, int]:
    """This process's number among those that read different samples, and how many those are."""
    layout = trainer.distributed_sampler_kwargs if trainer else None
    return (layout["rank"], layout["num_replicas"]) if layout else (0, 1)


def permute(index: int, size: int, key: str) -> int:
    """Element `index` of the permutation of range(size) that `key` selects, with no table.

    A Feistel network permutes the next power of 4. Applying it until the result is in range permutes the range.
    """
    bits = max(2, ((size - 1).bit_length() + 1) // 2)
    round_keys = _round_keys(key)
    while True:
        left, right = divmod(index, 1 << bits)
        for round_key in round_keys:
            mixed = ((right + round_key) * 0x9E3779B97F4A7C15) & _UINT64
            mixed = ((mixed ^ (mixed >> 32)) * 0xBF58476D1CE4E5B9) & _UINT64
            left, right = right, left ^ (mixed >> (64 - bits))
        index = (left << bits) | right
        if index < size:
            return index


@lru_cache(maxsize=64)
def _round_keys(key: str) -> list[int]:
    return np.frombuffer(hashlib.sha256(key.encode()).digest(), "<u8").tolist()


class Sampler:
    """An endless order over the training split. Each pass over a corpus visits all its samples, in a new order."""

    def __init__(self, splits: Splits, seed: int) -> None:
        self.splits, self.seed = splits, seed
        scale = math.lcm(*(share.denominator for share in splits.shares))
        self._weights = [int(share * scale) for share in splits.shares]
        self._rows_per_sample = splits.settings.rows_per_sample
        self._sizes = [len(rows) // self._rows_per_sample for rows in splits.train]

    def locate(self, sample: int) -> tuple[int, int]:
        """The corpus of a sample, and its number there."""
        prime = self.splits.settings.magic_prime
        if prime:  # RWKV-LM's order. Cubing permutes the numbers below a prime of the form 3n + 2.
            return 0, int(prime * (math.sqrt(5) - 1) / 2) * (sample + 1) ** 3 % prime
        total = sum(self._weights)
        for corpus, weight in enumerate(self._weights):
            # This corpus takes its exact share of the samples, evenly spaced. The later ones divide the rest.
            taken = sample * weight // total
            if (sample + 1) * weight // total > taken:
                passes, index = divmod(taken, self._sizes[corpus])
                return corpus, permute(index, self._sizes[corpus], f"{self.seed} {corpus} {passes}")
            sample, total = sample - taken, total - weight
        raise AssertionError("the last corpus takes every sample that reaches it")

    def __call__(self, first_sample: int, count: int) -> Batch:
        rows = []
        for sample in range(first_sample, first_sample + count):
            corpus, number = self.locate(sample)
            for side in range(self._rows_per_sample):
                rows.append(self.splits.train[corpus][number * self._rows_per_sample + side])
        batch = collate(rows, self.splits)
        batch.prompts = prompts_in(rows, self.splits, f"{self.seed} train", first_sample)
        return batch


def prompts_in(rows: Sequence[Row], splits: Splits, key: str, first_number: int) -> PromptSet | None:
    """The rows as prompts, if that is what the data holds. Each one's seed is made of `key` and its number."""
    if not splits.settings.records.prompts:
        return None
    prompts = []
    for number, row in enumerate(rows, first_number):
        if row.record:
            content, fields, place = row.record
            fields = splits.corpus.field_names | fields  # A field that only other records have is None.
            prompts.append(Prompt(row.inputs.tolist(), content, fields, place, f"{key} {number}"))
    return PromptSet(prompts)


def _sharing_prompts(batches: Iterator[Batch], accumulation: int) -> Iterator[Batch]:
    """Give the micro-batches of an update one set of prompts, so that they can all be sampled from at once."""
    for first in batches:
        if first.prompts is None:
            yield first
            continue
        later = list(islice(batches, accumulation - 1))
        for batch in later:
            assert batch.prompts is not None
            batch.first_prompt = len(first.prompts.all)
            first.prompts.all += batch.prompts.all
            batch.prompts = first.prompts
        yield from (first, *later)


def collate(rows: Sequence[Row], splits: Splits, source: str | None = None, min_width: int = 0) -> Batch:
    """Pad rows at their end, where a causal model cannot see it.

    The batch is built on the host, and so is its context: position ids, `cu_seqlens` and the scored places.
    """
    settings, row_format = splits.settings, splits.row_format
    longest = max(min_width, max(len(row.inputs) for row in rows))
    width = max(longest, min(row_format.ctx_len, math.ceil(longest / _PAD_TO) * _PAD_TO))
    inputs = np.zeros((len(rows), width), np.int64)
    targets = np.full((len(rows), width), IGNORE, np.int64)
    for i, row in enumerate(rows):
        inputs[i, : len(row.inputs)] = row.inputs
        targets[i, : len(row.inputs)] = row.targets
    positions = None
    if row_format.pack and not settings.score_documents:
        positions = _position_ids(rows, width)
    return Batch(torch.from_numpy(inputs), torch.from_numpy(targets), positions, settings.records.pairs, source)


def _position_ids(rows: Sequence[Row], width: int) -> Tensor:
    """[rows, width]: each token's position in its document. The padding counts as a document of its own."""
    starts = np.zeros((len(rows), width + 1), np.int64)
    for i, row in enumerate(rows):
        starts[i, len(row.inputs)] = len(row.inputs)
        if row.starts is not None:
            starts[i, row.starts] = row.starts
    return torch.from_numpy(np.arange(width) - np.maximum.accumulate(starts[:, :width], 1))


class SampleCursor:
    """The number of the next sample, over all ranks. It is None until training starts or a checkpoint sets it."""

    def __init__(self) -> None:
        self.sample: int | None = None
        self._batch_start: int | None = None
        self._ignores_checkpoint = False

    def pass_batch(self, start: int, stop: int) -> None:
        self._batch_start, self.sample, self._ignores_checkpoint = start, stop, False

    def step_back(self) -> None:
        """Count the latest batch as unread."""
        self.sample = self._batch_start

    def restart(self) -> None:
        """Go to sample 0, and stay there when Lightning restores the loader, which it does after the DataModule."""
        self.sample, self._ignores_checkpoint = 0, True

    def state_dict(self) -> dict[str, int]:
        return {} if self.sample is None else {"sample": int(self.sample)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if not self._ignores_checkpoint:
            self.sample = state.get("sample")


class TrainLoader:
    """Each iteration is one epoch of this rank's micro-batches, from wherever `cursor` stands.

    Args:
        read: A pure function from a first sample and a count to a batch, such as a `Sampler`.
        trainer: The source of the rank and the accumulation. None means one process without accumulation.
        cursor: Moves on as batches are handed out, however far the reading is ahead.
        micro_bsz: The samples in one rank's micro-batch.
        epoch_steps: The updates in an epoch.
        workers: The threads that read ahead. Worker processes would die of the signal that asks a run to save.
        overfit_batches: If not 0, the first so many batches come again and again.
    """

    def __init__(
        self,
        read: Callable[[int, int], Batch],
        trainer: Any,
        cursor: SampleCursor,
        micro_bsz: int,
        epoch_steps: int,
        workers: int = 0,
        overfit_batches: int = 0,
    ) -> None:
        self.read, self.trainer, self.cursor = read, trainer, cursor
        self.micro_bsz, self.epoch_steps, self.workers = micro_bsz, epoch_steps, workers
        rank, ranks = data_parallel_rank(trainer)
        self._offset = rank * micro_bsz
        self._stride = ranks * micro_bsz  # The samples in one micro-batch of all ranks.
        self._period = overfit_batches * self._stride
        self._pin_memory = trainer is not None and trainer.strategy.root_device.type == "cuda"

    def __len__(self) -> int:
        accumulation = self.trainer.accumulate_grad_batches if self.trainer else 1
        return self.epoch_steps * accumulation

    def __iter__(self) -> Iterator[Batch]:
        # A generator runs from its first batch on, by which time Lightning has restored the cursor and the step.
        start = self._first_sample()
        samples = range(start, start + len(self) * self._stride, self._stride)
        batches = self._read_in_threads(samples) if self.workers else self._read_in_bursts(samples)
        batches = _sharing_prompts(batches, len(self) // self.epoch_steps)
        for sample, batch in zip(samples, batches, strict=True):
            self.cursor.pass_batch(sample, sample + self._stride)
            yield batch

    def state_dict(self) -> dict[str, int]:
        return self.cursor.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.cursor.load_state_dict(state)

    def _first_sample(self) -> int:
        # At step 0, a cursor that has moved can only be left over from another Trainer.
        if self.trainer and (self.cursor.sample is None or self.trainer.global_step == 0):
            return self.trainer.global_step * self.trainer.accumulate_grad_batches * self._stride
        return self.cursor.sample or 0

    def _read_own_batch(self, sample: int) -> Batch:
        """This rank's part of the micro-batch that starts at `sample`."""
        if self._period:
            sample %= self._period
        batch = self.read(sample + self._offset, self.micro_bsz)
        return batch.pin_memory() if self._pin_memory else batch  # The copy to the device then overlaps its work.

    def _read_in_bursts(self, samples: range) -> Iterator[Batch]:
        """Read small batches several at a time, since a step evicts the reading code from the processor's caches."""
        ready, tokens = [], 0
        for sample in samples:
            batch = self._read_own_batch(sample)
            ready.append(batch)
            tokens += batch[0].numel()
            if tokens >= _BURST_TOKENS:
                yield from ready
                ready, tokens = [], 0
        yield from ready

    def _read_in_threads(self, samples: range) -> Iterator[Batch]:
        pool = ThreadPoolExecutor(self.workers, thread_name_prefix="train-loader", initializer=self._use_own_device)
        pending: deque[Future[Batch]] = deque()
        try:
            for sample in samples:
                pending.append(pool.submit(self._read_own_batch, sample))
                if len(pending) > 2 * self.workers:
                    yield pending.popleft().result()
            yield from (future.result() for future in pending)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _use_own_device(self) -> None:
        if self._pin_memory:  # A new thread starts on GPU 0, where pinning would open a context for every rank.
            torch.cuda.set_device(self.trainer.strategy.root_device)


class EvaluationLoader:
    """Every row of the `val` or `test` split once, over all ranks. A rank that runs out gets fully masked rows.

    The named sets take turns, a batch each, so that the first few batches reach them all. With `pad_last_batch`,
    masked rows also fill a set's last batch: another number of rows would make a compiled model compile again.
    """

    def __init__(
        self,
        splits: Splits,
        split: str,
        micro_bsz: int,
        rank: int = 0,
        ranks: int = 1,
        pad_last_batch: bool = False,
        seed: int = 0,
    ) -> None:
        self._seed = seed
        self.splits, self.sets, self._pad_last_batch = splits, splits[split], pad_last_batch
        self._batch_rows = micro_bsz * splits.settings.rows_per_sample
        self._offset = rank * self._batch_rows
        self._stride = ranks * self._batch_rows

    def __len__(self) -> int:
        return sum(math.ceil(len(rows) / self._stride) for rows in self.sets)

    def __iter__(self) -> Iterator[Batch]:
        for first in range(0, max(map(len, self.sets)), self._stride):
            for rows in self.sets:
                if first < len(rows):
                    yield self._read_own_batch(rows, first)

    def _read_own_batch(self, rows: Rows, first: int) -> Batch:
        def read(start: int, count: int) -> list[Row]:
            return [rows[index] for index in range(start, min(start + count, len(rows)))]

        settings = self.splits.settings
        own = read(first + self._offset, self._batch_rows) or [_MASKED_ROW] * settings.rows_per_sample
        if self._pad_last_batch:
            own += [_MASKED_ROW] * (self._batch_rows - len(own))
        width = 0
        if settings.score_documents:  # Sharded weights are gathered for each chunk of a row, so all need as many.
            width = max(len(row.inputs) for row in read(first, self._stride))
        batch = collate(own, self.splits, rows.name, width)
        batch.prompts = prompts_in(own, self.splits, f"{self._seed} held out {rows.name}", first + self._offset)
        return batch
