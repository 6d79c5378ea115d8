"""Imports fla-core and fixes its kernels' launch settings. All use of its internals, and of Triton's, is here.

Left alone, Triton compiles and times over 200 variants for RWKV-6 or 7 before the first step, and may choose
differently on each rank and each start. With one variant of each kernel, the check on first use tests what trains.
"""

import sys
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..imports import quiet
from .custom_op import Recurrence

_MODULES = ("fla.ops.rwkv6", "fla.ops.gla.chunk", "fla.ops.common.chunk_h", "fla.ops.generalized_delta_rule.dplr")

# (Tile width, warps), the fastest on an H200 for 12 heads of 64. For the other kernels the default is within a few
# percent of the best.
DEFAULT_LAUNCH = (64, 4)
LAUNCH = {
    "chunk_rwkv6_fwd_A_kernel_intra_sub_inter": (32, 1),
    "chunk_rwkv6_fwd_A_kernel_intra_sub_intra": (64, 1),
    "chunk_rwkv6_bwd_kernel_inter": (32, 2),
    "chunk_gla_bwd_kernel_dv": (32, 8),  # fla rules out tiles as wide as the head for this one.
    "chunk_dplr_bwd_kernel_intra_tensorcore": (64, 8),
}


class FlaKernels(NamedTuple):
    rwkv4: Recurrence
    rwkv6: Recurrence
    rwkv7: Recurrence
    recurrent_rwkv6: Recurrence  # These two take one token after another, which is faster for decoding.
    recurrent_rwkv7: Recurrence


class DeltaRuleKernels(NamedTuple):
    chunked: Recurrence
    recurrent: Recurrence


# For each result of `cu_seqlens_on`, by its memory, the same on the host.
_host_cu_seqlens: WeakKeyDictionary[torch.UntypedStorage, Tensor] = WeakKeyDictionary()


def cu_seqlens_on(device: torch.device, on_host: Tensor) -> Tensor:
    """A copy of `cu_seqlens` for the kernels, with which they never wait for the device."""
    on_device = on_host.to(device, non_blocking=True, copy=True)
    _host_cu_seqlens[on_device.untyped_storage()] = on_host
    return on_device


@cache
def delta_rule_kernels() -> DeltaRuleKernels:
    """These keep fla's own tuning, since it rules out the launch settings that are wrong on some cards."""
    with quiet("fla"):
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
    return DeltaRuleKernels(chunk_gated_delta_rule, fused_recurrent_gated_delta_rule)


@cache
def fla_kernels() -> FlaKernels:
    """fla-core's recurrences for RWKV. The first call imports and patches them."""
    with quiet("fla"):  # It recommends newer versions of Python and Triton. The check on first use tells if these do.
        from fla.ops.rwkv4 import fused_recurrent_rwkv4
        from fla.ops.rwkv6 import chunk_rwkv6, fused_recurrent_rwkv6
        from fla.ops.rwkv7 import chunk_rwkv7, fused_recurrent_rwkv7
    for name, autotuner in _autotuners().items():
        tile, warps = LAUNCH.get(name, DEFAULT_LAUNCH)
        autotuner.configs = [_nearest_config(autotuner.configs, tile, warps)]
    _invert_by_substitution()
    _index_chunks_on_host()
    return FlaKernels(fused_recurrent_rwkv4, chunk_rwkv6, chunk_rwkv7, fused_recurrent_rwkv6, fused_recurrent_rwkv7)


def _modules() -> list[Any]:
    return [module for name, module in sys.modules.items() if name.startswith(_MODULES)]


def _index_chunks_on_host() -> None:
    """fla lists the chunks of packed documents with a blocking copy, and in RWKV-6's backward pass on the device."""
    from fla.ops.utils import prepare_chunk_indices

    def chunk_indices(cu_seqlens: Tensor, chunk_size: int, cu_seqlens_cpu: Tensor | None = None) -> Tensor:
        on_host = _host_cu_seqlens.get(cu_seqlens.untyped_storage())
        if on_host is None:  # Another user of these kernels.
            return prepare_chunk_indices(cu_seqlens, chunk_size, cu_seqlens_cpu)
        return prepare_chunk_indices(on_host, chunk_size).to(cu_seqlens.device, non_blocking=True)

    for module in _modules():
        if hasattr(module, "prepare_chunk_indices"):
            module.prepare_chunk_indices = chunk_indices


def _invert_by_substitution() -> None:
    """Keep RWKV-7's tensor-core scores, but replace the triangular inverse that fla pairs with them.

    That inverse sums a power series in float16, which cancels badly when a token repeats: gradients were 40% off.
    """
    from fla.ops.generalized_delta_rule.dplr import chunk

    invert = chunk.prepare_wy_repr_fwd

    def invert_exactly(**arguments: Any) -> Any:
        arguments["safe_gate"] = False
        return invert(**arguments)

    chunk.prepare_wy_repr_fwd = invert_exactly


def _autotuners() -> dict[str, Any]:
    """The Triton autotuner of each kernel that the recurrences use, by the kernel's name."""
    from triton.runtime import Autotuner, Heuristics

    found = {}
    for module in _modules():
        for name, kernel in vars(module).items():
            while isinstance(kernel, Heuristics):
                kernel = kernel.fn
            if isinstance(kernel, Autotuner):
                found[name] = kernel
    return found


def _nearest_config(configs: list[Any], tile: int, warps: int) -> Any:
    """The candidate nearest to these settings. fla has already removed those that the card cannot hold."""

    def distance(config: Any) -> tuple[int, ...]:
        tiles = sum(abs(width - tile) for width in config.kwargs.values())
        return tiles, abs(config.num_warps - warps), config.num_stages

    return min(configs, key=distance)
