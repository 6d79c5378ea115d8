"""A transformers folder: into one of our own modules where that is exact, and otherwise into `HuggingFaceLM`."""

import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..data.tokenizers import open_tokenizer
from ..errors import UserError
from ..models.conversion import Inexpressible
from ..models.huggingface.config import plain_config, read_config
from ..models.huggingface.module import HuggingFaceLM
from ..models.llama import hf_mapping as llama
from ..models.llama.module import LLaMA
from ..models.module import LanguageModel
from ..models.nanogpt import hf_mapping as gpt2
from ..models.nanogpt.module import NanoGPT
from ..models.rwkv import hf_mapping as rwkv
from ..models.rwkv.module import RWKV
from .files import as_tensors, read_file
from .weights import Weights

# By transformers' model_type.
OWN: dict[str, tuple[type[LanguageModel], ModuleType]] = {
    "llama": (LLaMA, llama),
    "gpt2": (NanoGPT, gpt2),
    "rwkv": (RWKV, rwkv),
}
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "merges.txt")
_DERIVED = (".attn.bias", ".attention.bias", ".masked_bias", ".inv_freq")  # Constants that older versions saved.


def open_pretrained(folder: Path, name: str, model_class: type[LanguageModel] | None, trusted: bool) -> Weights:
    """`name` is where transformers finds the model's own code: the hub name, or else the folder."""
    config = plain_config(read_config(folder / "config.json") | {"_name_or_path": name}, trusted)
    tensors = _read_tensors(folder)
    weights = None
    wants_wrapper = issubclass(model_class or object, HuggingFaceLM) or (trusted and "auto_map" in config)
    if config["model_type"] in OWN and not wants_wrapper:
        ours, mapping = OWN[config["model_type"]]
        try:
            if "AutoModelForCausalLM" in config.get("auto_map", {}):
                raise Inexpressible("code of its own (which runs only with trust_remote_code)")
            weights = Weights(folder, ours, *mapping.from_transformers(config, tensors))
        except Inexpressible as error:
            lacks = f"{name} has {error}, which {ours.__name__} does not implement"
            if model_class is not None:
                raise UserError(f"{lacks}. Use HuggingFaceLM.") from error
            warnings.warn(f"{lacks}, so it loads as HuggingFaceLM.", stacklevel=2)
        except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
            raise UserError(f"{folder / 'config.json'} has a missing or impossible setting ({error!r}).") from error
    weights = weights or _wrapped(folder, config, tensors, trusted)
    weights.settings.setdefault("ctx_len", min(weights.settings.get("n_positions", 1024), 1024))
    if any((folder / file).is_file() for file in _TOKENIZER_FILES):
        try:
            weights.tokenizer_record = open_tokenizer(str(folder)).record()
        except UserError as error:
            warnings.warn(f"The weights load without their tokenizer. {error}", stacklevel=2)
    return weights


def _read_tensors(folder: Path) -> dict[str, Tensor]:
    for whole in (folder / "model.safetensors", folder / "pytorch_model.bin"):
        index = whole.with_name(f"{whole.name}.index.json")
        if whole.is_file():
            return as_tensors(read_file(whole), whole)
        if index.is_file():
            try:
                shards = sorted({folder / file for file in json.loads(index.read_bytes())["weight_map"].values()})
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                raise UserError(f"{index} is damaged. Copy or download it again.") from error
            return {name: x for shard in shards for name, x in as_tensors(read_file(shard), shard).items()}
    raise UserError(
        f"{folder} has a config.json, but neither model.safetensors nor pytorch_model.bin, nor their shards."
    )


def _wrapped(folder: Path, config: dict[str, Any], stored: Mapping[str, Tensor], trusted: bool) -> Weights:
    with torch.device("meta"), torch.random.fork_rng(devices=[]):
        empty = HuggingFaceLM(config, trusted)
    model: Any = empty.network.model
    wanted = model.state_dict(keep_vars=True)
    prefix = f"{model.base_model_prefix}."  # A model that was saved without its head lacks this.
    found = {name if name in wanted else prefix + name: x for name, x in stored.items()}
    found = {name: x for name, x in found.items() if name in wanted or not name.endswith(_DERIVED)}
    by_identity = {id(wanted[name]): name for name in found if name in wanted}
    for name, tensor in wanted.items():  # A tied matrix is stored under one of its names.
        twin = by_identity.get(id(tensor), name)
        if twin != name and not torch.equal(found.setdefault(name, found[twin]), found[twin]):
            raise UserError(f"{folder} ties {name} to {twin}, but they differ. Set tie_word_embeddings to false there.")
    if found.keys() != wanted.keys():
        found = _converted(folder, model, stored)
    settings = {
        "config": config,
        "vocab_size": empty.vocab_size,
        "ctx_len": empty.ctx_len,
        "trust_remote_code": trusted,
    }
    return Weights(folder, HuggingFaceLM, settings, {f"model.{name}": x for name, x in found.items()})


def _converted(folder: Path, empty: Any, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Let transformers rename and fuse the tensors, as it does for mixtures of experts. This may read them all."""
    try:
        with torch.device("cpu"), torch.random.fork_rng(devices=[]):
            model, report = type(empty).from_pretrained(
                None, config=empty.config, state_dict=dict(stored), dtype="auto", output_loading_info=True
            )
    except (RuntimeError, ValueError) as error:
        raise UserError(f"The tensors in {folder} do not fit its config.json.") from error
    if report["missing_keys"]:
        raise UserError(f"{folder} does not fit its config.json: it has no {min(report['missing_keys'])}.")
    if report["unexpected_keys"]:
        warnings.warn(
            f"{folder} has tensors that its model does not use, such as {min(report['unexpected_keys'])}.", stacklevel=2
        )
    return model.state_dict()
