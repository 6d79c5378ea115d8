"""Sampling parameters, their defaults from a model's generation_config.json, and sampling a batch on its device."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..errors import UserError

NOT_FINITE = -1  # In place of a token, for a row of logits that gives no distribution.

# SplitMix64's constants, as signed numbers.
_GOLDEN, _MIX_1, _MIX_2 = (n - 2**64 for n in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))
_TEMPERATURES = 1e-30, 1e30  # Beyond these, float32 would make it 0 or infinite.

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


def to_device(ids: Sequence[Any], device: torch.device) -> Tensor:
    """A tensor of these integers, whose copy to a GPU is not waited for."""
    return torch.tensor(ids, dtype=torch.int64, device="cpu").to(device, non_blocking=device.type == "cuda")


def apply_repetition_penalty(logits: Tensor, tokens: Sequence[Sequence[int]], penalty: float) -> Tensor:
    """Lower the logits [rows, vocab] of each row's `tokens` as transformers does: divide or multiply, by their sign."""
    if penalty == 1:
        return logits
    distinct = [list(set(row)) for row in tokens]
    most = max(map(len, distinct))
    ids = to_device([row + row[:1] * (most - len(row)) for row in distinct], logits.device)
    logits = logits.float()
    seen = logits.gather(1, ids)
    return logits.scatter(1, ids, torch.where(seen > 0, seen / penalty, seen * penalty))


def sample(logits: Tensor, params: SamplingParams, seeds: Sequence[int]) -> Tensor:
    """A token for each row of logits [rows, vocab], with temperature, top-k and top-p. It never waits for the device.

    A row's token depends only on its logits and its seed, which has 63 bits and serves this one token. It is the one
    whose score is highest after Gumbel noise is added, which a rounding of the logits rarely changes.
    """
    logits = logits[:, : params.vocab_size].float()
    largest = logits.amax(1, keepdim=True)
    if params.temperature == 0:
        return logits.argmax(1).where(largest[:, 0].isfinite(), NOT_FINITE)

    scores = (logits - largest) / min(max(params.temperature, _TEMPERATURES[0]), _TEMPERATURES[1])
    ids = torch.arange(scores.shape[1], device=scores.device).expand(scores.shape)
    if params.top_k or params.top_p < 1:
        scores, ids = scores.topk(min(params.top_k or scores.shape[1], scores.shape[1]))  # The likeliest first.
    if params.top_p < 1:
        is_enough = scores.softmax(1).cumsum(1) >= params.top_p
        scores[:, 1:].masked_fill_(is_enough[:, :-1], -torch.inf)
    winners = (scores + _gumbel_noise(to_device(seeds, scores.device), ids)).argmax(1, keepdim=True)
    return ids.gather(1, winners).where(largest.isfinite(), NOT_FINITE)[:, 0]


def _gumbel_noise(seeds: Tensor, ids: Tensor) -> Tensor:
    """Noise for ids [rows, count], as a hash of each with its row's seed.

    One of torch's generators would serve only one row in a call, and give other numbers on another device.
    """
    bits = torch.add(seeds[:, None], ids, alpha=_GOLDEN)
    bits.bitwise_xor_(bits >> 30).mul_(_MIX_1)
    bits.bitwise_xor_(bits >> 27).mul_(_MIX_2)
    # Floats are finest near 0, so those values give the largest noise, by which an unlikely token wins.
    uniform = bits.float().abs_().mul_(2.0**-63).clamp_(2.0**-63, 1 - 2.0**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()
