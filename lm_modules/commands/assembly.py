"""Build the data and the model so that they fit each other."""

from typing import Any

import torch

from ..data.datamodule import TokenData
from ..errors import UserError
from ..models.module import LanguageModel
from .model_choice import ModelChoice


def make_data(settings: dict[str, Any], choice: ModelChoice) -> TokenData:
    """The DataModule, not yet opened, with the tokenizer and vocabulary of any weights."""
    data = TokenData(**settings | {"vocab_size": settings["vocab_size"] or choice.settings.get("vocab_size", 0)})
    if choice.weights is not None:
        data.adopt(choice.weights.tokenizer_record, choice.weights.settings["vocab_size"])
    return data


def make_model(choice: ModelChoice, data: TokenData) -> LanguageModel:
    """The model on the meta device. The strategy fills it, after it has decided what each process holds."""
    settings, weights = dict(choice.settings), choice.weights
    has_data = bool(data.settings.paths)  # A dry run may have none.
    needed = data.vocab_size if has_data else data.settings.vocab_size
    if not settings.get("vocab_size"):
        settings["vocab_size"] = needed if weights is None else weights.settings["vocab_size"]
    if weights is None or "ctx_len" not in weights.fixed:
        settings["ctx_len"] = max(settings.get("ctx_len", 0), data.ctx_len)
    assert choice.model_class is not None
    with torch.device("meta"):
        model = choice.model_class(**settings) if weights is None else weights.build(**settings)
    if needed > model.vocab_size:
        raise UserError(
            f"The data has {needed:,} token ids, and the model only {model.vocab_size:,}. "
            + ("Set model.vocab_size to 0 to take the data's." if weights is None else "Use the model's own tokenizer.")
        )
    limit = model.network.max_positions
    if limit is not None and data.ctx_len > limit:
        raise UserError(f"data.ctx_len is {data.ctx_len}, and this model has only {limit} positions.")
    if has_data:
        model.tokenizer_record = data.tokenizer_record or model.tokenizer_record
    return model
