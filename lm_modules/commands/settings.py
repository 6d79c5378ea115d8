"""The settings of `fit`, `validate` and `test`: their names, types and ranges, and the help that lists them."""

import inspect
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass
from difflib import SequenceMatcher, get_close_matches
from functools import cache
from typing import Any, Literal

from jsonargparse import ArgumentParser, Namespace
from pytorch_lightning import Trainer

from .. import callbacks
from ..data.datamodule import TokenData
from ..errors import NEAR, UserError
from ..inference.during_training import Benchmarks, Samples
from ..objectives import WITH_ARGUMENTS
from .command_line import CommandLine, flatten
from .parsing import check_upper_limits
from .rwkv_lm import RWKV_LM_FLAGS

MAX_GLOBAL_SEED = 2**32 - 1  # NumPy's global generator takes no more.

# Each has a section of its own, since a second config file would replace the whole of `trainer.callbacks`.
CALLBACKS: dict[str, type] = {
    "lr": callbacks.LRSchedule,
    "throughput": callbacks.Throughput,
    "divergence_guard": callbacks.DivergenceGuard,
    "file_log": callbacks.FileLog,
    "wandb_log": callbacks.WandbLog,
    "loss_plot": callbacks.LossPlot,
    "benchmarks": Benchmarks,
    "samples": Samples,
    "epoch_checkpoint": callbacks.EpochCheckpoint,
    "checkpoint": callbacks.RunCheckpoint,
    "graceful_stop": callbacks.GracefulStop,
}
SECTIONS: dict[str, type] = {"data": TokenData, "trainer": Trainer, **CALLBACKS}
# Settings of the model that are a name or a class with arguments. `--optimizer` is short for `--model.optimizer`.
MODEL_PARTS = ("optimizer", "objective")
MODEL_KEYS = ("model", *MODEL_PARTS)

TRAINER_DEFAULTS = {
    "gradient_clip_val": 1.0,
    "log_every_n_steps": 10,
    "logger": False,
    "enable_checkpointing": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}


@dataclass(frozen=True)
class Options:
    """The settings that stand in no section.

    Args:
        run_dir: The run's folder. By default, one under runs/ named by a hash.
        weights: A run folder, checkpoint, weight file, transformers folder, hub name or URL.
        load_partial: Tensors that the weights lack keep their initial values.
        state: An RWKV state file, from which every sample starts.
        ckpt_path: A checkpoint to resume from, or `last` or `best`.
        max_tokens: The run's length, in tokens.
        max_passes: The run's length, in passes. `auto` suits a fine-tune.
        validations: Validate before the first update, and about this many times after it.
        epoch_begin: Start as if this many epochs had passed.
        dry_run: Print the summary and stop. No model is allocated.
        seed_everything: Fixes the initial weights, the batches and dropout.
        matmul_precision: torch's setting. `high` allows tf32.
    """

    run_dir: str | None = None
    weights: str | None = None
    load_partial: bool = False
    state: str | None = None
    ckpt_path: str | None = None
    max_tokens: int | None = None
    max_passes: float | Literal["auto"] | None = None
    validations: int | None = None
    epoch_begin: int = 0
    dry_run: bool = False
    seed_everything: int = 42
    matmul_precision: Literal["highest", "high", "medium"] = "highest"


@dataclass(frozen=True)
class ScoringOptions(Options):
    """The settings of `validate` and `test` that stand in no section.

    Args:
        whole_documents: RWKV: score each document whole, carrying the state, and not in windows.
        by_position: Also report the loss by the length of the context.
        position_plot: Draw that in this picture file, such as positions.png.
    """

    whole_documents: bool = False
    by_position: bool = False
    position_plot: str | None = None


OPTIONS: dict[str, type[Options]] = {"fit": Options, "validate": ScoringOptions, "test": ScoringOptions}

_SMALLEST = {
    "epoch_begin": 0,
    "max_tokens": 1,
    "validations": 1,
    "trainer.accumulate_grad_batches": 1,
    "trainer.check_val_every_n_epoch": 1,
    "trainer.num_sanity_val_steps": -1,
    "trainer.limit_val_batches": 0,
    "trainer.limit_test_batches": 0,
    "trainer.limit_predict_batches": 0,
    "trainer.overfit_batches": 0,
    "trainer.fast_dev_run": 0,
    "trainer.gradient_clip_val": 0,
    "trainer.min_steps": 0,
    "trainer.min_epochs": 0,
    "trainer.log_every_n_steps": 0,
    "trainer.reload_dataloaders_every_n_epochs": 0,
}
_ABOVE_ZERO = ("max_passes", "trainer.val_check_interval", "trainer.limit_train_batches")

