"""Open the weights that a config names, and build the data and the model so that the three fit each other."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ArgumentParser

from .. import objectives
from ..data.batches.auto import model_limit
from ..data.datamodule import TokenData
from ..data.tokenizers.choice import WeightsVocabulary
from ..errors import UserError
from ..local_paths import without_absolute_paths
from ..models.config import check_optimizer
from ..models.conversion import with_tensors
from ..models.filling import empty
from ..models.module import LanguageModel
from ..models.objective import BUILT_IN, Objective
from ..models.rwkv.state import load_state
from ..weights.checkpoint import LoadedCheckpoint
from ..weights.loading import open_weights
from ..weights.tensor_files import read_state_dict
from .config import Config, refuse_hidden
from .model_settings import ModelSettings, class_path
from .parsing import check_upper_limits, short_errors
from .settings import MODEL_PARTS

PATH_SETTINGS = ("path", "val_path", "tokenizer", "chat_template")  # Those of `data` that may name local files.


@dataclass(frozen=True)
class ModelChoice:
    """The model that a command builds."""

    model_class: type[LanguageModel]
    settings: Mapping[str, Any]  # What the files and the flags give. The weights and the class supply the rest.
    weights: LoadedCheckpoint | None  # Those to start from. They are opened, but not yet read.
    overruled: tuple[str, ...]  # In words, what the weights changed in the config files' choice.

    @cached_property
    def objective(self) -> str | Objective:
        """The model's argument of that name. Making it imports reward functions, and opens a teacher."""
        setting = self.settings.get("objective", "lm")
        if objectives.short_name(setting):
            check_upper_limits(setting, "objective")
            refuse_hidden({"objective": setting}, "A run's config.yaml")
        with short_errors():
            return objectives.instantiate(setting)


def choose_model(config: Config, source: str | None, default_class: type[LanguageModel] | None = None) -> ModelChoice:
    """Open the weights at `source`, if any. Flags outrank them, and they outrank the config files."""
    given = config.model
    model_class, settings = given.model_class or default_class, dict(given.from_files)
    weights = None
    overruled: list[str] = []
    if source is not None:
        hints = {key: value for key, value in settings.items() if key not in given.recipe_shape} | dict(given.overrides)
        hints = config.defaults.model | hints | config.defaults.weights
        weights = open_weights(source, given.model_class if given.class_is_binding else None, **hints)
        model_class = weights.model_class
        settings, overruled = _overrule(given, weights, config.load_partial)
    if model_class is None:
        raise UserError("No model is chosen. Give a recipe, such as --config rwkv.yaml, or --weights.")

    inherited = {**model_class.defaults(), **(weights.settings if weights else {})}
    for key, value in given.overrides.items():
        name, _, item = key.partition(".")
        if item:
            value = _with_item(name, settings.get(name) or inherited.get(name) or {}, item, value)
        settings[name] = value
    settings = {key: value for key, value in settings.items() if value is not None}  # null stands for the default.
    if "optimizer" in settings:
        settings["optimizer"] = optimizer = check_optimizer(settings["optimizer"])
        if isinstance(optimizer, dict) and config.callbacks["lr"] is not None:
            optimizer["init_args"].pop("lr", None)  # It has become the schedule's peak.
    if config.state:
        weights = _with_state(weights, Path(config.state).expanduser())
        settings.pop("time_state", None)
    return ModelChoice(model_class, _check_types(model_class, settings), weights, tuple(overruled))


def _overrule(given: ModelSettings, weights: LoadedCheckpoint, partial: bool) -> tuple[dict[str, Any], list[str]]:
    """The files' settings that the weights leave open, and words for those that the weights change."""
    settings, overruled = dict(given.from_files), []
    if given.model_class not in (None, weights.model_class):
        overruled.append(weights.model_class.__name__)
        settings = {key: value for key, value in settings.items() if key in weights.model_class.defaults()}
    fixed = weights.fixed_settings - {"n_layer"} if partial else weights.fixed_settings
    for key, value in settings.items():
        if key in fixed and key not in given.overrides and value not in (None, weights.settings[key]):
            overruled.append(f"{key} {weights.settings[key]}")
    dropped = fixed | given.recipe_shape
    return {key: value for key, value in settings.items() if key not in dropped}, overruled


def _with_item(name: str, whole: Any, item: str, value: Any) -> Any:
    """A setting with one item replaced, as by `--model.betas.0`, `--model.config.n_layer` or `--optimizer.momentum`."""
    if name in MODEL_PARTS and item == "class_path":
        return value
    if name == "objective" and whole in tuple(BUILT_IN):
        raise UserError(f"The objective {whole} takes no {item}. Add --config grpo.yaml or distill.yaml for theirs.")
    if name == "optimizer":
        whole = check_optimizer("torch.optim.AdamW" if whole == "adamw" else whole)
        if isinstance(whole, str):
            raise UserError(
                f"The optimizer {whole} takes no {item}. Use --lr.init, --model.betas or --model.weight_decay."
            )
    if name in MODEL_PARTS:
        spec = whole if isinstance(whole, dict) else {"class_path": whole}
        return spec | {"init_args": {**(spec.get("init_args") or {}), item: value}}
    if isinstance(whole, dict):
        return whole | {item: value}
    if isinstance(whole, list | tuple) and item in map(str, range(len(whole))):
        items = list(whole)
        items[int(item)] = value
        return items
    raise UserError(f"There is no setting model.{name}.{item}.")


