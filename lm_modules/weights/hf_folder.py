"""Read and write a transformers folder: config.json, the weights, the tokenizer and generation_config.json.

A folder opens as one of our own architectures if that computes exactly the same, and otherwise as `HuggingFaceLM`.
"""

import json
import shutil
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..data.examples.chat import Chat
from ..data.tokenizers import Tokenizer, from_record, open_tokenizer, read_json
from ..errors import UserError
from ..models.conversion import Settings, Tensors, Unsupported
from ..models.huggingface import HuggingFaceLM
from ..models.huggingface.config import REVISION, causal_model, check_types, config_object, plain_config, read_config
from ..models.module import LanguageModel
from .checkpoint import LoadedCheckpoint, architectures, build_on_meta
from .hub import hub_name
from .tensor_files import read_state_dict

_GENERATION_CONFIG = "generation_config.json"
_SHARD_SIZE = "5GB"
_TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "merges.txt")
_OLD_BUFFERS = (".attn.bias", ".attention.bias", ".masked_bias", ".inv_freq")  # Constants that older versions saved.


def open_hf_folder(
    folder: Path, source: str | Path, model_class: type[LanguageModel] | None, trust_remote_code: bool
) -> LoadedCheckpoint:
    """Open a transformers folder. If `source` is a hub name, the model's own code comes from the same commit."""
    origin = {"_name_or_path": str(folder.absolute()), REVISION: None}
    on_hub = hub_name(source)
    if on_hub:  # The hub's cache names a snapshot's folder by its commit.
        origin = {"_name_or_path": on_hub.repository, REVISION: folder.name}
    config_file = folder / "config.json"
    config = plain_config(read_config(config_file) | origin, trust_remote_code)
    tensors = _read_shards(folder)

    checkpoint = None
    wants_wrapper = issubclass(model_class or object, HuggingFaceLM) or (trust_remote_code and "auto_map" in config)
    native = native_class(config["model_type"], model_class)
    if native is not None and not wants_wrapper:
        check_types(config, str(config_file))
        try:
            # A model_type that transformers lacks has to bring code. One that it has brings code to differ from that.
            if "AutoModelForCausalLM" in config.get("auto_map", {}) and _transformers_has(config):
                raise Unsupported("code of its own (which runs only with trust_remote_code)")
            checkpoint = LoadedCheckpoint(folder, native, *native.spec.converter.from_hf(config, tensors))
        except Unsupported as error:
            reason = f"{origin['_name_or_path']} has {error}, which {native.__name__} does not implement"
            if model_class is not None or not _transformers_has(config):
                raise UserError(f"{reason}. Use HuggingFaceLM.") from error
            warnings.warn(f"{reason}, so it loads as HuggingFaceLM.", stacklevel=2)
        except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
            raise UserError(f"{config_file} has a missing or impossible setting ({error!r}).") from error
    if checkpoint is None:
        checkpoint = _open_wrapped(folder, config, tensors, trust_remote_code)

    settings = dict(checkpoint.settings)
    settings.setdefault("ctx_len", min(settings.get("n_positions", 1024), 1024))
    checkpoint = replace(checkpoint, settings=settings, generation={key: config.get(key) for key in _TOKEN_KEYS})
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


def _open_wrapped(folder: Path, config: Settings, stored: Tensors, trust_remote_code: bool) -> LoadedCheckpoint:
    settings = {"config": config, "trust_remote_code": trust_remote_code}
    wrapper = build_on_meta(HuggingFaceLM, settings)
    model: Any = wrapper.network.model
    wanted = model.state_dict(keep_vars=True)
    found = {}
    for name, tensor in stored.items():
        if name not in wanted:  # A model that was saved without its head lacks the prefix.
            name = f"{model.base_model_prefix}.{name}"
        if name in wanted or not name.endswith(_OLD_BUFFERS):
            found[name] = tensor
    stored_names = {id(wanted[name]): name for name in found if name in wanted}
    for name, tensor in wanted.items():  # A tied matrix may be stored under only one of its names.
        twin = stored_names.get(id(tensor), name)
        if twin != name and not torch.equal(found.setdefault(name, found[twin]), found[twin]):
            raise UserError(f"{folder} ties {name} to {twin}, but they differ. Set tie_word_embeddings to false there.")
    if found.keys() != wanted.keys():
        found = _convert_in_transformers(folder, model, stored)
    settings |= {"vocab_size": wrapper.vocab_size, "ctx_len": wrapper.ctx_len}
    tensors = {f"model.{name}": tensor for name, tensor in found.items()}
    return LoadedCheckpoint(folder, HuggingFaceLM, settings, tensors)


