"""The log-likelihood of continuations, in batches.

A context with several continuations, as in a multiple-choice question, is prefilled once. The output layer runs only
at the positions that are scored.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ..batch import IGNORE
from ..models.module import LanguageModel
from ..models.network import State
from .generation import batches_by_length, device_of, eval_mode, prefill, select_rows

# The most tokens in a batch, padding included. A CPU is as fast with few, and an accelerator needs more to be busy.
CPU_BATCH_TOKENS = 2048
ACCELERATOR_BATCH_TOKENS = 16384


class Pair(NamedTuple):
    """What to score. Neither part is empty."""

    context: tuple[int, ...]
    continuation: tuple[int, ...]

    @property
    def input_length(self) -> int:
        """The last token is only a target."""
        return len(self.context) + len(self.continuation) - 1


class LogLikelihood(NamedTuple):
    log_prob: float  # Summed over the continuation.
    is_greedy: bool  # Whether greedy decoding would give the continuation.


def log_likelihoods(
    model: LanguageModel, pairs: Sequence[Pair], batch_size: int, progress: Callable[[int], object] = lambda count: None
) -> list[LogLikelihood]:
    """Score each pair. After each batch, `progress` is called with the number of distinct pairs in it."""
    by_context = defaultdict(list)
    for pair in dict.fromkeys(pairs):
        by_context[pair.context].append(pair)
    singles = [group[0] for group in by_context.values() if len(group) == 1]
    shared_contexts = [context for context, group in by_context.items() if len(group) > 1]
    max_tokens = CPU_BATCH_TOKENS if device_of(model).type == "cpu" else ACCELERATOR_BATCH_TOKENS

    def pairs_fit(batch: list[Pair]) -> bool:
        return len(batch) * batch[0].input_length <= max_tokens

    def contexts_fit(contexts: list[tuple[int, ...]]) -> bool:
        width = len(contexts[0])
        if len(contexts[-1]) < width and not model.network.pads_left:
            return False
        longest = max(len(pair.continuation) for context in contexts for pair in by_context[context])
        if model.context_window and width + longest - 1 > model.context_window:  # Padding takes up positions too.
            return False
        return len(contexts) * width <= max_tokens

    results: dict[Pair, LogLikelihood] = {}
    with eval_mode(model):
        for batch in batches_by_length(singles, batch_size, lambda pair: pair.input_length, pairs_fit):
            results.update(zip(batch, _score_in_one_pass(model, batch), strict=True))
            progress(len(batch))
        for contexts in batches_by_length(shared_contexts, batch_size, len, contexts_fit):
            scored = _score_choices(model, [by_context[context] for context in contexts], batch_size, max_tokens)
            results.update(scored)
            progress(len(scored))
    return [results[pair] for pair in pairs]


def _score_choices(
    model: LanguageModel, questions: list[list[Pair]], batch_size: int, max_tokens: int
) -> dict[Pair, LogLikelihood]:
    """A question is the pairs that share a context. Prefill that once, and score each from a copy of its state."""
    state = model.new_state()
    log_probs = prefill(model, [question[0].context for question in questions], state).float().log_softmax(-1)
    rows = {pair: row for row, question in enumerate(questions) for pair in question}

    # The prefill's logits score the first token of each continuation, and most often there is no other.
    first_log_probs = log_probs[list(rows.values()), [pair.continuation[0] for pair in rows]].tolist()
    likeliest = log_probs.argmax(-1).tolist()
    results = {}
    for pair, log_prob in zip(rows, first_log_probs, strict=True):
        results[pair] = LogLikelihood(log_prob, likeliest[rows[pair]] == pair.continuation[0])

    def fit(batch: list[Pair]) -> bool:
        # A cached token counts as a quarter, since it takes less memory than one in the forward pass.
        return len(batch) * (state.position // 4 + len(batch[0].continuation)) <= max_tokens

    longer = [pair for pair in rows if len(pair.continuation) > 1]
    for batch in batches_by_length(longer, batch_size, lambda pair: len(pair.continuation), fit):
        tails = [Pair(pair.continuation[:1], pair.continuation[1:]) for pair in batch]
        batch_state = select_rows(model, state, [rows[pair] for pair in batch])
        for pair, tail in zip(batch, _score_in_one_pass(model, tails, batch_state), strict=True):
            first = results[pair]
            results[pair] = LogLikelihood(first.log_prob + tail.log_prob, first.is_greedy and tail.is_greedy)
    return results


def _score_in_one_pass(model: LanguageModel, pairs: list[Pair], state: State | None = None) -> list[LogLikelihood]:
    """One row a pair. Rows are padded on the right, which a causal model's real tokens never see."""
    width = max(pair.input_length for pair in pairs)
    input_rows, target_rows = [], []
    for pair in pairs:
        padding = width - pair.input_length
        input_rows.append(pair.context + pair.continuation[:-1] + (0,) * padding)
        target_rows.append((IGNORE,) * (len(pair.context) - 1) + pair.continuation + (IGNORE,) * padding)
    inputs, targets = torch.tensor([input_rows, target_rows], device=device_of(model))

    scores = model.network(inputs, targets, state=state, per_token=True)
    log_probs = -scores.loss.cpu().double().sum(1)
    is_greedy = ((scores.predictions == targets) | (targets == IGNORE)).all(1)
    return list(map(LogLikelihood, log_probs.tolist(), is_greedy.tolist()))
