"""Choose the form of a recurrence that suits the device. `reference` documents the arguments."""

from importlib.util import find_spec
from types import ModuleType

import torch
from torch import Tensor

from . import chunked, fla, reference
from .cpu import recurrences as cpu

NAMES = {cpu: "Numba", fla: "fla-core", chunked: "chunked PyTorch"}


def backend(op: str, v: Tensor, lengths: Tensor | None = None) -> ModuleType:
    """The module whose function `op` runs on values like these."""
    if v.dtype == torch.float64:  # The others would lose the precision that was asked for.
        return reference
    if v.is_cpu:
        return cpu
    return fla if v.is_cuda and fla.usable(op, v.device, v.dtype, tuple(v.shape[2:]), lengths is not None) else chunked


def kernel_name(op: str, device: torch.device) -> str:
    """How the start-up summary names that choice."""
    # Checking fla here would compile it for shapes that may never run. If the real check fails, it says so.
    chosen = fla if device.type == "cuda" and find_spec("fla") else cpu if device.type == "cpu" else chunked
    return f"{op} ({NAMES[chosen]})"


def wkv4(
    w: Tensor, u: Tensor, k: Tensor, v: Tensor, state: Tensor | None = None, lengths: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    return backend("wkv4", v, lengths).wkv4(w, u, k, v, state, lengths)


def wkv6(
    r: Tensor, k: Tensor, v: Tensor, w: Tensor, u: Tensor, state: Tensor | None = None, lengths: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    return backend("wkv6", v, lengths).wkv6(r, k, v, w, u, state, lengths)


def wkv7(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    state: Tensor | None = None,
    lengths: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    return backend("wkv7", v, lengths).wkv7(r, w, k, v, a, b, state, lengths)
