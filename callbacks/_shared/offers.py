"""What a module, a DataModule or a strategy may offer to the callbacks. Nothing here is required of any.

Some of these names are common words, so a name alone is no offer: a method must also take the documented arguments.
"""

import inspect
from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

from torch import Tensor, nn


@runtime_checkable
class HasRecord(Protocol):
    def record(self) -> Mapping[str, Any]:
        """What is needed beside the weights to rebuild the module, as plain data."""


@runtime_checkable
class HasPlainWeights(Protocol):
    def plain_weights(self, state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The content of a weights file, from the module's whole state dict."""


@runtime_checkable
class HasSettings(Protocol):
    settings: Mapping[str, Any]  # Logs record them in place of `hparams`.


@runtime_checkable
class CountsFlops(Protocol):
    def flops_per_token(self, ctx_len: int) -> float:
        """The operations that training spends on one token."""


@runtime_checkable
class DescribesLoss(Protocol):
    reports_likelihood: bool  # False: the loss is no cross-entropy, so it gives neither bits nor a perplexity.


@runtime_checkable
class SharesRows(Protocol):
    rows_to_loggers: bool  # True: the Trainer's loggers get the callbacks' rows, in place of Lightning's own.


@runtime_checkable
class CountsTokens(Protocol):
    @property
    def tokens_per_sample(self) -> int:
        """What a DataModule counts for each sample, in place of its padded length."""


@runtime_checkable
class GroupsRows(Protocol):
    @property
    def rows_per_sample(self) -> int:
        """How many rows of a DataModule's batches are one sample: 2 for preference pairs."""


@runtime_checkable
class DerivesMetrics(Protocol):
    def derived_metrics(self, row: Mapping[str, float]) -> dict[str, float]:
        """A DataModule's further columns for a row."""


@runtime_checkable
class SkipsUpdates(Protocol):
    """A strategy whose engine owns the gradients, and knows their norm only in the middle of its step."""

    def skip_update_above(self, limit: float) -> None:
        """Make the coming update change nothing, unless its gradient's norm is at most `limit`."""

    def gradient_norm(self) -> Tensor:
        """The norm of the last update's gradient, before clipping."""


def record_of(module: object) -> Mapping[str, Any] | None:
    record = module.record() if isinstance(module, HasRecord) and _takes(module.record, 0) else None
    return record if isinstance(record, Mapping) else None


def plain_weights_of(module: object, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
    offered = isinstance(module, HasPlainWeights) and _takes(module.plain_weights, 1)
    return module.plain_weights(state_dict) if offered else state_dict  # type: ignore[attr-defined]


def settings_of(module: Any) -> Mapping[str, Any]:
    offered = isinstance(module, HasSettings) and isinstance(module.settings, Mapping)
    return module.settings if offered else module.hparams


def flops_per_token_of(module: object, ctx_len: int) -> float | None:
    if isinstance(module, CountsFlops) and _takes(module.flops_per_token, 1):
        return module.flops_per_token(ctx_len)
    return None


def reports_likelihood(module: object) -> bool:
    return not isinstance(module, DescribesLoss) or module.reports_likelihood


def shares_rows(module: object) -> bool:
    return isinstance(module, SharesRows) and module.rows_to_loggers


def tokens_per_sample_of(datamodule: object) -> int | None:
    count = datamodule.tokens_per_sample if isinstance(datamodule, CountsTokens) else None
    return None if callable(count) else count


def rows_per_sample_of(datamodule: object) -> int:
    return datamodule.rows_per_sample if isinstance(datamodule, GroupsRows) else 1


def derived_metrics_of(datamodule: object, row: Mapping[str, float]) -> dict[str, float]:
    if isinstance(datamodule, DerivesMetrics) and _takes(datamodule.derived_metrics, 1):
        return datamodule.derived_metrics(row)
    return {}


def _takes(method: Any, count: int) -> bool:
    """Whether `method` can be called with so many arguments. A Protocol checks only that the name exists."""
    try:
        inspect.signature(method).bind(*[None] * count)
    except (TypeError, ValueError):
        return False
    return not isinstance(method, nn.Module)  # A layer seems to take any arguments.
