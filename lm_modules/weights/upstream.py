"""Flat files of tensors: RWKV-LM's, nanoGPT's, lit-llama's, and our own once parted from their record."""

import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import UserError
from ..models.module import OWN, LanguageModel
from ..models.rwkv import mapping as rwkv
from ..models.rwkv.module import RWKV
from ..models.rwkv.state import holds_only_state, to_state_file
from .architectures import mappings
from .opened import Weights
from .tensor_files import as_tensors


def open_upstream(path: Path, content: Any, n_head: int | None) -> Weights:
    """Recognise the architecture by the tensors' names, and read its sizes from their shapes."""
    model_args = None
    if isinstance(content, Mapping) and isinstance(content.get("model"), Mapping):
        content, model_args = content["model"], content.get("model_args")
    elif isinstance(content, Mapping) and isinstance(content.get("state_dict"), Mapping):
        content = content["state_dict"]
    tensors = as_tensors(content, path)
    if holds_only_state(tensors):
        raise UserError(f"{path} is an RWKV state. Give it with --state, beside the --weights that it was tuned on.")
    recognised = [pair for pair in mappings("mapping").items() if pair[1].recognises(tensors)]
    if not recognised:
        raise UserError(
            f"{path}: its tensors, such as {next(iter(tensors))}, are not those of RWKV-LM, nanoGPT, lit-llama or "
            "lm-modules. For a transformers model, name the folder that has its config.json."
        )
    model_class, mapping = recognised[0]
    own = {name.removeprefix(OWN): tensors.pop(name) for name in list(tensors) if name.startswith(OWN)}
    try:
        settings, named = mapping.read(tensors, n_head=n_head, model_args=model_args)
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    except (KeyError, ValueError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is incomplete, or a tensor in it has the wrong shape ({error!r}).") from error
    if mapping.UNRECORDED and "head.weight" in tensors:
        unsaid = ", ".join(mapping.UNRECORDED)
        warnings.warn(
            f"The .json file of {path} is not beside it. Unless given, defaults stand for {unsaid}.", stacklevel=2
        )
    return Weights(path, model_class, settings, named, own_weights=frozenset(own), beside=own)


def write_rwkv(model: LanguageModel, tensors: Mapping[str, Tensor], path: Path, record: Path) -> None:
    """RWKV-LM's state dict, and the record to put beside it."""
    if not isinstance(model, RWKV):
        raise UserError(f"RWKV-LM's format holds only RWKV, and this is a {type(model).__name__}. Use --format hf.")
    # A view would bring all of the storage beneath it into the file.
    torch.save(rwkv.to_file({name: tensor.clone() for name, tensor in tensors.items()}, model.ctx_len), path)
    record.write_text(json.dumps(model.record(), indent=1), encoding="utf-8")


def write_state(tensors: Mapping[str, Tensor], path: Path) -> None:
    """The tuned state alone, as RWKV-Runner reads it."""
    torch.save(to_state_file(tensors), path)
