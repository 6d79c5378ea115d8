"""Read, merge and write a peft folder: a LoRA adapter alone, which names the base model that it belongs on.

peft names its tensors as transformers does. Here a `layer` is a module under such a name, and a `name` is that of a
tensor in our network.
"""

import json
import math
import re
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..data.tokenizers import Tokenizer, read_json
from ..errors import UserError
from ..models import lora
from ..models.conversion import Tensors, Transform, stored_tensors, with_tensors
from ..models.layers.adapter import is_transposed
from ..models.module import LanguageModel
from .checkpoint import Adapter, BaseModel, LoadedCheckpoint
from .hf_folder import finish_folder, generation_as_trained, to_hf, with_tokenizer_and_generation
from .hub import hub_name
from .tensor_files import cast, read_state_dict

ADAPTER_CONFIG = "adapter_config.json"
_SAFETENSORS = "adapter_model.safetensors"
_PREFIX = "base_model.model."
_LORA_A = ".lora_A.weight"
_LORA_B = ".lora_B.weight"
_TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"  # Despite its name it holds the rows, and not their change.
_BASE_KEY = "lm_modules_base"  # In the tensors' metadata, since peft warns of unknown keys in its config.

# The keys of the config that are honoured, or that only chose where and how the stored tensors were trained.
_KNOWN_KEYS = """
    peft_type peft_version task_type auto_mapping inference_mode base_model_name_or_path revision r lora_alpha
    rank_pattern alpha_pattern use_rslora fan_in_fan_out bias target_modules exclude_modules layers_to_transform
    layers_pattern modules_to_save ensure_weight_tying lora_dropout init_lora_weights eva_config megatron_core
    qalora_group_size trainable_token_indices
""".split()  # noqa: SIM905
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")  # The others change the base model's weights too.


@dataclass(frozen=True)
class PeftFolder:
    """The contents of a peft folder.

    Attributes:
        path: The folder.
        config: Its adapter_config.json.
        tensors: Its tensors, by transformers' names.
        base_name: The path, hub name or URL of the base model.
        base: The base model's fingerprint, if we exported the adapter and its config still names the same model.
    """

    path: Path
    config: dict[str, Any]
    tensors: dict[str, Tensor]
    base_name: str
    base: BaseModel | None

    def lora_pair(self, layer: str, shape: torch.Size) -> tuple[Tensor, Tensor]:
        """LoRA's A and B for a layer whose matrix is [outputs, inputs]."""
        down = self.tensors.get(layer + _LORA_A, torch.empty(0))
        up = self.tensors.get(layer + _LORA_B, torch.empty(0))
        if down.ndim != 2 or down.shape[1] != shape[1] or up.shape != (shape[0], len(down)):
            sizes = f"{list(up.shape)} times {list(down.shape)}"
            raise self.misfit(f"its {layer} is {sizes}, where the model has {list(shape)}")
        return down.float(), up.float()

    def scale(self, layer: str, rank: int) -> float:
        """The factor on a layer's product B A."""
        try:
            alpha = self.config.get("lora_alpha", 8)
            for pattern, value in (self.config.get("alpha_pattern") or {}).items():
                if re.fullmatch(rf"(.*\.)?({pattern})", layer):
                    alpha = value
                    break
            if not math.isfinite(alpha):
                raise ValueError(alpha)
        except (TypeError, ValueError, AttributeError, re.error) as error:
            raise UserError(f"{self.path / ADAPTER_CONFIG} has an impossible lora_alpha or alpha_pattern.") from error
        return alpha / (rank**0.5 if self.config.get("use_rslora") else rank)

    def token_rows(self, layer: str, shape: torch.Size) -> tuple[list[int], Tensor]:
        """The ids of `trainable_token_indices` for an embedding or a head of this shape, and their rows."""
        ids = self.config.get("trainable_token_indices")
        if isinstance(ids, dict):
            ids = next((listed for ending, listed in ids.items() if layer.endswith(ending)), None)
        if not (isinstance(ids, list) and all(type(token) is int and 0 <= token < shape[0] for token in ids)):
            raise self.misfit(f"its trainable_token_indices are not ids of the {shape[0]:,} rows of {layer}")
        rows = self.tensors[layer + _TOKEN_ROWS]
        if rows.shape != (len(ids), shape[1]):
            raise self.misfit(f"its rows of {layer} are {list(rows.shape)}, not {[len(ids), shape[1]]}")
        return ids, rows

    def misfit(self, fault: str) -> UserError:
        return UserError(f"{self.path} does not fit {self.base_name}: {fault}.")


