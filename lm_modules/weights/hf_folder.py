"""Read a transformers folder: config.json, the weights, the tokenizer and generation_config.json.

A folder opens as one of our own architectures if that computes exactly the same, and otherwise as `HuggingFaceLM`.
"""

import json
import math
import re
import warnings
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..data.examples.chat import Chat
from ..data.tokenizers import Tokenizer, from_record, open_tokenizer
from ..errors import UserError
from ..models.conversion import Settings, Tensors, Unsupported
from ..models.huggingface import HuggingFaceLM
from ..models.huggingface.config import REVISION, check_types, has_multimodal_class, plain_config, read_config
from ..models.module import LanguageModel
from .checkpoint import LoadedCheckpoint, architectures, build_on_meta
from .generation_config import GENERATION_CONFIG, TOKEN_KEYS, id_or_list, read_generation_config, stop_ids
from .hub import hub_name
from .tensor_files import read_state_dict

# They say how to prepare images and sound. They pass through to an export, as tensors of bytes under these names.
PROCESSOR_FILES = ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json")
MERGED_INTO = "lm_modules_merged_into"  # In the config.json of a QLoRA run's export: the type of its base's matrices.

_WEIGHTS_FILES = ("model.safetensors", "pytorch_model.bin")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "merges.txt")
_OLD_BUFFERS = (".attn.bias", ".attention.bias", ".masked_bias", ".inv_freq")  # Constants that older versions saved.


def open_hf_folder(
    folder: Path,
    source: str | Path,
    model_class: type[LanguageModel] | None,
    trust_remote_code: bool,
    multimodal: bool | None = None,
) -> LoadedCheckpoint:
    """Open a transformers folder. If `source` is a hub name, the model's own code comes from the same commit.

    `multimodal` is `HuggingFaceLM`'s setting. By default the config decides it.
    """
    origin = {"_name_or_path": str(folder.absolute()), REVISION: None}
    on_hub = hub_name(source)
    if on_hub:  # The hub's cache names a snapshot's folder by its commit.
        origin = {"_name_or_path": on_hub.repository, REVISION: folder.name}
    config_file = folder / "config.json"
    stored_config, tensors = _dequantized(read_config(config_file), _read_shards(folder), folder)
    merged_into_nf4 = stored_config.pop(MERGED_INTO, None) == "nf4"
    config = plain_config(stored_config | origin, trust_remote_code)

    checkpoint = None
    wants_wrapper = issubclass(model_class or object, HuggingFaceLM) or (trust_remote_code and "auto_map" in config)
    native = native_class(config["model_type"], model_class)
    if native is not None and not wants_wrapper:
        check_types(config, str(config_file))
        try:
            # A model_type that transformers lacks has to bring code. One that it has brings code to differ from that.
            if "AutoModelForCausalLM" in config.get("auto_map", {}) and transformers_has(config):
                raise Unsupported("code of its own (which runs only with trust_remote_code)")
            converter = native.spec.converter
            unused = {name: x for name, x in tensors.items() if name.startswith(converter.hf_passthrough)}
            used = {name: x for name, x in tensors.items() if name not in unused}
            checkpoint = LoadedCheckpoint(folder, native, *converter.from_hf(config, used), passthrough=unused)
        except Unsupported as error:
            reason = f"{origin['_name_or_path']} has {error}, which {native.__name__} does not implement"
            if model_class is not None or not transformers_has(config):
                raise UserError(f"{reason}. Use HuggingFaceLM.") from error
            warnings.warn(f"{reason}, so it loads as HuggingFaceLM.", stacklevel=2)
        except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
            raise UserError(f"{config_file} has a missing or impossible setting ({error!r}).") from error
    if checkpoint is None:
        if multimodal is None:
            multimodal = has_multimodal_class(config) and not (trust_remote_code and "auto_map" in config)
        wrapping = {"config": config, "trust_remote_code": trust_remote_code, "multimodal": multimodal}
        checkpoint = _open_wrapped(folder, wrapping, tensors)

    settings = dict(checkpoint.settings)
    settings.setdefault("ctx_len", min(settings.get("n_positions", 1024), 1024))
    generation = {key: config.get(key, (config.get("text_config") or {}).get(key)) for key in TOKEN_KEYS}
    checkpoint = replace(checkpoint, settings=settings, generation=generation, merged_into_nf4=merged_into_nf4)
    if "text_config" in config:
        checkpoint = replace(checkpoint, passthrough={**checkpoint.passthrough, **_read_processor_files(folder)})
    checkpoint = with_tokenizer_and_generation(checkpoint, folder)
    kind = checkpoint.model_class.spec.converter.tokenizer_by_model_type.get(config["model_type"])
    if kind and checkpoint.tokenizer_record:
        tokenizer = _as_builtin_tokenizer(from_record(checkpoint.tokenizer_record), kind)
        checkpoint = replace(checkpoint, tokenizer_record=tokenizer.record())
    return checkpoint


