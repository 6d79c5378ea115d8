"""The folder of prepared data and downloads. An entry is whole or absent."""

import hashlib
import json
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from ..errors import UserError

FORMAT_VERSION = 1  # Raise it when an entry's files change, or when the same input would give other tokens.
_REMEMBER_FROM = 64 << 20
_SUMMARY = "summary.json"


def cache_folder() -> Path:
    root = os.environ.get("LM_MODULES_CACHE") or user_cache_path("lm-modules", appauthor=False)
    return Path(root).expanduser().absolute() / f"data-v{FORMAT_VERSION}"


def digest(*parts: Any) -> str:
    """A short hash of JSON values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def cached(kind: str, key: str, build: Callable[[Path], dict[str, Any]]) -> tuple[Path, dict[str, Any]]:
    """An entry's folder and summary. If it is absent, one process calls `build` on an empty folder and others wait."""
    entry = cache_folder() / kind / key
    if (summary := _whole(entry)) is not None:
        return entry, summary
    with locked(kind, key):
        if (summary := _whole(entry)) is None:
            summary = _build(entry, build)
    return entry, summary


@contextmanager
def locked(kind: str, key: str) -> Iterator[None]:
    """One process at a time. The system frees the lock of a process that is killed."""
    folder = cache_folder() / kind
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / f"{key}.lock")
        try:
            lock.acquire(timeout=5)
        except Timeout:
            print("Waiting for another process that is preparing the same data.", file=sys.stderr)
            lock.acquire()
        try:
            yield
        finally:
            lock.release()
    except OSError as error:
        raise UserError(
            f"Cannot write to the data cache, {folder}: {error.strerror or error}. "
            "Set LM_MODULES_CACHE to a writable folder with enough space."
        ) from None


def _whole(entry: Path) -> dict[str, Any] | None:
    try:
        stored = json.loads((entry / _SUMMARY).read_bytes())
        if all((entry / name).stat().st_size == size for name, size in stored["sizes"].items()):
            return stored["summary"]
    except (OSError, ValueError, KeyError):
        pass
    return None


def _build(entry: Path, build: Callable[[Path], dict[str, Any]]) -> dict[str, Any]:
    partial = entry.with_suffix(".partial")
    for leftover in (partial, entry):
        shutil.rmtree(leftover, ignore_errors=True)
    partial.mkdir()
    try:
        summary = build(partial)
        sizes = {file.name: file.stat().st_size for file in partial.iterdir()}
        (partial / _SUMMARY).write_text(json.dumps({"sizes": sizes, "summary": summary}))
        for file in partial.iterdir():
            sync(file)
        partial.rename(entry)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return summary


def sync(file: Path) -> None:
    with file.open("rb+") as stream:
        os.fsync(stream.fileno())


def hash_file(path: Path) -> str:
    hasher = hashlib.sha256()
    with path.open("rb") as stream:
        while block := stream.read(1 << 20):
            hasher.update(block)
    return hasher.hexdigest()


def content_hash(path: Path) -> str:
    """The hash of a whole file. A large file is read again only after the system has seen it change."""
    status = path.stat()
    if status.st_size < _REMEMBER_FROM:
        return hash_file(path)
    key = digest(str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return cached("hashes", key, lambda _: {"sha256": hash_file(path)})[1]["sha256"]
