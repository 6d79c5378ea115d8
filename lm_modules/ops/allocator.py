"""Keeps the memory of one training step for the next, on a CPU."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.


def keep_freed_memory() -> None:
    """Have glibc keep up to 1 GiB of free heap, for the rest of the process. Elsewhere this does nothing.

    By default it hands the activations back to the system after each backward pass, and the next step takes a page
    fault for every 4 KiB of them.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        # Setting either ends glibc's own tuning of both. This is the most that it would have chosen.
        if libc.mallopt(M_MMAP_THRESHOLD, 2**25):
            libc.mallopt(M_TRIM_THRESHOLD, 2**30)