def _with_state(weights: LoadedCheckpoint | None, path: Path) -> LoadedCheckpoint:
    """Make a tuned RWKV state part of the weights, so that it is sharded, saved and fingerprinted with them."""
    if weights is None:
        raise UserError("A state suits only the weights that it was tuned on. Give them with --weights.")
    state = read_state_dict(path)
    load_state(weights.meta_model(), state, path)  # It refuses a state that does not fit.
    tensors = with_tensors(weights.tensors, state)
    return replace(weights, tensors=tensors, settings={**weights.settings, "time_state": True})


def _check_types(model_class: type[LanguageModel], settings: dict[str, Any]) -> dict[str, Any]:
    """The settings in the types that the class declares."""
    unknown = [f"model.{name}" for name in settings if name not in model_class.defaults()]
    if unknown:
        model = model_class.__name__
        raise UserError(
            f"There is no setting {' or '.join(unknown)} for {model}. --model.help {model} lists its settings."
        )
    plain = {key: value for key, value in settings.items() if key not in MODEL_PARTS}  # Those are checked when built.
    with short_errors():
        parsed = _model_parser(model_class).parse_object({"model": plain}, defaults=False)  # type: ignore[arg-type]
    settings = settings | {key: parsed.model[key] for key in plain}
    check_upper_limits(settings, "model")
    return settings


@cache
def _model_parser(model_class: type[LanguageModel]) -> ArgumentParser:
    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(model_class, "model", fail_untyped=False, skip=set(MODEL_PARTS))
    return parser


def make_data(
    settings: Mapping[str, Any], choice: ModelChoice, vocabulary: WeightsVocabulary | None = None, **options: Any
) -> TokenData:
    """The DataModule, not yet opened.

    Args:
        settings: The arguments of `TokenData`.
        choice: The model. Its weights, or else its teacher's, decide the tokenizer. They limit `ctx_len: auto`.
        vocabulary: The tokenizer to keep where there are no weights.
        options: Those of `TokenData.for_command`, such as `score_all` and `revisions`.
    """
    limit = None
    if choice.weights:
        vocabulary = choice.weights.vocabulary
        if settings["ctx_len"] == "auto" or options.get("hold_every_example"):
            limit = model_limit(choice.weights.meta_model())
    arguments = {**settings, "vocab_size": settings["vocab_size"] or choice.settings.get("vocab_size", 0)}
    if not settings["prompts"]:  # Otherwise `preview` needs no objective.
        arguments["prompts"] = getattr(choice.objective, "data_form", None) == "prompts"
    has_teacher = objectives.short_name(choice.settings.get("objective")) == "distill"
    if has_teacher and vocabulary is None and not settings["tokenizer"]:
        vocabulary = choice.objective.vocabulary  # type: ignore[union-attr]
    added_tokens = choice.settings.get("added_tokens") or ()
    data = TokenData.for_command(arguments, weights=vocabulary, added_tokens=added_tokens, limit=limit, **options)
    for name in PATH_SETTINGS:  # Checkpoints hold these, and are passed on.
        data.hparams[name] = without_absolute_paths(data.hparams[name])
    return data


def make_model(config: Config, choice: ModelChoice, data: TokenData, **derived: Any) -> LanguageModel:
    """The model on the meta device, with any `derived` settings. The strategy materialises each process's share."""
    settings, weights = {**config.defaults.model, **choice.settings, **derived}, choice.weights
    has_data = bool(data.settings.paths)  # A dry run may have none.
    needed_ids = data.vocab_size if has_data else data.settings.vocab_size
    if not settings.get("vocab_size"):
        settings["vocab_size"] = weights.settings["vocab_size"] if weights else needed_ids
    if settings.get("ctx_len", data.ctx_len) < data.ctx_len:
        conflict = f"model.ctx_len is {settings['ctx_len']}, below data.ctx_len, {data.ctx_len}"
        if "ctx_len" in config.model.overrides:
            raise UserError(f"{conflict}. Leave --model.ctx_len out, and set the length with --data.ctx_len.")
        warnings.warn(f"{conflict}, so it is raised to that.", stacklevel=2)
    new_tokens = 0
    if "objective" in settings:
        settings["objective"] = choice.objective
        if isinstance(choice.objective, Objective):
            _, new_tokens = choice.objective.completion_shape()
    if weights is None or "ctx_len" not in weights.fixed_settings:
        settings["ctx_len"] = max(settings.get("ctx_len", 0), data.ctx_len + new_tokens)

    model = _instantiate(choice, settings, config.load_partial)
    if needed_ids > model.vocab_size:
        remedy = "Use the model's own tokenizer." if weights else "Set model.vocab_size to 0 to take the data's."
        raise UserError(f"The data has {needed_ids:,} token ids, and the model only {model.vocab_size:,}. {remedy}")
    positions = model.network.max_positions
    if positions is not None and data.ctx_len > positions:
        raise UserError(f"data.ctx_len is {data.ctx_len}, and this model has only {positions} positions.")
    if has_data:
        model.tokenizer_record = data.tokenizer_record or model.tokenizer_record
    model.objective.check_model(model)
    return model


def _instantiate(choice: ModelChoice, settings: dict[str, Any], partial: bool) -> LanguageModel:
    try:
        with empty():
            if choice.weights is None:
                return choice.model_class(**settings)
            return choice.weights.build(partial=partial, **settings)
    except (RuntimeError, TypeError) as error:
        if "overflow" not in str(error).lower():
            raise
        sizes = ", ".join(f"model.{name} {value:,}" for name, value in settings.items() if type(value) is int)
        raise UserError(f"No tensor can be as large as this model's ({sizes}). Lower its sizes.") from None


def config_as_yaml(config: Config, choice: ModelChoice) -> str:
    """What `--print_config` prints."""
    model = {"class_path": class_path(choice.model_class), "init_args": dict(choice.settings)}
    return yaml.safe_dump({"model": model} | config.as_dict(), sort_keys=False)
