"""What `fit` prints before it starts."""

import platform

import pytorch_lightning
import torch

from .. import __version__
from ..models.module import TRAINING_SETTINGS
from .run import Run


def summary(run: Run) -> str:
    model, data, plan = run.model, run.data, run.plan
    trainable = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    frozen = run.parameters - trainable
    sample = f"context {data.ctx_len:,}"
    if run.tokens_per_sample != data.ctx_len:
        sample = f"a mean example of {run.tokens_per_sample:,}"
    factors = (
        f"{sample} × batch {data.micro_bsz} × accumulation {run.accumulation} × replicas {plan.data_parallel_size}"
    )
    length = "no fixed length" if run.total_steps is None else f"{run.total_steps:,} steps in all"
    schedule = run.callbacks.get("lr")
    memory = ", ".join(f"{kind} {_size(size)}" for kind, size in plan.bytes_per_device.items())
    lines = {
        "Model": f"{type(model).__name__}, {_describe_settings(run)}",
        "Weights": _describe_weights(run),
        "Parameters": f"{trainable:,} trainable, {frozen:,} frozen",
        "Kernel": model.network.kernel(plan.device),
        "Data": data.describe() if run.config.data.path else "none yet: give --data.path",
        "Tokens": f"{run.tokens_per_step:,} a step ({factors}), {run.tokens_per_step * data.epoch_steps:,} an epoch",
        "Length": f"{data.epoch_steps:,} steps an epoch, {length}",
        "Schedule": schedule.describe(run.total_steps) if schedule else "none: the optimiser's own rate",
        "Precision": f"{plan.precision}, matmul_precision {run.config.matmul_precision}",
        "Devices": plan.description,
        "Per device": f"{memory}, before activations",
        "Versions": _versions(),
        "Run folder": str(run.folder.path) if run.config.data.path else "",
    }
    return "\n".join(f"{name:<12}{text}" for name, text in lines.items() if text)


def _describe_settings(run: Run) -> str:
    """The main sizes, and whatever else was chosen away from its default."""
    defaults, chosen = run.model.defaults(), run.program.choice.settings
    main = ("version", "n_layer", "n_embd", "n_head", "vocab_size")
    settings = run.model.settings
    names = [name for name in main if name in settings]
    names += [name for name in settings if name in chosen and name not in main and chosen[name] != defaults.get(name)]
    names.sort(key=lambda name: name in TRAINING_SETTINGS)
    return ", ".join(f"{name} {settings[name]}" for name in names if not isinstance(settings[name], dict))


def _describe_weights(run: Run) -> str:
    choice = run.program.choice
    if choice.weights is None:
        return f"fresh, from seed {run.config.seed_everything}"
    overruled = f"; in place of the config's, they set {', '.join(choice.overruled)}" if choice.overruled else ""
    return f"{run.config.weights}{overruled}"


def _size(count: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count / 1e3:.1f} kB"


def _versions() -> str:
    packages = f"torch {torch.__version__}, pytorch-lightning {pytorch_lightning.__version__}"
    return f"lm-modules {__version__}, {packages}, Python {platform.python_version()}"
