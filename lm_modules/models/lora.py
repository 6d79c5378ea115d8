"""LoRA through peft, for any network: adapters on every projection in the blocks."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from .network import Network

# peft's names, under the projection that it wraps.
_BASE, _DOWN, _UP = ".base_layer.", ".lora_A.default.weight", ".lora_B.default.weight"


def add_adapters(network: Network, rank: int, alpha: float) -> None:
    """Wrap the projections, and freeze everything but the adapters."""
    from peft import LoraConfig, inject_adapter_in_model

    inside = set(network.blocks.modules())
    projections = {
        name: module
        for name, module in network.named_modules()
        if module in inside and (isinstance(module, nn.Linear) or _is_transposed(module))
    }
    transposed = any(map(_is_transposed, projections.values()))
    config = LoraConfig(r=rank, lora_alpha=alpha, target_modules=list(projections), fan_in_fan_out=transposed)
    inject_adapter_in_model(config, network)


def is_adapter(name: str) -> bool:
    return name.endswith((_DOWN, _UP))


def plain_name(name: str) -> str:
    """A frozen tensor's name in the network without adapters."""
    return name.replace(_BASE, ".")


def initial_value(name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
    """A Linear's usual values going down and zeros going up, so that training starts from the frozen model."""
    if name.endswith(_UP):
        return torch.zeros(shape)
    bound = shape[1] ** -0.5
    return torch.empty(shape).uniform_(-bound, bound, generator=generator)


def merge(network: Network, tensors: Mapping[str, Tensor], scale: float) -> dict[str, Tensor]:
    """Fold the adapters among `tensors` into their weights. `network` gives only the layout, and may be empty."""
    merged = {plain_name(name): tensor for name, tensor in tensors.items() if not is_adapter(name)}
    for owner in [name.removesuffix(_UP) for name in tensors if name.endswith(_UP)]:
        change = scale * tensors[owner + _UP].float() @ tensors[owner + _DOWN].float()
        if _is_transposed(network.get_submodule(f"{owner}.base_layer")):
            change = change.T
        weight = merged[f"{owner}.weight"]
        merged[f"{owner}.weight"] = (weight.float() + change).to(weight.dtype)
    return merged


def _is_transposed(module: nn.Module) -> bool:
    """transformers' GPT-2 projects with a class that holds its matrix as [in, out]."""
    return type(module).__name__ == "Conv1D"
