"""Read a file, a compressed file or a member of a zip archive as one stream of bytes."""

import bz2
import gzip
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

from ..errors import UserError

BLOCK = 1 << 20
SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz", ".zip")
_ZSTD = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")  # pzstd starts with a frame to skip.
_BZIP2 = re.compile(rb"BZh[1-9]1AY&SY")
_FAULTS = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, RuntimeError)


@lru_cache(maxsize=1)  # Reading the directory again for each member would take quadratic time.
def _archive(path: Path, changed: int) -> zipfile.ZipFile:
    return zipfile.ZipFile(path)


def zip_members(path: Path) -> list[str]:
    try:
        return [member.filename for member in _archive(path, path.stat().st_ctime_ns).infolist() if not member.is_dir()]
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
            position = 0
            for block in _unpack(stream, size):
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


def _unpack(stream: Any, size: int) -> Iterator[bytes]:
    magic = stream.peek(10)
    if _ZSTD.match(magic):
        return _unpack_zstd(stream, size)
    if magic.startswith(b"\x1f\x8b\x08"):
        stream = gzip.GzipFile(fileobj=stream)
    elif magic.startswith(b"\xfd7zXZ\0"):
        stream = lzma.LZMAFile(stream)  # noqa: SIM115 (the caller closes the file under it)
    elif _BZIP2.match(magic):
        stream = bz2.BZ2File(stream)
    return iter(lambda: stream.read(size), b"")


def _unpack_zstd(stream: IO[bytes], size: int) -> Iterator[bytes]:
    """zstandard's own reader takes a truncated file for a whole one, so follow the frames here."""
    import zstandard

    decompressor = zstandard.ZstdDecompressor(max_window_size=1 << 31)
    frame, output = decompressor.decompressobj(), bytearray()
    while packed := stream.read(4096):  # Small steps bound the memory that one of them can unpack to.
        while packed:
            if frame.eof:
                frame = decompressor.decompressobj()
            try:
                output += frame.decompress(packed)
            except zstandard.ZstdError as error:
                raise OSError(error) from None
            packed = frame.unused_data if frame.eof else b""
        while len(output) >= size:
            yield bytes(output[:size])
            del output[:size]
    if not frame.eof:
        raise EOFError("the last zstd frame has no end")
    yield bytes(output)
