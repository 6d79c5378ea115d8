"""Numba kernels for the CPU."""

LANES = 32  # The floats in a kernel's vector. Rows must be a multiple of this long.
