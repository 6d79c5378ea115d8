"""Samples, tokens and time, counted on the host."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .base import LightningCallback, find
from .offers import rows_per_sample_of, tokens_per_sample_of
from .ranks import data_parallel_size

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer


def first_tensor(batch: Any) -> Tensor | None:
    """The model's input, as far as a batch tells: `input_ids`, or else the first tensor."""
    if isinstance(batch, Tensor):
        return batch if batch.ndim else None
    if is_dataclass(batch):
        batch = {field.name: getattr(batch, field.name, None) for field in fields(batch)}
    if isinstance(batch, Mapping):
        batch = [batch["input_ids"]] if "input_ids" in batch else list(batch.values())
    if isinstance(batch, list | tuple):
        return next((tensor for tensor in map(first_tensor, batch) if tensor is not None), None)
    return None


class Meter:
    """The work done since the last reading."""

    def __init__(self, trainer: "Trainer") -> None:
        self.device, self.ranks = trainer.strategy.root_device, data_parallel_size(trainer)
        # Where batches are padded to their longest row, only the data can give a count that ignores batching.
        self._tokens_per_sample = tokens_per_sample_of(trainer.datamodule)  # type: ignore[attr-defined]
        self._rows_per_sample = rows_per_sample_of(trainer.datamodule)  # type: ignore[attr-defined]
        self.samples = self.tokens = self.ctx_len = 0
        self._seconds = 0.0
        self._pauses = 0  # They may be nested.
        self._since = time.perf_counter()

    def add(self, batch: Any) -> int:
        """Count one rank's batch for all ranks, and return its tokens. Only a matrix of integers holds tokens."""
        inputs = first_tensor(batch)
        if inputs is None:
            return 0
        samples = len(inputs) // self._rows_per_sample * self.ranks
        self.samples += samples
        if inputs.ndim != 2 or inputs.is_floating_point():
            return 0
        self.ctx_len = inputs.shape[1]
        tokens = samples * (self._tokens_per_sample or self.ctx_len * self._rows_per_sample)
        self.tokens += tokens
        return tokens

    def pause(self) -> None:
        if not self._pauses:
            if self.device.type != "cpu" and hasattr(torch, self.device.type):
                getattr(torch, self.device.type).synchronize()
            self._seconds += time.perf_counter() - self._since
        self._pauses += 1

    def proceed(self) -> None:
        self._pauses -= 1
        self._since = time.perf_counter()

    def read(self) -> dict[str, float]:
        """The rates since the last reading. This waits for the device."""
        self.pause()
        counts = {"samples_per_s": self.samples, "tokens_per_s": self.tokens}
        rates = {name: count / self._seconds for name, count in counts.items() if count}
        self.samples, self.tokens, self._seconds = 0, 0, 0.0
        self.proceed()
        return rates


class Metered(LightningCallback):
    """A callback with a meter, whose clock stands still during validation."""

    meter: Meter | None = None

    def on_train_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self.meter = Meter(trainer)

    def on_validation_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if self.meter:
            self.meter.pause()

    def on_validation_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if self.meter:
            self.meter.proceed()


@contextmanager
def off_the_clock(trainer: "Trainer") -> Iterator[None]:
    """Keep work that is not training, such as a benchmark, out of the logged speeds."""
    meters = [callback.meter for callback in find(trainer, Metered) if callback.meter]
    for meter in meters:
        meter.pause()
    try:
        yield
    finally:
        for meter in meters:
            meter.proceed()
