"""Matmuls in float32, for AMD processors. `decoding_linear` also suits those without AVX-512.

The unit of work is a tile: TILE_ROWS rows of the result, one vector wide, which stay in registers while they are
summed. A tile reads `a` one number at a time, so with any strides, and `b` one vector at a time. `b` is first packed
into panels, each one vector wide, of which a block stays in the L2 cache.

oneDNN, which torch ships, is as fast in the forward pass. But torch gives it only a contiguous `a`, so a weight's
gradient needs a transposed copy, and it cannot add to an existing result, as the fused loss does.
"""

import math
import threading
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import LANES, fast_apply
from .launch import Arguments, Kernel, per_thread, shape_error
from .simd import (
    Matrix,
    Pointer,
    inline,
    load_first,
    load_transposed,
    noinline,
    prefetch,
    splat,
    store_first,
    sum_lanes,
    zero,
)

TILE_ROWS = 8  # AVX2 has registers for only 2.
BLOCK_DEPTH, BLOCK_WIDTH = 256, 512
FEW_ROWS = 4  # So few rows do not repay the packing.
DOT_COLUMNS = 16  # Rows of `b` that stay in the L1 cache, while all rows of `a` pass.
PREFETCH_AHEAD = 2048  # Elements, where `b` is read just once.


@inline
def _tile(
    a: Pointer, a_row: int, a_column: int, b: Matrix, depth: int, c: Matrix, rows: int, width: int, add: bool
) -> None:
    """`tiled_matmul` for up to TILE_ROWS rows and LANES columns."""
    last = rows - 1  # A row that is missing reads the last one, and is not stored.
    i1, i2, i3, i4, i5, i6 = min(1, last), min(2, last), min(3, last), min(4, last), min(5, last), min(6, last)
    c0 = c1 = c2 = c3 = c4 = c5 = c6 = c7 = zero()
    for k in range(depth):
        x, column = b[0][k * b[1]], a + k * a_column
        c0 += x * splat(column, 0)
        c1 += x * splat(column, i1 * a_row)
        c2 += x * splat(column, i2 * a_row)
        c3 += x * splat(column, i3 * a_row)
        c4 += x * splat(column, i4 * a_row)
        c5 += x * splat(column, i5 * a_row)
        c6 += x * splat(column, i6 * a_row)
        c7 += x * splat(column, last * a_row)
    sums = c0, c1, c2, c3, c4, c5, c6, c7
    target, stride = c
    for i in range(rows):
        if add:
            store_first(target, i * stride, width, sums[i] + load_first(target, i * stride, width))
        else:
            store_first(target, i * stride, width, sums[i])


@noinline
def tiled_matmul(
    a: Pointer, a_row: int, a_column: int, b: Matrix, depth: int, c: Matrix, rows: int, width: int, add: bool
) -> None:
    """c [rows, width] = a [rows, depth] @ b [depth, width], or c += that. `a_row` and `a_column` are a's strides.

    A `b` whose rows are one vector apart is a series of panels, [BLOCK_DEPTH, LANES] each.
    """
    b_column = BLOCK_DEPTH if b[1] == LANES else 1
    for i in range(0, rows, TILE_ROWS):
        for j in range(0, width, LANES):
            a_tile, b_tile, c_tile = a + i * a_row, (b[0] + j * b_column, b[1]), (c[0] + (i * c[1] + j), c[1])
            for n in range(TILE_ROWS):
                prefetch((c_tile[0],), n * c[1], LANES)
            if rows - i >= TILE_ROWS and width - j >= LANES:  # With constant sizes, LLVM makes a faster tile.
                _tile(a_tile, a_row, a_column, b_tile, depth, c_tile, TILE_ROWS, LANES, add)
            else:
                _tile(a_tile, a_row, a_column, b_tile, depth, c_tile, min(TILE_ROWS, rows - i), width - j, add)


@inline
def _load_panel(panel: Pointer, source: Matrix, depth: int, width: int) -> None:
    """Copy `source` [depth, width] into `panel` [depth, LANES]. Lanes from `width` on are zeros."""
    start, stride = source
    for k in range(depth):
        panel[k * LANES] = load_first(start, k * stride, width)


