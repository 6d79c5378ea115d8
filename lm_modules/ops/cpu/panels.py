"""Copies between a matrix and a panel: some of its columns, or of its rows transposed, as one vector after another."""

from . import LANES
from .simd import Floats, helper, load_first, routine, transpose

Rows = tuple[Floats, int]  # A matrix's first element, and the distance between its rows.


@helper
def pack(panel: Floats, source: Rows, depth: int, width: int) -> None:
    """Copy `depth` rows of `width` columns, and fill the panel up with zeros."""
    for k in range(depth):
        panel[k * LANES] = load_first(source[0], k * source[1], width)


@routine
def pack_transposed(panel: Floats, source: Rows, depth: int, width: int) -> None:
    """The same from `width` rows of `depth` columns. It writes whole squares of LANES vectors."""
    for k in range(0, depth, LANES):
        for i in range(LANES):
            panel[(k + i) * LANES] = load_first(source[0], i * source[1] + k, depth - k if i < width else 0)
        transpose(panel + k * LANES)


@routine
def unpack_transposed(target: Rows, panel: Floats, depth: int, width: int) -> None:
    """The way back, for a `depth` of whole vectors. It spoils the panel."""
    for k in range(0, depth, LANES):
        transpose(panel + k * LANES)
        for i in range(width):
            target[0][i * target[1] + k] = panel[(k + i) * LANES]
