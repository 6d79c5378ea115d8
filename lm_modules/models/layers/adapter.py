"""A projection with a LoRA adapter. Its tensors have peft's names."""

from typing import Any

import torch
from torch import Tensor, nn

from ...ops.linear import Linear
from ...ops.lora import lora_linear


def is_gpt2_projection(module: nn.Module) -> bool:
    """Whether this is transformers' `Conv1D`, which despite its name is a linear layer."""
    return type(module).__name__ == "Conv1D"


def is_transposed(module: nn.Module) -> bool:
    """Whether it holds its matrix as [in, out], as do transformers' GPT-2 and some of its experts."""
    return is_gpt2_projection(module) or getattr(module, "is_transposed", False)


def fold(down: Tensor, up: Tensor, scale: float, transposed: bool, weight: Tensor) -> Tensor:
    """The weight with its adapter merged in. In float32, since half precision would round a small change away."""
    change = scale * up.float() @ down.float()
    return weight.float() + (change.mT if transposed else change)


def _is_plain_cpu_inference(*tensors: Tensor) -> bool:
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        return False
    return all(x.is_cpu and x.dtype == torch.float32 for x in tensors)


class LoRALinear(nn.Module):
    """`base_layer(x)`, plus `scale` times a trained product of low rank."""

    def __init__(self, base_layer: Any, rank: int, scale: float, dropout: float) -> None:
        super().__init__()
        self.out_features, self.in_features = base_layer.weight.shape
        if is_transposed(base_layer):
            self.in_features, self.out_features = base_layer.weight.shape
        self.base_layer = base_layer
        self.dropout = nn.Dropout(dropout) if dropout else nn.Identity()
        self.lora_A = nn.ModuleDict({"default": nn.Linear(self.in_features, rank, bias=False)})
        self.lora_B = nn.ModuleDict({"default": nn.Linear(rank, self.out_features, bias=False)})
        self.scale = scale
        self.set_strength(1.0)

    def set_strength(self, strength: float) -> None:
        """Multiply the adapter's output by this too. `lora.without_adapters` sets it to 0."""
        self._factor = self.scale * strength
        # For a number, `torch.compile` would make a graph for each value.
        self._traced_factor = torch.tensor(self._factor, dtype=torch.float32, device="cpu")

    # Some of transformers' models read these from a projection.

    @property
    def weight(self) -> Tensor:
        return self.base_layer.weight

    @property
    def bias(self) -> Tensor | None:
        return self.base_layer.bias

    def forward(self, x: Tensor) -> Tensor:
        down: Any = self.lora_A["default"]
        up: Any = self.lora_B["default"]
        if x.is_cuda and not torch.compiler.is_compiling() and self._can_fuse():
            return lora_linear(x, self.weight, self.bias, down.weight, up.weight, self._factor)
        y = self.base_layer(x)
        if _is_plain_cpu_inference(x, y, up.weight) and self._can_fuse():  # Decoding feels each operator.
            y.view(-1, self.out_features).addmm_(down(x).view(-1, up.in_features), up.weight.T, alpha=self._factor)
            return y
        low = down(self.dropout(x if torch.is_autocast_enabled(x.device.type) else x.to(down.weight.dtype)))
        factor = self._traced_factor if torch.compiler.is_compiling() else self._factor
        return (y + up(low) * factor).to(y.dtype)

    def _can_fuse(self) -> bool:
        """The fused op reads the three layers' weights, and calls none of them."""
        if type(self.base_layer) not in (Linear, nn.Linear) or (self.training and isinstance(self.dropout, nn.Dropout)):
            return False
        # ZeRO-3 marks its weights so, and gathers one only while its layer is called.
        return not any(weight.requires_grad or hasattr(weight, "ds_id") for weight in self.base_layer.parameters())
