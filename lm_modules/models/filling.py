"""Give values to a network that was built on the meta device, one tensor at a time."""

import hashlib
from collections.abc import Callable

import torch
from torch import Tensor, nn

Rule = Callable[[str, torch.Size, torch.Generator], Tensor]


def seeded_value(rule: Rule, seed: int, name: str, shape: torch.Size) -> Tensor:
    """Apply `rule` with a generator of the tensor's own, so that its value depends on no other tensor or rank."""
    digest = hashlib.sha256(f"{seed} {name}".encode()).digest()
    generator = torch.Generator("cpu").manual_seed(int.from_bytes(digest[:7], "big"))
    # Lightning calls `configure_model` with the run's device and precision as torch's defaults.
    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.device("cpu"), torch.no_grad():
            return rule(name, shape, generator)
    finally:
        torch.set_default_dtype(dtype)


def fill(network: nn.Module, value_of: Callable[[str, torch.Size], Tensor]) -> None:
    """Replace the contents of each meta tensor. The tensor objects stay, so tied weights stay tied."""
    for name, tensor in [*network.named_parameters(), *network.named_buffers()]:
        if tensor.is_meta:
            value = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            value.copy_(value_of(name, tensor.shape).detach().reshape(tensor.shape))
            if isinstance(tensor, nn.Parameter):
                value = nn.Parameter(value, tensor.requires_grad)
            torch.utils.swap_tensors(tensor, value)
