"""What a network remembers between calls, and recomputation that leaves it right."""

import copy
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint


class Memory(dict[str, Any]):
    """One part's memory. A plain dict would be copied on its way into a block under FSDP, and its changes lost."""


@runtime_checkable
class Cache(Protocol):
    """transformers' caches, which keep their tensors to themselves."""

    def reorder_cache(self, rows: Tensor, /) -> object: ...


@dataclass
class State:
    """What a network remembers of the tokens that it has read. A call advances it in place.

    Attributes:
        position: The number of tokens read so far.
        memory: A dict for each part of the network, by block number or by name: recurrent state or keys and values.
            Its tensors have the batch first, and are replaced, never changed in place.
        positions: Where rows differ, the place of each row's next token in its document, [batch].
    """

    position: int = 0
    memory: defaultdict[int | str, dict[str, Any]] = field(default_factory=lambda: defaultdict(Memory))
    positions: Tensor | None = None

    def select(self, rows: Tensor) -> "State":
        """A new state of these rows, which may repeat. This one stays as it is."""

        def pick(value: Any) -> Any:
            if isinstance(value, Cache):
                value = copy.deepcopy(value)
                value.reorder_cache(rows)
            return value[rows.to(value.device)] if isinstance(value, Tensor) and value.ndim else value

        return _copied(self, pick)


def recomputed(function: Callable[..., Any], *inputs: Any) -> Any:
    """Call `function`, keep none of its activations, and call it again in the backward pass.

    It may change a dict or a `State` among its inputs. The second call gets a copy of what the first one found there.
    """
    found = {index: _copied(value) for index, value in enumerate(inputs) if isinstance(value, dict | State)}
    called = False

    def run(*given: Any) -> Any:
        nonlocal called
        if called:
            given = tuple(_copied(found[index]) if index in found else value for index, value in enumerate(given))
        called = True
        return function(*given)

    if not torch.is_grad_enabled():
        return function(*inputs)
    # The check compares shapes, and ZeRO-3 has emptied the weights again by the time that it runs.
    return checkpoint(run, *inputs, use_reentrant=False, determinism_check="none")


def _copied(value: Any, change: Callable[[Any], Any] = lambda leaf: leaf) -> Any:
    """New containers around the same leaves, or around what `change` makes of them."""
    if isinstance(value, State):
        return replace(value, memory=_copied(value.memory, change), positions=change(value.positions))
    if isinstance(value, dict):
        result = copy.copy(value)
        result.update({key: _copied(item, change) for key, item in value.items()})
        return result
    if type(value) in (list, tuple):
        return type(value)(_copied(item, change) for item in value)
    return change(value)