def native_class(model_type: str, wanted: type[LanguageModel] | None = None) -> type[LanguageModel] | None:
    """The class whose converter reads this `model_type` of transformers, if there is one."""
    classes = architectures(wanted).values()
    return next((each for each in classes if model_type in each.spec.converter.hf_defaults), None)


def _open_wrapped(folder: Path, settings: dict[str, Any], stored: Tensors) -> LoadedCheckpoint:
    wrapper = build_on_meta(HuggingFaceLM, settings)
    network: Any = wrapper.network
    model = network.model
    wanted = model.state_dict(keep_vars=True)
    found = {}
    for name, tensor in stored.items():
        if name not in wanted and f"{model.base_model_prefix}.{name}" in wanted:  # It was saved without its head.
            name = f"{model.base_model_prefix}.{name}"
        if name in wanted or not name.endswith(_OLD_BUFFERS):
            found[name] = tensor
    stored_names = {id(wanted[name]): name for name in found if name in wanted}
    for name, tensor in wanted.items():  # A tied matrix may be stored under only one of its names.
        twin = stored_names.get(id(tensor), name)
        if twin != name and not torch.equal(found.setdefault(name, found[twin]), found[twin]):
            raise UserError(f"{folder} ties {name} to {twin}, but they differ. Set tie_word_embeddings to false there.")
    if not found.keys() >= wanted.keys():
        found = _convert_in_transformers(folder, model, stored)
    if missing := wanted.keys() - found.keys():
        raise UserError(f"{folder} does not fit its config.json: it has no {min(missing)}.")

    unused = {name: tensor for name, tensor in found.items() if name not in wanted}
    if strange := [name for name in unused.keys() - network.left_out if not _is_known_extra(model, name)]:
        warnings.warn(f"{folder} has tensors that its model does not use, such as {min(strange)}.", stacklevel=2)
    settings |= {"vocab_size": wrapper.vocab_size, "ctx_len": wrapper.ctx_len, "multimodal": wrapper.config.multimodal}
    tensors = {f"model.{name}": found[name] for name in wanted}
    return LoadedCheckpoint(folder, HuggingFaceLM, settings, tensors, passthrough=unused)


def _is_known_extra(model: Any, name: str) -> bool:
    """Whether transformers skips this tensor on purpose, as it does a block that drafts further tokens."""
    return any(re.search(pattern, name) for pattern in model._keys_to_ignore_on_load_unexpected or ())


def _convert_in_transformers(folder: Path, meta_model: Any, stored: Tensors) -> dict[str, Tensor]:
    """Let transformers rename and fuse the tensors, as it does for mixtures of experts. This may read them all."""
    try:
        with torch.device("cpu"), torch.random.fork_rng(devices=[]):
            model, report = type(meta_model).from_pretrained(
                None, config=meta_model.config, state_dict=dict(stored), dtype="auto", output_loading_info=True
            )
    except (RuntimeError, ValueError) as error:
        raise UserError(f"The tensors in {folder} do not fit its config.json.") from error
    found = {name: tensor for name, tensor in model.state_dict().items() if name not in report["missing_keys"]}
    for name in stored.keys() - found.keys():
        if (name in report["unexpected_keys"] or _is_known_extra(model, name)) and not name.endswith(_OLD_BUFFERS):
            found[name] = stored[name]
    return found


def has_weights(folder: Path) -> bool:
    """Whether a folder holds a whole model, and not only an adapter with a copy of the config."""
    files = [folder / f"{name}{ending}" for name in _WEIGHTS_FILES for ending in ("", ".index.json")]
    return (folder / "config.json").is_file() and any(file.is_file() for file in files)


def _read_processor_files(folder: Path) -> dict[str, Tensor]:
    contents = {name: (folder / name).read_bytes() for name in PROCESSOR_FILES if (folder / name).is_file()}
    return {
        name: torch.frombuffer(bytearray(data), dtype=torch.uint8).clone() for name, data in contents.items() if data
    }


