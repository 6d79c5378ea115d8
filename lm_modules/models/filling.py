"""Build a network on the meta device, and then give it values one tensor at a time."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor, nn

Initializer = Callable[[str, torch.Size, torch.Generator], Tensor]  # As `Network.initial_value`.
Values = Callable[[str, torch.Size], Tensor]  # From a tensor's name and shape to its whole value, on the CPU.

_empty = ContextVar("empty", default=False)


@contextmanager
def empty() -> Iterator[None]:
    """Leave the networks of new language models on the meta device. Any other module is built as usual."""
    token = _empty.set(True)
    try:
        yield
    finally:
        _empty.reset(token)


def stays_empty() -> bool:
    """Whether a model that is built now stays on the meta device, for a strategy to materialise."""
    return _empty.get() or torch.get_default_device().type == "meta"


def seeded_value(initializer: Initializer, seed: int, name: str, shape: torch.Size) -> Tensor:
    """A tensor's first value, from a generator of its own, so that it depends on no other tensor or rank."""
    digest = hashlib.sha256(f"{seed} {name}".encode()).digest()
    generator = torch.Generator("cpu").manual_seed(int.from_bytes(digest[:7], "big"))
    # Lightning calls `configure_model` with the run's device and precision as torch's defaults.
    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.device("cpu"), torch.no_grad():
            return initializer(name, shape, generator)
    finally:
        torch.set_default_dtype(dtype)


def materialize(module: nn.Module, value_of: Values) -> None:
    """Replace the contents of each meta tensor. The tensor objects stay, so tied weights stay tied."""
    for name, tensor in [*module.named_parameters(), *module.named_buffers()]:
        if tensor.is_meta:
            value = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            value.copy_(value_of(name, tensor.shape).detach().reshape(tensor.shape))
            if isinstance(tensor, nn.Parameter):
                value = nn.Parameter(value, tensor.requires_grad)
            torch.utils.swap_tensors(tensor, value)
