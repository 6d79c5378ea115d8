"""Relative paths for files that are made for sharing, which must not reveal this machine's folders."""

import os
from pathlib import Path
from typing import Any


def absolute(path: str | Path) -> Path:
    """The absolute form of a path or a file:// URL. Symbolic links stay."""
    return Path(os.path.abspath(os.path.expanduser(str(path).removeprefix("file://"))))


def relative_name(path: str | Path, near: Path | None = None) -> str:
    """The path as `./…`, from the working folder or else from a folder that contains the file `near`.

    The root and the folder of all homes do not count, since a path from there names the user. If no other folder
    contains the path, only its last name is kept.
    """
    path = absolute(path)
    for folder in _search_folders(near):
        if folder in path.parents and folder not in Path.home().parents:
            return f"./{path.relative_to(folder).as_posix()}"
    return f"./{path.name}"


def find_relative(name: str, near: Path) -> list[Path]:
    """The existing paths that a `relative_name` stored in the file `near` may stand for, the likeliest first."""
    relative = Path(name.removeprefix("file://")).expanduser()
    paths = dict.fromkeys(folder / relative for folder in _search_folders(near))
    return [path for path in paths if path.exists()]


def without_absolute_paths(value: Any) -> Any:
    """A setting with each absolute path in it, also within lists and dicts, replaced by its `relative_name`."""
    if isinstance(value, dict):
        return {key: without_absolute_paths(item) for key, item in value.items()}
    if isinstance(value, list):
        return [without_absolute_paths(item) for item in value]
    if isinstance(value, str) and os.path.isabs(value.removeprefix("file://")):
        return relative_name(value)
    return value


def _search_folders(near: Path | None) -> list[Path]:
    if near is None:
        return [Path.cwd()]
    return [Path.cwd(), *absolute(near).parents]
