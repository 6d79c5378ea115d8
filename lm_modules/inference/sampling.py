"""How a token is chosen from logits, and when choosing ends."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..errors import UserError

# Keys of generation_config.json that would change the text, each with the value at which it does nothing.
_NOT_APPLIED = {
    "min_p": 0,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "num_beams": 1,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "bad_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
}


@dataclass(frozen=True)
class Sampling:
    """The settings of one generation.

    Attributes:
        max_tokens: The most tokens to draw.
        temperature: Divides the logits. 0 always takes the likeliest token.
        top_k: Draw from this many of the likeliest tokens. 0 sets no limit.
        top_p: Then, from the fewest whose probabilities add up to this.
        repetition_penalty: Above 1, it makes each token of the prompt and of the text so far less likely.
        seed: Fixes the draws. torch's global random state is neither used nor changed.
        vocab_size: Never draw ids from here on, as where the model's vocabulary is padded beyond the tokenizer's.
        stop_ids: Tokens that end the text, and are no part of it.
    """

    max_tokens: int
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    vocab_size: int | None = None
    stop_ids: frozenset[int] = frozenset()

    def __post_init__(self) -> None:
        for name in ("max_tokens", "temperature", "top_k"):
            if not getattr(self, name) >= 0:
                raise UserError(f"{name} must be at least 0, not {getattr(self, name)}.")
        if not 0 < self.top_p <= 1:
            raise UserError(f"top_p must be above 0 and at most 1, not {self.top_p}.")
        if not 0 < self.repetition_penalty < math.inf:
            raise UserError(f"repetition_penalty must be a number above 0, not {self.repetition_penalty}.")


def with_defaults(generation: Mapping[str, Any], **given: Any) -> dict[str, Any]:
    """The settings that are not None, over those of a model's generation_config.json.

    A model's settings were chosen to go together. So whoever gives a temperature, top_k or top_p gets none of them.
    """
    given = {name: value for name, value in given.items() if value is not None}
    if given.keys() & {"temperature", "top_k", "top_p"}:
        return given
    names = ("temperature", "top_k", "top_p", "repetition_penalty")
    own = {name: generation[name] for name in names if generation.get(name) is not None}
    if generation.get("do_sample") is False:
        own["temperature"] = 0
    if left := [name for name, idle in _NOT_APPLIED.items() if generation.get(name) not in (None, idle)]:
        warnings.warn(f"The model's generation settings have {', '.join(left)}, which is not applied.", stacklevel=2)
    return own | given


def penalised(logits: Tensor, tokens: Sequence[int], penalty: float) -> Tensor:
    """Logits [vocab] with those of `tokens` lowered, by transformers' rule: divided if positive, else multiplied."""
    if penalty == 1:
        return logits
    ids, logits = torch.tensor(list(set(tokens)), device=logits.device), logits.float()
    seen = logits[ids]
    return logits.index_put((ids,), torch.where(seen > 0, seen / penalty, seen * penalty))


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
