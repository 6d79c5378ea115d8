"""The cache of prepared data and downloads. An entry appears whole or not at all."""

import hashlib
import json
import os
import shutil
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from platformdirs import user_cache_path
from xxhash import xxh3_64_intdigest as block_checksum

from ...callbacks.storage.files import atomic, hash_file
from ...errors import UserError

FORMAT_VERSION = 1  # Raise it when the entries of an earlier release can no longer be read.
CHECKED_BLOCK = 1 << 14  # Each block of so many bytes has a checksum.
_CHECKED_AT_ONCE = 8 << 20  # Bytes. A larger entry is not checked when it is opened, but as its tokens are read.
_HASH_CACHED_FROM = 64 << 20  # Bytes. A smaller file is hashed again at each start.
_SUMMARY = "summary.json"

Summary = dict[str, Any]


def cache_folder() -> Path:
    root = os.environ.get("LM_MODULES_CACHE") or user_cache_path("lm-modules", appauthor=False)
    return Path(root).expanduser().absolute() / f"data-v{FORMAT_VERSION}"


def digest(*parts: Any) -> str:
    """A short hash of JSON values. Stored cache keys and fingerprints depend on it."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


class CacheEntry:
    """A folder of the cache, which is built if it is missing or damaged. Of several processes, only one builds.

    Args:
        kind: The cache's subfolder, such as `tokens`.
        key: A digest of everything that the content depends on.
        build: Fills an empty folder, and returns JSON values that are stored with it as `summary`.
    """

    def __init__(self, kind: str, key: str, build: Callable[[Path], Summary]) -> None:
        self.folder = cache_folder() / kind / key
        summary = self._stored_summary()
        if summary is None:
            with locked(kind, key):
                summary = self._stored_summary()  # Another process may have built it in the meantime.
                if summary is None:
                    summary = self._build(build)
        self.summary = summary
        with suppress(OSError):  # Pruning goes by the last use. A cache may be read-only.
            os.utime(self.folder)

    def invalidate(self) -> None:
        """Have the entry built again when it is next opened. Processes that are reading it are not disturbed."""
        (self.folder / _SUMMARY).unlink(missing_ok=True)

    def _stored_summary(self) -> Summary | None:
        """None if the entry is missing or damaged."""
        try:
            stored = json.loads((self.folder / _SUMMARY).read_bytes())
            sizes, summary = stored["sizes"], stored["summary"]
            if "checksum" in stored and stored["checksum"] != digest(sizes, summary):
                return None
            is_small = sum(sizes.values()) <= _CHECKED_AT_ONCE
            for name, size in sizes.items():
                file, checksums = self.folder / name, checksum_file(self.folder / name)
                if file.stat().st_size != size:
                    return None
                if is_small and checksums.name in sizes and checksums.read_bytes() != _block_checksums(file):
                    return None
        except (OSError, ValueError, KeyError):
            return None
        return summary

    def _build(self, build: Callable[[Path], Summary]) -> Summary:
        if self.folder.exists():
            warnings.warn(f"The cache entry {self.folder} is damaged, and is made again.", stacklevel=2)
        with atomic(self.folder) as folder:
            folder.mkdir()
            summary = build(folder)
            for file in list(folder.iterdir()):
                checksum_file(file).write_bytes(_block_checksums(file))
            sizes = {file.name: file.stat().st_size for file in folder.iterdir()}
            stored = {"sizes": sizes, "summary": summary, "checksum": digest(sizes, summary)}
            (folder / _SUMMARY).write_text(json.dumps(stored))
        return summary


def checksum_file(file: Path) -> Path:
    """The file with a uint64 checksum for each block of a cached file. Version 0.1 wrote none."""
    return file.with_name(f".{file.name}.xxh3")


def _block_checksums(file: Path) -> bytes:
    with file.open("rb") as stream:
        blocks = iter(lambda: stream.read(CHECKED_BLOCK), b"")
        return np.fromiter(map(block_checksum, blocks), "<u8").tobytes()


@contextmanager
def locked(kind: str, key: str) -> Iterator[None]:
    """Let one process at a time write the entry `kind/key`. The system frees the lock of a process that is killed."""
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


def list_entries() -> list[tuple[float, int, Path]]:
    """The time of last use, the size and the folder of every entry, finished or not, with the latest first."""
    entries = []
    for folder in cache_folder().glob("*/*"):
        with suppress(FileNotFoundError):  # Another process may rename it.
            if folder.is_dir():
                size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
                entries.append((folder.stat().st_mtime, size, folder))
    return sorted(entries, reverse=True)


def delete_entry(folder: Path) -> bool:
    """Delete an entry unless a process is building it, and return whether it was deleted."""
    key = folder.name.strip(".").partition(".")[0]  # An unfinished entry is called `.KEY.partial`.
    try:
        with FileLock(folder.with_name(f"{key}.lock"), timeout=0):
            shutil.rmtree(folder)
    except (Timeout, FileNotFoundError):
        return False
    except OSError as error:
        raise UserError(f"Cannot delete {folder}: {error.strerror or error}.") from None
    return True


def file_version(path: Path) -> tuple[str, int, int, int]:
    """A file's path, size and times. A cached hash of the file holds until one of them changes."""
    status = path.stat()
    return str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def content_hash(path: Path) -> str:
    """The SHA-256 of a file. That of a large file is cached."""
    if path.stat().st_size < _HASH_CACHED_FROM:
        return hash_file(path)
    key = digest(*file_version(path))
    return CacheEntry("hashes", key, lambda _: {"sha256": hash_file(path)}).summary["sha256"]