@Kernel
def _blocked(thread: int, begin: int, end: int, arguments: Arguments) -> None:
    """A task is LANES rows of BLOCK_WIDTH columns. Tasks go down the rows first, so that they share their blocks."""
    a, b, c, scratch, a_is_transposed, b_is_transposed, add, M, K, N = arguments[0]
    block = scratch + thread * BLOCK_DEPTH * (BLOCK_WIDTH + LANES)
    a_panel, strips = block + BLOCK_DEPTH * BLOCK_WIDTH, (M + LANES - 1) // LANES
    for column in range(begin // strips, (end - 1) // strips + 1):
        left, width = column * BLOCK_WIDTH, min(BLOCK_WIDTH, N - column * BLOCK_WIDTH)
        top, bottom = max(begin - column * strips, 0) * LANES, min((end - column * strips) * LANES, M)
        for k in range(0, K, BLOCK_DEPTH):
            depth, adds = min(BLOCK_DEPTH, K - k), add != 0 or k > 0
            for j in range(0, width, LANES):
                if b_is_transposed:
                    load_transposed(block + j * BLOCK_DEPTH, (b + ((left + j) * K + k), K), depth, width - j)
                else:
                    _load_panel(block + j * BLOCK_DEPTH, (b + (k * N + left + j), N), depth, width - j)
            for i in range(top, bottom, LANES):
                rows, result = min(LANES, M - i), (c + (i * N + left), N)
                if a_is_transposed:
                    _load_panel(a_panel, (a + (k * M + i), M), depth, rows)
                    tiled_matmul(a_panel, 1, LANES, (block, LANES), depth, result, rows, width, adds)
                else:
                    tiled_matmul(a + (i * K + k), K, 1, (block, LANES), depth, result, rows, width, adds)


@Kernel
def _dot_products(thread: int, begin: int, end: int, arguments: Arguments) -> None:
    """A few rows times a transposed `b`, as in decoding, at the speed of memory. A task is a column of the result."""
    a, b, c, add, M, K, N = arguments[0]
    for j in range(begin, end):
        for i in range(M):
            products = load_first(c, i * N + j, add)
            for k in range(0, K, LANES):
                prefetch((b,), j * K + k + PREFETCH_AHEAD, LANES)
                products += a[i * K + k] * b[j * K + k]
            store_first(c, i * N + j, 1, sum_lanes(products))


@Kernel
def _batched_dot_products(thread: int, begin: int, end: int, arguments: Arguments) -> None:
    """`_dot_products` for a batch. Three rows share each load of `b`, which takes all the registers of AVX2."""
    a, b, c, M, K, N = arguments[0]
    share = K // ((M + 2) // 3) + 1  # Of the next columns, so much is fetched beside each three products.
    for first in range(begin, end, DOT_COLUMNS):
        ahead = (first + DOT_COLUMNS) * K
        for i in range(0, M, 3):
            i1, i2 = min(i + 1, M - 1), min(i + 2, M - 1)  # A row that is missing is the last one again.
            a0, a1, a2 = a + i * K, a + i1 * K, a + i2 * K
            for j in range(first, min(first + DOT_COLUMNS, end)):
                prefetch((b,), ahead, share)
                ahead += share
                c0 = c1 = c2 = zero()
                for k in range(0, K, LANES):
                    x = b[j * K + k]
                    c0 += x * a0[k]
                    c1 += x * a1[k]
                    c2 += x * a2[k]
                store_first(c, i * N + j, 1, sum_lanes(c0))
                store_first(c, i1 * N + j, 1, sum_lanes(c1))
                store_first(c, i2 * N + j, 1, sum_lanes(c2))


def decoding_linear(x: Tensor, weight: Tensor) -> Tensor:
    """`F.linear` without a gradient, for contiguous tensors whose width is a multiple of LANES."""
    N, K = weight.shape
    if x.shape[-1] != K or K % LANES:
        raise shape_error(x, weight)
    M, y = x.numel() // K, x.new_empty((*x.shape[:-1], N))
    if M <= FEW_ROWS:
        _dot_products(N, M * K * N // 4, x, weight, y, False, M, K, N)
    else:
        _batched_dot_products(N, M * K * N // 4, x, weight, y, M, K, N)
    return y


@Kernel
def _unpacked(thread: int, begin: int, end: int, arguments: Arguments) -> None:
    """A few rows times a `b` that is not transposed, and is read in place. A task is LANES columns."""
    a, b, c, add, M, K, N = arguments[0]
    left, width = begin * LANES, (end - begin) * LANES
    tiled_matmul(a, K, 1, (b + left, N), K, (c + left, N), M, width, add != 0)


@Kernel
def _stacked(thread: int, begin: int, end: int, arguments: Arguments) -> None:
    """y[j] = x[:, j] @ w[j], for x [M, J, K], w [J, K, N] and y [J, M, N]. A task is LANES rows."""
    x, w, y, M, J, K, N = arguments[0]
    top, rows = begin * LANES, min(end * LANES, M) - begin * LANES
    for j in range(J):
        tiled_matmul(x + (top * J + j) * K, J * K, 1, (w + j * K * N, N), K, (y + (j * M + top) * N, N), rows, N, False)


@Kernel
def _stacked_backward(thread: int, begin: int, end: int, arguments: Arguments) -> None:
    """Takes w transposed, [J, N, K]. `dw` is [threads, J, K, N], so that each thread adds to its own."""
    x, w_t, dy, dx, dw, M, J, K, N = arguments[0]
    for top in range(begin * LANES, min(end * LANES, M), LANES):
        rows = min(LANES, M - top)
        for j in range(J):
            at, given = (top * J + j) * K, dy + (j * M + top) * N
            tiled_matmul(given, N, 1, (w_t + j * N * K, K), N, (dx + at, J * K), rows, K, False)
            tiled_matmul(x + at, 1, J * K, (given, N), rows, (dw + (thread * J + j) * K * N, N), K, N, True)


class _StackedMatmul(torch.autograd.Function):
    """`ops.linear.stacked_matmul`, in one launch each way. K and N are multiples of LANES."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor) -> Tensor:
        (M, J, K), N = x.shape, weights.shape[2]
        if weights.shape != (J, K, N):
            raise shape_error(x, weights)
        x, y = x.contiguous(), x.new_empty(J, M, N)
        _stacked(math.ceil(M / LANES), y.numel(), x, weights, y, M, J, K, N)
        ctx.save_for_backward(x, weights)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        x, weights = ctx.saved_tensors
        dx, dweights = torch.empty_like(x), per_thread(x, *weights.shape).zero_()
        tensors = x, weights.mT.contiguous(), dy.contiguous(), dx, dweights
        _stacked_backward(math.ceil(len(x) / LANES), dy.numel(), *tensors, len(x), *weights.shape)
        return dx, dweights.sum(0)


stacked_matmul = fast_apply(_StackedMatmul)


@lru_cache(maxsize=4)
def _scratch(calling_thread: int, threads: int) -> Tensor:
    """Room for each thread's block and panel. It is kept between calls, so that it stays in the processor's cache."""
    return torch.empty(threads, BLOCK_DEPTH, BLOCK_WIDTH + LANES, dtype=torch.float32, device="cpu")


def matmul(
    a: Tensor,
    b: Tensor,
    transpose_a: bool = False,
    transpose_b: bool = False,
    out: Tensor | None = None,
    add: bool = False,
) -> Tensor:
    """`a @ b` for contiguous tensors, either one transposed. The result is written to `out`, or added to it.

    All of a tensor's axes but the last count as its rows.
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
        raise shape_error(a, b, c)
    has_few_rows = M <= FEW_ROWS and not transpose_a
    if has_few_rows and transpose_b and K % LANES == 0:
        _dot_products(N, M * K * N // 4, a, b, c, add, M, K, N)
    elif has_few_rows and not transpose_b and N % LANES == 0:
        _unpacked(N // LANES, M * K * N // 4, a, b, c, add, M, K, N)
    else:
        tasks = math.ceil(M / LANES) * math.ceil(N / BLOCK_WIDTH)
        scratch = _scratch(threading.get_ident(), torch.get_num_threads())
        _blocked(tasks, M * K * N // LANES, a, b, c, scratch, transpose_a, transpose_b, add, M, K, N)
    return c
