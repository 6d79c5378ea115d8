"""Choose the form of a recurrence that suits the device. `reference` documents the arguments."""

from types import ModuleType

import torch
from torch import Tensor

from . import chunked, fla, reference
from .cpu import recurrences as cpu

NAMES = {cpu: "Numba", fla: "fla-core", chunked: "chunked PyTorch", reference: "the plain recurrence"}


def backend(
    op: str, device: torch.device, dtype: torch.dtype = torch.float32, heads: tuple[int, ...] = (1, 64)
) -> ModuleType:
    """The module whose function `op` runs on values of this type, whose shape ends in `heads`."""
    if dtype == torch.float64:  # The others would lose the precision that was asked for.
        return reference
    if device.type == "cpu":
        return cpu
    return fla if device.type == "cuda" and fla.usable(op, device, dtype, heads) else chunked


def kernel_name(op: str, device: torch.device) -> str:
    """How the start-up summary names that choice."""
    return f"{op} ({NAMES[backend(op, device)]})"


def _choose(op: str, v: Tensor) -> ModuleType:
    return backend(op, v.device, v.dtype, tuple(v.shape[2:]))


def wkv4(w: Tensor, u: Tensor, k: Tensor, v: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
    return _choose("wkv4", v).wkv4(w, u, k, v, state)


def wkv6(r: Tensor, k: Tensor, v: Tensor, w: Tensor, u: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
    return _choose("wkv6", v).wkv6(r, k, v, w, u, state)


def wkv7(
    r: Tensor, w: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    return _choose("wkv7", v).wkv7(r, w, k, v, a, b, state)
