"""Matrix products in float32, for processors with AVX-512.

The unit of work is a tile: ROWS rows of the result, one vector wide, which stay in registers while they are summed.
A tile reads its left factor a number at a time, so with any strides, and its right factor a vector at a time. That
factor is first packed into panels, each one vector wide, of which a block stays in the second-level cache.
"""

import math
import threading
from functools import lru_cache

import torch
from torch import Tensor

from . import LANES
from .launch import Arguments, Kernel
from .panels import Rows, pack, pack_transposed
from .simd import Floats, helper, load_first, prefetch, routine, spread, store_first, total, zero

ROWS = 8
DEPTH, WIDTH = 256, 512  # Of a block.
FEW = 4  # So few rows do not repay the packing.
AHEAD = 2048  # Elements to prefetch, where the right factor is read just once.


@helper
def _tile(a: Floats, a_row: int, a_step: int, b: Rows, depth: int, c: Rows, rows: int, width: int, add: bool) -> None:
    last = rows - 1  # A row that is missing reads the last one.
    i1, i2, i3, i4, i5, i6 = min(1, last), min(2, last), min(3, last), min(4, last), min(5, last), min(6, last)
    c0 = c1 = c2 = c3 = c4 = c5 = c6 = c7 = zero()
    for k in range(depth):
        x, column = b[0][k * b[1]], a + k * a_step
        c0 += x * spread(column, 0)
        c1 += x * spread(column, i1 * a_row)
        c2 += x * spread(column, i2 * a_row)
        c3 += x * spread(column, i3 * a_row)
        c4 += x * spread(column, i4 * a_row)
        c5 += x * spread(column, i5 * a_row)
        c6 += x * spread(column, i6 * a_row)
        c7 += x * spread(column, last * a_row)
    sums = c0, c1, c2, c3, c4, c5, c6, c7
    for i in range(rows):
        store_first(c[0], i * c[1], width, sums[i] + load_first(c[0], i * c[1], width) if add else sums[i])


@routine
def multiply(
    a: Floats, a_row: int, a_step: int, b: Rows, b_step: int, depth: int, c: Rows, rows: int, width: int, add: bool
) -> None:
    """c = a @ b, or c += that. a[i, k] is at i × a_row + k × a_step, and b's panel from column j at j × b_step."""
    for i in range(0, rows, ROWS):
        for j in range(0, width, LANES):
            left, panel, corner = a + i * a_row, (b[0] + j * b_step, b[1]), (c[0] + (i * c[1] + j), c[1])
            for n in range(ROWS):
                prefetch((corner[0],), n * c[1], LANES)
            if rows - i >= ROWS and width - j >= LANES:  # Constants make this one quicker.
                _tile(left, a_row, a_step, panel, depth, corner, ROWS, LANES, add)
            else:
                _tile(left, a_row, a_step, panel, depth, corner, min(ROWS, rows - i), width - j, add)


@Kernel
def _blocked(part: int, begin: int, end: int, arguments: Arguments) -> None:
    """A task is LANES rows of WIDTH columns. Tasks go down the rows first, so that they share their blocks."""
    a, b, c, scratch, a_is_transposed, b_is_transposed, add, M, K, N = arguments[0]
    block = scratch + part * DEPTH * (WIDTH + LANES)
    own, strips = block + DEPTH * WIDTH, (M + LANES - 1) // LANES
    for column in range(begin // strips, (end - 1) // strips + 1):
        left, width = column * WIDTH, min(WIDTH, N - column * WIDTH)
        top, bottom = max(begin - column * strips, 0) * LANES, min((end - column * strips) * LANES, M)
        for k in range(0, K, DEPTH):
            depth, adds = min(DEPTH, K - k), add != 0 or k > 0
            for j in range(0, width, LANES):
                if b_is_transposed:
                    pack_transposed(block + j * DEPTH, (b + ((left + j) * K + k), K), depth, width - j)
                else:
                    pack(block + j * DEPTH, (b + (k * N + left + j), N), depth, width - j)
            for i in range(top, bottom, LANES):
                rows, result = min(LANES, M - i), (c + (i * N + left), N)
                if a_is_transposed:
                    pack(own, (a + (k * M + i), M), depth, rows)
                    multiply(own, 1, LANES, (block, LANES), DEPTH, depth, result, rows, width, adds)
                else:
                    multiply(a + (i * K + k), K, 1, (block, LANES), DEPTH, depth, result, rows, width, adds)


@Kernel
def _dots(part: int, begin: int, end: int, arguments: Arguments) -> None:
    """A few rows times a transposed b, as in generation, at the speed of memory. A task is a column of the result."""
    a, b, c, add, M, K, N = arguments[0]
    for j in range(begin, end):
        for i in range(M):
            products = load_first(c, i * N + j, add)
            for k in range(0, K, LANES):
                prefetch((b,), j * K + k + AHEAD, LANES)
                products += a[i * K + k] * b[j * K + k]
            store_first(c, i * N + j, 1, total(products))


@Kernel
def _unpacked(part: int, begin: int, end: int, arguments: Arguments) -> None:
    """The same with b as it lies. A task is LANES columns."""
    a, b, c, add, M, K, N = arguments[0]
    left, width = begin * LANES, (end - begin) * LANES
    multiply(a, K, 1, (b + left, N), 1, K, (c + left, N), M, width, add != 0)


@lru_cache(maxsize=4)
def _scratch(caller: int, threads: int) -> Tensor:
    """Memory that is used again and again stays in the processor's cache."""
    return torch.empty(threads, DEPTH, WIDTH + LANES, dtype=torch.float32, device="cpu")


def product(
    a: Tensor,
    b: Tensor,
    transpose_a: bool = False,
    transpose_b: bool = False,
    out: Tensor | None = None,
    add: bool = False,
) -> Tensor:
    """The product of two contiguous tensors, either one transposed. It is written to `out`, or added there.

    All of a tensor's axes but the last count its rows.
    """
    *outer, K = a.shape
    M, N = math.prod(outer), b.shape[-1]
    depth = b.numel() // N
    if transpose_a:
        outer, M, K = [K], K, M
    if transpose_b:
        depth, N = N, depth
    c = a.new_empty((*outer, N)) if out is None else out
    if depth != K or c.numel() != M * N:
        raise ValueError(f"These shapes do not belong together: {[(M, K), (depth, N), tuple(c.shape)]}.")
    if M <= FEW and transpose_b and not transpose_a and K % LANES == 0:
        _dots(N, M * K * N // 4, a, b, c, add, M, K, N)
    elif M <= FEW and not transpose_b and not transpose_a and N % LANES == 0:
        _unpacked(N // LANES, M * K * N // 4, a, b, c, add, M, K, N)
    else:
        tasks = (M + LANES - 1) // LANES * ((N + WIDTH - 1) // WIDTH)
        scratch = _scratch(threading.get_ident(), torch.get_num_threads())
        _blocked(tasks, M * K * N // LANES, a, b, c, scratch, int(transpose_a), int(transpose_b), add, M, K, N)
    return c
