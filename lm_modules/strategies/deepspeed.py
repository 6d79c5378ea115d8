"""DeepSpeed ZeRO: the ranks shard the optimiser state (stage 1), the gradients too (2), and the weights too (3)."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.strategies import DDPStrategy, DeepSpeedStrategy
from torch import Tensor, nn
from torch.optim import Optimizer

from ..callbacks.core.internals import group_timeout
from ..callbacks.core.ranks import zero3_released
from ..errors import UserError
from ..models.filling import materialize
from ..models.module import LanguageModel
from . import checkpoints, cpu_heap, deepspeed_config, optimizers, zero_engine, zero_format
from .ddp import Launcher
from .lightning_internals import DeepSpeedBase, LauncherMixin, copy_group_settings

_LOSS_SCALING = ("loss_scale", "initial_scale_power", "loss_scale_window", "hysteresis", "min_loss_scale")


class DeepSpeed(LauncherMixin, checkpoints.BackgroundSaveMixin, DeepSpeedBase):
    """Runs a language model on DeepSpeed's engine, on GPUs or CPU processes.

    Lightning decides which micro-batch ends an update, as under every other strategy. The engine's own count would
    drift from Lightning's after an epoch that ends in a short update.

    Args:
        stage: The ZeRO stage: 1, 2 or 3.
        offload_optimizer: Keep the optimiser's state in main memory, and step it on the CPU.
        offload_parameters: At stage 3, keep the weights there too.
        config: A DeepSpeed JSON file or its contents. What it sets takes the place of the three settings above.
        timeout: How long a rank waits for the others.
    """

    config: dict[str, Any]
    launcher_class = Launcher

    def __init__(
        self,
        stage: int = 2,
        offload_optimizer: bool = False,
        offload_parameters: bool = False,
        config: str | Path | dict[str, Any] | None = None,
        timeout: timedelta = timedelta(minutes=30),
    ) -> None:
        config = deepspeed_config.load_config(config, stage, offload_optimizer, offload_parameters)
        zero_engine.import_deepspeed()
        super().__init__(config=config, timeout=timeout)
        self._allow_untested_optimizer = bool(config.get("zero_allow_untested_optimizer"))
        self._step_hooks = ExitStack()  # Removed after each update.

    @classmethod
    def replacing(cls, stock: DeepSpeedStrategy) -> "DeepSpeed":
        """Stand in for Lightning's own strategy, which cannot weight the loss by token."""
        config = deepspeed_config.load_config(stock.config)
        config["fp16"] = {name: getattr(stock, name) for name in _LOSS_SCALING} | config.get("fp16", {})
        strategy = cls(config=config)
        copy_group_settings(stock, strategy)
        return strategy

    @property
    def root_device(self) -> torch.device:
        device = super().root_device
        return zero_engine.CPU_DEVICE if device.type == "cpu" else device

    def setup_environment(self) -> None:
        if self.root_device.type == "cpu":
            zero_engine.use_cpu()
            cpu_heap.return_large_blocks()
        # DeepSpeed calls two collectives by names that torch 2.13 deprecates, at every step.
        warnings.filterwarnings("ignore", r"`torch.distributed.\w+_tensor` is deprecated", FutureWarning)
        DDPStrategy.setup_environment(self)  # The stock class adds only a check for CUDA.

    def setup_distributed(self) -> None:
        DDPStrategy.setup_distributed(self)  # Lightning's process group, which it also closes at exit.
        self.join_process_group()
        zero_engine.process_group().set_timeout(group_timeout(self))

    def complete_config(self) -> None:
        model: Any = self.lightning_module
        trainer = model.trainer
        accumulation = trainer.accumulate_grad_batches
        self.config = deepspeed_config.with_trainer_settings(
            self.config, self.precision_plugin.precision, accumulation, trainer.gradient_clip_val
        )
        # The engine only reports the batch sizes, but a wrong one in a user's config must not pass unnoticed.
        micro_bsz = getattr(trainer.datamodule, "micro_bsz", None)
        if micro_bsz:
            batch_size = micro_bsz * accumulation * self.world_size
            deepspeed_config.set_or_match(self.config, "train_micro_batch_size_per_gpu", micro_bsz, "data.micro_bsz")
            deepspeed_config.set_or_match(self.config, "train_batch_size", batch_size, "data.micro_bsz")
        elif "train_batch_size" not in self.config:
            self.config.setdefault("train_micro_batch_size_per_gpu", 1)
        deepspeed_config.add_bucket_sizes(self.config, model.network)
        self.config |= {"zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False}
        _validate_config(self.config)

    @contextmanager
    def model_sharded_context(self) -> Iterator[None]:
        """Lightning would enter `zero.Init`, which would also partition the tensors of first values."""
        self.ensure_config()
        yield

    def place_model(self, model: LanguageModel) -> None:
        """At stage 3, materialise and partition one weight at a time, so that no rank holds the whole model."""
        import deepspeed

        if not self.zero_stage_3:
            return
        half = {"bf16": torch.bfloat16, "16": torch.float16}.get(self.precision_plugin.precision.split("-")[0])
        first: Any = None  # `zero.Init` gives the first weight a method that partitions the others.

        def partition(weight: nn.Parameter) -> None:
            nonlocal first
            weight.data = weight.data.to(half or torch.float32)
            if first is None:
                deepspeed.zero.Init(nn.ParameterList([weight]), config_dict_or_path=self.config, dtype=weight.dtype)
                first = weight
            else:
                first.convert_to_zero_parameters([weight])

        for network, value_of in model.networks():
            for name, weight in network.named_parameters():
                if not zero_engine.is_partitioned(weight):
                    materialize(nn.ParameterList([weight]), lambda _, shape: value_of(name, shape))  # noqa: B023
                    partition(weight)
        model.materialize()
        for weight in model.parameters():  # Those that a subclass keeps outside its networks.
            if not zero_engine.is_partitioned(weight):
                partition(weight)
                zero_engine.keep_gathered(weight)
        for buffer in model.buffers():  # The engine does not move a model that is already partitioned.
            buffer.data = buffer.data.to(self.root_device)

    def setup(self, trainer: Trainer) -> None:
        super().setup(trainer)
        if self.optimizers and trainer.training:
            if not hasattr(self.optimizers[0], "override_loss_scale"):
                raise UserError(
                    "This DeepSpeed config selects an optimiser that cannot weight the loss by token. "
                    'Use ZeRO stage 2, or remove "data_types".'
                )
            self.deepspeed_engine.set_gradient_accumulation_boundary(True)

    def adapt_optimizer(self, optimizer: Optimizer, has_scheduler: bool) -> Optimizer:
        optimizers.check_for_zero(optimizer, self._allow_untested_optimizer)
        if self.root_device.type != "cuda" or has_scheduler:  # A scheduler would go on steering the replaced optimiser.
            return optimizer
        return optimizers.deepspeed_adam(optimizer, offloaded="optimizer" in deepspeed_config.offloaded(self.config))

    @property
    def handles_gradient_accumulation(self) -> bool:
        return False

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        """Lightning runs every micro-batch but an update's last in this context."""
        self.deepspeed_engine.set_gradient_accumulation_boundary(False)
        yield
        self.deepspeed_engine.set_gradient_accumulation_boundary(True)

    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        with ExitStack() as stack:
            if not self.zero_stage_3:
                stack.enter_context(zero_engine.reduce_in_order(self.deepspeed_engine))
            # Lightning has already divided the loss by the number of micro-batches.
            return super().backward(closure_loss, optimizer, *args, scale_wrt_gas=False, **kwargs)

    def scale_gradients(self, factor: Tensor) -> None:
        """Multiply this update's gradient, through the loss scale by which the engine divides it before clipping."""
        optimizer = self.deepspeed_engine.optimizer
        optimizer.override_loss_scale(optimizer.loss_scale / float(factor))

    def skip_update_above(self, limit: float) -> None:
        """Make the coming update change nothing, unless its gradient's norm is at most `limit`."""
        self._step_hooks.enter_context(zero_engine.skip_step_above(self.deepspeed_engine.optimizer, limit))

    def optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._step_hooks:
            result = super().optimizer_step(*args, **kwargs)
        self.deepspeed_engine.optimizer.custom_loss_scaler = False  # This undoes `scale_gradients`.
        return result

    def gradient_norm(self) -> Tensor:
        """The norm of the last update's gradient, before clipping. It is infinite if the engine skipped the update."""
        engine = self.deepspeed_engine
        norm = engine.get_global_grad_norm() if engine.was_step_applied() else torch.inf
        return torch.as_tensor(norm).float()

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Tensor]:
        return {}  # The engine saves it.

    @contextmanager
    def _engine_files(self) -> Iterator[None]:
        """The context of the engine's own saving and loading."""
        model: Any = self.lightning_module
        unsaved = model.objective.unsaved_modules if isinstance(model, LanguageModel) else ()
        engine = self.deepspeed_engine
        with zero_engine.own_file_access(engine, self.write_file), zero_engine.without_children(model, unsaved):
            yield

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None) -> None:
        folder = Path(self.broadcast(filepath))
        with self._engine_files():
            self.deepspeed_engine.save_checkpoint(str(folder), tag=zero_format.TAG)
        if self.is_global_zero:
            layout = {key: self.config["zero_optimization"].get(key) for key in ("stage", "sub_group_size")}
            meta = checkpoints.make_meta(checkpoint, engine="DeepSpeed", ranks=self.world_size, **layout)
            self.write_file(meta, folder / checkpoints.META)
        self.barrier()

    def load_checkpoint(self, checkpoint_path: str | Path, weights_only: bool | None = None) -> dict[str, Any]:
        path, engine = Path(checkpoint_path), self.deepspeed_engine
        checkpoint = checkpoints.read_meta(path) if path.is_dir() else None
        if checkpoint and self._has_same_layout(path, checkpoint[checkpoints.SHARDS_KEY]):
            with self._engine_files():
                super().load_checkpoint(str(path))  # Each rank reads only its own files.
        else:
            checkpoint = self._load_whole_tensors(checkpoints.open_lazily(path))
        if self._is_fitting:
            engine.optimizer.clip_grad = engine.gradient_clipping()  # The checkpoint's would replace this run's.
            optimizers.convert_loaded_state(engine.optimizer.optimizer)
        return checkpoint

    @property
    def _is_fitting(self) -> bool:
        """`self.optimizers` cannot tell: after a `fit`, it still holds the old engine's while a new one validates."""
        return self.lightning_module is not None and self.lightning_module.trainer.state.fn == "fit"

    def _has_same_layout(self, folder: Path, shards: dict[str, Any]) -> bool:
        """Whether the engine can load this folder by itself. `shards` is the description in its `meta.pt`."""
        if not self._is_fitting or shards.get("ranks") != self.world_size:
            return False
        if (shards["stage"] == 3) != self.zero_stage_3:  # Stages 1 and 2 share a layout.
            return False
        return zero_format.engine_can_load(self.deepspeed_engine, folder)

    def _load_whole_tensors(self, saved: checkpoints.LazyCheckpoint) -> dict[str, Any]:
        """Take this rank's pieces out of a checkpoint that another layout or strategy wrote."""
        import deepspeed

        assert self.lightning_module is not None
        weights = saved.match_weights(self.lightning_module)
        loader = None
        if self._is_fitting:
            loader = zero_format.ZeroLoader(self.deepspeed_engine)
            saved.check_groups(loader.group_sizes)
        with zero3_released(self.deepspeed_engine), torch.no_grad():
            for name, whole in saved.stream(weights):
                with deepspeed.zero.GatheredParameters([weights[name]], modifier_rank=0):
                    weights[name].copy_(whole)
                if loader:
                    loader.put_weight(name.removeprefix("weights/"), whole)
            if loader:
                slots = saved.optimizer_slots()
                tensors = saved.stream(name for name in slots if name in saved.tensors)
                for name, value in chain(saved.scalars.items(), tensors):
                    if name in slots:
                        loader.put_state(*slots[name], value)
                loader.finish(saved.param_groups or [])
        return saved.meta


def _validate_config(config: dict[str, Any]) -> None:
    from deepspeed.runtime.config import DeepSpeedConfig

    try:
        DeepSpeedConfig(config)
    except Exception as error:  # Its checks raise anything from AssertionError to pydantic's errors.
        raise UserError(f"DeepSpeed refuses its config: {error}") from None
