"""Weights on the Hugging Face hub: their names, the files that make up a model, and the hub's cache."""

import re
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

from ..data.files.remote import HUB_REPOSITORY, NotOnHub, download_from_hub
from ..errors import UserError
from .tensor_files import SUFFIXES, record_names

PTH_SUFFIXES = (".pth", ".pt")

_HUB_NAME = re.compile(rf"{HUB_REPOSITORY}(/(?P<file>[^@]+))?(@(?P<revision>[\w./-]+))?", re.ASCII)
_IN_CACHE = re.compile(
    r".*/models--(?P<owner>[^/]+?)--(?P<name>[^/]+)/snapshots/(?P<commit>[0-9a-f]{40})(?P<file>/[^/]+\.pth)?"
)
_WEIGHTS_PATTERNS = ("model*.safetensors", "pytorch_model*.bin", "adapter_model.safetensors", "adapter_model.bin")
_COMPANION_PATTERNS = ("*.json", "*.jinja", "merges.txt", "tokenizer.model")

_commits: dict[str, str] = {}  # The commit that each name has led to in this process.


class HubName(NamedTuple):
    repository: str
    revision: str | None


def hub_name(source: object) -> HubName | None:
    """Parse `owner/name`, with any `/file.pth` and `@revision` after it.

    Whatever looks like a path gives None, so that a mistyped path causes no request.
    """
    match = _HUB_NAME.fullmatch(source) if isinstance(source, str) else None
    if match is None:
        return None
    repository, file = match["repository"], match["file"]
    if Path(repository).suffix in SUFFIXES or Path(repository).parent.exists():
        return None
    if file and (Path(file).suffix not in PTH_SUFFIXES or ".." in file):
        return None
    return HubName(repository, match["revision"])


def with_revision(source: str) -> str | None:
    """A hub name with the commit at which `resolve_hub_name` found it. None if it has not been downloaded."""
    if source not in _commits:
        return None
    return f"{source.partition('@')[0]}@{_commits[source]}"


def name_of_cached(path: Path) -> str | None:
    """The hub name, with its commit, of a snapshot or a .pth file in the hub's cache."""
    match = _IN_CACHE.fullmatch(path.as_posix())
    if match is None:
        return None
    return f"{match['owner']}/{match['name']}{match['file'] or ''}@{match['commit']}"


def resolve_hub_name(source: str, name: HubName) -> Path:
    """The local folder or .pth file for a hub name. If the hub cannot be reached, its cache serves."""
    file = source.partition("@")[0].removeprefix(name.repository).lstrip("/")
    wanted: list[str] = []

    def choose(names: list[str]) -> list[str]:
        wanted.extend(model_files(names, name.repository, file))
        return wanted

    try:
        folder = download_from_hub(name.repository, name.revision, choose)
        if not (folder / file).exists():
            raise NotOnHub("cannot be reached")  # The cached snapshot has only other files.
    except NotOnHub as error:
        raise UserError(f"There is no file or folder {source}, and the Hugging Face hub {error}.") from error
    _commits[source] = folder.name
    if wanted and wanted[0].endswith(PTH_SUFFIXES):
        return folder / wanted[0]
    return folder / file


def model_files(names: list[str], repository: str, file: str = "") -> list[str]:
    """The files to download: a config, the tokenizer and one copy of the weights, or a .pth and then its record.

    Args:
        names: All files in the repository.
        repository: Its name or URL, for messages.
        file: The .pth that the user names, if any.
    """
    top = [name for name in names if "/" not in name]
    if not file and ("config.json" in top or "adapter_config.json" in top):
        for pattern in _WEIGHTS_PATTERNS:
            if _matching(top, pattern):
                templates = _matching(names, "additional_chat_templates/*.jinja")
                adapter = _matching(top, "adapter_model.safetensors") or _matching(top, "adapter_model.bin")
                return list(dict.fromkeys(_matching(top, pattern, *_COMPANION_PATTERNS) + adapter + templates))

    choices = [name for name in names if name.endswith(PTH_SUFFIXES)]
    if not choices:
        raise UserError(f"{repository} has no config.json with weights beside it, and no .pth file.")
    advice = f"Name one, as in {repository}/{choices[0]}."
    if file and file not in choices:
        raise UserError(f"{repository} has no {file}. {advice}")
    if not file and len(choices) > 1:
        raise UserError(f"{repository} has several weights files. {advice}")
    chosen = file or choices[0]
    return [chosen] + [name for name in record_names(chosen) if name in names]


def _matching(names: list[str], *patterns: str) -> list[str]:
    return [name for name in names if any(fnmatch(name, pattern) for pattern in patterns)]
