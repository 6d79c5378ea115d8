"""Weights in one file: our checkpoints and .pth files, and the state dicts of upstream trainers.

Our files come with a record of the architecture, its settings and the tokenizer. A checkpoint holds that record, and a
.pth has it in a .json beside it. Any other file is recognised by its tensors' names.
"""

import json
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..callbacks.storage.run_dir import RunDir
from ..errors import UserError
from ..local_paths import find_relative
from ..models import lora
from ..models.config import check_sizes
from ..models.conversion import Settings, Tensors, split_by_prefix
from ..models.module import FORMAT_VERSION, OWN, PASSTHROUGH, RECORD_KEY, STAGES_KEY, LanguageModel
from .checkpoint import Adapter, LoadedCheckpoint, LoraStages, architectures, build_on_meta
from .tensor_files import as_state_dict, read_tensor_file, record_names

_RECORD_TYPES: dict[str, Any] = {
    "format_version": int,
    "architecture": str,
    "settings": dict,
    "tokenizer": dict | None,
    "own_settings": list | None,
    "own_weights": list | None,
    "generation": dict | None,
}


def open_single_file(
    path: Path, model_class: type[LanguageModel] | None, trust_remote_code: bool, n_head: int | None
) -> LoadedCheckpoint:
    """Open a weights file. `model_class` is the class that the user asks for, and `n_head` is for upstream files."""
    content = read_tensor_file(path)
    if isinstance(content, Mapping) and RECORD_KEY in content:
        tensors = as_state_dict(content.get("state_dict"), path)
        checkpoint = _open_recorded(path, content[RECORD_KEY], tensors, model_class, trust_remote_code)
        try:
            stages = LoraStages.from_dict(content[STAGES_KEY]) if STAGES_KEY in content else None
        except (KeyError, TypeError) as error:
            raise UserError(f"The record of the base model in {path} is damaged.") from error
        checkpoint = replace(checkpoint, step=content.get("global_step"), earlier_stages=stages)
    elif record := _read_record_beside(path):
        checkpoint = _open_recorded(path, record, as_state_dict(content, path), model_class, trust_remote_code)
    else:
        checkpoint = _open_upstream(path, content, model_class, n_head)
    run = RunDir.of(path)
    return replace(checkpoint, run_dir=run.path if run else None)


