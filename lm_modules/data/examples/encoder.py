"""Sources to blocks of tokens, streaming. The tokenizer's threads work while this one reads and writes."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from itertools import chain, groupby
from typing import Any, NamedTuple

import numpy as np

from ...errors import UserError
from ..files.formats import Source
from ..files.records import place
from ..tokenizers.pieces import SIZE, cut
from ..tokenizers.simple import ByteTokenizer, UnknownCharacter
from ..tokenizers.tokenizer import ESCAPE, Tokenizer, as_list, flatten, verbatim
from ..tokenizers.training import END
from ..tokenizers.workers import encoding_processes
from .chat import Turn
from .fields import Fields
from .marking import Example, aligned, examples_of, texts_of
from .reader import Reader

READING = 1  # In the cache's keys. Raise it when the same files would give other tokens.
_CHARS_PER_CORE = 1 << 19  # In one batch for the library's own threads, whose results take much memory.
_CHARS_PER_PROCESS = 1 << 22  # Processes are slower with batches as small as that.
_PROCESSES_FROM = 32 << 20  # Bytes. Less is done before the processes have started.
_MOST_PROCESSES = 8  # One reader cannot feed many more.
Item = tuple[list[str], Any]  # Texts to encode, and a plan of what to do with their tokens.


class Block(NamedTuple):
    tokens: np.ndarray
    ends: Sequence[int]  # Of the documents or examples that end in this block, from its start.
    scored: np.ndarray | None = None
    answers: Sequence[int] = ()  # Where each example's first answer starts in it. 0 for a document.
    joined: Sequence[bool] = ()  # Whether each example comes from the same record as the one before.


class Encoder:
    """Counts, as it goes, the bytes and characters of the text that is scored, and the records left out."""

    def __init__(self, tokenizer: Tokenizer, fields: Fields, advance: Callable[[int], Any]) -> None:
        self.tokenizer, self.fields, self.advance = tokenizer, fields, advance
        self.bytes = self.chars = self.left_out = 0
        self._reader = Reader(fields, tokenizer, advance)
        self._split = 0  # The chats that became several examples.

    @property
    def notes(self) -> list[str]:
        """How the records so far were read, for the summary."""
        split = [f"{self._split:,} chats split into an example for each answer"] if self._split else []
        return self._reader.notes + split

    @property
    def warnings(self) -> list[str]:
        return self._reader.warnings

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
        """With `pairs`, example 2i is the chosen answer and 2i + 1 the rejected."""
        return self._encode(sources, chain.from_iterable(map(self._examples, sources)), self._mark, marked=True)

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
        start = True
        for text, chars, tokens in cut(source.text(self.advance), self.tokenizer):
            self._count(text[chars:], source, 0)
            yield [text], (start, tokens, None)
            start = False
        yield [""], (start, 0, self.tokenizer.end_ids if close and self.tokenizer.eos_id is not None else [])

    def _records(self, source: Source) -> Iterator[Item]:
        end, last = self.tokenizer.end_ids, self.tokenizer.template_tokens.get("eos_token")
        for line, text in self._reader.documents(source):
            self._count(text, source, line)
            if not text:
                self.left_out += 1
                continue
            ended = last and text.endswith(last) and self.tokenizer.encode(last) == end
            if len(text) <= 2 * SIZE:
                yield [text], (True, 0, [] if ended else end)
            else:
                pieces = enumerate(cut([text], self.tokenizer))
                yield from (([piece], (i == 0, tokens, None)) for i, (piece, _, tokens) in pieces)
                yield [""], (False, 0, [] if ended else end)

    def _join(self, plans: list[tuple[bool, int, list[int] | None]], runs: Sequence[Any]) -> Block:
        """A plan says whether a document starts here, how many ids to drop, and which end it, if it ends here."""
        parts: list[Any] = []
        ends, count, start = [], 0, self.tokenizer.start_ids
        for (starts, repeated, end), run in zip(plans, runs, strict=True):
            if starts and start:
                run = self.tokenizer.started(as_list(run))
            parts.append(run[repeated:] if repeated else run)
            count += len(run) - repeated
            if end is not None:
                parts.append(end)
                count += len(end)
                ends.append(count)
        return Block(flatten(parts), ends)

    def _examples(self, source: Source) -> Iterator[Item]:
        for line, sides in self._reader.examples(source):
            if not sides:
                self.left_out += 1
            elif isinstance(sides, str):
                self._count(sides, source, line)
                yield [verbatim(sides)], None
            else:
                for turn in chain.from_iterable(sides):
                    _utf8(turn.prompt, source, line)
                    self._count(_unmarked(turn.answer, self.tokenizer), source, line)
                texts = [text for turns in sides for text in texts_of(turns, self.tokenizer)]
                yield texts, (sides, place(source, line))

    def _mark(self, plans: list[tuple[list[list[Turn]], str] | None], runs: Sequence[Any]) -> Block:
        tokenizer, remaining = self.tokenizer, map(as_list, runs)
        tokens, scored, ends, answers, joined = [], [], [], [], []
        for plan in plans:
            if plan is None:
                ids = tokenizer.started(next(remaining))
                ids += [] if ids[1:][-1:] == [tokenizer.eos_id] else tokenizer.end_ids
                examples = [Example(ids, [True] * len(ids))]
            else:
                examples = self._of_record(*plan, remaining)
            for i, example in enumerate(examples):
                tokens += example.ids
                scored += example.scored
                ends.append(len(tokens))
                answers.append(example.scored.index(True))
                joined.append(i > 0)
        return Block(flatten([tokens]), ends, np.array(scored, bool), answers, joined)

    def _of_record(self, sides: list[list[Turn]], where: str, runs: Iterator[list[int]]) -> list[Example]:
        found = [examples_of(turns, runs, self.tokenizer, whole=self.fields.pairs) for turns in sides]
        if not all(found):
            self.left_out += 1
            return []
        if not self.fields.pairs:
            self._split += len(found[0]) > 1
            return found[0]
        if max(map(len, found)) > 1:
            raise UserError(
                f"{where}: a side of this pair has several answers, and the chat template rewrites the earlier ones, "
                "so they make no single example. Let the two sides differ in their last message only."
            )
        return aligned(found[0][0], found[1][0])

    def _encode(
        self,
        sources: Sequence[Source],
        items: Iterable[Item],
        finish: Callable[[list[Any], Any], Block],
        marked: bool = False,
    ) -> Iterator[Block]:
        pending: deque[tuple[list[Any], Future[Any]]] = deque()
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        size = sum(path.stat().st_size for path in {source.path for source in sources})
        forks = not marked and self.tokenizer.holds_gil and size >= _PROCESSES_FROM and hasattr(os, "fork")
        processes = min(cores, _MOST_PROCESSES) if forks else 1
        try:
            with ExitStack() as stack:
                encode: Any = self.tokenizer.encode_marked if marked else self.tokenizer.encode_batch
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


def texts(sources: Sequence[Source], fields: Fields, advance: Callable[[int], Any]) -> Iterator[list[str]]:
    """The text that a new tokenizer will meet: a list for each record, or for each block of a text file."""
    stand_in = ByteTokenizer().with_tokens([END]).with_chat(template=fields.template(), end_token=END)
    reader = Reader(fields, stand_in, advance)
    for source in sources:
        if source.format == "text":
            yield from ([block] for block in source.text(advance))
            continue
        for _, sides in reader.examples(source) if fields.has_answers(source) else reader.documents(source):
            if isinstance(sides, str):
                yield [sides, "\n"]  # A blank line ends a record where there is no end token.
            else:
                marked = chain.from_iterable(list(texts_of(turns, stand_in))[1::2] for turns in sides)
                yield [*(part for text in marked for part in stand_in.cut_marked(text)[::2]), "\n"]


def _unmarked(text: str, tokenizer: Tokenizer) -> str:
    return "".join(tokenizer.cut_marked(text)) if ESCAPE in text else text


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
    """Where a character first stands. In a table, or written as an escape, it is not found."""
    for source in sources:
        line = 1
        for block in source.text() if not source.is_table else ():
            if character in block:
                return place(source, line + block.count("\n", 0, block.index(character))) + ","
            line += block.count("\n")
    return str(sources[0]) + (", or a later file," if len(sources) > 1 else "")
