"""Resolve a parsed config into a `Run`: open its weights and data, choose its `auto` settings, and find its folder."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pytorch_lightning import seed_everything

from .. import objectives
from ..callbacks.storage.secrets import without_secrets
from ..data.batches.auto import TrainingStep, choose_passes, choose_row_format
from ..data.batches.settings import LengthLimit
from ..data.datamodule import TokenData
from ..data.files.hub import hub_dataset
from ..data.tokenizers import identity_of
from ..errors import UserError
from ..models.module import LanguageModel
from ..strategies.fsdp import FSDP
from ..strategies.layout import Layout, read_layout
from ..strategies.select import checked_layout
from ..weights.hub import with_revision
from ..weights.tokens import untrained_tokens
from . import stored_runs
from .build import PATH_SETTINGS, ModelChoice, choose_model, make_data, make_model
from .config import Config, refuse_hidden
from .gpu_defaults import fast_precision, leaves_precision_open, repays_compiling
from .memory import count_parameters, most_tokens
from .model_settings import class_path
from .resume import Command, Length, Progress, RunInfo, digest, progress_at, starting_checkpoint
from .rwkv_lm import steps_in_epoch
from .settings import CALLBACKS
from .stored_runs import model_identity
from .trainer import check_for_training

_FIRST_GPU_DEFAULTS = 3  # The number of the first defaults that compile, and that spend FSDP's spare memory.


@dataclass(frozen=True)
class Run:
    """A training run, resolved and checked. Nothing has been written or allocated for it yet."""

    config: Config  # Each `auto` in it has its value.
    choice: ModelChoice
    data: TokenData  # It is open, unless this is a dry run without data.
    model: LanguageModel  # On the meta device.
    trainer_arguments: Mapping[str, Any]  # As the user gave them, and with a precision.
    callbacks: Mapping[str, Any]  # Those of ours that are on, by their sections.
    layout: Layout
    command: Command  # The run in the terms of `plan_resume`: its identity, hyperparameters and length.
    folder: Path
    save_dir: Path  # The folder that gets `checkpoints/`. It is `folder`, unless `checkpoint.dirpath` is given.
    progress: Progress  # What lies behind this command's first update, by a quick look at the folder.
    precision_source: str | None  # What chose the precision, if no setting did: the `device`, or the stored `run`.

    @property
    def length(self) -> Length:
        return self.command.length

    @property
    def last_step(self) -> int | None:
        """The update at which the run ends, if it has a fixed length."""
        return self.length.last_step(self.progress)

    @property
    def schedule_steps(self) -> int | None:
        """The updates that the schedule spans. A limit on steps only interrupts a length in tokens or passes."""
        return self.length.budget_step(self.progress) or self.last_step

    @property
    def tokens_per_sample(self) -> int:
        return _tokens_per_sample(self.config, self.data)

    @property
    def tokens_per_step(self) -> int:
        return self.tokens_per_sample * self.length.samples_per_step

    @property
    def parameters(self) -> int:
        return count_parameters(self.model)

    def stored_settings(self, info: RunInfo) -> dict[str, Any]:
        """The run's `config.yaml`, which runs again from any working folder and holds no secret."""
        settings = self.config.as_dict()
        settings["run_dir"] = str(self.folder.absolute())
        settings["weights"] = info.pin.get("weights") or _absolute(settings["weights"])
        if self.precision_source and (self.layout.precision != "32-true" or self.layout.device_type == "cuda"):
            settings["trainer"]["precision"] = self.layout.precision
        settings["state"] = _absolute(settings["state"])
        # Until its first save, a branch is nothing without the checkpoint that it starts from.
        settings["ckpt_path"] = info.origin["path"] if info.origin.get("foreign") else None
        for key, callback in self.callbacks.items():
            if settings[key].get("dirpath"):
                settings[key] = settings[key] | {"dirpath": str(callback.dirpath.absolute())}
            if settings[key].get("include_path"):
                settings[key] = settings[key] | {"include_path": _absolute(settings[key]["include_path"])}
        data = settings["data"] | {key: _absolute(settings["data"][key], info.pin.get("data")) for key in PATH_SETTINGS}
        arguments = dict(self.model.settings)
        if "objective" in self.choice.settings:  # The model records no import path.
            arguments["objective"] = _stored_objective(self.choice.settings["objective"])
        model = {"class_path": class_path(type(self.model)), "init_args": arguments}
        return {"model": model} | without_secrets(settings) | {"data": data}


