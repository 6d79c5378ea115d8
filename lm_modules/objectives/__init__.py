"""What a model learns: objects that turn a batch into a loss, for any architecture."""

from argparse import ArgumentError
from typing import Any

from ..errors import UserError
from ..models.objective import BUILT_IN, Objective
from .dpo import DPO
from .lm import NextToken

__all__ = ["DPO", "NextToken", "Objective", "instantiate"]


def instantiate(setting: Any) -> str | Objective:
    """A model's `objective` argument, from a config's value: a built-in name, a class path, or one with `init_args`.

    This imports the class. So give it only what the user wrote, and nothing that a checkpoint holds.
    """
    from jsonargparse import ArgumentParser

    if isinstance(setting, Objective) or (isinstance(setting, str) and setting in BUILT_IN):
        return setting
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--objective", type=Objective)
    try:
        return parser.instantiate(parser.parse_object({"objective": setting})).objective
    except ArgumentError as error:
        cause = " ".join(str(error).split()).removeprefix('Parser key "objective": ')
        raise UserError(
            f"objective must be {', '.join(BUILT_IN)}, or the class path of an Objective with its init_args, "
            f"not {setting!r}. {cause}"
        ) from None
