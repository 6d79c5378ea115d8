"""Checkpoint files: their names, and how to tell a damaged one.

A checkpoint is one file of `torch.save`, or a folder of shards with a manifest of their sizes and checksums. A file is
a zip archive with a CRC-32 for each tensor, which `torch.load` never checks. So we add nothing to a file, and can
verify one from any other program too.
"""

import json
import os
import pickle
import re
import zipfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Any

import torch

from ..errors import SettingError

try:
    from zlib_ng.zlib_ng import crc32
except ImportError:  # The callbacks alone do without it, at a fraction of the speed.
    from zlib import crc32  # type: ignore[assignment]

BEST = "checkpoints/best.ckpt"
MANIFEST = "manifest.json"  # In a folder of shards.
WEIGHTS = "weights.ckpt"  # In a folder of shards: the unsharded weights.
FROZEN = "frozen_weights"  # The key of {"version", "file"}, in a checkpoint that leaves its frozen weights out.
FROZEN_VERSION = 1
STAMP_BYTES = 1 << 16  # So many bytes at a file's end enter its stamp.

_DOS_FOLDER = 0x10  # A bit of a zip member's attributes.


def step_name(step: int) -> str:
    """The name of a step's checkpoint, relative to the run's folder."""
    return f"checkpoints/step-{step}.ckpt"


def step_of(name: str | Path) -> int | None:
    """N for a path that ends in `step-N.ckpt`."""
    match = re.fullmatch(r"step-(\d+)\.ckpt", Path(name).name)
    return int(match[1]) if match else None


def step_checkpoints(names: Iterable[str]) -> list[str]:
    """The step checkpoints among a run's file names, the newest first. A folder of shards is named once."""
    matches = (re.match(r"(checkpoints/step-(\d+)\.ckpt)(/|$)", name) for name in names)
    steps = {match[1]: int(match[2]) for match in matches if match}
    return sorted(steps, key=lambda name: -steps[name])


def is_frozen_file(name: str) -> bool:
    return PurePosixPath(name).match("frozen-*.pt")


def save_file(content: Any, path: Path) -> None:
    with path.open("wb") as file:  # Given a name instead, torch hides the reason for a failed write.
        torch.save(content, file)


def write_manifest(folder: Path, checksums: dict[str, int]) -> None:
    """Complete a folder of shards, given the CRC-32 of each of its files."""
    sizes = {name: (folder / name).stat().st_size for name in sorted(checksums)}
    (folder / MANIFEST).write_text(json.dumps({"version": 1, "sizes": sizes, "crc32": checksums}, indent=1))


def peek(checkpoint: Path) -> dict[str, Any]:
    """A checkpoint's counters and settings, without reading or verifying its tensors. Empty if it cannot be read."""
    try:
        path = checkpoint / "meta.pt" if checkpoint.is_dir() else checkpoint
        return dict(torch.load(path, map_location="cpu", weights_only=True, mmap=True))
    except Exception:  # A damaged pickle can raise any class.
        return {}


def with_frozen(checkpoint: Any, path: str | Path) -> Any:
    """Put back the frozen weights that the checkpoint from `path` keeps in a file beside it, if it does."""
    if not isinstance(checkpoint, dict) or FROZEN not in checkpoint:
        return checkpoint
    if checkpoint[FROZEN]["version"] > FROZEN_VERSION:
        raise SettingError(f"{path} was saved by a newer release. Upgrade to read it.")
    frozen = require_frozen(Path(path), checkpoint[FROZEN]["file"])
    checkpoint["state_dict"].update(torch.load(frozen, map_location="cpu", weights_only=True, mmap=True))
    return checkpoint


def require_frozen(checkpoint: Path, name: str) -> Path:
    """The file of frozen weights beside a checkpoint. One that is missing or damaged is a SettingError."""
    frozen = checkpoint.with_name(Path(name).name)
    if not is_valid(frozen):
        fault = "damaged" if frozen.exists() else "missing"
        raise SettingError(
            f"{checkpoint} keeps its frozen weights in {frozen}, which is {fault}. Copy it along with the checkpoint. "
            "If it is lost, one step of the same command in a new folder writes it again."
        )
    return frozen


def stamp(size: int, tail: bytes) -> str:
    """A quick fingerprint of a file, from its size and its last bytes, where an archive lists its checksums."""
    return f"{size}-{crc32(tail):08x}"


def stamp_of(path: Path) -> str | None:
    """The stamp of a file, or of the manifest of a folder of shards. None if there is none."""
    try:
        if path.is_dir():
            path = path / MANIFEST
        with path.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - STAMP_BYTES))
            return stamp(size, file.read())
    except OSError:
        return None


def file_crc32(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        for block in iter(lambda: file.read(1 << 20), b""):
            value = crc32(block, value)
    return value


def has_checksums(path: Path) -> bool:
    """Whether a checkpoint is in a format that can be verified: a zip archive, or a folder with a manifest."""
    if not path.is_file():
        return (path / MANIFEST).exists()
    with path.open("rb") as file:
        return file.read(2) == b"PK"


def is_valid(path: Path, by_plugin: bool = False) -> bool:
    """Whether a checkpoint or a weights file is complete and passes its checksums. Frozen weights are not checked.

    One that a CheckpointIO plugin wrote may have any format, and passes if that has no checksums.
    """
    try:
        if by_plugin and path.exists() and not has_checksums(path):
            return True
        statuses = [part.stat() for part in [path, *path.rglob("*")]]
    except OSError:
        return False
    return _passes_checksums(path.absolute(), tuple((each.st_ino, each.st_size, each.st_ctime_ns) for each in statuses))


@lru_cache(maxsize=256)
def _passes_checksums(path: Path, version: object) -> bool:
    """`version` changes with any of the files, so that an unchanged checkpoint is read only once."""
    try:
        return _folder_is_valid(path) if path.is_dir() else _archive_is_valid(path)
    except Exception:  # A damaged manifest or table of contents can raise any class.
        return False


def _archive_is_valid(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        has_crcs = any(member.CRC for member in members)  # torch can be told to write none.
        if has_crcs and archive.testzip() is not None:
            return False
    if not any(member.filename.endswith("/data.pkl") for member in members):
        return False
    # No checksum covers the table of contents, of which torch reads more than zipfile does.
    for member in members:
        if member.file_size and member.external_attr & _DOS_FOLDER:
            return False  # torch would load such a tensor as uninitialised memory.
        is_stored = member.compress_type == zipfile.ZIP_STORED
        if member.volume or (is_stored and member.compress_size != member.file_size):
            return False
    can_map = all(member.compress_type == zipfile.ZIP_STORED for member in members)
    with suppress(pickle.UnpicklingError):  # It holds other objects than tensors, which is no damage.
        torch.load(path, map_location="cpu", weights_only=True, mmap=can_map)
    return True


def _folder_is_valid(folder: Path) -> bool:
    manifest = json.loads((folder / MANIFEST).read_bytes())
    sizes = manifest["sizes"]
    if any((folder / name).stat().st_size != size for name, size in sizes.items()):
        return False
    expected = manifest.get("crc32")
    if expected is None:  # The first release wrote only sizes, so only its archives can be checked.
        return all(_archive_is_valid(folder / name) for name in sizes if name.endswith((".pt", ".ckpt")))
    with ThreadPoolExecutor(8) as threads:
        return list(threads.map(file_crc32, [folder / name for name in expected])) == list(expected.values())
