"""The bytes that a model's training state takes on each device, from shapes alone."""

from ..models.module import LanguageModel
from ..models.network import whole_shape
from . import deepspeed_config, tensor_parallel
from .layout import Layout


def bytes_per_device(model: LanguageModel, layout: Layout) -> dict[str, int]:
    """Count what stays on a device between steps. Activations, buckets and the block at hand come on top."""
    network = model.network
    split = set(tensor_parallel.weights(network)) if layout.tensor_parallel_size > 1 else set()
    with_muon = set(network.blocks.parameters()) if model.settings["optimizer"] == "muon" else set()
    weights = gradients = moments = 0.0
    for name, parameter in network.named_parameters():
        shape = whole_shape(parameter)
        count = shape.numel() / (layout.tensor_parallel_size if parameter in split else 1)
        weights += count
        if parameter.requires_grad:
            gradients += count
            moments += count * (1 if parameter in with_muon and len(shape) == 2 and network.decays(name, shape) else 2)

    ranks = layout.data_parallel_size
    if layout.deepspeed is None:
        width = {"bf16-true": 2, "16-true": 2, "64-true": 8}.get(layout.precision, 4)
        share = width / (ranks if layout.engine == "fsdp" else 1)
        sizes = {"weights": weights * share, "gradients": gradients * share, "optimizer": moments * share}
    else:
        # DeepSpeed casts the weights themselves, and its optimiser holds a float32 copy of those that it trains.
        width, stage = 4 if layout.precision == "32-true" else 2, deepspeed_config.stage_of(layout.deepspeed)
        sizes = {
            "weights": weights * width / (ranks if stage == 3 else 1),
            "gradients": gradients * width / (ranks if stage >= 2 else 1),
            "optimizer": (gradients + moments) * 4 / ranks,
        }
        if layout.device_type != "cpu":
            moved = deepspeed_config.offloaded(layout.deepspeed)
            sizes |= dict.fromkeys(moved + ["gradients"] * ("optimizer" in moved and stage >= 2), 0)
    return {name: round(size) for name, size in sizes.items()}
