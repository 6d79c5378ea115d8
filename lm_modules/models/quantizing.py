"""QLoRA: put a network's frozen matrices in NF4, quantise each as it is loaded, and read them from a state dict."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops import nf4
from ..ops.linear import Linear
from .conversion import Transform
from .layers.adapter import fold, is_gpt2_projection
from .layers.experts import Stack
from .layers.quantized import EARLIER_DOWN, EARLIER_UP, PACKED, NF4Linear, NF4Matrix
from .network import Network

NF4_NAMES = (PACKED, EARLIER_DOWN, EARLIER_UP)


def quantize_layers(network: Network, is_wanted: Callable[[str], bool], earlier_rank: int) -> None:
    """Replace the frozen projections and stacks in the blocks, by their names, with empty ones in NF4."""
    in_blocks = set(network.blocks.modules())
    for name, layer in list(network.named_modules()):
        # A subclass may compute more than a matmul.
        is_plain = type(layer) in (Linear, nn.Linear, Stack) or is_gpt2_projection(layer)
        if layer in in_blocks and is_plain and not layer.get_parameter("weight").requires_grad and is_wanted(name):
            layer_class = NF4Matrix if isinstance(layer, Stack) else NF4Linear
            network.set_submodule(name, layer_class(layer, earlier_rank))


def initial_value(
    layer: Any, name: str, matrix: Callable[[], Tensor], earlier: tuple[Tensor, Tensor, float] | None
) -> Tensor:
    """The first value of one tensor of an `NF4Matrix`.

    Args:
        layer: The `NF4Matrix`.
        name: The tensor's.
        matrix: Gives the values that the layer stands for.
        earlier: The A, B and scale of the earlier stages of LoRA that are merged into those values.
    """
    if not layer.earlier_rank:
        earlier = None
    if name.endswith(PACKED):
        if earlier is None:
            return nf4.quantize(matrix())
        down, up, scale = earlier
        return nf4.quantize(fold(down, up, -scale, layer.is_transposed, matrix()))
    stack, rank = layer.shape[:-2], layer.earlier_rank
    if earlier is None:
        shape = (rank, layer.in_features) if name.endswith(EARLIER_DOWN) else (layer.out_features, rank)
        return torch.zeros(*stack, *shape, device="cpu")
    down, up, scale = earlier
    spare = rank - up.shape[-1]
    return F.pad(down, (0, 0, 0, spare)) if name.endswith(EARLIER_DOWN) else F.pad(scale * up.float(), (0, spare))


def packed_shapes(module: nn.Module) -> dict[Tensor, torch.Size]:
    """For each parameter in NF4, the shape of the matrix that it holds."""
    return {layer.nf4: layer.shape for layer in module.modules() if isinstance(layer, NF4Matrix)}


def unpacked(network: Network, tensors: Mapping[str, Tensor]) -> dict[str, tuple[Tensor, Transform]]:
    """For each packed tensor's name, an empty tensor of the matrix's shape, and a transform that gives the values."""
    found = {}
    for name in tensors:
        if name.endswith(PACKED):
            owner = name.removesuffix(PACKED)
            layer: Any = network.get_submodule(owner)
            if tensors[name].shape != (nf4.packed_size(layer.shape),) or tensors[name].dtype != torch.uint8:
                raise TypeError(f"{name} is no matrix of {list(layer.shape)} in NF4")
            placeholder = torch.zeros((), device="cpu").expand(layer.shape)
            found[name] = placeholder, partial(_values, layer, tensors, owner)
    return found  # type: ignore[return-value]


def _values(layer: NF4Matrix, tensors: Mapping[str, Tensor], owner: str, _: Tensor) -> Tensor:
    values = nf4.dequantize(tensors[owner + PACKED], layer.shape, torch.float32)
    if owner + EARLIER_DOWN not in tensors:
        return values
    return fold(tensors[owner + EARLIER_DOWN], tensors[owner + EARLIER_UP], 1.0, layer.is_transposed, values)
