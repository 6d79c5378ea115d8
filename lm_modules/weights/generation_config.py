"""transformers' generation_config.json: the tokens that stop a model, and its sampling defaults."""

import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..data.examples.chat import Chat
from ..data.tokenizers import Tokenizer, read_json
from ..errors import UserError

FILE = "generation_config.json"
_ABOUT_THE_FILE = ("transformers_version", "_from_model_config")


def read_generation(folder: Path, fallback: Mapping[str, Any], tokenizer: Tokenizer | None) -> dict[str, Any]:
    """The folder's settings, over those of `fallback`. The tokenizer's end token always stops the model."""
    try:
        stored = read_json(folder / FILE) if (folder / FILE).is_file() else {}
        if not all(isinstance(token, int) for token in stop_ids(stored)):
            raise UserError(f"In {folder / FILE}, eos_token_id must be a token's id or a list of them.")
    except UserError as error:
        warnings.warn(f"The weights load without their generation settings. {error}", stacklevel=2)
        stored = {}
    layers = [*fallback.items(), *stored.items()]
    generation = {key: value for key, value in layers if value is not None and key not in _ABOUT_THE_FILE}
    stops = stop_ids(generation)
    if tokenizer and tokenizer.eos_id is not None and tokenizer.eos_id not in stops:
        generation["eos_token_id"] = [*stops, tokenizer.eos_id] if stops else tokenizer.eos_id
    return generation


def as_trained(generation: Mapping[str, Any], tokenizer: Tokenizer | None) -> dict[str, Any]:
    """The settings that came with the weights, with the start and end tokens that training has used since."""
    generation = dict(generation)
    if tokenizer is None:
        return generation
    if tokenizer.start_ids:
        generation["bos_token_id"] = tokenizer.start_ids[0]
    inherited = stop_ids(generation)
    trained = Chat(tokenizer).stop_ids if "stops" in tokenizer.chat else stop_ids({"eos_token_id": tokenizer.eos_id})
    if not set(trained) <= set(inherited):
        # If they lack even the end token, they are the stops of a tokenizer that this one replaced.
        stops = list(dict.fromkeys(trained + (inherited if tokenizer.eos_id in inherited else [])))
        generation["eos_token_id"] = stops if len(stops) > 1 else stops[0]
    return generation


def write_generation(generation: Mapping[str, Any], folder: Path) -> None:
    (folder / FILE).write_text(json.dumps(generation, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def stop_ids(generation: Mapping[str, Any]) -> list[int]:
    stops = generation.get("eos_token_id")
    return [] if stops is None else stops if isinstance(stops, list) else [stops]
