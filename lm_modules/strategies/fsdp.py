"""FSDP2 and tensor parallelism.

Under FSDP each rank holds a shard of every weight, gradient and optimiser state, and gathers one block at a time.
Under tensor parallelism each rank of a group computes a part of every block, as the model's parallel plan says.
"""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from pytorch_lightning import Trainer
from pytorch_lightning.strategies import ModelParallelStrategy
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.optim import Optimizer

from ..callbacks.core.internals import group_timeout
from ..callbacks.core.ranks import new_host_group
from ..errors import UserError
from ..models.filling import materialize
from ..models.frozen import COMPUTE_TYPES
from ..models.module import LanguageModel
from ..models.network import Network
from ..models.spec import ParallelPlan
from . import checkpoints, cpu_heap
from .ddp import Launcher
from .lightning_internals import LauncherMixin, copy_group_settings, set_data_parallel_size
from .memory import Sharding, choose_sharding, device_memory


class FSDP(LauncherMixin, checkpoints.BackgroundSaveMixin, ModelParallelStrategy):
    """Shards a language model block by block. Its checkpoints resume on any number of ranks, and without FSDP.

    Every network in the model is sharded, a frozen teacher's too. Weights outside the networks stay whole.

    Args:
        tensor_parallel_size: For a model with a parallel plan, such as LLaMA, the number of ranks that split each
            block's matrices and share one batch. FSDP then shards across these groups.
        timeout: How long a rank waits for the others.
        hybrid: On several nodes, whether each holds a copy of the model, sharded over its own devices. Then only
            gradients pass between the nodes. By default it does if memory allows.
        reduce_once: Under accumulation, whether each rank keeps the whole gradient, to reduce it once in an update
            and not in each micro-batch. By default it does if memory allows.
    """

    launcher_class = Launcher

    def __init__(
        self,
        tensor_parallel_size: int = 1,
        timeout: timedelta = timedelta(minutes=30),
        hybrid: bool | None = None,
        reduce_once: bool | None = None,
    ) -> None:
        super().__init__(tensor_parallel_size=tensor_parallel_size, timeout=timeout)
        self.tensor_parallel_size, self.hybrid, self.reduce_once = tensor_parallel_size, hybrid, reduce_once
        self.sharding: Sharding | None = None  # It is chosen for the model.
        self._weights_mesh: Any = None  # Lightning's `device_mesh`, but with the data-parallel ranks split by node.
        self._replicated_weights: list[nn.Parameter] = []  # The trained weights outside the networks.
        self._save_group: Any = None  # A background save cannot share a process group with training.

    @classmethod
    def replacing(cls, stock: ModelParallelStrategy, tensor_parallel_size: int) -> "FSDP":
        """Stand in for Lightning's own strategy, which shards nothing by itself and then averages no gradient."""
        strategy = cls(tensor_parallel_size)
        copy_group_settings(stock, strategy)
        return strategy

    def setup_environment(self) -> None:
        set_data_parallel_size(self, self.num_nodes * self.num_processes // self.tensor_parallel_size)
        super().setup_environment()
        self._set_timeout(self.device_mesh)
        if self.root_device.type == "cpu":
            cpu_heap.return_large_blocks()
        # DTensor advises flattening the mesh, for the sake of one scalar an update.
        logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)

    def _set_timeout(self, mesh: DeviceMesh) -> None:
        timeout: Any = group_timeout(self)
        for group in mesh.get_all_groups():  # They start with torch's default.
            group.set_timeout(timeout)

    def _plan_sharding(self, model: LanguageModel) -> None:
        # All ranks must choose alike, and their machines may differ.
        capacity = torch.tensor(int(device_memory(self.root_device.type, self.num_processes)), device=self.root_device)
        dist.all_reduce(capacity, dist.ReduceOp.MIN)
        size = self.tensor_parallel_size
        replicas = self.world_size // size
        self.sharding = choose_sharding(
            model, replicas, self.num_nodes, size, int(capacity), self.hybrid, self.reduce_once
        )
        self._weights_mesh = self.device_mesh
        if self.sharding.shards < replicas:
            shape = replicas // self.sharding.shards, self.sharding.shards, size
            names = "node", "data_parallel", "tensor_parallel"
            self._weights_mesh = init_device_mesh(self.root_device.type, shape, mesh_dim_names=names)
            self._set_timeout(self._weights_mesh)

    def place_model(self, model: LanguageModel) -> None:
        """Materialise and shard one block after another, so that no rank ever holds the whole model."""
        from torch.distributed.fsdp import FSDPModule

        plan = check_tensor_parallel(model, self.tensor_parallel_size) if self.tensor_parallel_size > 1 else None
        if type(model.network.blocks[0]).__module__.startswith("lm_modules."):
            # A block may return a view, which is unsafe only if it is then changed in place. Ours never are.
            warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")
        if not isinstance(model.network, FSDPModule):
            self._plan_sharding(model)
        for network, value_of in model.networks():
            if not isinstance(network, FSDPModule):  # Lightning calls this again for each stage.
                self._shard(network, value_of, plan if network is model.network else None)

    def _shard(
        self, network: Network, value_of: Callable[[str, torch.Size], Tensor], plan: ParallelPlan | None
    ) -> None:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        # Under mixed precision the shards stay in float32 and are gathered in half. Autocast handles the inputs.
        half = COMPUTE_TYPES.get(self.precision_plugin.precision)
        policy = MixedPrecisionPolicy(param_dtype=half, reduce_dtype=torch.float32, cast_forward_inputs=False)
        mesh = self._weights_mesh
        shard = partial(fully_shard, mesh=mesh[mesh.mesh_dim_names[:-1]], mp_policy=policy)

        def give_values(module: nn.Module, prefix: str) -> None:
            materialize(module, lambda name, shape: value_of(prefix + name, shape))
            self.precision_plugin.convert_module(module)

        self._broadcast_values([weight for weight in network.parameters() if not weight.is_meta])
        prefixes = {module: f"{name}." for name, module in network.named_modules()}
        for block in network.blocks:
            give_values(block, prefixes[block])
            if plan is not None:
                _parallelize(block, plan, mesh["tensor_parallel"])
            shard(block)
        give_values(network, "")
        if any(weight.requires_grad for weight in network.parameters()):
            shard(network)
        else:  # A root stays gathered until its backward pass, which a frozen network never has.
            shard(network, reshard_after_forward=True)

    def _broadcast_values(self, tensors: list[Any]) -> None:
        """Give every rank the values of rank 0, as DDP does, for tensors that were not built on the meta device."""
        for tensor in tensors:
            value = tensor.detach().to(self.root_device).contiguous()
            dist.broadcast(value, src=0)
            tensor.detach().copy_(value)

    def setup(self, trainer: Trainer) -> None:
        super().setup(trainer)
        model = self.lightning_module
        if not isinstance(model, LanguageModel):
            return
        in_networks: set[Tensor] = set()
        for network, _ in model.networks():
            in_networks.update(network.parameters(), network.buffers())
        self._broadcast_values([x for x in (*model.parameters(), *model.buffers()) if x not in in_networks])
        self._replicated_weights = list(model.own_weights().values())

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        """For each micro-batch but an update's last: keep the gradient here, or at least within the node."""
        model = self.lightning_module
        networks: list[Any] = [network for network, _ in model.networks()] if isinstance(model, LanguageModel) else []
        for network in networks:
            if self.sharding is not None and self.sharding.reduces_once:
                network.set_requires_gradient_sync(False)
            elif self._weights_mesh is not None and "node" in self._weights_mesh.mesh_dim_names:
                network.set_requires_all_reduce(False)
        try:
            yield
        finally:
            for network in networks:
                network.set_requires_gradient_sync(True)

    def post_backward(self, closure_loss: Tensor) -> None:
        """Average the gradients of the weights that FSDP does not shard, in one all-reduce.

        What earlier micro-batches left in them is already the same on all ranks, so averaging it again changes nothing.
        """
        weights = self._replicated_weights
        if not weights:
            return
        parts = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights]
        parts.append(torch.tensor([weight.grad is not None for weight in weights], device=self.root_device))
        flat = torch.cat([part.flatten().float() for part in parts])
        dist.all_reduce(flat)
        sums = flat.split([part.numel() for part in parts])
        for weight, total, ranks_with_grad in zip(weights, sums[:-1], sums[-1], strict=True):
            if weight.grad is not None or ranks_with_grad:  # The first test spares a wait for the device.
                weight.grad = (total / self.world_size).view_as(weight).to(weight.dtype)

    def optimizer_step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        from torch.distributed.tensor.experimental import implicit_replication

        # One fused call may get both DTensors and the plain tensors of replicated weights.
        with implicit_replication() if self._replicated_weights else nullcontext():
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
        """Each rank writes its own shards of a torch distributed checkpoint."""
        import torch.distributed.checkpoint as dcp

        folder = Path(self.broadcast(filepath))
        tensors, scalars, param_groups = checkpoints.flatten_checkpoint(checkpoint)
        writer = dcp.FileSystemWriter(folder, overwrite=True)
        if self.saves_in_background and self._save_group is None:
            self._save_group = new_host_group(self)  # None if the nodes cannot reach each other through Gloo.
        if self.saves_in_background and self._save_group is not None:
            pending: Any = dcp.async_save(tensors, storage_writer=writer, process_group=self._save_group)
            self.submit_write(partial(_with_plain_errors, pending.result))
        else:
            _with_plain_errors(partial(dcp.save, tensors, storage_writer=writer))
        if self.is_global_zero:
            meta = checkpoints.make_meta(checkpoint, engine="FSDP", param_groups=param_groups, scalars=scalars)
            self.write_file(meta, folder / checkpoints.META)
        self.barrier()

    def load_checkpoint(self, checkpoint_path: str | Path, weights_only: bool | None = None) -> dict[str, Any]:
        """Load the checkpoint of any strategy into the shards of the model and its optimiser, and return the rest."""
        model = self.lightning_module
        assert model is not None
        optimizers = self.optimizers if model.trainer.state.fn == "fit" else []
        saved = checkpoints.open_lazily(Path(self.broadcast(checkpoint_path)))
        tensors = {name: tensor.detach() for name, tensor in saved.match_weights(model).items()}
        for optimizer in optimizers:
            tensors |= _empty_optimizer_state(saved, optimizer)
        saved.read_into(tensors)
        for optimizer in optimizers:
            optimizer.load_state_dict(saved.optimizer_state(tensors))
        return saved.meta


