"""Parse the command line of `fit`, `validate` or `test` into one immutable `Config`, through LightningCLI."""

import json
import logging
import os
import re
import sys
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from importlib import import_module
from itertools import chain, product
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar, get_args

import torch
import yaml
from jsonargparse import Namespace
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.cli import LightningArgumentParser, LightningCLI
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from ..callbacks.storage.files import local_folder
from ..callbacks.storage.secrets import HIDDEN
from ..data.datamodule import TokenData
from ..errors import UserError
from ..models.module import LanguageModel
from .command_line import CommandLine, ConfigFile, flag_value, flatten
from .model_settings import ModelSettings, read_model_settings
from .parsing import LENGTH_SETTINGS, Flag, short_errors
from .rwkv_lm import ScriptOptions
from .settings import (
    CALLBACKS,
    MODEL_KEYS,
    OPTIONS,
    SECTIONS,
    TRAINER_DEFAULTS,
    ScoringOptions,
    check_names,
    check_ranges,
    objectives_help,
    section_help,
    setting_name,
    setting_types,
    short_help,
)


@dataclass(frozen=True)
class Defaults:
    """The defaults of a release, beyond those of the classes and of today's bundled configs."""

    number: int  # As `run.json` records it. It rises with each release that changes a default of training.
    settings: dict[str, Any] = field(default_factory=dict)  # In the form of a config file that comes before all others.
    recipes: dict[str, dict[str, Any]] = field(default_factory=dict)  # The bundled configs, by their file names.
    model: dict[str, Any] = field(default_factory=dict)  # The model's settings, where nothing gives them.
    # Settings that follow the last of some bundled configs, where all of those are given.
    combinations: dict[frozenset[str], dict[str, Any]] = field(default_factory=dict)
    weights: dict[str, Any] = field(default_factory=dict)  # Further arguments of `open_weights`.


# DPO and GRPO take a far lower learning rate than a fine-tune, and adapters a higher one than the weights themselves.
_ON_ADAPTERS = {"lr": {"init": 1e-5, "final": 1e-6}}
_PAIRS = product(("lora.yaml", "qlora.yaml"), ("dpo.yaml", "grpo.yaml"))
DEFAULTS = Defaults(4, combinations={frozenset(names): _ON_ADAPTERS for names in _PAIRS})


