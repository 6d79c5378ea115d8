"""Turns a Trainer's settings into this package's strategies, refuses what is unsafe, and counts the memory."""

import os
from typing import Any

import torch
from pytorch_lightning.accelerators import MPSAccelerator
from pytorch_lightning.plugins import CheckpointIO, ClusterEnvironment, MixedPrecision, Precision, TorchCheckpointIO
from pytorch_lightning.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from pytorch_lightning.strategies import DeepSpeedStrategy, ModelParallelStrategy, Strategy

from ..errors import UserError
from ..models.frozen import COMPUTE_TYPES, frozen_projections
from ..models.module import LanguageModel
from ..models.network import whole_shape
from ..models.optimizer import check_trained_dtype
from ..ops import cuda, nf4
from . import deepspeed_config
from .checkpoints import WholeCheckpointIO
from .ddp import DDP
from .deepspeed import DeepSpeed
from .fsdp import FSDP, check_tensor_parallel, tensor_parallel_weights
from .layout import Layout, device_indices, external_launch, plugins_of, read_layout
from .memory import Sharding, choose_sharding, device_memory
from .optimizers import check_shardable, moment_counts

_HALF_WEIGHTS = {"bf16-true": torch.bfloat16, "16-true": torch.float16}
_OUR_DDP_NAMES = ("auto", "ddp", "ddp_find_unused_parameters_true", "ddp_find_unused_parameters_false")


def select_strategy(trainer_settings: dict[str, Any], model: LanguageModel, training: bool = True) -> dict[str, Any]:
    """Return a Trainer's keyword arguments with the strategy, devices and plugins that suit this model.

    Args:
        trainer_settings: The arguments as the user gave them. `strategy` is a name or an instance.
        model: The model, which may be on the meta device.
        training: False for scoring, where the optimiser's needs do not count.
    """
    layout = checked_layout(trainer_settings, model, training)
    indices = device_indices(trainer_settings.get("devices"))
    _check_hardware(layout, indices)

    settings = trainer_settings | {"devices": indices or layout.devices, "num_nodes": layout.nodes}
    settings["strategy"] = _make_strategy(trainer_settings.get("strategy") or "auto", layout)
    if isinstance(settings.get("accelerator") or "auto", str):
        settings["accelerator"] = layout.device_type

    plugins = plugins_of(trainer_settings)

    def lacks(kind: type) -> bool:
        return not any(isinstance(plugin, kind) for plugin in plugins)

    if lacks(Precision):
        settings["precision"] = layout.precision
        if layout.precision == "16-mixed" and layout.engine != "deepspeed":
            # By name, Lightning refuses it under FSDP2 and swaps in bf16 on a CPU. torch's scaler handles both.
            settings["precision"] = None
            plugins.append(MixedPrecision("16-mixed", layout.device_type))
    if lacks(CheckpointIO) and layout.engine in ("single", "ddp"):
        plugins.append(WholeCheckpointIO())
    one_slurm_task = os.environ.get("SLURM_NTASKS") == "1" and not TorchElasticEnvironment.detect()
    if lacks(ClusterEnvironment) and one_slurm_task and layout.devices > 1:
        plugins.append(LightningEnvironment())  # Lightning would wait for SLURM to start the other ranks.
    return settings | {"plugins": plugins}


def _make_strategy(asked: Any, layout: Layout) -> str | Strategy:
    """Ours in place of a name, or of one of Lightning's sharding strategies. Any other instance stays."""
    if not isinstance(asked, str):
        if type(asked) is ModelParallelStrategy:
            return FSDP.replacing(asked, layout.tensor_parallel_size)
        if type(asked) is DeepSpeedStrategy:
            return DeepSpeed.replacing(asked)
        return asked
    if layout.engine == "single":
        return "auto"
    if layout.engine == "fsdp":
        return FSDP(layout.tensor_parallel_size)
    if layout.engine == "deepspeed":
        return DeepSpeed(config=layout.deepspeed)
    if asked.lower() in _OUR_DDP_NAMES:
        return DDP(find_unused_parameters=asked.lower().endswith("_true"), gradient_as_bucket_view=True)
    return asked  # Another way to start the processes, such as ddp_spawn.


