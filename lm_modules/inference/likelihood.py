"""The log-likelihood of continuations, in batches.

A context with several continuations, as in a multiple-choice question, is prefilled once. The output layer runs only
at the positions that are scored.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import torch

from ..batch import IGNORE
from ..models.module import LanguageModel
from ..models.network import State
from .generation import device_of, eval_mode, prefill, select_rows

# The most tokens in a batch, padding included. A CPU is as fast with few, and an accelerator needs more to be busy.
CPU_BATCH_TOKENS = 2048
ACCELERATOR_BATCH_TOKENS = 16384

Tokens = tuple[int, ...]
Item = TypeVar("Item")


class Pair(NamedTuple):
    """What to score. Neither part is empty."""

    context: Tokens
    continuation: Tokens

    @property
    def input_length(self) -> int:
        """The last token is only a target."""
        return len(self.context) + len(self.continuation) - 1


class LogLikelihood(NamedTuple):
    log_prob: float  # Summed over the continuation.
    is_greedy: bool  # Whether greedy decoding would give the continuation.


def log_likelihoods(
    model: LanguageModel, pairs: Sequence[Pair], batch_size: int, progress: Callable[[int], object] | None = None
) -> list[LogLikelihood]:
    """Score each pair. After each batch, `progress` is called with the number of distinct pairs in it."""
    results: dict[Pair, LogLikelihood] = {}
    with eval_mode(model):
        for batch_results in _Scorer(model, batch_size).score(pairs):
            results |= batch_results
            if progress:
                progress(len(batch_results))
    return [results[pair] for pair in pairs]


class _Scorer:
    def __init__(self, model: LanguageModel, batch_size: int) -> None:
        self.model = model
        self.batch_size = batch_size
        self.device = device_of(model)
        self.batch_tokens = CPU_BATCH_TOKENS if self.device.type == "cpu" else ACCELERATOR_BATCH_TOKENS

    def score(self, pairs: Sequence[Pair]) -> Iterator[dict[Pair, LogLikelihood]]:
        """Score each distinct pair once, and yield the results batch by batch."""
        by_context: defaultdict[Tokens, list[Pair]] = defaultdict(list)
        for pair in dict.fromkeys(pairs):
            by_context[pair.context].append(pair)

        singles = [group[0] for group in by_context.values() if len(group) == 1]
        for batch in self._batches(singles, lambda pair: pair.input_length, self._pairs_fit):
            yield dict(zip(batch, self._score_in_one_pass(batch), strict=True))

        # A question is the pairs that share one context.
        questions = [group for group in by_context.values() if len(group) > 1]
        for question_batch in self._batches(questions, lambda question: len(question[0].context), self._questions_fit):
            yield self._score_questions(question_batch)

    def _pairs_fit(self, pairs: list[Pair]) -> bool:
        return len(pairs) * pairs[0].input_length <= self.batch_tokens

    def _questions_fit(self, questions: list[list[Pair]]) -> bool:
        width = len(questions[0][0].context)
        needs_padding = len(questions[-1][0].context) < width
        if needs_padding and not self.model.network.separates_documents:
            return False
        window = self.model.context_window
        if window is not None:
            for question in questions:
                if any(width + len(pair.continuation) - 1 > window for pair in question):  # Padding takes positions.
                    return False
        return len(questions) * width <= self.batch_tokens

    def _score_questions(self, questions: list[list[Pair]]) -> dict[Pair, LogLikelihood]:
        """Prefill each context once, and score its continuations from copies of its row of the state."""
        state = self.model.new_state()
        contexts = [question[0].context for question in questions]
        log_probs = prefill(self.model, contexts, state).float().log_softmax(-1)  # [questions, vocab]
        rows: dict[Pair, int] = {}
        for row, question in enumerate(questions):
            rows |= dict.fromkeys(question, row)

        # The prefill's logits score the first token of each continuation, and most often there is no other.
        first_log_probs = log_probs[list(rows.values()), [pair.continuation[0] for pair in rows]].tolist()
        likeliest = log_probs.argmax(-1).tolist()
        results = {}
        for pair, log_prob in zip(rows, first_log_probs, strict=True):
            results[pair] = LogLikelihood(log_prob, likeliest[rows[pair]] == pair.continuation[0])

        def fit(pairs: list[Pair]) -> bool:
            # A cached token counts as a quarter, since it takes less memory than one in the forward pass.
            return len(pairs) * (state.position // 4 + len(pairs[0].continuation)) <= self.batch_tokens

        longer = [pair for pair in rows if len(pair.continuation) > 1]
        for batch in self._batches(longer, lambda pair: len(pair.continuation), fit):
            tails = [Pair(pair.continuation[:1], pair.continuation[1:]) for pair in batch]
            batch_state = select_rows(self.model, state, [rows[pair] for pair in batch])
            for pair, tail in zip(batch, self._score_in_one_pass(tails, batch_state), strict=True):
                first = results[pair]
                results[pair] = LogLikelihood(first.log_prob + tail.log_prob, first.is_greedy and tail.is_greedy)
        return results

    def _score_in_one_pass(self, pairs: list[Pair], state: State | None = None) -> list[LogLikelihood]:
        """One row a pair. Rows are padded on the right, which a causal model's real tokens never see."""
        width = max(pair.input_length for pair in pairs)
        input_rows, target_rows = [], []
        for pair in pairs:
            padding = width - pair.input_length
            input_rows.append(pair.context + pair.continuation[:-1] + (0,) * padding)
            target_rows.append((IGNORE,) * (len(pair.context) - 1) + pair.continuation + (IGNORE,) * padding)
        inputs = torch.tensor(input_rows, device=self.device)
        targets = torch.tensor(target_rows, device=self.device)

        scores = self.model.network(inputs, targets, state=state, per_token=True)
        log_probs = -scores.loss.cpu().double().sum(1)
        is_greedy = ((scores.predictions == targets) | (targets == IGNORE)).all(1)
        return list(map(LogLikelihood, log_probs.tolist(), is_greedy.tolist()))

    def _batches(
        self, items: list[Item], length: Callable[[Item], int], fit: Callable[[list[Item]], bool]
    ) -> Iterator[list[Item]]:
        """Fill each batch for as long as its items `fit`. The longest come first, so a lack of memory shows at once."""
        batch: list[Item] = []
        for item in sorted(items, key=length, reverse=True):
            if batch and (len(batch) == self.batch_size or not fit(batch + [item])):
                yield batch
                batch = []
            batch.append(item)
        if batch:
            yield batch
