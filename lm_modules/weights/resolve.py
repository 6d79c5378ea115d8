"""From a path, a hub name or a URL to a weights file or a model's folder on this machine, and back to a name."""

import os
import re
import warnings
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar
from urllib.parse import unquote

import yaml

from ..callbacks.errors import SettingError, StoreError
from ..callbacks.storage.checkpoint_files import WEIGHTS
from ..callbacks.storage.download import Checksum, download, split_checksum, version_of
from ..callbacks.storage.run_dir import RunDir, check_run_url, step_checkpoints
from ..callbacks.storage.secrets import without_secrets
from ..callbacks.storage.store import is_on_web
from ..data.files.cache import cache_folder, digest, locked
from ..data.files.remote import cached_snapshot
from ..errors import UserError
from ..local_paths import absolute, relative_name
from .hub import PTH_SUFFIXES, hub_name, model_files, name_of_cached, resolve_hub_name, with_revision
from .tensor_files import SUFFIXES, DamagedFile, read_tensor_file, record_names

T = TypeVar("T")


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


def resolve_offline(source: str) -> Path | None:
    """The file or folder that `source` names, if it is on this machine or in the hub's cache."""
    on_hub = hub_name(source)
    if on_hub:
        return cached_snapshot(on_hub.repository, on_hub.revision)
    if is_local(source) and absolute(source).exists():
        return absolute(source)
    return None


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


def run_folder(path: Path) -> Path | None:
    """The folder of the run that wrote this weights file, if it still lies there."""
    folder = path.parent.parent if path.name == "weights.ckpt" else path.parent
    folder = folder.absolute().parent if folder.absolute().name == "checkpoints" else folder
    return folder if (folder / "config.yaml").is_file() else None


def read_run_config(run_dir: Path | None) -> dict[str, Any]:
    """The config.yaml in a run's folder. Empty if there is none."""
    if run_dir is None or not (run_dir / "config.yaml").is_file():
        return {}
    try:
        config = yaml.safe_load((run_dir / "config.yaml").read_bytes())
    except yaml.YAMLError as error:
        raise UserError(f"{run_dir / 'config.yaml'} is damaged. Mend it, or move it away.") from error
    if not isinstance(config, dict):
        return {}
    return config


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
    if (folder / WEIGHTS).exists():
        return folder / WEIGHTS
    for place, pattern in (folder / "checkpoints", "step-*.ckpt"), (folder, "step-*.ckpt"):
        if found := _numbered(place, pattern):
            return _newest_whole(found)
    if (folder / "config.json").is_file() or (folder / "adapter_config.json").is_file():
        return folder
    epochs = [*folder.glob("*-final.pth"), *_numbered(folder, "*-*.pth")]
    if len({path.stem.rpartition("-")[0] for path in epochs}) == 1:
        return _newest_whole(epochs)
    files = sorted(path for path in folder.glob("[!.]*") if path.suffix.lower() in SUFFIXES)
    if len(files) > 1:
        raise UserError(f"{folder} holds several files that may be weights, such as {files[0].name}. Name one.")
    if not files:
        raise UserError(f"{folder} holds no checkpoint, no weights file and no config.json.")
    return resolve(files[0])


def _numbered(folder: Path, pattern: str) -> list[Path]:
    """The matches whose names end in a number, highest first."""
    numbers = {path: path.stem.rpartition("-")[2] for path in folder.glob(pattern) if path.name[0] != "."}
    return sorted((path for path in numbers if numbers[path].isdecimal()), key=lambda path: -int(numbers[path]))


def _newest_whole(candidates: list[Path]) -> Path:
    faults = []
    for candidate in candidates:
        path = candidate / "weights.ckpt" if candidate.is_dir() else candidate
        try:
            read_tensor_file(path)
        except DamagedFile as error:
            faults.append(error)
            continue
        if faults:
            warnings.warn(f"{candidates[0]} is damaged, so the weights come from {candidate}.", stacklevel=2)
        return path
    raise faults[0]


def _download_from_url(url: str) -> Path:
    """Fetch a file, a model's folder or a run's newest weights into the cache, unless they are there and unchanged."""
    try:
        check_run_url(url)
        address, checksum = split_checksum(url)
        place, name = _place_and_name(address)
        if checksum and not name:
            raise UserError(f"{address} is no single file, so it takes no checksum.")
        with locked("weights", key := digest(place)):
            copy = _CachedCopy(RunDir(place), cache_folder() / "weights" / key)
            return copy.weights_file(name, checksum) if name else copy.newest_weights()
    except (SettingError, StoreError) as error:
        raise UserError(str(error)) from None


