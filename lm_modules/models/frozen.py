"""Under mixed precision, keep frozen matrices in the type that the matmuls use.

Autocast would round each of them in every pass, and keep that copy for the backward pass. Rounding them once gives the
same results in a third of the memory. The exact values stay on the host, for the state dict and for afterwards.
"""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .layers.heads import Head, TiedHead
from .lora import holds_matrix
from .network import Network

COMPUTE_TYPES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}  # By Lightning's names for precisions.


def frozen_projections(network: Network) -> list[nn.Module]:
    """The frozen float32 layers whose weights only ever enter a matmul."""
    layers: list[nn.Module] = [layer for layer in network.blocks.modules() if holds_matrix(layer)]
    uses = sum(weight is network.head.weight for _, weight in network.named_parameters(remove_duplicate=False))
    if isinstance(network.head, Head) and not isinstance(network.head, TiedHead) and uses == 1:  # No embedding's too.
        layers.append(network.head)
    return list(filter(_is_frozen, layers))


def _is_frozen(layer: nn.Module) -> bool:
    weights = list(layer.parameters(recurse=False))
    return all(not weight.requires_grad and weight.dtype == torch.float32 for weight in weights)


class CastWeights:
    """Holds the frozen matrices of some networks in `dtype`, until `restore`.

    An embedding is read without rounding. So it is cast only if that loses nothing, as if it was published in `dtype`.

    Args:
        keep_exact: False forgets the exact values, and casts every embedding. That suits a model that is never saved.
    """

    def __init__(self, networks: Iterable[Network], dtype: torch.dtype, keep_exact: bool = True) -> None:
        self._dtype, self._keep_exact = dtype, keep_exact
        self._weights: list[nn.Parameter] = []
        self._exact: dict[nn.Parameter, tuple[Tensor, int]] = {}  # Where the cast lost something; with its checksum.
        self._hooks: list[Any] = []
        self._tied_heads: list[TiedHead] = []
        self._networks = list(networks)
        for network in self._networks:
            network.compute_type = dtype
            for layer in frozen_projections(network):
                self._cast(layer)
            for layer in network.children():
                is_embedding = type(layer) in (nn.Embedding, TiedHead) and _is_frozen(layer)
                if is_embedding and (self._holds(layer.weight) or not keep_exact):
                    self._cast(layer)
                    self._upcast_lookups(layer)

    def restore(self) -> None:
        """Give the weights their exact values in float32 again."""
        for hook in self._hooks:
            hook.remove()
        for network in self._networks:
            network.compute_type = None
        for head in self._tied_heads:
            head.upcasts = False
        for weight in self._weights:
            weight.data = self._best_value(weight).to(weight.device, torch.float32)

    def are_frozen(self) -> bool:
        """False once something, such as a callback for fine-tuning, has made one of the weights trainable."""
        return not any(weight.requires_grad for weight in self._weights)

    def _best_value(self, weight: nn.Parameter) -> Tensor:
        """The exact value, unless other code has written to the weight since."""
        exact, checksum = self._exact.get(weight, (None, 0))
        return exact if exact is not None and checksum == _checksum(weight) else weight.data

    def _holds(self, value: Any) -> bool:
        return not value.is_meta and torch.equal(value.to(self._dtype).to(value.dtype), value)

    def _remember(self, weight: nn.Parameter, value: Tensor) -> None:
        self._exact.pop(weight, None)
        if self._keep_exact and not value.is_meta and not self._holds(value):
            self._exact[weight] = value.detach().cpu(), _checksum(value.to(self._dtype))

    def _cast(self, layer: nn.Module) -> None:
        for weight in layer.parameters(recurse=False):
            self._remember(weight, weight.data)
            weight.data = weight.data.to(self._dtype)
            self._weights.append(weight)
        self._hooks.append(layer.register_state_dict_post_hook(partial(CastWeights._save_exact, self)))
        self._hooks.append(layer.register_load_state_dict_pre_hook(self._load_exact))

    def _upcast_lookups(self, layer: nn.Module) -> None:
        """The residual stream takes its type from the embedding."""
        if isinstance(layer, TiedHead):
            layer.upcasts = True
            self._tied_heads.append(layer)
        else:
            self._hooks.append(layer.register_forward_hook(upcast_output, prepend=True))

    def _save_exact(self, layer: nn.Module, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
        for name, weight in layer.named_parameters(recurse=False):
            if weight in self._exact:
                state_dict[prefix + name] = self._best_value(weight)

    def _load_exact(self, layer: nn.Module, state_dict: Mapping[str, Tensor], prefix: str, *_: Any) -> None:
        for name, weight in layer.named_parameters(recurse=False):
            if prefix + name in state_dict:
                self._remember(weight, state_dict[prefix + name])


def _checksum(values: Tensor) -> int:
    """Of a tensor in 16 bits. A sum of integers is the same on every device."""
    return int(values.detach().view(torch.int16).sum())


def upcast_output(layer: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    return output.float()
