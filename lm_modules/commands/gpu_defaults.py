"""What a command chooses on a GPU where no setting says otherwise: the precision, and whether to compile."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import torch
from pytorch_lightning.callbacks import Timer

from ..callbacks.throughput import known_peak
from ..models.module import LanguageModel
from ..ops import cuda
from ..strategies.layout import Layout, device_indices, gives_precision, read_layout
from .config import Config

# Compiling takes about a minute, and saves about a quarter of the time.
_REPAYS_AFTER = 300.0  # Seconds of eager training.
_UTILISATION = 0.25  # Of the card's peak, in an eager step.
_USUAL_PEAK = 150.0  # TFLOP/s in 16 bits, for a card that the table lacks.
_LAUNCH_SECONDS = 2e-3  # To launch a block's kernels for one micro-batch, however small.


def leaves_precision_open(config: Config, trainer_arguments: Mapping[str, Any]) -> bool:
    """Whether no setting chooses a precision. To allow tf32 is to choose float32."""
    return config.matmul_precision == "highest" and not gives_precision(dict(trainer_arguments))


def fast_precision(trainer_arguments: Mapping[str, Any]) -> str:
    """The fastest precision that trains safely on all of the Trainer's devices, by Lightning's name."""
    layout = read_layout(dict(trainer_arguments))
    if layout.device_type != "cuda":
        return "32-true"
    wanted = device_indices(trainer_arguments.get("devices")) or range(layout.devices)
    present = [index for index in wanted if index < torch.cuda.device_count()]  # A dry run may have none.
    return "bf16-mixed" if all(map(cuda.is_ampere_or_later, present)) else "16-mixed"


def repays_compiling(config: Config, model: LanguageModel, layout: Layout, steps: int | None, tokens: int) -> bool:
    """Whether a run of so many updates, of so many tokens each, is long enough to win back the compiler's time."""
    if layout.device_type != "cuda" or layout.zero_stage == 3 or config.trainer["fast_dev_run"]:
        return False
    if not model.batches_hold_all_tokens:  # Sampling takes most of the time, and is not compiled.
        return False
    # Not all of transformers' blocks compile to one graph, and tensor parallelism's fail to where lengths vary.
    if model.network.transformers_config is not None or layout.tensor_parallel_size > 1:
        return False
    limit: str | timedelta | dict[str, int] | None = config.trainer["max_time"]
    if limit and (Timer(limit).time_remaining() or 0) < _REPAYS_AFTER:
        return False
    if steps is None:
        return True
    name = torch.cuda.get_device_name(0) if torch.cuda.is_available() else ""
    speed = _UTILISATION * 1e12 * (known_peak(name, layout.precision) or _USUAL_PEAK) * layout.world_size
    computing = tokens * model.flops_per_token(model.ctx_len) / speed
    launching = _LAUNCH_SECONDS * len(model.network.blocks) * config.trainer["accumulate_grad_batches"]
    return steps * max(computing, launching) >= _REPAYS_AFTER
