"""The formats of token ids: binidx, NumPy, llm.c and raw. No file is read whole to open it."""

import pickle
import struct
import tokenize
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import UserError
from .source import content_suffix
from .stream import DocumentStarts, TokenFile

_RAW_DTYPES = {"uint8": "u1", "uint16": "<u2", "uint32": "<u4"}
TOKEN_FORMATS = ("numpy", "binidx", "llmc", *_RAW_DTYPES)

_NUMPY_MAGIC = b"\x93NUMPY"
_LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # By magic number and version.
_LLMC_MAGICS = tuple(struct.pack("<i", magic) for magic, _ in _LLMC_DTYPES)
_LLMC_HEADER_BYTES = 1024
TOKEN_MAGICS = (_NUMPY_MAGIC, *_LLMC_MAGICS)

# binidx is Megatron's and RWKV-LM's pair of files. `.bin` has the tokens. `.idx` has a header, each sequence's int32
# length, each sequence's int64 byte offset, and the int64 index of each document's first sequence.
_INDEX_MAGIC = b"MMIDIDX\0\0"
_INDEX_HEADER = struct.Struct("<9sQBQQ")  # Magic, version, dtype code, sequences, documents + 1.
_INDEX_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_LONGEST_SEQUENCE = 2**31 - 1
_DOCUMENTS_AT_ONCE = 1 << 18


def open_token_file(path: Path, magic: bytes, format: str) -> TokenFile | None:
    """The tokens of a file that starts with `magic`, or None if it is no token file. `format` is `data.format`."""
    suffix = path.suffix.lower()
    index = sibling(path, path.stem + ".idx") if suffix == ".bin" else None
    if index:
        found, tokens = "binidx", _open_binidx(path, index)
    elif format == "binidx":
        raise UserError(f"{path} has no index, {path.stem}.idx, beside it. For raw tokens set data.format to uint16.")
    elif magic.startswith(_NUMPY_MAGIC) or format == "numpy" or (suffix == ".npy" and format == "auto"):
        found, tokens = "numpy", _open_numpy(path)
    elif magic.startswith(_LLMC_MAGICS) or format == "llmc":
        found, tokens = "llmc", _open_llmc(path)
    elif format in _RAW_DTYPES:
        return _open_raw(path, format)
    elif suffix == ".bin":
        return _open_raw(path, _nanogpt_dtype(path))
    else:
        return None
    if format not in ("auto", found, tokens.dtype.name):
        raise UserError(f"{path} is a {found} file of {tokens.dtype.name}, but data.format is {format}. Leave it out.")
    return tokens


def sibling(path: Path, name: str) -> Path | None:
    """The file called `name` in the folder of `path`, with its extension in lower or upper case."""
    stem, _, suffix = name.rpartition(".")
    for file in (path.parent / name, path.parent / f"{stem}.{suffix.upper()}"):
        if file.is_file():
            return file
    return None


def _open_numpy(path: Path) -> TokenFile:
    try:
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # NumPy remarks on headers that Python 2 wrote.
            if np.lib.format.read_magic(file) == (1, 0):
                shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(file)
            else:
                shape, fortran_order, dtype = np.lib.format.read_array_header_2_0(file)
            offset = file.tell()
    except (ValueError, SyntaxError, TypeError, tokenize.TokenError) as error:
        raise UserError(f"{path} is not a whole .npy file: its header cannot be read ({error}).") from None
    if dtype.kind not in "iu":
        raise UserError(f"{path} holds {dtype} values. Token ids are integers: save the array with an integer dtype.")
    if fortran_order and sum(size > 1 for size in shape) > 1:
        raise UserError(f"{path} is stored column by column. Save `array.ravel()` instead.")
    return _tokens_after_header(path, dtype, int(np.prod(shape, dtype=object)), offset)


def _open_llmc(path: Path) -> TokenFile:
    with path.open("rb") as file:
        magic, version, count = struct.unpack("<iiI", file.read(12).ljust(12, b"\0"))
    if (magic, version) not in _LLMC_DTYPES:
        raise UserError(f"{path} is not a known llm.c shard: it starts with magic {magic} and version {version}.")
    return _tokens_after_header(path, np.dtype(_LLMC_DTYPES[magic, version]), count, _LLMC_HEADER_BYTES)


def _tokens_after_header(path: Path, dtype: np.dtype, count: int, offset: int) -> TokenFile:
    size, expected = path.stat().st_size, offset + count * dtype.itemsize
    if size != expected:
        fault = "is truncated" if size < expected else "has bytes after its tokens"
        raise UserError(
            f"{path} {fault}: its header counts {count:,} tokens, which end at byte {expected:,}, "
            f"and the file has {size:,}. Copy or write it again."
        )
    return TokenFile(path, dtype, count, offset)


