"""Layer what the config files and the flags say of the model, and find its class by name."""

from collections.abc import Mapping
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

from ..errors import UserError
from ..models.config import Affects
from ..models.huggingface import HuggingFaceLM
from ..models.module import LanguageModel
from ..models.registry import ARCHITECTURES
from .command_line import CommandLine, flag_value
from .settings import MODEL_KEYS, MODEL_PARTS


@dataclass(frozen=True)
class ModelSettings:
    """What a command line says of the model, before any weights are opened."""

    model_class: type[LanguageModel] | None  # The last that a file or a flag names.
    class_is_binding: bool  # Whether weights of another class are refused. Otherwise their class replaces this one.
    from_files: Mapping[str, Any]  # The settings of the config files, layered.
    recipe_shape: frozenset[str]  # Those of them that shape a bundled config's model, and so say nothing of weights.
    overrides: Mapping[str, Any]  # The flags' settings. `betas.0` or `optimizer.momentum` names one item of a setting.
    possible_names: tuple[str, ...]  # The settings of every class that the model may turn out to have.

    @property
    def optimizer_lr(self) -> Any:
        """The `lr` among the optimiser's own arguments, or None."""
        if "optimizer.lr" in self.overrides:
            return self.overrides["optimizer.lr"]
        optimizer = self.overrides.get("optimizer", self.from_files.get("optimizer"))
        if "optimizer.class_path" in self.overrides or not isinstance(optimizer, dict):
            return None
        arguments = optimizer.get("init_args")
        return arguments.get("lr") if isinstance(arguments, dict) else None


def read_model_settings(command_line: CommandLine) -> ModelSettings:
    """Layer the `model` sections of the files, and collect the flags that concern the model."""
    named: list[type[LanguageModel]] = []
    from_files: dict[str, Any] = {}
    from_recipes: set[str] = set()

    def change_class(name: Any) -> None:
        """Another class keeps the earlier settings that it shares."""
        model_class = find_class(name)
        if named and named[-1] is not model_class:
            for key in from_files.keys() - model_class.defaults().keys():
                del from_files[key]
        named.append(model_class)

    for file in command_line.files:
        name, settings = _split_section(file.settings.get("model") or {}, f"{file.path}: model")
        settings |= {key: file.settings[key] for key in MODEL_PARTS if key in file.settings}
        if name is not None:
            change_class(name)
        if "objective" in settings:
            settings["objective"] = _layered_objective(from_files.get("objective"), settings["objective"])
        from_files.update(settings)
        if file.is_bundled:
            from_recipes.update(settings)
        else:
            from_recipes.difference_update(settings)

    flag_name, overrides = _read_flags(command_line)
    if flag_name is not None:
        change_class(flag_name)
    model_class = named[-1] if named else None
    # A recipe's architecture gives way to the weights' own. The wrapper and a user's class are never an accident.
    is_native = model_class in ARCHITECTURES.values() and model_class is not HuggingFaceLM
    possible_names: dict[str, Any] = {}
    for candidate in (*reversed(named), *ARCHITECTURES.values()):
        possible_names |= candidate.defaults()
        from_recipes -= candidate.setting_names(Affects.TRAINING, Affects.SPEED)
    is_binding = flag_name is not None or not is_native
    return ModelSettings(model_class, is_binding, from_files, frozenset(from_recipes), overrides, tuple(possible_names))


def _layered_objective(earlier: Any, later: Any) -> Any:
    """A section that names no class adds its arguments to the earlier objective. `init_args` may be left out."""
    if not isinstance(later, dict):
        return later
    name, arguments = _split_section(later, "objective")
    if name is None:
        name, before = _split_section(earlier or "lm", "objective")
        arguments = before | arguments
    return later if later.keys() == {"class_path"} else {"class_path": name, "init_args": arguments}


def _read_flags(command_line: CommandLine) -> tuple[Any, dict[str, Any]]:
    """The class that the flags name, if any, and their settings."""
    class_name = None
    overrides: dict[str, Any] = {}
    for flag, text in command_line.flags:
        if flag.partition(".")[0] not in MODEL_KEYS:
            continue
        section = flag_value(flag, text)
        if flag != "model":
            section = {flag.removeprefix("model."): section}
        name, settings = _split_section(section, f"--{flag}")
        class_name = name or class_name
        overrides |= {key.replace("init_args.", ""): value for key, value in settings.items()}
    return class_name, overrides


def _split_section(section: Any, where: str) -> tuple[Any, dict[str, Any]]:
    """A `model` section's class name and settings. `init_args` may be left out."""
    if isinstance(section, str):
        return section, {}
    if not isinstance(section, dict) or not isinstance(section.get("init_args") or {}, dict):
        raise UserError(f"{where} must hold class_path and init_args.")
    beside = {key: value for key, value in section.items() if key not in ("class_path", "init_args")}
    return section.get("class_path"), beside | (section.get("init_args") or {})


def class_path(model_class: type) -> str:
    """The import path under which a config names a model's class."""
    if model_class in ARCHITECTURES.values():
        return f"lm_modules.{model_class.__name__}"
    return f"{model_class.__module__}.{model_class.__qualname__}"


def find_class(name: Any) -> type[LanguageModel]:
    """One of our architectures by its name in any case, or any `LanguageModel` by its import path."""
    ours = {short.lower(): found for short, found in ARCHITECTURES.items()}
    try:
        found = ours.get(str(name).lower()) or resolve_name(name)
    except (ImportError, AttributeError, TypeError, ValueError):
        found = None
    if not (isinstance(found, type) and issubclass(found, LanguageModel)):
        names = ", ".join(ARCHITECTURES)
        raise UserError(f"There is no model class {name}. Choose {names}, or give a class's import path.")
    return found
