"""How glibc's heap treats freed tensors, for training on CPU processes."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From malloc.h.


def keep_freed_blocks() -> None:
    """For speed. By default glibc returns an update's activations to the system, and the next update faults them in."""
    _set_thresholds(mmap=32 << 20, trim=1 << 30)


def return_large_blocks() -> None:
    """For sharding: have glibc return each large tensor to the system when it is freed.

    By default it serves tensors of up to 32 MB from its heap, where every gathered block leaves holes that the next
    cannot reuse. They add up to more than the whole model.
    """
    _set_thresholds(mmap=1 << 20, trim=64 << 20)


def _set_thresholds(mmap: int, trim: int) -> None:
    """Setting either threshold stops glibc from adjusting the other, so both are set."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, mmap)
        mallopt(_M_TRIM_THRESHOLD, trim)
