"""Muon, for whole weights and for sharded ones.

Matrices of one shape are orthogonalised together, in batched matmuls. Where they are sharded, the ranks trade their
shards so that each holds some of the matrices whole, does the work for those alone, and trades the results back.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

BATCH_ELEMENTS = 2**26  # The most in the matrices that a rank orthogonalises at once, unless one matrix has more.


class Muon(torch.optim.Muon):
    """torch's Muon, with its settings and state, scaled so that AdamW's learning rate and weight decay suit it."""

    def __init__(self, params: Any) -> None:
        super().__init__(params, adjust_lr_fn="match_rms_adamw")

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        first = self.param_groups[0]["params"][0]
        if first.is_cpu and not hasattr(first, "placements"):  # A CPU gains nothing from batches.
            return super().step(closure)
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            alike = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    alike[weight.shape, getattr(weight, "placements", None)].append(weight)
            for weights in alike.values():
                ranks = weights[0].device_mesh.size() if hasattr(weights[0], "device_mesh") else 1
                count = ranks * max(1, BATCH_ELEMENTS // weights[0].numel())
                for start in range(0, len(weights), count):
                    self._update(weights[start : start + count], group)
        return loss

    def _update(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        for weight in weights:
            if "momentum_buffer" not in self.state[weight]:
                self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        shards = [_local(weight) for weight in weights]
        gradients = [_local(weight.grad) for weight in weights]
        momenta = [_local(self.state[weight]["momentum_buffer"]) for weight in weights]
        torch._foreach_lerp_(momenta, gradients, 1 - group["momentum"])
        directions = torch._foreach_lerp(gradients, momenta, group["momentum"]) if group["nesterov"] else momenta

        def orthogonalize_whole(matrices: Tensor) -> Tensor:
            return orthogonalize(matrices, group["ns_coefficients"], group["ns_steps"], group["eps"])

        updates = _on_own_matrices(orthogonalize_whole, torch.stack(list(directions)).bfloat16(), weights[0])
        updates = updates.to(shards[0].dtype).contiguous()
        torch._foreach_mul_(shards, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_add_(shards, updates.unbind(), alpha=-group["lr"] * 0.2 * math.sqrt(max(weights[0].shape)))


def orthogonalize(matrices: Tensor, coefficients: tuple[float, float, float], steps: int, eps: float) -> Tensor:
    """The Newton-Schulz iteration on each of [count, rows, columns]. Rows or columns of zeros change nothing."""
    a, b, c = coefficients
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=eps)
    for _ in range(steps):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if is_tall else x


def _local(tensor: Any) -> Tensor:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def _on_own_matrices(function: Callable[[Tensor], Tensor], shards: Tensor, weight: Any) -> Tensor:
    """This rank's shards of `function(matrices)`, from its shards [count, rows, columns] of matrices like `weight`."""
    if not hasattr(weight, "placements"):
        return function(shards)
    mesh = weight.device_mesh
    # For each dimension of the mesh: its ranks, and the axis of `shards` that it splits, unless it replicates.
    splits = []
    for index, placement in enumerate(weight.placements):
        if mesh.size(index) > 1:
            splits.append((mesh.get_group(index), None if placement.is_replicate() else placement.dim + 1))

    # Pad with zeros, so that all ranks have shards of one shape, and own equally many matrices.
    sizes = [math.ceil(len(shards) / mesh.size()) * mesh.size(), *weight.shape]
    for group, axis in reversed(splits):
        if axis is not None:
            sizes[axis] = math.ceil(sizes[axis] / group.size())
    count, rows, columns = shards.shape
    x = F.pad(shards, (0, sizes[2] - columns, 0, sizes[1] - rows, 0, sizes[0] - count))

    for group, axis in splits:
        x = x.chunk(group.size())[group.rank()] if axis is None else _exchange(x, group, split=0, join=axis)
    x = function(x)
    for group, axis in reversed(splits):
        x = _gather(x, group) if axis is None else _exchange(x, group, split=axis, join=0)
    return x[:count, :rows, :columns]


def _exchange(x: Tensor, group: Any, split: int, join: int) -> Tensor:
    """Send each rank its part of the axis `split`, and join the parts that arrive along the axis `join`."""
    sent = x.unflatten(split, (group.size(), -1)).movedim(split, 0).contiguous()
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=group)
    return received.movedim(0, join).flatten(join, join + 1)


def _gather(x: Tensor, group: Any) -> Tensor:
    parts = x.new_empty(group.size(), *x.shape)
    dist.all_gather(list(parts), x.contiguous(), group=group)
    return parts.flatten(0, 1)
