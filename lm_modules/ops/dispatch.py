"""Choose the form of a recurrence that suits the device. `reference` documents the arguments."""

from types import ModuleType

import torch
from torch import Tensor

from . import reference


def backend(op: str, device: torch.device, dtype: torch.dtype = torch.float32) -> ModuleType:
    """The module whose function `op` runs on such tensors."""
    return reference


def kernel_name(op: str, device: torch.device) -> str:
    """How the start-up summary names that choice."""
    return "the plain recurrence"


def wkv4(w: Tensor, u: Tensor, k: Tensor, v: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
    return backend("wkv4", v.device, v.dtype).wkv4(w, u, k, v, state)


def wkv6(r: Tensor, k: Tensor, v: Tensor, w: Tensor, u: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
    return backend("wkv6", v.device, v.dtype).wkv6(r, k, v, w, u, state)


def wkv7(
    r: Tensor, w: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    return backend("wkv7", v.device, v.dtype).wkv7(r, w, k, v, a, b, state)
