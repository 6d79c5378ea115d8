"""The LightningCLI that `fit`, `validate` and `test` share: every setting, its default, and the layering."""

import logging
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
import yaml
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import ProgressBar
from pytorch_lightning.cli import LightningArgumentParser, LightningCLI
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from .. import callbacks
from ..data.datamodule import TokenData
from ..errors import UserError
from ..models.module import LanguageModel
from ..strategies.select import select_strategy
from .aliases import ALIASES
from .arguments import Arguments
from .model_choice import ModelChoice, class_path, is_model_flag, model_classes
from .parsing import short_errors

# A setting of its own for each, since a second config file would replace the whole of `trainer.callbacks`.
CALLBACKS = {
    "lr": callbacks.LRSchedule,
    "throughput": callbacks.Throughput,
    "divergence_guard": callbacks.DivergenceGuard,
    "file_log": callbacks.FileLog,
    "wandb_log": callbacks.WandbLog,
    "loss_plot": callbacks.LossPlot,
    "epoch_checkpoint": callbacks.EpochCheckpoint,
    "checkpoint": callbacks.RunCheckpoint,
    "graceful_stop": callbacks.GracefulStop,
}

TRAINER_DEFAULTS = {
    "gradient_clip_val": 1.0,
    "log_every_n_steps": 10,
    "logger": False,
    "enable_checkpointing": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}


class Program(LightningCLI):
    """Parses a command line. The command then builds the data, the model and the Trainer, in that order.

    The order is why nothing is built at once: the model's size depends on the data, and the data's tokenizer on
    the weights.

    Args:
        command: The subcommand's name.
        argv: Its arguments.
        weights_of: Finds the weights to start from, given the settings parsed so far.
    """

    def __init__(self, command: str, argv: Sequence[str], weights_of: Callable[["Program"], str | None]) -> None:
        for package in ("pytorch_lightning", "lightning_fabric", "lightning.pytorch", "lightning.fabric"):
            logging.getLogger(package).setLevel(logging.WARNING)  # The summary says all that their banners do.
        # Lightning's own use of torch, which no user can change.
        warnings.filterwarnings("ignore", r"`isinstance\(treespec, LeafSpec\)` is deprecated")
        self._weights_of = weights_of
        flags = " ".join(f"--{alias}" for alias in ALIASES)
        super().__init__(
            LanguageModel,
            TokenData,
            save_config_callback=None,
            seed_everything_default=42,
            trainer_defaults=TRAINER_DEFAULTS,
            parser_kwargs={
                "prog": f"lm-modules {command}",
                "usage": "%(prog)s --config FILE [--config OVERLAY] [--name value] ...",
                "description": "A config is a path or a bundled file's name. Files apply in order, then flags.",
                "epilog": f"RWKV-LM's flags work too: {flags}",
                "exit_on_error": False,
                "allow_abbrev": False,
            },
            args=list(argv),
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_default_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        add = parser.add_argument
        add("--run_dir", type=str | None, help="The run's folder. By default, one under runs/ named by a hash.")
        add(
            "--weights", type=str | None, help="A run folder, checkpoint, weight file, transformers folder or hub name."
        )
        add("--ckpt_path", type=str | None, help="A checkpoint to resume from, in place of the run's newest.")
        add("--epoch_begin", type=int, default=0, help="Start as if this many epochs had passed.")
        add("--dry_run", type=bool, default=False, help="Print the summary and stop. No model is allocated.")
        add("--seed_everything", type=int, default=42, help="Fixes the initial weights, the batches and dropout.")
        matmul = Literal["highest", "high", "medium"]
        add("--matmul_precision", type=matmul, default="highest", help="torch's setting. `high` allows tf32.")

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        model_classes()  # The parser knows a subclass by its short name once it is imported.
        parser.add_lightning_class_args(LanguageModel, "model", subclass_mode=True, required=False)
        parser.add_lightning_class_args(TokenData, "data")
        parser.add_lightning_class_args(Trainer, "trainer")
        parser.set_defaults({f"trainer.{key}": value for key, value in self.trainer_defaults.items()})

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        for key, callback in CALLBACKS.items():
            default = None if key == "wandb_log" else {"class_path": _callback_path(key)}
            purpose = (callback.__doc__ or "").partition("\n")[0]
            parser.add_argument(f"--{key}", type=callback | None, default=default, help=f"{purpose} null is off.")

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        for index, word in enumerate(args):
            if word in ("-h", "--help") or word.partition("=")[0].endswith(".help"):
                with short_errors():
                    parser.parse_args(args[index:])  # Prints and exits.
        self.arguments = Arguments.split(args)
        config = None
        for file in self.arguments.files:
            with short_errors(f"{file.path}: "):
                config = parser.parse_object({str(k): v for k, v in file.settings.items() if k != "model"}, config)
        flags = [(name, text) for name, text in self.arguments.flags if name != "print_config"]
        with short_errors():
            self.config = parser.parse_args([f"--{k}={v}" for k, v in flags if not is_model_flag(k)], config)
        if not 0 <= self.config.seed_everything < 2**32:
            raise UserError(f"seed_everything must be from 0 to 4294967295, not {self.config.seed_everything}.")

        self.choice = ModelChoice.of(self.arguments, self._weights_of(self))
        assert self.choice.model_class is not None
        section = {"class_path": class_path(self.choice.model_class), "init_args": self.choice.settings}
        with short_errors():
            checked = parser.parse_object({"model": section}).model.init_args
        self.choice.settings = {key: checked[key] for key in self.choice.settings}
        if self.arguments.typed("print_config"):
            print(yaml.safe_dump({"model": section} | self.settings(), sort_keys=False), end="")
            raise SystemExit(0)

    def instantiate_classes(self) -> None:
        torch.set_float32_matmul_precision(self.config.matmul_precision)

    def settings(self) -> dict[str, Any]:
        """Every setting but the model's, as plain data in the form of a config file."""
        settings = yaml.safe_load(self.parser.dump(self.config, skip_unset=False))
        for key in CALLBACKS:
            if settings[key] and self.config[key].class_path == _callback_path(key):
                settings[key] = settings[key].get("init_args", {})
        return {key: value for key, value in settings.items() if key != "model"}

    def instantiate_parts(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The Trainer's keyword arguments, and the named callbacks that are on."""
        config = self.config.clone()
        del config["data"]
        with short_errors(also=(TypeError, ValueError, MisconfigurationException)):
            parts = self.parser.instantiate(config)
        return dict(vars(parts.trainer)), {key: parts[key] for key in CALLBACKS if parts[key] is not None}


def build_trainer(
    settings: dict[str, Any], model: LanguageModel, ours: list[Any], bar: ProgressBar, training: bool
) -> Trainer:
    """A Trainer with our strategy for the name in `settings`, and with `ours` before the user's callbacks."""
    theirs = settings["callbacks"] or []
    everything = [*ours, *(theirs if isinstance(theirs, list) else [theirs])]
    if settings["enable_progress_bar"] is not False and not any(isinstance(each, ProgressBar) for each in everything):
        everything.append(bar)
    try:
        return Trainer(**select_strategy(settings | {"callbacks": everything}, model, training=training))
    except UserError:
        raise
    except (ValueError, MisconfigurationException) as error:
        raise UserError(f"trainer: {error}") from None


def _callback_path(key: str) -> str:
    return f"lm_modules.callbacks.{CALLBACKS[key].__name__}"
