"""Find and read config files: a path, or else the name of a bundled one."""

import re
from collections.abc import Hashable
from dataclasses import dataclass
from importlib import resources
from itertools import takewhile
from pathlib import Path
from typing import Any

import yaml

from ...errors import UserError

# What copying from a web page or a chat leaves behind.
_STRAY_MARKS = {
    "\t": "YAML is indented with spaces, not tabs.",
    "\xa0": "The file has no-break spaces: replace them with plain ones.",
    "```": "Remove the Markdown fence around the settings.",
}


@dataclass
class ConfigFile:
    path: Path
    settings: dict[str, Any]
    header: str  # The comment that opens the file. A recipe says there where to get its data.

    @property
    def is_bundled(self) -> bool:
        return self.path.resolve().parent == _bundled_folder().resolve()


def _bundled_folder() -> Path:
    return Path(str(resources.files("lm_modules.configs")))


def bundled_names() -> list[str]:
    return sorted(path.name for path in _bundled_folder().glob("*.yaml"))


def read_config(name: str) -> ConfigFile:
    from ...data.files.text import decode_text

    places = [Path(name).expanduser(), _bundled_folder() / name, _bundled_folder() / f"{name}.yaml"]
    path = next((place for place in places if place.exists() and not place.is_dir()), None)
    if path is None:
        raise UserError(
            f"There is no config {name}, as a file or among the bundled ones: {', '.join(bundled_names())}."
        )
    try:
        text = decode_text(path.read_bytes(), str(path))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    if not text.strip():
        raise UserError(f"{path} is empty.")
    settings = parse_yaml(text, str(path))
    if not isinstance(settings, dict | None):
        raise UserError(f"{path} must hold settings, as lines of `key: value`.")
    if isinstance(data := (settings or {}).get("data"), dict):
        for key in ("path", "val_path"):  # Release 0.1 stored a list of paths as the string of a Python list.
            if isinstance(data.get(key), str) and re.fullmatch(r"\['.*'\]", data[key]):
                data[key] = parse_yaml(data[key], str(path))
    comment = takewhile(lambda line: line.startswith("#"), text.splitlines())
    return ConfigFile(path, settings or {}, "\n".join(line.lstrip("# ") for line in comment))


def parse_yaml(text: str, source: str) -> Any:
    try:
        documents = [document for document in yaml.load_all(text, _Loader) if document is not None]
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "".join(f" {advice}" for mark, advice in _STRAY_MARKS.items() if mark in text)
        raise UserError(f"{source}{line}: {error.problem}.{hint}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{source} is not YAML: {str(error).splitlines()[0]}.") from None
    if len(documents) > 1:
        raise UserError(f"{source} holds {len(documents)} YAML documents. Put each in a file, and layer them.")
    return documents[0] if documents else None


class _Loader(yaml.SafeLoader):
    """Reads numbers as people write them, and refuses a key that stands twice.

    YAML 1.1 takes `6e-4` for a string, `010` for 8 and `1:30` for 90, and lets the later of two keys win.
    """

    def construct_document(self, node: yaml.Node) -> Any:
        if isinstance(node, yaml.MappingNode):
            # A section whose lines are all commented out changes nothing. Only a written `null` turns it off.
            node.value = [(key, value) for key, value in node.value if value.value != "" or value.style]
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"the key {key.value} stands twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _number(loader: yaml.SafeLoader, node: Any) -> int | float:
    text = node.value.replace("_", "")
    if "." not in text and "e" not in text.lower():
        return int(text)
    # `6e5` is a count, and a count is accepted wherever a real number is. `1.0` stays a fraction.
    return int(float(text)) if "e" in text.lower() and float(text) > 1 and float(text).is_integer() else float(text)


_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if not tag.endswith((":int", ":float", ":timestamp"))]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_implicit_resolver(
    "!number", re.compile(r"[-+]?(\d[\d_]*\.?[\d_]*|\.\d[\d_]*)([eE][-+]?\d+)?$"), list("+-.0123456789")
)
_Loader.add_constructor("!number", _number)
