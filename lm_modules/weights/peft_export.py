"""Write a peft folder: all that LoRA has trained, under the names that transformers has for the base model."""

import json
from collections import defaultdict
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor

from ..data.tokenizers import Tokenizer
from ..errors import UserError
from ..models import lora
from ..models.layers.adapter import is_transposed
from ..models.layers.experts import stack_names
from ..models.module import LanguageModel
from .checkpoint import Adapter, BaseModel, LoadedCheckpoint
from .generation_config import generation_as_trained
from .hf_export import finish_folder
from .hub import hub_name
from .peft_adapter import (
    ADAPTER_CONFIG,
    BASE_KEY,
    LORA_A,
    LORA_B,
    PREFIX,
    SAFETENSORS,
    TOKEN_ROWS,
    network_names,
    vocabulary_layers,
)
from .tensor_files import cast


def write_peft_folder(
    checkpoint: LoadedCheckpoint,
    model: LanguageModel,
    tokenizer: Tokenizer | None,
    adapter: Adapter,
    base: BaseModel | str | None,
    dtype: torch.dtype | None,
    folder: Path,
) -> None:
    """Write the adapter that turns `base` into `checkpoint`. `model` is the checkpoint's, and may be empty."""
    tensors, config = _to_peft(model, adapter, checkpoint)
    metadata = {"format": "pt"}
    if isinstance(base, BaseModel):
        metadata[BASE_KEY] = json.dumps(vars(base))
        base = base.name
    repository, revision = hub_name(base) or (base, None)
    config |= {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "inference_mode": True,
        "base_model_name_or_path": repository,
        "revision": revision,
    }
    config.setdefault("lora_dropout", checkpoint.saved_settings.get("lora_dropout", 0.0))
    stored = {}
    for key, tensor in tensors.items():
        stored[PREFIX + key] = cast(key, dtype or tensor.dtype, tensor).clone(memory_format=torch.contiguous_format)
    folder.mkdir(exist_ok=True)
    save_file(stored, folder / SAFETENSORS, metadata=metadata)
    finish_folder(folder / ADAPTER_CONFIG, config, generation_as_trained(model.generation, tokenizer), tokenizer)


def _to_peft(
    model: LanguageModel, adapter: Adapter, checkpoint: LoadedCheckpoint
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """An adapter's tensors under peft's names, and the keys of the config that describe them."""
    names, merged = network_names(model), checkpoint.tensors
    lost = {*adapter.pairs, *adapter.rows, *adapter.whole} - set(names.values())
    if lost:
        raise UserError(f"An adapter has no place for the trained {min(lost)}. Use --format hf.")
    # peft changes a layer in only one way, so a matrix with both a LoRA pair and trained rows is stored whole.
    whole = set(adapter.whole) | (adapter.rows.keys() & adapter.pairs.keys())
    rank = max((up.shape[-1] for _, up in adapter.pairs.values()), default=1)
    pairs = {}
    stacks: dict[str, dict[str, tuple[Tensor, Tensor]]] = defaultdict(dict)  # By their modules.
    for theirs, name in names.items():
        if name not in adapter.pairs or name in whole:
            continue
        down, up = adapter.pairs[name]
        spare = rank - up.shape[-1]  # Padded with zeros, since some servers take only one rank for all layers.
        down, up = F.pad(down, (0, 0, 0, spare)), F.pad(up, (0, spare))
        layer = theirs.rpartition(".")[0]
        if down.ndim == 3:
            stacks[layer][theirs] = down.flatten(0, 1), up.permute(1, 2, 0).flatten(1)
        else:
            pairs[layer] = down, up

    tensors = {}
    for layer, pair in pairs.items():
        tensors[layer + LORA_A], tensors[layer + LORA_B] = pair
    for layer, own in stacks.items():  # peft wraps the module once for each of its parameters, the first innermost.
        for depth, pair in enumerate(reversed(own.values())):
            wrapper = layer + ".base_layer" * depth
            tensors[wrapper + LORA_A], tensors[wrapper + LORA_B] = pair

    token_ids = {}
    for layer, tied_names in vocabulary_layers(model, names).items():
        name = tied_names[0]
        if name in adapter.rows and name not in whole:
            token_ids[layer] = adapter.rows[name]
            tensors[layer + TOKEN_ROWS] = merged[name][adapter.rows[name]]

    modules_to_save = set()
    bias = "none"
    vocabulary = lora.vocabulary_matrices(model.network)
    for theirs, name in names.items():
        if name not in whole:
            continue
        layer, _, leaf = theirs.rpartition(".")
        if name in vocabulary:
            modules_to_save.add(_last_part(layer))
        elif leaf == "bias":
            bias = "all"
        else:
            modules_to_save.add(layer)
        if layer in pairs:
            theirs = f"{layer}.base_layer.{leaf}"
        tensors[theirs] = merged[name]

    # Among experts, peft would take a short name such as `down_proj` for theirs too.
    has_experts = any(stack_names(module) for module in model.network.modules())
    layers = [layer for theirs in (*names, *checkpoint.passthrough) for layer in _parents(theirs)]
    transposes = model.spec.converter.hf_transposes or any(
        is_transposed(module) for module in model.network.modules() if lora.is_projection(module)
    )
    config: dict[str, Any] = {
        "r": rank,
        "lora_alpha": round(adapter.scale * rank, 12),
        "target_modules": list(pairs) if has_experts else _target_modules(list(pairs), layers),
        "modules_to_save": sorted(modules_to_save) or None,
        "fan_in_fan_out": transposes,
        "bias": bias,
    }
    if stacks:  # peft has no dropout for them.
        config |= {"target_parameters": [name for own in stacks.values() for name in own], "lora_dropout": 0.0}
    if token_ids:
        config["trainable_token_indices"] = token_ids
    return tensors, config


def _target_modules(adapted: list[str], layers: list[str]) -> list[str]:
    """The adapted layers by the last parts of their names, or by their whole names if those would match others too."""
    endings = sorted({_last_part(layer) for layer in adapted})
    matched = {layer for layer in layers if _last_part(layer) in endings}
    return endings if matched == set(adapted) else adapted


def _parents(name: str) -> list[str]:
    """The names of all modules around a tensor."""
    return list(accumulate(name.split(".")[:-1], "{}.{}".format))


def _last_part(layer: str) -> str:
    return layer.rpartition(".")[2]
