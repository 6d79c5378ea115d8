"""Numba kernels for the CPU."""

import torch
from torch import Tensor, nn

LANES = 32  # The floats in a kernel's vector. Rows must be a multiple of this long.


def takes(*tensors: Tensor | None) -> bool:
    """Whether these are ordinary float32 tensors in the CPU's memory, outside `torch.compile`."""
    return not torch.compiler.is_compiling() and all(
        x is None or (x.is_cpu and x.dtype is torch.float32 and type(x) in (Tensor, nn.Parameter)) for x in tensors
    )
