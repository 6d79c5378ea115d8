"""From the turns of a record to tokenized examples, each with the loss mask that selects its answers."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import chain, product
from os.path import commonprefix
from typing import NamedTuple

from ..tokenizers.tokenizer import Tokenizer, as_list
from .chat import Turn


class TokenizedExample(NamedTuple):
    ids: list[int]
    loss_mask: list[bool]  # For each id, whether the loss counts it as a target.


class ChunkedTurn(NamedTuple):
    """A turn whose prompt is split at special tokens, so that the history it shares is tokenized only once.

    Each chunk ends with a special token, and the next chunk, or the rest of the prompt, starts with that same token.
    """

    shared_chunks: int  # How many chunks of the previous turn's prompt start this one too.
    new_chunks: list[str]
    rest: Turn  # The turn, with only what is left of its prompt.

    def texts(self) -> list[str]:
        """What must be tokenized: the new chunks, the rest of the prompt, and that rest with the answer."""
        return [*self.new_chunks, self.rest.prompt, self.rest.prompt + self.rest.answer + self.rest.stop]


class PromptChunker:
    """Splits the prompts of a chat into chunks. Each prompt repeats the history, which is quadratic work otherwise."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._is_boundary: dict[str, bool] = {}

    def chunk(self, turns: Iterable[Turn]) -> list[ChunkedTurn]:
        chunked: list[ChunkedTurn] = []
        previous_prompt = ""
        boundaries: list[tuple[int, int]] = []  # The span of the token that ends each chunk of `previous_prompt`.
        for turn in turns:
            if not chunked:  # Most records have one answer, and would gain nothing from chunks.
                chunked.append(ChunkedTurn(0, [], turn))
                continue
            shared = _count_shared_chunks(turn.prompt, previous_prompt, boundaries)
            del boundaries[shared:]
            start, end = boundaries[-1] if boundaries else (0, 0)
            new_chunks = []
            for match in self._tokenizer.find_named(turn.prompt, end):
                if self._can_split_at(match[0]):
                    new_chunks.append(turn.prompt[start : match.end()])
                    boundaries.append(match.span())
                    start = match.start()
            chunked.append(ChunkedTurn(shared, new_chunks, turn._replace(prompt=turn.prompt[start:])))
            previous_prompt = turn.prompt
        return chunked

    def _can_split_at(self, token: str) -> bool:
        """Whether the text on one side of this special token is tokenized alike with and without the other side."""
        if token not in self._is_boundary:
            sides = product(("a", "a ", "\n"), ("a", " a", "\n"))
            self._is_boundary[token] = bool(token.strip()) and all(self._splits(token, *pair) for pair in sides)
        return self._is_boundary[token]

    def _splits(self, token: str, left: str, right: str) -> bool:
        texts = [left + token, token + right, left + token + right]
        first, second, whole = map(as_list, self._tokenizer.encode_marked(texts))
        return first[-1:] == second[:1] == [self._tokenizer.named_ids[token]] and first[:-1] + second == whole


def _count_shared_chunks(prompt: str, previous_prompt: str, boundaries: list[tuple[int, int]]) -> int:
    return bisect_left(boundaries, True, key=lambda span: not prompt.startswith(previous_prompt[: span[1]]))


def mask_turns(
    turns: list[ChunkedTurn], encoded: Iterator[list[int]], tokenizer: Tokenizer, as_trl: bool
) -> Iterator[TokenizedExample]:
    """The examples of one chat or completion. Turns share an example for as long as each prompt extends its tokens.

    Args:
        encoded: The ids of each text in the turns' `texts()`, in order.
        as_trl: Whether a prompt and its answer always keep the tokens of their joined text, as in TRL's DPO.
    """
    example = None
    chunk_ids: list[list[int]] = []
    for shared_chunks, new_chunks, turn in turns:
        chunk_ids[shared_chunks:] = [next(encoded)[:-1] for _ in new_chunks]
        history = list(chain.from_iterable(chunk_ids))
        prompt = tokenizer.with_bos(history + next(encoded))
        ids = tokenizer.with_bos(history + next(encoded))
        answer_start = len(prompt)
        if ids[:answer_start] != prompt:  # One token spans the end of the prompt and the start of the answer.
            answer = _encode_answer_alone(turn.answer + turn.stop, tokenizer)
            if answer and not as_trl:
                ids = prompt + answer  # The prompt keeps the tokens that it has in generation.
            else:
                answer_start = len(commonprefix([prompt, ids]))
        if turn.add_eos and ids[answer_start:][-1:] != [tokenizer.eos_id]:
            ids = ids + tokenizer.end_ids
        if answer_start == len(ids):
            continue
        if answer_start == 0:  # The first token of an answer to an empty prompt needs something to be predicted from.
            ids, answer_start = tokenizer.end_ids + ids, len(tokenizer.end_ids)

        loss_mask = [False] * answer_start + [True] * (len(ids) - answer_start)
        if example:
            length = len(example.ids)
            if (turn.stop or turn.add_eos) and length <= answer_start and ids[:length] == example.ids:
                loss_mask[:length] = example.loss_mask
            else:
                yield example
        example = TokenizedExample(ids, loss_mask)
    if example:
        yield example


def _encode_answer_alone(answer: str, tokenizer: Tokenizer) -> list[int] | None:
    """The answer's own ids, or None if the tokenizer puts a space before a text, as SentencePiece does."""
    ids = as_list(tokenizer.encode_marked([answer])[0])
    decoded = b"".join(tokenizer.pieces[index] for index in ids)
    gains_a_space = len(decoded) - len(decoded.lstrip(b" ")) > len(answer) - len(answer.lstrip(" "))
    return None if gains_a_space else ids


def align_pair(chosen: TokenizedExample, rejected: TokenizedExample) -> list[TokenizedExample]:
    """The two sides of a preference pair with their loss masks starting at the same token, as in TRL."""
    start = min(chosen.loss_mask.index(True), rejected.loss_mask.index(True))
    if chosen.ids[:start] == rejected.ids[:start]:
        for side in (chosen, rejected):
            own_start = side.loss_mask.index(True)
            side.loss_mask[start:own_start] = [True] * (own_start - start)
    return [chosen, rejected]