def _empty_optimizer_state(saved: checkpoints.LazyCheckpoint, optimizer: Optimizer) -> dict[str, Tensor]:
    """Tensors to read an optimiser's state into. Those of a weight's shape are sharded like that weight."""
    saved.check_groups([len(group["params"]) for group in optimizer.param_groups])
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    tensors = {}
    for name, (position, key) in saved.optimizer_slots().items():
        stored = saved.tensors.get(name)
        if stored is None:
            continue
        if stored.shape == weights[position].shape and key != "step":
            tensors[name] = torch.empty_like(weights[position])
        else:
            tensors[name] = torch.empty_like(stored, device="cpu")
    return tensors


def _with_plain_errors(save: Callable[[], object]) -> None:
    """Raise the cause of a failed save, such as a full disk. torch wraps it in an error that is no Exception."""
    from torch.distributed.checkpoint import CheckpointException

    try:
        save()
    except CheckpointException as failure:
        cause, _ = next(iter(failure.failures.values()))
        raise cause from None


def check_tensor_parallel(model: LanguageModel, size: int) -> ParallelPlan:
    """Return the model's parallel plan. A model that cannot be split over `size` ranks is refused."""
    plan = model.spec.parallel_plan
    if plan is None:
        raise UserError(
            f"Tensor parallelism is for LLaMA and other models with a parallel plan, not {type(model).__name__}. "
            "Use --trainer.strategy fsdp."
        )
    if model.config.lora_rank:
        raise UserError("Tensor parallelism does not split LoRA adapters. Use --trainer.strategy fsdp.")
    for name in plan.divisible:
        value = getattr(model.config, name)
        if value % size:
            raise UserError(
                f"{name} ({value}) cannot be split evenly over {size} tensor-parallel ranks. "
                "Use a number of ranks that divides it, or --trainer.strategy fsdp."
            )
    return plan