def resolve_run(config: Config) -> Run:
    """The run that a config asks for, under the defaults with which the config was parsed.

    Its device gives it a precision, and may have it compiled. A run that exists keeps what it began with.
    """
    run = _resolve(config, None)
    stored = stored_runs.continued_run(config, run.command, run.folder, run.save_dir) if config.data["path"] else None
    if stored and run.precision_source:
        precision = stored.precision or stored.hyperparameters.get("trainer.precision") or "32-true"
        if read_layout({"precision": precision}).precision != run.layout.precision:
            run = _resolve(config, precision)  # The batch that fits in the memory depends on it.
    defaults = min(config.defaults.number, stored.defaults) if stored else config.defaults.number
    if defaults < _FIRST_GPU_DEFAULTS:
        return _with_earlier_speed(run, defaults)
    steps = None if run.last_step is None else run.last_step - run.length.first_step
    is_open = "compile" not in run.choice.settings
    if is_open and repays_compiling(run.config, run.model, run.layout, steps, run.tokens_per_step):
        run.model.config = replace(run.model.config, compile=True)  # A new model would draw another seed.
    return run


def _with_earlier_speed(run: Run, defaults: int) -> Run:
    """A run from before the defaults for GPUs stays eager, and gives FSDP no more memory than it had."""
    arguments = dict(run.trainer_arguments)
    if run.layout.engine == "fsdp" and isinstance(arguments["strategy"], str):
        arguments["strategy"] = FSDP(run.layout.tensor_parallel_size, hybrid=False, reduce_once=False)
    command = replace(run.command, info=replace(run.command.info, defaults=defaults))
    return replace(run, trainer_arguments=arguments, layout=read_layout(arguments), command=command)


def _resolve(config: Config, stored_precision: str | None) -> Run:
    if not config.data["path"] and (not config.dry_run or config.max_passes is not None):
        raise _no_data(config)  # Before the weights are opened, which may start a long download.
    if "://" in (config.ckpt_path or ""):
        raise UserError("--ckpt_path takes a local path. To go on from a URL, give it as checkpoint.mirror.")
    refuse_hidden(config.as_dict(), "A run's config.yaml")
    config = _with_starting_weights(config)
    choice = choose_model(config, config.weights)
    seed_everything(config.seed_everything, workers=True, verbose=False)  # Whatever has drawn numbers since parsing.
    trainer_arguments, callbacks = config.instantiate(list(CALLBACKS))
    check_for_training(trainer_arguments, callbacks)
    precision_source = None
    if leaves_precision_open(config, trainer_arguments):
        trainer_arguments["precision"] = stored_precision or fast_precision(trainer_arguments)
        precision_source = "run" if stored_precision else "device"
    layout = read_layout(trainer_arguments)
    samples_per_step = config.data["micro_bsz"] * config.trainer["accumulate_grad_batches"] * layout.data_parallel_size
    if config.rwkv_lm.epoch_in_samples:
        config = config.with_sections(data={"epoch_steps": steps_in_epoch(samples_per_step)}, trainer={})

    vocabulary = None if choice.weights else stored_runs.branch_vocabulary(config)
    data = make_data(config.data, choice, vocabulary, revisions=stored_runs.pinned_revisions(config))
    if not (config.data["path"] or data.settings.vocab_size or choice.weights):
        raise _no_data(config)  # Even a dry run needs the vocabulary's size.
    config = config.with_sections(data={"prompts": data.settings.records.prompts}, trainer={})
    auto = _stored_auto_values(config, choice, data)
    if auto:
        data.set_row_format(choose_row_format(data.corpus, stored=auto))
    model = make_model(config, choice, data, **_lora_tokens(config, choice, data))
    _check_model(config, model)
    checked_layout(trainer_arguments, model)
    if auto:
        ctx_len = data.ctx_len
        config, auto = _choose_auto_values(config, auto, data, model, layout, samples_per_step)
        trainer_arguments["accumulate_grad_batches"] = config.trainer["accumulate_grad_batches"]
        if data.ctx_len != ctx_len:
            model = make_model(config, choice, data, **_lora_tokens(config, choice, data))
    for key in ("benchmarks", "samples"):
        if key in callbacks and config.data["path"]:
            callbacks[key].check(model)

    length = _length(config, data, samples_per_step)
    command, folder = _describe_command(config, choice, data, model, length, auto, layout.precision)
    save_dir = getattr(callbacks.get("checkpoint"), "dirpath", None) or folder
    if config.mirror and save_dir.resolve() != folder.resolve():
        raise UserError("checkpoint.mirror copies the run's folder, so leave checkpoint.dirpath out.")
    progress = command.length.start
    if config.data["path"] and not config.trainer["fast_dev_run"]:
        state = stored_runs.read_state(folder, save_dir, command, verify=False)
        progress = progress_at(starting_checkpoint(state, command), command)
    return Run(
        config,
        choice,
        data,
        model,
        trainer_arguments,
        callbacks,
        layout,
        command,
        folder,
        save_dir,
        progress,
        precision_source,
    )


