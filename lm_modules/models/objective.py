"""What a model asks of its objective. The objectives themselves are in `lm_modules.objectives`."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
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
        data_form: What its batches hold: `tokens`, or `pairs` of a chosen and a rejected answer.
        uses_dropout: False turns the model's own dropout off.
        constant_modules: Those of its `extra_modules` that never change, and so may be kept in the compute type.
    """

    data_form: ClassVar[str] = "tokens"
    uses_dropout: ClassVar[bool] = True
    constant_modules: ClassVar[tuple[str, ...]] = ()

    def loss(self, model: Any, batch: Batch) -> Scores:
        """The loss, summed over what counts in the batch. Training and validation both call this."""
        raise NotImplementedError

    def extra_modules(self, model: Any) -> dict[str, nn.Module]:
        """Modules that the loss needs beside the model's network, such as a frozen reference or a teacher.

        The model takes them as attributes of these names, and moves, shards and checkpoints them with its own.
        """
        return {}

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
        raise UserError(f"objective must be {' or '.join(BUILT_IN)}, or an Objective object, not {choice!r}.")
    return resolve_name(BUILT_IN[choice]).from_settings(settings)


def json_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """Copies of the values that JSON can hold, with paths as strings. The others are left out."""
    plain = {}
    for name, value in values.items():
        with suppress(TypeError, ValueError):
            plain[name] = json.loads(json.dumps(value, default=os.fspath))
    return plain
