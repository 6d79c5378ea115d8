"""Split a command line into its config files and its flags, and read the files. Nothing here checks a setting."""

import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from itertools import chain, takewhile
from pathlib import Path
from typing import Any, NoReturn

import yaml

from ..errors import UserError
from .parsing import Flag
from .rwkv_lm import ScriptOptions, translate_flags

# Of a config, with its aliases written out. A few lines of aliases can stand for billions of values.
MAX_CONFIG_BYTES = 10_000_000
MAX_CONFIG_VALUES = 100_000
MAX_CONFIG_DEPTH = 50

_SWITCHES = {"dry_run", "print_config", "whole_documents", "by_position"}  # Flags that need no value.

# What copying from a web page or a chat leaves behind.
_STRAY_MARKS = {
    "\t": "YAML is indented with spaces, not tabs.",
    "\xa0": "The file has no-break spaces: replace them with plain ones.",
    "```": "Remove the Markdown fence around the settings.",
}


@dataclass(frozen=True)
class ConfigFile:
    """A YAML file of settings. `header` is its opening comment, in which a recipe says where to get its data."""

    path: Path
    settings: dict[str, Any]
    header: str = ""

    @property
    def is_bundled(self) -> bool:
        return self.path.resolve().parent == _bundled_folder().resolve()


@dataclass(frozen=True)
class CommandLine:
    """What the user gave, before it is parsed. Files apply in their order, and flags after all files."""

    files: tuple[ConfigFile, ...]
    flags: tuple[Flag, ...]
    rwkv_lm: ScriptOptions
    print_config: bool

    @property
    def settings(self) -> list[tuple[str, Any]]:
        """Every dotted key with its value, in the order in which they apply. A flag's is text, or None for null."""
        from_files = chain.from_iterable(flatten(file.settings) for file in self.files)
        return [*from_files, *((name, None if text == "null" else text) for name, text in self.flags)]

    def has_flag(self, name: str) -> bool:
        return any(flag.replace(".init_args", "") == name for flag, _ in self.flags)


def read_command_line(argv: Sequence[str]) -> CommandLine:
    """Read the files that `--config` names, and translate RWKV-LM's flags into our settings."""
    given, rwkv_lm = translate_flags(_pair_up(argv))
    files = tuple(read_config(text) for name, text in given if name == "config")
    flags = tuple((name, text) for name, text in given if name not in ("config", "print_config"))
    return CommandLine(files, flags, rwkv_lm, print_config="print_config" in dict(given))


def _pair_up(argv: Sequence[str]) -> list[Flag]:
    """Each `--name value` or `--name=value` as a pair."""
    words = ["--config" if word == "-c" else word for word in argv]
    flags = []
    while words:
        word = words.pop(0)
        if not word.startswith("--"):
            raise UserError(f"{word} belongs to no option. Settings are given as --name value.")
        name, equals, text = word.removeprefix("--").partition("=")
        if equals:
            flags.append((name, text))
        elif words and not words[0].startswith("--"):
            flags.append((name, words.pop(0)))
        elif name in _SWITCHES:
            flags.append((name, "true"))
        else:
            raise UserError(f"{word} needs a value.")
    return flags


def flag_value(name: str, text: str) -> Any:
    """The value that a flag's text would have in a config file."""
    return parse_yaml(text, f"--{name}")