def tensor_parallel_weights(model: LanguageModel) -> list[nn.Parameter]:
    """The weights that tensor parallelism splits. The norms, embedding and head stay whole within a group."""
    plan = model.spec.parallel_plan
    assert plan is not None
    weights: list[nn.Parameter] = []
    for block in model.network.blocks:
        for name in plan.colwise + plan.rowwise:
            weights.extend(block.get_submodule(name).parameters())
    return weights


def _parallelize(block: nn.Module, plan: ParallelPlan, mesh: DeviceMesh) -> None:
    """Keep only this rank's part of a block, whose weights are the same on all ranks."""
    from torch.distributed.tensor import DTensor, Replicate, parallel

    styles: dict[str, parallel.ParallelStyle] = {name: parallel.ColwiseParallel() for name in plan.colwise}
    styles |= {name: parallel.RowwiseParallel() for name in plan.rowwise}
    for name, _ in block.named_modules():
        if name in plan.head_norms:
            # Each rank holds the whole weight and sees only its own heads, so the ranks' gradients must be added up.
            styles[name] = parallel.SequenceParallel(sequence_dim=2, use_local_output=True)
    parallel.parallelize_module(block, mesh, styles, src_data_rank=None)

    def replicate_input(module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        """The projections' partial gradients add up in this DTensor, and are reduced where it was made."""
        return DTensor.from_local(inputs[0], mesh, [Replicate()], run_check=False), *inputs[1:]

    for name in plan.shared_inputs:
        block.get_submodule(name).register_forward_pre_hook(replicate_input)
