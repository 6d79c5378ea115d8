"""What a model learns: objects that turn a batch into a loss, for any architecture."""

from argparse import ArgumentError
from collections.abc import Mapping
from dataclasses import fields
from difflib import get_close_matches
from typing import Any, get_args

from ..errors import NEAR, UserError
from ..models.objective import BUILT_IN, Objective
from .distill import Distill
from .dpo import DPO
from .grpo import GRPO
from .lm import NextToken

__all__ = ["DPO", "GRPO", "Distill", "NextToken", "Objective", "instantiate"]

# These import or open what their arguments name. So unlike those in `BUILT_IN`, no checkpoint can ask for them.
WITH_ARGUMENTS: dict[str, Any] = {"grpo": GRPO, "distill": Distill}
_TRL_NAMES = {"num_generations": "group_size", "max_completion_length": "max_new_tokens", "reward_funcs": "rewards"}


def short_name(setting: Any) -> str | None:
    """`grpo` or `distill`, if a config's value chooses one of them."""
    path = setting.get("class_path") if isinstance(setting, Mapping) else setting
    for name, kind in WITH_ARGUMENTS.items():
        if path in (name, kind.__name__, f"{__name__}.{kind.__name__}"):
            return name
    return None


def instantiate(setting: Any) -> str | Objective:
    """A model's `objective` argument, from a config's value: a name or a class path, or one with `init_args`.

    This imports the class. So give it only what the user wrote, and nothing that a checkpoint holds.
    """
    from jsonargparse import ArgumentParser

    if isinstance(setting, Objective) or (isinstance(setting, str) and setting in BUILT_IN):
        return setting
    parser, name = ArgumentParser(exit_on_error=False), short_name(setting)
    if name:
        kind, arguments = WITH_ARGUMENTS[name], _checked_arguments(name, setting)
        rewards = {"rewards": arguments.pop("rewards")} if "rewards" in arguments else {}  # `GRPO` checks those.
        parser.add_class_arguments(kind, "objective", skip={"rewards"})
        parsed = parser.parse_object({"objective": arguments})
        return kind(**parsed.objective.as_dict() | rewards)
    parser.add_argument("--objective", type=Objective)
    try:
        return parser.instantiate(parser.parse_object({"objective": setting})).objective
    except ArgumentError as error:
        cause = " ".join(str(error).split()).removeprefix('Parser key "objective": ')
        raise UserError(
            f"objective must be {', '.join([*BUILT_IN, *WITH_ARGUMENTS])}, or the class path of an Objective with its "
            f"init_args, not {setting!r}. {cause}"
        ) from None


def _checked_arguments(name: str, setting: Any) -> dict[str, Any]:
    if not isinstance(setting, Mapping):
        return {}
    arguments = setting.get("init_args") or {}
    if not isinstance(arguments, Mapping) or setting.keys() - {"class_path", "init_args"}:
        raise UserError("objective must hold class_path and init_args.")
    known = {each.name: each.type for each in fields(WITH_ARGUMENTS[name])}
    for key in arguments:
        if key not in known:
            near = get_close_matches(_TRL_NAMES.get(key, str(key)), known, n=1, cutoff=NEAR)
            advice = f"The nearest is --objective.{near[0]}." if near else f"It has {', '.join(known)}."
            raise UserError(f"There is no setting objective.{key} for {name}. {advice}")
    # A value left blank is the default, unless None is a value of its own.
    return {key: value for key, value in arguments.items() if value is not None or type(None) in get_args(known[key])}
