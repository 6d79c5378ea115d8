"""Agreement between ranks. Every rank calls these at the same point."""

import atexit
import ipaddress
import os
import socket
import time
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from ..errors import RunError
from .internals import group_timeout

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

T = TypeVar("T")

_twins: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()  # From the default group to its Gloo twin, or to None.


def largest(trainer: "Trainer", value: int) -> int:
    """The largest value that any rank passes. It travels between hosts, so no device has to catch up."""
    if not _distributed(trainer):
        return value
    group = _host_group(trainer)
    tensor = torch.tensor(value, device=trainer.strategy.root_device if group is None else "cpu")
    dist.all_reduce(tensor, dist.ReduceOp.MAX, group=group)
    return int(tensor)


def from_all(trainer: "Trainer", value: T) -> list[T]:
    """Every rank's value, in the order of ranks."""
    if not _distributed(trainer):
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value, group=_host_group(trainer))
    return values


def on_rank_zero(trainer: "Trainer", action: Callable[[], object]) -> None:
    """Run `action` on rank 0 while the others wait, and raise its error on every rank."""
    failure = None
    if trainer.is_global_zero:
        try:
            action()
        except Exception as error:
            failure = error
    shared = from_all(trainer, failure)[0]
    if shared is not None:
        raise failure or shared


def data_parallel_size(trainer: "Trainer") -> int:
    """The number of ranks that see different batches."""
    return (trainer.distributed_sampler_kwargs or {}).get("num_replicas", 1)


def _distributed(trainer: "Trainer") -> bool:
    return trainer.world_size > 1 and dist.is_available() and dist.is_initialized()


def new_host_group(strategy: Any) -> Any:
    """A Gloo group of all ranks, with the strategy's timeout. None where the nodes could not reach each other so."""
    if "gloo" not in dist.get_backend() and getattr(strategy, "num_nodes", 1) > 1:
        hidden = torch.tensor(int(_gloo_is_on_loopback()), device=strategy.root_device)
        dist.all_reduce(hidden, dist.ReduceOp.MAX)
        if hidden:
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


def _host_group(trainer: "Trainer") -> Any:
    world = dist.group.WORLD
    if "gloo" in dist.get_backend():
        return world
    if world not in _twins:
        _twins[world] = new_host_group(trainer.strategy)
    return _twins[world]


@atexit.register
def _let_gloo_finish() -> None:
    """Gloo's threads need the GIL to free their last tensors, and abort the process if Python is by then shutting down.

    torch has no call that waits for them: `destroy_process_group` leaves them running while anything holds the group.
    """
    if _twins or (dist.is_available() and dist.is_initialized()):
        time.sleep(0.25)


def _gloo_is_on_loopback() -> bool:
    """Unless it is given an interface, Gloo listens on the host name's address, or else on loopback."""
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return False
    try:
        return ipaddress.ip_address(socket.getaddrinfo(socket.gethostname(), None)[0][4][0]).is_loopback
    except OSError:
        return True
