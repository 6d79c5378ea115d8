"""The summary that `fit` prints before it starts."""

import platform
from pathlib import Path

import pytorch_lightning
import torch

from ..callbacks.storage.secrets import without_secrets
from ..data.batches.auto import MOST_TEXT_TOKENS, PASSES
from ..models import lora
from ..models.config import Affects
from ..ops import cpu
from ..strategies.select import bytes_per_device, sharding_of
from ..version import __version__
from .gpu_defaults import fast_precision
from .memory import format_bytes
from .resolve import Run
from .resume import Branch, Complete, Refuse, Resume, ResumePlan
from .settings import MODEL_PARTS

_WIDE = 512  # On a CPU, a narrower model gains little from bfloat16.
_TOKENS_SHOWN = 6


def summary(run: Run, plan: ResumePlan) -> str:
    """One labelled line or paragraph for each thing that the user should know of the run."""
    config, layout = run.config, run.layout
    sizes = bytes_per_device(run.model, layout, accumulates=config.trainer["accumulate_grad_batches"] > 1)
    checkpoint = plan.checkpoint if isinstance(plan, Resume | Branch | Complete) else None
    memory = ", ".join(f"{kind} {format_bytes(count)}" for kind, count in sizes.items())
    lines = {
        "Model": f"{type(run.model).__name__}, {_model_settings(run)}",
        "Weights": _weights(run, checkpoint),
        "State": without_secrets(config.state),
        "Parameters": _parameters(run),
        "Kernel": run.model.network.kernel(torch.device(layout.device_type)),
        "Data": run.data.describe() if config.data["path"] else "none yet: give --data.path",
        "Context": _context(run),
        "Tokens": _tokens(run),
        "Length": _length(run),
        "Schedule": _schedule(run),
        "Benchmarks": run.callbacks["benchmarks"].describe() if "benchmarks" in run.callbacks else "",
        "Precision": _precision(run),
        "Compile": "the blocks, through torch.compile, so the first steps are slow" if run.model.config.compile else "",
        "Devices": _devices(run),
        "Per device": f"{memory}, before activations",
        "Faster": _faster_settings(run),
        "Not used": _unused_flags(run),
        "Versions": _versions(),
    }
    if config.data["path"] and not config.trainer["fast_dev_run"]:
        folder_lines = {"Start": _start(run, plan, checkpoint), "Saves": _saves(run), "Run folder": str(run.folder)}
        lines |= without_secrets(folder_lines)
    return "\n".join(f"{name:<12}{text}".replace("\n", "\n" + 12 * " ") for name, text in lines.items() if text)


def _model_settings(run: Run) -> str:
    """The main sizes, and whatever else was chosen away from its default."""
    settings, defaults, chosen = run.model.settings, run.model.defaults(), run.choice.settings
    names: list[str] = [name for name in ("version", "n_layer", "n_embd", "n_head", "vocab_size") if name in settings]
    for name in settings:
        if name in chosen and name not in names and chosen[name] != defaults.get(name):
            names.append(name)
    training = run.model.setting_names(Affects.TRAINING, Affects.SPEED)
    words = []
    for name in sorted(names, key=lambda name: name in training):
        value = chosen[name] if name in MODEL_PARTS else settings[name]
        if isinstance(value, dict) and "class_path" in value:
            given = without_secrets(value.get("init_args") or {})
            arguments = ", ".join(f"{key}={item}" for key, item in given.items())
            words.append(f"{name} {value['class_path']}({arguments})")
        elif not isinstance(value, dict):
            words.append(f"{name} {value}")
    return ", ".join(words)


def _weights(run: Run, checkpoint: Path | None) -> str:
    weights, source = run.choice.weights, run.config.weights
    if weights is None or source is None:
        return str(checkpoint or f"fresh, from seed {run.config.seed_everything}")
    if checkpoint:
        return f"{checkpoint}; the run began from {without_secrets(source)}"
    line = without_secrets(source)
    if Path(source).expanduser().is_dir() and weights.path.is_file():  # A folder stands for one of its files.
        line = str(weights.path)
    if run.choice.overruled:
        line += f"; in place of the config's, they set {', '.join(run.choice.overruled)}"
    if run.config.data["path"] and run.data.tokenizer_note:
        line += f"\n{run.data.tokenizer_note}"
    return line


def _parameters(run: Run) -> str:
    trainable = sum(weight.numel() for weight in run.model.parameters() if weight.requires_grad)
    counts = f"{trainable:,} trainable, {run.parameters - trainable:,} frozen"
    if run.model.config.lora_rank and (left_out := lora.left_without_adapters(run.model.network)):
        counts += f"\nno adapter on {left_out}"
    ids = run.model.config.lora_tokens
    if ids in ("auto", []):
        return counts
    names = {}
    if run.config.data["path"] and run.data.tokenizer:
        names = {index: name for name, index in run.data.tokenizer.named_ids.items()}
    shown = ", ".join(names.get(index, f"token {index}") for index in ids[:_TOKENS_SHOWN])
    if len(ids) > _TOKENS_SHOWN:
        shown += f" and {len(ids) - _TOKENS_SHOWN:,} more"
    return f"{counts}\nbeside the adapters, the embedding and head rows of {shown} are trained"


def _context(run: Run) -> str:
    """Why `ctx_len: auto` has its value."""
    if "ctx_len" not in run.command.info.auto:
        return ""
    return f"data.ctx_len {run.data.ctx_len:,}, {run.data.row_format.limited_by or 'chosen for the data'}"


