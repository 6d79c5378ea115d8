"""Frozen layers whose matrix is held in NF4."""

import torch
from torch import Tensor, nn

from ...ops import nf4
from ...ops.cuda import compute_type
from .adapter import is_transposed

# The ends of the tensors' names.
PACKED, EARLIER_DOWN, EARLIER_UP = ".nf4", ".earlier_A", ".earlier_B"


def _frozen(*shape: int, dtype: torch.dtype | None = None) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=dtype), requires_grad=False)


class NF4Matrix(nn.Module):
    """Takes the place of a layer's `weight`, which may be a stack of matrices. Calling it gives the values.

    Args:
        layer: The layer, of which only the shape is read.
        earlier_rank: If not 0, earlier stages of LoRA lie beside the matrix as a frozen product of this rank. Merged
            into it, they would be rounded away.
    """

    def __init__(self, layer: nn.Module, earlier_rank: int) -> None:
        super().__init__()
        self.shape = layer.get_parameter("weight").shape
        self.is_transposed = is_transposed(layer)
        *stack, outputs, inputs = self.shape
        if self.is_transposed:
            outputs, inputs = inputs, outputs
        self.out_features, self.in_features = outputs, inputs
        self.earlier_rank = earlier_rank
        self.nf4 = _frozen(nf4.packed_size(self.shape), dtype=torch.uint8)
        self.earlier_A = _frozen(*stack, earlier_rank, inputs) if earlier_rank else None
        self.earlier_B = _frozen(*stack, outputs, earlier_rank) if earlier_rank else None

    @property
    def weight(self) -> Tensor:
        values = nf4.dequantize(self.nf4, self.shape, compute_type(self.nf4.device, torch.float32))
        if self.earlier_A is None or self.earlier_B is None:
            return values
        change = self.earlier_B @ self.earlier_A
        return values + (change.mT if self.is_transposed else change)

    def forward(self) -> Tensor:
        return self.weight


class NF4Linear(NF4Matrix):
    """Takes the place of a projection."""

    def __init__(self, layer: nn.Module, earlier_rank: int) -> None:
        super().__init__(layer, earlier_rank)
        self.bias: nn.Parameter | None = layer.bias  # type: ignore[assignment]

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        x = x.to(compute_type(x.device, x.dtype))
        y = nf4.nf4_matmul(x, self.nf4, self.shape, not self.is_transposed)
        if self.earlier_A is not None and self.earlier_B is not None:
            y = y + x @ self.earlier_A.T @ self.earlier_B.T
        return y if self.bias is None else y + self.bias.to(y.dtype)
