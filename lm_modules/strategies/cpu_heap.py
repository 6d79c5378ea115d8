"""How glibc's heap treats freed tensors, for training on CPU processes. None of it applies to a run on GPUs."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From malloc.h.


def keep_freed_blocks() -> None:
    """For speed. Left alone, glibc hands an update's activations back to the system, and the next faults them in."""
    _set_thresholds(mapped=32 << 20, trimmed=1 << 30)


def return_large_blocks() -> None:
    """For sharding: have glibc hand each large tensor back to the system when it is freed.

    Left alone, it serves tensors of up to 32 MB from its heap, where every gathered block leaves holes that the next
    cannot reuse. They add up to more than the whole model.
    """
    _set_thresholds(mapped=1 << 20, trimmed=64 << 20)


def _set_thresholds(mapped: int, trimmed: int) -> None:
    """Fixing one stops the other from growing as needed, so both are set."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, mapped)
        mallopt(_M_TRIM_THRESHOLD, trimmed)
