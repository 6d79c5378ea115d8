"""Which optimisers an engine can run, and DeepSpeed's compiled Adam in place of torch's where it can be built."""

import contextlib
import io
import logging
import os
from collections.abc import Iterator
from pathlib import Path

import torch
from filelock import FileLock
from torch.optim import Optimizer

from ..errors import UserError

log = logging.getLogger(__name__)

# torch's optimisers that update each number by itself. The others of torch's look at a whole matrix.
_BY_ELEMENT = ("Adadelta", "Adagrad", "Adam", "Adamax", "AdamW", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD")
_BY_MATRIX = ("Adafactor", "LBFGS", "Muon", "SparseAdam")
_SHARED_KEYS = ("params", "param_names", "lr", "betas", "eps", "weight_decay")


def check_name(name: str, engine: str) -> None:
    """Refuse one of torch's optimisers that would be wrong on a part of a matrix."""
    if (name, engine) == ("Rprop", "FSDP"):
        raise UserError("torch's Rprop fails on FSDP's sharded tensors. Use --trainer.strategy ddp or deepspeed.")
    if name in _BY_MATRIX:
        hint = "muon with --trainer.strategy fsdp or ddp" if name == "Muon" else "adamw, or --trainer.strategy ddp"
        raise UserError(
            f"{name} needs whole matrices, and {engine} gives each rank a part. Use --model.optimizer {hint}."
        )


def check_for_zero(optimizer: Optimizer, vouched_for: bool) -> None:
    """ZeRO hands an optimiser flat pieces of the weights, and nothing fails if that makes its update wrong."""
    names = [kind.__name__ for kind in type(optimizer).__mro__]
    for name in names:
        check_name(name, "ZeRO")
    if not vouched_for and not isinstance(optimizer, tuple(getattr(torch.optim, name) for name in _BY_ELEMENT)):
        raise UserError(
            f"ZeRO flattens the weights, so the optimiser {names[0]} is right only if it updates each number by "
            'itself. If it does, set "zero_allow_untested_optimizer": true in the DeepSpeed config.'
        )


def compiled_adam(optimizer: Optimizer, offloaded: bool) -> Optimizer:
    """The same AdamW with DeepSpeed's CPU or fused CUDA kernel, or else `optimizer` itself."""
    from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
    from deepspeed.ops.op_builder import CPUAdamBuilder, FusedAdamBuilder

    if type(optimizer) is not torch.optim.AdamW or any(g["amsgrad"] or g["maximize"] for g in optimizer.param_groups):
        return optimizer
    groups = [{key: group[key] for key in _SHARED_KEYS if key in group} for group in optimizer.param_groups]
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # Its banner about an unfit compiler.
    builder = (CPUAdamBuilder if offloaded else FusedAdamBuilder)()
    try:
        with contextlib.redirect_stdout(io.StringIO()), _sole_builder(builder.name):
            builder.load(verbose=False)
            return DeepSpeedCPUAdam(groups, adamw_mode=True) if offloaded else FusedAdam(groups, adam_w_mode=True)
    except Exception as error:  # No compiler, no CUDA toolkit or the wrong one: each has an exception of its own.
        log.info("Using torch's fused AdamW, since DeepSpeed's Adam cannot be built: %s", error)
        return optimizer


@contextlib.contextmanager
def _sole_builder(name: str) -> Iterator[None]:
    """torch's lock on a build is a mere file, which outlives a killed build. The system frees this one."""
    from torch.utils.cpp_extension import get_default_build_root

    root = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or get_default_build_root())
    root.mkdir(parents=True, exist_ok=True)
    with FileLock(root / f"{name}.lm-modules.lock"):
        for stale in (*root.glob(f"{name}/lock"), *root.glob(f"*/{name}/lock")):
            stale.unlink(missing_ok=True)
        yield


def adopt_state(optimizer: Optimizer) -> None:
    """After a load: the run may have been saved on a machine that had the other implementation."""
    for group in optimizer.param_groups:
        group.update(optimizer.defaults | group)
    if "bias_correction" in optimizer.defaults:  # DeepSpeed's. torch's converts the step by itself.
        for state in optimizer.state.values():
            if "step" in state:
                state["step"] = int(state["step"])
