"""Typed functions as commands, with jsonargparse's errors as one short message."""

import re
from argparse import ArgumentError
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from jsonargparse import ArgumentParser

from ..errors import UserError


@contextmanager
def short_errors(where: str = "") -> Iterator[None]:
    """Turn the parser's error, which may be a tree of every type that it tried, into a `UserError`."""
    try:
        yield
    except ArgumentError as error:
        lines = [line.strip(" -") for line in str(error).splitlines()]
        causes = [line for line in lines if line and not re.match(r"Errors:|Given value type|Subtypes|Does not", line)]
        causes = [line for line in causes if "NoneType" not in line]
        raise UserError(where + " ".join(dict.fromkeys(causes))) from None


def run_function(function: Callable[..., Any], argv: list[str], positional: str | None = None) -> None:
    """Call `function` with the options in `argv`. Its parameter `positional` takes the arguments that have no name."""
    summary = (function.__doc__ or "").partition("\n")[0]
    parser = ArgumentParser(
        prog=f"lm-modules {function.__name__}", description=summary, exit_on_error=False, allow_abbrev=False
    )
    if positional:
        parser.add_argument(positional, nargs="+")
    parser.add_function_arguments(function, as_group=False, skip={positional} if positional else None)
    with short_errors():
        options = parser.parse_args(argv)
    function(**options.as_dict())
