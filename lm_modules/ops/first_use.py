"""The check that a GPU kernel must pass, on the device at hand, before it trains."""

import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

# The limit on |ours - reference| / |reference|, for each output and gradient.
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 2e-2}

Comparison = tuple[Sequence[Tensor], Sequence[Tensor]]  # A kernel's results, and the reference's.


def passes(kernel: str, packages: str, dtype: torch.dtype, compare: Callable[[], Comparison]) -> bool:
    """Whether a kernel runs, and gives the reference's results. If not, this warns."""

    def check() -> None:
        error = torch.stack([(x - y).norm() / y.norm() for x, y in zip(*compare(), strict=True)]).max().item()
        if not error <= TOLERANCE[dtype]:
            raise ArithmeticError(f"its results differ from the reference by {error:.2g} of their size")

    # A new thread is free of the caller's autocast, inference mode, checkpointing hooks and default device.
    with ThreadPoolExecutor(1) as pool:
        error = pool.submit(check).exception()
    if error is not None:
        reason = str(error).strip().rpartition("\n")[2]
        warnings.warn(
            f"{kernel} is not usable ({type(error).__name__}: {reason}). "
            "Falling back to plain PyTorch, which gives the same results more slowly. "
            f"Installing or upgrading {packages} may help.",
            stacklevel=1,
        )
    return error is None
