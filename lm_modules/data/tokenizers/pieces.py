"""Cut a long text into pieces that give the tokens of the whole when they are tokenized apart."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice

from .tokenizer import Tokenizer

SIZE = 1 << 13  # Longer pieces slow `tokenizers` down, and shorter ones spend too much on checking the cuts.
CONTEXT = 96  # Characters on each side of a cut that its check sees.
_GIVE_UP = 1 << 20
_BETWEEN_WORDS = re.compile(r"(?<=\S)\s")


def cut(blocks: Iterable[str], tokenizer: Tokenizer) -> Iterator[tuple[str, int, int]]:
    """Pieces of the text. Each starts with the end of the one before, whose characters and tokens are counted.

    Repeating that much keeps a tokenizer from treating the piece as the start of a text, as by adding a space.
    """
    if tokenizer.context_free:
        yield from ((block, 0, 0) for block in blocks)
        return
    text, chars, tokens, searched = "", 0, 0, SIZE
    for block in blocks:
        text, start = text + block, 0
        while len(text) > searched + 4 * CONTEXT:
            found = _stable_cut(text, searched, tokenizer)
            if found is None and searched - start < _GIVE_UP:
                searched += SIZE
                continue
            # A megabyte without a boundary is cut anywhere. No text is lost; a token or two may differ.
            end, repeated = found or (searched, 0)
            yield text[start:end], chars, tokens
            chars, tokens = (CONTEXT, repeated) if found else (0, 0)
            start, searched = end - chars, end + SIZE
        text, searched = text[start:], searched - start
    if text:
        yield text, chars, tokens


def _stable_cut(text: str, start: int, tokenizer: Tokenizer) -> tuple[int, int] | None:
    """A place soon after `start` where what follows changes no earlier token, and the tokens in its context."""
    gaps = (match.start() for match in _BETWEEN_WORDS.finditer(text, start, start + 3 * CONTEXT))
    for end in [*islice(gaps, 8), *range(start, start + 16)]:
        before = tokenizer.encode(text[end - CONTEXT : end])
        around = tokenizer.encode(text[end - CONTEXT : end + CONTEXT])
        if around[: len(before)] != before:
            continue
        # Nor may what follows depend on where the context starts, as it does in a long run of one character.
        wider = text[end - 3 * CONTEXT - 1 : end + CONTEXT]
        if tokenizer.encode(wider) == tokenizer.encode(wider[:-CONTEXT]) + around[len(before) :]:
            return end, len(before)
    return None