# What other trainers call our settings.
_OTHER_TRAINERS = {
    "learning_rate": "lr.init",
    "min_lr": "lr.final",
    "batch_size": "data.micro_bsz",
    "block_size": "data.ctx_len",
    "max_iters": "trainer.max_steps",
    "epochs": "max_passes",
    "output_dir": "run_dir",
    "seed": "seed_everything",
    "num_train_epochs": "max_passes",
    "per_device_train_batch_size": "data.micro_bsz",
    "gradient_accumulation_steps": "trainer.accumulate_grad_batches",
    "gradient_checkpointing": "model.grad_cp",
    "max_grad_norm": "trainer.gradient_clip_val",
    "max_seq_length": "data.ctx_len",
}

_FIT_HELP = """\
usage: lm-modules fit --config FILE [--name value] ...

What to train:
  --config FILE                        A path, or a bundled name such as rwkv.yaml. Files apply in order, then flags
  --weights SOURCE                     Start from a run, a weight file, a transformers folder or a hub name
  --model CLASS                        RWKV, LLaMA, Qwen35, NanoGPT, HuggingFaceLM, or an import path
  --model.n_layer N                    The number of blocks
  --model.n_embd N                     The width
  --model.grad_cp true                 Activation checkpointing, to save memory

Data:
  --data.path PATH                     Text, records or tokens: a file, a folder, a glob, a URL or a list of them
  --data.val_path PATH                 Validation data. By default, a part of data.path
  --data.tokenizer NAME                char, byte, world, bpe:8192, a file or a hub name. By default, the weights' own
  --data.ctx_len N                     The sequence length in tokens, or auto
  --data.micro_bsz N                   Samples in one forward pass on one device
  --data.pack true                     Fill each row with several examples

Length:
  --trainer.max_steps N                In optimiser updates
  --max_tokens N                       In tokens
  --max_passes N                       In passes over the data

Optimisation:
  --lr.init X                          The peak learning rate
  --lr.final X                         The learning rate of the last update
  --lr.warmup_steps N                  Updates of linear warm-up
  --lr.decay KIND                      cosine, linear, exp, wsd or constant
  --optimizer NAME                     adamw, adamw8bit, muon, or a class of torch.optim, with --optimizer.NAME
  --objective NAME                     lm, dpo, grpo, distill or an import path. --objective.help lists the arguments
  --trainer.accumulate_grad_batches N  Micro-batches in an update

Devices:
  --trainer.precision KIND             32-true, bf16-mixed or 16-mixed. By default, the fastest on a GPU
  --trainer.devices N                  GPUs on each node, or CPU processes
  --trainer.strategy NAME              ddp, fsdp, tensor_parallel, or deepspeed_stage_1, _2 or _3

The run:
  --run_dir FOLDER                     By default, one under runs/. The same command resumes the run there
  --ckpt_path FILE                     Resume from this checkpoint, or from `last` or `best`
  --trainer.val_check_interval N       Validate every N updates. By default, after each epoch
  --checkpoint.every_n_steps N         Save every N updates. By default, after each epoch
  --wandb_log.project NAME             Log to Weights & Biases too
  --benchmarks.tasks A,B               Run these lm-eval tasks too
  --dry_run                            Print the summary and stop
  --print_config                       Print all the settings and stop
"""
_SCORING_HELP = """\
usage: lm-modules {command} --weights SOURCE [--name value] ...

What to score:
  --weights SOURCE          A run, a checkpoint, a weight file, a transformers folder or a hub name
  --data.path PATH          Score all of this corpus. By default, the split that the weights' run held out
  --data.ctx_len N          Tokens in a window. By default, the model's
  --data.micro_bsz N        Windows in one forward pass
  --trainer.precision KIND  32-true, bf16-mixed, 16-mixed or bf16-true. By default, the fastest on a GPU

Long contexts:
  --whole_documents         RWKV: score each document whole, carrying the state, and not in windows
  --by_position             Also report the loss by the length of the context
  --position_plot FILE      Draw that in a picture, such as positions.png
  --state FILE              An RWKV state to start from
"""


@cache
def setting_types(command: str) -> dict[str, Any]:
    """Every setting of a command but the model's, by its dotted name, with its type."""
    types = {name: item.annotation for name, item in inspect.signature(OPTIONS[command]).parameters.items()}
    for key, section in SECTIONS.items():
        types |= {f"{key}.{name}": item.annotation for name, item in inspect.signature(section).parameters.items()}
    return types


def setting_name(key: str) -> str:
    """The setting of a dotted key: `data.val_path` for `data.val_path.web`, and `lr.init` for `lr.init_args.init`."""
    parts = [part.removesuffix("+") for part in key.split(".") if part != "init_args"] or [key]
    if parts[0] in SECTIONS or parts[0] == "model":
        return ".".join(parts[:2])
    return parts[0]


