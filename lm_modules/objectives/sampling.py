"""Sample completions from the model that is being trained, and lay them out as rows to train on."""

import hashlib
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..batch import IGNORE, Batch, Prompt, PromptSet
from ..data.tokenizers.builtin import PLAIN_CHAT, RWKV_CHAT
from ..errors import UserError
from ..inference.during_training import rank_sync
from ..inference.generation import eval_mode, run_requests
from ..inference.sampling import SamplingParams
from ..inference.text import TextGenerator, TextRequest
from ..models.module import LanguageModel


class Completion(NamedTuple):
    prompt: Prompt
    ids: list[int]  # All that was sampled, with the end token.
    text: str  # Without it, and without special tokens.
    cut_off: bool  # Whether it reached the limit on its length, and did not end by itself.


class _Request(TextRequest):
    """It also keeps the token that ends it, which is trained on."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.sampled: list[int] = []

    def append(self, token: int) -> None:
        super().append(token)
        self.sampled.append(token)


def trainer_of(model: LanguageModel) -> Any:
    """The model's Trainer, or None in a loop of the user's own."""
    try:
        return model.trainer
    except RuntimeError:
        return None


def prompts_of(model: LanguageModel, batch: Batch) -> PromptSet:
    if batch.prompts is None:
        name = type(model.objective).__name__
        raise UserError(f"{name} samples from prompts, and this batch has none. Use TokenData(..., prompts=True).")
    return batch.prompts


def sample_completions(
    model: LanguageModel,
    prompts: Sequence[Prompt],
    count: int,
    params: SamplingParams,
    batch_size: int,
    window: int | None,
) -> tuple[list[Completion], float]:
    """So many completions of each prompt in turn, and the sum of the entropy over all their tokens.

    Each depends only on the weights, its prompt's seed and its number. Where the weights are sharded, every rank must
    make this call, with any number of prompts.

    Args:
        params: Without `stop_ids`, which the model and its tokenizer give.
        batch_size: The most completions that are sampled at once.
        window: The most tokens in a prompt and its completion together.
    """
    requests = _requests(model, prompts, count, params, window)
    entropies = []

    def add_entropy(logits: Tensor) -> None:
        log_probs = (logits[:, : params.vocab_size].float() / params.temperature).log_softmax(1)
        entropies.append(-(log_probs.exp() * log_probs).nansum())

    in_step = rank_sync(model.trainer, model) if model.network.is_sharded else nullcontext()
    whole_groups = max(batch_size - batch_size % count, min(batch_size, count))
    with eval_mode(model), in_step:
        for _ in run_requests(model, requests, whole_groups, on_logits=add_entropy):
            pass
    torch.clear_autocast_cache()  # Its copies of the weights were made without gradients.
    completions = []
    for index, request in enumerate(requests):
        completions.append(Completion(prompts[index // count], request.sampled, request.text, not request.stopped))
    return completions, float(torch.stack(entropies).sum()) if entropies else 0.0


def _requests(
    model: LanguageModel, prompts: Sequence[Prompt], count: int, params: SamplingParams, window: int | None
) -> list[_Request]:
    # Its temperature sets the model's own sampling settings aside.
    generator = TextGenerator(model, params.max_tokens, temperature=params.temperature)
    tokenizer, chat = generator.tokenizer, generator.chat
    stop_ids = generator.params.stop_ids
    text_stops = ["\n\n"] if tokenizer.eos_id is None else []  # As in `Tokenizer.end_ids`.
    # The built-in formats, and SentencePiece, put a space before a reply that is no part of it.
    strips = chat.template in (PLAIN_CHAT, RWKV_CHAT) or tokenizer.decode(tokenizer.encode("a")) == " a"

    requests = []
    for prompt in prompts:
        room = params.max_tokens if window is None else window - len(prompt.ids)
        if room < 1:
            raise UserError(
                f"{prompt.place}: the prompt has {len(prompt.ids):,} tokens, which leaves no room for a completion in "
                f"{window:,} positions. Set a shorter data.ctx_len, with data.overlong drop."
            )
        is_chat = not isinstance(prompt.content, str)
        stops = generator.stop_strings + (chat.stop_strings if is_chat else text_stops)
        for number in range(count):
            seed = int.from_bytes(hashlib.sha256(f"{prompt.seed} {number}".encode()).digest()[:8], "big")
            own = replace(params, max_tokens=min(params.max_tokens, room), seed=seed, stop_ids=stop_ids)
            requests.append(_Request(model, prompt.ids, own, stops, is_chat and strips))
    return requests


def padded_rows(contexts: Sequence[list[int]], targets: Sequence[list[int]], device: torch.device) -> Batch:
    """A row for each context, in which the `targets` that follow it are scored. Without any, one masked row."""
    rows = [(context + ids)[:-1] for context, ids in zip(contexts, targets, strict=True)]
    width = max([1, *map(len, rows)])
    input_rows = [row + [0] * (width - len(row)) for row in rows] or [[0]]
    target_rows = [[IGNORE] * (len(row) - len(ids)) + ids for row, ids in zip(rows, targets, strict=True)]
    target_rows = [row + [IGNORE] * (width - len(row)) for row in target_rows] or [[IGNORE]]
    return Batch(*torch.tensor([input_rows, target_rows], device="cpu")).to(device)
