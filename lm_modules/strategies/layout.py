"""Reads a Trainer's settings, and the environment of torchrun or SLURM, into how a run is spread over devices."""

import os
import re
from dataclasses import dataclass
from typing import Any, Literal

import torch
from pytorch_lightning.accelerators import Accelerator, MPSAccelerator
from pytorch_lightning.plugins import Precision
from pytorch_lightning.plugins.environments import SLURMEnvironment, TorchElasticEnvironment
from pytorch_lightning.strategies import (
    DDPStrategy,
    DeepSpeedStrategy,
    FSDPStrategy,
    ModelParallelStrategy,
    StrategyRegistry,
)

from ..errors import UserError
from . import deepspeed_config
from .deepspeed import DeepSpeed
from .fsdp import FSDP
from .lightning_internals import mesh_sizes

Engine = Literal["single", "ddp", "fsdp", "deepspeed"]

_STRATEGY_NAMES = "auto, ddp, fsdp, tensor_parallel, deepspeed_stage_1, _2 or _3, or one of those three with _offload"
_PRECISIONS = ("32-true", "bf16-mixed", "16-mixed", "bf16-true", "16-true", "64-true")
_SHORT_PRECISIONS = {"32": "32-true", "bf16": "bf16-mixed", "16": "16-mixed", "64": "64-true"}
MAX_DEVICES = 1024  # On one node. On a CPU, each is a process.
_DEFAULT_CPU_PROCESSES = 2  # Enough to rehearse a cluster job.


@dataclass(frozen=True)
class Layout:
    """How a run is spread over devices. Making one needs no device, and loads no engine."""

    engine: Engine
    device_type: str
    devices: int  # On each node.
    nodes: int
    precision: str  # Lightning's full name.
    tensor_parallel_size: int = 1
    deepspeed: dict[str, Any] | None = None  # DeepSpeed's config, under that engine.
    hybrid: bool | None = None  # These two are as `FSDP` takes them.
    reduce_once: bool | None = None

    @property
    def world_size(self) -> int:
        return self.devices * self.nodes

    @property
    def data_parallel_size(self) -> int:
        return self.world_size // self.tensor_parallel_size

    @property
    def zero_stage(self) -> int:
        """1, 2 or 3 under DeepSpeed, and 0 otherwise."""
        if self.deepspeed is None:
            return 0
        return self.deepspeed["zero_optimization"]["stage"]

    @property
    def shards_weights(self) -> bool:
        """Whether each rank holds only a part of the weights, so that no rank can call the model alone."""
        return self.engine == "fsdp" or self.zero_stage == 3

    @property
    def description(self) -> str:
        """The strategy and its devices, in a line."""
        one, several = ("CPU process", "CPU processes") if self.device_type == "cpu" else ("GPU", "GPUs")
        where = f"{self.world_size} {one if self.world_size == 1 else several}"
        if self.nodes > 1:
            where += f" over {self.nodes} nodes"
        if self.deepspeed is not None:
            offloaded = " and ".join(deepspeed_config.offloaded(self.deepspeed))
            if offloaded:
                where += f", {offloaded} offloaded"
            return f"DeepSpeed ZeRO-{self.zero_stage} on {where}"
        if self.tensor_parallel_size > 1:
            across = f" and {self.data_parallel_size}-way FSDP" if self.data_parallel_size > 1 else ""
            return f"{self.tensor_parallel_size}-way tensor parallelism{across} on {where}"
        return where if self.engine == "single" else f"{self.engine.upper()} on {where}"


def read_layout(settings: dict[str, Any]) -> Layout:
    """The layout that these keyword arguments of a Trainer ask for."""
    strategy = settings.get("strategy") or "auto"
    if isinstance(strategy, str):
        strategy = strategy.lower()
        engine = _engine_of_name(strategy)
    else:
        engine = _engine_of_instance(strategy)
    device_type = _device_type(settings.get("accelerator") or "auto", distributed=engine != "single")
    devices, nodes = _devices_and_nodes(settings, device_type, distributed=engine != "single")
    if strategy == "auto" and devices * nodes > 1:
        engine = "ddp"
    config = _deepspeed_config(strategy) if engine == "deepspeed" else None
    tensor_parallel_size = _tensor_parallel_size(strategy, devices, nodes)
    sharding = (strategy.hybrid, strategy.reduce_once) if isinstance(strategy, FSDP) else ()
    precision = _precision(settings, config)
    return Layout(engine, device_type, devices, nodes, precision, tensor_parallel_size, config, *sharding)


