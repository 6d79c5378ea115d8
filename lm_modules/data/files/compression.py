"""Read a file, a compressed file or a member of a zip archive as one stream of bytes."""

import bz2
import gzip
import lzma
import re
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from ...errors import UserError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

BLOCK = 1 << 20
SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz", ".zip")
_OPENERS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b\x08": gzip.open,
    rb"\xfd7zXZ\0": lzma.open,
    rb"BZh[1-9]1AY&SY": bz2.open,
    # pzstd starts with a frame to skip, and `zstd --long` needs a larger window than the default.
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": partial(
        zstd.open, options={zstd.DecompressionParameter.window_log_max: 31}
    ),
}
_FAULTS = (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError, zipfile.BadZipFile, RuntimeError)


@lru_cache(maxsize=1)  # Reading the directory again for each member would take quadratic time.
def _archive(path: Path, changed: int) -> zipfile.ZipFile:
    return zipfile.ZipFile(path)


def zip_members(path: Path) -> dict[str, int]:
    """The size of each file in the archive."""
    try:
        members = _archive(path, path.stat().st_ctime_ns).infolist()
        return {member.filename: member.file_size for member in members if not member.is_dir()}
    except _FAULTS as error:
        raise UserError(f"{path} is a damaged or truncated zip archive ({error}). Copy or download it again.") from None


def read_blocks(
    path: Path, member: str | None = None, size: int = BLOCK, advance: Callable[[int], Any] | None = None
) -> Iterator[bytes]:
    """The content, unpacked. `advance` is told how many bytes of the file on disk each block took."""
    unpacked = 0
    try:
        stream: Any
        if member is None:
            stream, ratio = path.open("rb"), 1.0
        else:
            archive = _archive(path, path.stat().st_ctime_ns)
            entry = archive.getinfo(member)
            stream, ratio = archive.open(entry), entry.compress_size / max(1, entry.file_size)
        with stream:
            content, position = _unpacked(stream), 0
            while block := content.read(size):
                unpacked += len(block)
                if advance:
                    advance(int((stream.tell() - position) * ratio))
                    position = stream.tell()
                yield block
    except PermissionError:
        raise UserError(f"You have no permission to read {path}.") from None
    except _FAULTS as error:
        raise UserError(
            f"{path} is damaged or truncated after byte {unpacked:,} of its content ({error}). "
            "Copy or download it again."
        ) from None


def _unpacked(stream: Any) -> Any:
    magic = stream.peek(10)
    return next((opener(stream) for pattern, opener in _OPENERS.items() if re.match(pattern, magic)), stream)
