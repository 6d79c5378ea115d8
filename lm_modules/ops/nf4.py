"""Matrices in NF4, the 4-bit type of QLoRA (Dettmers et al., 2023), on bitsandbytes.

A packed matrix is one flat tensor of bytes: the codes of each block of 64 values, as bitsandbytes makes them, and then
each block's scale in float32. So it is sharded and saved like any weight, and no cast to 16 bits can round a scale.
"""

import logging
import math
import sys
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import UserError
from ..imports import hidden_package
from .linear import linear, matmul
from .numerics import Comparison, check_kernel

BLOCK = 64
_CODE_BYTES, _SCALE_BYTES = BLOCK // 2, 4  # For each block.
# Quantiles of the normal distribution, from the paper.
LEVELS = (
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
)


def require_bitsandbytes(needed_for: str) -> None:
    if find_spec("bitsandbytes") is None:
        raise UserError(f"{needed_for} needs bitsandbytes. Install it with: pip install bitsandbytes")


def import_bitsandbytes() -> Any:
    """The package. On some CPUs, a plain import would fetch a kernel from the hub and run it."""
    if not sys.modules.get("bitsandbytes"):
        logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # It says that it lacks that kernel.
        with hidden_package("kernels"):
            import_module("bitsandbytes")
    return sys.modules["bitsandbytes"]


def packed_size(shape: Sequence[int]) -> int:
    return math.ceil(math.prod(shape) / BLOCK) * (_CODE_BYTES + _SCALE_BYTES)


def quantize(values: Tensor) -> Tensor:
    """The packed form of a tensor."""
    blocks = F.pad(values.detach().float().flatten(), (0, -values.numel() % BLOCK)).view(-1, BLOCK)
    codes, scales = (_encode if _is_usable(values.device) else naive_encode)(blocks)
    return torch.cat((codes.flatten(), scales.view(torch.uint8)))


@torch.library.custom_op("lm_modules::nf4_dequantize", mutates_args=())
def dequantize(packed: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """The values of a packed tensor of this shape."""
    count = len(packed) // (_CODE_BYTES + _SCALE_BYTES)
    codes, scales = packed.split((count * _CODE_BYTES, count * _SCALE_BYTES))
    if scales.storage_offset() % _SCALE_BYTES:  # A sharding engine may put it anywhere in a buffer.
        scales = scales.clone()
    blocks = (_decode if _is_usable(packed.device) else naive_decode)(codes, scales.view(torch.float32), dtype)
    return blocks.view(-1)[: math.prod(shape)].view(*shape)


def naive_encode(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """The codes, two to a byte, and the scales. A code names the level nearest to a value over its block's largest."""
    levels, scales = blocks.new_tensor(LEVELS), blocks.abs().amax(1)
    nearest = torch.bucketize(blocks * (1 / scales.clamp(min=1e-38))[:, None], (levels[1:] + levels[:-1]) / 2).byte()
    return nearest[:, ::2] * 16 + nearest[:, 1::2], scales


def naive_decode(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    nearest = torch.stack((codes // 16, codes % 16), -1).view(-1, BLOCK)
    return (scales.new_tensor(LEVELS)[nearest.int()] * scales[:, None]).to(dtype)


def _encode(blocks: Tensor) -> tuple[Tensor, Tensor]:
    codes, state = import_bitsandbytes().functional.quantize_4bit(blocks, blocksize=BLOCK, quant_type="nf4")
    return codes, state.absmax


def _decode(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    functional = import_bitsandbytes().functional
    state = functional.QuantState(scales, (len(scales), BLOCK), blocksize=BLOCK, quant_type="nf4", dtype=dtype)
    return functional.dequantize_4bit(codes.view(-1, 1), state)


@cache
def _is_usable(device: torch.device) -> bool:
    """Whether bitsandbytes' kernels give the naive results. Some builds of torch have none, and then this warns."""

    def compare() -> Comparison:
        blocks = torch.randn(8, BLOCK, generator=torch.Generator().manual_seed(0), dtype=torch.float32).to(device)
        return [_decode(*_encode(blocks), torch.float32)], [naive_decode(*naive_encode(blocks), torch.float32)]

    return check_kernel("bitsandbytes' NF4 kernel", "bitsandbytes", torch.float32, compare)


@torch.library.custom_op("lm_modules::nf4_matmul", mutates_args=())
def nf4_matmul(x: Tensor, packed: Tensor, shape: Sequence[int], transpose: bool) -> Tensor:
    """x times a packed matrix or its transpose, in the type of x.

    The backward pass unpacks the matrix again. It is one op so that `torch.compile` cannot keep the values instead.
    """
    with torch.autocast(x.device.type, enabled=False), torch.no_grad():
        matrix = dequantize(packed, shape, torch.float32 if x.dtype == torch.float64 else x.dtype).to(x.dtype)
        return linear(x, matrix) if transpose else matmul(x, matrix)


def _setup_context(ctx: Any, inputs: tuple[Tensor, Tensor, Sequence[int], bool], output: Tensor) -> None:
    _, packed, ctx.shape, ctx.transpose = inputs
    ctx.save_for_backward(packed)


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    return nf4_matmul(dy, ctx.saved_tensors[0], ctx.shape, not ctx.transpose), None, None, None


dequantize.register_fake(lambda packed, shape, dtype: packed.new_empty(shape, dtype=dtype))
nf4_matmul.register_fake(lambda x, _, shape, transpose: x.new_empty(*x.shape[:-1], shape[0 if transpose else 1]))
nf4_matmul.register_autograd(_backward, setup_context=_setup_context)