def gives_precision(settings: dict[str, Any]) -> bool:
    """Whether a Trainer's keyword arguments choose a precision: by name, by a plugin or in DeepSpeed's config."""
    if settings.get("precision") or any(isinstance(plugin, Precision) for plugin in plugins_of(settings)):
        return True
    return deepspeed_config.gives_precision(read_layout(settings).deepspeed or {})


def plugins_of(settings: dict[str, Any]) -> list[Any]:
    """The Trainer's `plugins`, which may be one or several, as a new list."""
    plugins = settings.get("plugins") or []
    return list(plugins) if isinstance(plugins, list | tuple) else [plugins]


def device_indices(devices: Any) -> list[int] | None:
    """The GPUs that the Trainer's `devices` names, if it is a list, or a string such as "0,2", and not a count."""
    if isinstance(devices, list | tuple):
        return list(devices)
    if isinstance(devices, str) and re.fullmatch(r"(\s*\d+\s*,)+\s*\d*\s*", devices):
        return [int(index) for index in re.findall(r"\d+", devices)]
    return None


def external_launch() -> tuple[str, int, int] | None:
    """If torchrun or SLURM has started every rank: its name, the processes on each node, and those in all."""
    if TorchElasticEnvironment.detect():
        return "torchrun", int(os.environ["LOCAL_WORLD_SIZE"]), int(os.environ["WORLD_SIZE"])
    tasks = int(os.environ.get("SLURM_NTASKS", 1))
    if tasks == 1 or not SLURMEnvironment.detect():
        return None
    if "SLURM_NTASKS_PER_NODE" not in os.environ:
        raise UserError("Under SLURM, ask for the tasks with --nodes and --ntasks-per-node, in place of --ntasks.")
    if "SLURM_STEP_ID" not in os.environ and "SLURM_JOB_ID" in os.environ:
        raise UserError(f"SLURM has allocated {tasks} tasks, and only one has started. Put `srun` before the command.")
    return "SLURM", int(os.environ["SLURM_NTASKS_PER_NODE"]), tasks


def _engine_of_name(name: str) -> Engine:
    if name in ("auto", "single_device"):
        return "single"
    if name.startswith("ddp") and name in StrategyRegistry:
        return "ddp"
    if name in ("fsdp", "tensor_parallel"):
        return "fsdp"
    if re.fullmatch(r"deepspeed(_stage_[123](_offload)?)?", name):
        return "deepspeed"
    raise UserError(f"trainer.strategy cannot be {name!r}. Choose {_STRATEGY_NAMES}.")


def _engine_of_instance(strategy: Any) -> Engine:
    if isinstance(strategy, FSDPStrategy):
        raise UserError(
            "Lightning's FSDPStrategy is the older FSDP, which cannot clip by norm or fill a model block by block. "
            "Use --trainer.strategy fsdp."
        )
    if isinstance(strategy, ModelParallelStrategy):
        _check_replaceable(strategy, ModelParallelStrategy, FSDP)
        return "fsdp"
    if isinstance(strategy, DeepSpeedStrategy):
        _check_replaceable(strategy, DeepSpeedStrategy, DeepSpeed)
        return "deepspeed"
    return "ddp" if isinstance(strategy, DDPStrategy) else "single"


def _check_replaceable(strategy: Any, lightnings: type, ours: type) -> None:
    """Ours can take the place of Lightning's own class, but not of a user's subclass of that."""
    if type(strategy) is not lightnings and not isinstance(strategy, ours):
        raise UserError(
            f"{type(strategy).__name__} would not shard this model or weight its loss by token. "
            f"Derive it from {ours.__module__}.{ours.__name__}."
        )


