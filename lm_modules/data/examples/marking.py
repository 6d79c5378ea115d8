"""Turns into examples: their tokens, and which of those are scored."""

from collections.abc import Iterator
from os.path import commonprefix
from typing import NamedTuple

from ..tokenizers.tokenizer import Tokenizer, as_list
from .chat import Turn


class Example(NamedTuple):
    ids: list[int]
    scored: list[bool]


def texts_of(turns: list[Turn], tokenizer: Tokenizer) -> Iterator[str]:
    """Two for each turn: its prompt, and that with the answer. Both leave out what `_known` says is known."""
    for before, turn in zip([None, *turns], turns, strict=False):
        prompt = turn.prompt[_known(before, turn, tokenizer) :]
        yield from (prompt, prompt + turn.answer + turn.stop)


def _known(before: Turn | None, turn: Turn, tokenizer: Tokenizer) -> int:
    """The characters that the turn before has tokenized already. No token reaches across the one that ended it."""
    if before is None or before.stop not in tokenizer.named_ids or not before.stop.strip():
        return 0
    text = before.prompt + before.answer
    return len(text) if turn.prompt.startswith(text + before.stop) else 0


def examples_of(turns: list[Turn], runs: Iterator[list[int]], tokenizer: Tokenizer, whole: bool) -> list[Example]:
    """`runs` gives the ids of `texts_of`. Answers share an example as long as each prompt extends the tokens so far.

    Where a token would span the border of prompt and answer, the prompt keeps the tokens that it has in use. With
    `whole`, or where the answer alone would gain a space, the text keeps its own, and that token is scored.
    """
    examples: list[Example] = []
    text: list[int] = []
    for before, turn in zip([None, *turns], turns, strict=False):
        earlier = text[:-1] if _known(before, turn, tokenizer) else []
        prompt, text = tokenizer.started(earlier + next(runs)), tokenizer.started(earlier + next(runs))
        ids, start = text, len(prompt)
        if text[:start] != prompt:
            answer = None if whole else _alone(turn.answer + turn.stop, tokenizer)
            ids, start = (prompt + answer, start) if answer else (text, len(commonprefix([prompt, text])))
        if turn.close and ids[start:][-1:] != [tokenizer.eos_id]:
            ids = ids + tokenizer.end_ids
        if start == len(ids):
            continue
        if start == 0:  # Nothing could predict the first token of an answer to an empty prompt.
            ids, start = tokenizer.end_ids + ids, len(tokenizer.end_ids)
        last = examples[-1] if examples else None
        extends = last and (turn.stop or turn.close) and len(last.ids) <= start and ids[: len(last.ids)] == last.ids
        scored = examples.pop().scored if extends else []
        examples.append(Example(ids, scored + [False] * (start - len(scored)) + [True] * (len(ids) - start)))
    return examples


def _alone(answer: str, tokenizer: Tokenizer) -> list[int] | None:
    """The answer's own ids, unless the tokenizer puts a space before a text, as SentencePiece does."""
    ids = as_list(tokenizer.encode_marked([answer])[0])
    spelled = b"".join(tokenizer.pieces[index] for index in ids)
    return ids if len(spelled) - len(spelled.lstrip(b" ")) <= len(answer) - len(answer.lstrip(" ")) else None


def aligned(chosen: Example, rejected: Example) -> list[Example]:
    """A pair whose answers are scored from the same token on, as TRL scores them."""
    start = min(chosen.scored.index(True), rejected.scored.index(True))
    pair = []
    for ids, scored in (chosen, rejected):
        own = scored.index(True) if chosen.ids[:start] == rejected.ids[:start] else start
        pair.append(Example(ids, scored[:start] + [True] * (own - start) + scored[own:]))
    return pair