def _tokens(run: Run) -> str:
    sample = f"context {run.data.ctx_len:,}"
    if run.tokens_per_sample != run.data.ctx_len:
        sample = f"a mean {'prompt' if run.config.data['prompts'] else 'example'} of {run.tokens_per_sample:,}"
    accumulation, replicas = run.config.trainer["accumulate_grad_batches"], run.layout.data_parallel_size
    factors = f"{sample} × batch {run.data.micro_bsz} × accumulation {accumulation} × replicas {replicas}"
    words = f"{run.tokens_per_step:,} a step ({factors}), {run.tokens_per_step * run.length.epoch_steps:,} an epoch"
    count, new_tokens = run.model.objective.completion_shape()
    if count:
        words += f"\nbeside those, {count * run.length.samples_per_step:,} completions of up to {new_tokens:,} a step"
    return words


def _length(run: Run) -> str:
    config, trainer = run.config, run.config.trainer
    words = f"{run.length.epoch_steps:,} steps an epoch, "
    if run.last_step is None:
        words += "no fixed length"
    else:
        samples = run.progress.samples + (run.last_step - run.progress.step) * run.length.samples_per_step
        words += f"{run.last_step:,} steps in all: {samples * run.tokens_per_sample:,} tokens"
        if config.data["path"] and not trainer["overfit_batches"]:
            passes = samples / run.data.samples_per_pass
            words += f", {passes:,.2f} passes" if passes >= 0.1 else f", {passes:.2g} passes"
    auto_passes = run.command.info.auto.get("max_passes", PASSES)
    is_bounded = auto_passes == config.max_passes and auto_passes < PASSES
    if is_bounded and not run.data.has_answers and not config.data["mix"]:
        words += f"\nplain text is bounded at {MOST_TEXT_TOKENS:,} tokens: --max_passes or --max_tokens trains on more"
    if trainer["max_time"]:
        words += f"\nat most for the time {trainer['max_time']}"
    if trainer["overfit_batches"]:
        words += f"\noverfit_batches {trainer['overfit_batches']}: the first batches, again and again"
    if trainer["fast_dev_run"]:
        words += f"\nfast_dev_run: it stops after step {int(trainer['fast_dev_run'])}, and keeps nothing"
    return words


def _schedule(run: Run) -> str:
    if "lr" not in run.callbacks:
        return "none: the optimiser's own learning rate"
    return run.callbacks["lr"].describe(run.schedule_steps)


def _precision(run: Run) -> str:
    words = f"{run.layout.precision}, matmul_precision {run.config.matmul_precision}"
    if run.precision_source == "run":
        return f"{words}: the run keeps its own"
    if run.precision_source and run.layout.device_type == "cuda":
        return f"{words}: the fastest on this GPU. --precision fp32 is exact"
    return words


def _devices(run: Run) -> str:
    words = run.layout.description
    if run.layout.engine == "fsdp":
        sharding = sharding_of(run.model, run.layout)
        if sharding.shards < run.layout.data_parallel_size:
            words += ", sharded within each node"
        if run.config.trainer["accumulate_grad_batches"] > 1:
            words += f", reducing gradients {'once an update' if sharding.reduces_once else 'in each micro-batch'}"
    return words


def _faster_settings(run: Run) -> str:
    """Settings that are clearly faster for this model on this hardware."""
    if run.layout.precision != "32-true":
        return ""
    if run.layout.device_type == "cuda":
        return f"try --trainer.precision {fast_precision(run.trainer_arguments)}"
    is_wide = run.model.network.head.weight.shape[1] >= _WIDE
    has_bf16 = run.layout.device_type == "cpu" and cpu.has_feature("avx512_bf16")
    return "try --precision bf16" if is_wide and has_bf16 else ""


def _unused_flags(run: Run) -> str:
    by_reason: dict[str, list[str]] = {}
    for name, reason in run.config.rwkv_lm.unused.items():
        by_reason.setdefault(reason, []).append(f"--{name}")
    return "; ".join(f"{', '.join(flags)}: {reason}" for reason, flags in by_reason.items())


def _versions() -> str:
    packages = f"torch {torch.__version__}, pytorch-lightning {pytorch_lightning.__version__}"
    return f"lm-modules {__version__}, {packages}, Python {platform.python_version()}"


def _start(run: Run, plan: ResumePlan, checkpoint: Path | None) -> str:
    if isinstance(plan, Refuse):  # Only a dry run gets this far.
        return f"refused: {plan.message}"
    if isinstance(plan, Branch):
        return f"from {checkpoint}, with its optimiser, at the first sample of the new data"
    return f"from {checkpoint}" if checkpoint else f"at step {run.length.first_step:,}, from no checkpoint"


def _saves(run: Run) -> str:
    saver = run.callbacks.get("checkpoint")
    if saver is None:
        return ""
    is_sharded, parts = run.layout.engine not in ("single", "ddp"), []
    if saver.background:
        sizes = bytes_per_device(run.model, run.layout)
        megabytes = (sizes["weights"] + sizes["optimizer"]) / 1e6
        parts.append(f"in the background, from a copy of {megabytes:,.1f} MB in main memory")
        if is_sharded:
            parts[0] += f" on each rank, and {run.parameters * 4 / 1e6:,.1f} MB of whole weights on rank 0"
    if saver.frozen_once:
        parts.append("the frozen weights each time, as they are in shards" if is_sharded else "the frozen weights once")
    if saver.mirror:
        parts.append(f"mirrored to {saver.mirror}")
    return "; ".join(parts)
