"""Files without our record: RWKV-LM's, nanoGPT's, lit-llama's, and our own once parted from it."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import UserError
from ..models.llama import mapping as llama
from ..models.llama.module import LLaMA
from ..models.nanogpt import mapping as nanogpt
from ..models.nanogpt.module import NanoGPT
from ..models.rwkv import mapping as rwkv
from ..models.rwkv.module import RWKV
from .files import as_tensors
from .weights import Weights


def open_upstream(path: Path, content: Any, n_head: int | None) -> Weights:
    """Recognise the architecture by the tensors' names, and read its sizes from their shapes."""
    model_args = None
    if isinstance(content, Mapping) and isinstance(content.get("model"), Mapping):
        content, model_args = content["model"], content.get("model_args")
    elif isinstance(content, Mapping) and isinstance(content.get("state_dict"), Mapping):
        content = content["state_dict"]
    tensors = as_tensors(content, path)
    try:
        if rwkv.recognises(tensors):
            context = {"ctx_len": len(tensors["copy_mask"])} if "copy_mask" in tensors else {}
            return Weights(path, RWKV, rwkv.read_settings(tensors) | context, rwkv.from_file(tensors))
        if llama.recognises(tensors):
            weights, unsaid = Weights(path, LLaMA, *llama.read(tensors, n_head)), "rope_base, rope_scaling and norm_eps"
        elif nanogpt.recognises(tensors):
            weights, unsaid = Weights(path, NanoGPT, *nanogpt.read(tensors, n_head, model_args)), "gelu"
        else:
            raise UserError(
                f"its tensors, such as {next(iter(tensors))}, are not those of RWKV-LM, nanoGPT, lit-llama or "
                "lm-modules. For a transformers model, name the folder that has its config.json."
            )
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    except (KeyError, ValueError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is incomplete, or a tensor in it has the wrong shape ({error!r}).") from error
    if "head.weight" in tensors:
        warnings.warn(
            f"The .json file of {path} is not beside it. Unless given, defaults stand for {unsaid}.", stacklevel=2
        )
    return weights
