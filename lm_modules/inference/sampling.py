"""Sampling parameters, their defaults from a model's generation_config.json, and sampling one token from logits."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..errors import UserError

# Keys of generation_config.json that `generate` and `chat` do not apply, each with the value at which it has no effect.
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
class SamplingParams:
    """How the tokens of one request are sampled, and when it ends.

    Attributes:
        max_tokens: The most tokens to generate.
        temperature: Divides the logits. 0 is greedy decoding.
        top_k: Sample from this many of the likeliest tokens. 0 sets no limit.
        top_p: Then, from the fewest whose probabilities add up to this (nucleus sampling).
        repetition_penalty: Above 1, it makes each token of the prompt and of the completion so far less likely.
        seed: Fixes the samples. torch's global random state is neither used nor changed.
        vocab_size: Never sample ids from here on. A model's vocabulary may be padded beyond its tokenizer's.
        stop_ids: EOS tokens. They end the completion, and are no part of it.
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
            if not getattr(self, name) >= 0:  # Written so that NaN fails too.
                raise UserError(f"{name} must be at least 0, not {getattr(self, name)}.")
        if not 0 < self.top_p <= 1:
            raise UserError(f"top_p must be above 0 and at most 1, not {self.top_p}.")
        if not 0 < self.repetition_penalty < math.inf:
            raise UserError(f"repetition_penalty must be a number above 0, not {self.repetition_penalty}.")


def with_model_defaults(generation_config: Mapping[str, Any], **given: Any) -> dict[str, Any]:
    """Arguments for `SamplingParams`: those given that are not None, over those of generation_config.json.

    A model's values were chosen to go together, so a caller who gives temperature, top_k or top_p gets none of them.
    """
    given = {name: value for name, value in given.items() if value is not None}
    if given.keys() & {"temperature", "top_k", "top_p"}:
        return given

    names = ("temperature", "top_k", "top_p", "repetition_penalty")
    defaults = {name: generation_config[name] for name in names if generation_config.get(name) is not None}
    if generation_config.get("do_sample") is False:
        defaults["temperature"] = 0

    ignored = [name for name, neutral in _NOT_APPLIED.items() if generation_config.get(name) not in (None, neutral)]
    if ignored:
        warnings.warn(f"The model's generation settings have {', '.join(ignored)}, which is not applied.", stacklevel=2)
    return defaults | given


def apply_repetition_penalty(logits: Tensor, tokens: Sequence[int], penalty: float) -> Tensor:
    """Lower the logits [vocab] of `tokens` by transformers' rule: divide positive ones, and multiply the others."""
    if penalty == 1:
        return logits
    logits = logits.float()
    ids = torch.tensor(list(set(tokens)), device=logits.device)
    seen = logits[ids]
    return logits.index_put((ids,), torch.where(seen > 0, seen / penalty, seen * penalty))


def sample(logits: Tensor, params: SamplingParams, generator: torch.Generator) -> int:
    """Sample one token from logits [vocab], with temperature, top-k and top-p. `generator` is on the CPU."""
    logits = logits[: params.vocab_size]
    largest, likeliest = logits.max(0)
    if not largest.isfinite():
        raise UserError("The model's logits are not finite: its weights have diverged, or overflow in this dtype.")
    if params.temperature == 0:
        return int(likeliest)

    # In float64, since a tiny temperature would round to 0 in float32.
    logits = ((logits - largest).cpu().double() / params.temperature).float()
    if not params.top_k and params.top_p == 1:
        return int(torch.multinomial(logits.softmax(0), 1, generator=generator))

    top_k = min(params.top_k or len(logits), len(logits))
    logits, ids = logits.topk(top_k)  # Sorted, the likeliest first.
    probabilities = logits.softmax(0)
    if params.top_p < 1:
        nucleus_size = int((probabilities.cumsum(0) < params.top_p).sum()) + 1
        probabilities = probabilities[:nucleus_size]
    return int(ids[torch.multinomial(probabilities, 1, generator=generator)])