def _convert_in_transformers(folder: Path, meta_model: Any, stored: Tensors) -> dict[str, Tensor]:
    """Let transformers rename and fuse the tensors, as it does for mixtures of experts. This may read them all."""
    try:
        with torch.device("cpu"), torch.random.fork_rng(devices=[]):
            model, report = type(meta_model).from_pretrained(
                None, config=meta_model.config, state_dict=dict(stored), dtype="auto", output_loading_info=True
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


def _read_shards(folder: Path) -> dict[str, Tensor]:
    """The state dict in a folder's one weights file, or in the shards that its index lists."""
    for file in (folder / "model.safetensors", folder / "pytorch_model.bin"):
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
    for settings in (checkpoint.generation, _read_generation_config(folder / _GENERATION_CONFIG)):
        generation |= {key: value for key, value in settings.items() if value is not None}
    for key in ("transformers_version", "_from_model_config"):
        generation.pop(key, None)
    stops = stop_ids(generation)
    if tokenizer is not None and tokenizer.eos_id is not None and tokenizer.eos_id not in stops:
        generation["eos_token_id"] = _id_or_list([*stops, tokenizer.eos_id])
    return replace(checkpoint, generation=generation)


def _read_generation_config(file: Path) -> dict[str, Any]:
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


def stop_ids(generation: Settings) -> list[int]:
    """The EOS ids in generation settings, which hold none, one or a list."""
    stops = generation.get("eos_token_id")
    if stops is None:
        return []
    return stops if isinstance(stops, list) else [stops]


def _id_or_list(ids: list[int]) -> int | list[int]:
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
        generation["eos_token_id"] = _id_or_list(list(dict.fromkeys(trained + inherited)))
    return generation


def to_hf(model: LanguageModel, tensors: Tensors) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """transformers' config and state dict for a model with these network tensors, or a message that says why not."""
    converter = model.spec.converter
    try:
        return converter.to_hf(model.settings, tensors)
    except Unsupported as error:
        message = f"This {type(model).__name__} cannot be exported: transformers has no class for {error}."
        if converter.upstream_format:
            message += f" Use --format {converter.upstream_format}."
        raise UserError(message) from error


def write_hf_folder(model: LanguageModel, tensors: Tensors, tokenizer: Tokenizer | None, folder: Path) -> None:
    """Write a transformers folder. `model` may be empty, since the values come from `tensors`."""
    config, tensors = to_hf(model, tensors)
    is_wrapped = isinstance(model, HuggingFaceLM)
    is_text_only = "text_config" not in config
    if is_text_only and (not is_wrapped or config.get("vocab_size") != model.vocab_size):
        # The special tokens of a published vocabulary mean nothing in another.
        config |= dict.fromkeys(_TOKEN_KEYS) | {"vocab_size": model.vocab_size}
    in_config = {key: config[key] for key in _TOKEN_KEYS if config.get(key) is not None}
    generation = generation_as_trained(in_config | model.generation, tokenizer)
    if is_text_only:
        config |= {key: generation[key] for key in ("bos_token_id", "eos_token_id") if key in generation}

    folder.mkdir(exist_ok=True)
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    if is_wrapped or _transformers_has(config):
        config = _save_in_transformers(config, tensors, model.settings.get("trust_remote_code", False), folder)
    else:
        from huggingface_hub import save_torch_state_dict

        save_torch_state_dict(tensors, folder, max_shard_size=_SHARD_SIZE)

    config.pop(REVISION, None)
    sizes: Counter[str] = Counter()
    for tensor in tensors.values():
        sizes[str(tensor.dtype).removeprefix("torch.")] += tensor.numel()
    config["dtype"] = max(sizes, key=sizes.__getitem__)
    # transformers 4, and the converters built on it, read RoPE's settings only under their older names.
    if native_class(config["model_type"], type(model)) and "rope_parameters" in config:
        scaling = dict(config["rope_parameters"])
        config["rope_theta"] = scaling.pop("rope_theta")
        config["rope_scaling"] = None if scaling["rope_type"] == "default" else scaling
    finish_folder(folder / "config.json", config, generation, tokenizer)


def finish_folder(config_file: Path, config: Settings, generation: Settings, tokenizer: Tokenizer | None) -> None:
    """Write what goes beside the weights in a transformers or peft folder, and make the weights as readable."""
    folder = config_file.parent
    _write_json(config, config_file)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    if generation:
        _write_json(generation, folder / _GENERATION_CONFIG)
    for shard in folder.glob("*.safetensors"):
        shutil.copymode(config_file, shard)  # safetensors ignores the umask, and lets only the owner read.


def _write_json(content: Settings, file: Path) -> None:
    file.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def _save_in_transformers(config: Settings, tensors: Tensors, trust_remote_code: bool, folder: Path) -> dict[str, Any]:
    """Save through transformers' own model, which knows what is tied or fused. Returns the config that it wrote."""
    with torch.device("meta"):
        model = causal_model(config_object(config, trust_remote_code), trust_remote_code)
    model.load_state_dict(tensors, assign=True)
    model.tie_weights()
    with _without_deepspeed():
        model.save_pretrained(folder, max_shard_size=_SHARD_SIZE)
    return json.loads((folder / "config.json").read_text(encoding="utf-8"))


@contextmanager
def _without_deepspeed() -> Iterator[None]:
    """Keep transformers from importing DeepSpeed only to see if it wraps the model. That is slow, and warns."""
    modules: dict[str, Any] = sys.modules
    modules.setdefault("deepspeed", None)  # Python then takes it as not installed.
    try:
        yield
    finally:
        if modules["deepspeed"] is None:
            del modules["deepspeed"]


def _transformers_has(config: Settings) -> bool:
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

    return config["model_type"] in CONFIG_MAPPING_NAMES
