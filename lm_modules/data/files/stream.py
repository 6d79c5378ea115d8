"""Memory-mapped token files, and several of them read as one stream of ids."""

import hashlib
import mmap
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate
from pathlib import Path

import numpy as np
from tqdm import tqdm
from xxhash import xxh3_128

from ...errors import UserError
from .cache import CHECKED_BLOCK, CacheEntry, block_checksum, checksum_file, digest, file_version

# A large file is checked and fingerprinted by a sample: so many blocks, of so many tokens each.
_SAMPLE_BLOCKS = 64
_SAMPLE_BLOCK_TOKENS = 16384


@dataclass(frozen=True)
class TokenFile:
    """An array that lies in a file: token ids, or an array that goes with them. It pickles without its content.

    Two of these are equal, and share one memory map, if they cover the same bytes.

    Attributes:
        count: The number of items.
        offset: The byte at which they start.
        scale: The bytes and the characters of the original text, each over those that the tokens decode to.
        digest: A hash of all the tokens, if that is known already.
        document_starts: None if the file does not record its documents.
        checksums: Only a file in the cache has them.
        hash_all: Whether a fingerprint covers every id, and not only sampled blocks as under `data.reading: 1`.
    """

    path: Path
    dtype: np.dtype
    count: int
    offset: int = 0
    scale: tuple[float, float] = field(default=(1.0, 1.0), compare=False)
    digest: str = field(default="", compare=False)
    document_starts: "DocumentStarts | None" = field(default=None, compare=False)
    checksums: "BlockChecksums | None" = field(default=None, compare=False)
    hash_all: bool = True
    _version: tuple[int, int] = field(init=False)  # Keeps a file that was replaced from getting the old one's map.

    def __post_init__(self) -> None:
        status = self.path.stat()
        object.__setattr__(self, "_version", (status.st_ino, status.st_mtime_ns))

    @classmethod
    def from_cache(cls, entry: CacheEntry, name: str, dtype: np.dtype) -> "TokenFile":
        """A file of a cache entry, which is checked against its checksums as it is read."""
        path = entry.folder / name
        checksums = BlockChecksums(entry, path) if checksum_file(path).exists() else None
        file = cls(path, dtype, path.stat().st_size // dtype.itemsize, checksums=checksums)
        _memory_map(file)  # A mapped file stays readable when the cache is pruned in mid-run.
        return file

    @property
    def array(self) -> np.ndarray:
        return self.read_range(0, self.count)

    def read_range(self, start: int, stop: int) -> np.ndarray:
        array = _memory_map(self)
        if self.checksums:
            self.checksums.verify(array, start, stop)
        return array[start:stop]

    def sample_blocks(self, count: int = _SAMPLE_BLOCKS) -> Iterator[tuple[int, np.ndarray]]:
        """`count` evenly spread blocks with their positions, from the first to the last. Of a small file, all."""
        starts: Sequence[int] = range(0, self.count, _SAMPLE_BLOCK_TOKENS)
        if len(starts) > count:
            last = self.count - _SAMPLE_BLOCK_TOKENS
            starts = [last * i // (count - 1) for i in range(count)]
        for start in starts:
            yield start, self._read_block(start, _SAMPLE_BLOCK_TOKENS)

    def _read_block(self, start: int, size: int) -> np.ndarray:
        """Unlike the memory map, this lets the system read ahead, and keeps no pages."""
        offset = self.offset + start * self.dtype.itemsize
        return np.fromfile(self.path, self.dtype, min(size, self.count - start), offset=offset)

    def hash_of_ids(self) -> str:
        """A hash of all the ids, whatever their dtype. It is cached until the file changes."""

        def build(_: Path) -> dict[str, str]:
            hasher, step = xxh3_128(), 1 << 20
            starts = range(0, self.count, step)
            for start in tqdm(starts, f"Hashing {ascii(self.path.name)}", unit="M tokens", delay=2, leave=False):
                hasher.update(self._read_block(start, step).astype("<u4").data)
            return {"hash": hasher.hexdigest()}

        key = digest(file_version(self.path), self.dtype.str, self.offset, self.count)
        return CacheEntry("hashes", key, build).summary["hash"]

    def check_ids(self, tokens: np.ndarray, start: int, vocab_size: int) -> None:
        """Refuse an id outside the vocabulary among `tokens`, which were read from position `start`."""
        if tokens.max() < vocab_size and (self.dtype.kind == "u" or tokens.min() >= 0):
            return
        index = int(np.flatnonzero((tokens < 0) | (tokens >= vocab_size))[0])
        where = f"{self.path}, position {start + index}: the token id {tokens[index]}"
        if tokens[index] < 0:
            raise UserError(f"{where} is negative. The file is damaged, or was saved in a type that is too narrow.")
        raise UserError(
            f"{where} is beyond the vocabulary of {vocab_size}. "
            "Check that data.tokenizer, data.vocab_size and data.format are those that the file was made with."
        )


@lru_cache(maxsize=128)  # Each map holds a file descriptor, and a corpus may have thousands of shards.
def _memory_map(file: TokenFile) -> np.ndarray:
    if not file.count:
        return np.empty(0, file.dtype)
    try:
        with file.path.open("rb") as stream:
            mapped = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    except FileNotFoundError:
        raise UserError(
            f"{file.path} was deleted while it was in use. Put it back, unless it was part of the cache, "
            "and give the same command again. A run goes on from its last checkpoint."
        ) from None
    if hasattr(mmap, "MADV_RANDOM"):
        mapped.madvise(mmap.MADV_RANDOM)  # Reading ahead would fetch far more than a sample needs.
    return np.frombuffer(mapped, file.dtype, file.count, file.offset)


class BlockChecksums:
    """Checks each block of a cached file the first time that it is read."""

    def __init__(self, entry: CacheEntry, path: Path) -> None:
        self._entry, self._name = entry, path.name
        self._expected = TokenFile.from_cache(entry, checksum_file(path).name, np.dtype("<u8"))
        self._is_verified = bytearray(self._expected.count)

    def verify(self, array: np.ndarray, start: int, stop: int) -> None:
        """Check the blocks that `array[start:stop]` touches. `array` is the whole file."""
        items = CHECKED_BLOCK // array.itemsize
        end = (stop - 1) // items + 1
        block = self._is_verified.find(0, start // items, end)
        while block >= 0:
            if block_checksum(array[block * items : (block + 1) * items].data) != self._expected.array.item(block):
                with suppress(OSError):
                    self._entry.invalidate()
                raise UserError(
                    f"The cache entry {self._entry.folder} is damaged, in `{self._name}` from byte "
                    f"{block * CHECKED_BLOCK:,}. Give the same command again: the data is then tokenized anew, and a "
                    "run goes on from its last checkpoint. If the cache is read-only, set LM_MODULES_CACHE first."
                )
            self._is_verified[block] = 1
            block = self._is_verified.find(0, block, end)


@dataclass(frozen=True)
class DocumentStarts:
    """Where the documents of a token file start.

    Attributes:
        offsets: Positions in the file, in rising order.
        token_size: How far an offset moves for one token: 1, or a token's bytes in a binidx index.
        chosen: The indices of the offsets that start a document, if not all do.
    """

    offsets: TokenFile
    token_size: int = 1
    chosen: TokenFile | None = None

    def between(self, start: int, stop: int) -> np.ndarray:
        """The positions of documents' first tokens, after `start` and before `stop`."""
        offsets = self.offsets.array
        # np.searchsorted would copy the whole array, since that of a binidx index is not aligned.
        low = bisect_right(offsets, start * self.token_size)
        high = bisect_left(offsets, stop * self.token_size)
        if self.chosen is None:
            return offsets[low:high] // self.token_size
        chosen = self.chosen.array
        return offsets[chosen[bisect_left(chosen, low) : bisect_left(chosen, high)]] // self.token_size


class TokenStream:
    """The tokens from `start` to `stop` of several files laid end to end. Ids are checked as they are read."""

    def __init__(self, files: Sequence[TokenFile], vocab_size: int, start: int = 0, stop: int | None = None) -> None:
        self.files, self.vocab_size = files, vocab_size
        self._file_starts = [0, *accumulate(file.count for file in files)]
        self._start = start
        self._stop = self._file_starts[-1] if stop is None else stop

    def __len__(self) -> int:
        return self._stop - self._start

    def part(self, start: int, stop: int) -> "TokenStream":
        return TokenStream(self.files, self.vocab_size, self._start + start, self._start + stop)

    def runs(self, start: int, stop: int) -> Iterator[tuple[TokenFile, np.ndarray]]:
        """The tokens of a range, file by file."""
        start, stop = self._start + start, min(self._start + stop, self._stop)
        while start < stop:
            index = bisect_right(self._file_starts, start) - 1
            file, first = self.files[index], start - self._file_starts[index]
            tokens = file.read_range(first, first + stop - start)
            file.check_ids(tokens, first, self.vocab_size)
            yield file, tokens
            start += len(tokens)

    def read_range(self, start: int, stop: int) -> np.ndarray:
        runs = [tokens for _, tokens in self.runs(start, stop)]
        if len(runs) == 1:
            return runs[0]
        return np.concatenate(runs, dtype=np.int64, casting="unsafe")

    def document_starts(self, start: int, stop: int) -> np.ndarray:
        """The positions of documents' first tokens, after `start` and before `stop`. Each file starts a document."""
        start, stop = self._start + start, min(self._start + stop, self._stop)
        found = [np.empty(0, np.int64)]
        for index in range(bisect_right(self._file_starts, start) - 1, bisect_left(self._file_starts, stop)):
            file, first = self.files[index], self._file_starts[index]
            if first > start:
                found.append(np.array([first]))
            if file.document_starts:
                found.append(first + file.document_starts.between(start - first, min(stop - first, file.count)))
        return np.unique(np.concatenate(found)) - self._start

    def fingerprint(self) -> str:
        """A hash of the range and of each file's ids. On the way, sampled blocks are checked against the vocabulary."""
        hasher = hashlib.sha256(f"{self._start} {self._stop}".encode())
        for file in self.files:
            hasher.update(f" {file.count} {file.digest}".encode())
            if file.digest:
                continue
            blocks = max(3, _SAMPLE_BLOCKS // len(self.files))
            for start, tokens in file.sample_blocks(blocks):
                file.check_ids(tokens, start, self.vocab_size)
                hasher.update(tokens.astype("<u4").tobytes())
            if file.hash_all and file.count > blocks * _SAMPLE_BLOCK_TOKENS:
                hasher.update(file.hash_of_ids().encode())
        return hasher.hexdigest()