def _dequantized(config: dict[str, Any], tensors: dict[str, Tensor], folder: Path) -> tuple[dict[str, Any], Any]:
    """A model that was published in FP8, with each matrix times its scales, in the type that its config names."""
    quantization = config.get("quantization_config")
    if not isinstance(quantization, dict) or quantization.get("quant_method") != "fp8":
        return config, tensors
    is_float32 = config.get("dtype", config.get("torch_dtype")) == "float32"
    plain = {name: x for name, x in tensors.items() if not name.endswith(("_scale_inv", "activation_scale"))}
    for name, matrix in plain.items():
        if f"{name}_scale_inv" not in tensors:
            continue
        scales = tensors[f"{name}_scale_inv"].float()
        try:
            for dim, size in zip((-2, -1), quantization.get("weight_block_size") or (), strict=False):
                if scales.shape[dim] != math.ceil(matrix.shape[dim] / size):
                    raise ValueError(size)
                scales = scales.repeat_interleave(size, dim).narrow(dim, 0, matrix.shape[dim])
            plain[name] = (matrix.float() * scales).to(torch.float32 if is_float32 else torch.bfloat16)
        except (RuntimeError, ValueError, TypeError, IndexError, ZeroDivisionError) as error:
            raise UserError(f"In {folder}, the scales of {name} do not fit it and the weight_block_size.") from error
    return {key: value for key, value in config.items() if key != "quantization_config"}, plain


def _read_shards(folder: Path) -> dict[str, Tensor]:
    """The state dict in a folder's one weights file, or in the shards that its index lists."""
    for file in map(folder.joinpath, _WEIGHTS_FILES):
        if file.is_file():
            return read_state_dict(file)
        index = file.with_name(f"{file.name}.index.json")
        if index.is_file():
            try:
                shards = {folder / name for name in json.loads(index.read_bytes())["weight_map"].values()}
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                raise UserError(f"{index} is damaged. Copy or download it again.") from error
            tensors: dict[str, Tensor] = {}
            for shard in sorted(shards):
                tensors |= read_state_dict(shard)
            return tensors
    raise UserError(
        f"{folder} has a config.json, but neither model.safetensors nor pytorch_model.bin, nor their shards."
    )


def with_tokenizer_and_generation(checkpoint: LoadedCheckpoint, folder: Path) -> LoadedCheckpoint:
    """The checkpoint with any tokenizer and generation settings in a folder. The tokenizer's EOS always stops it."""
    tokenizer = None
    if any((folder / name).is_file() for name in _TOKENIZER_FILES):
        try:
            tokenizer = open_tokenizer(str(folder))
            checkpoint = replace(checkpoint, tokenizer_record=tokenizer.record())
        except UserError as error:
            warnings.warn(f"The weights load without their tokenizer. {error}", stacklevel=2)

    generation: dict[str, Any] = {}
    for settings in (checkpoint.generation, read_generation_config(folder / GENERATION_CONFIG)):
        generation |= {key: value for key, value in settings.items() if value is not None}
    for key in ("transformers_version", "_from_model_config"):
        generation.pop(key, None)
    stops = stop_ids(generation)
    if tokenizer is not None and tokenizer.eos_id is not None and tokenizer.eos_id not in stops:
        generation["eos_token_id"] = id_or_list([*stops, tokenizer.eos_id])
    return replace(checkpoint, generation=generation)


def _as_builtin_tokenizer(tokenizer: Tokenizer, kind: str) -> Tokenizer:
    """The built-in tokenizer, if a folder's is only a copy of it. GGUF and its chat format need the built-in one."""
    builtin = from_record({"kind": kind})
    size = builtin.vocab_size
    if tokenizer.vocab_size < size or tokenizer.pieces[1:size] != builtin.pieces[1:]:
        return tokenizer
    added = sorted((token, name) for name, token in tokenizer.named_ids.items() if token >= size)
    builtin = builtin.with_tokens([name for _, name in added])
    if any(builtin.named_ids[name] != token for token, name in added) or tokenizer.eos_id not in (None, builtin.eos_id):
        return tokenizer
    chat = [{"role": role, "content": "Hi"} for role in ("system", "user", "assistant", "user")]
    with suppress(UserError):
        if not tokenizer.chat_template or Chat(tokenizer).prompt_text(chat) == Chat(builtin).prompt_text(chat):
            return builtin
    return builtin.with_chat(template=tokenizer.chat_template)


def transformers_has(config: Settings) -> bool:
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

    return config["model_type"] in CONFIG_MAPPING_NAMES
