"""The log-probabilities of completions, with gradients. A prompt is read once, however many completions it has."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..batch import IGNORE
from ..inference.generation import padded_left
from ..inference.sampling import to_device
from ..models.network import Network, State
from ..ops.loss import HeadWeights, linear_token_losses, token_losses
from .sampling import Completion, padded_rows

# Padding, in tokens, that a further pass must save. Each pass reads all the weights.
_CPU_PASS, _ACCELERATOR_PASS = 128, 4096


class TokenLogProbs(NamedTuple):
    """Flat tensors, which have places for padding too."""

    values: Tensor
    rows: Tensor  # The index of each token's completion.
    is_token: Tensor  # False at padding.


def can_share_prompts(network: Network, completions: Sequence[Completion]) -> bool:
    """Padding takes up positions too, so the longest prompt and the longest completion must fit together."""
    longest = max((len(each.prompt.ids) for each in completions), default=0)
    longest += max((len(each.ids) for each in completions), default=0)
    return network.shares_prompts and longest - 1 <= (network.max_positions or longest)


def completion_log_probs(
    network: Network, completions: Sequence[Completion], temperature: float, shares_prompts: bool, device: torch.device
) -> TokenLogProbs:
    """The log-probability of each sampled token. Even without completions, every weight gets a gradient.

    A sharded network makes the same passes whatever the completions, given the same `shares_prompts`.
    """
    prompts = list(dict.fromkeys(tuple(each.prompt.ids) for each in completions))
    per_token = True if temperature == 1 else partial(_losses_at, temperature)
    parts: list[tuple[Tensor, ...]] = []

    def add(losses: Tensor, targets: Tensor, rows: Sequence[int]) -> None:
        owners = to_device(rows or [0], device)[:, None].expand(targets.shape)
        parts.append((-losses.flatten(), owners.flatten(), targets.flatten() != IGNORE))

    state = State()
    if shares_prompts:
        numbers = {prompt: number for number, prompt in enumerate(prompts)}
        prompt_of = [numbers[tuple(each.prompt.ids)] for each in completions]
        tokens, context = padded_left(prompts or [[0]], device)
        with context:
            logits = network(tokens, state=state, last_only=True, positions=context.positions)[:, -1]
        first_ids = to_device([each.ids[0] for each in completions] or [IGNORE], device)
        logits = logits.float().index_select(0, to_device(prompt_of or [0], device)) / temperature
        add(token_losses(logits, first_ids), first_ids[:, None], list(range(len(completions))))
        contexts, targets = [each.ids[:1] for each in completions], [each.ids[1:] for each in completions]
    else:
        contexts, targets = [each.prompt.ids for each in completions], [each.ids for each in completions]

    lengths = {row: len(contexts[row]) + len(ids) - 1 for row, ids in enumerate(targets) if ids}
    passes = [list(lengths)] if network.is_sharded else list(_of_like_length(lengths, device))
    for rows in passes if passes or parts else [[]]:
        batch = padded_rows([contexts[row] for row in rows], [targets[row] for row in rows], device)
        own_state: Any = None
        if shares_prompts:
            own_state = state.select(to_device([prompt_of[row] for row in rows] or [0], device))
            own_state.memory = dict(own_state.memory)  # FSDP rebuilds what holds gradients, but no defaultdict.
        with batch.context:
            add(network(batch.inputs, batch.targets, own_state, per_token=per_token).loss, batch.targets, rows)
    return TokenLogProbs(*map(torch.cat, zip(*parts, strict=True)))


def _of_like_length(lengths: dict[int, int], device: torch.device) -> Iterator[list[int]]:
    """Divide the rows into passes, so that a few long ones do not pad all the others."""
    least_saving = _CPU_PASS if device.type == "cpu" else _ACCELERATOR_PASS
    waiting = sorted(lengths, key=lengths.__getitem__, reverse=True)
    while waiting:
        width = lengths[waiting[0]]
        savings = [(width - lengths[row]) * (len(waiting) - index) for index, row in enumerate(waiting)]
        end = savings.index(max(savings)) if max(savings) > least_saving else len(waiting)
        yield waiting[:end]
        waiting = waiting[end:]


def _losses_at(temperature: float, hidden: Tensor, head: HeadWeights | None, targets: Tensor) -> Tensor:
    """The cross-entropy of the logits over `temperature`."""
    if head is None:
        return token_losses(hidden.float() / temperature, targets)
    bias = None if head.bias is None else head.bias / temperature
    cooled = head._replace(bias=bias, softcap=head.softcap / temperature)
    return linear_token_losses(hidden / temperature, cooled, targets)[0]
