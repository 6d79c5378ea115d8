"""transformers' generation_config.json: the sampling defaults and the stop tokens that go with a model's weights."""

import warnings
from pathlib import Path
from typing import Any

from ..data.examples.chat import Chat
from ..data.tokenizers import Tokenizer, read_json
from ..errors import UserError
from ..models.conversion import Settings

GENERATION_CONFIG = "generation_config.json"
TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")


def read_generation_config(file: Path) -> dict[str, Any]:
    if not file.is_file():
        return {}
    try:
        generation = read_json(file)
        if not all(isinstance(token, int) for token in stop_ids(generation)):
            raise UserError(f"In {file}, eos_token_id must be a token's id or a list of them.")
    except UserError as error:
        warnings.warn(f"The weights load without their generation settings. {error}", stacklevel=2)
        return {}
    return generation


def stop_ids(generation: Settings) -> list[int]:
    """The EOS ids in generation settings, which hold none, one or a list."""
    stops = generation.get("eos_token_id")
    if stops is None:
        return []
    return stops if isinstance(stops, list) else [stops]


def id_or_list(ids: list[int]) -> int | list[int]:
    return ids[0] if len(ids) == 1 else ids


def generation_as_trained(generation: Settings, tokenizer: Tokenizer | None) -> dict[str, Any]:
    """The generation settings that came with the weights, with the BOS and EOS tokens that training has used since."""
    generation = dict(generation)
    if tokenizer is None:
        return generation
    if tokenizer.start_ids:
        generation["bos_token_id"] = tokenizer.start_ids[0]
    inherited = stop_ids(generation)
    trained = stop_ids({"eos_token_id": tokenizer.eos_id})
    if "stops" in tokenizer.chat:
        trained = Chat(tokenizer).stop_ids
    if not set(trained) <= set(inherited):
        if tokenizer.eos_id not in inherited:  # They are the stops of a tokenizer that this one replaced.
            inherited = []
        generation["eos_token_id"] = id_or_list(list(dict.fromkeys(trained + inherited)))
    return generation
