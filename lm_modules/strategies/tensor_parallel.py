"""Tensor parallelism for LLaMA: each rank computes some of the heads and some of the feed-forward channels."""

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from ..errors import UserError
from ..models.module import LanguageModel
from ..models.network import Network

# Splitting the first projections by output and the last by input leaves one all-reduce a sublayer.
_BY_OUTPUT = ("att.query", "att.key", "att.value", "ffn.gate", "ffn.up")
_BY_INPUT = ("att.output", "ffn.down")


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
    return [block.get_parameter(f"{name}.weight") for block in network.blocks for name in _BY_OUTPUT + _BY_INPUT]


def split(block: nn.Module, mesh: DeviceMesh) -> None:
    """Keep this rank's part of a block whose weights are the same on all ranks."""
    from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, parallelize_module

    styles: dict[str, ParallelStyle] = {name: ColwiseParallel() for name in _BY_OUTPUT}
    styles |= {name: RowwiseParallel() for name in _BY_INPUT}
    parallelize_module(block, mesh, styles, src_data_rank=None)