def _open_upstream(
    path: Path, content: Any, wanted: type[LanguageModel] | None, n_head: int | None
) -> LoadedCheckpoint:
    """Recognise the architecture by the tensors' names, and take its sizes from their shapes."""
    model_args = None
    if isinstance(content, Mapping) and isinstance(content.get("model"), Mapping):
        content, model_args = content["model"], content.get("model_args")
    elif isinstance(content, Mapping) and isinstance(content.get("state_dict"), Mapping):
        content = content["state_dict"]
    tensors = as_state_dict(content, path)
    for model_class in architectures(wanted).values():
        converter = model_class.spec.converter
        if converter.recognizes(tensors):
            break
    else:
        raise UserError(
            f"{path}: its tensors, such as {next(iter(tensors))}, are not those of RWKV-LM, nanoGPT, lit-llama or "
            "lm-modules. For a transformers model, name the folder that has its config.json."
        )
    own, tensors = split_by_prefix(tensors, OWN)
    try:
        settings, converted = converter.from_upstream(tensors, n_head, model_args)
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    except (KeyError, ValueError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is incomplete, or a tensor in it has the wrong shape ({error!r}).") from error
    if converter.settings_not_in_shapes and "head.weight" in tensors:  # Our own names, so the file had a record.
        names = ", ".join(converter.settings_not_in_shapes)
        warnings.warn(
            f"The .json file of {path} is not beside it. Unless given, defaults stand for {names}.", stacklevel=2
        )
    return LoadedCheckpoint(path, model_class, settings, converted, extra_tensors=own, own_weights=frozenset(own))


def _open_recorded(
    path: Path, record: Any, tensors: Tensors, wanted: type[LanguageModel] | None, trust_remote_code: bool
) -> LoadedCheckpoint:
    """Open one of our own files. `tensors` are a checkpoint's state dict, or those of a .pth."""
    _check_record(path, record)
    model_class = _class_of_architecture(path, record["architecture"], wanted)
    builtin = architectures().get(record["architecture"], model_class)
    saved = record["settings"]
    own_settings = record.get("own_settings")
    if own_settings is None:  # Version 0.1 did not record them.
        own_settings = saved.keys() - builtin.defaults().keys()
    own_settings = frozenset(own_settings)
    settings = _inherited_settings(path, model_class, saved, own_settings)
    if trust_remote_code and "trust_remote_code" in saved:
        settings["trust_remote_code"] = True
        settings["config"] = _with_code_folder(settings["config"], path)

    adapter = None
    passthrough, tensors = split_by_prefix(tensors, PASSTHROUGH)
    try:
        if any(name.startswith("network.") for name in tensors):
            tensors, extra = split_by_prefix(tensors, "network.")
            tensors, adapter = _merge_lora(builtin, settings, saved, tensors)
        else:
            extra, tensors = split_by_prefix(tensors, OWN)
            tensors = model_class.spec.converter.from_flat(tensors)
        own_weights = record.get("own_weights")
        if own_weights is None:  # Version 0.1 did not record them. Take all that is not part of a second model.
            own_weights = [name for name in extra if ".network." not in name]
        own_weights = frozenset(own_weights) & frozenset(extra)
    except (KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise UserError(f"The weights in {path} do not match the settings recorded with them ({error}).") from error
    return LoadedCheckpoint(
        path,
        model_class,
        settings,
        tensors,
        tokenizer_record=record.get("tokenizer"),
        generation=record.get("generation") or {},
        saved_settings=saved,
        adapter=adapter,
        own_settings=own_settings,
        extra_tensors=extra,
        own_weights=own_weights,
        passthrough=passthrough,
        merged_into_nf4=saved.get("frozen_dtype") == "nf4",
    )


def _inherited_settings(
    path: Path, model_class: type[LanguageModel], saved: Settings, own_settings: frozenset[str]
) -> dict[str, Any]:
    """The saved settings that a model built from this file takes over."""
    check_sizes({name: value for name, value in saved.items() if name not in own_settings}, str(path))
    known = model_class.defaults()
    unknown = saved.keys() - own_settings - known.keys()
    if unknown:
        raise UserError(
            f"{path} has the setting {min(unknown)}, which this {model_class.__name__} lacks. Upgrade lm-modules."
        )
    inherited = known.keys() - model_class.setting_names(inherited=False)
    settings = {name: value for name, value in saved.items() if name in inherited}
    if isinstance(settings.get("optimizer"), dict):  # It names a class to import, which no file may do.
        del settings["optimizer"]
    return settings


def _merge_lora(
    builtin: type[LanguageModel], inherited: Settings, saved: Settings, tensors: Tensors
) -> tuple[Tensors, Adapter | None]:
    """A run's network tensors with any LoRA adapters merged in, and those adapters.

    The layers are those of the `builtin` class, since a subclass's constructor may load other files.
    """
    known = builtin.defaults()
    settings = {name: value for name, value in inherited.items() if name in known}
    for name in known.keys() & saved.keys():
        if name.startswith(("lora_", "frozen_")) or name == "added_tokens":  # They shaped the run's layers.
            settings[name] = saved[name]
    network = build_on_meta(builtin, settings).network  # This also refuses settings of the wrong type.
    if not saved["lora_rank"]:
        return tensors, None

    pairs, rows, whole = {}, {}, []
    for name, weight in network.named_parameters(remove_duplicate=False):
        if name.endswith(lora.UP):
            layer = name.removesuffix(lora.UP)
            pairs[lora.plain_name(f"{layer}.weight")] = tensors[layer + lora.DOWN], tensors[layer + lora.UP]
        elif name.endswith(lora.ROWS):
            layer = name.removesuffix(lora.ROWS)
            rows[f"{layer}.weight"] = list(saved["lora_tokens"])
        elif weight.requires_grad and not lora.is_adapter(name):
            whole.append(lora.plain_name(name))
    scale = saved["lora_alpha"] / saved["lora_rank"]
    return lora.merged(network, tensors, scale), Adapter(pairs, scale, rows, whole)


def _read_record_beside(path: Path) -> dict[str, Any] | None:
    """The record in the .json that goes with a .pth, if there is one."""
    for name in record_names(path.name):
        file = path.with_name(name)
        if not file.is_file():
            continue
        try:
            record = json.loads(file.read_text(encoding="utf-8-sig"))
        except (OSError, ValueError, RecursionError) as error:
            raise UserError(f"{file}, which should describe {path.name}, cannot be read: {error}.") from error
        if isinstance(record, dict) and "format_version" in record:
            return record
    return None


def _check_record(path: Path, record: Any) -> None:
    version = record.get("format_version") if isinstance(record, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this lm-modules reads up to {FORMAT_VERSION}. "
            "Upgrade lm-modules."
        )
    if version is None or not all(isinstance(record.get(key), kind) for key, kind in _RECORD_TYPES.items()):
        raise UserError(f"The record of the model in {path} is damaged.")


def _class_of_architecture(path: Path, architecture: str, wanted: type[LanguageModel] | None) -> type[LanguageModel]:
    """The class that the user asks for, the package's, or one that is imported already. A file never names a module."""
    classes = [*architectures().values(), LanguageModel]
    if wanted is not None:
        classes.insert(0, wanted)
    for known in classes:  # Breadth first, so that a class comes before its subclasses.
        if getattr(known, "architecture", None) == architecture:
            return known
        classes += known.__subclasses__()
    raise UserError(
        f"{path} is of the architecture {architecture!r}, which lm-modules does not have. "
        "Name its class with --model.class_path, or to `load` as model_class."
    )


def _with_code_folder(config: dict[str, Any], path: Path) -> dict[str, Any]:
    """A transformers config with the absolute path of the model's own code. Our files store only a relative one."""
    name = config.get("_name_or_path", "")
    if not name.startswith("./"):
        return config
    run = RunDir.of(path)
    section = run.config() if run else {}
    for key in ("model", "init_args", "config"):
        section = section.get(key) or {}
    folders = find_relative(section.get("_name_or_path", name), path) + find_relative(name, path)
    if not folders:
        raise UserError(f"The code of the model in {path} was in the folder {name}. Put it there, or beside that file.")
    return config | {"_name_or_path": str(folders[0])}
