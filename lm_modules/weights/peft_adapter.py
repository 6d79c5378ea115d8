"""Read and merge a peft folder: a LoRA adapter alone, which names the base model that it belongs on.

peft names its tensors as transformers does. Here a `layer` is a module under such a name, and a `name` is that of a
tensor in our network.
"""

import json
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from ..data.tokenizers import read_json
from ..errors import UserError
from ..models import lora
from ..models.conversion import Transform, stored_tensors, with_tensors
from ..models.layers.adapter import fold
from ..models.module import LanguageModel
from .checkpoint import Adapter, BaseModel, LoadedCheckpoint
from .hf_export import to_hf
from .hf_folder import with_tokenizer_and_generation
from .hub import hub_name
from .tensor_files import read_state_dict

ADAPTER_CONFIG = "adapter_config.json"
SAFETENSORS = "adapter_model.safetensors"
PREFIX = "base_model.model."
LORA_A = ".lora_A.weight"
LORA_B = ".lora_B.weight"
TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"  # Despite its name it holds the rows, and not their change.
_EMBEDDING_A, _EMBEDDING_B = ".lora_embedding_A", ".lora_embedding_B"
BASE_KEY = "lm_modules_base"  # In the tensors' metadata, since peft warns of unknown keys in its config.

# The keys of the config that are honoured, or that only chose where and how the stored tensors were trained.
_KNOWN_KEYS = """
    peft_type peft_version task_type auto_mapping inference_mode base_model_name_or_path revision r lora_alpha
    rank_pattern alpha_pattern use_rslora fan_in_fan_out bias target_modules exclude_modules layers_to_transform
    layers_pattern modules_to_save ensure_weight_tying lora_dropout init_lora_weights eva_config megatron_core
    qalora_group_size trainable_token_indices target_parameters
""".split()  # noqa: SIM905
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")  # The others change the base model's weights too.


