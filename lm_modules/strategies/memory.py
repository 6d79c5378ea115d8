"""The memory that a device has, what training keeps in it, and how FSDP spends what is left."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from ..models.module import LanguageModel
from ..models.network import whole_shape
from .optimizers import moment_counts

_FOR_STATE = 0.5  # The share of a device's memory that may be spent on less communication. Activations need the rest.


def host_memory() -> float:
    """The bytes of main memory and swap, within any limit of the container."""
    total = psutil.virtual_memory().total + psutil.swap_memory().total
    with suppress(OSError, ValueError):
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()) + psutil.swap_memory().total)
    return total


def device_memory(device_type: str, processes: int = 1) -> float:
    """The bytes of one GPU, or one process's share of this machine's."""
    if device_type == "cuda" and torch.cuda.is_available():
        return torch.cuda.get_device_properties(0).total_memory
    return host_memory() / processes


class Sharding(NamedTuple):
    """How FSDP trades memory for communication.

    Attributes:
        shards: The ranks that divide one copy of the model. If they are those of a node, the sharding is hybrid.
        reduces_once: Whether each rank accumulates the whole gradient, and reduces it once in an update.
    """

    shards: int
    reduces_once: bool


def choose_sharding(
    model: LanguageModel,
    replicas: int,
    nodes: int,
    tensor_parallel_size: int,
    capacity: float,
    hybrid: bool | None,
    reduce_once: bool | None,
) -> Sharding:
    """The least communication that fits in a device's `capacity`. The last two are the strategy's, or None."""
    moments = moment_counts(model)
    state = gradients = 0.0
    for weight in model.parameters():
        size = whole_shape(weight).numel() * weight.element_size() / tensor_parallel_size
        state += size * (2 + moments[weight] if weight.requires_grad else 1)
        gradients += size * weight.requires_grad
    room, shards = _FOR_STATE * capacity, replicas
    if replicas % nodes == 0 and hybrid is not False:
        in_node = replicas // nodes
        if hybrid or (in_node > 1 and state / in_node <= room):
            shards = in_node
    if reduce_once is None:
        reduce_once = state / shards + gradients <= room
    return Sharding(shards, reduce_once)
