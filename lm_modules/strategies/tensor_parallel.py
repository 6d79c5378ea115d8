"""Tensor parallelism for LLaMA: each rank computes some of the heads and some of the feed-forward channels."""

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from ..errors import UserError
from ..models.module import LanguageModel
from ..models.network import Network

# Splitting the first projections by output and the last by input leaves one all-reduce a sublayer.
_BY_OUTPUT = ("att.query", "att.key", "att.value", "ffn.gate", "ffn.up")
_BY_INPUT = ("att.output", "ffn.down")
_OVER_HEADS = ("att.query_norm", "att.key_norm")  # Of [batch, time, heads, head size].


def check(model: LanguageModel, size: int) -> None:
    """Refuse a model that cannot be split over `size` ranks."""
    if model.architecture != "llama":
        raise UserError(f"Tensor parallelism is for LLaMA, not {type(model).__name__}. Use --trainer.strategy fsdp.")
    if model.settings["lora_rank"]:
        raise UserError("Tensor parallelism does not split LoRA adapters. Use --trainer.strategy fsdp.")
    for name in ("n_kv_head", "n_ffn"):
        if model.settings[name] % size:
            raise UserError(
                f"{name} ({model.settings[name]}) cannot be split evenly over {size} tensor-parallel ranks. "
                "Use a number of ranks that divides it, or --trainer.strategy fsdp."
            )


def weights(network: Network) -> list[nn.Parameter]:
    """The weights that `split` divides. The norms, embedding and head stay whole within a group."""
    layers = (block.get_submodule(name) for block in network.blocks for name in _BY_OUTPUT + _BY_INPUT)
    return [weight for layer in layers for weight in layer.parameters()]


def split(block: nn.Module, mesh: DeviceMesh) -> None:
    """Keep this rank's part of a block whose weights are the same on all ranks."""
    from torch.distributed.tensor import parallel

    styles: dict[str, parallel.ParallelStyle] = {name: parallel.ColwiseParallel() for name in _BY_OUTPUT}
    styles |= {name: parallel.RowwiseParallel() for name in _BY_INPUT}
    for name in filter(dict(block.named_modules()).__contains__, _OVER_HEADS):
        # Each rank holds the whole weight and sees its own heads, so the ranks' gradients have to be added up.
        styles[name] = parallel.SequenceParallel(sequence_dim=2, use_local_output=True)
    parallel.parallelize_module(block, mesh, styles, src_data_rank=None)
