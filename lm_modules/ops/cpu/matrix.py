"""What the recurrences with a matrix for each head share.

A sum along a vector is slow, and a sum across vectors is free. So a pass whose results are indexed by value (y, dv)
lays its vectors along the values, and a pass whose results are indexed by key (dr, dk, dw) along the keys. Either way
the columns of the matrix are independent, and a task is a strip of LANES of them, which stays in the first-level cache.

The backward pass needs the states in reverse order. It keeps one for every CHUNK tokens and recomputes the others,
a chunk at a time. Undoing the decay instead would divide by numbers near zero.
"""

from torch import Tensor

from . import LANES
from .launch import per_thread
from .simd import Floats, helper

CHUNK = 16
AHEAD = 2  # Tokens to prefetch. One head's rows lie too far apart for the processor to foresee them.


@helper
def locate(task: int, T: int, H: int, N: int) -> tuple[int, int, int]:
    """A task's head, counted through the batch; where that starts in a tensor [B, T, H, N]; and its first column."""
    head = task * LANES // N
    return head, (head // H * T * H + head % H) * N, task * LANES % N


@helper
def copy_strip(target: Floats, source: Floats, source_stride: int, N: int) -> None:
    for j in range(N):
        target[j * LANES] = source[j * source_stride]


def strip_scratch(k: Tensor) -> Tensor:
    """For each thread, the strips that `split_scratch` hands out."""
    _, T, _, N = k.shape
    return per_thread(k, 2 + CHUNK + (T + CHUNK - 1) // CHUNK, N, LANES)


@helper
def split_scratch(scratch: Floats, part: int, T: int, N: int) -> tuple[Floats, Floats, Floats]:
    """One strip for the state's gradient, CHUNK + 1 for the states of a chunk, and one for each chunk's start."""
    strip = N * LANES
    own = scratch + part * (2 + CHUNK + (T + CHUNK - 1) // CHUNK) * strip
    return own, own + strip, own + (2 + CHUNK) * strip
