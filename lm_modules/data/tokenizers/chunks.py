"""Split a long text into chunks that give the tokens of the whole text when they are tokenized one by one."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice

from .tokenizer import Tokenizer

CHUNK_CHARS = 1 << 13  # Longer chunks slow `tokenizers` down, and shorter ones spend too much on checking the cuts.
_OVERLAP = 96  # The characters that a chunk repeats from the one before. A cut is checked this far to each side.
_LONGEST_CHUNK = 1 << 20
_BETWEEN_WORDS = re.compile(r"(?<=\S)\s")


def split_text(blocks: Iterable[str], tokenizer: Tokenizer) -> Iterator[tuple[str, int, int]]:
    """The chunks of a text that arrives in blocks, each with the characters and the tokens that it repeats.

    A chunk starts with the end of the one before, or a tokenizer might take it for a new text and add a space.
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
