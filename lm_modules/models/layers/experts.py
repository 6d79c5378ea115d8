"""LoRA for a mixture of experts, whose module in transformers holds each of its projections as a stack of matrices."""

from typing import Any

import torch
from torch import Tensor, nn

from ...ops.cuda import compute_type
from ..state import checkpointed
from .adapter import is_transposed


def stack_names(module: nn.Module) -> list[str]:
    """The names of a module's own parameters that are [experts, rows, columns]."""
    if "Expert" not in type(module).__name__:
        return []
    return [name for name, weight in module.named_parameters(recurse=False) if weight.ndim == 3]


class Stack(nn.Module):
    """A matrix for each expert. It is a module, since sharding engines gather a weight only when its module runs."""

    def __init__(self, weight: nn.Parameter, is_transposed: bool = False) -> None:
        super().__init__()
        self.weight = weight
        self.is_transposed = is_transposed

    def forward(self) -> Tensor:
        return self.weight.to(compute_type(self.weight.device, self.weight.dtype))


class LoRAStack(nn.Module):
    """A frozen stack, plus `scale` times a trained product of low rank for each expert."""

    def __init__(self, base_layer: Any, rank: int, scale: float) -> None:
        super().__init__()
        experts, outputs, inputs = base_layer.weight.shape
        if is_transposed(base_layer):
            outputs, inputs = inputs, outputs
        self.base_layer = base_layer
        self.lora_A = nn.ModuleDict({"default": Stack(nn.Parameter(torch.empty(experts, rank, inputs)))})
        self.lora_B = nn.ModuleDict({"default": Stack(nn.Parameter(torch.empty(experts, outputs, rank)))})
        self.scale = self._factor = scale

    def set_strength(self, strength: float) -> None:
        self._factor = self.scale * strength

    def forward(self) -> Tensor:
        down, up = self.lora_A["default"](), self.lora_B["default"]()
        left, right = (down.mT, up.mT) if is_transposed(self.base_layer) else (up, down)
        return torch.baddbmm(self.base_layer().to(down.dtype), left, right, alpha=self._factor)


class ComputedExperts(nn.Module):
    """Runs transformers' module of experts on matrices that `stacks` compute for each call.

    The backward pass computes them again. Kept, they would be a second copy of the model.
    """

    def __init__(self, base_layer: nn.Module) -> None:
        super().__init__()
        self.base_layer = base_layer
        self.stacks = nn.ModuleDict()
        for name in stack_names(base_layer):
            self.stacks[name] = Stack(base_layer.get_parameter(name), is_transposed(base_layer))
            delattr(base_layer, name)

    def forward(self, *inputs: Any, **options: Any) -> Any:
        def run(*inputs: Any) -> Any:
            matrices = {name: stack() for name, stack in self.stacks.items()}
            vars(self.base_layer).update(matrices)
            try:
                return self.base_layer(*inputs, **options)
            finally:
                vars(self.base_layer).update(dict.fromkeys(matrices))

        return checkpointed(run, *inputs)
