"""Settle the model's class and settings from the config files, the flags and the weights."""

from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any

import lm_modules

from ..errors import UserError
from ..models.module import TRAINING_SETTINGS, LanguageModel
from ..weights.loading import Weights, open_weights
from .arguments import Arguments, flag_value

_NAMES = ("RWKV", "LLaMA", "NanoGPT", "HuggingFaceLM")


def model_classes() -> dict[str, type[LanguageModel]]:
    return {name: getattr(lm_modules, name) for name in _NAMES}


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
        raise UserError(f"There is no model class {name}. Choose {', '.join(_NAMES)}, or give a class's import path.")
    return found


@dataclass
class ModelChoice:
    """Flags outrank the weights, which outrank the config files. `null` returns a setting to its default."""

    model_class: type[LanguageModel] | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    weights: Weights | None = None
    overruled: list[str] = field(default_factory=list)  # What the weights changed in the config files' choice.

    @classmethod
    def of(cls, arguments: Arguments, source: str | None) -> "ModelChoice":
        choice = cls()
        from_recipe: set[str] = set()
        for file in arguments.files:
            name, settings = _split(file.settings.get("model") or {}, f"{file.path}: model")
            choice._layer(name, settings)
            from_recipe = from_recipe | set(settings) if file.is_bundled else from_recipe - set(settings)
        name, typed = _typed(arguments)
        choice._layer(name, {})
        if source is not None:
            choice._start_from(source, from_recipe, typed, class_is_typed=name is not None)
        if choice.model_class is None:
            raise UserError("No model is chosen. Give a recipe, such as --config rwkv.yaml, or --weights.")
        for key, value in typed.items():
            choice._set(key, value)
        choice.settings = {key: value for key, value in choice.settings.items() if value is not None}
        return choice

    def _layer(self, name: Any, settings: dict[str, Any]) -> None:
        if name is not None:
            self._change_class(find_class(name))
        self.settings |= settings

    def _change_class(self, model_class: type[LanguageModel]) -> None:
        if self.model_class not in (None, model_class):
            self.settings = {key: value for key, value in self.settings.items() if key in model_class.defaults()}
        self.model_class = model_class

    def _start_from(self, source: str, from_recipe: set[str], typed: dict[str, Any], class_is_typed: bool) -> None:
        wanted = self.model_class
        binding = class_is_typed or wanted is lm_modules.HuggingFaceLM
        # A bundled recipe's shape says nothing of these weights, even where the file does not record its own.
        foreign = from_recipe - TRAINING_SETTINGS
        hints = {key: value for key, value in self.settings.items() if key not in foreign} | typed
        self.weights = weights = open_weights(source, wanted if binding else None, **hints)
        if wanted not in (None, weights.model_class):
            self.overruled.append(weights.model_class.__name__)
        self._change_class(weights.model_class)
        for key, value in list(self.settings.items()):
            if key in weights.fixed or key in foreign:
                del self.settings[key]
                if key in weights.fixed and value not in (None, weights.settings[key]):
                    self.overruled.append(f"{key} {weights.settings[key]}")

    def _set(self, key: str, value: Any) -> None:
        """Set a whole setting, or with `betas.0` or `config.n_layer` one item of it."""
        assert self.model_class is not None
        name, _, item = key.partition(".")
        if item:
            known = self.model_class.defaults() | (self.weights.settings if self.weights else {})
            whole = self.settings.get(name) or known.get(name) or {}
            if isinstance(whole, dict):
                value = whole | {item: value}
            elif isinstance(whole, list | tuple) and item in map(str, range(len(whole))):
                value = [value if index == int(item) else old for index, old in enumerate(whole)]
            else:
                raise UserError(f"There is no setting model.{key}.")
        self.settings[name] = value


def is_model_flag(name: str) -> bool:
    return name.partition(".")[0] == "model"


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
        if is_model_flag(flag):
            key, value = flag.partition(".")[2].removeprefix("init_args."), flag_value(flag, text)
            found, settings = _split({key: value} if key else value, f"--{flag}")
            name, typed = found or name, typed | settings
    return name, typed
