"""Tokenize whole files as a stream of blocks. The tokenizer works on another thread while this one reads and writes."""

import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate, chain, groupby, islice, starmap
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ...errors import UserError
from ..files.records import place
from ..files.source import Source, progress_bar
from ..tokenizers.builtin import ByteTokenizer, UnknownCharacter
from ..tokenizers.huggingface import END_OF_TEXT
from ..tokenizers.tokenizer import Tokenizer, as_list, flatten, verbatim
from .chat import Turn, unescaped
from .loss_mask import PromptChunker, TokenizedExample, align_pair, mask_turns
from .prompts import PromptReader
from .reader import ExampleReader, RecordText, holdout_key
from .settings import RecordSettings
from .values import as_json

_BATCH_CHARS_PER_CORE = 1 << 19  # The library's threads share a batch, and its results take much memory.
_BLOCK_TOKENS = 1 << 19  # Examples are gathered until they have so many.
CHUNK_CHARS = 1 << 13  # Longer chunks slow `tokenizers` down, and shorter ones spend too much on checking the cuts.
_OVERLAP = 96  # The characters that a chunk repeats from the one before. A cut is checked this far to each side.
_LONGEST_CHUNK = 1 << 20
_BETWEEN_WORDS = re.compile(r"(?<=\S)\s")

Tag = TypeVar("Tag")  # Travels through the tokenizer beside a text, and says what to do with its ids.


class TokenBlock(NamedTuple):
    """Some consecutive tokens of a corpus. The fields from `loss_mask` on are only for examples with answers."""

    tokens: np.ndarray
    ends: Sequence[int]  # Of the documents or examples that end in this block, counted from its start.
    keys: Sequence[int]  # For each of those, its record's holdout key. It is 0 for a text file.
    loss_mask: np.ndarray | None = None
    answer_starts: Sequence[int] = ()  # Where the first answer starts within each example. It is 0 for a document.
    same_record: Sequence[bool] = ()  # Whether each example comes from the same record as the one before.
    records: Sequence[bytes] = ()  # For each prompt, its record as JSON.


class _DocumentChunk(NamedTuple):
    """The tag of a text that is a document, or a part of one."""

    is_first: bool
    overlap: int = 0  # How many of its first ids the previous chunk has too.
    ending: list[int] | None = None  # If the document ends here, the ids to append, such as EOS.
    key: int = 0


