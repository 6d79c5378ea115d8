"""The optional hooks that the callbacks look for: those of a module or a DataModule, and those of a strategy."""

import inspect
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Any, Protocol

from torch import Tensor, nn


class ModuleHooks:
    """What a LightningModule and its DataModule may tell the callbacks, with a default for each hook they lack."""

    def __init__(self, module: Any, datamodule: Any = None) -> None:
        self._module, self._datamodule = module, datamodule

    @classmethod
    def of(cls, trainer: Any) -> "ModuleHooks":
        return cls(trainer.lightning_module, trainer.datamodule)

    def plain_weights(self, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        """The content of a weights file, from the module's whole state dict."""
        hook = optional_method(self._module, "plain_weights", 1)
        return hook(state_dict) if hook else state_dict

    def constant_tensors(self) -> Mapping[str, Tensor]:
        """The entries that the module adds to a checkpoint's state dict, and that never change."""
        hook = optional_method(self._module, "constant_tensors", 0)
        return hook() if hook else {}

    def record(self) -> Mapping[str, Any] | None:
        """What is needed beside the weights to rebuild the module, as plain data."""
        hook = optional_method(self._module, "record", 0)
        record = hook() if hook else None
        return record if isinstance(record, Mapping) else None

    def flops_per_token(self, ctx_len: int) -> float | None:
        """The operations that training spends on one token, at this sequence length."""
        hook = optional_method(self._module, "flops_per_token", 1)
        return hook(ctx_len) if hook else None

    @property
    def settings(self) -> Mapping[str, Any]:
        """The module's settings, for the logs. The default is its `hparams`."""
        settings = getattr(self._module, "settings", None)
        return settings if isinstance(settings, Mapping) else self._module.hparams

    @property
    def reports_likelihood(self) -> bool:
        """False if the loss is no cross-entropy, so that it gives neither bits nor a perplexity."""
        return getattr(self._module, "reports_likelihood", True)

    @property
    def best_metric(self) -> tuple[str, str] | None:
        """The validation metric that tells the best step, with `min` or `max`, if that is not the loss."""
        best = getattr(self._module, "best_metric", None)
        is_pair = isinstance(best, tuple) and len(best) == 2 and best[1] in ("min", "max")
        return best if is_pair and best != ("val/loss", "min") else None

    @property
    def batches_hold_all_tokens(self) -> bool:
        """False if the module trains on tokens that it samples, so that no utilisation follows from a batch."""
        return getattr(self._module, "batches_hold_all_tokens", True)

    @property
    def rows_to_loggers(self) -> bool:
        """True if the Trainer's loggers are to get the callbacks' rows of metrics, in place of Lightning's own."""
        return getattr(self._module, "rows_to_loggers", False)

    @property
    def tokens_per_sample(self) -> int | None:
        """What the DataModule counts for each sample, in place of its padded length."""
        count = getattr(self._datamodule, "tokens_per_sample", None)
        return None if callable(count) else count

    @property
    def rows_per_sample(self) -> int:
        """How many rows of the DataModule's batches are one sample: 2 for preference pairs."""
        return getattr(self._datamodule, "rows_per_sample", 1)

    def derived_metrics(self, row: Mapping[str, float]) -> dict[str, float]:
        """The DataModule's further columns for a row of metrics."""
        hook = optional_method(self._datamodule, "derived_metrics", 1)
        return hook(row) if hook else {}


class StrategyHooks(Protocol):
    """What a strategy may do for the callbacks. It has the first two methods together, or neither."""

    def skip_update_above(self, limit: float) -> None:
        """Make the coming update change nothing, unless its gradient's norm is at most `limit`."""

    def gradient_norm(self) -> Tensor:
        """The norm of the last update's gradient, before clipping. It is the same on all ranks."""

    def background_save(self) -> AbstractContextManager[list[Future[Any]]]:
        """In this context a save only copies the state. This rank's files are whole once the futures are done."""


def optional_method(owner: object, name: str, arguments: int) -> Callable[..., Any] | None:
    """A method that takes so many arguments, or None. Hooks have common names, so the name alone proves nothing."""
    method: Any = getattr(owner, name, None)
    if isinstance(method, nn.Module):  # A layer seems to take any arguments.
        return None
    try:
        inspect.signature(method).bind(*range(arguments))
    except (TypeError, ValueError):
        return None
    return method
