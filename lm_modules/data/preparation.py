"""Tokenize sources once, into the cache."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from .cache import cached, content_hash, digest
from .chat import Chat
from .encoding import Block, Encoder
from .fields import Fields
from .formats import Source
from .stream import TokenFile
from .vocabularies.base import Tokenizer
from .vocabularies.simple import ByteTokenizer, code_points


@dataclass
class Prepared:
    """A folder of flat arrays: `tokens` and `ends`, and for examples also `scored` and `answers`."""

    folder: Path
    summary: dict[str, Any]

    @property
    def tokens(self) -> TokenFile:
        dtype, count, scale, hashed = (self.summary[key] for key in ("dtype", "tokens", "scale", "digest"))
        return TokenFile(self.folder / "tokens", np.dtype(dtype), count, scale=tuple(scale), digest=hashed)

    def array(self, name: str, dtype: str) -> TokenFile:
        return TokenFile(
            self.folder / name, np.dtype(dtype), (self.folder / name).stat().st_size // np.dtype(dtype).itemsize
        )


def prepare_cached(sources: Sequence[Source], fields: Fields, tokenizer: Tokenizer, answers: bool) -> Prepared:
    dtype = np.dtype("u1" if tokenizer.vocab_size <= 1 << 8 else "<u2" if tokenizer.vocab_size <= 1 << 16 else "<i4")

    def build(folder: Path) -> dict[str, Any]:
        with progress(sources, "Tokenizing") as bar:
            encoder = Encoder(tokenizer, fields, bar.update)
            blocks = encoder.examples(sources) if answers else encoder.documents(sources, close_last=False)
            return write_blocks(folder, blocks, dtype, encoder)

    return Prepared(*cached("tokens", digest(_content(sources, fields), tokenizer.record()), build))


def write_blocks(folder: Path, blocks: Iterable[Block], dtype: np.dtype, encoder: Encoder) -> dict[str, Any]:
    """Write the arrays of `Prepared`, and return its summary."""
    hashers = {name: hashlib.sha256() for name in ("tokens", "scored")}
    count = documents = 0
    spelled = np.zeros(2, np.int64)
    with ExitStack() as stack:
        files = {
            name: stack.enter_context((folder / name).open("wb")) for name in ("tokens", "ends", "scored", "answers")
        }
        for block in blocks:
            arrays = {"tokens": block.tokens.astype(dtype), "ends": count + np.array(block.ends, "<i8")}
            if block.scored is not None:
                arrays |= {"scored": block.scored, "answers": np.array(block.answers, "<i8")}
            for name, array in arrays.items():
                files[name].write(array.data)
                if name in hashers:
                    hashers[name].update(array.data)
            spelled += encoder.tokenizer.measure(block.tokens if block.scored is None else block.tokens[block.scored])
            count, documents = count + len(block.tokens), documents + len(block.ends)
    chars = encoder.bytes if isinstance(encoder.tokenizer, ByteTokenizer) else encoder.chars
    return {
        "dtype": dtype.str,
        "tokens": count,
        "documents": documents,
        "bytes": encoder.bytes,
        "left_out": encoder.left_out,
        "scale": (np.array([encoder.bytes, chars]) / np.maximum(spelled, 1)).tolist(),
        "digest": digest(*(hasher.hexdigest() for hasher in hashers.values())),
    }


def characters(sources: Sequence[Source], fields: Fields, answers: bool) -> str:
    """Every character of the sources, in code-point order, as RWKV-LM and nanoGPT number them."""

    def texts(source: Source, advance: Any) -> Iterator[str]:
        if source.format == "text":
            yield from source.text(advance)
            return
        yield "\n"  # A blank line ends each record.
        if answers:
            yield from (part.text for _, parts in fields.examples(source, advance, Chat(None)) for part in parts)
        else:
            yield from (text for _, text in fields.documents(source, advance))

    def build(_: Path) -> dict[str, Any]:
        seen = np.zeros(0x110000, bool)
        with progress(sources, "Listing characters") as bar:
            for source in sources:
                for text in texts(source, bar.update):
                    seen[code_points(text)] = True
        seen[0xD800:0xE000] = False  # Tokenizing refuses halves of characters, and knows their line.
        return {"chars": "".join(map(chr, np.flatnonzero(seen)))}

    return cached("characters", _content(sources, fields), build)[1]["chars"]


def progress(sources: Sequence[Source], title: str) -> tqdm:
    """A bar over the bytes on disk, which appears only if the work takes a while."""
    total = sum(path.stat().st_size for path in {source.path for source in sources})
    return tqdm(desc=title, total=total, unit="B", unit_scale=True, delay=2, leave=False)


def _content(sources: Sequence[Source], fields: Fields) -> str:
    hashes = {path: content_hash(path) for path in {source.path for source in sources}}
    return digest([(hashes[s.path], s.member, s.format, s.encoding) for s in sources], asdict(fields))
