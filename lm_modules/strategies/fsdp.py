"""FSDP2: each rank holds a part of every weight, gradient and optimiser state, and gathers a block at a time."""

import logging
import warnings
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from pytorch_lightning.strategies import ModelParallelStrategy
from torch import Tensor, nn
from torch.optim import Optimizer

from ..models.filling import fill
from ..models.module import LanguageModel
from . import checkpoints, cpu_heap, tensor_parallel
from .launcher import Launching


class FSDP(Launching, ModelParallelStrategy):
    """Shards a language model block by block. Its checkpoints resume on any number of ranks, and without FSDP.

    Args:
        tensor_parallel_size: For LLaMA, the number of ranks that split each block's matrices and share one batch.
            FSDP then shards across these groups.
        timeout: How long a rank waits for the others.
    """

    def __init__(self, tensor_parallel_size: int = 1, timeout: timedelta = timedelta(minutes=30)) -> None:
        super().__init__(tensor_parallel_size=tensor_parallel_size, timeout=timeout)
        self._split = tensor_parallel_size

    @classmethod
    def replacing(cls, stock: ModelParallelStrategy, tensor_parallel_size: int) -> "FSDP":
        """Stand in for Lightning's own strategy, which shards nothing by itself and then averages no gradient."""
        strategy = cls(tensor_parallel_size)
        strategy._timeout, strategy._process_group_backend = stock._timeout, stock.process_group_backend
        return strategy

    def setup_environment(self) -> None:
        self._data_parallel_size = self.num_nodes * self.num_processes // self._split
        super().setup_environment()
        if self.root_device.type == "cpu":
            cpu_heap.return_large_blocks()
        # DTensor advises flattening the mesh, for the sake of one scalar an update.
        logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)

    def place_model(self, model: LanguageModel) -> None:
        """Fill and shard one block after another, so that no rank ever holds the whole model."""
        from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

        network = model.network
        if isinstance(network, FSDPModule):
            return
        if self._split > 1:
            tensor_parallel.check(model, self._split)
        if model.architecture != "huggingface":
            # RWKV-7's blocks pass a view along, which would be unsafe only if a network then changed it in place.
            warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")
        # Under mixed precision the shards stay in float32 and are gathered in half. Autocast handles the inputs.
        half = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}.get(self.precision_plugin.precision)
        policy = MixedPrecisionPolicy(param_dtype=half, reduce_dtype=torch.float32, cast_forward_inputs=False)
        shard = partial(fully_shard, mesh=self.device_mesh["data_parallel"], mp_policy=policy)

        self._agree_on(network)
        prefixes = {module: f"{name}." for name, module in network.named_modules()}
        for block in network.blocks:
            self._fill(model, block, prefixes[block])
            if self._split > 1:
                tensor_parallel.split(block, self.device_mesh["tensor_parallel"])
            shard(block)
        self._fill(model, network, "")
        shard(network)

    def _agree_on(self, network: nn.Module) -> None:
        """Where a model was built with its weights, rank 0's count, as under DDP."""
        for parameter in network.parameters():
            if not parameter.is_meta:
                value = parameter.detach().to(self.root_device)
                dist.broadcast(value, src=0)
                parameter.detach().copy_(value)

    def _fill(self, model: LanguageModel, part: nn.Module, prefix: str) -> None:
        fill(part, lambda name, shape: model.initial_tensor(prefix + name, shape))
        self.precision_plugin.convert_module(part)

    def optimizer_step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        result = super().optimizer_step(optimizer, *args, **kwargs)
        optimizer.zero_grad()  # Lightning would keep the gradients through a save and the next forward pass.
        return result

    def lightning_module_state_dict(self) -> dict[str, Tensor]:
        assert self.lightning_module is not None
        return self.lightning_module.state_dict()

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        # By position, as on one device, so that checkpoints pass between the strategies.
        return optimizer.state_dict()

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None) -> None:
        checkpoints.save_shards(checkpoint, Path(self.broadcast(filepath)))
        self.barrier()

    def load_checkpoint(self, checkpoint_path: str | Path, weights_only: bool | None = None) -> dict[str, Any]:
        assert self.lightning_module is not None
        return checkpoints.load_into_shards(
            Path(self.broadcast(checkpoint_path)), self.lightning_module, self.optimizers
        )