class CorpusEncoder:
    """Tokenizes files of documents, of examples with answers, or of prompts.

    Attributes:
        bytes, chars: The size so far of the text that the loss counts.
        left_out: How many records so far gave nothing to train on.
    """

    def __init__(self, tokenizer: Tokenizer, settings: RecordSettings) -> None:
        self.tokenizer, self._settings = tokenizer, settings
        self.bytes = self.chars = self.left_out = 0
        self.reader: Any = (PromptReader if settings.prompts else ExampleReader)(settings, tokenizer)
        self._chunker = PromptChunker(tokenizer)
        self._split_chats = self._equal_pairs = 0

    @property
    def notes(self) -> list[str]:
        """Phrases for the summary, on how the records were read."""
        notes = self.reader.notes
        if self._split_chats:
            notes.append(f"{self._split_chats:,} chats split into an example for each answer")
        if self._equal_pairs:
            notes.append(f"{self._equal_pairs:,} pairs with equal sides left out")
        return notes

    def documents(self, sources: Sequence[Source], close_last: bool) -> Iterator[TokenBlock]:
        """Each record is a document, and so is each text file. A last text file gets EOS only with `close_last`."""
        takes_bytes = isinstance(self.tokenizer, ByteTokenizer)

        def chunks_of(source: Source) -> Iterator[tuple[str, _DocumentChunk]]:
            if source.format != "text":
                return self._record_chunks(source)
            return self._text_chunks(source, add_eos=close_last or source is not sources[-1])

        for as_bytes, neighbours in groupby(sources, lambda source: takes_bytes and source.format == "text"):
            if as_bytes:
                yield from chain.from_iterable(map(self._byte_blocks, neighbours))
            else:
                chunks = chain.from_iterable(map(chunks_of, neighbours))
                yield from starmap(self._block_of_chunks, _encode(self.tokenizer.encode_batch, chunks, sources))

    def _byte_blocks(self, source: Source) -> Iterator[TokenBlock]:
        for block in source.blocks():
            self.bytes += len(block)
            yield TokenBlock(np.frombuffer(block, np.uint8), ends=[], keys=[])
        yield TokenBlock(flatten([]), ends=[0], keys=[0])

    def _text_chunks(self, source: Source, add_eos: bool) -> Iterator[tuple[str, _DocumentChunk]]:
        is_first = True
        for text, overlap_chars, overlap_ids in split_text(source.text(), self.tokenizer):
            self._count(text[overlap_chars:], source, 0)
            yield text, _DocumentChunk(is_first, overlap_ids)
            is_first = False
        ending = self.tokenizer.end_ids if add_eos and self.tokenizer.eos_id is not None else []
        yield "", _DocumentChunk(is_first, ending=ending)

    def _record_chunks(self, source: Source) -> Iterator[tuple[str, _DocumentChunk]]:
        eos_text = self.tokenizer.template_tokens.get("eos_token")
        for line, text in self.reader.documents(source):
            if not text:
                self.left_out += 1
                continue
            self._count(text, source, line)
            ending = self.tokenizer.end_ids
            if eos_text and text.endswith(eos_text) and self.tokenizer.encode(eos_text) == ending:
                ending = []
            if len(text) <= 2 * CHUNK_CHARS:
                yield text, _DocumentChunk(True, 0, ending, holdout_key(text))
                continue
            for i, (chunk, _, overlap_ids) in enumerate(split_text([text], self.tokenizer)):
                yield chunk, _DocumentChunk(i == 0, overlap_ids)
            yield "", _DocumentChunk(False, 0, ending, holdout_key(text))

    def _block_of_chunks(self, chunks: list[_DocumentChunk], encoded: Sequence[Any]) -> TokenBlock:
        parts: list[Any] = []
        ends, keys, length = [], [], 0
        has_bos = bool(self.tokenizer.start_ids)
        for chunk, ids in zip(chunks, encoded, strict=True):
            if chunk.is_first and has_bos:
                ids = self.tokenizer.with_bos(as_list(ids))
            if chunk.overlap:
                ids = ids[chunk.overlap :]
            parts.append(ids)
            length += len(ids)
            if chunk.ending is not None:
                parts.append(chunk.ending)
                length += len(chunk.ending)
                ends.append(length)
                keys.append(chunk.key)
        return TokenBlock(flatten(parts), ends, keys)

    def examples(self, sources: Sequence[Source]) -> Iterator[TokenBlock]:
        """Examples with their loss masks. With `pairs`, example 2i is a chosen answer and 2i + 1 the rejected one."""
        texts = chain.from_iterable(map(self._example_texts, sources))
        batches = _encode(self.tokenizer.encode_marked, texts, sources)
        tagged = chain.from_iterable(zip(tags, encoded, strict=True) for tags, encoded in batches)
        examples, keys, same_record, length = [], [], [], 0
        for (record, where), first_ids in tagged:
            # A record has several texts, and takes the ids of the others from the same stream.
            encoded = map(as_list, chain([first_ids], (ids for _, ids in tagged)))
            for i, example in enumerate(self._tokenized(record, where, encoded)):
                examples.append(example)
                keys.append(record.holdout_key)
                same_record.append(i > 0)
                length += len(example.ids)
                if length >= _BLOCK_TOKENS:
                    yield _block_of_examples(examples, keys, same_record)
                    examples, keys, same_record, length = [], [], [], 0
        if examples:
            yield _block_of_examples(examples, keys, same_record)

    def prompts(self, sources: Sequence[Source]) -> Iterator[TokenBlock]:
        """Each prompt as an example. One token, which no loss reads, holds the place of its answer."""
        texts = chain.from_iterable(starmap(self._prompt_texts, enumerate(sources)))
        for tags, encoded in _encode(self.tokenizer.encode_marked, texts, sources):
            examples = []
            for ids in map(self.tokenizer.with_bos, map(as_list, encoded)):
                ids = ids or self.tokenizer.end_ids  # A tokenizer may drop white space.
                placeholder = ids[-1] if self.tokenizer.eos_id is None else self.tokenizer.eos_id
                examples.append(TokenizedExample([*ids, placeholder], [False] * len(ids) + [True]))
            keys, records = zip(*tags, strict=True)
            yield _block_of_examples(examples, list(keys), [False] * len(keys))._replace(records=records)

    def _prompt_texts(self, index: int, source: Source) -> Iterator[tuple[str, tuple[int, bytes]]]:
        for line, prompt in self.reader.prompts(source):
            if prompt is None:
                self.left_out += 1
                continue
            self._count(prompt.marked, source, line)
            yield prompt.marked, (prompt.holdout_key, prompt.stored(index, line))

    def _example_texts(self, source: Source) -> Iterator[tuple[str, tuple[RecordText, str]]]:
        """The texts to tokenize, each tagged with its record and that record's place."""
        for line, record in self.reader.examples(source, self._chunker.chunk):
            tag = record, place(source, line)
            if record.document:
                self._count(record.document, source, line)
                yield verbatim(record.document), tag
            elif not record.sides:
                self.left_out += 1
            for turn in chain.from_iterable(record.sides):
                self._count(unescaped(turn.rest.answer, self.tokenizer), source, line)
                for text in turn.texts():
                    _utf8_length(text, source, line)  # For its check.
                    yield text, tag

    def _tokenized(self, record: RecordText, where: str, encoded: Iterator[list[int]]) -> Iterator[TokenizedExample]:
        if not record.sides:
            ids = self.tokenizer.with_bos(next(encoded))
            if len(ids) < 2 or ids[-1] != self.tokenizer.eos_id:
                ids += self.tokenizer.end_ids
            yield TokenizedExample(ids, [True] * len(ids))
        elif self._settings.pairs:
            yield from self._tokenized_pair(record, where, encoded)
        else:
            count = 0
            for example in mask_turns(record.sides[0], encoded, self.tokenizer, as_trl=False):
                count += 1
                yield example
            if count == 0:
                self.left_out += 1
            elif count > 1:
                self._split_chats += 1

    def _tokenized_pair(self, record: RecordText, where: str, encoded: Iterator[list[int]]) -> list[TokenizedExample]:
        pair = []
        for turns in record.sides:
            examples = list(islice(mask_turns(turns, encoded, self.tokenizer, as_trl=True), 2))
            if len(examples) > 1:
                raise UserError(
                    f"{where}: a side of this pair has several answers, and the chat template rewrites the "
                    "earlier ones, so they make no single example. Let the sides differ in their last message only."
                )
            pair += examples
        if len(pair) == 2:
            chosen, rejected = pair
            if chosen.ids != rejected.ids or self._settings.reading == 1:
                return align_pair(chosen, rejected)
            self._equal_pairs += 1
        self.left_out += 1
        return []

    def _count(self, text: str, source: Source, line: int) -> None:
        self.bytes += _utf8_length(text, source, line)
        self.chars += len(text)


