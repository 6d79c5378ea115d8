"""Split a command line into its config files and its flags."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ..errors import UserError
from .aliases import Flag, expand
from .config_files import ConfigFile, parse_yaml, read_config

_SWITCHES = {"dry_run", "print_config"}


@dataclass
class Arguments:
    """Files apply in their order, and flags after all files."""

    files: list[ConfigFile] = field(default_factory=list)
    flags: list[Flag] = field(default_factory=list)

    @classmethod
    def split(cls, argv: Sequence[str]) -> "Arguments":
        arguments, words = cls(), list(argv)
        while words:
            word = words.pop(0)
            name, equals, value = ("--config" if word == "-c" else word).partition("=")
            if not name.startswith("--"):
                raise UserError(f"{word} belongs to no option. Settings are given as --name value.")
            name = name.removeprefix("--")
            if not equals:
                if words and not words[0].startswith("--"):
                    value = words.pop(0)
                elif name in _SWITCHES:
                    value = "true"
                else:
                    raise UserError(f"{word} needs a value.")
            if name == "config":
                arguments.files.append(read_config(value))
            else:
                arguments.flags += expand(name, value)
        return arguments

    def typed(self, name: str) -> bool:
        return any(flag == name for flag, _ in self.flags)


def flag_value(name: str, text: str) -> Any:
    """What was typed for a flag, as the value that the same text has in a config file."""
    return parse_yaml(text, f"--{name}")
