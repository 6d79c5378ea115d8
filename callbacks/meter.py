"""Samples, tokens and time, counted on the host."""

import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .ranks import data_parallel_size

if TYPE_CHECKING:
    from pytorch_lightning import Trainer


def first_tensor(batch: Any) -> Tensor | None:
    """The model's input, as far as a batch tells: `input_ids`, or else the first tensor."""
    if isinstance(batch, Tensor):
        return batch if batch.ndim else None
    if isinstance(batch, Mapping):
        batch = [batch["input_ids"]] if "input_ids" in batch else list(batch.values())
    if isinstance(batch, list | tuple):
        return next((tensor for tensor in map(first_tensor, batch) if tensor is not None), None)
    return None


class Meter:
    """The work done since the last reading. Its clock stands still during validation."""

    def __init__(self, trainer: "Trainer") -> None:
        self.device, self.ranks = trainer.strategy.root_device, data_parallel_size(trainer)
        # Where batches are padded to their longest row, only the data can give a count that ignores batching.
        self._tokens_per_sample = getattr(trainer.datamodule, "tokens_per_sample", None)  # type: ignore[attr-defined]
        self.samples = self.tokens = self.ctx_len = 0
        self._seconds = 0.0
        self._since = time.perf_counter()

    def add(self, batch: Any) -> int:
        """Count one rank's batch for all ranks, and return its tokens. Only a matrix of integers holds tokens."""
        inputs = first_tensor(batch)
        if inputs is None:
            return 0
        self.samples += len(inputs) * self.ranks
        if inputs.ndim != 2 or inputs.is_floating_point():
            return 0
        self.ctx_len = inputs.shape[1]
        tokens = len(inputs) * (self._tokens_per_sample or self.ctx_len) * self.ranks
        self.tokens += tokens
        return tokens

    def pause(self) -> None:
        if self.device.type != "cpu" and hasattr(torch, self.device.type):
            getattr(torch, self.device.type).synchronize()
        self._seconds += time.perf_counter() - self._since

    def proceed(self) -> None:
        self._since = time.perf_counter()

    def read(self) -> dict[str, float]:
        """The rates since the last reading. This waits for the device."""
        self.pause()
        counts = {"samples_per_s": self.samples, "tokens_per_s": self.tokens}
        rates = {name: count / self._seconds for name, count in counts.items() if count}
        self.samples, self.tokens, self._seconds = 0, 0, 0.0
        self.proceed()
        return rates