@dataclass(frozen=True, kw_only=True)
class Config(ScoringOptions):
    """Every setting of a command as checked, plain data. Those that stand in no section are in the base classes."""

    command: str
    data: Mapping[str, Any]  # The arguments of `TokenData`.
    trainer: Mapping[str, Any]  # The arguments of Lightning's `Trainer`.
    callbacks: Mapping[str, dict[str, Any] | None]  # The section of each of our callbacks. None is off.
    model: ModelSettings  # They are complete only with the weights, which `choose_model` opens.
    recipe: ConfigFile | None  # The first config file. It names the default run folder.
    data_overrides: Mapping[str, Any]  # Those of `data` that a file or a flag gives. They outrank a scored run's.
    may_split_batch: bool  # Whether `data.micro_bsz` is a default or a recipe's, and may be halved to fit the memory.
    rwkv_lm: ScriptOptions
    defaults: Defaults  # Those under which the command was parsed.
    _parsed: Namespace

    @property
    def named_folder(self) -> Path | None:
        """The run's folder, if the command names one."""
        name = self.run_dir or self.trainer["default_root_dir"]
        return local_folder(name) if name else None

    @property
    def mirror(self) -> str | None:
        section = self.callbacks["checkpoint"] or {}
        return section.get("init_args", section).get("mirror")

    def as_dict(self) -> dict[str, Any]:
        """Every setting but the model's, in the form of a config file."""
        options = {option.name: getattr(self, option.name) for option in fields(OPTIONS[self.command])}
        return options | {"data": dict(self.data), "trainer": dict(self.trainer), **self.callbacks}

    def with_sections(self, data: Mapping[str, Any], trainer: Mapping[str, Any]) -> "Config":
        """A copy in which these settings of `data` and `trainer` have other values."""
        data, trainer = {**self.data, **data}, {**self.trainer, **trainer}
        return replace(self, data=MappingProxyType(data), trainer=MappingProxyType(trainer))

    def instantiate(self, callback_keys: Sequence[str]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The Trainer's keyword arguments as they were parsed, and those of the named callbacks that are on."""
        parsed = self._parsed.clone()
        for key in SECTIONS.keys() - {"trainer", *callback_keys}:
            del parsed[key]
        with short_errors(also=(TypeError, ValueError, ImportError, RuntimeError, MisconfigurationException)):
            objects = CLI.parsers[self.command].instantiate(parsed)
        return dict(vars(objects.trainer)), {key: objects[key] for key in callback_keys if objects[key] is not None}


def parse_config(command: str, command_line: CommandLine, defaults: Defaults = DEFAULTS) -> Config:
    """Check and layer the settings. This also sets the global seed and torch's matmul precision."""
    if command_line.has_flag("run_dir") and command_line.has_flag("trainer.default_root_dir"):
        raise UserError("--run_dir and --trainer.default_root_dir both name the run's folder. Give one of them.")
    command_line = _with_recipes_of(defaults, command_line)
    model = read_model_settings(command_line)
    check_names(command, command_line, model.possible_names)
    cli = CLI(command, _parser_arguments(command, _with_peak_lr(command_line, model), defaults))

    # Through JSON, since YAML has no form for the enums that are some of Lightning's defaults.
    settings = json.loads(cli.parser.dump(cli.config, format="json", skip_unset=False, skip_validation=True))
    data = cli.config.data.as_dict()  # The dump would turn a list of paths into one string.
    options = {option.name: settings[option.name] for option in fields(OPTIONS[command])}
    if command_line.rwkv_lm.train_stage and not (settings["run_dir"] or settings["trainer"]["default_root_dir"]):
        options["run_dir"] = "out"  # As in RWKV-LM.
    users_own = replace(command_line, files=tuple(file for file in command_line.files if not file.is_bundled))
    return Config(
        **options,
        command=command,
        data=MappingProxyType(data),
        trainer=MappingProxyType(settings["trainer"]),
        callbacks=MappingProxyType({key: _short_section(key, settings[key]) for key in CALLBACKS}),
        model=model,
        recipe=next(iter(command_line.files), None),
        data_overrides={key: data[key] for key in _data_keys(command_line)},
        may_split_batch="micro_bsz" not in _data_keys(users_own),
        rwkv_lm=command_line.rwkv_lm,
        defaults=defaults,
        _parsed=cli.config,
    )


def exit_with_help(command: str, argv: Sequence[str]) -> None:
    """Print and exit if an argument asks for help, as `--help`, `--help all` and `--SECTION.help` do."""
    for index, word in enumerate(argv):
        name, _, value = word.partition("=")
        section = name.removeprefix("--").removesuffix(".help")
        if name in ("-h", "--help") and "all" in (value, *argv[index + 1 : index + 2]):
            CLI(command, [("", ["--help"])])
        elif name in ("-h", "--help"):
            print(short_help(command))
        elif not (name.startswith("--") and name.endswith(".help")):
            continue
        elif section == "objective" and word == argv[-1] and not value:
            print(objectives_help())
        elif section in SECTIONS and word == argv[-1] and not value:
            print(section_help(section))
        else:
            CLI(command, [("", list(argv[index:]))])
        raise SystemExit(0)


def refuse_hidden(settings: Mapping[str, Any], source: str) -> None:
    """Refuse a setting from which a stored config has left a secret out. It must be given again."""
    for name, value in flatten(settings):
        if HIDDEN in str(value):
            raise UserError(f"{source} does not store the secret in {name}. Give --{setting_name(name)} again.")


Layer = tuple[str, list[str]]  # For one config file or for the flags: how an error begins, and the parser's arguments.


class CLI(LightningCLI):
    """LightningCLI as a parser. It builds nothing, since the model depends on the data, and that on the weights."""

    parsers: ClassVar[dict[str, LightningArgumentParser]] = {}  # By command. `compare` parses once for each run.

    def __init__(self, command: str, layers: list[Layer]) -> None:
        _route_lightning_logs()
        self.command, self.layers = command, layers
        super().__init__(
            LanguageModel,
            TokenData,
            save_config_callback=None,
            parser_kwargs={
                "prog": f"lm-modules {command}",
                "usage": "%(prog)s --config FILE [--config OVERLAY] [--name value] ...",
                "exit_on_error": False,
                "allow_abbrev": False,
            },
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def setup_parser(self, *args: Any, **kwargs: Any) -> None:
        if self.command not in self.parsers:
            super().setup_parser(*args, **kwargs)
            self.parsers[self.command] = self.parser
        self.parser = self.parsers[self.command]

    def add_default_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_class_arguments(OPTIONS[self.command], as_group=False, instantiate=False)

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_lightning_class_args(LanguageModel, "model", subclass_mode=True, required=False)
        parser.add_lightning_class_args(TokenData, "data")
        parser.add_class_arguments(
            Trainer, "trainer", skip={"callbacks"}, fail_untyped=False, instantiate=False, sub_configs=True
        )
        parser.set_defaults({f"trainer.{key}": value for key, value in TRAINER_DEFAULTS.items()})
        callback: Any = Callback
        with suppress(ImportError):  # A user's callback may derive from either Lightning package.
            callback |= import_module("lightning.pytorch").Callback
        one_or_more = list[callback] | callback | None  # type: ignore[valid-type]
        parser.add_argument("--trainer.callbacks", type=one_or_more, help="Further callbacks.")

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        for key, callback in CALLBACKS.items():
            default = None if key in ("wandb_log", "benchmarks", "samples") else {"class_path": _callback_path(key)}
            purpose = (callback.__doc__ or "").partition("\n")[0]
            parser.add_argument(f"--{key}", type=callback | None, default=default, help=f"{purpose} null is off.")

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        try:
            self.config = self._parse(self.layers)
        except UserError:
            for count in range(1, len(self.layers)):  # The parser does not say which file is at fault.
                self._parse(self.layers[:count])
            raise
        # The parser takes null for any setting. Where null has no meaning of its own, it stands for the default.
        for name, annotation in setting_types(self.command).items():
            takes_null = type(None) in get_args(annotation) or name.partition(".")[0] in CALLBACKS
            if not takes_null and self.config.get(name, 0) is None:
                self.config[name] = parser.get_default(name)
        check_ranges(self.config)

    def instantiate_classes(self) -> None:
        torch.set_float32_matmul_precision(self.config.matmul_precision)

    def _parse(self, layers: list[Layer]) -> Namespace:
        with short_errors(layers[-1][0]):
            return self.parser.parse_args(list(chain.from_iterable(arguments for _, arguments in layers)))


def _with_recipes_of(defaults: Defaults, command_line: CommandLine) -> CommandLine:
    """The command line with its bundled configs as they are under these defaults."""
    files = list(command_line.files)
    bundled = {file.path.name: index for index, file in enumerate(files) if file.is_bundled}
    for name, index in bundled.items():
        if name in defaults.recipes:
            files[index] = replace(files[index], settings=defaults.recipes[name])
    for names, sections in defaults.combinations.items():
        if names <= bundled.keys():
            last = max(bundled[name] for name in names)
            files[last] = replace(files[last], settings=files[last].settings | sections)
    return replace(command_line, files=tuple(files))


def _with_peak_lr(command_line: CommandLine, model: ModelSettings) -> CommandLine:
    """Make an optimiser's own `lr` the schedule's peak, since the schedule sets the learning rate at every step."""
    schedule = [setting for setting in command_line.settings if setting[0].partition(".")[0] == "lr"]
    if model.optimizer_lr is None or schedule[-1:] == [("lr", None)]:  # The last word on the schedule may turn it off.
        return command_line
    if not command_line.has_flag("lr.init"):
        return replace(command_line, flags=(*command_line.flags, ("lr.init", str(model.optimizer_lr))))
    if "optimizer.lr" in model.overrides:
        raise UserError("--optimizer.lr and --lr.init both set the peak learning rate. Give one of them.")
    return command_line


def _parser_arguments(command: str, command_line: CommandLine, defaults: Defaults) -> list[Layer]:
    """All settings but the model's, from the lowest layer to the highest, in the parser's syntax."""
    first = dict(defaults.settings)
    if os.environ.get("WANDB_SWEEP_ID"):
        first["wandb_log"] = {"class_path": _callback_path("wandb_log")}
    layers: list[Layer] = [("", _as_config_argument(first))]
    for file in command_line.files:
        settings = {str(key): value for key, value in file.settings.items() if key not in MODEL_KEYS}
        layers.append((f"{file.path}: ", _length_resets(dict(flatten(settings))) + _as_config_argument(settings)))
    flags = [flag for flag in command_line.flags if flag[0].partition(".")[0] not in MODEL_KEYS]
    lengths = {name: flag_value(name, text) for name, text in flags if name in LENGTH_SETTINGS}
    layers.append(("", _length_resets(lengths) + [_as_argument(command, flag) for flag in flags]))
    return layers


def _length_resets(layer: Mapping[str, Any]) -> list[str]:
    """Arguments by which a layer's length in tokens or passes replaces any earlier length, and the other way round."""
    given = {name for name in LENGTH_SETTINGS if layer.get(name) not in (None, -1)}
    resets = []
    if given:
        resets += ["--max_tokens=null", "--max_passes=null"]
    if given & {"max_tokens", "max_passes"}:
        resets += ["--trainer.max_steps=-1", "--trainer.max_epochs=null"]
    return resets


def _as_config_argument(settings: dict[str, Any]) -> list[str]:
    if not settings:
        return []
    # With every value quoted and tagged, the parser's own YAML reader gives each the type that ours gave it.
    text = yaml.safe_dump(settings, default_style='"', sort_keys=False, width=sys.maxsize)
    return [f"--config={_as_pytorch_lightning(text)}"]


def _as_argument(command: str, flag: Flag) -> str:
    name, text = flag
    types = setting_types(command)
    if name in CALLBACKS and re.fullmatch(r"[\d.]+([eE]-?\d+)?", text):
        first = next(setting for setting in types if setting.startswith(f"{name}."))
        raise UserError(f"--{name} is a section, with settings such as --{first}. --{name}.help lists them.")
    takes_count = re.search(r"\bint\b", str(types.get(setting_name(name))))
    if takes_count and re.fullmatch(r"[\d_.]+[eE]\+?\d+", text):  # The parser takes `1e4` for a float.
        text = str(flag_value(name, text))
    if name.startswith("trainer"):
        text = _as_pytorch_lightning(text)
    return f"--{name}={text}"


def _as_pytorch_lightning(text: str) -> str:
    """Replace the names of classes in `lightning.pytorch`, which our Trainer would not know, by their twins'."""
    return re.sub(r"(?<![\w./])lightning\.pytorch\.", "pytorch_lightning.", text)


def _data_keys(command_line: CommandLine) -> set[str]:
    """The settings of the `data` section that the files and the flags give."""
    return {setting_name(key).removeprefix("data.") for key, _ in command_line.settings if key.startswith("data.")}


def _callback_path(key: str) -> str:
    """The import path by which the manual names the callback of a section."""
    callback = CALLBACKS[key]
    if callback.__module__.startswith("lm_modules.callbacks"):
        return f"lm_modules.callbacks.{callback.__name__}"
    return f"{callback.__module__}.{callback.__name__}"


def _short_section(key: str, section: dict[str, Any] | None) -> dict[str, Any] | None:
    """A callback's section without `class_path` and `init_args`, unless it names a class of the user's."""
    if section and section["class_path"] == _callback_path(key):
        return section.get("init_args", {})
    return section


class _LightningLogs(logging.Handler):
    """Prints what callbacks, profilers and the user's code log through Lightning. The summary replaces its banners."""

    _BANNER = re.compile(r"/(pytorch_lightning|lightning_fabric|lightning/(pytorch|fabric))/(?!callbacks|profil|tuner)")

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno > logging.INFO or not self._BANNER.search(Path(record.pathname).as_posix()):
            print(record.getMessage(), file=sys.stderr)


def _route_lightning_logs() -> None:
    for package in ("pytorch_lightning", "lightning_fabric", "lightning.pytorch", "lightning.fabric"):
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [_LightningLogs()], False
    # Lightning's own use of torch, which no user can change.
    warnings.filterwarnings("ignore", r"`isinstance\(treespec, LeafSpec\)` is deprecated")