def _open_binidx(tokens: Path, index: Path) -> TokenFile:
    with index.open("rb") as file:
        header = file.read(_INDEX_HEADER.size)
    if len(header) < _INDEX_HEADER.size or not header.startswith(_INDEX_MAGIC):
        raise UserError(
            f"{index} is truncated or not a binidx index: it must start with a header of 34 bytes, MMIDIDX. "
            "Write Megatron's older TNTIDX format again, with --dataset-impl mmap."
        )
    _, version, code, sequences, documents = _INDEX_HEADER.unpack(header)
    if version != 1:
        raise UserError(f"{index} has version {version} at byte 9. Only version 1 is known.")
    if code not in _INDEX_DTYPES:
        kind = "floats" if code in (6, 7) else "an unknown type"
        raise UserError(f"{index} has the type code {code} at byte 17, which means {kind}. Token ids are integers.")
    dtype = np.dtype(_INDEX_DTYPES[code])
    size, expected = index.stat().st_size, _INDEX_HEADER.size + 12 * sequences + 8 * documents
    if size not in (expected, expected + sequences):  # Megatron may add a byte for each sequence, its modality.
        raise UserError(
            f"{index} is truncated or damaged: it has {size:,} bytes, and its header implies {expected:,}. "
            "Copy or prepare it again."
        )
    if not sequences:
        raise UserError(f"{index} lists no documents: the corpus is empty.")
    lengths = TokenFile(index, np.dtype("<i4"), sequences, _INDEX_HEADER.size)
    offsets = TokenFile(index, np.dtype("<i8"), sequences, _INDEX_HEADER.size + 4 * sequences)
    first_sequences = TokenFile(index, np.dtype("<i8"), documents, _INDEX_HEADER.size + 12 * sequences)
    listed, actual = _listed_bytes(lengths, offsets, dtype.itemsize), tokens.stat().st_size
    if listed != actual:
        raise UserError(
            f"{index} disagrees with {tokens}: the index ends at byte {listed:,}, and the file has {actual:,}. "
            "Copy or prepare both again."
        )
    starts = DocumentStarts(offsets, dtype.itemsize, first_sequences)
    return TokenFile(tokens, dtype, listed // dtype.itemsize, document_starts=starts)


def _listed_bytes(lengths: TokenFile, offsets: TokenFile, token_size: int) -> int:
    """The byte at which the last sequence ends. In sampled blocks, each must start where the one before ends."""
    end = next_sequence = 0
    for (first, length), (_, offset) in zip(lengths.sample_blocks(), offsets.sample_blocks(), strict=True):
        if first != next_sequence:  # The sequences before this block were skipped.
            end = offset[0]
        ends = offset + length.astype(np.int64) * token_size
        wrong = np.flatnonzero((offset != np.append(end, ends[:-1])) | (length < 0))
        if wrong.size:
            raise UserError(
                f"{lengths.path} is damaged at sequence {first + wrong[0]}: its lengths and offsets disagree. "
                "Copy or prepare it again."
            )
        end, next_sequence = int(ends[-1]), first + len(length)
    return end


def write_index(index: Path, dtype: np.dtype, ends: Path) -> None:
    """Write a binidx index for documents that end at the int64 token positions in the file `ends`."""
    codes = {np.dtype(name): code for code, name in _INDEX_DTYPES.items()}
    sequences = sum(len(starts) for starts, _, _ in _sequences(ends))
    documents = ends.stat().st_size // 8
    with index.open("wb") as file:
        file.write(_INDEX_HEADER.pack(_INDEX_MAGIC, 1, codes[dtype], sequences, documents + 1))
        for _, lengths, _ in _sequences(ends):
            file.write(lengths.astype("<i4").tobytes())
        for starts, _, _ in _sequences(ends):
            file.write((starts * dtype.itemsize).astype("<i8").tobytes())
        file.write(bytes(8))  # The first document starts with sequence 0.
        written = 0
        for starts, _, counts in _sequences(ends):
            file.write((written + counts.cumsum()).astype("<i8").tobytes())
            written += len(starts)


def _sequences(ends: Path) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """For each block of documents: the sequences' starts, their lengths, and how many sequences each document has.

    A document is one sequence, unless its length does not fit an int32.
    """
    previous_end = 0
    with ends.open("rb") as file:
        for block in iter(lambda: file.read(8 * _DOCUMENTS_AT_ONCE), b""):
            document_ends = np.frombuffer(block, "<i8")
            document_starts = np.append(previous_end, document_ends[:-1])
            counts = np.maximum(1, (document_ends - document_starts + _LONGEST_SEQUENCE - 1) // _LONGEST_SEQUENCE)
            index_in_document = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
            starts = np.repeat(document_starts, counts) + index_in_document * _LONGEST_SEQUENCE
            previous_end = int(document_ends[-1])
            yield starts, np.diff(starts, append=previous_end), counts


def _open_raw(path: Path, dtype_name: str) -> TokenFile:
    """A file with no header. It is refused if its bytes have the pattern of another dtype."""
    if content_suffix(path) != path.suffix.lower() or path.suffix.lower() == ".zip":
        raise UserError(f"{path} is compressed, and token files are read in place. Unpack it first.")
    dtype, size = np.dtype(_RAW_DTYPES[dtype_name]), path.stat().st_size
    if size % dtype.itemsize:
        raise UserError(
            f"{path} has {size:,} bytes, which is no whole number of {dtype_name} tokens. "
            "It is truncated, or data.format should be a narrower type, such as uint8."
        )
    likely = _likely_dtype(path)
    if likely and likely != dtype_name:
        raise UserError(
            f"{path} is to be read as {dtype_name}, but its bytes have the pattern of {likely} tokens. "
            f"Set data.format to {likely}. If {dtype_name} is right, save the tokens as .npy, which records their type."
        )
    return TokenFile(path, dtype, size // dtype.itemsize)


def _nanogpt_dtype(path: Path) -> str:
    """The dtype of a raw `.bin` that has nanoGPT's `meta.pkl` beside it. Any other needs `data.format`."""
    meta = sibling(path, "meta.pkl")
    if meta is None:
        likely = _likely_dtype(path)
        hint = f" Its bytes look like {likely}." if likely else ""
        raise UserError(
            f"{path} does not record the width of its tokens. Set data.format to uint16 (nanoGPT, lit-llama), "
            f"uint8 or uint32.{hint}"
        )
    # nanoGPT writes uint16. Some forks write a small vocabulary as uint8, which read as uint16 gives ids above 255.
    fits_a_byte = 0 < read_meta(meta).get("vocab_size", 0) <= 256
    if fits_a_byte and np.fromfile(path, "<u2", 4096).max(initial=0) > 255:
        return "uint8"
    return "uint16"


class _DataUnpickler(pickle.Unpickler):
    """Loads built-in values only, so that a pickle cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and no code is loaded from data")


def read_meta(path: Path) -> dict[str, Any]:
    """The content of nanoGPT's `meta.pkl`."""
    try:
        with path.open("rb") as file:
            meta = _DataUnpickler(file).load()
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise UserError(f"{path} is not a plain dict of vocab_size, itos and stoi: {error}.") from None
    if not isinstance(meta, dict) or not isinstance(meta.get("vocab_size", 0), int):
        raise UserError(f"{path} is not a plain dict of vocab_size, itos and stoi.")
    return meta


def _likely_dtype(path: Path) -> str | None:
    """The dtype of a raw file, if sampled blocks leave no doubt.

    In uint8 tokens, even and odd bytes have the same distribution. In wider tokens, the high bytes are smaller.
    """
    as_words = TokenFile(path, np.dtype("<u4"), path.stat().st_size // 4)
    blocks = [block for _, block in as_words.sample_blocks(8)]
    words = np.concatenate(blocks or [np.empty(0, "<u4")])
    words = words[words != 0]  # Padding, and the holes of a sparse file, tell nothing.
    if len(words) < 8:
        return None
    # No vocabulary exceeds 2**19. But two uint16 ids below 8 also make a word that small.
    if words.max() < 1 << 16 or (words.max() < 1 << 19 and (words & 0xFFFF).max() > 7):
        return "uint32"
    low, high = words.view("u1").reshape(-1, 2).T
    if not high.any():
        return "uint16"
    if len(low) < 512:
        return None
    # Coarse bins keep a counter or another short cycle of bytes from looking like two distributions.
    low_counts = np.bincount(low >> 2, minlength=64)
    high_counts = np.bincount(high >> 2, minlength=64)
    distance = np.abs(low_counts - high_counts).sum() / (2 * len(low))
    if distance > 0.03 and _histograms_differ(low_counts, high_counts):
        if distance > 0.15 and high.mean() < 0.9 * low.mean():
            return "uint16"
        return None
    uniform = np.full(64, len(low) / 64)  # Uniformly random uint16 ids have equal halves too.
    if _histograms_differ(low_counts, uniform) and _histograms_differ(high_counts, uniform):
        return "uint8"
    return None


def _histograms_differ(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two histograms of equal totals differ by far more than chance, by the chi-squared statistic."""
    used = first + second > 0
    statistic = ((first - second)[used] ** 2 / (first + second)[used]).sum()
    return bool(statistic > used.sum() + 6 * np.sqrt(2 * used.sum()))
