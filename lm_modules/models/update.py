"""The arithmetic of one optimiser update, over its micro-batches and ranks. Nothing here waits for the device."""

from collections import defaultdict
from functools import reduce
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer


def mean_over_ranks(values: Tensor) -> Tensor:
    """A mean and not a sum, so that ratios stay right where tensor parallelism gives several ranks one batch."""
    if not (dist.is_available() and dist.is_initialized()):
        return values
    values = values.clone()
    dist.all_reduce(values)
    return values / dist.get_world_size()


class Update:
    """Makes the loss a mean over all the tokens that count in an update, however they are divided.

    That number is known only after the last micro-batch. So every summed loss is divided by the first micro-batch's
    count, and `close` gives the factor that corrects the accumulated gradient. Without masks the factor is 1.
    """

    def __init__(self) -> None:
        self._divisor: Tensor | None = None
        self._parts: list[Tensor] = []

    def add(self, loss: Tensor, count: Tensor) -> Tensor:
        """Take a micro-batch's summed loss and count of targets, and return what to differentiate."""
        if self._divisor is None:
            self._divisor = _or_one(mean_over_ranks(count))
        self._parts.append(torch.stack([loss.detach().float(), count]))
        return loss / self._divisor

    def close(self, accumulation: int) -> tuple[Tensor, Tensor]:
        """The mean loss, and the factor for a gradient that Lightning has divided by `accumulation`."""
        assert self._divisor is not None
        loss, count = mean_over_ranks(reduce(torch.add, self._parts)).unbind()
        count = _or_one(count)
        return loss / count, accumulation * self._divisor / count


def _or_one(count: Tensor) -> Tensor:
    return count + count.logical_not()  # `where` with a Python number takes longer.


class Gradients:
    """The gradients of an optimiser's parameters, whether they are whole or sharded as DTensors."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._by_mesh: dict[Any, list[Any]] = defaultdict(list)
        for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
            if parameter.grad is not None:
                self._by_mesh[getattr(parameter.grad, "device_mesh", None)].append(parameter.grad)

    def norm(self) -> Tensor:
        norms: list[Tensor] = []
        for mesh, gradients in self._by_mesh.items():
            if gradients[0].dtype.itemsize < 4:
                # A sum of squares in 16 bits overflows. In torch 2.14, `_foreach_norm` takes no dtype for DTensors.
                parts = [torch.linalg.vector_norm(gradient, dtype=torch.float32) for gradient in gradients]
            else:
                parts = list(torch._foreach_norm(gradients))
            norm: Any = torch.linalg.vector_norm(torch.stack(parts))
            norms.append(norm if mesh is None else norm.full_tensor())
        return reduce(torch.hypot, norms)

    def scale(self, factor: Tensor) -> None:
        for mesh, gradients in self._by_mesh.items():
            local = gradients if mesh is None else [gradient.to_local() for gradient in gradients]
            torch._foreach_mul_(local, factor.to(local[0].device))
