"""Build Lightning's Trainer: what its arguments and stock callbacks mean here, and those that are refused."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from lightning_fabric.utilities.spike import TrainingSpikeException
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import Checkpoint, ProgressBar
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from ..callbacks.core.base import stock_names
from ..callbacks.errors import RunError
from ..errors import UserError
from ..models.module import LanguageModel
from ..strategies.layout import read_layout
from ..strategies.select import select_strategy
from .config import Config
from .resume import Length, Progress

_REFUSED_ARGUMENTS = {
    "barebones": "it turns off the logging that checkpoints and the guard against divergence rely on",
    "model_registry": "nothing is uploaded to Lightning's registry, but checkpoint.mirror copies a run elsewhere",
}

# By the name of a stock class, in either package. A class derived from one is refused too.
_REFUSED_CALLBACKS = {
    "BackboneFinetuning": "these models have no `backbone`, but lora.yaml freezes their weights",
    "BasePredictionWriter": "nothing here calls `predict`, but `generate --prompts` writes completions",
    "BatchSizeFinder": "the run's length and schedule are fixed for one data.micro_bsz",
    "GradientAccumulationScheduler": "the run's length and schedule are fixed for one accumulate_grad_batches",
    "ModelPruning": "it renames tensors, so that the run's weights would not load",
    "OnExceptionCheckpoint": "it saves in the middle of an update, from where no run resumes exactly",
    "StochasticWeightAveraging": "its scheduler and `lr` would both set the learning rate",
    "WeightAveraging": "the run's weight files would hold other weights than those that were validated",
}
_NEED_A_LOGGER = {"DeviceStatsMonitor", "LearningRateMonitor", "ThroughputMonitor"}


def _user_callbacks(arguments: Mapping[str, Any]) -> list[Any]:
    """`trainer.callbacks` as a list."""
    callbacks = arguments["callbacks"] or []
    return list(callbacks) if isinstance(callbacks, list) else [callbacks]


def check_for_training(arguments: dict[str, Any], our_callbacks: Mapping[str, Any]) -> None:
    """Refuse the Trainer's arguments and the stock callbacks that cannot do under `fit` what Lightning says."""
    for name, reason in _REFUSED_ARGUMENTS.items():
        if arguments[name]:
            raise UserError(f"trainer.{name} cannot be used: {reason}.")
    has_logger = arguments["logger"] or arguments["logger"] is None  # None is Lightning's default logger.
    for callback in _user_callbacks(arguments):
        name, stock = type(callback).__name__, stock_names(callback)
        refused = stock & _REFUSED_CALLBACKS.keys()
        if refused:
            raise UserError(f"{name} cannot be used: {_REFUSED_CALLBACKS[min(refused)]}.")
        if name == "BaseFinetuning" and name in stock:
            raise UserError("BaseFinetuning cannot be used as it is: derive a class that says what to freeze.")
        if stock & _NEED_A_LOGGER and not has_logger:
            raise UserError(f"{name} needs a Lightning logger, so add --trainer.logger true.")
        if "LearningRateFinder" in stock and read_layout(arguments).engine not in ("single", "ddp"):
            raise UserError("LearningRateFinder cannot be used with FSDP or DeepSpeed: use one device, or ddp.")
        if "LearningRateFinder" in stock and "lr" not in our_callbacks:
            raise UserError("LearningRateFinder gives its result to the schedule, so leave `lr` on.")


def loop_arguments(config: Config, length: Length, progress: Progress) -> dict[str, Any]:
    """The Trainer's limits. Ours count updates from `epoch_begin`, and Lightning's count from 0 or in micro-batches."""
    trainer, accumulation = config.trainer, config.trainer["accumulate_grad_batches"]
    arguments: dict[str, Any] = {
        "max_steps": length.last_step(progress) or -1,
        "max_epochs": -1,
        "limit_train_batches": length.epoch_steps * accumulation,
    }
    if trainer["max_epochs"] not in (None, -1):
        arguments["max_epochs"] = config.epoch_begin + trainer["max_epochs"]
    if trainer["min_epochs"]:
        arguments["min_epochs"] = config.epoch_begin + trainer["min_epochs"]
    if trainer["min_steps"]:
        arguments["min_steps"] = length.first_step + trainer["min_steps"]

    interval, epochs = trainer["val_check_interval"], trainer["check_val_every_n_epoch"]
    if config.validations is not None and not trainer["fast_dev_run"]:
        arguments["num_sanity_val_steps"] = -1  # The whole validation set, before the first update.
        end = length.budget_step(progress) or length.last_step(progress)
        if end and interval is None and epochs in (None, 1):
            interval = math.ceil((end - length.first_step) / config.validations)
    if isinstance(interval, float) and interval < 1:
        interval = max(1, int(interval * length.epoch_steps))
    elif isinstance(interval, float) and interval > 1:
        interval = int(interval)
    if isinstance(interval, int):
        if epochs not in (None, 1) and interval > length.epoch_steps:
            raise UserError(
                f"trainer.val_check_interval is {interval}, and an epoch only {length.epoch_steps} updates. "
                "Leave trainer.check_val_every_n_epoch out, to count across epochs."
            )
        arguments["val_check_interval"] = interval * accumulation
        arguments["check_val_every_n_epoch"] = None if epochs == 1 else epochs
    return arguments


def make_trainer(
    arguments: Mapping[str, Any], model: LanguageModel, our_callbacks: list[Any], bar: ProgressBar, training: bool
) -> Trainer:
    """A Trainer with our strategy for the name in `arguments`, and with our callbacks before the user's."""
    callbacks = [*our_callbacks, *_user_callbacks(arguments)]
    has_bar = any("ProgressBar" in stock_names(callback) for callback in callbacks)
    if arguments["enable_progress_bar"] is not False and not has_bar:
        callbacks.append(bar)
    arguments = {**arguments, "callbacks": callbacks}
    if any(isinstance(callback, Checkpoint) for callback in callbacks):
        arguments["enable_checkpointing"] = True  # Off is only our default, and Lightning would refuse the callback.
    try:
        return Trainer(**select_strategy(arguments, model, training=training))
    except UserError:
        raise
    except (ValueError, TypeError, OverflowError, RuntimeError, ImportError, MisconfigurationException) as error:
        raise UserError(f"trainer: {error}") from None


def early_stop_reason(trainer: Trainer) -> str | None:
    """Why the run has ended before its length, if that is for good."""
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        stock = stock_names(callback)
        if "EarlyStopping" in stock and callback.stopping_reason_message and trainer.should_stop:
            return f"EarlyStopping: {callback.stopping_reason_message.removesuffix(' Signaling Trainer to stop.')}"
        if "Timer" in stock:
            seconds_left = callback.time_remaining()
            if seconds_left is not None and seconds_left <= 0:
                return "The time of trainer.max_time is up."
    return None


@contextmanager
def lightning_errors() -> Iterator[None]:
    """Turn what Lightning and its callbacks find wrong only while they run into one message."""
    try:
        yield
    except MisconfigurationException as error:
        raise UserError(str(error)) from None
    except TrainingSpikeException as error:
        raise RunError(f"SpikeDetection ended the run: {error}.") from None
    except RuntimeError as error:
        if str(error).startswith("Early stopping conditioned on metric"):
            raise UserError(str(error)) from None
        raise
