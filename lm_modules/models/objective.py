"""What a model asks of its objective. The objectives themselves are in `lm_modules.objectives`."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pkgutil import resolve_name
from typing import Any, ClassVar

from torch import nn

from ..batch import Batch
from ..errors import UserError
from .network import Scores

# By name, since objectives lie above the models: one that samples imports inference, which imports them.
BUILT_IN = {"lm": "lm_modules.objectives:NextToken", "dpo": "lm_modules.objectives:DPO"}


class Objective:
    """Turns a batch into a loss, for any architecture. A subclass supplies `loss`.

    An objective holds only its settings, so several models may share one. `model` is always a `LanguageModel`.

    Attributes:
        data_form: What its batches hold: `tokens`, `pairs` of a chosen and a rejected answer, or `prompts`.
        uses_dropout: False turns the model's own dropout off.
        constant_modules: Those of its `extra_modules` that never change, and so may be kept in the compute type.
        unsaved_modules: Those that come with values of their own each time, and are in no checkpoint.
        best_metric: The validation metric that tells the best step, and whether its `min` or its `max` is best.
    """

    data_form: str = "tokens"
    uses_dropout: ClassVar[bool] = True
    constant_modules: ClassVar[tuple[str, ...]] = ()
    unsaved_modules: ClassVar[tuple[str, ...]] = ()
    best_metric: ClassVar[tuple[str, str]] = ("val/loss", "min")

    def loss(self, model: Any, batch: Batch) -> Scores:
        """The loss, summed over what counts in the batch. Training and validation both call this."""
        raise NotImplementedError

    def extra_modules(self, model: Any) -> dict[str, nn.Module]:
        """Modules that the loss needs beside the model's network, such as a frozen reference or a teacher.

        The model takes them as attributes of these names, and moves, shards and checkpoints them with its own.
        """
        return {}

    def completion_shape(self) -> tuple[int, int]:
        """How many completions it samples for each prompt and trains on, and the most tokens in one."""
        return 0, 0

    def check_model(self, model: Any) -> None:
        """Refuse a model that it cannot train. The model has its tokenizer by now, and may have no values yet."""

    def check_checkpoint(self, saved: Any) -> None:
        """Refuse to go on from a checkpoint that has recorded `saved` as its objective."""

    def setup(self, trainer: Any) -> None:
        """Lightning's hook of this name."""

    @property
    def reports_likelihood(self) -> bool:
        """Whether the loss is the cross-entropy of the targets, from which perplexity and bits follow."""
        return False

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> "Objective":
        """The built-in objective that a model's settings choose by name."""
        return cls()

    def settings(self) -> dict[str, Any]:
        """The model's settings that record this objective: its name and public attributes, and no code to import."""
        public = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        return {"objective": json_values(public) | {"name": type(self).__name__}}


def objective_of(settings: Mapping[str, Any]) -> Objective:
    """The objective that a model's settings give or name. They may come from a file, so no path is imported."""
    choice = settings["objective"]
    if isinstance(choice, Objective):
        return choice
    if not isinstance(choice, str) or choice not in BUILT_IN:
        kinds = f"{' or '.join(BUILT_IN)}, or an Objective object such as GRPO(rewards)"
        raise UserError(f"objective must be {kinds}, not {choice!r}.")
    return resolve_name(BUILT_IN[choice]).from_settings(settings)


def add_unsaved(model: nn.Module, name: str, module: nn.Module) -> None:
    """Give the model a module that its state dict leaves out, and that loading one leaves as it is."""
    model.add_module(name, module)
    module.register_state_dict_post_hook(_drop_from_state_dict)
    model.register_load_state_dict_post_hook(partial(_forgive_missing, f"{name}."))


def _drop_from_state_dict(module: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    if prefix:  # Its own state dict stays whole.
        for name in [name for name in state_dict if name.startswith(prefix)]:
            del state_dict[name]


def _forgive_missing(prefix: str, model: nn.Module, keys: Any) -> None:
    keys.missing_keys[:] = [name for name in keys.missing_keys if f".{prefix}" not in f".{name}"]


def json_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """Copies of the values that JSON can hold, with paths as strings. The others are left out."""
    plain = {}
    for name, value in values.items():
        with suppress(TypeError, ValueError):
            plain[name] = json.loads(json.dumps(value, default=os.fspath))
    return plain
