"""Numba kernels for the CPU.

Numba takes about a second to import, so callers import the modules that need it on first use: all but `wkv`.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

LANES = 32  # The floats in one SIMD vector. The rows that a kernel reads must be a multiple of this long.
_DTYPES = (torch.float32, torch.bfloat16)
_TENSOR_TYPES = (Tensor, nn.Parameter)  # A subclass, such as DTensor, may have no memory of its own.


def supports(*tensors: Tensor | None) -> bool:
    """Whether a kernel can read these: ordinary float32 or bfloat16 tensors on the CPU, outside `torch.compile`."""
    if torch.compiler.is_compiling():
        return False
    for x in tensors:  # Generation asks this hundreds of times a token, and `all` with a generator is slower.
        if x is None:
            continue
        if not (x.is_cpu and x.dtype in _DTYPES and type(x) in _TENSOR_TYPES):
            return False
    return True


def has_feature(name: str) -> bool:
    """Whether the processor is known to have a feature, such as `avx512_f`. Older versions of torch cannot tell."""
    return hasattr(torch.cpu, "get_capabilities") and bool(torch.cpu.get_capabilities().get(name))


@functools.cache
def has_mkl_on_amd() -> bool:
    return torch.backends.mkl.is_available() and has_feature("sse4a")


@functools.cache
def mkl_is_slow() -> bool:
    """Whether this is an AMD processor with AVX-512, which MKL, torch's library for float32 matmuls, leaves unused."""
    return has_mkl_on_amd() and has_feature("avx512_f")


class _NoGradContext:
    """Stands in for autograd's `ctx`, and saves nothing."""

    needs_input_grad = (False,) * 4

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        pass


def fast_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, but without autograd when gradients are off: for one token it costs more than the kernel."""

    def apply(*arguments: Any) -> Any:
        if torch.is_grad_enabled():
            return function.apply(*arguments)
        return function.forward(_NoGradContext(), *arguments)

    return apply
