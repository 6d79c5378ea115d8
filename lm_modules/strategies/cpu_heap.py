"""Make sharding save memory on CPU processes too. None of it applies to a run on GPUs."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From malloc.h.


def return_large_blocks() -> None:
    """Have glibc hand each large tensor back to the system when it is freed.

    Left alone, it serves tensors of up to 32 MB from its heap, where every gathered block leaves holes that the next
    cannot reuse. They add up to more than the whole model.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 1 << 20)
        mallopt(_M_TRIM_THRESHOLD, 64 << 20)  # Fixing one threshold stops the other from growing as needed.