def read_peft_folder(folder: Path) -> PeftFolder:
    """Read a plain LoRA adapter. Any variant, such as DoRA, is refused by the name of its setting."""
    config = read_json(folder / ADAPTER_CONFIG)
    unsupported = []
    if config.get("peft_type") != "LORA":
        unsupported.append("peft_type")
    if config.get("init_lora_weights", True) not in _PLAIN_INITS:
        unsupported.append("init_lora_weights")
    unsupported += [key for key, value in config.items() if value and key not in _KNOWN_KEYS]
    if unsupported:
        raise UserError(
            f"{folder} has {unsupported[0]} = {config.get(unsupported[0])!r}, and only plain LoRA adapters load here. "
            "Merge it with peft's merge_and_unload, and give the folder that that saves."
        )
    base_name = config.get("base_model_name_or_path")
    if not base_name or not isinstance(base_name, str):
        raise UserError(
            f"{folder / ADAPTER_CONFIG} does not name the model that it belongs on. Set base_model_name_or_path."
        )
    if config.get("revision") and hub_name(base_name):
        base_name = f"{base_name}@{config['revision']}"

    file = folder / _SAFETENSORS
    if not file.is_file() and (folder / "adapter_model.bin").is_file():
        file = folder / "adapter_model.bin"
    tensors = {lora.plain_name(key.removeprefix(_PREFIX)): tensor for key, tensor in read_state_dict(file).items()}
    base = _read_base_model(file)
    if base is not None and base.name != base_name:
        base = None
    return PeftFolder(folder, config, tensors, base_name, base)


def _read_base_model(file: Path) -> BaseModel | None:
    if file.name != _SAFETENSORS:
        return None
    with safe_open(file, "pt") as opened:
        text = (opened.metadata() or {}).get(_BASE_KEY)
    try:
        return BaseModel(**json.loads(text)) if text else None
    except (ValueError, TypeError) as error:
        raise UserError(f"The record of the base model in {file} is damaged.") from error


def merge_peft_folder(base: LoadedCheckpoint, peft: PeftFolder) -> LoadedCheckpoint:
    """The base model with the adapter merged in, and with any tokenizer in the adapter's folder."""
    model = base.meta_model()
    names = {theirs: name for theirs, name in _network_names(model).items() if name in base.tensors}
    vocabulary = lora.vocabulary_matrices(model.network)
    whole = _whole_tensors(peft, names, set(vocabulary))
    tensors = with_tensors(base.tensors, whole)
    shapes = {name: tensor.shape for name, tensor in stored_tensors(tensors).items()}
    transforms: dict[str, Transform] = {}

    pairs = {}
    uses = Counter(names.values())
    for key in peft.tensors:
        if not key.endswith((_LORA_A, _LORA_B)):
            continue
        layer = key.removesuffix(_LORA_A).removesuffix(_LORA_B)
        name = names.get(f"{layer}.weight")
        if name is None or uses[name] > 1:  # An adapter on one side of a tied matrix cannot be merged.
            raise peft.misfit(f"its {key} has no place there")
        if name in pairs:
            continue
        transposed = is_transposed(model.network.get_submodule(name.removesuffix(".weight")))
        down, up = peft.lora_pair(layer, shapes[name][::-1] if transposed else shapes[name])
        scale = peft.scale(layer, len(down))
        pairs[name] = down, scale * up
        transforms[name] = partial(lora.fold, down, up, scale, transposed)

    rows = {}
    vocabulary_layers = _vocabulary_layers(model, names)
    for key in sorted(key for key in peft.tensors if key.endswith(_TOKEN_ROWS)):
        layer = key.removesuffix(_TOKEN_ROWS)
        if layer not in vocabulary_layers:
            raise peft.misfit(f"its {key} has no place there")
        ids, values = peft.token_rows(layer, shapes[vocabulary_layers[layer][0]])
        for name in vocabulary_layers[layer]:
            rows[name] = ids
            transforms[name] = partial(_with_rows, ids, values)

    settings = dict(base.settings)
    for name in whole.keys() & vocabulary.keys():
        settings["vocab_size"] = len(whole[name])
    merged = LoadedCheckpoint(peft.path, base.model_class, settings, lora.Merged(tensors, transforms))
    adapter = Adapter(pairs, 1.0, rows, list(whole))
    merged = replace(merged, adapter=adapter, tokenizer_record=base.tokenizer_record, generation=base.generation)
    return with_tokenizer_and_generation(merged, peft.path)


def _whole_tensors(peft: PeftFolder, names: dict[str, str], vocabulary: set[str]) -> dict[str, Tensor]:
    """What peft trained besides the adapters, and so stores whole: biases, norms, the embedding and the head."""
    whole: dict[str, Tensor] = {}
    for key, tensor in peft.tensors.items():
        if key.endswith((_LORA_A, _LORA_B, _TOKEN_ROWS)):
            continue
        if key not in names:
            raise peft.misfit(f"its {key} has no place there")
        if names[key] not in vocabulary and tensor.ndim > 1:
            raise UserError(f"{peft.path} holds all of {key}, and only an embedding or a head loads so.")
        if not torch.equal(whole.setdefault(names[key], tensor), tensor):
            raise UserError(f"{peft.path} has an embedding and a head that differ, where the model ties them.")
    return whole