def _block_of_examples(examples: list[TokenizedExample], keys: list[int], same_record: list[bool]) -> TokenBlock:
    return TokenBlock(
        tokens=flatten([example.ids for example in examples]),
        ends=list(accumulate(len(example.ids) for example in examples)),
        keys=keys,
        loss_mask=np.frombuffer(b"".join(bytes(example.loss_mask) for example in examples), bool),
        answer_starts=[example.loss_mask.index(True) for example in examples],
        same_record=same_record,
    )


def _encode(
    encode_batch: Callable[[list[str]], Sequence[Any]], texts: Iterable[tuple[str, Tag]], sources: Sequence[Source]
) -> Iterator[tuple[list[Tag], Sequence[Any]]]:
    """Batches of tags with the ids of their texts, in order. `sources` are searched for a character that has no id."""
    pending: deque[tuple[list[Tag], Future[Any]]] = deque()
    try:
        with ThreadPoolExecutor(1) as thread:
            for batch, tags in _batched(texts):
                pending.append((tags, thread.submit(encode_batch, batch)))
                if len(pending) > 2:
                    tags, future = pending.popleft()
                    yield tags, future.result()
            for tags, future in pending:
                yield tags, future.result()
    except UnknownCharacter as error:
        raise UnknownCharacter(error.character, _place_of_character(error.character, sources)) from None


def _batched(texts: Iterable[tuple[str, Tag]]) -> Iterator[tuple[list[str], list[Tag]]]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limit = min(cores or 1, 32) * _BATCH_CHARS_PER_CORE
    batch, tags, size = [], [], 0
    for text, tag in texts:
        batch.append(text)
        tags.append(tag)
        size += len(text) + 32  # Even an empty text takes memory.
        if size >= limit:
            yield batch, tags
            batch, tags, size = [], [], 0
    if batch:
        yield batch, tags


