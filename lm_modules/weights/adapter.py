"""peft's folder: a LoRA adapter alone, which names the model that it belongs on."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from ..data.tokenizers import Tokenizer, read_json
from ..errors import UserError
from ..models import lora
from ..models.conversion import replaced, unconverted
from ..models.module import LanguageModel
from .generation_config import as_trained
from .opened import Weights
from .pretrained import read_companions, to_transformers, write_companions
from .remote import hub_name
from .tensor_files import as_tensors, read_file

CONFIG = "adapter_config.json"
_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_PREFIX, _DOWN, _UP = "base_model.model.", ".lora_A.weight", ".lora_B.weight"

# The keys of the config that are honoured, or that only chose where and how the stored tensors were trained.
_KNOWN_KEYS = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "inference_mode", "base_model_name_or_path"),
    *("revision", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "fan_in_fan_out", "bias"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"),
    *("ensure_weight_tying", "lora_dropout", "init_lora_weights", "eva_config", "megatron_core", "qalora_group_size"),
}
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # The others change the base model's weights too.


@dataclass
class Adapter:
    folder: Path
    config: dict[str, Any]
    tensors: dict[str, Tensor]  # By transformers' names.
    base: str


def read_adapter(folder: Path) -> Adapter:
    """A plain LoRA adapter. Any variant, such as DoRA, is refused by its setting's name."""
    config = read_json(folder / CONFIG)
    strange = [key for key, value in config.items() if value and key not in _KNOWN_KEYS]
    if config.get("init_lora_weights", True) not in _PLAIN_STARTS:
        strange.insert(0, "init_lora_weights")
    if config.get("peft_type") != "LORA":
        strange.insert(0, "peft_type")
    if strange:
        raise UserError(
            f"{folder} has {strange[0]} = {config.get(strange[0])!r}, and only plain LoRA adapters load here. "
            "Merge it with peft's merge_and_unload, and give the folder that that saves."
        )
    base = config.get("base_model_name_or_path")
    if not base or not isinstance(base, str):
        raise UserError(f"{folder / CONFIG} does not name the model that it belongs on. Set base_model_name_or_path.")
    if config.get("revision") and hub_name(base):
        base = f"{base}@{config['revision']}"
    file = next((folder / name for name in _FILES if (folder / name).is_file()), folder / _FILES[0])
    tensors = {lora.plain_name(name.removeprefix(_PREFIX)): x for name, x in as_tensors(read_file(file), file).items()}
    return Adapter(folder, config, tensors, base)


def merge_adapter(weights: Weights, adapter: Adapter) -> Weights:
    """The base model's `weights` with the adapter folded in, and with any tokenizer that lies beside it."""
    model = weights.layout()
    ours = {theirs: name for theirs, name in _their_names(model).items() if name in weights.tensors}
    is_shared = {name for name in ours.values() if list(ours.values()).count(name) > 1}
    shapes, vocabulary = unconverted(weights.tensors), lora.vocabulary_matrices(model.network)
    whole: dict[str, Tensor] = {}
    changes = {}
    for theirs, tensor in adapter.tensors.items():
        owner = theirs.removesuffix(_DOWN).removesuffix(_UP)
        name = ours.get(theirs if owner == theirs else f"{owner}.weight")
        if name is None or (owner != theirs and name in is_shared):
            raise UserError(f"{adapter.folder} does not fit {adapter.base}: its {theirs} has no place there.")
        if owner == theirs:  # peft stores what it trained besides the adapters whole.
            if name not in vocabulary and tensor.ndim > 1:
                raise UserError(f"{adapter.folder} holds all of {theirs}, and only an embedding or a head loads so.")
            if not torch.equal(whole.setdefault(name, tensor), tensor):
                raise UserError(f"{adapter.folder} has an embedding and a head that differ, where the model ties them.")
        elif name not in changes:
            transposed = lora.is_transposed(model.network.get_submodule(name.removesuffix(".weight")))
            size = whole.get(name, shapes[name]).shape
            down, up = _pair(adapter, owner, size[::-1] if transposed else size)
            changes[name] = partial(lora.fold, down, up, _scale(adapter, owner, len(down)), transposed)

    for name in whole.keys() & vocabulary.keys():
        weights.settings["vocab_size"] = len(whole[name])
    weights.tensors = lora.Merged(replaced(weights.tensors, whole), changes)
    result = Weights(adapter.folder, weights.model_class, weights.settings, weights.tensors, weights.tokenizer_record)
    result.generation = weights.generation
    read_companions(result, adapter.folder)
    return result


