"""How much of a run's change to its weights is undone when they are rounded to 16 bits."""

import warnings
from contextlib import suppress

import torch

from ..models import lora
from ..models.conversion import Tensors, split_by_prefix, stored_tensors
from .checkpoint import LoadedCheckpoint
from .loading import BaseModelChanged, starting_weights

_NOTICEABLE_ROUNDING = 0.02  # The share of a run's change that rounding may undo.
_ROUNDING_SAMPLES = 2**18  # Values of each tensor.


def survives_rounding(checkpoint: LoadedCheckpoint, dtype: torch.dtype) -> bool:
    """Whether `dtype` keeps what LoRA, DPO or GRPO has trained. The last two move the weights very little."""
    start = _tensors_before_training(checkpoint) if _is_grpo(checkpoint) else _stored_start(checkpoint)
    return _undone_share(start, checkpoint.tensors, dtype) < _NOTICEABLE_ROUNDING


def _is_grpo(checkpoint: LoadedCheckpoint) -> bool:
    objective = checkpoint.saved_settings.get("objective")
    return isinstance(objective, dict) and objective.get("name") == "GRPO"


def warn_of_rounding(checkpoint: LoadedCheckpoint, dtype: str) -> None:
    """Warn if an export in `dtype` undoes a noticeable share of the run's change, and name a type that keeps it."""
    start = _tensors_before_training(checkpoint)
    undone = _undone_share(start, checkpoint.tensors, getattr(torch, dtype))
    if undone < _NOTICEABLE_ROUNDING:
        return
    keeps = "float16" if _undone_share(start, checkpoint.tensors, torch.float16) < _NOTICEABLE_ROUNDING else "float32"
    or_peft = ", and so does --format peft" if checkpoint.adapter else ""
    warnings.warn(
        f"Rounding to {dtype} undoes {undone:.0%} of the change that this run made to its weights. "
        f"--dtype {keeps} keeps it{or_peft}.",
        stacklevel=2,
    )


def _undone_share(start: Tensors, end: Tensors, dtype: torch.dtype) -> float:
    """The share of the way from `start` to `end` that is gone once both are rounded to `dtype`.

    A change below half a step of the type rounds back to where it began, if it began on a step. Rounding errors that
    point elsewhere than the change are noise, and do not count.
    """
    total = kept = 0.0
    stored = stored_tensors(start)
    for name, tensor in stored_tensors(end).items():
        if not tensor.is_floating_point() or name not in stored or stored[name].shape != tensor.shape:
            continue
        stride = tensor.numel() // _ROUNDING_SAMPLES | 1  # Odd, so that it does not stay in one column.
        before = start[name].flatten()[::stride].double()
        after = end[name].flatten()[::stride].double()
        change = after - before
        total += stride * float(change @ change)
        kept += stride * float(change @ (after.to(dtype).double() - before.to(dtype).double()))
    return 1 - kept / total if total else 0.0


def _tensors_before_training(checkpoint: LoadedCheckpoint) -> Tensors:
    """`_stored_start`, or else the run's --weights. Empty if none is at hand."""
    stored = _stored_start(checkpoint)
    if stored:
        return stored
    with suppress(BaseModelChanged):
        start = starting_weights(checkpoint)
        if start is not None:
            return start.tensors
    return {}


def _stored_start(checkpoint: LoadedCheckpoint) -> Tensors:
    """LoRA's frozen weights, or the reference of DPO or GRPO. Empty if the checkpoint has neither."""
    if isinstance(checkpoint.tensors, lora.Merged):
        return checkpoint.tensors.stored
    if checkpoint.saved_settings.get("objective") == "dpo" or _is_grpo(checkpoint):
        return split_by_prefix(checkpoint.extra_tensors, "reference.")[0]
    return {}