def _with_rows(ids: list[int], rows: Tensor, matrix: Tensor) -> Tensor:
    return matrix.float().index_copy(0, torch.tensor(ids, device="cpu"), rows.float())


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
    tensors, config = _to_peft(model, adapter, checkpoint.tensors)
    metadata = {"format": "pt"}
    if isinstance(base, BaseModel):
        metadata[_BASE_KEY] = json.dumps(vars(base))
        base = base.name
    repository, revision = hub_name(base) or (base, None)
    config |= {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "inference_mode": True,
        "base_model_name_or_path": repository,
        "revision": revision,
        "lora_dropout": checkpoint.saved_settings.get("lora_dropout", 0.0),
    }
    stored = {}
    for key, tensor in tensors.items():
        stored[_PREFIX + key] = cast(key, dtype or tensor.dtype, tensor).clone(memory_format=torch.contiguous_format)
    folder.mkdir(exist_ok=True)
    save_file(stored, folder / _SAFETENSORS, metadata=metadata)
    finish_folder(folder / ADAPTER_CONFIG, config, generation_as_trained(model.generation, tokenizer), tokenizer)


def _to_peft(model: LanguageModel, adapter: Adapter, merged: Tensors) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """An adapter's tensors under peft's names, and the keys of the config that describe them."""
    names = _network_names(model)
    lost = {*adapter.pairs, *adapter.rows, *adapter.whole} - set(names.values())
    if lost:
        raise UserError(f"An adapter has no place for the trained {min(lost)}. Use --format hf.")
    # peft changes a layer in only one way, so a matrix with both a LoRA pair and trained rows is stored whole.
    whole = set(adapter.whole) | (adapter.rows.keys() & adapter.pairs.keys())
    pairs = {}
    for theirs, name in names.items():
        if name in adapter.pairs and name not in whole:
            pairs[theirs.removesuffix(".weight")] = adapter.pairs[name]

    tensors = {}
    rank = max((len(down) for down, _ in pairs.values()), default=1)
    for layer, (down, up) in pairs.items():  # Padded with zeros, since some servers take only one rank for all layers.
        tensors[layer + _LORA_A] = F.pad(down, (0, 0, 0, rank - len(down)))
        tensors[layer + _LORA_B] = F.pad(up, (0, rank - len(down)))

    token_ids = {}
    for layer, tied_names in _vocabulary_layers(model, names).items():
        name = tied_names[0]
        if name in adapter.rows and name not in whole:
            token_ids[layer] = adapter.rows[name]
            tensors[layer + _TOKEN_ROWS] = merged[name][adapter.rows[name]]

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

    config = {
        "r": rank,
        "lora_alpha": round(adapter.scale * rank, 12),
        "target_modules": _target_modules(list(pairs), [theirs.rpartition(".")[0] for theirs in names]),
        "modules_to_save": sorted(modules_to_save) or None,
        "fan_in_fan_out": model.spec.converter.hf_transposes or any(map(is_transposed, model.network.modules())),
        "bias": bias,
    }
    if token_ids:
        config["trainable_token_indices"] = token_ids
    return tensors, config


def _target_modules(adapted: list[str], layers: list[str]) -> list[str]:
    """The adapted layers by the last parts of their names, or by their whole names if those would match others too."""
    endings = sorted({_last_part(layer) for layer in adapted})
    matched = {layer for layer in layers if _last_part(layer) in endings}
    return endings if matched == set(adapted) else adapted


def _last_part(layer: str) -> str:
    return layer.rpartition(".")[2]


def _vocabulary_layers(model: LanguageModel, names: dict[str, str]) -> dict[str, list[str]]:
    """The network's names for the matrix of transformers' embedding and head. A tied one counts as the embedding's."""
    matrices = {name: matrix for name, matrix in lora.vocabulary_matrices(model.network).items() if matrix.ndim == 2}
    layers: dict[str, list[str]] = {}
    for theirs in sorted(names, key=lambda theirs: "lm_head" in theirs):
        matrix = matrices.get(names[theirs])
        tied_names = [name for name in matrices if matrices[name] is matrix]
        if tied_names and tied_names not in layers.values():
            layers[theirs.removesuffix(".weight")] = tied_names
    return layers


def _network_names(model: LanguageModel) -> dict[str, str]:
    """The name in the network for each of transformers' tensors.

    The converter is given tensors that are each filled with their own number, and its results are traced back by that.
    """
    state = model.network.state_dict()
    name_by_number = dict(enumerate(state, 1))  # 0 is left for the zeros that a converter may add.
    numbered = {name: torch.tensor(number).expand(state[name].shape) for number, name in name_by_number.items()}
    _, converted = to_hf(model, numbered)
    names = {}
    for theirs, tensor in converted.items():
        number = int(tensor[(0,) * tensor.ndim])
        if number:
            names[theirs] = name_by_number[number]
    return names
