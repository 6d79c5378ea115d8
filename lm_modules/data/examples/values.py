"""Helpers for the JSON values in a record: emptiness, JSON within strings, size limits, and quoting in messages."""

import ast
import json
import math
import warnings
from contextlib import suppress
from typing import Any

from ...errors import UserError

MAX_CHARACTERS = 1 << 22  # Of an example or a prompt: about a million tokens, which take a gigabyte to tokenize.
MOST_NAMES = 12  # Of fields, in one message to the user.
_SIZED = (str, list, dict)


def is_missing(value: Any) -> bool:
    """Whether a value is null, or NaN, which is how pandas writes a missing value."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def has_content(value: Any) -> bool:
    """False for a missing value and for an empty string, list or object. Zero and false are content."""
    if isinstance(value, _SIZED):
        return bool(value)
    return not is_missing(value)


def first_item(value: Any) -> Any:
    """The first item of a list. Any other value, or an empty list, is returned as it is."""
    return value[0] if isinstance(value, list) and value else value


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    """A table's row without the nulls in its nested objects, to which Arrow adds the keys of all the other rows."""

    def cleaned(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: cleaned(item) for key, item in value.items() if item is not None}
        if isinstance(value, list):
            return [cleaned(item) for item in value]
        return value

    return {name: cleaned(value) for name, value in fields.items()}


def unstringified(value: Any) -> Any:
    """The list or object that a string holds, as JSON or as pandas prints it. Any other value is returned as it is."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value, strict=False)
    if len(value) <= MAX_CHARACTERS:
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python's parser remarks on backslashes.
            literal = ast.literal_eval(value.strip().replace("}\n {", "}, {"))  # NumPy prints no commas.
            return json.loads(json.dumps(literal))
    return value


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def size_of(value: Any) -> int:
    """The characters in a value's strings and keys, plus one for each list item. Counting stops past the limit."""
    size, pending = 0, [value]
    while pending and size <= MAX_CHARACTERS:
        value = pending.pop()
        if isinstance(value, str):
            size += len(value)
        elif isinstance(value, dict):
            size += sum(len(str(key)) for key in value)
            pending += value.values()
        elif isinstance(value, list):
            size += len(value)
            pending += value
    return size


def refuse_long(value: Any) -> None:
    if size_of(value) > MAX_CHARACTERS:
        raise UserError(
            f"the record is longer than {MAX_CHARACTERS:,} characters, the limit for an example or a prompt. "
            "Split or remove it."
        )


def shown(value: Any) -> str:
    """The start of a value as JSON, for a message."""
    text = json.dumps(value, default=str)
    return text if len(text) <= 40 else text[:40] + "..."


def listed(names: list[str]) -> str:
    """The first few names, shortened and safe to print, for a message."""
    short = [name[:40] for name in names[:MOST_NAMES]]
    text = ", ".join(name if name and name.isprintable() else ascii(name) for name in short)
    return f"{text} and more" if len(names) > MOST_NAMES else text


def field_names(record: dict[str, Any]) -> str:
    """The first few of a record's keys in quotes, for a message."""
    return ", ".join(repr(key[:40]) for key in list(record)[:MOST_NAMES]) or "none"
