"""What the sublayers of all versions are made of."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...ops.elementwise import HEAD_NORM_EPS, blend
from ...ops.linear import Linear

Memory = dict[str, Any]  # What one sublayer keeps between calls: its last input, and the recurrence's state.


def parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape))


def linear(n_in: int, n_out: int) -> Linear:
    return Linear(n_in, n_out, bias=False)


def swap_last(x: Tensor, memory: Memory) -> Tensor:
    """Return the input [B, C] that came before x [B, T, C], and remember x's own last one."""
    last = memory["x"] if "x" in memory else x.new_zeros(x.shape[0], x.shape[2])
    memory["x"] = x[:, -1].clone()  # A view would keep all of x alive.
    return last


def shift(x: Tensor, last: Tensor, *mixes: Tensor, offsets: Tensor | None = None) -> tuple[Tensor, ...]:
    """x + μ·(x′ − x) for each μ [1, 1, C], where x′ is the input one position earlier. Versions 6 and 7."""
    return blend(x, last, torch.cat(mixes).flatten(1), offsets)


def keep(x: Tensor, last: Tensor, *mixes: Tensor) -> tuple[Tensor, ...]:
    """μ·x + (1 − μ)·x′ for each μ. Versions 4 and 5."""
    return blend(x, last, 1 - torch.cat(mixes).flatten(1), None)


class HeadNorm(nn.GroupNorm):
    """`ln_x`, a norm over each head. It hands its weights to `output`, which fuses the norm with what follows."""

    def __init__(self, n_embd: int, head_size: int, output: Callable[..., Tensor]) -> None:
        super().__init__(n_embd // head_size, n_embd, eps=HEAD_NORM_EPS)
        self.output = output

    def forward(self, y: Tensor, gate: Tensor, *others: Tensor) -> Tensor:  # type: ignore[override]
        return self.output(y, gate, *others, self.weight, self.bias).flatten(2)
