"""Sources to blocks of tokens, streaming. The tokenizer's threads work while this one reads and writes."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from itertools import chain, groupby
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
from .workers import encoding_processes

_CHARS_PER_CORE = 1 << 19  # In one batch for the library's own threads, whose results take much memory.
_CHARS_PER_PROCESS = 1 << 22  # Processes are slower with batches as small as that.
_PROCESSES_FROM = 32 << 20  # Bytes. Less is done before the processes have started.
_MOST_PROCESSES = 8  # One reader cannot feed many more.
Item = tuple[list[str], Any]  # Texts to encode, and a plan of what to do with their tokens.


class Block(NamedTuple):
    tokens: np.ndarray
    ends: Sequence[int]  # Of the documents or examples that end in this block, from its start.
    scored: np.ndarray | None = None
    answers: Sequence[int] = ()


class Encoder:
    """Counts, as it goes, the bytes and characters of the text that is scored, and the records left out."""

    def __init__(self, tokenizer: Tokenizer, fields: Fields, advance: Callable[[int], Any]) -> None:
        self.tokenizer, self.fields, self.advance = tokenizer, fields, advance
        self.bytes = self.chars = self.left_out = 0

    def documents(self, sources: Sequence[Source], close_last: bool) -> Iterator[Block]:
        """A record is a document, and so is a text file. Without `close_last`, no end token follows a last file."""
        unaltered = isinstance(self.tokenizer, ByteTokenizer)
        done = 0
        for as_bytes, run in groupby(sources, lambda source: unaltered and source.format == "text"):
            group = list(run)
            numbered, done = enumerate(group, done + 1), done + len(group)
            if as_bytes:
                yield from self._bytes(group)
                continue
            items = (
                self._text(source, close_last or n < len(sources)) if source.format == "text" else self._records(source)
                for n, source in numbered
            )
            yield from self._encode(group, chain.from_iterable(items), self._join)

    def examples(self, sources: Sequence[Source]) -> Iterator[Block]:
        chat = Chat(self.tokenizer)
        return self._encode(
            sources, chain.from_iterable(self._examples(source, chat) for source in sources), self._mark
        )

    def _bytes(self, sources: Sequence[Source]) -> Iterator[Block]:
        for source in sources:
            for block in source.blocks(self.advance):
                self.bytes += len(block)
                yield Block(np.frombuffer(block, np.uint8), [])
            yield Block(flatten([]), [0])

    def _count(self, text: str, source: Source, line: int) -> None:
        self.bytes += len(text) if text.isascii() else len(_utf8(text, source, line))
        self.chars += len(text)

    def _text(self, source: Source, close: bool) -> Iterator[Item]:
        yield [""], (self.tokenizer.start_ids, 0, None)
        for text, chars, tokens in cut(source.text(self.advance), self.tokenizer):
            self._count(text[chars:], source, 0)
            yield [text], ([], tokens, None)
        yield [""], ([], 0, self.tokenizer.end_ids if close and self.tokenizer.eos_id is not None else [])

    def _records(self, source: Source) -> Iterator[Item]:
        start, end = self.tokenizer.start_ids, self.tokenizer.end_ids
        for line, text in self.fields.documents(source, self.advance):
            self._count(text, source, line)
            if not text:
                self.left_out += 1
            elif len(text) <= 2 * SIZE:
                yield [text], (start, 0, end)
            else:
                yield [""], (start, 0, None)
                yield from (([piece], ([], tokens, None)) for piece, _, tokens in cut([text], self.tokenizer))
                yield [""], ([], 0, end)

    def _join(self, plans: list[tuple[list[int], int, list[int] | None]], runs: Sequence[Any]) -> Block:
        """A plan has the ids to put first, the number to drop, and the ids that end the document, if it ends here."""
        parts: list[Any] = []
        ends, count = [], 0
        for (start, repeated, end), run in zip(plans, runs, strict=True):
            parts += (start, run[repeated:] if repeated else run)
            count += len(start) + len(run) - repeated
            if end is not None:
                parts.append(end)
                count += len(end)
                ends.append(count)
        return Block(flatten(parts), ends)

    def _examples(self, source: Source, chat: Chat) -> Iterator[Item]:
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
        self, sources: Sequence[Source], items: Iterable[Item], finish: Callable[[list[Any], Any], Block]
    ) -> Iterator[Block]:
        pending: deque[tuple[list[Any], Future[Any]]] = deque()
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        size = sum(path.stat().st_size for path in {source.path for source in sources})
        forks = self.tokenizer.holds_gil and size >= _PROCESSES_FROM and hasattr(os, "fork")
        processes = min(cores, _MOST_PROCESSES) if forks else 1
        try:
            with ExitStack() as stack:
                encode: Any = self.tokenizer.encode_batch
                limit = min(cores, 32) * _CHARS_PER_CORE
                if processes > 1:
                    encode = stack.enter_context(encoding_processes(self.tokenizer, processes))
                    limit = _CHARS_PER_PROCESS
                pool = stack.enter_context(ThreadPoolExecutor(processes))
                for texts, plans in _batches(items, limit):
                    pending.append((plans, pool.submit(encode, texts)))
                    if len(pending) > 2 * processes:
                        plans, runs = pending.popleft()
                        yield finish(plans, runs.result())
                for plans, runs in pending:
                    yield finish(plans, runs.result())
        except UnknownCharacter as error:
            raise UnknownCharacter(error.character, _find(error.character, sources)) from None


def _batches(items: Iterable[Item], limit: int) -> Iterator[tuple[list[str], list[Any]]]:
    texts, plans, size = [], [], 0
    for more, plan in items:
        texts += more
        plans.append(plan)
        size += sum(map(len, more)) + 32
        if size >= limit:
            yield texts, plans
            texts, plans, size = [], [], 0
    if texts:
        yield texts, plans


def _utf8(text: str, source: Source, line: int) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise UserError(
            f"{place(source, line)}: {ascii(text[error.start])} is half of a character, such as a cut emoji. Remove it."
        ) from None


def _find(character: str, sources: Sequence[Source]) -> str:
    """Where a character first stands. In Parquet, or written as an escape, it is not found."""
    for source in sources:
        line = 1
        for block in source.text() if source.format != "parquet" else ():
            if character in block:
                return place(source, line + block.count("\n", 0, block.index(character))) + ","
            line += block.count("\n")
    return str(sources[0]) + (", or a later file," if len(sources) > 1 else "")
