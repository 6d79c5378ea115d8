"""From a path, a hub name or a URL to a weights file or a model's folder on this machine, and back to a name."""

import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

import yaml

from ..callbacks.errors import SettingError, StoreError
from ..callbacks.storage.checkpoints import WEIGHTS, step_checkpoints
from ..callbacks.storage.history import HISTORY
from ..callbacks.storage.run_dir import RunDir, check_run_url
from ..callbacks.storage.secrets import without_secrets
from ..callbacks.storage.store import Checksum, download, is_on_web, split_checksum, version_of
from ..data.files.cache import cache_folder, digest, locked
from ..errors import UserError
from ..local_paths import absolute, relative_name
from .hub import PTH_SUFFIXES, hub_name, model_files, name_of_cached, resolve_hub_name, with_revision
from .tensor_files import SUFFIXES, is_intact, record_names

_EPOCH_FILE = r"[^./][^/]*-(\d+)\.pth"


def resolve(source: str | Path) -> Path:
    """A local weights file, or a local folder that has a config.json or an adapter_config.json."""
    if not str(source):
        raise UserError("The name of the weights is empty.")
    if "://" in str(source):
        return _download_from_url(str(source))
    path = Path(source).expanduser()
    on_hub = hub_name(source)
    if on_hub:
        path = resolve_hub_name(str(source), on_hub)
    if path.is_dir():
        return _weights_in_folder(path)
    if path.exists():
        return _file_or_its_folder(path)
    message = f"There is no file or folder {source} to take weights from."
    if path.stem == str(source):
        message += " A hub name has its owner in front, as in openai-community/gpt2."
    raise UserError(message)


def is_local(source: str) -> bool:
    """Whether a source is a path, and neither a hub name nor a remote URL."""
    return source.startswith("file://") or not ("://" in source or hub_name(source))


def shareable_name(source: str, near: Path | None = None) -> str:
    """A hub name with its commit, a URL without its secrets, or a relative path that a file at `near` finds again."""
    if hub_name(source):
        return with_revision(source) or source
    if not is_local(source):
        return without_secrets(source)
    return name_of_cached(absolute(source)) or relative_name(source, near)


def read_run_config(run_dir: Path | None) -> dict[str, Any]:
    """The config.yaml in a run's folder. Empty if there is none."""
    if run_dir is None or not (run_dir / "config.yaml").is_file():
        return {}
    try:
        config = yaml.safe_load((run_dir / "config.yaml").read_bytes())
    except yaml.YAMLError as error:
        raise UserError(f"{run_dir / 'config.yaml'} is damaged. Mend it, or move it away.") from error
    return config if isinstance(config, dict) else {}


def _file_or_its_folder(path: Path) -> Path:
    """The transformers or peft folder that a file is one part of, or else the file itself."""
    if path.name.startswith("adapter_") and path.with_name("adapter_config.json").is_file():
        return path.parent
    is_part = path.name == "config.json" or path.name.startswith(("model.", "model-", "pytorch_model"))
    if is_part and path.suffix not in (".pth", ".pt", ".ckpt") and path.with_name("config.json").is_file():
        return path.parent
    return path


def _weights_in_folder(folder: Path) -> Path:
    """In this order: a sharded checkpoint's weights, a run's latest checkpoint, a model, an epoch's .pth, any file."""
    run = RunDir(folder)
    names = run.listing()
    if WEIGHTS in names:
        return folder / WEIGHTS
    steps = step_checkpoints(names) or _highest_first(names, r"step-(\d+)\.ckpt")
    if steps:
        return _latest_valid(run, steps, partial(_local_weights, folder))
    if "config.json" in names or "adapter_config.json" in names:
        return folder
    visible = [name for name in names if "/" not in name and not name.startswith(".")]
    epochs = [name for name in visible if name.endswith("-final.pth")] + _highest_first(names, _EPOCH_FILE)
    if len({name.rpartition("-")[0] for name in epochs}) == 1:
        return _latest_valid(run, epochs, partial(_local_weights, folder))
    files = [name for name in visible if Path(name).suffix.lower() in SUFFIXES]
    if len(files) > 1:
        raise UserError(f"{folder} holds several files that may be weights, such as {files[0]}. Name one.")
    if not files:
        raise UserError(f"{folder} holds no checkpoint, no weights file and no config.json.")
    return resolve(folder / files[0])


def _local_weights(folder: Path, name: str) -> Path:
    """The file with the weights of a checkpoint, which may be a folder of shards."""
    path = folder / name
    return path / WEIGHTS if path.is_dir() else path


def _highest_first(names: list[str], pattern: str) -> list[str]:
    """The names that match a pattern, by the number in its group."""
    matches = filter(None, map(re.compile(pattern).fullmatch, names))
    return [match[0] for match in sorted(matches, key=lambda match: -int(match[1]))]


