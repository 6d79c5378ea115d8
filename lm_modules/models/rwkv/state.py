"""A tuned state: the matrix that each block starts a document from, and the file that holds those alone.

The file is RWKV-LM's and RWKV-Runner's: one tensor [head, value, key] a block, named as in the network.
"""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor, nn

from ...errors import UserError
from ..module import LanguageModel
from .network import RWKVNetwork


def is_state(name: str) -> bool:
    return name.endswith(".att.time_state")


def holds_only_state(tensors: Mapping[str, Tensor]) -> bool:
    return bool(tensors) and all(map(is_state, tensors))


def to_state_file(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """What a state file holds of a network's tensors, in the order of the blocks."""
    names = sorted(filter(is_state, tensors), key=lambda name: int(name.split(".")[1]))
    if not names:
        raise UserError("These weights hold no tuned RWKV state. Train one with --config state-tuning.yaml.")
    return {name: tensors[name].clone() for name in names}  # A view would bring all of its storage into the file.


def load_state(model: LanguageModel, tensors: Mapping[str, Tensor], origin: str | Path = "The state") -> None:
    """Have the model start every document from a state file's tensors, in place of any state that it has."""
    network = model.network
    if not isinstance(network, RWKVNetwork) or network.version == 4:
        kind = "RWKV-4" if isinstance(network, RWKVNetwork) else f"a {type(model).__name__}"
        raise UserError(f"Only RWKV-5, 6 and 7 start from a tuned state, and these weights are {kind}.")
    if other := next((name for name in tensors if not is_state(name)), None):
        raise UserError(f"{origin} is no RWKV state: it holds {other}. `export --format state` writes one.")

    mixes = {f"blocks.{i}.att.time_state": block.get_submodule("att") for i, block in enumerate(network.blocks)}
    shape = [model.settings["n_embd"] // network.head_size, network.head_size, network.head_size]
    faults = [f"it has no {name}" for name in mixes if name not in tensors]
    faults += [f"its {name} has no place" for name in tensors if name not in mixes]
    faults += [f"its {name} is {list(x.shape)}, not {shape}" for name, x in tensors.items() if list(x.shape) != shape]
    if faults:
        raise UserError(f"{origin} was tuned on another model: {faults[0]}.")
    for name, tensor in tensors.items():
        if not tensor.is_floating_point() or not tensor.float().isfinite().all():
            raise UserError(f"{origin} is damaged: its {name} does not hold finite floating-point numbers.")

    for name, mix in mixes.items():
        beside = mix.get_parameter("ln_x.weight")
        value = tensors[name].detach().float().to("cpu" if beside.is_meta else beside.device, copy=True)
        mix.time_state = nn.Parameter(value, beside.requires_grad or model.settings["state_tuning"])
    model.settings["time_state"] = True