@dataclass(frozen=True)
class PeftFolder:
    """The contents of a peft folder.

    Attributes:
        path: The folder.
        config: Its adapter_config.json.
        tensors: Its tensors, by transformers' names. A wrapped layer's own are under `base_layer`.
        base_name: The path, hub name or URL of the base model.
        base: The base model's fingerprint, if we exported the adapter and its config still names the same model.
    """

    path: Path
    config: dict[str, Any]
    tensors: dict[str, Tensor]
    base_name: str
    base: BaseModel | None

    def lora_pair(self, layer: str, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        """LoRA's A and B for a layer whose matrix is [outputs, inputs], or for a stack of such matrices."""
        down = self.tensors.get(layer + LORA_A, torch.empty(0))
        up = self.tensors.get(layer + LORA_B, torch.empty(0))
        *stack, outputs, inputs = shape
        fits = down.ndim == 2 and down.shape[1] == inputs and up.shape == (outputs, len(down))
        if not fits or not len(down) or len(stack) > 1 or len(down) % math.prod(stack):
            sizes = f"{list(up.shape)} times {list(down.shape)}"
            raise self.misfit(f"its {layer} is {sizes}, where the model has {list(shape)}")
        if stack:
            down, up = down.unflatten(0, (*stack, -1)), up.unflatten(1, (-1, *stack)).permute(2, 0, 1)
        return down.float(), up.float()

    def matrix_of(self, wrapper: str, matrices: Iterable[str]) -> str | None:
        """The one of these that the adapter under this name changes.

        For `target_parameters`, peft wraps a module once for each parameter, with the first innermost.
        """
        layer, depth = re.subn(r"\.base_layer", "", wrapper)
        own = [name for name in matrices if name.rpartition(".")[0] == layer]
        if f"{layer}.weight" in own and not depth:
            return f"{layer}.weight"
        endings = tuple(f".{target}" for target in self.config.get("target_parameters") or ())
        targeted = [name for name in own if f".{name}".endswith(endings)]
        return targeted[-1 - depth] if depth < len(targeted) else None

    def has_own_copy(self, layer: str) -> bool:
        """Whether peft trained a copy of this layer, which is then tied to no other."""
        return f"{layer}.weight" in self.tensors and layer.endswith(tuple(self.config.get("modules_to_save") or ()))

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
        rows = self.tensors[layer + TOKEN_ROWS]
        if rows.shape != (len(ids), shape[1]):
            raise self.misfit(f"its rows of {layer} are {list(rows.shape)}, not {[len(ids), shape[1]]}")
        return ids, rows

    def misfit(self, fault: str) -> UserError:
        return UserError(f"{self.path} does not fit {self.base_name}: {fault}.")


def read_peft_folder(folder: Path, base_name: str | None = None) -> PeftFolder:
    """Read a plain LoRA adapter, for the base that it names or for this one. Variants, such as DoRA, are refused."""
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
    base_name = base_name or config.get("base_model_name_or_path")
    if not base_name or not isinstance(base_name, str):
        raise UserError(
            f"{folder / ADAPTER_CONFIG} does not name the model that it belongs on. Set base_model_name_or_path."
        )
    if config.get("revision") and hub_name(base_name):
        base_name = f"{base_name}@{config['revision']}"

    file = folder / SAFETENSORS
    if not file.is_file() and (folder / "adapter_model.bin").is_file():
        file = folder / "adapter_model.bin"
    tensors = {key.removeprefix(PREFIX): tensor for key, tensor in read_state_dict(file).items()}
    base = _read_base_model(file)
    if base is not None and base.name != base_name:
        base = None
    return PeftFolder(folder, config, tensors, base_name, base)


def _read_base_model(file: Path) -> BaseModel | None:
    if file.name != SAFETENSORS:
        return None
    with safe_open(file, "pt") as opened:
        text = (opened.metadata() or {}).get(BASE_KEY)
    try:
        return BaseModel(**json.loads(text)) if text else None
    except (ValueError, TypeError) as error:
        raise UserError(f"The record of the base model in {file} is damaged.") from error


def merge_peft_folder(base: LoadedCheckpoint, peft: PeftFolder, may_untie: bool = True) -> LoadedCheckpoint:
    """The base model with the adapter merged in, and with any tokenizer in the adapter's folder.

    Raises `Unsupported` if it unties an embedding and a head that the base's class cannot hold apart.
    """
    model = base.meta_model()
    names = {theirs: name for theirs, name in network_names(model).items() if name in base.tensors}
    peft = _under_language_model(peft, names)
    whole: dict[str, Tensor] = {}
    tied = _tied_layers(model, names)
    if tied:
        peft = _with_both_sides(peft, tied)
    if tied and may_untie and _changes_one_side(peft, tied):
        settings, tensors = model.spec.converter.untied(base.settings, base.tensors)
        base = replace(base, settings=settings, tensors=tensors)
        model = base.meta_model()
        names = {theirs: name for theirs, name in network_names(model).items() if name in base.tensors}
        # As whole tensors, they untie the base again when a later stage is exported.
        whole = {names[f"{layer}.weight"]: base.tensors[names[f"{layer}.weight"]] for layer in tied}
    vocabulary = lora.vocabulary_matrices(model.network)
    passthrough = dict(base.passthrough)
    names |= {name: name for name in passthrough}
    whole |= _whole_tensors(peft, names, {*vocabulary, *passthrough})
    for layer in [key.removesuffix(_EMBEDDING_A) for key in peft.tensors if key.endswith(_EMBEDDING_A)]:
        name = names.get(f"{layer}.weight", "")
        if name not in vocabulary:
            raise peft.misfit(f"its {layer}{_EMBEDDING_A} has no place there")
        whole[name] = _with_embedding_adapter(peft, layer, whole[name] if name in whole else base.tensors[name])
    tensors = with_tensors(base.tensors, {name: x for name, x in whole.items() if name not in passthrough})
    shapes = {name: tensor.shape for name, tensor in {**stored_tensors(tensors), **passthrough}.items()}
    transforms: dict[str, Transform] = {}

    pairs = {}
    adapted = [key.removesuffix(LORA_A).removesuffix(LORA_B) for key in peft.tensors if key.endswith((LORA_A, LORA_B))]
    for layer in dict.fromkeys(adapted):
        theirs = peft.matrix_of(layer, names)
        if theirs is None or len(shapes[names[theirs]]) < 2:
            raise peft.misfit(f"its {layer}{LORA_A} has no place there")
        name = names[theirs]
        transposed = name not in passthrough and lora.holds_transposed(model.network, name)
        shape = shapes[name]
        down, up = peft.lora_pair(layer, (*shape[:-2], shape[-1], shape[-2]) if transposed else shape)
        is_parameter = any(map(theirs.endswith, peft.config.get("target_parameters") or ()))
        scale = peft.scale(theirs if is_parameter else layer, up.shape[-1])
        if name not in passthrough:
            pairs[name] = down, scale * up
            transforms[name] = partial(fold, down, up, scale, transposed)
        elif up.any():  # Training on text leaves a vision tower's adapters at zero.
            whole[name] = fold(down, up, scale, False, passthrough[name])
    passthrough |= {name: tensor for name, tensor in whole.items() if name in passthrough}

    rows = {}
    layers = vocabulary_layers(model, names)
    for key in sorted(key for key in peft.tensors if key.endswith(TOKEN_ROWS)):
        layer = key.removesuffix(TOKEN_ROWS)
        if layer not in layers:
            raise peft.misfit(f"its {key} has no place there")
        ids, values = peft.token_rows(layer, shapes[layers[layer][0]])
        for name in layers[layer]:
            rows[name] = ids
            transforms[name] = partial(_with_rows, ids, values)

    settings = dict(base.settings)
    for name in whole.keys() & vocabulary.keys():
        settings["vocab_size"] = len(whole[name])
    merged = LoadedCheckpoint(peft.path, base.model_class, settings, lora.Merged(tensors, transforms))
    adapter = Adapter(pairs, 1.0, rows, list(whole))
    merged = replace(merged, adapter=adapter, tokenizer_record=base.tokenizer_record, generation=base.generation)
    merged = replace(merged, passthrough=passthrough, merged_into_nf4=base.merged_into_nf4)
    return with_tokenizer_and_generation(merged, peft.path)


def _under_language_model(peft: PeftFolder, names: dict[str, str]) -> PeftFolder:
    """`AutoModelForCausalLM` opens some multimodal models without the part of the names that says `language_model`."""
    is_multimodal = any(name.startswith("model.language_model.") for name in names)
    if not is_multimodal or any("language_model." in key for key in peft.tensors):
        return peft
    text = r"^model\.(?=layers\.|embed_tokens\.|norm\.)"
    return replace(peft, tensors={re.sub(text, "model.language_model.", key): x for key, x in peft.tensors.items()})


def _tied_layers(model: LanguageModel, names: dict[str, str]) -> list[str]:
    """transformers' embedding and head, if they are one matrix."""
    matrices = lora.vocabulary_matrices(model.network)
    head = model.network.head.weight
    layers = [theirs.removesuffix(".weight") for theirs, name in names.items() if matrices.get(name) is head]
    return layers if len(layers) > 1 else []


def _with_both_sides(peft: PeftFolder, tied: list[str]) -> PeftFolder:
    """peft may store the tied matrix itself, as after a resize, under one side's name. It is the other side's too."""
    tensors = dict(peft.tensors)
    for layer in tied:
        matrix = tensors.pop(f"{layer}.base_layer.weight", tensors.get(f"{layer}.weight"))
        if matrix is not None and not peft.has_own_copy(layer):
            tensors = {f"{side}.weight": matrix for side in tied} | tensors
    return replace(peft, tensors=tensors)


def _changes_one_side(peft: PeftFolder, tied: list[str]) -> bool:
    if any(f"{layer}{ending}" in peft.tensors for layer in tied for ending in (LORA_A, _EMBEDDING_A)):
        return True
    stored = [peft.tensors[f"{layer}.weight"] for layer in tied if f"{layer}.weight" in peft.tensors]
    return bool(stored) and not (len(stored) == len(tied) and all(torch.equal(x, stored[0]) for x in stored))


def _whole_tensors(peft: PeftFolder, names: dict[str, str], matrices: set[str]) -> dict[str, Tensor]:
    """What peft trained besides the adapters, and so stores whole: biases, norms, and any of these `matrices`."""
    whole: dict[str, Tensor] = {}
    for key, tensor in peft.tensors.items():
        if key.endswith((LORA_A, LORA_B, _EMBEDDING_A, _EMBEDDING_B, TOKEN_ROWS)):
            continue
        name = names.get(lora.plain_name(key))
        if name is None:
            raise peft.misfit(f"its {key} has no place there")
        if name not in matrices and tensor.ndim > 1:
            raise UserError(f"{peft.path} holds all of {key}, and only an embedding or a head loads so.")
        whole[name] = tensor
    return whole


def _with_embedding_adapter(peft: PeftFolder, layer: str, matrix: Tensor) -> Tensor:
    """An embedding is a projection of one-hot vectors, whose matrix is [inputs, outputs]."""
    pair = {layer + LORA_A: peft.tensors[layer + _EMBEDDING_A]}
    pair[layer + LORA_B] = peft.tensors.get(layer + _EMBEDDING_B, torch.empty(0))
    down, up = replace(peft, tensors=pair).lora_pair(layer, matrix.shape[::-1])
    return fold(down, up, peft.scale(layer, len(down)), True, matrix)


def _with_rows(ids: list[int], rows: Tensor, matrix: Tensor) -> Tensor:
    return matrix.float().index_copy(0, torch.tensor(ids, device="cpu"), rows.float())


def vocabulary_layers(model: LanguageModel, names: dict[str, str]) -> dict[str, list[str]]:
    """The network's names for the matrix of transformers' embedding and head. A tied one counts as the embedding's."""
    matrices = {name: matrix for name, matrix in lora.vocabulary_matrices(model.network).items() if matrix.ndim == 2}
    layers: dict[str, list[str]] = {}
    for theirs in sorted(names, key=lambda theirs: "lm_head" in theirs):
        matrix = matrices.get(names[theirs])
        tied_names = [name for name in matrices if matrices[name] is matrix]
        if tied_names and tied_names not in layers.values():
            layers[theirs.removesuffix(".weight")] = tied_names
    return layers


def network_names(model: LanguageModel) -> dict[str, str]:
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
