"""The log-probabilities of continuations, with each context read once and the head run only where it scores."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import torch

from ..batch import IGNORE
from ..models.module import LanguageModel
from ..models.network import State
from .reading import device_of, evaluating, read, rows_of, window_of

Tokens = tuple[int, ...]
Pair = tuple[Tokens, Tokens]  # A context and a continuation, neither empty.
T = TypeVar("T")

# The most tokens in a batch, padding included. A CPU is as fast with few, and an accelerator needs more to be busy.
CPU_TOKENS, ACCELERATOR_TOKENS = 2048, 16384


class Likelihood(NamedTuple):
    log_prob: float
    greedy: bool  # Whether each token is the likeliest.


def likelihoods(
    model: LanguageModel, pairs: Sequence[Pair], batch_size: int, progress: Callable[[int], object] = int
) -> list[Likelihood]:
    """Each continuation's likelihood after its context. `progress` is told how many more distinct pairs are done."""
    choices: defaultdict[Tokens, list[Tokens]] = defaultdict(list)
    for context, continuation in dict.fromkeys(pairs):
        choices[context].append(continuation)
    scorer = _Scorer(model, batch_size)
    found: dict[Pair, Likelihood] = {}
    with evaluating(model):
        alone = [(context, options[0]) for context, options in choices.items() if len(options) == 1]
        shared = {context: options for context, options in choices.items() if len(options) > 1}
        for batches in (scorer.whole(alone), scorer.sharing(shared)):
            for batch in batches:
                found |= batch
                progress(len(batch))
    return [found[pair] for pair in pairs]


class _Scorer:
    def __init__(self, model: LanguageModel, batch_size: int) -> None:
        self.model, self.batch_size, self.device = model, batch_size, device_of(model)
        self.tokens = CPU_TOKENS if self.device.type == "cpu" else ACCELERATOR_TOKENS

    def whole(self, pairs: list[Pair]) -> Iterator[dict[Pair, Likelihood]]:
        """Each pair as one row."""

        def length(pair: Pair) -> int:
            return len(pair[0]) + len(pair[1]) - 1

        for batch in self._batches(pairs, length, lambda batch: len(batch) * length(batch[0]) <= self.tokens):
            yield dict(zip(batch, self._score(batch, None), strict=True))

    def sharing(self, choices: dict[Tokens, list[Tokens]]) -> Iterator[dict[Pair, Likelihood]]:
        """A batch of contexts into a state, whose rows are then copied for their choices."""
        window, pads = window_of(self.model), self.model.network.separates_documents

        def fits(contexts: list[Tokens]) -> bool:
            width = len(contexts[0])
            longest = max(len(choice) for context in contexts for choice in choices[context])
            in_window = window is None or width + longest - 1 <= window  # Padding takes up positions too.
            return in_window and len(contexts) * width <= self.tokens and (pads or len(contexts[-1]) == width)

        for contexts in self._batches(list(choices), len, fits):
            yield self._choose([(context, choices[context]) for context in contexts])

    def _choose(self, questions: list[tuple[Tokens, list[Tokens]]]) -> dict[Pair, Likelihood]:
        state = State()
        log_probs = read(self.model, [context for context, _ in questions], state).float().log_softmax(-1)
        choices = [(row, choice) for row, (_, options) in enumerate(questions) for choice in options]
        # The context's own logits score the first token of every choice, and most often that is all there is.
        firsts = log_probs[[row for row, _ in choices], [choice[0] for _, choice in choices]].tolist()
        likeliest = log_probs.argmax(-1).tolist()
        found = {
            (row, choice): Likelihood(log_prob, likeliest[row] == choice[0])
            for (row, choice), log_prob in zip(choices, firsts, strict=True)
        }

        def fits(batch: list[tuple[int, Tokens]]) -> bool:
            # A token in the state takes less memory than one that is being read.
            return len(batch) * (state.position // 4 + len(batch[0][1])) <= self.tokens

        for batch in self._batches([item for item in choices if len(item[1]) > 1], lambda item: len(item[1]), fits):
            copies = rows_of(self.model, state, [row for row, _ in batch])
            rests = self._score([(choice[:1], choice[1:]) for _, choice in batch], copies)
            for item, rest in zip(batch, rests, strict=True):
                found[item] = Likelihood(found[item].log_prob + rest.log_prob, found[item].greedy and rest.greedy)
        return {(questions[row][0], choice): likelihood for (row, choice), likelihood in found.items()}

    def _score(self, pairs: list[Pair], state: State | None) -> list[Likelihood]:
        """One pass over the pairs, padded on the right, where no real token sees the padding."""
        width = max(len(context) + len(continuation) for context, continuation in pairs)
        inputs, targets = [], []
        for context, continuation in pairs:
            padding = width - len(context) - len(continuation)
            inputs.append([*context, *continuation[:-1], *[0] * padding])
            targets.append([*[IGNORE] * (len(context) - 1), *continuation, *[IGNORE] * padding])
        wanted = torch.tensor(targets, device=self.device)
        scores = self.model.network(torch.tensor(inputs, device=self.device), wanted, state=state, per_token=True)
        greedy = ((scores.predictions == wanted) | (wanted == IGNORE)).all(1)
        return list(map(Likelihood, (-scores.loss.cpu().double().sum(1)).tolist(), greedy.tolist()))

    def _batches(
        self, items: list[T], length: Callable[[T], int], fits: Callable[[list[T]], bool]
    ) -> Iterator[list[T]]:
        """The longest come first, so that a lack of memory shows at once. A batch has at least one item."""
        batch: list[T] = []
        for item in sorted(items, key=length, reverse=True):
            if batch and not (len(batch) < self.batch_size and fits([*batch, item])):
                yield batch
                batch = []
            batch.append(item)
        if batch:
            yield batch