def _latest_valid(run: RunDir, names: list[str], get: Callable[[str], Path]) -> Path:
    """The first of these files that is intact. The last is taken unchecked, so that opening it says what is wrong."""

    def get_if_intact(name: str) -> Path | None:
        path = get(name)
        return path if is_intact(path) else None

    return run.first_valid(names[:-1], get_if_intact) or get(names[-1])


def _download_from_url(url: str) -> Path:
    """Download a file, a model's folder or a run's latest weights into the cache, unless they are there unchanged."""
    try:
        check_run_url(url)
        address, checksum = split_checksum(url)
        folder_url, name = _split_url(address)
        if checksum and not name:
            raise UserError(f"{address} is no single file, so it takes no checksum.")
        key = digest(folder_url)
        copy = _CachedCopy(RunDir(folder_url), cache_folder() / "weights" / key)
        with locked("weights", key):
            try:
                return copy.weights_file(name, checksum) if name else copy.latest_weights()
            except FileNotFoundError as error:  # Outside the lock, it would pass for a fault of the cache.
                raise UserError(f"There is no file or folder {error} to take weights from.") from None
    except (SettingError, StoreError) as error:
        raise UserError(str(error)) from None


def _split_url(url: str) -> tuple[str, str]:
    """The URL of a run's or a model's folder, and the weights file's name within it if the URL names a file."""
    path = url.partition("?")[0] if is_on_web(url) else url
    query = url.removeprefix(path)
    folder, _, name = path.rstrip("/").rpartition("/")
    if PurePosixPath(name).suffix not in SUFFIXES:
        return url, ""
    if is_on_web(url):
        name = unquote(name)
    if folder.endswith("/checkpoints"):
        return folder.removesuffix("/checkpoints") + query, f"checkpoints/{name}"
    return folder + query, name


class _CachedCopy:
    """The cache's copy of those files of a remote folder that have been asked for.

    A file that the store lacks raises FileNotFoundError, with its URL.
    """

    def __init__(self, remote: RunDir, folder: Path) -> None:
        self._remote = remote
        self._store = remote.store
        self._folder = folder

    def latest_weights(self) -> Path:
        """A run's latest valid weights, or the folder of a model."""
        names = self._remote.listing()
        if not names:
            raise FileNotFoundError(self._store.url)
        candidates = step_checkpoints(names)
        if not candidates and "config.json" not in names:
            candidates = _highest_first(names, _EPOCH_FILE)
        if candidates:
            return _latest_valid(self._remote, candidates, self.weights_file)

        wanted = model_files(names, self._store.url.rstrip("/"))
        for path in self._folder.rglob("[!.]*"):  # A file that the store has lost must not be opened with the rest.
            if path.is_file() and path.relative_to(self._folder).as_posix() not in names:
                path.unlink()
        paths = [self._fetch(name) for name in wanted]
        return paths[0] if paths[0].suffix in PTH_SUFFIXES else self._folder

    def weights_file(self, name: str, checksum: Checksum | None = None) -> Path:
        """One weights file, with the files that describe it and any frozen weights that it keeps beside it."""
        companions = ["config.yaml", "run.json"]
        if not name.endswith(".ckpt"):
            companions += record_names(name)
        elif self._has(f"{name}/{WEIGHTS}"):
            name = f"{name}/{WEIGHTS}"
        path = self._fetch(name, checksum)
        if not is_intact(path):  # It may be only the cache's copy that is damaged.
            path.unlink()
            self._fetch(name, checksum)
        for companion in companions:
            if self._has(companion):
                self._fetch(companion)
            else:
                (self._folder / companion).unlink(missing_ok=True)
        if name.startswith("checkpoints/") and self._has(HISTORY):
            history = self._remote.stored_history()
            if history and name in history.files and history.files[name].needs:
                self._fetch(f"checkpoints/{history.files[name].needs}")
        return path

    def _has(self, name: str) -> bool:
        try:
            return self._store.info(name) is not None
        except StoreError as error:
            if error.denied:  # A bucket that may not be listed denies access to what it lacks.
                return False
            raise

    def _fetch(self, name: str, checksum: Checksum | None = None) -> Path:
        """A file's copy. Without a checksum or a version from the store, it is downloaded each time."""
        path = self._folder / name
        version_file = path.with_name(f".{path.name}.version")
        info = self._store.info(name)
        if info is None:
            raise FileNotFoundError(self._store.shown(name))
        version = checksum or version_of(info)
        is_current = version and path.exists() and version_file.exists() and version_file.read_text() == str(version)
        if not is_current:
            version_file.unlink(missing_ok=True)
            download(self._store, name, path, info["size"], checksum)
            version_file.write_text(str(version))
        os.utime(self._folder)  # The cache is pruned by the last use.
        return path
