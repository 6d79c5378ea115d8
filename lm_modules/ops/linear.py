"""A linear layer that takes the faster of torch's two matrix libraries on a CPU.

torch sends float32 products to Intel's MKL, which leaves AVX-512 unused on AMD's processors. oneDNN, which torch
also carries, uses it. It cannot read a transposed input without a copy, so the weight's gradient stays with MKL.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from .cpu import takes


def _worth_it(rows: int, weights: int) -> bool:
    if rows == 1:  # As in generation. MKL leaves that to one thread.
        return weights >= 2**18
    return rows >= 128 and rows * weights >= 2**25


@functools.cache
def onednn_is_faster() -> bool:
    features = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    present = torch.backends.mkl.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    return bool(present and features.get("avx512_f") and features.get("sse4a"))  # Only AMD has SSE4a.


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` without a gradient. The op is private: it is the one that torch's compiler calls."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class _OneDNNLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return onednn_linear(x, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (needs_x, needs_weight, needs_bias) = ctx.saved_tensors, ctx.needs_input_grad
        rows = dy.reshape(-1, dy.shape[-1])
        return (
            onednn_linear(dy, weight.T) if needs_x else None,
            rows.T @ x.reshape(len(rows), -1) if needs_weight else None,
            rows.sum(0) if needs_bias else None,
        )


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        ordinary = takes(x, self.weight) and not torch.is_autocast_enabled("cpu")
        if ordinary and onednn_is_faster() and _worth_it(x.numel() // x.shape[-1], self.weight.numel()):
            return _OneDNNLinear.apply(x, self.weight, self.bias)
        return F.linear(x, self.weight, self.bias)
