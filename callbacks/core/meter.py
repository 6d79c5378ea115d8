"""Samples, tokens and seconds of training, counted on the host."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass
class Meter:
    """Measures the speed of training between two readings."""

    device: torch.device = torch.device("cpu")
    replicas: int = 1  # The ranks that see different batches. Each batch is taken to be as large as this rank's.
    rows_per_sample: int = 1
    tokens_per_sample: int | None = None  # None counts a sample's padded length.
    ctx_len: int = 0  # The sequence length of the latest batch.
    _samples: int = 0
    _tokens: int = 0
    _seconds: float = 0.0
    _pauses: int = 0  # They may be nested.
    _running_since: float = field(default_factory=lambda: time.perf_counter())

    def add(self, batch: Any) -> int:
        """Count a batch, and return its tokens on all ranks together. Only a matrix of integers holds tokens."""
        inputs = _inputs_of(batch)
        if inputs is None:
            return 0
        samples = inputs.size(0) // self.rows_per_sample * self.replicas
        self._samples += samples
        if inputs.ndim != 2 or inputs.is_floating_point() or inputs.is_nested:
            return 0
        self.ctx_len = inputs.shape[1]
        tokens = samples * (self.tokens_per_sample or self.ctx_len * self.rows_per_sample)
        self._tokens += tokens
        return tokens

    def pause(self) -> None:
        """Stop counting time, once the device has done the work that is queued."""
        if not self._pauses:
            if self.device.type != "cpu" and hasattr(torch, self.device.type):
                getattr(torch, self.device.type).synchronize()
            self._seconds += time.perf_counter() - self._running_since
        self._pauses += 1

    def resume(self) -> None:
        self._pauses -= 1
        self._running_since = time.perf_counter()

    def take_reading(self) -> dict[str, float]:
        """`samples_per_s` and `tokens_per_s` since the last reading, if there were any. It waits for the device."""
        self.pause()
        counts = {"samples_per_s": self._samples, "tokens_per_s": self._tokens}
        speeds = {name: count / self._seconds for name, count in counts.items() if count}
        self._samples, self._tokens, self._seconds = 0, 0, 0.0
        self.resume()
        return speeds


def _inputs_of(batch: Any) -> Tensor | None:
    """The model's input, as far as a batch tells: `input_ids`, or else the first tensor."""
    if isinstance(batch, Tensor) and batch.ndim:
        return batch
    if is_dataclass(batch):
        batch = {each.name: getattr(batch, each.name, None) for each in fields(batch)}
    if isinstance(batch, Mapping):
        if "input_ids" in batch:
            return _inputs_of(batch["input_ids"])
        batch = list(batch.values())
    if isinstance(batch, list | tuple):
        for item in batch:
            inputs = _inputs_of(item)
            if inputs is not None:
                return inputs
    return None
