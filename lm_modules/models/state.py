"""What a network remembers between calls, and activation checkpointing that leaves it intact."""

import copy
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint


class Memory(dict[str, Any]):
    """One block's KV cache or recurrent state. FSDP would copy a plain dict on its way in, and lose its changes."""


@dataclass
class State:
    """What a network remembers of the tokens that it has read. A call advances it in place.

    Attributes:
        position: The number of tokens read so far.
        memory: A dict for each part of the network, by block number or by name: its KV cache or recurrent state.
            Its tensors have the batch first, and without a `capacity` are replaced, never changed in place.
        positions: Where rows differ, the position id of each row's next token, [batch].
        capacity: If not 0, tokens come one at a time, and each KV cache is a buffer for so many that is written in
            place. Generation sets this and `slot`, once it has read the prompts.
        slot: `position` as a tensor [1]. With it, no shape and no Python number in a pass depends on the position.
    """

    position: int = 0
    memory: defaultdict[int | str, dict[str, Any]] = field(default_factory=lambda: defaultdict(Memory))
    positions: Tensor | None = None
    capacity: int = 0
    slot: Tensor | None = None

    def select(self, rows: Tensor) -> "State":
        """A new state of these rows, which may repeat. This one stays as it is."""

        def pick(value: Any) -> Any:
            if isinstance(value, Tensor) and value.ndim:
                return value.index_select(0, rows.to(value.device))  # Unlike indexing, it adds gradients in order.
            if hasattr(value, "reorder_cache"):  # One of transformers' caches, which keep their tensors to themselves.
                with _CloningTensors():
                    value = copy.deepcopy(value)
                value.reorder_cache(rows)
            return value

        return _copy_containers(self, pick)

    def fork(self) -> "State":
        """A state with the same tensors, which a call can advance without replacing any in this one."""
        return _copy_containers(self)

    def tensors(self) -> list[Tensor]:
        """Every tensor that it holds, in a fixed order."""
        leaves: list[Any] = [self.slot]
        _copy_containers(self, leaves.append)
        return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


class _CloningTensors(TorchFunctionMode):
    """A deep copy in this context clones tensors. It would refuse those that have a gradient function."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__deepcopy__:
            return args[0].clone()
        return function(*args, **kwargs or {})


def checkpointed(function: Callable[..., Any], *inputs: Any) -> Any:
    """Call `function` under activation checkpointing: keep no activations, and call it again in the backward pass.

    It may change a dict or a `State` among its inputs. The second call gets a copy of what the first one found there.
    """
    if not torch.is_grad_enabled():
        return function(*inputs)
    before = {index: _copy_containers(value) for index, value in enumerate(inputs) if isinstance(value, dict | State)}
    called = False

    def run(*given: Any) -> Any:
        nonlocal called
        arguments = list(given)
        if called:
            for index, value in before.items():
                arguments[index] = _copy_containers(value)
        called = True
        return function(*arguments)

    # The check compares shapes, and ZeRO-3 has emptied the weights again by the time that it runs.
    return checkpoint(run, *inputs, use_reentrant=False, determinism_check="none")


def _copy_containers(value: Any, change: Callable[[Any], Any] = lambda leaf: leaf) -> Any:
    """New containers around the same leaves, or around what `change` makes of them."""
    if isinstance(value, State):
        return replace(value, memory=_copy_containers(value.memory, change), positions=change(value.positions))
    if isinstance(value, dict):
        result = copy.copy(value)
        result.update({key: _copy_containers(item, change) for key, item in value.items()})
        return result
    if type(value) in (list, tuple):
        return type(value)(_copy_containers(item, change) for item in value)
    return change(value)