def _with_starting_weights(config: Config) -> Config:
    """The config with the weights that the run starts from: those that `--train_stage` finds, or a hub model's pin."""
    stage, folder = config.rwkv_lm.train_stage, config.named_folder
    if stage > 1 and folder:
        newest = stored_runs.newest_rwkv_weights(folder)
        if newest is None:
            raise UserError(f"--train_stage {stage} finds no rwkv-N.pth in {folder}. Run --train_stage 1 first.")
        return replace(config, weights=str(newest[0]), epoch_begin=newest[1])
    if config.weights:
        return replace(config, weights=stored_runs.pinned_weights(config, config.weights))
    if config.load_partial:
        raise UserError("--load_partial needs weights to load. Give --weights.")
    return config


def _no_data(config: Config) -> UserError:
    message = "There is no data to train on. Give --data.path."
    if config.recipe and config.recipe.is_bundled:
        message += f"\n{config.recipe.header}"
    return UserError(message)


def _lora_tokens(config: Config, choice: ModelChoice, data: TokenData) -> dict[str, Any]:
    """The model's setting for `lora_tokens: auto`, or nothing where there is no choice to make."""
    settings = {**config.defaults.model, **choice.settings}
    if settings.get("lora_tokens", "auto") != "auto" or not settings.get("lora_rank"):
        return {}
    if choice.weights is None or not config.data["path"] or settings.get("added_tokens"):  # With those, all rows train.
        return {}
    stored = stored_runs.stored_model(config)
    if stored and stored["settings"]["lora_rank"]:  # A run keeps its ids, also as a branch on other data.
        return {"lora_tokens": stored["settings"].get("lora_tokens", [])}
    return {"lora_tokens": untrained_tokens(choice.weights, data.tokenizer, *data.token_counts())}


def _check_model(config: Config, model: LanguageModel) -> None:
    """Refuse a model that does not suit the data or RWKV-LM's flags, and warn of one that cannot learn."""
    for name in ("lora_rank", "state_tuning"):
        if model.settings.get(name) and not config.weights:
            warnings.warn(f"model.{name} freezes the weights, which are random without --weights.", stacklevel=2)
    if model.objective.data_form == "pairs" and not config.data["pairs"]:
        name = type(model.objective).__name__
        raise UserError(f"The objective {name} trains on pairs of answers. Add --data.pairs true, as dpo.yaml does.")
    if config.data["pairs"] and model.reports_likelihood:
        raise UserError(
            "With data.pairs, this model would learn the rejected answers like the chosen ones. "
            "Add --model.objective dpo, or leave data.pairs out to train on the chosen ones."
        )
    if config.data["prompts"] and model.objective.data_form != "prompts":
        raise UserError("data.prompts leaves the answers out, and this objective needs them. Turn it off.")
    if config.data["pack"] is True and not model.network.separates_documents:
        raise UserError("This model would let the documents of a packed row see each other. Turn data.pack off.")
    width = config.rwkv_lm.dim_att
    if width not in (0, model.settings.get("n_embd")):
        raise UserError(f"--dim_att is {width}, and the time mix is always as wide as n_embd. Give 0.")


def _stored_auto_values(config: Config, choice: ModelChoice, data: TokenData) -> dict[str, Any]:
    """What the run has chosen already, if it exists, with a digest of the `inputs`. Empty if nothing is `auto`."""
    if not config.data["path"] or "auto" not in (config.data["ctx_len"], config.data["pack"], config.max_passes):
        return {}
    # The choice is made for the data, the weights and the model. It holds on any machine, and with any batch.
    rows = [config.data[name] for name in ("ctx_len", "pack", "overlong")]
    weights = choice.weights.fingerprint if choice.weights else None
    model = model_identity(_chosen_settings(choice), choice.model_class)
    inputs = digest([data.open().unpacked_fingerprint, rows, weights, model], 16)
    return stored_runs.stored_auto_values(config, inputs) | {"inputs": inputs}


