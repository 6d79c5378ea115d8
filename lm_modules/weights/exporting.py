"""Write weights for other programs: RWKV-LM's `.pth`, or a transformers folder."""

import json
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..data.tokenizers import from_record
from ..errors import UserError
from ..models.conversion import Inexpressible
from ..models.huggingface.config import causal_model, config_object
from ..models.huggingface.module import HuggingFaceLM
from ..models.module import LanguageModel
from ..models.rwkv.module import RWKV
from .pretrained import OWN


def rwkv_files(model: LanguageModel, dtype: torch.dtype | None) -> tuple[dict[str, Tensor], str]:
    """RWKV-LM's state dict, and the text of the record to put beside it. `model` is empty, and has a `source`."""
    if not isinstance(model, RWKV):
        raise UserError(f"RWKV-LM's format holds only RWKV, and this is a {type(model).__name__}. Use --format hf.")
    # A view would bring all of the storage beneath it into the file.
    tensors = {name: tensor.clone() for name, tensor in _source(model, dtype).items()}
    return model.plain_weights(tensors), json.dumps(model.record(), indent=1)


def transformers_model(model: LanguageModel, dtype: torch.dtype | None) -> Any:
    """transformers' model around the `source` of an empty `model`, fit to be saved and no more."""
    tensors = _source(model, dtype)
    if isinstance(model, HuggingFaceLM):
        config, tensors = model.settings["config"], {name.removeprefix("model."): x for name, x in tensors.items()}
    else:
        config, tensors = _convert(model, tensors)
    has_own_tokens = isinstance(model, HuggingFaceLM) and config.get("vocab_size") == model.vocab_size
    if model.tokenizer_record is not None and not has_own_tokens and "text_config" not in config:
        tokenizer = from_record(model.tokenizer_record)
        special = {"bos_token_id": next(iter(tokenizer.start_ids), None), "eos_token_id": tokenizer.eos_id}
        config = config | special | {"pad_token_id": None, "vocab_size": model.vocab_size}

    trusted = model.settings.get("trust_remote_code", False)
    with torch.device("meta"):
        result = causal_model(config_object(config, trusted, model.vocab_size), trusted)
    result.load_state_dict(tensors, assign=True)
    result.tie_weights()
    return result


def save_transformers(result: Any, tokenizer_record: dict[str, Any] | None, folder: Path) -> None:
    """Write the result of `transformers_model`, in shards where it is large, and its tokenizer."""
    if tokenizer_record is not None:
        from_record(tokenizer_record).save_pretrained(folder)
    with _without_deepspeed():
        result.save_pretrained(folder, max_shard_size="5GB")
    path = folder / "config.json"
    for shard in folder.glob("*.safetensors"):
        shutil.copymode(path, shard)  # safetensors ignores the umask, and lets only the owner read.

    # transformers 4, and the converters built on it, read the rotary settings only under their older names.
    config = json.loads(path.read_text(encoding="utf-8"))
    if config["model_type"] == "llama" and "rope_parameters" in config:
        scaling = dict(config["rope_parameters"])
        config["rope_theta"] = scaling.pop("rope_theta")
        config["rope_scaling"] = None if scaling["rope_type"] == "default" else scaling
        path.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n", encoding="utf-8")


@contextmanager
def _without_deepspeed() -> Iterator[None]:
    """transformers would import DeepSpeed only to see if it wraps the model, and that import prints a warning."""
    modules: dict[str, Any] = sys.modules
    modules.setdefault("deepspeed", None)  # Python then takes it as not installed.
    try:
        yield
    finally:
        if modules["deepspeed"] is None:
            del modules["deepspeed"]


def _convert(model: LanguageModel, tensors: dict[str, Tensor]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    mapping = next((mapping for ours, mapping in OWN.values() if ours.architecture == model.architecture), None)
    try:
        if mapping is None:
            raise Inexpressible(type(model).__name__)
        config, tensors = mapping.to_transformers(model.settings, tensors)
    except Inexpressible as error:
        remedy = " Use --format rwkv." if isinstance(model, RWKV) else ""
        raise UserError(f"transformers has no class for {error}.{remedy}") from error
    return config | {"bos_token_id": None, "eos_token_id": None}, {name: x.contiguous() for name, x in tensors.items()}


def _source(model: LanguageModel, dtype: torch.dtype | None) -> dict[str, Tensor]:
    assert model.source is not None
    tensors = {}
    for name, stored in model.source.items():
        tensor = tensors[name] = stored.to(dtype) if dtype and stored.is_floating_point() else stored
        if tensor.dtype != stored.dtype and tensor.isinf().sum() > stored.isinf().sum():
            raise UserError(f"{name} has values too large for {dtype}. Choose bfloat16 or float32.")
    return tensors
