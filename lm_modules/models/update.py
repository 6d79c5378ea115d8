"""The arithmetic of one optimiser update, over its micro-batches and ranks. Nothing here waits for the device."""

from collections import defaultdict
from collections.abc import Mapping
from functools import reduce
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from ..errors import UserError


def mean_over_ranks(values: Tensor) -> Tensor:
    """A mean and not a sum, so that ratios stay right where tensor parallelism gives several ranks one batch."""
    if not (dist.is_available() and dist.is_initialized()):
        return values
    values = values.clone()
    dist.all_reduce(values)
    return values / dist.get_world_size()


class Sums:
    """Named scalars, added up over batches and then over ranks. All ranks must give the same names."""

    def __init__(self) -> None:
        self._names: list[str] = []
        self._rows: list[Tensor] = []

    def __len__(self) -> int:
        return len(self._rows)

    def add(self, values: Mapping[str, Tensor]) -> None:
        self._names = self._names or list(values)
        if values.keys() != set(self._names):
            raise UserError(f"Every batch must give the same metrics, and {min(values.keys() ^ self._names)} varies.")
        self._rows.append(torch.stack([values[name].detach().float() for name in self._names]))

    def over_ranks(self, exact: bool = False) -> dict[str, Tensor]:
        """The mean rank's totals. `exact` adds in float64, on the CPU since not every device has that."""
        if exact:
            total = torch.stack(self._rows).cpu().double().sum(0).float().to(self._rows[0].device)
        else:
            total = reduce(torch.add, self._rows)
        return dict(zip(self._names, mean_over_ranks(total).unbind(), strict=True))


class Update(Sums):
    """Makes the loss a mean over all that counts in an update, however it is divided.

    That number is known only after the last micro-batch. So every summed loss is divided by the first micro-batch's
    count, and `close` gives the factor that corrects the accumulated gradient. Without masks the factor is 1.
    """

    def share(self, loss: Tensor, count: Tensor, metrics: Mapping[str, Tensor]) -> Tensor:
        """Take a micro-batch's summed loss, its count and its mean metrics, and return what to differentiate."""
        if not self:
            self._divisor = _or_one(mean_over_ranks(count))
        self.add({"_count": count, "loss": loss, **{name: value * count for name, value in metrics.items()}})
        return loss / self._divisor

    def close(self, accumulation: int) -> tuple[dict[str, Tensor], Tensor]:
        """The mean loss and metrics, and the factor for a gradient that Lightning has divided by `accumulation`."""
        totals = self.over_ranks()
        count = _or_one(totals.pop("_count"))
        return {name: total / count for name, total in totals.items()}, accumulation * self._divisor / count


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
        return reduce(torch.hypot, norms) if norms else torch.zeros(())

    def scale(self, factor: Tensor) -> None:
        for mesh, gradients in self._by_mesh.items():
            local = gradients if mesh is None else [gradient.to_local() for gradient in gradients]
            torch._foreach_mul_(local, factor.to(local[0].device))
