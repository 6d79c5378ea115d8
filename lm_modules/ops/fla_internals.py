"""Imports fla-core and fixes its kernels' launch settings. All use of its internals, and of Triton's, is here.

Left alone, Triton compiles and times over 200 variants for RWKV-6 or 7 before the first step, and may choose
differently on each rank and each start. With one variant of each kernel, the check on first use tests what trains.
"""

import logging
import sys
import warnings
from functools import cache
from typing import Any, NamedTuple

from .custom_op import Recurrence

_MODULES = ("fla.ops.rwkv6.chunk", "fla.ops.gla.chunk", "fla.ops.common.chunk_h", "fla.ops.generalized_delta_rule.dplr")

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


@cache
def fla_kernels() -> FlaKernels:
    """fla-core's three recurrences. The first call imports and patches them."""
    # On import fla recommends newer versions of Python and Triton. The check on first use tells whether these will do.
    logger = logging.getLogger("fla")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            from fla.ops.rwkv4 import fused_recurrent_rwkv4
            from fla.ops.rwkv6 import chunk_rwkv6
            from fla.ops.rwkv7 import chunk_rwkv7
    finally:
        logger.setLevel(level)
    for name, autotuner in _autotuners().items():
        tile, warps = LAUNCH.get(name, DEFAULT_LAUNCH)
        autotuner.configs = [_nearest_config(autotuner.configs, tile, warps)]
    _invert_by_substitution()
    return FlaKernels(fused_recurrent_rwkv4, chunk_rwkv6, chunk_rwkv7)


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

    modules = [module for name, module in sys.modules.items() if name.startswith(_MODULES)]
    found = {}
    for module in modules:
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
