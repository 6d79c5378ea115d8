"""Open a file of token ids: NumPy, llm.c or raw. None is read whole."""

import struct
import tokenize
import warnings
from pathlib import Path

import numpy as np

from ...errors import UserError
from .stream import TokenFile

NUMPY_MAGIC = b"\x93NUMPY"
RAW_TYPES = {"uint8": "u1", "uint16": "<u2", "uint32": "<u4"}
_LLMC_TYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
LLMC_MAGICS = tuple(struct.pack("<i", magic) for magic, _ in _LLMC_TYPES)
_LLMC_HEADER = 1024


def open_numpy(path: Path) -> TokenFile:
    try:
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # NumPy remarks on headers that Python 2 wrote.
            old = np.lib.format.read_magic(file) == (1, 0)
            read_header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
            shape, fortran_order, dtype = read_header(file)
            offset = file.tell()
    except (ValueError, SyntaxError, TypeError, tokenize.TokenError) as error:
        raise UserError(f"{path} is not a whole .npy file: its header cannot be read ({error}).") from None
    if dtype.kind not in "iu":
        raise UserError(f"{path} holds {dtype} values. Token ids are integers: save the array with an integer dtype.")
    if fortran_order and sum(size > 1 for size in shape) > 1:
        raise UserError(f"{path} is stored column by column. Save `array.ravel()` instead.")
    return _checked(path, dtype, int(np.prod(shape, dtype=object)), offset)


def open_llmc(path: Path) -> TokenFile:
    with path.open("rb") as file:
        magic, version, count = struct.unpack("<iiI", file.read(12).ljust(12, b"\0"))
    if (magic, version) not in _LLMC_TYPES:
        raise UserError(f"{path} is not a known llm.c shard: it starts with magic {magic} and version {version}.")
    return _checked(path, np.dtype(_LLMC_TYPES[magic, version]), count, _LLMC_HEADER)


def _checked(path: Path, dtype: np.dtype, count: int, offset: int) -> TokenFile:
    size, expected = path.stat().st_size, offset + count * dtype.itemsize
    if size != expected:
        fault = "is truncated" if size < expected else "has bytes after its tokens"
        raise UserError(
            f"{path} {fault}: its header counts {count:,} tokens, which end at byte {expected:,}, "
            f"and the file has {size:,}. Copy or write it again."
        )
    return TokenFile(path, dtype, count, offset)


def open_raw(path: Path, name: str) -> TokenFile:
    """A file with no header, whose type `name` the user has stated. It is refused if its bytes say otherwise."""
    dtype, size = np.dtype(RAW_TYPES[name]), path.stat().st_size
    if size % dtype.itemsize:
        raise UserError(
            f"{path} has {size:,} bytes, which is no whole number of {name} tokens. "
            "It is truncated, or data.format should be a narrower type, such as uint8."
        )
    likely = likely_type(path)
    if likely and likely != name:
        raise UserError(
            f"{path} is to be read as {name}, but its bytes have the pattern of {likely} tokens. "
            f"Set data.format to {likely}. If {name} is right, save the tokens as .npy, which records their type."
        )
    return TokenFile(path, dtype, size // dtype.itemsize)


def likely_type(path: Path) -> str | None:
    """The type of a raw file, where sampled blocks leave no doubt.

    In a file of bytes, even and odd positions have the same distribution. In wider tokens the high part is smaller.
    """
    blocks = [block for _, block in TokenFile(path, np.dtype("<u4"), path.stat().st_size // 4).blocks(8)]
    words = np.concatenate(blocks or [np.empty(0, "<u4")])
    words = words[words != 0]  # Padding, and the holes of a sparse file, tell nothing.
    if len(words) < 8:
        return None
    # No vocabulary exceeds 2**19. Pairs of uint16 ids below 8 would not either.
    if words.max() < 1 << 16 or (words.max() < 1 << 19 and (words & 0xFFFF).max() > 7):
        return "uint32"
    low, high = words.view("u1").reshape(-1, 2).T
    if not high.any():
        return "uint16"
    if len(low) < 512:
        return None
    # Coarse bins keep a counter or another short cycle of bytes from looking like two distributions.
    lows, highs = (np.bincount(part >> 2, minlength=64) for part in (low, high))
    distance = np.abs(lows - highs).sum() / (2 * len(low))
    if distance > 0.03 and _differ(lows, highs):
        return "uint16" if distance > 0.15 and high.mean() < 0.9 * low.mean() else None
    # Uniform 16-bit ids have equal halves too.
    return "uint8" if _differ(lows, np.full(64, len(low) / 64)) and _differ(highs, np.full(64, len(low) / 64)) else None


def _differ(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two histograms of equal totals differ by far more than chance, by the chi-squared statistic."""
    used = first + second > 0
    statistic = ((first - second)[used] ** 2 / (first + second)[used]).sum()
    return bool(statistic > used.sum() + 6 * np.sqrt(2 * used.sum()))
