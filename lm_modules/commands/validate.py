"""`validate`: score weights on a corpus, or on their run's validation split. `test` shares all of it."""

import json
import math
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from .. import objectives
from ..callbacks.storage.run_dir import RunDir
from ..callbacks.storage.secrets import without_secrets
from ..data.batches.settings import DEFAULT_CTX_LEN
from ..data.datamodule import READING_SETTINGS, TokenData
from ..data.earlier_data import EARLIER_DATA_DEFAULTS
from ..errors import UserError
from ..inference.by_position import LossByPosition, read_any_length
from ..models.frozen import COMPUTE_TYPES
from ..strategies.cpu_threads import sharing_cores
from ..strategies.layout import read_layout
from ..strategies.select import checked_layout
from ..weights.rounding import survives_rounding
from .build import ModelChoice, choose_model, config_as_yaml, make_data, make_model
from .command_line import CommandLine, read_command_line, read_config
from .config import Config, exit_with_help, parse_config, refuse_hidden
from .fit_callbacks import StepProgressBar
from .gpu_defaults import fast_precision, leaves_precision_open
from .loading import nf4_settings
from .memory import check_memory, inference_memory_errors
from .model_settings import read_model_settings
from .stored_runs import follow_moved_run
from .trainer import lightning_errors, make_trainer

_BATCHING = ("ctx_len", "micro_bsz", "workers")  # The data's settings that leave the split as it is.
_TOKENS_IN_A_BATCH = 8192


def main(argv: list[str]) -> None:
    score("validate", argv)


def score(command: str, argv: list[str]) -> None:
    """Score every token once, and print the metrics as JSON."""
    exit_with_help(command, argv)
    command_line = _without_training_settings(command, follow_moved_run(read_command_line(argv)))
    names_corpus = command_line.has_flag("data.path")
    config = parse_config(command, command_line)
    source = _source(config)
    choice = choose_model(config, source)
    if command_line.print_config:
        print(config_as_yaml(config, choice), end="")
        return

    weights = choice.weights
    assert weights is not None
    arguments, _ = config.instantiate([])
    layout = read_layout(arguments)
    if added := nf4_settings(weights, choice.settings, layout.device_type == "cuda" and layout.zero_stage != 3):
        config = replace(config, model=replace(config.model, overrides={**config.model.overrides, **added}))
        choice = choose_model(config, source)
    data = _make_data(config, choice, names_corpus)
    model = make_model(config, choice, data)
    if config.whole_documents:
        read_any_length(model, data.ctx_len)
    by_position = LossByPosition() if config.by_position or config.position_plot else None
    if leaves_precision_open(config, arguments):
        precision = fast_precision(arguments)
        if precision in COMPUTE_TYPES and (added or survives_rounding(weights, COMPUTE_TYPES[precision])):
            arguments["precision"] = precision
    trainer = make_trainer(arguments, model, [by_position] if by_position else [], StepProgressBar(), training=False)
    layout = checked_layout(arguments, model, training=False)
    check_memory(model, layout)
    if not data.val_dataloader() and not (command == "test" and data.test_dataloader()):
        raise UserError("This run holds out no data. Give --data.path.")

    if trainer.is_global_zero:
        print(f"Scoring {without_secrets(source)} on {data.describe()}", flush=True)
        if layout.device_type != "cpu":
            print(f"Precision {layout.precision}, on {layout.description}", flush=True)
    with lightning_errors(), inference_memory_errors(model, data.micro_bsz, "--data.micro_bsz"), sharing_cores():
        results = getattr(trainer, command)(model, datamodule=data, verbose=False)
    if not results:
        raise UserError("Nothing was scored, since the Trainer's limit on the batches is 0.")
    if not trainer.is_global_zero:
        return

    metrics: dict[str, Any] = {}
    for result in results:
        metrics |= result
    if model.reports_likelihood:
        metrics |= data.derived_metrics(metrics)
    metrics = _without_nan(metrics)
    if by_position:
        print(by_position.table())
        split = "val" if command == "validate" else "test"
        metrics[f"{split}/loss_by_position"] = [_without_nan(span._asdict()) for span in by_position.spans]
    print(json.dumps(metrics))
    if by_position and config.position_plot and choice.weights:
        by_position.plot(Path(config.position_plot).expanduser(), choice.weights.settings.get("ctx_len"))


def _without_nan(numbers: dict[str, Any]) -> dict[str, Any]:
    """None in place of each number that is not finite, since JSON has no form for those."""
    return {name: value if math.isfinite(value) else None for name, value in numbers.items()}


