"""Optimisers under sharding: which ones are right on a shard, how much state they keep, and DeepSpeed's own Adam."""

import contextlib
import io
import logging
import os
from collections.abc import Iterator
from pathlib import Path

import torch
from filelock import FileLock
from torch import nn
from torch.optim import Optimizer

from ..errors import UserError
from ..models.module import LanguageModel
from ..models.network import whole_shape

log = logging.getLogger(__name__)

# torch's optimisers that update each number by itself, and those that look at a whole matrix.
_ELEMENTWISE = ("Adadelta", "Adagrad", "Adam", "Adamax", "AdamW", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD")
_WHOLE_MATRIX = ("Adafactor", "LBFGS", "Muon", "SparseAdam")
# The numbers that each of torch's optimisers keeps for one number of a weight, where that is not Adam's two.
_MOMENTS = {"Adafactor": 0, "Adagrad": 1, "ASGD": 1, "Muon": 1, "RMSprop": 1, "SGD": 0}
_ADAM_GROUP_KEYS = ("params", "param_names", "lr", "betas", "eps", "weight_decay")  # Those that DeepSpeed's also has.


def check_shardable(name: str, engine: str) -> None:
    """Refuse the torch optimiser of this name if it would be wrong on the shards of `engine`: FSDP or ZeRO."""
    if name == "Rprop" and engine == "FSDP":
        raise UserError("torch's Rprop fails on FSDP's sharded tensors. Use --trainer.strategy ddp or deepspeed.")
    if "8bit" in name:
        raise UserError(
            f"{name} keeps its state in quantised blocks, which {engine} cannot shard. "
            "Use --optimizer adamw, or --trainer.strategy ddp."
        )
    if name in _WHOLE_MATRIX:
        hint = "muon with --trainer.strategy fsdp or ddp" if name == "Muon" else "adamw, or --trainer.strategy ddp"
        raise UserError(
            f"{name} needs whole matrices, and {engine} gives each rank a part. Use --model.optimizer {hint}."
        )


def check_for_zero(optimizer: Optimizer, allow_untested: bool) -> None:
    """ZeRO hands an optimiser flat pieces of the weights, and nothing fails if that makes its update wrong."""
    for base in type(optimizer).__mro__:
        check_shardable(base.__name__, "ZeRO")
    elementwise = tuple(getattr(torch.optim, name) for name in _ELEMENTWISE)
    if not allow_untested and not isinstance(optimizer, elementwise):
        raise UserError(
            f"ZeRO flattens the weights, so the optimiser {type(optimizer).__name__} is right only if it updates each "
            'number by itself. If it does, set "zero_allow_untested_optimizer": true in the DeepSpeed config.'
        )


def moment_counts(model: LanguageModel) -> dict[nn.Parameter, float]:
    """For each weight, how many tensors of its size the model's optimiser will keep."""
    optimizer, network = model.config.optimizer, model.network
    if not isinstance(optimizer, str):
        count = _MOMENTS.get(optimizer["class_path"].rpartition(".")[2], 2)
        count += sum(bool(optimizer["init_args"].get(option)) for option in ("momentum", "centered", "amsgrad"))
        return dict.fromkeys(model.parameters(), count)
    counts = dict.fromkeys(model.parameters(), 0.5 if optimizer == "adamw8bit" else 2)
    if optimizer == "muon":
        for name, weight in network.blocks.named_parameters("blocks"):
            shape = whole_shape(weight)
            if len(shape) == 2 and network.decays(name, shape):
                counts[weight] = 1
    return counts


def deepspeed_adam(optimizer: Optimizer, offloaded: bool) -> Optimizer:
    """The same AdamW on DeepSpeed's CPU or fused CUDA kernel. Where that cannot be built, `optimizer` itself."""
    from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
    from deepspeed.ops.op_builder import CPUAdamBuilder, FusedAdamBuilder

    if type(optimizer) is not torch.optim.AdamW:
        return optimizer
    groups = []
    for group in optimizer.param_groups:
        if group["amsgrad"] or group["maximize"]:
            return optimizer
        groups.append({key: group[key] for key in _ADAM_GROUP_KEYS if key in group})
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # Its banner about an unfit compiler.
    builder = CPUAdamBuilder() if offloaded else FusedAdamBuilder()
    try:
        with contextlib.redirect_stdout(io.StringIO()), _build_lock(builder.name):
            builder.load(verbose=False)
            return DeepSpeedCPUAdam(groups, adamw_mode=True) if offloaded else FusedAdam(groups, adam_w_mode=True)
    except Exception as error:  # No compiler, no CUDA toolkit or the wrong one: each has an exception of its own.
        log.info("Using torch's fused AdamW, since DeepSpeed's Adam cannot be built: %s", error)
        return optimizer


@contextlib.contextmanager
def _build_lock(name: str) -> Iterator[None]:
    """Hold a lock that the system frees, and delete torch's own, which is a mere file and outlives a killed build."""
    from torch.utils.cpp_extension import get_default_build_root

    root = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or get_default_build_root())
    root.mkdir(parents=True, exist_ok=True)
    with FileLock(root / f"{name}.lm-modules.lock"):
        for stale in (*root.glob(f"{name}/lock"), *root.glob(f"*/{name}/lock")):
            stale.unlink(missing_ok=True)
        yield


def convert_loaded_state(optimizer: Optimizer) -> None:
    """Fit a loaded state to this optimiser. torch's AdamW may have saved it for DeepSpeed's, or the other way round."""
    for group in optimizer.param_groups:
        group.update(optimizer.defaults | group)
    is_deepspeeds = "bias_correction" in optimizer.defaults
    if is_deepspeeds:  # torch's converts the step by itself.
        for state in optimizer.state.values():
            if "step" in state:
                state["step"] = int(state["step"])
