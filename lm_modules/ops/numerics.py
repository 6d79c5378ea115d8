"""Precision: the constants that kernels share with their naive versions, and the check of a GPU kernel on first use."""

import math
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

HEAD_NORM_EPS = 64e-5  # The epsilon of the norm over each head in RWKV-5, 6 and 7.
KEY_NORM_EPS = 1e-12  # RWKV-7 divides a key by its length, or by this if the length is smaller.
MIN_LOG_DECAY = -math.exp(-0.5)  # RWKV-7's bound on the logarithm of its decay.

# The limit on |kernel - naive| / |naive| for each output and gradient, by the kernel's dtype.
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 2e-2, torch.float16: 4e-3}

Comparison = tuple[Sequence[Tensor], Sequence[Tensor]]  # A kernel's results, and those of its naive version.


def upcast(x: Tensor) -> Tensor:
    """`x` in float32, or in float64 if that is its dtype."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def is_fake(x: Tensor) -> bool:
    """Whether this has only a shape, as when a step's memory is counted. A kernel then needs no check."""
    return isinstance(x, FakeTensor)


def check_kernel(name: str, packages: str, dtype: torch.dtype, compare: Callable[[], Comparison]) -> bool:
    """Whether a kernel runs and agrees with its naive version. If it does not, warn that plain PyTorch takes over.

    Args:
        name: The kernel, as the warning names it.
        packages: The packages that the warning suggests upgrading.
        dtype: The kernel's dtype, which sets the tolerance.
        compare: Runs both versions on the same inputs.
    """

    def check() -> None:
        errors = [(found - wanted).norm() / wanted.norm() for found, wanted in zip(*compare(), strict=True)]
        worst = torch.stack(errors).max().item()
        if not worst <= TOLERANCE[dtype]:  # NaN fails too.
            raise ArithmeticError(f"its results differ from the reference by {worst:.2g} of their size")

    # A new thread is free of the caller's autocast, inference mode, checkpointing hooks and default device.
    with ThreadPoolExecutor(1) as pool:
        error = pool.submit(check).exception()
    if error is not None:
        warn_of_fallback(name, packages, error)
    return error is None


def warn_of_fallback(name: str, packages: str, error: BaseException, line: int = -1) -> None:
    """Say that a fast path has failed, with one line of the error. Triton names the cause in the last."""
    cause = str(error).strip().split("\n")[line]
    warnings.warn(
        f"{name} is not usable ({type(error).__name__}: {cause}). "
        "Falling back to plain PyTorch, which gives the same results more slowly. "
        f"Installing or upgrading {packages} may help.",
        stacklevel=1,
    )
