"""Call a transformers model on packed rows, from a cache, or for its hidden states, as far as its `Abilities` go."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ...ops.loss import HeadWeights
from ..layers.heads import Head, PerToken
from .config import rope_of

# The argument, and the output, that holds a model's KV cache or recurrent state. The name varies by model and version.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


@dataclass(frozen=True)
class Abilities:
    """What `probe` has found out about an architecture. The defaults are the plain path, which suits any model.

    Attributes:
        is_causal: Whether a token's logits are free of the tokens after it.
        packs: Whether position ids that restart keep the documents of a row apart.
        logit_scale: If not None, the logits are the head's output times this, and capped at any `softcap`.
        cache: The most new tokens that its cache takes at once: `many`, `one`, or `none` if it is wrong or missing.
        needs_positions: Whether it must be given position ids to go on from its cache.
        pads_left: Whether its cache honours a mask over padding.
        has_aux_loss: Whether its loss has a term beside the cross-entropy, such as a router's.
        idle: The prefixes of the parts that text never reaches, such as a vision tower.
        dead: The projections that cannot take an adapter, such as those whose calls get no gradient.
        failure: Why it could not be probed, if it could not.
    """

    is_causal: bool = True
    packs: bool = False
    logit_scale: float | None = None
    softcap: float = 0.0
    cache: Literal["many", "one", "none"] = "none"
    needs_positions: bool = False
    pads_left: bool = False
    has_aux_loss: bool = False
    idle: tuple[str, ...] = ()
    dead: frozenset[str] = frozenset()
    failure: str = ""


class WrappedHead(Head):
    """Takes the place of a model's own head, with the same weights, so that the loss can be fused into it."""

    def __init__(self, head: nn.Linear, logit_scale: float, softcap: float) -> None:
        with torch.device("meta"):
            super().__init__(head.in_features, head.out_features)
        self.weight, self.bias = head.weight, head.bias
        self.logit_scale, self.softcap = logit_scale, softcap
        self._inputs: list[Tensor] | None = None

    @contextmanager
    def intercepting(self) -> Iterator[list[Tensor]]:
        """Collect the hidden states that the model passes to its head, and give it one column in place of logits."""
        self._inputs = []
        try:
            yield self._inputs
        finally:
            self._inputs = None

    def forward(self, hidden: Tensor, targets: Tensor | None = None, per_token: PerToken = False) -> Any:
        if self._inputs is None:
            return super().forward(hidden, targets, per_token)
        self._inputs.append(hidden)
        return hidden[..., :1].clone()

    def score(self, hidden: Tensor, weights: HeadWeights, targets: Tensor, per_token: PerToken) -> Any:
        """The model scales and caps its logits after this layer. For the loss, that happens here."""
        bias: Tensor | None = self.bias
        if self.logit_scale != 1:
            hidden = hidden * self.logit_scale
            bias = None if bias is None else bias * self.logit_scale
        return super().score(hidden, weights._replace(bias=bias, softcap=self.softcap), targets, per_token)


def run_model(
    model: Any,
    abilities: Abilities,
    tokens: Tensor,
    positions: Tensor | None = None,
    memory: dict[str, Any] | None = None,
    last_only: bool = False,
    **options: Any,
) -> Any:
    """transformers' output. It may have logits for earlier tokens too, before those that were asked for.

    Args:
        positions: Position ids, if the rows are packed.
        memory: What earlier calls have left. It is advanced. Where the cache cannot serve, all is read again.
        options: Further arguments for the model.
    """
    arguments = _argument_names(type(model).forward)
    cache_name = next((name for name in _CACHE_NAMES if name in arguments), None)
    if last_only and "logits_to_keep" in arguments:
        options["logits_to_keep"] = 1
    uses_cache = False
    if memory is not None:
        uses_cache = cache_name is not None and _can_cache(abilities, positions, last_only)
        cache, new = memory.pop("cache", None), tokens.shape[1]
        tokens, positions = _with_history(memory, tokens, positions)
        total = tokens.shape[1]
        if uses_cache and positions is not None:  # All before a row's last document is padding.
            options["attention_mask"] = (
                torch.arange(total, device=tokens.device) >= total - 1 - positions[:, -1:]
            ).long()
        elif uses_cache and abilities.needs_positions:
            options["position_ids"] = torch.arange(total, device=tokens.device).expand(tokens.shape)
        takes_new = abilities.cache == "many" or new == 1
        if uses_cache and cache is not None and takes_new and _rope_is_unchanged(model.config, total - new, total):
            options[str(cache_name)] = cache
            tokens = tokens[:, -new:]
    if cache_name:
        options["use_cache"] = uses_cache
    given_positions = options.get("position_ids", positions)
    if given_positions is not None:
        options["position_ids"] = given_positions[:, -tokens.shape[1] :]
    with _documents_from(positions, is_padded=uses_cache and positions is not None):
        output = model(input_ids=tokens, return_dict=True, **options)
    if memory is not None and uses_cache:
        memory["cache"] = output[cache_name]
    return output