def flatten(settings: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested settings by their dotted names."""
    for key, value in settings.items():
        if isinstance(value, Mapping) and value:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def bundled_names() -> list[str]:
    """The file names of the configs that ship with the package."""
    return sorted(path.name for path in _bundled_folder().glob("*.yaml"))


def _bundled_folder() -> Path:
    return Path(str(resources.files("lm_modules.configs")))


def read_config(name: str) -> ConfigFile:
    """The config at this path, or else the bundled one of this name."""
    places = [Path(name).expanduser(), _bundled_folder() / name, _bundled_folder() / f"{name}.yaml"]
    path = next((place for place in places if place.exists() and not place.is_dir()), None)
    if path is None:
        raise UserError(
            f"There is no config {name}, as a file or among the bundled ones: {', '.join(bundled_names())}."
        )
    text = _read_config_text(path)
    settings = parse_yaml(text, str(path))
    if not isinstance(settings, dict | None):
        raise UserError(f"{path} must hold settings, as lines of `key: value`.")
    settings = settings or {}
    data = settings.get("data")
    if isinstance(data, dict):
        for key in ("path", "val_path"):  # Release 0.1 stored a list of paths as the string of a Python list.
            if isinstance(data.get(key), str) and re.fullmatch(r"\['.*'\]", data[key]):
                data[key] = parse_yaml(data[key], str(path))
    comment = takewhile(lambda line: line.startswith("#"), text.splitlines())
    return ConfigFile(path, settings, "\n".join(line.lstrip("# ") for line in comment))


def _read_config_text(path: Path) -> str:
    from ..data.files.source import decode_text  # Not at the top, since `--help` needs only the bundled names.

    try:
        with path.open("rb") as file:
            content = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) > MAX_CONFIG_BYTES:
        raise UserError(f"{path} is larger than {MAX_CONFIG_BYTES:,} bytes, the limit for a config.")
    text = decode_text(content, str(path))
    if not text.strip():
        raise UserError(f"{path} is empty.")
    return text


def parse_yaml(text: str, source: str) -> Any:
    """The one YAML document in `text`. An error names `source`, which is a file or a flag."""
    try:
        documents = [document for document in yaml.load_all(text, _Loader) if document is not None]
    except yaml.MarkedYAMLError as error:
        if error.problem_mark:
            source += f", line {error.problem_mark.line + 1}"
        hint = "".join(f" {advice}" for mark, advice in _STRAY_MARKS.items() if mark in text)
        raise UserError(f"{source}: {error.problem}.{hint}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{source} is not YAML: {str(error).splitlines()[0]}.") from None
    if len(documents) > 1:
        raise UserError(f"{source} holds {len(documents)} YAML documents. Put each in a file, and layer them.")
    return documents[0] if documents else None


class _Loader(yaml.SafeLoader):
    """Reads numbers as people write them, and refuses a key that stands twice and a document past the limits.

    YAML 1.1 takes `6e-4` for a string, `010` for 8 and `1:30` for 90, and lets the later of two keys win.
    """

    _values = _depth = 0  # The nodes read so far, and the depth of the one at hand.

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._values += 1
        self._depth += 1
        _check_size(self._values, 0, self._depth, self.peek_event())  # Already now, since reading takes long.
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def construct_document(self, node: yaml.Node) -> Any:
        _check_expanded_size(node)
        if isinstance(node, yaml.MappingNode):
            # A section whose lines are all commented out changes nothing. Only a written `null` turns it off.
            node.value = [(key, value) for key, value in node.value if value.value != "" or value.style]
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    _raise_at(f"the key {key.value} stands twice", key)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _check_expanded_size(root: yaml.Node) -> None:
    """Walk the document with its aliases written out, until it ends or passes a limit."""
    values = characters = 0
    pending = [(root, 1)]
    while pending:
        node, depth = pending.pop()
        values += 1
        if isinstance(node, yaml.ScalarNode):
            characters += len(node.value)
        else:
            children = chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value
            pending += [(child, depth + 1) for child in children]
        _check_size(values + len(pending), characters, depth, node)


def _check_size(values: int, characters: int, depth: int, place: Any) -> None:
    for found, limit, unit in (
        (values, MAX_CONFIG_VALUES, "values"),
        (characters, MAX_CONFIG_BYTES, "characters"),
        (depth, MAX_CONFIG_DEPTH, "levels of nesting"),
    ):
        if found > limit:
            _raise_at(f"with any aliases written out, this passes the limit of {limit:,} {unit}", place)


def _raise_at(problem: str, place: Any) -> NoReturn:
    raise yaml.MarkedYAMLError(problem=problem, problem_mark=place.start_mark)


def _construct_number(loader: yaml.SafeLoader, node: Any) -> int | float:
    text = node.value.replace("_", "")
    if "." not in text and "e" not in text.lower():
        return int(text)
    number = float(text)
    # `6e5` is a count, and a count is accepted wherever a real number is. `1.0` stays a fraction.
    if "e" in text.lower() and number > 1 and number.is_integer():
        return int(number)
    return number


_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if not tag.endswith((":int", ":float", ":timestamp"))]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_implicit_resolver(
    "!number", re.compile(r"[-+]?(\d[\d_]*\.?[\d_]*|\.\d[\d_]*)([eE][-+]?\d+)?$"), list("+-.0123456789")
)
_Loader.add_constructor("!number", _construct_number)
