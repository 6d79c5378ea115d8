"""Variable-length FlashAttention on CUDA: packed documents and sliding windows, without a mask."""

import inspect
import operator
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from . import cuda
from .attention import naive_attention
from .numerics import Comparison, check_kernel, is_fake

_HEAD_MULTIPLE, _LARGEST_HEAD = 8, 256
# Before torch had this argument, it took grouped heads unasked.
_GQA: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


def varlen_attention(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, max_seqlen: int, window: int | None
) -> Tensor:
    """Causal attention within each document, from q [B, T, H, N] to k and v [B, T, key heads, N], in v's type.

    Args:
        cu_seqlens: The offsets [D + 1] of D documents in the batch read row after row, as int32 on the device.
        max_seqlen: No document has more tokens.
        window: A token sees at most so many, with itself.
    """
    query, key, value = (x.to(v.dtype).flatten(0, 1) for x in (q, k, v))
    before = -1 if window is None else window - 1
    y: Any = varlen_attn(
        query, key, value, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, window_size=(before, 0), **_GQA
    )
    return y.view(q.shape)


def naive_varlen_attention(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, window: int | None) -> Tensor:
    """`varlen_attention`, one document at a time."""
    lengths = cu_seqlens.diff().tolist()
    documents = zip(*(x.flatten(0, 1)[None].split(lengths, 1) for x in (q, k, v)), strict=True)
    return torch.cat([naive_attention(q_d, k_d, v_d, window) for q_d, k_d, v_d in documents], 1).view(q.shape)


def varlen_is_usable(q: Tensor, v: Tensor) -> bool:
    """Whether the card has the kernel for such heads, and it gives the naive results. If it fails, this warns once."""
    heads, kv_heads, size = map(operator.index, (q.shape[2], *v.shape[2:]))  # Constants for `torch.compile`.
    if not v.is_cuda or v.dtype.itemsize != 2 or size % _HEAD_MULTIPLE or size > _LARGEST_HEAD:
        return False
    if not cuda.is_ampere_or_later(v.device):
        return False
    return is_fake(v) or _check_untraced(v.device, v.dtype, heads // kv_heads, size)


@torch.compiler.assume_constant_result
def _check_untraced(device: torch.device, dtype: torch.dtype, group: int, size: int) -> bool:
    return _check(device, dtype, group, size)


@cache
def _check(device: torch.device, dtype: torch.dtype, group: int, size: int) -> bool:
    compare = partial(_compare_with_naive, device, dtype, group, size)
    return check_kernel("Variable-length attention", "torch", dtype, compare)


def _compare_with_naive(device: torch.device, dtype: torch.dtype, group: int, size: int) -> Comparison:
    """Outputs and gradients, with a window and without. The longest document spans two of the kernel's tiles."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(2, 150, 2 * heads, size) for heads in (group, 1, 1, group)]
    *inputs, dy = (torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes)
    cu_seqlens = torch.tensor([0, 1, 20, 150, 300], dtype=torch.int32, device=device)

    def results(function: Callable[..., Tensor], dtype: torch.dtype, *rest: Any) -> list[Tensor]:
        leaves = [x.to(dtype, copy=True).requires_grad_() for x in inputs]
        y = function(*leaves, cu_seqlens, *rest)
        return [y, *torch.autograd.grad(y, leaves, dy.to(dtype))]

    found, wanted = [], []
    for window in None, 7:
        found += results(varlen_attention, dtype, 150, window)
        wanted += results(naive_varlen_attention, torch.float64, window)
    return found, wanted