def checked_layout(settings: dict[str, Any], model: LanguageModel, training: bool = True) -> Layout:
    """The layout of a Trainer's settings, unless it would fail or train this model wrongly. No GPU need exist."""
    layout = read_layout(settings)
    if layout.engine == "single" and layout.world_size > 1:
        raise UserError(
            f"This strategy runs on one device, and there are {layout.world_size}. Use --trainer.strategy ddp."
        )
    if training and model.config.optimizer == "adamw8bit":
        nf4.require_bitsandbytes("The optimizer adamw8bit")
    if training and model.config.frozen_dtype == "nf4":
        nf4.require_bitsandbytes("frozen_dtype nf4")
    if layout.engine in ("fsdp", "deepspeed"):
        _check_sharding(layout, settings, model, training)
    if layout.engine == "deepspeed":
        _check_deepspeed(layout, settings, model)
    elif training and layout.precision in _HALF_WEIGHTS:
        check_trained_dtype(_HALF_WEIGHTS[layout.precision], model.config)
    if layout.tensor_parallel_size > 1:
        check_tensor_parallel(model, layout.tensor_parallel_size)
    return layout


def _check_sharding(layout: Layout, settings: dict[str, Any], model: LanguageModel, training: bool) -> None:
    if layout.precision == "64-true":
        raise UserError("FSDP and DeepSpeed do not run in float64. Use --trainer.strategy ddp.")
    engine = "ZeRO" if layout.zero_stage else "FSDP"
    for plugin in plugins_of(settings):
        if isinstance(plugin, CheckpointIO) and type(plugin) is not TorchCheckpointIO:
            raise UserError(
                f"{engine} writes its own shards, and would never call the plugin {type(plugin).__name__}. "
                "Remove it; checkpoint.background and checkpoint.mirror work under every strategy."
            )
    if not training:
        return
    optimizer = model.config.optimizer
    if not isinstance(optimizer, str):
        check_shardable(optimizer["class_path"].rpartition(".")[2], engine)
    elif optimizer == "adamw8bit":
        check_shardable(optimizer, engine)
    elif optimizer == "muon" and engine == "ZeRO":  # Under FSDP, our Muon gives each matrix to one rank.
        check_shardable("Muon", engine)


def _check_deepspeed(layout: Layout, settings: dict[str, Any], model: LanguageModel) -> None:
    assert layout.deepspeed is not None
    if layout.device_type == "cpu" and layout.precision.startswith("16"):
        raise UserError("DeepSpeed has no fp16 on a CPU. Use --trainer.precision bf16-mixed.")
    if model.config.compile and layout.zero_stage == 3:
        raise UserError(
            "ZeRO-3's hooks break torch.compile's graph at every layer. "
            "Use --model.compile false, or --trainer.strategy fsdp."
        )
    if model.config.frozen_dtype == "nf4" and layout.zero_stage == 3:
        raise UserError("ZeRO-3 cannot partition the bytes of frozen_dtype nf4. Use --trainer.strategy fsdp.")
    if settings.get("gradient_clip_algorithm") == "value":
        raise UserError("DeepSpeed clips by norm only. Use --trainer.gradient_clip_algorithm norm.")
    # This raises if the user's config contradicts the Trainer.
    accumulation, clipping = settings.get("accumulate_grad_batches", 1), settings.get("gradient_clip_val")
    deepspeed_config.with_trainer_settings(layout.deepspeed, layout.precision, accumulation, clipping)