def _without_training_settings(command: str, command_line: CommandLine) -> CommandLine:
    """Reset what config files say of training, and would be misread here. The user's flags follow, and so stay."""
    flags, values = dict(command_line.flags), dict(command_line.settings)
    # A recipe's limits are there to keep training quick.
    resets = [("trainer.limit_val_batches", "null"), ("trainer.overfit_batches", "0.0")]
    model = read_model_settings(command_line)
    if objectives.short_name(model.overrides.get("objective", model.from_files.get("objective"))) == "grpo":
        resets.append(("objective.beta", "0.0"))  # The weights would be their own reference.
    else:
        resets += [("model.objective", "null"), ("data.prompts", "false")]
        for name in ("model.objective", "model.init_args.objective", "objective"):
            if flags.get(name, "lm") not in ("lm", "null"):
                raise UserError(
                    f"`{command}` scores the likelihood of text, or GRPO's rewards. "
                    "Another objective's loss is in its run's metrics.jsonl."
                )
    if values.get("run_dir") or values.get("trainer.default_root_dir"):
        resets += [("weights", "null"), ("state", "null")]  # A run's config names what it started from.
    if "weights" in flags and values.get("ckpt_path") not in (None, "last", "best"):
        if "ckpt_path" in flags:
            raise UserError("--weights and --ckpt_path both name what to score. Give one of them.")
        resets.append(("ckpt_path", "null"))
    return replace(command_line, flags=(*resets, *command_line.flags))


def _source(config: Config) -> str:
    """The weights to score."""
    if config.ckpt_path and config.ckpt_path not in ("last", "best"):
        return config.ckpt_path
    source = config.weights or config.named_folder
    if not source:
        raise UserError("There is nothing to score. Give --weights.")
    return f"{source}/checkpoints/best.ckpt" if config.ckpt_path == "best" else str(source)


def _make_data(config: Config, choice: ModelChoice, names_corpus: bool) -> TokenData:
    """The splits of the weights' run, or else all of another corpus, read as that run read its own."""
    weights = choice.weights
    assert weights is not None
    # A recipe leaves `auto` to the run. A config.yaml's null seed stands for the run's own.
    unset = [("ctx_len", "auto"), ("pack", "auto"), ("seed", None)]
    given = {key: value for key, value in config.data_overrides.items() if (key, value) not in unset}
    of_run = _data_settings_of_run(weights.run_dir)
    path = given.get("path")
    if not path and not of_run:
        raise UserError(f"{weights.path} lies in no run folder, so it has no split of its own. Give --data.path.")
    scores_all = bool(path) and (names_corpus or path != of_run.get("path"))
    if of_run.get("prompts") and not scores_all and "objective" not in choice.settings:
        raise UserError(
            f"{weights.run_dir} held out prompts, which have no likelihood. For GRPO's rewards, give "
            f"--config {weights.run_dir}/config.yaml. To score other text, give --data.path."
        )
    if scores_all:
        of_run = {key: value for key, value in of_run.items() if key in _BATCHING or key in READING_SETTINGS}
    elif weights.tokenizer_record:  # The file that the run named may be gone, and lacks any added tokens.
        of_run["tokenizer"] = None

    ctx_len = (of_run | given).get("ctx_len") or weights.settings.get("ctx_len") or DEFAULT_CTX_LEN
    defaults = {**config.data, "ctx_len": ctx_len, "micro_bsz": max(1, _TOKENS_IN_A_BATCH // ctx_len), "pack": False}
    # Of a pair, the chosen answer is scored. Prompts follow from the objective.
    settings = defaults | of_run | given | {"pairs": False, "prompts": False}
    refuse_hidden({"data": settings}, "The run's config.yaml")

    data = make_data(
        settings,
        choice,
        score_all=scores_all,
        score_documents=config.whole_documents,
        hold_every_example=scores_all and "ctx_len" not in given and not config.whole_documents,
    )
    is_runs_split = not scores_all and all(
        settings[key] == of_run[key] for key in of_run.keys() - {*_BATCHING, "prompts"}
    )
    identity = RunDir(weights.run_dir).identity() if weights.run_dir and is_runs_split else None
    if identity and identity["data"] != data.fingerprint:
        warnings.warn(
            f"The data has changed since {weights.run_dir} was trained on it. So this is not the split that the "
            "run held out, and it may hold text that the run trained on.",
            stacklevel=2,
        )
    return data


def _data_settings_of_run(run_dir: Path | None) -> dict[str, Any]:
    """The `data` section of a run, complete enough to give its split again."""
    if run_dir is None or not (run_dir / "run.json").is_file():
        return {}
    settings = read_config(str(run_dir / "config.yaml")).settings
    if not settings.get("data"):
        return {}
    data = EARLIER_DATA_DEFAULTS | settings["data"]  # Only an earlier release left them out.
    if data.get("seed") is None:
        data["seed"] = settings.get("seed_everything")
    return data