@functools.cache
def _argument_names(forward: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(forward).parameters)


def _can_cache(abilities: Abilities, positions: Tensor | None, last_only: bool) -> bool:
    """With a cache, a mask shows a row only its last document. So no logits of an earlier one may be wanted."""
    if abilities.cache == "none" or positions is None:
        return abilities.cache != "none"
    return abilities.pads_left and (last_only or positions.shape[1] == 1 or bool(positions[:, 1:].all()))


def _with_history(memory: dict[str, Any], tokens: Tensor, positions: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """All tokens so far, and their position ids if any were given. The memory gains the new ones."""
    earlier = memory.get("tokens", tokens[:, :0])
    memory["tokens"] = torch.cat((earlier, tokens), 1)
    if positions is None:
        return memory["tokens"], None
    if "positions" not in memory:
        memory["positions"] = torch.arange(earlier.shape[1], device=tokens.device).expand(earlier.shape)
    memory["positions"] = torch.cat((memory["positions"], positions.expand(tokens.shape)), 1)
    return memory["tokens"], memory["positions"]


def _rope_is_unchanged(config: Any, past: int, total: int) -> bool:
    """Two kinds of RoPE take other frequencies for a longer sequence. The cached keys then have the wrong ones."""
    rope = rope_of(config)
    if rope.get("rope_type") == "longrope":
        return not past <= rope["original_max_position_embeddings"] < total
    return rope.get("rope_type") != "dynamic" or total <= config.get_text_config().max_position_embeddings


@contextmanager
def _documents_from(positions: Tensor | None, is_padded: bool) -> Iterator[None]:
    """Tell transformers' masks where the documents lie, and of padding. Its own search would wait for a GPU."""
    from transformers import masking_utils

    search, needs_no_mask = masking_utils.find_packed_sequence_indices, masking_utils._ignore_causal_mask_sdpa
    if is_padded:
        masking_utils._ignore_causal_mask_sdpa = lambda *_, **__: False
    masking_utils.find_packed_sequence_indices = lambda position_ids: (
        None if positions is None else (position_ids == 0).cumsum(-1)
    )
    try:
        yield
    finally:
        masking_utils.find_packed_sequence_indices, masking_utils._ignore_causal_mask_sdpa = search, needs_no_mask


@contextmanager
def aux_loss_only(model: Any, tokens: Tensor, is_token: Tensor, masks_blocks: bool = False) -> Iterator[dict[str, Any]]:
    """Yield the arguments with which the model's `loss` is all that it adds to the cross-entropy.

    Args:
        is_token: False at padding, which a router's loss does not count.
        masks_blocks: Give the blocks that mask too. Only the padding's own logits show it, and with a mask transformers
            waits for a GPU, and lets packed documents see each other.
    """

    def without_mask(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        return None if masks_blocks else (args, kwargs | {"attention_mask": None})

    cross_entropy = model.loss_function
    model.loss_function = lambda *_, **__: torch.zeros((), device=tokens.device)
    try:
        with model.base_model.register_forward_pre_hook(without_mask, with_kwargs=True):
            yield {"labels": tokens, "attention_mask": is_token.long()}
    finally:
        model.loss_function = cross_entropy
