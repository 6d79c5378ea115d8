"""Numba kernels for the CPU."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

LANES = 32  # The floats in a kernel's vector. Rows must be a multiple of this long.
_DTYPES, _CLASSES = (torch.float32, torch.bfloat16), (Tensor, nn.Parameter)


def takes(*tensors: Tensor | None) -> bool:
    """Whether these are ordinary float32 or bfloat16 tensors in the CPU's memory, outside `torch.compile`."""
    if torch.compiler.is_compiling():
        return False
    for x in tensors:  # noqa: SIM110  Generation asks this hundreds of times a token, and a generator is slower.
        if not (x is None or (x.is_cpu and x.dtype in _DTYPES and type(x) in _CLASSES)):
            return False
    return True


class _Unrecorded:
    """Stands in for autograd's context, and keeps nothing."""

    needs_input_grad = (False, False)

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        pass


def applied(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`. With gradients off it leaves autograd out, which takes longer than a kernel for one token."""

    def apply(*arguments: Any) -> Any:
        return function.apply(*arguments) if torch.is_grad_enabled() else function.forward(_Unrecorded(), *arguments)

    return apply


def has(feature: str) -> bool:
    """Whether the processor is known to have this feature. Older versions of torch cannot tell."""
    return hasattr(torch.cpu, "get_capabilities") and bool(torch.cpu.get_capabilities().get(feature))


@functools.cache
def outruns_mkl() -> bool:
    """Whether the kernels of `product` and `attention` beat torch's own here.

    torch sends float32 products to Intel's MKL, which leaves AVX-512 unused on AMD's processors. Only they have SSE4a.
    """
    return torch.backends.mkl.is_available() and has("avx512_f") and has("sse4a")
