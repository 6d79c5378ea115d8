"""A file of text or records as a stream: decompressed, and decoded to text."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from itertools import accumulate, chain
from pathlib import Path, PurePath
from typing import Any

from tqdm import tqdm

from ...errors import UserError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# `bpe:N` is trained on a text block by block, so another size would change the vocabulary of stored runs.
_BLOCK_BYTES = 1 << 20
_COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz", ".zip")
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b\x08": gzip.open,
    rb"\xfd7zXZ\0": lzma.open,
    rb"BZh[1-9]1AY&SY": bz2.open,
    # pzstd starts with a frame to skip, and `zstd --long` needs a larger window than the default.
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": partial(
        zstd.open, options={zstd.DecompressionParameter.window_log_max: 31}
    ),
}
_READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError, zipfile.BadZipFile, RuntimeError)


@dataclass(frozen=True)
class Source:
    """A file, or a member of a zip archive, that has yet to be tokenized."""

    path: Path
    member: str | None = None
    format: str = "text"  # Or jsonl, csv, tsv, parquet or arrow. `jsonl` stands for any JSON.
    encoding: str = "utf-8"
    size: int = field(default=0, compare=False)  # The bytes of the file or the member.
    on_read: Callable[[int], Any] | None = field(default=None, compare=False)  # Is told how far it has been read.

    def __str__(self) -> str:
        return f"{self.path}:{self.member}" if self.member else str(self.path)

    @property
    def is_table(self) -> bool:
        """Whether it is Parquet or Arrow, which have rows and no lines."""
        return self.format in ("parquet", "arrow")

    @property
    def is_csv(self) -> bool:
        """Whether it is CSV or TSV, in which every value is a string."""
        return self.format in ("csv", "tsv")

    def blocks(self, size: int = _BLOCK_BYTES) -> Iterator[bytes]:
        """The decompressed content, `size` bytes at a time."""
        path, bytes_read = self.path, 0
        try:
            file = _open_zip(path, path.stat().st_ctime_ns).open(self.member) if self.member else path.open("rb")
            with file:
                for block in iter(partial(_decompressed(file).read, size), b""):
                    bytes_read += len(block)
                    if self.on_read:
                        self.on_read(file.tell())
                    yield block
        except PermissionError:
            raise UserError(f"You have no permission to read {path}.") from None
        except _READ_ERRORS as error:
            raise UserError(
                f"{path} is damaged or truncated after byte {bytes_read:,} of its content ({error}). "
                "Copy or download it again."
            ) from None

    def text(self) -> Iterator[str]:
        """The decoded text in blocks, without a byte-order mark, and with every line end as LF."""
        remedy = "Set data.encoding (cp1252, utf-16le, gbk, ...), or data.tokenizer to byte for any bytes as they are."
        yield from decode_blocks(self.blocks(), self.encoding, str(self), remedy)
        # An encoding such as cp1252 decodes nearly any bytes, so it garbles a UTF-8 file without an error.
        if is_legacy_encoding(self.encoding) and self._is_utf8_beyond_ascii():
            raise UserError(
                f"{self} is UTF-8, which data.encoding ({self.encoding}) would garble. Save the other files as UTF-8 "
                "too and leave data.encoding out, or save this one with a byte-order mark."
            )

    def _is_utf8_beyond_ascii(self) -> bool:
        try:
            is_ascii = [text.isascii() for text in codecs.iterdecode(self.blocks(), "utf-8")]
        except UnicodeDecodeError:
            return False
        return not all(is_ascii)


@contextmanager
def progress_bar(sources: Sequence[Source], title: str) -> Iterator[list[Source]]:
    """Copies of the sources that move a bar as they are read. It appears only if the work takes a while."""
    starts = [0, *accumulate(source.size for source in sources)]
    with tqdm(desc=title, total=starts.pop(), unit="B", unit_scale=True, delay=2, leave=False) as bar:

        def move(start: int, position: int) -> None:
            bar.update(start + position - bar.n)

        yield [replace(source, on_read=partial(move, start)) for source, start in zip(sources, starts, strict=True)]


def _decompressed(stream: Any) -> Any:
    magic = stream.peek(10)
    for pattern, decompressor in _DECOMPRESSORS.items():
        if re.match(pattern, magic):
            return decompressor(stream)
    return stream


@lru_cache(maxsize=1)  # Reading the archive's directory again for each member would take quadratic time.
def _open_zip(path: Path, changed_at: int) -> zipfile.ZipFile:
    return zipfile.ZipFile(path)


def zip_members(path: Path) -> dict[str, int]:
    """The size of each file in a zip archive."""
    try:
        members = _open_zip(path, path.stat().st_ctime_ns).infolist()
    except _READ_ERRORS as error:
        raise UserError(f"{path} is a damaged or truncated zip archive ({error}). Copy or download it again.") from None
    return {member.filename: member.file_size for member in members if not member.is_dir()}


def content_suffix(path: PurePath) -> str:
    """The extension in lower case, looking past that of a compression: `.jsonl` for `a.JSONL.gz`."""
    suffix = path.suffix.lower()
    if suffix in _COMPRESSED_SUFFIXES:
        return PurePath(path.stem).suffix.lower() or suffix
    return suffix


def decode_blocks(blocks: Iterable[bytes], encoding: str, name: str, remedy: str) -> Iterator[str]:
    """Decode a stream, dropping its byte-order mark and making each line end LF. `name` and `remedy` are for errors."""
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    bytes_read, line, is_start = 0, 1, True
    for block in chain(filter(None, blocks), [b""]):
        bytes_read += len(block)
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            line += error.object[: error.start].decode(encoding, "ignore").count("\n")
            position = bytes_read - len(error.object) + error.start
            raise UserError(
                f"{name}, line {line}, byte {position}: not valid {encoding.upper()} ({error.reason}). {remedy}"
            ) from None
        if text and is_start:
            text, is_start = text.removeprefix("\ufeff"), False
        line += text.count("\n")
        if text:
            yield text


def decode_text(content: bytes, name: str) -> str:
    """The text of a JSON, YAML or Jinja file in UTF-8, UTF-16 or UTF-32. `name` is for errors.

    Such a file starts with a byte-order mark or an ASCII character, and either shows its encoding.
    """
    return "".join(decode_blocks([content], json.detect_encoding(content), name, "Save the file as UTF-8."))


def is_legacy_encoding(encoding: str) -> bool:
    """Whether this is an encoding such as cp1252 or GBK, and none of Unicode's."""
    return not codecs.lookup(encoding).name.startswith("utf")
