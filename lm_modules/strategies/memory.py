"""The bytes that a model's training state takes on each device, from shapes alone."""

import torch
from torch import nn

from ..models.module import LanguageModel
from ..models.network import whole_shape
from . import deepspeed_config, tensor_parallel
from .layout import Layout

# The numbers that each of torch's optimisers keeps for a weight, where that is not Adam's two.
_MOMENTS = {"Adafactor": 0, "Adagrad": 1, "ASGD": 1, "Muon": 1, "RMSprop": 1, "SGD": 0}


def bytes_per_device(model: LanguageModel, layout: Layout) -> dict[str, int]:
    """Count what stays on a device between steps. Activations, buckets and the block at hand come on top."""
    split = set(tensor_parallel.weights(model.network)) if layout.tensor_parallel_size > 1 else set()
    in_networks = {weight for network, _ in model.networks() for weight in network.parameters()}
    moments, ranks = _moments(model), layout.data_parallel_size
    stage = deepspeed_config.stage_of(layout.deepspeed)
    if stage:  # DeepSpeed casts the weights themselves.
        usual = 4 if layout.precision == "32-true" else 2
    else:
        usual = {"bf16-true": 2, "16-true": 2, "64-true": 8}.get(layout.precision, 4)

    weights = gradients = optimizer = 0.0
    for weight in model.parameters():
        count = whole_shape(weight).numel() / (layout.tensor_parallel_size if weight in split else 1)
        if layout.engine == "fsdp" and weight in in_networks:
            count /= ranks
        width = 2 if weight.dtype == torch.bfloat16 else usual
        weights += count * width / (ranks if stage == 3 and weight in in_networks else 1)
        if weight.requires_grad:
            gradients += count * width / (ranks if stage >= 2 else 1)
            # DeepSpeed's optimiser also holds a float32 copy of the weights that it trains.
            optimizer += count * ((1 + moments[weight]) * 4 / ranks if stage else moments[weight] * width)

    sizes = {"weights": weights, "gradients": gradients, "optimizer": optimizer}
    if layout.deepspeed is not None and layout.device_type != "cpu":
        moved = deepspeed_config.offloaded(layout.deepspeed)
        sizes |= dict.fromkeys(moved + ["gradients"] * ("optimizer" in moved and stage >= 2), 0)
    return {name: round(size) for name, size in sizes.items()}


def _moments(model: LanguageModel) -> dict[nn.Parameter, int]:
    choice, network = model.settings["optimizer"], model.network
    if not isinstance(choice, str):
        extras = sum(bool(choice["init_args"].get(key)) for key in ("momentum", "centered", "amsgrad"))
        return dict.fromkeys(model.parameters(), _MOMENTS.get(choice["class_path"].rpartition(".")[2], 2) + extras)
    moments = dict.fromkeys(model.parameters(), 2)
    for name, weight in network.blocks.named_parameters("blocks") if choice == "muon" else ():
        if len(shape := whole_shape(weight)) == 2 and network.decays(name, shape):
            moments[weight] = 1
    return moments
