"""Agreement between ranks. Every rank calls these at the same point."""

from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

T = TypeVar("T")


def largest(trainer: "Trainer", value: int) -> int:
    """The largest value that any rank passes. It travels between hosts, so no device has to catch up."""
    if not _distributed(trainer):
        return value
    tensor = torch.tensor(value, device="cpu")
    dist.all_reduce(tensor, dist.ReduceOp.MAX, group=_host_group())
    return int(tensor)


def from_all(trainer: "Trainer", value: T) -> list[T]:
    """Every rank's value, in the order of ranks."""
    if not _distributed(trainer):
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value, group=_host_group())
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


def _host_group() -> Any:
    return None if "gloo" in dist.get_backend() else _gloo_twin(dist.group.WORLD)


@lru_cache(maxsize=1)
def _gloo_twin(world: object) -> Any:
    return dist.new_group(backend="gloo")
