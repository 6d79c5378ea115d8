"""FSDP2: each rank holds a part of every weight, gradient and optimiser state, and gathers a block at a time."""

import logging
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from pytorch_lightning import Trainer
from pytorch_lightning.strategies import ModelParallelStrategy
from torch import Tensor, nn
from torch.optim import Optimizer

from ..callbacks._shared.ranks import new_host_group
from ..models.filling import fill
from ..models.module import LanguageModel
from ..models.network import Network
from . import checkpoints, cpu_heap, internals, tensor_parallel
from .background import BackgroundSaves
from .launcher import Launching


class FSDP(Launching, BackgroundSaves, ModelParallelStrategy):
    """Shards a language model block by block. Its checkpoints resume on any number of ranks, and without FSDP.

    Every network in the model is sharded, a frozen teacher's too. Weights outside the networks stay whole.

    Args:
        tensor_parallel_size: For LLaMA, the number of ranks that split each block's matrices and share one batch.
            FSDP then shards across these groups.
        timeout: How long a rank waits for the others.
    """

    def __init__(self, tensor_parallel_size: int = 1, timeout: timedelta = timedelta(minutes=30)) -> None:
        super().__init__(tensor_parallel_size=tensor_parallel_size, timeout=timeout)
        self._split = tensor_parallel_size
        self._own_weights: list[nn.Parameter] = []
        self._save_group: Any = None

    @classmethod
    def replacing(cls, stock: ModelParallelStrategy, tensor_parallel_size: int) -> "FSDP":
        """Stand in for Lightning's own strategy, which shards nothing by itself and then averages no gradient."""
        strategy = cls(tensor_parallel_size)
        internals.copy_group_settings(stock, strategy)
        return strategy

    def setup_environment(self) -> None:
        internals.set_data_parallel_size(self, self.num_nodes * self.num_processes // self._split)
        super().setup_environment()
        for group in self.device_mesh.get_all_groups():  # They start with torch's default.
            group.set_timeout(internals.timeout_of(self))
        if self.root_device.type == "cpu":
            cpu_heap.return_large_blocks()
        # DTensor advises flattening the mesh, for the sake of one scalar an update.
        logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)

    def place_model(self, model: LanguageModel) -> None:
        """Fill and shard one block after another, so that no rank ever holds the whole model."""
        from torch.distributed.fsdp import FSDPModule

        if self._split > 1:
            tensor_parallel.check(model, self._split)
        if model.architecture != "huggingface":
            # RWKV-7's blocks pass a view along, which would be unsafe only if a network then changed it in place.
            warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")
        for network, value_of in model.networks():
            if not isinstance(network, FSDPModule):
                self._shard(network, value_of, split=self._split > 1 and network is model.network)

    def _shard(self, network: Network, value_of: Callable[[str, torch.Size], Tensor], split: bool) -> None:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        # Under mixed precision the shards stay in float32 and are gathered in half. Autocast handles the inputs.
        half = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}.get(self.precision_plugin.precision)
        policy = MixedPrecisionPolicy(param_dtype=half, reduce_dtype=torch.float32, cast_forward_inputs=False)
        shard = partial(fully_shard, mesh=self.device_mesh["data_parallel"], mp_policy=policy)

        def give_values(part: nn.Module, prefix: str) -> None:
            fill(part, lambda name, shape: value_of(prefix + name, shape))
            self.precision_plugin.convert_module(part)

        self._agree_on([weight for weight in network.parameters() if not weight.is_meta])
        prefixes = {module: f"{name}." for name, module in network.named_modules()}
        for block in network.blocks:
            give_values(block, prefixes[block])
            if split:
                tensor_parallel.split(block, self.device_mesh["tensor_parallel"])
            shard(block)
        give_values(network, "")
        # A root stays gathered until its backward pass, which a frozen network never has.
        frozen = not any(weight.requires_grad for weight in network.parameters())
        shard(network, reshard_after_forward=frozen or None)

    def _agree_on(self, tensors: list[Any]) -> None:
        """Where a model was built with its values, rank 0's count, as under DDP."""
        for tensor in tensors:
            value = tensor.detach().to(self.root_device).contiguous()
            dist.broadcast(value, src=0)
            tensor.detach().copy_(value)

    def setup(self, trainer: Trainer) -> None:
        super().setup(trainer)
        model = self.lightning_module
        if isinstance(model, LanguageModel):
            inside = {x for network, _ in model.networks() for x in (*network.parameters(), *network.buffers())}
            self._agree_on([tensor for tensor in (*model.parameters(), *model.buffers()) if tensor not in inside])
            self._own_weights = list(model.own_weights().values())

    def post_backward(self, closure_loss: Tensor) -> None:
        """Average the gradients that FSDP does not. That leaves the share of earlier micro-batches as it is."""
        if not self._own_weights:
            return
        parts = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in self._own_weights]
        used = torch.tensor([weight.grad is not None for weight in self._own_weights], device=self.root_device)
        flat = torch.cat([part.flatten().float() for part in (*parts, used)])
        dist.all_reduce(flat)
        *sums, users = flat.split([part.numel() for part in (*parts, used)])
        for weight, total, count in zip(self._own_weights, sums, users, strict=True):
            if weight.grad is not None or count:
                weight.grad = (total / self.world_size).view_as(weight).to(weight.dtype)

    def optimizer_step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        from torch.distributed.tensor.experimental import implicit_replication

        with implicit_replication() if self._own_weights else nullcontext():  # One call may take both kinds.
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
        """Each rank writes its own parts of a torch distributed checkpoint."""
        import torch.distributed.checkpoint as dcp

        folder = Path(self.broadcast(filepath))
        tensors, scalars, groups = checkpoints.flattened(checkpoint)
        writer = dcp.FileSystemWriter(folder, overwrite=True)
        if self.saves_in_background and self._save_group is None:  # Its thread cannot share a group with training.
            self._save_group = new_host_group(self)
        if self.saves_in_background and self._save_group is not None:
            pending: Any = dcp.async_save(tensors, storage_writer=writer, process_group=self._save_group)
            self.write(partial(_with_plain_errors, pending.result))
        else:
            _with_plain_errors(partial(dcp.save, tensors, storage_writer=writer))
        if self.is_global_zero:
            meta = checkpoints.meta_of(checkpoint, engine="FSDP", param_groups=groups, scalars=scalars)
            self.write_file(meta, folder / checkpoints.META)
        self.barrier()

    def load_checkpoint(self, checkpoint_path: str | Path, weights_only: bool | None = None) -> dict[str, Any]:
        model = self.lightning_module
        assert model is not None
        optimizers = self.optimizers if model.trainer.state.fn == "fit" else []
        return checkpoints.load_into_shards(Path(self.broadcast(checkpoint_path)), model, optimizers)


def _with_plain_errors(save: Callable[[], object]) -> None:
    """torch's error reaches every rank, but is no Exception, and hides a cause such as a full disk."""
    from torch.distributed.checkpoint import CheckpointException

    try:
        save()
    except CheckpointException as failure:
        raise next(iter(failure.failures.values()))[0] from None
