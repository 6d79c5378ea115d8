"""The reference that DPO and GRPO hold a model to: its first weights."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ..errors import UserError
from ..models import lora
from ..models.module import LanguageModel


def reference_modules(model: LanguageModel) -> dict[str, nn.Module]:
    """A frozen copy of the network. Under LoRA, the model without its adapters serves instead."""
    if not model.config.lora_rank:
        return {"reference": copy.deepcopy(model.network).requires_grad_(False)}
    if model.config.added_tokens:
        name = type(model.objective).__name__
        raise UserError(
            f"Under LoRA, added_tokens trains the embedding, which {name}'s reference shares. Add them first."
        )
    return {}


@contextmanager
def reference_network(model: LanguageModel) -> Iterator[Any]:
    """The reference, for use in this context, in which gradients are off."""
    with torch.no_grad():
        if not model.config.lora_rank:
            yield model.get_submodule("reference")
            return
        with lora.without_adapters(model.network):
            yield model.network
