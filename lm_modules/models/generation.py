"""Sampling from any of the models, one token at a time."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ..errors import UserError
from .module import LanguageModel
from .network import State

PROMPT_CHUNK = 1024  # Reading a prompt in pieces bounds the activations' memory.


def generate(
    model: LanguageModel,
    prompt_ids: Sequence[int],
    max_tokens: int,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    seed: int | None = None,
    vocab_size: int | None = None,
    stop: int | None = None,
) -> Iterator[int]:
    """Yield the tokens that follow a prompt, each as soon as it is drawn.

    A transformer looks back no further than it was trained to: from a full window it keeps the newer half.

    Args:
        model: The model, in any mode. Dropout is off while it generates.
        prompt_ids: At least one token.
        max_tokens: The most tokens to yield.
        temperature: Divides the logits. 0 always takes the likeliest token.
        top_k: Draw from this many of the likeliest tokens. 0 sets no limit.
        top_p: Then, from the fewest whose probabilities add up to this.
        seed: Fixes the draws. torch's global random state is neither used nor changed.
        vocab_size: Never draw ids from here on, as where the model's vocabulary is padded beyond the tokenizer's.
        stop: End, without yielding it, at this token.
    """
    for name, value in {"max_tokens": max_tokens, "temperature": temperature, "top_k": top_k}.items():
        if not value >= 0:
            raise UserError(f"{name} must be at least 0, not {value}.")
    if not 0 < top_p <= 1:
        raise UserError(f"top_p must be above 0 and at most 1, not {top_p}.")
    if len(prompt_ids) == 0:
        raise UserError("The prompt must have at least one token.")
    for token in prompt_ids:
        if not 0 <= token < model.vocab_size:
            raise UserError(f"The prompt has token {token}, but the model knows only {model.vocab_size} ids.")
    generator = torch.Generator()
    generator.manual_seed(generator.seed() if seed is None else seed % 2**64)

    def tokens() -> Iterator[int]:  # Nested, so that the checks above run at the call and not at the first token.
        window = model.network.max_positions or model.settings.get("n_positions")
        recent = deque(prompt_ids, maxlen=window)
        state, unread = State(), list(recent)
        for _ in range(max_tokens):
            if window and state.position + len(unread) > window:
                state, unread = State(), list(recent)[window // 2 :]
            token = draw(_next_logits(model, unread, state)[:vocab_size], temperature, top_k, top_p, generator)
            if token == stop:
                return
            yield token
            recent.append(token)
            unread = [token]

    return tokens()


def draw(logits: Tensor, temperature: float, top_k: int, top_p: float, generator: torch.Generator) -> int:
    """One token from logits [vocab]."""
    best, token = logits.max(0)
    if not best.isfinite():
        raise UserError("The model's logits are not finite: its weights have diverged, or overflow in this dtype.")
    if temperature == 0:
        return int(token)
    logits = ((logits - best).cpu().double() / temperature).float()
    ids = None
    if top_k or top_p < 1:
        logits, ids = logits.topk(min(top_k or len(logits), len(logits)))
    probabilities = logits.softmax(0)
    if top_p < 1:
        probabilities = probabilities[: int((probabilities.cumsum(0) < top_p).sum()) + 1]
    choice = torch.multinomial(probabilities, 1, generator=generator)
    return int(choice if ids is None else ids[choice])


def _next_logits(model: LanguageModel, tokens: list[int], state: State) -> Tensor:
    # The modes are set for each token, since the caller's own code runs between tokens.
    device = next(model.parameters()).device
    with torch.inference_mode(), _evaluating(model):
        for chunk in torch.tensor([tokens], device=device).split(PROMPT_CHUNK, 1):
            logits = model.network(chunk, state=state, last_only=True)
    return logits[0, -1]


@contextmanager
def _evaluating(model: LanguageModel) -> Iterator[None]:
    """Turn off dropout, and compiled blocks, which would compile again for each new shape."""
    training: list[nn.Module] = [module for module in model.modules() if module.training] if model.training else []
    for module in training:
        module.training = False
    try:
        if model.settings["compile"]:
            with torch.compiler.set_stance("force_eager"):
                yield
        else:
            yield
    finally:
        for module in training:
            module.training = True