def _check_hardware(layout: Layout, indices: list[int] | None) -> None:
    """Refuse a layout whose devices this machine does not have. `indices` are the GPUs that the user named."""
    if layout.device_type == "cpu":
        return
    found = torch.cuda.device_count() if layout.device_type == "cuda" else int(MPSAccelerator.is_available())
    if not found:
        raise UserError(f"torch finds no {layout.device_type} device. Use --trainer.accelerator cpu.")

    needed = max(indices) + 1 if indices else layout.devices
    if needed > found:
        launch = external_launch()
        if launch is None:
            raise UserError(
                f"This run needs {needed} GPUs on each node, and torch finds {found}. Lower trainer.devices."
            )
        hint = f"Start {found} on each node, or give each node more GPUs."
        if launch[0] == "SLURM":
            hint = (
                f"Every task must see all the GPUs of its node: ask for --gpus-per-node={needed}, "
                "in place of --gpus-per-task and --gpu-bind."
            )
        raise UserError(f"{launch[0]} started {needed} processes on each node, and this one sees {found} GPUs. {hint}")
    if layout.engine == "deepspeed" and indices and indices != list(range(layout.devices)):
        raise UserError("DeepSpeed takes the first GPUs. Pick others with CUDA_VISIBLE_DEVICES, and give a count.")
    if layout.device_type == "cuda":
        for index in indices or range(layout.devices):
            cuda.check_supported(index)


def sharding_of(model: LanguageModel, layout: Layout) -> Sharding:
    """What FSDP will choose for this layout, on devices like this machine's."""
    capacity = device_memory(layout.device_type, layout.devices)
    sizes = layout.data_parallel_size, layout.nodes, layout.tensor_parallel_size
    return choose_sharding(model, *sizes, capacity, layout.hybrid, layout.reduce_once)


def bytes_per_device(model: LanguageModel, layout: Layout, accumulates: bool = False) -> dict[str, int]:
    """The `weights`, `gradients` and `optimizer` state that stay on each device. Activations come on top."""
    split = set(tensor_parallel_weights(model)) if layout.tensor_parallel_size > 1 else set()
    in_networks = {weight for network, _ in model.networks() for weight in network.parameters()}
    moments = moment_counts(model)
    replicas, stage = layout.data_parallel_size, layout.zero_stage
    itemsize = {"bf16-true": 2, "16-true": 2, "64-true": 8}.get(layout.precision, 4)
    if stage and layout.precision != "32-true":  # DeepSpeed casts the weights themselves.
        itemsize = 2
    sharding = sharding_of(model, layout) if layout.engine == "fsdp" else Sharding(1, reduces_once=False)
    cast = set()
    if layout.engine in ("single", "ddp") and layout.precision in COMPUTE_TYPES:
        cast = {layer.weight for network in model.constant_networks() for layer in frozen_projections(network)}

    sizes = {"weights": 0.0, "gradients": 0.0, "optimizer": 0.0}
    for weight in model.parameters():
        count: float = whole_shape(weight).numel()
        if weight in split:
            count /= layout.tensor_parallel_size
        if weight.requires_grad and accumulates and sharding.reduces_once and sharding.shards > 1:
            sizes["gradients"] += count * 4
        if weight in in_networks:
            count /= sharding.shards
        nbytes = count * (2 if weight in cast else weight.itemsize if weight.itemsize < 4 else itemsize)
        sizes["weights"] += nbytes / replicas if stage == 3 and weight in in_networks else nbytes
        if not weight.requires_grad:
            continue
        sizes["gradients"] += nbytes / replicas if stage >= 2 else nbytes
        if stage:  # In float32, and with a float32 copy of the weight.
            sizes["optimizer"] += count * (1 + moments[weight]) * 4 / replicas
        else:
            sizes["optimizer"] += nbytes * moments[weight]

    if layout.deepspeed is not None and layout.device_type != "cpu":
        for name in deepspeed_config.offloaded(layout.deepspeed):
            sizes[name] = 0
            if name == "optimizer" and stage >= 2:
                sizes["gradients"] = 0
    return {name: round(size) for name, size in sizes.items()}
