"""Our own files, which come with a record of the architecture, its settings and the tokenizer."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import UserError
from ..models.module import FORMAT_VERSION, LanguageModel
from ..models.rwkv import mapping as rwkv
from .weights import Weights

# What a file may not pass on: adapters are merged, compiling suits one machine, and only the user can trust code.
_NOT_INHERITED = ("lora_rank", "lora_alpha", "compile", "trust_remote_code")


def record_beside(path: Path) -> dict[str, Any] | None:
    """The record in `name.json` for `name.pth`, or in `prefix.json` for `prefix-N.pth`."""
    for stem in dict.fromkeys([path.stem, re.sub(r"-\d+$", "", path.stem)]):
        beside = path.with_name(f"{stem}.json")
        if beside.is_file():
            try:
                record = json.loads(beside.read_text(encoding="utf-8-sig"))
            except (OSError, ValueError, RecursionError) as error:
                raise UserError(f"{beside}, which should describe {path.name}, cannot be read: {error}.") from error
            if isinstance(record, dict) and "format_version" in record:
                return record
    return None


def open_recorded(
    path: Path, record: Any, tensors: Mapping[str, Tensor], model_class: type[LanguageModel] | None, trusted: bool
) -> Weights:
    """`tensors` are a module's state dict, or its plain weights."""
    version = record.get("format_version") if isinstance(record, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this lm-modules reads up to {FORMAT_VERSION}. "
            "Upgrade lm-modules."
        )
    kinds = {"architecture": str, "settings": dict, "tokenizer": dict | None}
    if not isinstance(version, int) or not all(isinstance(record.get(key), kind) for key, kind in kinds.items()):  # type: ignore[arg-type]
        raise UserError(f"The record of the model in {path} is damaged.")

    found = _find_class(path, record["architecture"], model_class)
    if unknown := record["settings"].keys() - found.defaults().keys():
        raise UserError(
            f"{path} has the setting {min(unknown)}, which this {found.__name__} lacks. Upgrade lm-modules."
        )
    settings = {name: value for name, value in record["settings"].items() if name not in _NOT_INHERITED}
    if trusted and "trust_remote_code" in record["settings"]:
        settings["trust_remote_code"] = True

    try:
        if all(name.startswith("network.") for name in tensors):
            adapters = {name: record["settings"][name] for name in ("lora_rank", "lora_alpha")}
            with torch.device("meta"), torch.random.fork_rng(devices=[]):
                model = found(**settings, **adapters)
            tensors = model.plain_weights(tensors)
        if record["architecture"] == "rwkv":
            tensors = rwkv.from_file(tensors)
    except (KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise UserError(f"The weights in {path} do not match the settings recorded with them ({error}).") from error
    return Weights(path, found, settings, tensors, record["tokenizer"])


def _find_class(path: Path, architecture: str, wanted: type[LanguageModel] | None) -> type[LanguageModel]:
    """A class of that architecture among those imported. A file never names a module to import."""
    if getattr(wanted, "architecture", None) == architecture:
        assert wanted is not None
        return wanted
    classes = [LanguageModel]
    for known in classes:  # Breadth first, so ours come before any that derive from them.
        if getattr(known, "architecture", None) == architecture:
            return known
        classes += known.__subclasses__()
    raise UserError(
        f"{path} is of the architecture {architecture!r}, which lm-modules does not have. "
        "Name its class with --model.class_path, or to `load` as model_class."
    )