def _pair(adapter: Adapter, owner: str, shape: torch.Size) -> tuple[Tensor, Tensor]:
    down, up = (adapter.tensors.get(owner + side, torch.empty(0)) for side in (_DOWN, _UP))
    if down.ndim != 2 or (*up.shape, down.shape[1]) != (shape[0], len(down), shape[1]):
        raise UserError(
            f"{adapter.folder} does not fit {adapter.base}: its {owner} is {list(up.shape)} times {list(down.shape)}, "
            f"where the model has {list(shape)}."
        )
    return down.float(), up.float()


def _scale(adapter: Adapter, owner: str, rank: int) -> float:
    config = adapter.config
    try:
        alphas = (config.get("alpha_pattern") or {}).items()
        alpha = next((x for end, x in alphas if re.fullmatch(rf"(.*\.)?({end})", owner)), config.get("lora_alpha", 8))
        if not math.isfinite(alpha):
            raise ValueError(alpha)
        return alpha / (rank**0.5 if config.get("use_rslora") else rank)
    except (TypeError, ValueError, AttributeError, re.error) as error:
        raise UserError(f"{adapter.folder / CONFIG} has an impossible lora_alpha or alpha_pattern.") from error


def write_adapter(
    model: LanguageModel,
    trained: Mapping[str, Tensor],
    settings: Mapping[str, Any],
    base: str | None,
    tokenizer: Tokenizer | None,
    folder: Path,
) -> None:
    """Write what a LoRA run with these `settings` has `trained`. `model` shows the layout, and has no adapters."""
    ours = _their_names(model)
    tensors: dict[str, Tensor] = {}
    targets, whole = [], []
    for theirs, name in ours.items():
        owner, their_owner = name.removesuffix(".weight"), theirs.removesuffix(".weight")
        if owner + lora.UP in trained:
            tensors |= {their_owner + _DOWN: trained[owner + lora.DOWN], their_owner + _UP: trained[owner + lora.UP]}
            targets.append(their_owner)
        elif name in trained:  # The embedding and the head, after added_tokens.
            tensors[theirs] = trained[name]
            whole.append(theirs.split(".")[-2])
    placed = {
        name.removesuffix(".weight") + end for name in ours.values() for end in ("", ".weight", lora.DOWN, lora.UP)
    }
    if lost := trained.keys() - placed:
        raise UserError(f"An adapter has no place for the trained {min(lost)}. Use --format hf.")

    base, revision = (base and hub_name(base)) or (base, None)
    modules = [theirs.rpartition(".")[0] for theirs in ours]
    ends = sorted({target.rpartition(".")[2] for target in targets})
    says_the_same = {module for module in modules if module.rpartition(".")[2] in ends} == set(targets)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "inference_mode": True,
        "base_model_name_or_path": base,
        "revision": revision,
        "r": settings["lora_rank"],
        "lora_alpha": settings["lora_alpha"],
        "lora_dropout": settings.get("lora_dropout", 0.0),
        "target_modules": ends if says_the_same else targets,
        "modules_to_save": sorted(set(whole)) or None,
        "fan_in_fan_out": model.architecture == "nanogpt" or any(map(lora.is_transposed, model.network.modules())),
        "bias": "none",
    }
    folder.mkdir(exist_ok=True)
    (folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    stored = {_PREFIX + name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    save_file(stored, folder / _FILES[0], metadata={"format": "pt"})
    write_companions(as_trained(model.generation, tokenizer), tokenizer, folder, folder / CONFIG)


def _their_names(model: LanguageModel) -> dict[str, str]:
    """The network's names, by transformers'. Each tensor goes through the mapping filled with its own number."""
    state = model.network.state_dict()
    names = [None, *state]  # Zeros stand for what the mapping adds.
    numbered = {name: torch.tensor(number).expand(state[name].shape) for number, name in enumerate(state, 1)}
    converted = to_transformers(model, numbered)[1]
    return {theirs: name for theirs, x in converted.items() if (name := names[int(x[(0,) * x.ndim])])}
