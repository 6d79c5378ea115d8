"""Matrices in NF4, the 4-bit type of QLoRA (Dettmers et al., 2023), on bitsandbytes.

A packed matrix is one flat tensor of bytes: the codes of each block of 64 values, as bitsandbytes makes them, and then
each block's scale in float32. So it is sharded and saved like any weight, and no cast to 16 bits can round a scale.
"""

import logging
import math
import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import UserError
from ..imports import hidden_package
from .linear import linear, matmul

BLOCK = 64
_CODE_BYTES, _SCALE_BYTES = BLOCK // 2, 4  # For each block.


def bitsandbytes(needed_for: str) -> Any:
    """The package, which is an extra. On some CPUs its import would fetch and run a kernel from the hub, unasked."""
    if sys.modules.get("bitsandbytes"):
        return sys.modules["bitsandbytes"]
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # It says that it lacks that kernel.
    try:
        with hidden_package("kernels"):
            import bitsandbytes
    except ImportError:
        raise UserError(f"{needed_for} needs bitsandbytes. Install it with: pip install bitsandbytes") from None
    return bitsandbytes


def packed_size(shape: Sequence[int]) -> int:
    return math.ceil(math.prod(shape) / BLOCK) * (_CODE_BYTES + _SCALE_BYTES)


def quantize(values: Tensor) -> Tensor:
    """The packed form of a tensor."""
    blocks = F.pad(values.detach().float().flatten(), (0, -values.numel() % BLOCK)).view(-1, BLOCK)
    codes, state = bitsandbytes("NF4").functional.quantize_4bit(blocks, blocksize=BLOCK, quant_type="nf4")
    return torch.cat((codes.flatten(), state.absmax.view(torch.uint8)))


@torch.library.custom_op("lm_modules::nf4_dequantize", mutates_args=())
def dequantize(packed: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """The values of a packed tensor of this shape."""
    blocks = len(packed) // (_CODE_BYTES + _SCALE_BYTES)
    codes, scales = packed.split((blocks * _CODE_BYTES, blocks * _SCALE_BYTES))
    if scales.storage_offset() % _SCALE_BYTES:  # A sharding engine may put it anywhere in a buffer.
        scales = scales.clone()
    functional = bitsandbytes("NF4").functional
    state = functional.QuantState(
        scales.view(torch.float32), torch.Size((blocks, BLOCK)), blocksize=BLOCK, quant_type="nf4", dtype=dtype
    )
    values = functional.dequantize_4bit(codes.view(-1, 1), state)
    return values.view(-1)[: math.prod(shape)].view(*shape)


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