def _device_type(accelerator: Any, distributed: bool) -> str:
    name = accelerator.name() if isinstance(accelerator, Accelerator) else accelerator
    if name in ("auto", "gpu") and torch.cuda.is_available():
        return "cuda"
    if name in ("auto", "gpu") and MPSAccelerator.is_available() and not distributed:
        return "mps"
    if name not in ("auto", "gpu", "cpu", "cuda", "mps"):
        raise UserError(f"trainer.accelerator cannot be {name!r}. Choose auto, cpu, gpu, cuda or mps.")
    if name == "mps" and distributed:
        raise UserError("Apple's GPU runs one process only. Use --trainer.accelerator cpu with this strategy.")
    return {"auto": "cpu", "gpu": "cuda"}.get(name, name)


def _devices_and_nodes(settings: dict[str, Any], device_type: str, distributed: bool) -> tuple[int, int]:
    """The number of processes on each node, and the number of nodes."""
    asked, nodes = settings.get("devices", "auto"), settings.get("num_nodes", 1)
    devices = _device_count(asked, device_type)
    if nodes < 1:
        raise UserError(f"trainer.num_nodes must be at least 1, not {nodes}.")

    launch = external_launch()
    if launch:
        launcher, per_node, world_size = launch
        if devices not in (None, per_node) or nodes not in (1, world_size // per_node):
            raise UserError(
                f"{launcher} started {world_size} processes, {per_node} on each node, but trainer.devices is {asked} "
                f"and trainer.num_nodes {nodes}. Use --trainer.devices auto --trainer.num_nodes 1 to follow {launcher}."
            )
        return per_node, world_size // per_node
    if devices:
        return devices, nodes
    if device_type == "cuda":
        return max(torch.cuda.device_count(), 1), nodes
    return _DEFAULT_CPU_PROCESSES if distributed else 1, nodes


def _device_count(asked: Any, device_type: str) -> int | None:
    """The number of devices that the Trainer's `devices` asks for, or None if it leaves that open."""
    if asked in ("auto", -1, "-1", None):
        return None
    indices = device_indices(asked)
    count = 0
    if indices is not None:
        if device_type == "cpu":
            raise UserError(f"trainer.devices names GPUs ({asked}), and this run is on the CPU. Give a count.")
        count = len(indices)
    elif re.fullmatch(r"\d{1,9}", str(asked)):
        count = int(asked)
    if not 1 <= count <= MAX_DEVICES:
        raise UserError(
            f"trainer.devices must be auto, a count from 1 up to {MAX_DEVICES:,} or a list of GPUs, not {asked!r}."
        )
    return count


def _deepspeed_config(strategy: Any) -> dict[str, Any]:
    if not isinstance(strategy, str):
        return deepspeed_config.load_config(strategy.config)
    stage = int(strategy.removesuffix("_offload")[-1]) if "stage" in strategy else 2
    offload = strategy.endswith("_offload")
    return deepspeed_config.load_config(None, stage, offload, offload_parameters=offload and stage == 3)


def _tensor_parallel_size(strategy: Any, devices: int, nodes: int) -> int:
    if strategy == "tensor_parallel":
        return devices
    if not isinstance(strategy, ModelParallelStrategy):
        return 1
    world_size = devices * nodes
    size, replicas = mesh_sizes(strategy)
    if size == "auto" and replicas == "auto":
        size = devices
    elif size == "auto":
        size = max(world_size // replicas, 1)
    if size < 1 or world_size % size or replicas not in ("auto", world_size // size):
        raise UserError(
            f"tensor_parallel_size ({size}) times data_parallel_size ({replicas}) must be the number of processes, "
            f"{world_size}."
        )
    return size


def _precision(settings: dict[str, Any], deepspeed: dict[str, Any] | None) -> str:
    for plugin in plugins_of(settings):
        if isinstance(plugin, Precision):
            return plugin.precision
    name = str(settings.get("precision") or deepspeed_config.precision_of(deepspeed or {}) or "32-true")
    name = _SHORT_PRECISIONS.get(name, name)
    if name not in _PRECISIONS:
        raise UserError(f"trainer.precision cannot be {name!r}. Choose one of {', '.join(_PRECISIONS)}.")
    return name
