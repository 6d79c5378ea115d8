"""Sources to blocks of tokens, streaming. The tokenizer's threads work while this one reads and writes."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..errors import UserError
from .chat import Chat, Segment
from .fields import Fields
from .formats import Source
from .pieces import CONTEXT, SIZE, cut
from .records import place
from .vocabularies.base import Tokenizer, flatten
from .vocabularies.simple import ByteTokenizer, UnknownCharacter

_BATCH = 1 << 20  # Characters.


class Block(NamedTuple):
    tokens: np.ndarray
    ends: Sequence[int]  # Of the documents or examples that end in this block, from its start.
    scored: np.ndarray | None = None
    answers: Sequence[int] = ()


@dataclass
class Batch:
    texts: list[str] = field(default_factory=list)
    plans: list[Any] = field(default_factory=list)  # What to do with the tokens of the texts.
    size: int = 0


class Encoder:
    """Counts, as it goes, the bytes and characters of the text that is scored, and the records left out."""

    def __init__(self, tokenizer: Tokenizer, fields: Fields, advance: Callable[[int], Any]) -> None:
        self.tokenizer, self.fields, self.advance = tokenizer, fields, advance
        self.bytes = self.chars = self.left_out = 0

    def documents(self, sources: Sequence[Source], close_last: bool) -> Iterator[Block]:
        """A record is a document, and so is a text file. Without `close_last`, no end token follows a last file."""
        for i, source in enumerate(sources):
            if source.format != "text":
                yield from self._encode(source, self._records(source), self._join)
            elif isinstance(self.tokenizer, ByteTokenizer):
                for block in source.blocks(self.advance):
                    self.bytes += len(block)
                    yield Block(np.frombuffer(block, np.uint8), [])
                yield Block(flatten([]), [0])
            else:
                closed = self.tokenizer.eos_id is not None and (close_last or i < len(sources) - 1)
                yield Block(flatten([self.tokenizer.start_ids]), [])
                yield from self._encode(source, self._text(source), self._join)
                yield Block(flatten([self.tokenizer.end_ids] if closed else []), [int(closed)])

    def examples(self, sources: Sequence[Source]) -> Iterator[Block]:
        chat = Chat(self.tokenizer)
        for source in sources:
            yield from self._encode(source, self._examples(source, chat), self._mark)

    def _count(self, text: str, source: Source, line: int) -> None:
        self.bytes += len(text) if text.isascii() else len(_utf8(text, source, line))
        self.chars += len(text)

    def _text(self, source: Source) -> Iterator[tuple[list[str], Any]]:
        for text, chars, tokens in cut(source.text(self.advance), self.tokenizer):
            self._count(text[chars:], source, 0)
            yield [text], (tokens, False, False)

    def _records(self, source: Source) -> Iterator[tuple[list[str], Any]]:
        for line, text in self.fields.documents(source, self.advance):
            self._count(text, source, line)
            if not text:
                self.left_out += 1
            elif len(text) <= 2 * SIZE:
                yield [text], (0, True, True)
            else:
                pieces = list(cut([text], self.tokenizer))
                for i, (piece, _, tokens) in enumerate(pieces):
                    yield [piece], (tokens, i == 0, i == len(pieces) - 1)

    def _join(self, plans: list[Any], runs: Sequence[Any]) -> Block:
        start_ids, end_ids = self.tokenizer.start_ids, self.tokenizer.end_ids if any(p[2] for p in plans) else []
        parts, ends, count = [], [], 0
        for (repeated, first, last), run in zip(plans, runs, strict=True):
            if first and start_ids:
                parts.append(start_ids)
                count += len(start_ids)
            if repeated:
                run = run[repeated:]
            parts.append(run)
            count += len(run)
            if last:
                parts.append(end_ids)
                count += len(end_ids)
                ends.append(count)
        return Block(flatten(parts), ends)

    def _examples(self, source: Source, chat: Chat) -> Iterator[tuple[list[str], Any]]:
        """Three texts a segment: its context, both together, and itself."""
        for line, segments in self.fields.examples(source, self.advance, chat):
            if not segments:
                self.left_out += 1
                continue
            texts, context = [], ""
            for segment in segments:
                _utf8(segment.text, source, line)
                if segment.scored:
                    self._count(segment.text, source, line)
                texts += [context, context + segment.text, segment.text if context else ""]
                context = "" if segment.close and self.tokenizer.eos_id is not None else segment.text[-CONTEXT:]
            yield texts, segments

    def _mark(self, plans: list[list[Segment]], runs: Sequence[Any]) -> Block:
        tokenizer, remaining = self.tokenizer, (list(run) if isinstance(run, list) else run.tolist() for run in runs)
        tokens, scored, ends, answers = [], [], [], []
        for segments in plans:
            ids: list[int] = []
            flags: list[bool] = []
            for segment in segments:
                context, joined, alone = next(remaining), next(remaining), next(remaining)
                # If a token would straddle the boundary, split it: generation starts from the prompt's own tokens.
                run = joined[len(context) :] if joined[: len(context)] == context else alone
                run += tokenizer.end_ids if segment.close else []
                ids += run
                flags += [segment.scored] * len(run)
            start = [] if ids[: len(tokenizer.start_ids)] == tokenizer.start_ids else tokenizer.start_ids
            if not start and flags[0]:  # Nothing could predict the first token of an answer to an empty prompt.
                start = tokenizer.end_ids
            tokens += start + ids
            scored += [False] * len(start) + flags
            ends.append(len(tokens))
            answers.append(len(start) + flags.index(True))
        return Block(flatten([tokens]), ends, np.array(scored), answers)

    def _encode(
        self, source: Source, items: Iterable[tuple[list[str], Any]], finish: Callable[[list[Any], Any], Block]
    ) -> Iterator[Block]:
        pending: deque[tuple[list[Any], Future[Any]]] = deque()
        try:
            with ThreadPoolExecutor(1) as pool:
                for batch in _batches(items):
                    pending.append((batch.plans, pool.submit(self.tokenizer.encode_batch, batch.texts)))
                    if len(pending) > 2:
                        plans, runs = pending.popleft()
                        yield finish(plans, runs.result())
                for plans, runs in pending:
                    yield finish(plans, runs.result())
        except UnknownCharacter as error:
            raise UnknownCharacter(error.character, _find(error.character, source)) from None


def _batches(items: Iterable[tuple[list[str], Any]]) -> Iterator[Batch]:
    batch = Batch()
    for texts, plan in items:
        batch.texts += texts
        batch.plans.append(plan)
        batch.size += sum(map(len, texts)) + 32
        if batch.size >= _BATCH:
            yield batch
            batch = Batch()
    if batch.texts:
        yield batch


def _utf8(text: str, source: Source, line: int) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise UserError(
            f"{place(source, line)}: {ascii(text[error.start])} is half of a character, such as a cut emoji. Remove it."
        ) from None


def _find(character: str, source: Source) -> str:
    line = 1
    for block in source.text() if source.format != "parquet" else ():
        if character in block:
            return place(source, line + block.count("\n", 0, block.index(character))) + ","
        line += block.count("\n")
    return str(source)