def _place_and_name(url: str) -> tuple[str, str]:
    """The URL of the folder, and the name in it of the weights file if the URL names one."""
    path, mark, query = url.partition("?") if is_on_web(url) else (url, "", "")
    folder, _, name = path.rstrip("/").rpartition("/")
    if PurePosixPath(name).suffix not in SUFFIXES:
        return url, ""
    if folder.endswith("/checkpoints"):
        folder, name = folder.removesuffix("/checkpoints"), f"checkpoints/{name}"
    return folder + mark + query, unquote(name) if is_on_web(url) else name


class _Missing(UserError):
    """The store has answered that it lacks a file."""


class _CachedCopy:
    """A folder of the cache that holds, of the files at a URL, those that were asked for and are still there."""

    def __init__(self, store: RunDir, folder: Path) -> None:
        self._store, self._folder = store, folder

    def weights_file(self, name: str, checksum: Checksum | None = None) -> Path:
        """One file, with what describes it and with any frozen weights that it keeps beside it."""
        if name.endswith(".ckpt") and self._has(f"{name}/{WEIGHTS}"):
            name = f"{name}/{WEIGHTS}"
        path = self._fetch(name, checksum)
        for other in ("config.yaml", "run.json", *([] if name.endswith(".ckpt") else record_names(name))):
            self._fetch_if_there(other)
        record = _unless_denied(self._store.record) if name.startswith("checkpoints/") else None
        if record and name in record.files and record.files[name].needs:
            self._fetch(f"checkpoints/{record.files[name].needs}")
        try:
            read_tensor_file(path)
        except DamagedFile:  # It may be the cache's copy that is damaged.
            path.unlink()
            read_tensor_file(self._fetch(name, checksum))
        return path

    def newest_weights(self) -> Path:
        """A run's newest whole weights, or the folder of a model."""
        record = _unless_denied(self._store.record)
        names = list(record.present if record else self._store.listing(depth=3))  # A record lists whole files.
        if not names:
            raise _Missing(f"There is no file or folder {self._store.url} to take weights from.")
        epochs = {name: int(match[1]) for name in names if (match := re.fullmatch(r"[^/]+-(\d+)\.pth", name))}
        candidates = step_checkpoints(names)
        if not candidates and "config.json" not in names:
            candidates = sorted(epochs, key=lambda name: -epochs[name])
        for candidate in candidates:
            try:
                return self.weights_file(candidate)
            except (DamagedFile, _Missing) as error:
                if candidate == candidates[-1]:
                    raise
                fault = "missing" if isinstance(error, _Missing) else "damaged"
                warnings.warn(f"{self._store.shown(candidate)} is {fault}, so an earlier one is taken.", stacklevel=2)
        wanted = model_files(names, self._store.url.rstrip("/"))
        for path in self._folder.rglob("[!.]*"):  # Whoever opens the folder would take them for the store's.
            if path.is_file() and path.relative_to(self._folder).as_posix() not in names:
                path.unlink()
        first, *_ = [self._fetch(name) for name in wanted]
        return first if first.suffix in PTH_SUFFIXES else self._folder

    def _has(self, name: str) -> bool:
        info = _unless_denied(lambda: self._store.info(name))
        return info is not None

    def _fetch_if_there(self, name: str) -> None:
        if self._has(name):
            self._fetch(name)
        else:
            (self._folder / name).unlink(missing_ok=True)

    def _fetch(self, name: str, checksum: Checksum | None = None) -> Path:
        """A file's copy. One of which the store gives no version is downloaded each time, unless it has a checksum."""
        path = self._folder / name
        mark = path.with_name(f".{path.name}.version")
        missing = _Missing(f"There is no file or folder {self._store.shown(name)} to take weights from.")
        info = self._store.info(name)
        if info is None:
            raise missing
        version = checksum or version_of(info)
        if version is None or not (path.exists() and mark.exists() and mark.read_text() == str(version)):
            mark.unlink(missing_ok=True)
            try:
                download(self._store, name, path, info["size"], checksum)
            except FileNotFoundError:
                raise missing from None
            mark.write_text(str(version))
        os.utime(self._folder)  # The cache is pruned by the last use.
        return path


def _unless_denied(request: Callable[[], T]) -> T | None:
    """For a file that need not exist. A bucket that may not be listed denies access to what it lacks."""
    try:
        return request()
    except StoreError as error:
        if error.denied:
            return None
        raise