def split_text(blocks: Iterable[str], tokenizer: Tokenizer) -> Iterator[tuple[str, int, int]]:
    """Split a text that arrives in blocks into chunks that, tokenized one by one, give the tokens of the whole.

    A chunk starts with the end of the one before, or a tokenizer might take it for a new text and add a space. Each
    comes with the number of characters and of tokens that it repeats.
    """
    if tokenizer.context_free:
        yield from ((block, 0, 0) for block in blocks)
        return
    text, repeated_chars, repeated_tokens = "", 0, 0
    search_from = CHUNK_CHARS
    for block in blocks:
        text, start = text + block, 0
        while len(text) > search_from + 4 * _OVERLAP:
            cut = _find_safe_cut(text, search_from, tokenizer)
            if cut is None and search_from - start < _LONGEST_CHUNK:
                search_from += CHUNK_CHARS
                continue
            # A megabyte without a safe cut is cut anywhere. No text is lost, but a token or two may differ.
            end, next_chars, next_tokens = cut or (search_from, 0, 0)
            yield text[start:end], repeated_chars, repeated_tokens
            repeated_chars, repeated_tokens = next_chars, next_tokens
            start, search_from = end - repeated_chars, end + CHUNK_CHARS
        text, search_from = text[start:], search_from - start
    if text:
        yield text, repeated_chars, repeated_tokens


def _find_safe_cut(text: str, start: int, tokenizer: Tokenizer) -> tuple[int, int, int] | None:
    """A cut soon after `start` that changes no token, with the characters and the tokens of the overlap."""
    gaps = (match.start() for match in _BETWEEN_WORDS.finditer(text, start, start + 3 * _OVERLAP))
    for end in [*islice(gaps, 8), *range(start, start + 16)]:
        before = tokenizer.encode(text[end - _OVERLAP : end])
        around = tokenizer.encode(text[end - _OVERLAP : end + _OVERLAP])
        if around[: len(before)] != before:
            continue
        # Nor may what follows depend on where the overlap starts, as it does in a long run of one character.
        wider = text[end - 3 * _OVERLAP - 1 : end + _OVERLAP]
        if tokenizer.encode(wider) == tokenizer.encode(wider[:-_OVERLAP]) + around[len(before) :]:
            return end, _OVERLAP, len(before)
    return None


def _utf8_length(text: str, source: Source, line: int) -> int:
    """The bytes of a text. It is refused if it has a lone surrogate, which an escape in JSON can give."""
    if text.isascii():
        return len(text)
    try:
        return len(text.encode())
    except UnicodeEncodeError as error:
        raise UserError(
            f"{place(source, line)}: {ascii(text[error.start])} is half of a character, such as a cut emoji. Remove it."
        ) from None


def _place_of_character(character: str, sources: Sequence[Source]) -> str:
    """Where a character first stands, as the subject of a sentence. It is not found in a table, or as a JSON escape."""
    for source in sources:
        if source.is_table:
            continue
        line = 1
        for block in source.text():
            if character in block:
                return place(source, line + block.count("\n", 0, block.index(character))) + ","
            line += block.count("\n")
    return f"{sources[0]}, or a later file," if len(sources) > 1 else str(sources[0])


def training_texts(sources: Sequence[Source], settings: RecordSettings, title: str) -> Iterator[tuple[int, list[str]]]:
    """What a new tokenizer is trained on: for each record, or each block of a text file, its holdout key and its texts.

    A record's last text is a line break, since a tokenizer without EOS ends it with a blank line. `title` is that
    of the progress bar.
    """
    stand_in = settings.with_chat_template(ByteTokenizer().with_tokens([END_OF_TEXT]), END_OF_TEXT)
    reader = (PromptReader if settings.prompts else ExampleReader)(settings, stand_in)
    with progress_bar(sources, title) as tracked:
        for source in tracked:
            if isinstance(reader, PromptReader):  # The fields count too, since the model is to write their answers.
                for prompt in filter(None, (prompt for _, prompt in reader.prompts(source))):
                    values = [value if isinstance(value, str) else as_json(value) for value in prompt.fields.values()]
                    yield prompt.holdout_key, [*stand_in.cut_marked(prompt.marked)[::2], *values, "\n"]
            elif source.format == "text":
                yield from ((0, [block]) for block in source.text())
            elif not settings.has_answers(source):
                yield from ((holdout_key(text), [text, "\n"]) for _, text in reader.documents(source) if text)
            else:
                for _, (key, document, sides) in reader.examples(source, _without_repeated_history):
                    texts = [document] if document else []
                    for marked in chain.from_iterable(sides):
                        texts += stand_in.cut_marked(marked)[::2]  # The text between special tokens.
                    if texts:
                        yield key, [*texts, "\n"]


def _without_repeated_history(turns: Iterable[Turn]) -> list[str]:
    """The text of each turn. Where a prompt extends the previous turn, only the part from that turn's EOS on."""
    texts, previous = [], ""
    for turn in turns:
        text = turn.prompt + turn.answer + turn.stop
        if not turn.prompt.startswith(previous):
            previous = ""
        texts.append(text.removeprefix(previous.removesuffix(END_OF_TEXT)))
        previous = text if turn.stop == END_OF_TEXT else ""
    return texts
