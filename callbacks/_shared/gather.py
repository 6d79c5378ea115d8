"""Whole weights from a module that may be sharded over several processes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


def full_state_dict(trainer: Any, pl_module: nn.Module) -> dict[str, Tensor]:
    """Return the module's state with full shapes, on the CPU, on rank 0. Other ranks get an empty dict.

    Every rank must call this, since shards are gathered: one tensor at a time, so a device never holds the model.
    Tied weights stay one tensor. Where weights are already whole and on the CPU, they are not copied.
    """
    if any(hasattr(module, "_fsdp_wrapped_module") for module in trainer.strategy.model.modules()):
        return _from_flat_parameters(trainer)

    state: dict[str, Tensor] = {}
    gathered: dict[int, Any] = {}
    with zero_at_rest(trainer.strategy.model), torch.no_grad():
        for name, value in pl_module.state_dict(keep_vars=True).items():
            if id(value) not in gathered:
                gathered[id(value)] = _gather(value, keep=trainer.is_global_zero)
            state[name] = gathered[id(value)]
    return state if trainer.is_global_zero else {}


def _gather(value: Any, keep: bool) -> Any:
    if not isinstance(value, Tensor):  # A module's extra state.
        return value
    if hasattr(value, "ds_id"):  # ZeRO-3 leaves an empty tensor in place of each weight.
        import deepspeed

        with deepspeed.zero.GatheredParameters(value):
            return value.detach().to("cpu", copy=True) if keep else None
    if hasattr(value, "full_tensor"):  # A DTensor: FSDP2 or tensor parallelism.
        value = value.full_tensor()
    if not keep:
        return None
    # A view of a larger buffer, as ZeRO-1 and 2 make, would take all of that buffer into a saved file.
    is_view = value.layout == torch.strided and value.untyped_storage().nbytes() > value.nbytes
    return value.detach().to("cpu", copy=is_view)


@contextmanager
def zero_at_rest(engine: Any) -> Iterator[None]:
    """Have ZeRO-3 give up the weights that it prefetched, as it does around its own saves."""
    optimizer = getattr(engine, "optimizer", None)
    if optimizer is None or not hasattr(optimizer, "checkpoint_event_prologue"):
        yield
        return
    optimizer.checkpoint_event_prologue()
    yield
    optimizer.checkpoint_event_epilogue()


def _from_flat_parameters(trainer: Any) -> dict[str, Tensor]:
    """FSDP1 packs weights into flat buffers, which only its own hooks can take apart."""
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

    # Offloading frees the gathered buffer, and on a CPU that buffer is the result.
    options = StateDictOptions(full_state_dict=True, cpu_offload=trainer.strategy.root_device.type != "cpu")
    state: dict[str, Any] = get_model_state_dict(trainer.strategy.model, options=options)
    if not trainer.is_global_zero:
        return {}
    return {name: value.cpu() if isinstance(value, Tensor) else value for name, value in state.items()}
