"""All that reaches into a running DeepSpeed engine, and what DeepSpeed needs in order to run on CPU processes.

`zero` is the engine's ZeRO optimiser, which wraps the torch optimiser.
"""

import os
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import UserError

CPU_DEVICE = torch.device("cpu", 0)  # DeepSpeed takes the index of a rank's device, and a plain CPU device has none.

FlatShapes = Sequence[Mapping[str, torch.Size]]  # For each flat tensor, the weights that have pieces in it on any rank.


def import_deepspeed() -> None:
    """Import DeepSpeed, without its warning that there is no GPU."""
    if not torch.cuda.is_available():
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
    try:
        import deepspeed  # noqa: F401
    except ModuleNotFoundError as error:
        raise UserError(
            f"DeepSpeed is not installed ({error}); it runs on Linux. Use --trainer.strategy fsdp."
        ) from None


def use_cpu() -> None:
    """Have DeepSpeed run on the CPU, even beside a GPU. Call this before it joins the process group."""
    import deepspeed
    from deepspeed.accelerator import get_accelerator, set_accelerator
    from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator

    if get_accelerator().device_name() != "cpu":
        set_accelerator(CPU_Accelerator())
    # Otherwise it compiles a shared-memory all-reduce for minutes, and a killed build blocks the next run.
    deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}


def process_group() -> Any:
    """The process group of all ranks that the engine makes for itself."""
    from deepspeed.utils import groups

    return groups._get_data_parallel_group()


def flat_shapes(engine: Any) -> FlatShapes:
    return engine._get_zero_param_shapes()


def is_partitioned(weight: Tensor) -> bool:
    """Whether ZeRO-3 has taken over this weight."""
    return hasattr(weight, "ds_id")


def keep_gathered(weight: Any) -> None:
    """ZeRO-3 gathers a weight only while its module runs, but a `loss` may use a bare parameter at any time."""
    weight.is_external_param = True


def load_engine_file(path: str | Path, mmap: bool = False) -> dict[str, Any]:
    """Load one of the engine's checkpoint files. DeepSpeed's own reader would run any code in it."""
    import_deepspeed()
    from deepspeed.runtime.fp16 import loss_scaler
    from deepspeed.runtime.zero.config import ZeroStageEnum
    from deepspeed.utils.tensor_fragment import fragment_address

    scalers = [x for x in vars(loss_scaler).values() if isinstance(x, type) and x.__module__ == loss_scaler.__name__]
    try:
        with torch.serialization.safe_globals([*scalers, ZeroStageEnum, fragment_address]):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except pickle.UnpicklingError as error:
        raise UserError(f"{path} is damaged, or holds more than tensors and DeepSpeed's own state.") from error


@contextmanager
def own_file_access(engine: Any, write: Callable[[Any, str], None]) -> Iterator[None]:
    """Have the engine write its files through `write`, and read them through `load_engine_file`."""
    from deepspeed.runtime.checkpoint_engine import TorchCheckpointEngine

    class Files(TorchCheckpointEngine):
        def save(self, state_dict: Any, path: str) -> None:
            write(state_dict, path)

        def load(self, path: str, map_location: Any = None) -> Any:
            return load_engine_file(path)

    original = engine.checkpoint_engine
    engine.checkpoint_engine = Files()
    try:
        yield
    finally:
        engine.checkpoint_engine = original


@contextmanager
def without_children(module: Any, names: Sequence[str]) -> Iterator[None]:
    """Hide some children of the engine's module. It saves and loads every frozen weight, in the state dict or not."""
    hidden = {name: getattr(module, name) for name in names}
    for name in hidden:
        setattr(module, name, None)
    try:
        yield
    finally:
        for name, child in hidden.items():
            setattr(module, name, child)


@contextmanager
def skip_step_above(zero: Any, limit: float) -> Iterator[None]:
    """Hide the gradients from the torch optimiser, so that its step changes nothing, if their norm is above `limit`."""
    hidden: dict[Tensor, Tensor | None] = {}

    def hide(optimizer: Any, *_: Any) -> None:
        if zero._global_grad_norm <= limit:  # A NaN is hidden too.
            return
        for group in optimizer.param_groups:
            for flat in group["params"]:
                hidden[flat] = flat.grad
                flat.grad = None

    def restore(*_: Any) -> None:  # With offloading, a gradient's buffer is used again.
        while hidden:
            flat, gradient = hidden.popitem()
            flat.grad = gradient

    with ExitStack() as hooks:
        for optimizer in (zero.optimizer, getattr(zero, "backup_optimizer", None)):
            if optimizer is not None:
                hooks.enter_context(optimizer.register_step_pre_hook(hide))
                hooks.enter_context(optimizer.register_step_post_hook(restore))
        yield


@contextmanager
def reduce_in_order(engine: Any) -> Iterator[None]:
    """At stages 1 and 2, have one backward pass reduce every trained weight's gradient, from the last to the first.

    The engine fills its buckets with gradients as they come, and adds the ranks' buckets without a look at what they
    hold. So ranks that use other layers, or the same in another order, would add the gradients of different weights.
    """
    zero = engine.optimizer
    group_of = {weight: index for index, group in enumerate(zero.bit16_groups) for weight in group}
    waiting = [weight for weight in engine.module.parameters() if weight in group_of and weight.requires_grad]
    ready: set[Tensor] = set()
    process, finish = zero.process_gradients, engine.allreduce_gradients

    def process_in_order(weight: Tensor, group: int) -> None:
        ready.add(weight)
        while waiting and waiting[-1] in ready:
            weight = waiting.pop()
            process(weight, group_of[weight])

    def finish_with_unused(*args: Any, **kwargs: Any) -> None:
        while waiting:
            weight = waiting.pop()
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
            process(weight, group_of[weight])
        finish(*args, **kwargs)

    zero.process_gradients = process_in_order
    engine.allreduce_gradients = finish_with_unused
    try:
        yield
    finally:
        del zero.process_gradients, engine.allreduce_gradients