def _choose_auto_values(
    config: Config, stored: dict[str, Any], data: TokenData, model: LanguageModel, layout: Layout, samples_per_step: int
) -> tuple[Config, dict[str, Any]]:
    """Choose the `auto` values that are not stored. Returns the config with all of them, and the values by name."""
    accumulation = config.trainer["accumulate_grad_batches"]
    tokens = None if model.network.chunk_len else most_tokens(model, layout)  # Chunks make any length fit.
    limit = None
    if config.data["ctx_len"] == "auto" and tokens is not None:
        # Accumulating smaller micro-batches changes no update. Only if that is not enough is the context limited.
        may_split = config.may_split_batch and config.trainer["limit_train_batches"] is None
        completions, new_tokens = model.objective.completion_shape()
        sample_tokens = data.rows_per_sample * data.ctx_len + completions * new_tokens
        while may_split and data.micro_bsz % 2 == 0 and data.micro_bsz * sample_tokens > tokens:
            data.micro_bsz //= 2
            accumulation *= 2
        if "ctx_len" not in stored:
            longest = max(1, tokens // (data.micro_bsz * data.rows_per_sample) // 64) * 64
            limit = LengthLimit(longest, f"all that the memory holds with a data.micro_bsz of {data.micro_bsz}")
    step = TrainingStep(model, data.micro_bsz, samples_per_step, layout.device_type)
    data.set_row_format(choose_row_format(data.corpus, limit=limit, stored=stored, step=step))
    values = stored | data.auto_values
    config = config.with_sections(
        data=data.auto_values | {"micro_bsz": data.micro_bsz}, trainer={"accumulate_grad_batches": accumulation}
    )
    if config.max_passes == "auto":
        values["max_passes"] = stored.get("max_passes") or choose_passes(data.open(), samples_per_step)
        config = replace(config, max_passes=values["max_passes"])
    return config, values


def _tokens_per_sample(config: Config, data: TokenData) -> int:
    return data.tokens_per_sample if config.data["path"] else data.ctx_len


def _length(config: Config, data: TokenData, samples_per_step: int) -> Length:
    """The run's length. The Trainer's limits count from `epoch_begin`, and a budget from the run's very start."""
    epoch_steps = _epoch_steps(config)
    first_step = config.epoch_begin * epoch_steps
    step_limits, budgets = [], []
    if config.trainer["max_steps"] != -1:
        step_limits.append(first_step + config.trainer["max_steps"])
    if config.trainer["max_epochs"] not in (None, -1):
        step_limits.append(first_step + config.trainer["max_epochs"] * epoch_steps)
    if config.max_passes is not None:
        budgets.append(round(float(config.max_passes) * data.samples_per_pass, 6))
    if config.max_tokens is not None:
        budgets.append(config.max_tokens / _tokens_per_sample(config, data))
    return Length(first_step, epoch_steps, samples_per_step, min(budgets, default=None), min(step_limits, default=None))


def _epoch_steps(config: Config) -> int:
    """The updates in an epoch. Lightning's limit on an epoch's batches counts micro-batches."""
    steps, limit = config.data["epoch_steps"], config.trainer["limit_train_batches"]
    accumulation = config.trainer["accumulate_grad_batches"]
    if limit is None or config.trainer["overfit_batches"]:
        return steps
    if isinstance(limit, float) and limit <= 1:
        return max(1, int(limit * steps))
    if limit % accumulation and limit < steps * accumulation:
        raise UserError(
            f"trainer.limit_train_batches is {limit:g} micro-batches, and an update takes {accumulation}. "
            "Give a multiple of trainer.accumulate_grad_batches."
        )
    return min(steps, int(limit) // accumulation)


def _describe_command(
    config: Config,
    choice: ModelChoice,
    data: TokenData,
    model: LanguageModel,
    length: Length,
    auto: dict[str, Any],
    precision: str,
) -> tuple[Command, Path]:
    """The run as `run.json` records it, and its folder. Stored runs are found by these keys and hashes."""
    has_data, weights = bool(config.data["path"]), choice.weights
    inputs = {
        "model": model.architecture,
        "data": data.fingerprint if has_data else None,
        "data.ctx_len": data.ctx_len,
        # RWKV-LM's epoch is a number of samples, so its updates follow the batch, which may change.
        "data.epoch_steps": None if config.data["magic_prime"] else data.epoch_steps,
        "data.seed": config.data["seed"],
        "seed_everything": config.seed_everything,
        "weights": weights.fingerprint if weights else None,
        "epoch_begin": config.epoch_begin,
    }
    overfit = {"trainer.overfit_batches": config.trainer["overfit_batches"] or 0}
    overlong: dict[str, Any] = {"data.overlong": None}  # It counts only if some examples are too long.
    if has_data and (data.open().truncated or data.open().dropped):
        overlong["data.overlong"] = config.data["overlong"] or "drop"
    tokenizer = {"tokenizer": digest(identity_of(model.tokenizer_record), 16)}
    identity = inputs | model_identity(model.settings, choice.model_class) | tokenizer | overfit | overlong

    hyperparameters = stored_runs.hyperparameters_of(config.as_dict())
    hyperparameters["samples in an update"] = length.samples_per_step
    limits = {name: config.trainer[name] for name in ("max_steps", "max_epochs", "max_time")}
    limits["callbacks"] = digest({"": config.trainer["callbacks"]})  # A hash, since their settings may hold keys.
    limits |= {"max_tokens": config.max_tokens, "max_passes": config.max_passes}
    info = RunInfo(identity, hyperparameters, limits, defaults=config.defaults.number, auto=auto, precision=precision)
    pinned = {"weights": config.weights and with_revision(config.weights), "data": has_data and data.corpus.revisions}
    if pin := {key: value for key, value in pinned.items() if value}:
        info = replace(info, pin=pin | {"command": stored_runs.command_digest(config)})

    # Only what was chosen enters the folder's name, so that a setting added in a later release renames no folder.
    defaults = model_identity(model.defaults(), choice.model_class) | dict.fromkeys(overfit, 0)
    given = model_identity(_chosen_settings(choice), choice.model_class) | overfit
    chosen = {key: value for key, value in given.items() if value != defaults.get(key)}
    hashed = inputs | chosen
    if overlong["data.overlong"] == "drop":
        hashed |= overlong
    command = Command(
        info,
        length,
        ckpt_path=config.ckpt_path,
        names_folder=config.named_folder is not None,
        weights=config.weights,
        defaults_of_chosen={key: defaults.get(key) for key in chosen},
    )
    name = f"{stored_runs.recipe_name(config) or model.architecture}-{digest(hashed)}"
    folder = config.named_folder or stored_runs.default_folder(stored_runs.RUNS / name, command)
    command = replace(command, info=replace(info, run_dir=str(folder.absolute())))
    if weights:
        fixed = frozenset({"model", "tokenizer"} | {f"model.{name}" for name in weights.fixed_settings})
        source = weights.path.resolve()
        is_own = source == folder.resolve() or (folder / "checkpoints").resolve() in source.parents
        command = replace(command, fixed_by_weights=fixed, starts_from_folder=is_own)
    return command, folder


def _chosen_settings(choice: ModelChoice) -> Mapping[str, Any]:
    """What the command gives of the model. GRPO and distillation count as they record themselves.

    So a teacher counts by its fingerprint, wherever it lies, and a setting that changes no update does not count.
    """
    setting = choice.settings.get("objective")
    name = objectives.short_name(setting)
    if name is None:
        return choice.settings
    recorded, kind = choice.objective.settings()["objective"], type(choice.objective)  # type: ignore[union-attr]
    chosen = {key: value for key, value in recorded.items() if value != getattr(kind, key, None)}
    return {**choice.settings, "objective": chosen}


def _stored_objective(setting: Any) -> Any:
    """With a teacher's path absolute, its commit on the hub pinned, and no secret in its URL."""
    if objectives.short_name(setting) != "distill":
        return setting
    teacher = setting["init_args"]["teacher"]
    return setting | {"init_args": setting["init_args"] | {"teacher": with_revision(teacher) or _absolute(teacher)}}


def _absolute(value: Any, revisions: Mapping[str, str] | None = None) -> Any:
    """Make local paths absolute, hide the keys in URLs, and give a hub data set its commit. Other names stay."""
    if isinstance(value, list):
        return [_absolute(item, revisions) for item in value]
    if isinstance(value, dict):
        return {name: _absolute(item, revisions) for name, item in value.items()}
    on_hub = hub_dataset(value)
    if on_hub and on_hub["repository"] in (revisions or {}):
        return f"{on_hub['repository']}@{(revisions or {})[on_hub['repository']]}"
    if not isinstance(value, str) or "{{" in value:  # A chat template may be the text itself.
        return value
    if "://" in value:
        return without_secrets(value)
    is_local = os.path.exists(value) or os.path.exists(f"{value}.idx") or "*" in value
    return os.path.abspath(os.path.expanduser(value)) if is_local else value
