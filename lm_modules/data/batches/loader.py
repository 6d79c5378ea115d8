"""The training loader, which divides the numbered samples among ranks and micro-batches."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from ...batch import Batch

_BURST = 1 << 14  # Tokens.


class Position:
    """The number of the next sample, over all ranks. It is None until training starts or a checkpoint sets it."""

    def __init__(self) -> None:
        self.sample: int | None = None
        self.fixed = False  # Until the next batch. Lightning restores the loader's position after the DataModule's.

    def state_dict(self) -> dict[str, int]:
        return {} if self.sample is None else {"sample": int(self.sample)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if not self.fixed:
            self.sample = state.get("sample")


class TrainLoader:
    """One epoch of micro-batches at each iteration, from wherever `position` stands.

    Args:
        read: A pure function from a first sample and a count to a batch.
        trainer: The source of the rank and the accumulation. None means one process without accumulation.
        position: Moves on as batches are handed out, however far the reading is ahead.
        micro_bsz: The samples in one rank's micro-batch.
        epoch_steps: The updates in an epoch.
        workers: The threads that read ahead. Worker processes would die of the signal that asks a run to save.
        cycle: If not 0, the first so many batches come again and again.
    """

    def __init__(
        self,
        read: Callable[[int, int], Batch],
        trainer: Any,
        position: Position,
        micro_bsz: int,
        epoch_steps: int,
        workers: int = 0,
        cycle: int = 0,
    ) -> None:
        self.read, self.trainer, self.position = read, trainer, position
        self.micro_bsz, self.epoch_steps, self.workers = micro_bsz, epoch_steps, workers
        layout = (trainer.distributed_sampler_kwargs if trainer else None) or {"num_replicas": 1, "rank": 0}
        self._stride = layout["num_replicas"] * micro_bsz
        self._period = cycle * self._stride
        self._offset = layout["rank"] * micro_bsz
        self._pin = trainer is not None and trainer.strategy.root_device.type == "cuda"

    def __len__(self) -> int:
        return self.epoch_steps * (self.trainer.accumulate_grad_batches if self.trainer else 1)

    def __iter__(self) -> Iterator[Batch]:
        # A generator runs from its first batch on, by which time Lightning has restored the position and the step.
        start = self._first_sample()
        samples = range(start, start + len(self) * self._stride, self._stride)
        batches = self._read_ahead(samples) if self.workers else self._read_in_bursts(samples)
        for sample, batch in zip(samples, batches, strict=True):
            self.position.sample, self.position.fixed = sample + self._stride, False
            yield batch

    def state_dict(self) -> dict[str, int]:
        return self.position.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.position.load_state_dict(state)

    def _first_sample(self) -> int:
        # At step 0, a position can only be left over from another Trainer.
        if self.trainer and (self.position.sample is None or self.trainer.global_step == 0):
            return self.trainer.global_step * self.trainer.accumulate_grad_batches * self._stride
        return self.position.sample or 0

    def _read_share(self, sample: int) -> Batch:
        batch = self.read((sample % self._period if self._period else sample) + self._offset, self.micro_bsz)
        return batch.pin_memory() if self._pin else batch  # That lets the copy to the device overlap with its work.

    def _read_in_bursts(self, samples: range) -> Iterator[Batch]:
        """Small batches several at a time: a step evicts the reading code from the processor's caches."""
        ready, tokens = [], 0
        for sample in samples:
            ready.append(self._read_share(sample))
            tokens += ready[-1][0].numel()
            if tokens >= _BURST:
                yield from ready
                ready, tokens = [], 0
        yield from ready

    def _read_ahead(self, samples: range) -> Iterator[Batch]:
        ahead = 2 * self.workers
        pool = ThreadPoolExecutor(self.workers, thread_name_prefix="train-loader", initializer=self._use_own_device)
        try:
            pending = deque(pool.submit(self._read_share, sample) for sample in samples[:ahead])
            for sample in samples[ahead:]:
                pending.append(pool.submit(self._read_share, sample))
                yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _use_own_device(self) -> None:
        if self._pin:  # A new thread starts on GPU 0, where pinning would open a context for every rank.
            torch.cuda.set_device(self.trainer.strategy.root_device)
