"""Collectives between the ranks, for small values and for sharded weights. Every rank calls these at the same point."""

import atexit
import ipaddress
import os
import socket
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..errors import RunError
from .internals import group_timeout

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

T = TypeVar("T")

# From a default process group to the Gloo group of the same ranks, or to None if they cannot have one.
_host_groups: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def all_reduce_max(trainer: "Trainer", value: int) -> int:
    """The largest value that any rank passes. It travels between the hosts, so no one waits for a device."""
    if not _is_distributed(trainer):
        return value
    group = _host_group(trainer)
    tensor = torch.tensor(value, device=trainer.strategy.root_device if group is None else "cpu")
    dist.all_reduce(tensor, dist.ReduceOp.MAX, group=group)
    return int(tensor)


def on_any_rank(trainer: "Trainer", condition: bool) -> bool:
    """Whether `condition` is true on at least one rank."""
    return bool(all_reduce_max(trainer, int(condition)))


def all_gather(trainer: "Trainer", value: T) -> list[T]:
    """Every rank's value, in the order of ranks. It may be any object that can be pickled."""
    if not _is_distributed(trainer):
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value, group=_host_group(trainer))
    return values


def broadcast(trainer: "Trainer", value: T) -> T:
    """Rank 0's value."""
    return all_gather(trainer, value)[0]


def on_rank_zero(trainer: "Trainer", action: Callable[[], object]) -> None:
    """Run `action` on rank 0 while the others wait, and raise its error on every rank."""
    failure = None
    if trainer.is_global_zero:
        try:
            action()
        except Exception as error:
            failure = error
    shared = broadcast(trainer, failure)
    if shared is not None:
        raise failure or shared


def new_host_group(strategy: Any) -> Any:
    """A Gloo group of all ranks, with the strategy's timeout. None if Gloo could not join the nodes."""
    if "gloo" not in dist.get_backend() and getattr(strategy, "num_nodes", 1) > 1:
        unreachable = torch.tensor(int(_gloo_is_on_loopback()), device=strategy.root_device)
        dist.all_reduce(unreachable, dist.ReduceOp.MAX)
        if unreachable:
            if strategy.is_global_zero:
                warnings.warn(
                    "A node's host name does not resolve to an address that others can reach, so the ranks agree "
                    "through their devices, which is slower. Set GLOO_SOCKET_IFNAME to the network's interface.",
                    stacklevel=1,
                )
            return None
    try:
        return dist.new_group(backend="gloo", timeout=group_timeout(strategy))
    except RuntimeError as error:
        raise RunError(
            f"The ranks cannot reach each other through Gloo: {error}. "
            "Set GLOO_SOCKET_IFNAME to the interface that joins the nodes, as `ip address` lists it."
        ) from error


def weights_are_finite(trainer: "Trainer") -> bool:
    """Whether every trained weight is finite, on every rank. Each rank reads its own shards."""
    flags = []
    for weight in trainer.lightning_module.parameters():
        if weight.requires_grad:
            shard: Any = getattr(weight, "ds_tensor", weight).detach()  # Under ZeRO-3 the parameter itself is empty.
            if hasattr(shard, "to_local"):  # A DTensor.
                shard = shard.to_local()
            flags.append(shard.isfinite().all().to(trainer.strategy.root_device))
    are_finite = not flags or bool(torch.stack(flags).all())
    return not on_any_rank(trainer, not are_finite)


def full_state_dict(trainer: Any, pl_module: nn.Module) -> dict[str, Tensor]:
    """The module's state with full shapes, on the CPU, on rank 0. Other ranks get an empty dict.

    Shards are gathered one tensor at a time, so a device never holds the whole model. Tied weights stay one tensor.
    Weights that are already whole and on the CPU are not copied.
    """
    if any(hasattr(module, "_fsdp_wrapped_module") for module in trainer.strategy.model.modules()):
        return _fsdp1_state_dict(trainer)

    state: dict[str, Tensor] = {}
    gathered: dict[int, Any] = {}
    with zero3_released(trainer.strategy.model), torch.no_grad():
        for name, value in pl_module.state_dict(keep_vars=True).items():
            if id(value) not in gathered:
                gathered[id(value)] = _gather_tensor(value, keep=trainer.is_global_zero)
            state[name] = gathered[id(value)]
    return state if trainer.is_global_zero else {}


@contextmanager
def zero3_released(engine: Any) -> Iterator[None]:
    """Have a ZeRO-3 engine release the weights that it has prefetched, as it does around its own saves."""
    optimizer = getattr(engine, "optimizer", None)
    if optimizer is None or not hasattr(optimizer, "checkpoint_event_prologue"):
        yield
        return
    optimizer.checkpoint_event_prologue()
    yield
    optimizer.checkpoint_event_epilogue()


def _gather_tensor(value: Any, keep: bool) -> Any:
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


def _fsdp1_state_dict(trainer: Any) -> dict[str, Tensor]:
    """FSDP1 packs weights into flat buffers, which only its own hooks can take apart."""
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

    # Offloading frees the gathered buffer, and on a CPU that buffer is the result.
    options = StateDictOptions(full_state_dict=True, cpu_offload=trainer.strategy.root_device.type != "cpu")
    state: dict[str, Any] = get_model_state_dict(trainer.strategy.model, options=options)
    if not trainer.is_global_zero:
        return {}
    return {name: value.cpu() if isinstance(value, Tensor) else value for name, value in state.items()}


def _is_distributed(trainer: "Trainer") -> bool:
    return trainer.world_size > 1 and dist.is_available() and dist.is_initialized()


def _host_group(trainer: "Trainer") -> Any:
    world = dist.group.WORLD
    if "gloo" in dist.get_backend():
        return world
    if world not in _host_groups:
        _host_groups[world] = new_host_group(trainer.strategy)
    return _host_groups[world]


def _gloo_is_on_loopback() -> bool:
    """Unless it is given an interface, Gloo listens on the host name's address, or else on loopback."""
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return False
    try:
        return ipaddress.ip_address(socket.getaddrinfo(socket.gethostname(), None)[0][4][0]).is_loopback
    except OSError:
        return True


@atexit.register
def _let_gloo_finish() -> None:
    """Gloo's threads need the GIL to free their last tensors, and abort the process if Python is by then shutting down.

    torch has no call that waits for them: `destroy_process_group` leaves them running while anything holds the group.
    """
    if _host_groups or (dist.is_available() and dist.is_initialized()):
        time.sleep(0.25)
