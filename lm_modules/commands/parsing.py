"""What every command's parser shares: short error messages, limits on numbers, and functions as commands."""

import math
import re
from argparse import ArgumentError
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from jsonargparse import ArgumentParser

from ..errors import UserError

Flag = tuple[str, str]  # A setting's dotted name, and its value as text.

LENGTH_SETTINGS = ("trainer.max_steps", "trainer.max_epochs", "max_tokens", "max_passes")

MAX_NUMBER = 10**18  # Below 2**63, where the integers of torch, NumPy and `len` end.
MAX_REAL = 1e38  # Where float32 ends.
MAX_SEED = 2**64 - 1
MAX_WORKERS = 1024
MAX_EPOCH_STEPS = 10**12
MAX_ACCUMULATION = 10**6  # Times the steps, it is the length of a loader.

# Settings that become a tensor's dimensions. torch fails where the product of a few passes 2**63.
_MODEL_SIZES = ("vocab_size", "n_embd", "n_ffn", "n_head", "n_kv_head", "head_size", "head_qk", "lora_rank", "ranks")
# By a setting's name, without its section.
_LARGEST = {
    "seed": MAX_SEED,
    "max_passes": MAX_NUMBER,
    "workers": MAX_WORKERS,
    "epoch_steps": MAX_EPOCH_STEPS,
    "accumulate_grad_batches": MAX_ACCUMULATION,
}


def run_function(function: Callable[..., Any], argv: list[str], positional: str | None = None) -> None:
    """Call `function` with the options in `argv`. Its parameter `positional` takes the arguments that have no name."""
    summary = (function.__doc__ or "").partition("\n")[0]
    parser = ArgumentParser(
        prog=f"lm-modules {function.__name__}", description=summary, exit_on_error=False, allow_abbrev=False
    )
    if positional:
        parser.add_argument(positional, nargs="+")
    parser.add_function_arguments(function, as_group=False, skip={positional or ""})
    with short_errors():
        options = parser.parse_args(argv).as_dict()
    check_upper_limits(options)
    function(**options)


def check_upper_limits(value: Any, name: str = "") -> None:
    """Refuse any number in nested settings that is too large or not finite. Each class checks its own lower limits."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            check_upper_limits(item, f"{name}.{key}".lstrip(".").removesuffix(".init_args"))
    elif isinstance(value, list | tuple):
        for item in value:
            check_upper_limits(item, name)
    elif isinstance(value, int | float):
        _check_number(value, name)


def _check_number(value: float, name: str) -> None:
    setting = name.split(".")[:2][-1]  # Any further parts name the items of a mapping.
    if setting == "gradient_clip_val" and value == math.inf:  # That means no clipping.
        return
    if isinstance(value, float) and not math.isfinite(value):
        raise UserError(f"{name} must be a finite number, not {value}.")
    largest = _LARGEST.get(setting, MAX_REAL if isinstance(value, float) else MAX_NUMBER)
    if setting in _MODEL_SIZES or setting in ("n_layer", "micro_bsz", "num_nodes"):
        from ..models.config import LARGEST_SIZE, MOST_LAYERS  # Not at the top, since `--help` needs no torch.

        largest = MOST_LAYERS if setting == "n_layer" else LARGEST_SIZE
    shown = f"{value:,}"[:60]
    if value < -largest:
        raise UserError(f"{name} {shown} is past the limit of {largest:,} on a number's size.")
    if value > largest:
        raise UserError(f"{name} {shown} is past the limit. Lower {name} to {largest:,} at most.")


@contextmanager
def short_errors(where: str = "", also: tuple[type[Exception], ...] = ()) -> Iterator[None]:
    """Turn the parser's error, which may be a tree of every type that it tried, into a one-line `UserError`."""
    caught: tuple[type[Exception], ...] = (ArgumentError, *also)
    try:
        yield
    except caught as error:
        raise UserError(where + _shorten(str(error))) from None


def _shorten(message: str) -> str:
    # Where a class was named, its own fault is the cause, and not the other types that the setting could have.
    problem = re.search(r"^( *)- Problem with given class_path '.+?':\n((?:\1  .*\n?)+)", message, re.MULTILINE)
    if problem:
        message = f"{message.splitlines()[0]}\n{problem[2]}"
    setting = ".".join(re.findall(r'Parser key "(.+?)"', message)).replace(".init_args", "")
    other_class = re.search(r"Import path (\S+) does not correspond to a subclass of (\w+)", message)
    if other_class:
        return f"{setting} cannot be {other_class[1]}, which does not derive from {other_class[2]}."
    word = re.search(r"Expected a dot import path string: (\w+)$", message, re.MULTILINE)
    if word:
        return f"{setting or 'The class'} cannot be {word[1]}. Check the spelling, or give a class's whole import path."
    option = re.search(r"unrecognized arguments: (\S+)", message, re.IGNORECASE)
    if option:
        return f"There is no option {option[1]}. --help lists the options."
    types = [name for name in re.findall(r"Expected an? <class '(\w+)'>", message) if name != "NoneType"]
    given = re.search(r"(?:Given|Got) value: (.*)", message)
    if setting and types and given:
        types += re.findall(r"Expected a (?:typing\.)?Literal\[(.+?)\]", message.replace("'", ""))
        return f"{setting} must be of type {' or '.join(dict.fromkeys(types))}, not {given[1]}."
    noise = r"Errors:|Given value|Subtypes|Does not validate|Parser key|Problem with given|.*NoneType"
    lines = [line.strip(" -") for line in message.splitlines()]
    cause = " ".join(line for line in dict.fromkeys(lines) if not re.match(noise, line))
    return f"{setting}: {cause}" if setting else cause
