"""Settle the model's class and settings from the config files, the flags and the weights."""

from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import lm_modules

from ...errors import UserError
from ...models.conversion import replaced
from ...models.module import LanguageModel
from ...models.optimizer import check_optimizer
from ...models.rwkv.state import load_state
from ...models.settings import TRAINING_SETTINGS
from ...weights.loading import Weights, open_weights
from ...weights.tensor_files import as_tensors, read_file
from .arguments import Arguments, flag_value
from .config_files import ConfigFile

MODEL_KEYS = ("model", "optimizer")  # `optimizer` is LightningCLI's name for `model.optimizer`.


def model_classes() -> dict[str, type[LanguageModel]]:
    return {name: getattr(lm_modules, name) for name in lm_modules.ARCHITECTURES}


def class_path(model_class: type) -> str:
    if model_class in model_classes().values():
        return f"lm_modules.{model_class.__name__}"
    return f"{model_class.__module__}.{model_class.__qualname__}"


def find_class(name: Any) -> type[LanguageModel]:
    """One of ours by its name in any case, or any `LanguageModel` by its import path."""
    ours = {short.lower(): found for short, found in model_classes().items()}
    try:
        found = ours.get(str(name).lower()) or resolve_name(name)
    except (ImportError, AttributeError, TypeError, ValueError):
        found = None
    if not (isinstance(found, type) and issubclass(found, LanguageModel)):
        names = ", ".join(lm_modules.ARCHITECTURES)
        raise UserError(f"There is no model class {name}. Choose {names}, or give a class's import path.")
    return found


def model_names(arguments: Arguments) -> list[str]:
    """The settings of every class that the model may turn out to have, once the weights are opened."""
    named = [_of_file(file)[0] for file in arguments.files] + [_typed(arguments)[0]]
    classes = [*(find_class(name) for name in reversed(named) if name is not None), *model_classes().values()]
    return list(dict.fromkeys(name for found in classes for name in found.defaults()))


@dataclass
class ModelChoice:
    """Flags outrank the weights, which outrank the config files. `null` returns a setting to its default."""

    model_class: type[LanguageModel] | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    weights: Weights | None = None
    overruled: list[str] = field(default_factory=list)  # What the weights changed in the config files' choice.

    @classmethod
    def of(cls, arguments: Arguments, source: str | None, partial: bool = False) -> "ModelChoice":
        choice = cls()
        from_recipe: set[str] = set()
        for file in arguments.files:
            name, settings = _of_file(file)
            choice._layer(name, settings)
            from_recipe = from_recipe | set(settings) if file.is_bundled else from_recipe - set(settings)
        name, typed = _typed(arguments)
        choice._layer(name, {})
        if source is not None:
            choice._start_from(source, from_recipe, typed, name is not None, partial)
        if choice.model_class is None:
            raise UserError("No model is chosen. Give a recipe, such as --config rwkv.yaml, or --weights.")
        for key, value in typed.items():
            choice._set(key, value)
        choice.settings = {key: value for key, value in choice.settings.items() if value is not None}
        if "optimizer" in choice.settings:
            choice.settings["optimizer"] = check_optimizer(choice.settings["optimizer"])
        return choice

    def add_state(self, path: Path) -> None:
        """Make a tuned RWKV state part of the weights, so that it is sharded, saved and told apart as they are."""
        if (weights := self.weights) is None:
            raise UserError("A state suits only the weights that it was tuned on. Give them with --weights.")
        state = as_tensors(read_file(path), path)
        load_state(weights.layout(), state, path)  # It refuses a state that does not fit.
        weights.tensors, weights.settings["time_state"] = replaced(weights.tensors, state), True
        self.settings.pop("time_state", None)

    def _layer(self, name: Any, settings: dict[str, Any]) -> None:
        if name is not None:
            self._change_class(find_class(name))
        self.settings |= settings

    def _change_class(self, model_class: type[LanguageModel]) -> None:
        if self.model_class not in (None, model_class):
            self.settings = {key: value for key, value in self.settings.items() if key in model_class.defaults()}
        self.model_class = model_class

    def _start_from(
        self, source: str, from_recipe: set[str], typed: dict[str, Any], class_is_typed: bool, partial: bool
    ) -> None:
        wanted = self.model_class
        binding = class_is_typed or wanted is lm_modules.HuggingFaceLM or wanted not in model_classes().values()
        # A bundled recipe's shape says nothing of these weights, even where the file does not record its own.
        foreign = from_recipe - TRAINING_SETTINGS
        hints = {key: value for key, value in self.settings.items() if key not in foreign} | typed
        self.weights = weights = open_weights(source, wanted if binding else None, **hints)
        if wanted not in (None, weights.model_class):
            self.overruled.append(weights.model_class.__name__)
        self._change_class(weights.model_class)
        fixed = weights.fixed - {"n_layer"} if partial else weights.fixed
        for key, value in list(self.settings.items()):
            if key in fixed or key in foreign:
                del self.settings[key]
                if key in fixed and key not in typed and value not in (None, weights.settings[key]):
                    self.overruled.append(f"{key} {weights.settings[key]}")

    def _set(self, key: str, value: Any) -> None:
        """Set a whole setting, or with `betas.0` or `config.n_layer` one item of it."""
        assert self.model_class is not None
        name, _, item = key.partition(".")
        if item:
            known = self.model_class.defaults() | (self.weights.settings if self.weights else {})
            whole = self.settings.get(name) or known.get(name) or {}
            if name == "optimizer":
                value = _with_optimizer_item(whole, item, value)
            elif isinstance(whole, dict):
                value = whole | {item: value}
            elif isinstance(whole, list | tuple) and item in map(str, range(len(whole))):
                value = [value if index == int(item) else old for index, old in enumerate(whole)]
            else:
                raise UserError(f"There is no setting model.{key}.")
        self.settings[name] = value


def _with_optimizer_item(optimizer: Any, item: str, value: Any) -> Any:
    """An `optimizer` setting with another `class_path`, or with one more argument."""
    if item == "class_path":
        return value
    whole = check_optimizer("torch.optim.AdamW" if optimizer == "adamw" else optimizer)
    if isinstance(whole, str):
        raise UserError(f"The optimizer {whole} takes no {item}. Use --lr.init, --model.betas or --model.weight_decay.")
    return whole | {"init_args": whole["init_args"] | {item.removeprefix("init_args."): value}}


def _of_file(file: ConfigFile) -> tuple[Any, dict[str, Any]]:
    name, settings = _split(file.settings.get("model") or {}, f"{file.path}: model")
    return name, settings | {key: value for key, value in file.settings.items() if key == "optimizer"}


def _split(section: Any, where: str) -> tuple[Any, dict[str, Any]]:
    """A `model` section's class name and settings. `init_args` may be left out."""
    if isinstance(section, str):
        return section, {}
    if not isinstance(section, dict) or not isinstance(section.get("init_args") or {}, dict):
        raise UserError(f"{where} must hold class_path and init_args.")
    beside = {key: value for key, value in section.items() if key not in ("class_path", "init_args")}
    return section.get("class_path"), beside | (section.get("init_args") or {})


def _typed(arguments: Arguments) -> tuple[Any, dict[str, Any]]:
    name = None
    typed: dict[str, Any] = {}
    for flag, text in arguments.flags:
        section, _, key = flag.partition(".")
        if section in MODEL_KEYS:
            key, value = key.removeprefix("init_args.") if section == "model" else flag, flag_value(flag, text)
            found, settings = _split({key: value} if key else value, f"--{flag}")
            name, typed = found or name, typed | settings
    return name, typed
