"""Generate token ids for a batch of requests: prefill the prompts, then decode one token at a time.

A `State` holds what the network has seen: a transformer's KV cache, or an RWKV's recurrent state. Sampling stays on the
model's device, for which the host waits once a step, to read the whole batch's tokens. Nothing here needs a tokenizer.
"""

import itertools
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..batch import BatchContext
from ..errors import UserError
from ..models.module import LanguageModel
from ..models.network import State
from .decoding import Decoder
from .sampling import NOT_FINITE, SamplingParams, apply_repetition_penalty, sample, to_device

PREFILL_CHUNK = 1024  # Tokens of a prompt in one forward pass. It bounds the activations' memory.

LogitsProcessor = Callable[[Tensor, Tensor], Tensor]  # As in transformers: (tokens [1, time], logits [1, vocab]).
Item = TypeVar("Item")


class Request:
    """One prompt, and the completion that has been sampled for it so far.

    Attributes:
        tokens: The prompt and the completion.
        context_start: The index of the oldest token that the model sees. It moves when a transformer's context
            window overflows, so that the newer half remains.
        stopped: Whether the completion came to an end of its own, such as EOS, and was not cut off by `max_tokens`.
        logits_processors: Applied to the logits before each token is sampled.
    """

    def __init__(self, model: LanguageModel, prompt: Sequence[int], params: SamplingParams) -> None:
        if len(prompt) == 0:
            raise UserError("The prompt must have at least one token.")
        for token in (min(prompt), max(prompt)):
            if not 0 <= token < model.vocab_size:
                raise UserError(f"The prompt has token {token}, but the model knows only {model.vocab_size} ids.")
        self.params = params
        self.tokens = list(prompt)
        self.prompt_length = len(prompt)
        self.stopped = False
        self.logits_processors: list[LogitsProcessor] = []

        self._window = model.context_window
        self.context_start = max(0, len(prompt) - self._window) if self._window else 0

        # Each request has its own generator, so that its tokens do not depend on the batch that it is in.
        self._generator = random.Random(None if params.seed is None else params.seed % 2**64)

    @property
    def context(self) -> list[int]:
        return self.tokens[self.context_start :]

    @property
    def completion(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def finished(self) -> bool:
        return self.stopped or self.tokens_left <= 0

    @property
    def tokens_left(self) -> int:
        return self.params.max_tokens - (len(self.tokens) - self.prompt_length)

    def next_seed(self) -> int:
        """The seed with which to sample the next token."""
        return self._generator.getrandbits(63)

    def append(self, token: int) -> None:
        """Add a sampled token to the completion, or stop if it is EOS."""
        if token in self.params.stop_ids:
            self.stopped = True
            return
        self.tokens.append(token)
        if self._window and len(self.tokens) - self.context_start > self._window:
            self.context_start = len(self.tokens) - self._window + self._window // 2


def generate(model: LanguageModel, prompt_ids: Sequence[int], max_tokens: int, **params: Any) -> Iterator[int]:
    """Yield each token of one prompt's completion as it is sampled. `params` are those of `SamplingParams`."""
    request = Request(model, prompt_ids, SamplingParams(max_tokens, **params))
    return (request.tokens[-1] for _ in run_requests(model, [request]) if not request.stopped)


def run_requests(
    model: LanguageModel,
    requests: Sequence[Request],
    batch_size: int = 1,
    prefix_state: State | None = None,
    on_logits: Callable[[Tensor], object] = lambda logits: None,
) -> Iterator[Request]:
    """Generate until every request has finished. Each time that a token is sampled, yield its request.

    Args:
        model: The model, in train or eval mode.
        requests: Each gets the tokens that it would get alone. Equal prompts in a batch are read once.
        batch_size: The most requests in a batch.
        prefix_state: A state of one row, prefilled with the start of every request's context, but not with all of
            any. It is copied, and stays as it is.
        on_logits: Is shown the logits [rows, vocab] of each step.
    """

    def fit(batch: list[Request]) -> bool:
        # Left padding works by starting a new document, which would also forget a prefix.
        can_pad = model.network.pads_left and prefix_state is None
        return can_pad or len(batch[-1].context) == len(batch[0].context)

    # A request that overflows the context window needs another round, to be prefilled from its new start.
    while unfinished := [request for request in requests if not request.finished]:
        for batch in batches_by_length(unfinished, batch_size, lambda request: len(request.context), fit):
            yield from _run_batch(model, batch, prefix_state, on_logits)
        prefix_state = None


def _prefill_distinct(model: LanguageModel, batch: list[Request], prefix_state: State | None) -> tuple[Tensor, State]:
    """Each request's first logits, and the state with a row for each."""
    distinct: dict[tuple[int, ...], int] = {}
    rows = [distinct.setdefault(tuple(request.context), len(distinct)) for request in batch]
    state = model.new_state() if prefix_state is None else select_rows(model, prefix_state, [0] * len(distinct))
    logits = prefill(model, [context[state.position :] for context in distinct], state)
    if len(distinct) == len(batch):
        return logits, state
    index = to_device(rows, logits.device)
    return logits[index], state.select(index)


def _run_batch(
    model: LanguageModel, batch: list[Request], prefix_state: State | None, on_logits: Callable[[Tensor], object]
) -> Iterator[Request]:
    """Prefill, then decode. A request leaves the batch when it finishes, or when the start of its context moves."""
    logits, state = _prefill_distinct(model, batch, prefix_state)
    decoder = Decoder(model.network, state, len(batch), max(request.tokens_left for request in batch) - 1)
    padded_limit = model.network.max_positions if model.network.counts_padding else None
    positions = itertools.count(state.position)
    del state  # The decoder replaces it as rows leave, and its memory is to be free by then.
    for position in positions:
        on_logits(logits)
        tokens = _sample_next(batch, logits)
        token_ids = tokens.tolist()
        if NOT_FINITE in token_ids:
            raise UserError("The model's logits are not finite: its weights have diverged, or overflow in this dtype.")
        continuing_rows = []
        for row, (request, token) in enumerate(zip(batch, token_ids, strict=True)):
            context_start = request.context_start
            request.append(token)
            if not request.finished and request.context_start == context_start:
                continuing_rows.append(row)
            yield request
        if not continuing_rows or position == padded_limit:  # At that limit, rows start afresh with less padding.
            return
        if len(continuing_rows) < len(batch):
            batch = [batch[row] for row in continuing_rows]
            rows = to_device(continuing_rows, tokens.device)
            tokens = tokens[rows]
            decoder.keep(rows)
        with eval_mode(model):
            logits = decoder(tokens)


def _sample_next(batch: list[Request], logits: Tensor) -> Tensor:
    """Each request's next token, from its row of logits. Those with the same settings are sampled together."""
    groups = defaultdict(list)
    for row, request in enumerate(batch):
        for processor in request.logits_processors:
            logits[row] = processor(to_device([request.tokens], logits.device), logits[row, None])[0]
        params = request.params
        groups[params.temperature, params.top_k, params.top_p, params.repetition_penalty, params.vocab_size].append(row)

    def sample_group(requests: list[Request], logits: Tensor) -> Tensor:
        params = requests[0].params
        logits = apply_repetition_penalty(logits, [each.tokens for each in requests], params.repetition_penalty)
        return sample(logits, params, [each.next_seed() for each in requests])

    if len(groups) == 1:
        return sample_group(batch, logits)
    tokens = logits.new_empty(len(batch), dtype=torch.int64)
    for rows in groups.values():
        index = to_device(rows, logits.device)
        tokens[index] = sample_group([batch[row] for row in rows], logits[index])
    return tokens


def batches_by_length(
    items: list[Item], batch_size: int, length: Callable[[Item], int], fit: Callable[[list[Item]], bool]
) -> Iterator[list[Item]]:
    """Fill each batch for as long as its items `fit`. The longest come first, so a lack of memory shows at once."""
    batch: list[Item] = []
    for item in sorted(items, key=length, reverse=True):
        if batch and (len(batch) == batch_size or not fit(batch + [item])):
            yield batch
            batch = []
        batch.append(item)
    if batch:
        yield batch


def prefill(model: LanguageModel, prompts: Sequence[Sequence[int]], state: State) -> Tensor:
    """Run the prompts into `state`, and return the logits [rows, vocab] of the token that follows each.

    Shorter prompts are padded on the left. The padding is a document of its own, which the prompt cannot attend to.
    So prompts of unequal length need a network that `pads_left`, and an empty state.
    """
    tokens, context = padded_left(prompts, device_of(model))
    with eval_mode(model):
        for start in range(0, tokens.shape[1], PREFILL_CHUNK):
            chunk = context.of_chunk(tokens, None, context.positions, slice(start, start + PREFILL_CHUNK))
            with chunk:
                logits = model.network(chunk.inputs, state=state, last_only=True, positions=chunk.positions)
    return logits[:, -1]


def padded_left(prompts: Sequence[Sequence[int]], device: torch.device) -> tuple[Tensor, BatchContext]:
    """The prompts as rows that end together, and a context with their position ids if any is padded."""
    width = max(map(len, prompts))
    tokens = to_device([[0] * (width - len(prompt)) + list(prompt) for prompt in prompts], device)
    if min(map(len, prompts)) == width:
        return tokens, BatchContext()
    rows = [list(range(width - len(prompt))) + list(range(len(prompt))) for prompt in prompts]
    positions = torch.tensor(rows, device="cpu")
    on_device = positions.to(device, non_blocking=device.type == "cuda")
    return tokens, BatchContext(positions=positions).moved(tokens, None, on_device, lambda x: x)


def select_rows(model: LanguageModel, state: State, rows: Sequence[int]) -> State:
    """A copy of these rows of a state. A row may repeat."""
    return state.select(to_device(rows, device_of(model)))


def device_of(model: LanguageModel) -> torch.device:
    return next(model.network.parameters()).device


@contextmanager
def eval_mode(model: LanguageModel) -> Iterator[None]:
    """Turn off gradients and dropout, and run compiled blocks eagerly: each new shape would compile them again."""
    in_training = [module for module in model.modules() if module.training] if model.training else []
    for module in in_training:
        module.training = False
    try:
        eager = torch.compiler.set_stance("force_eager") if model.config.compile else nullcontext()
        # Not `inference_mode`: FSDP and ZeRO keep tensors that are made here, and go on to train with them.
        # The empty context lets an objective sample inside its loss, without the training batch's position ids.
        with eager, torch.no_grad(), BatchContext():
            yield
    finally:
        for module in in_training:
            module.training = True