def check_ranges(config: Namespace) -> None:
    """Refuse the numbers that Lightning would take, or fail on only when the run has begun."""
    check_upper_limits(config.as_dict())
    for name in (*_SMALLEST, *_ABOVE_ZERO):
        value = config[name]
        if not isinstance(value, int | float):
            continue
        if name in _ABOVE_ZERO and value <= 0:
            raise UserError(f"{name} must be above 0, not {value}.")
        if name in _SMALLEST and value < _SMALLEST[name]:
            raise UserError(f"{name} must be at least {_SMALLEST[name]}, not {value}.")
        if name.endswith(("_batches", "_interval")) and value > 1 and value % 1 != 0:
            raise UserError(f"{name} must be a whole number, or a fraction up to 1, not {value}.")
    for name in ("trainer.max_steps", "trainer.max_epochs"):
        if config[name] not in (None, -1) and config[name] < 1:
            raise UserError(f"{name} must be at least 1, or -1 for no limit, not {config[name]}.")
    if not 0 <= config.seed_everything <= MAX_GLOBAL_SEED:
        raise UserError(f"seed_everything must be from 0 to {MAX_GLOBAL_SEED}, not {config.seed_everything}.")


def check_names(command: str, command_line: CommandLine, model_settings: Iterable[str]) -> None:
    """Refuse all unknown settings in one message, each with the known one that is nearest, if any is near."""
    known = [*setting_types(command), "model.class_path", *SECTIONS, *MODEL_KEYS]
    known += [f"model.{name}" for name in model_settings]
    for key, value in command_line.settings:
        if key in ("data", "trainer") and not isinstance(value, dict | str):
            raise UserError(f"{key} must hold settings, not {value}. Leave it out to keep the defaults.")
        section = key.partition(".")[0]
        # A callback of the user's own class has settings that only the parser knows.
        if section in CALLBACKS and (key == f"{section}.class_path" or (key == section and value)):
            known += [setting_name(other) for other, _ in command_line.settings if other.startswith(f"{section}.")]

    def complaints(keys: Iterable[str], known: list[str], dashes: str) -> list[str]:
        unknown = [name for name in dict.fromkeys(map(setting_name, keys)) if name not in known]
        return [f"There is no setting {name}. {_advice(name, known, dashes)}" for name in unknown]

    lines = []
    for file in command_line.files:
        lines += [f"{file.path}: {line}" for line in complaints(dict(flatten(file.settings)), known, "")]
    lines += complaints(dict(command_line.flags), [*known, "config", "print_config", *RWKV_LM_FLAGS], "--")
    if lines:
        raise UserError("\n       ".join(lines))


def _advice(name: str, known: list[str], dashes: str) -> str:
    if name == "lr_scheduler":
        return f"The learning rate follows the settings of `lr`, such as {dashes}lr.decay cosine."
    near = [other for other in (*known, *_OTHER_TRAINERS) if _is_near(name, other)]
    if not near:
        return "--help all lists the settings."
    [nearest] = get_close_matches(name, near, n=1, cutoff=0)
    return f"The nearest is {dashes}{_OTHER_TRAINERS.get(nearest, nearest)}."


def _is_near(name: str, known: str) -> bool:
    """Whether the last part of `name` is spelt almost like that of `known`, or begins it within the same section."""
    section, _, given = name.lower().replace("-", "_").rpartition(".")
    if known.startswith(f"{section}.{given}_".lstrip(".")):
        return True
    return SequenceMatcher(None, given, known.rpartition(".")[2]).ratio() >= NEAR


def short_help(command: str) -> str:
    """The settings that most people need, and how to list the others."""
    sections = textwrap.fill(f"--SECTION.help lists one of {', '.join(SECTIONS)}.", 120)
    more = f"{sections}\n--model.help RWKV lists a model's settings.\n--help all lists everything."
    if command != "fit":
        return f"{_SCORING_HELP.format(command=command)}\n{more}"
    flags = textwrap.fill(f"RWKV-LM's flags work too: --{' --'.join(RWKV_LM_FLAGS)}", 120, break_on_hyphens=False)
    return f"{_FIT_HELP}\n{more}\n{flags}"


def objectives_help() -> str:
    return "\n".join(section_help("objective", kind) for kind in WITH_ARGUMENTS.values())


def section_help(key: str, kind: type | None = None) -> str:
    """Every setting of one section, from the docstring of its class."""
    parser = ArgumentParser(usage=f"--{key}.NAME VALUE", add_help=False)
    parser.add_class_arguments(kind or SECTIONS[key], key, fail_untyped=False)
    return parser.format_help()
