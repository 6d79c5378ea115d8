"""Start a model from a tuned state: the matrix that each block begins a document with.

A state file is RWKV-LM's and RWKV-Runner's: one tensor [head, value, key] a block, named as in the network.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from ...errors import UserError
from ..module import LanguageModel
from .config import RWKVConfig
from .convert import is_state
from .model import MultiHeadTimeMix


def load_state(model: LanguageModel, tensors: Mapping[str, Tensor], origin: str | Path = "The state") -> None:
    """Have the model start every document from a state file's tensors, in place of any state that it has."""
    config = model.config
    if not isinstance(config, RWKVConfig) or config.version == 4:
        kind = "RWKV-4" if isinstance(config, RWKVConfig) else f"a {type(model).__name__}"
        raise UserError(f"Only RWKV-5, 6 and 7 start from a tuned state, and these weights are {kind}.")
    for name in tensors:
        if not is_state(name):
            raise UserError(f"{origin} is no RWKV state: it holds {name}. `export --format state` writes one.")

    modules = model.network.named_modules()
    layers = {f"{name}.time_state": layer for name, layer in modules if isinstance(layer, MultiHeadTimeMix)}
    shape = [config.n_embd // config.head_size, config.head_size, config.head_size]
    faults = [f"it has no {name}" for name in layers if name not in tensors]
    faults += [f"its {name} has no place" for name in tensors if name not in layers]
    faults += [f"its {name} is {list(x.shape)}, not {shape}" for name, x in tensors.items() if list(x.shape) != shape]
    if faults:
        raise UserError(f"{origin} was tuned on another model: {faults[0]}.")
    for name, tensor in tensors.items():
        if not tensor.is_floating_point() or not tensor.float().isfinite().all():
            raise UserError(f"{origin} is damaged: its {name} does not hold finite floating-point numbers.")

    for name, layer in layers.items():
        neighbour = layer.get_parameter("ln_x.weight")
        device = "cpu" if neighbour.is_meta else neighbour.device
        value = tensors[name].detach().float().to(device, copy=True)
        layer.set_time_state(value, trainable=neighbour.requires_grad or config.state_tuning)
    model.config = replace(config, time_state=True)
