"""Megatron's and RWKV-LM's pair of files: tokens in `.bin`, and their layout in `.idx`."""

import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ...errors import UserError
from .stream import Borders, TokenFile

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # Magic, version, type, sequences, documents + 1.
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_LONGEST = 2**31 - 1  # A sequence's length is an int32.
_STEP = 1 << 18


def open_binidx(tokens: Path, index: Path) -> TokenFile:
    with index.open("rb") as file:
        header = file.read(_HEADER.size)
    if header.startswith(b"TNTIDX\0\0"):
        raise UserError(f"{index} has Megatron's older TNTIDX format. Write it again with --dataset-impl mmap.")
    if len(header) < _HEADER.size or not header.startswith(_MAGIC):
        raise UserError(
            f"{index} is truncated or not a binidx index: it must start with a header of 34 bytes, MMIDIDX."
        )
    _, version, code, sequences, documents = _HEADER.unpack(header)
    if version != 1:
        raise UserError(f"{index} has version {version} at byte 9. Only version 1 is known.")
    if code not in _TYPES:
        kind = "floats" if code in (6, 7) else "an unknown type"
        raise UserError(f"{index} has the type code {code} at byte 17, which means {kind}. Token ids are integers.")
    dtype, size = np.dtype(_TYPES[code]), index.stat().st_size
    expected = _HEADER.size + 12 * sequences + 8 * documents
    if size not in (expected, expected + sequences):
        raise UserError(
            f"{index} is truncated or damaged: it has {size:,} bytes, and its header implies {expected:,}. "
            "Copy or prepare it again."
        )
    if not sequences:
        raise UserError(f"{index} lists no documents: the corpus is empty.")
    lengths = TokenFile(index, np.dtype("<i4"), sequences, _HEADER.size)
    offsets = TokenFile(index, np.dtype("<i8"), sequences, _HEADER.size + 4 * sequences)
    total, actual = _listed_bytes(lengths, offsets, dtype.itemsize), tokens.stat().st_size
    if total != actual:
        raise UserError(
            f"{index} disagrees with {tokens}: the index ends at byte {total:,}, and the file has {actual:,}. "
            "Copy or prepare both again."
        )
    firsts = TokenFile(index, np.dtype("<i8"), documents, _HEADER.size + 12 * sequences)  # Each document's sequence.
    return TokenFile(tokens, dtype, total // dtype.itemsize, borders=Borders(offsets, dtype.itemsize, firsts))


def _listed_bytes(lengths: TokenFile, offsets: TokenFile, width: int) -> int:
    """Where the last sequence ends, having checked in sampled blocks that each starts where the one before ends."""
    end = following = 0
    for (first, length), (_, offset) in zip(lengths.blocks(), offsets.blocks(), strict=True):
        ends = offset + length.astype(np.int64) * width
        starts = np.append(end if first == following else offset[0], ends[:-1])
        if (wrong := np.flatnonzero((offset != starts) | (length < 0))).size:
            raise UserError(
                f"{lengths.path} is damaged at sequence {first + wrong[0]}: its lengths and offsets disagree. "
                "Copy or prepare it again."
            )
        end, following = int(ends[-1]), first + len(length)
    return end


def write_index(index: Path, dtype: np.dtype, ends: Path) -> None:
    """Write the index for documents that end at the int64 token positions in the file `ends`."""
    code = next(code for code, name in _TYPES.items() if np.dtype(name) == dtype)
    sequences = sum(len(starts) for starts, _, _ in _sequences(ends))
    with index.open("wb") as file:
        file.write(_HEADER.pack(_MAGIC, 1, code, sequences, ends.stat().st_size // 8 + 1))
        for _, lengths, _ in _sequences(ends):
            file.write(lengths.astype("<i4").tobytes())
        for starts, _, _ in _sequences(ends):
            file.write((starts * dtype.itemsize).astype("<i8").tobytes())
        file.write(bytes(8))
        done = 0
        for starts, _, counts in _sequences(ends):
            file.write((done + counts.cumsum()).astype("<i8").tobytes())
            done += len(starts)


def _sequences(ends: Path) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """For each block of documents: its sequences' starts and lengths, and how many sequences each document has."""
    previous = 0
    with ends.open("rb") as file:
        while (block := np.frombuffer(file.read(8 * _STEP), "<i8")).size:
            starts = np.append(previous, block[:-1])
            counts = np.maximum(1, -((starts - block) // _LONGEST))
            within = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
            starts = np.repeat(starts, counts) + within * _LONGEST
            previous = int(block[-1])
            yield starts, np.diff(starts, append=previous), counts
