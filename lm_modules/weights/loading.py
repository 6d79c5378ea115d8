"""Open weights of any kind that lm-modules knows."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import UserError
from ..models.llama.module import LLaMA, size_of
from ..models.module import RECORD_KEY, LanguageModel
from .files import as_tensors, read_file
from .finding import find, run_folder
from .pretrained import open_pretrained
from .recorded import open_recorded, record_beside
from .upstream import open_upstream
from .weights import Weights

__all__ = ["Weights", "load", "open_weights"]


def load(source: str | Path, model_class: type[LanguageModel] | None = None, **overrides: Any) -> LanguageModel:
    """A model with these weights, in float32 on the CPU, in evaluation mode. No code in a file runs.

    Args:
        source: A run folder (its newest whole checkpoint), a checkpoint, an epoch's `.pth`, a weights file of RWKV-LM,
            nanoGPT or lit-llama, a transformers folder, or a hub name.
        model_class: The class to load into. `HuggingFaceLM` runs transformers' code even where we have our own.
        overrides: Settings that complete or replace the file's. One that contradicts the weights is refused.
    """
    return open_weights(source, model_class, **overrides).build(**overrides).eval()


def open_weights(source: str | Path, model_class: type[LanguageModel] | None = None, **hints: Any) -> Weights:
    """Recognise weights without reading them. The arguments are those of `load`.

    Two `hints` can matter this early: `n_head`, for a file that does not record it, and `trust_remote_code`.
    """
    path, trusted = find(source), hints.get("trust_remote_code") is True
    if path.is_dir():
        name = str(path.absolute()) if Path(source).expanduser().exists() else str(source)
        weights = open_pretrained(path, name, model_class, trusted)
    else:
        content = read_file(path)
        if isinstance(content, Mapping) and RECORD_KEY in content:
            tensors = as_tensors(content.get("state_dict"), path)
            weights = open_recorded(path, content[RECORD_KEY], tensors, model_class, trusted)
        elif record := record_beside(path):
            weights = open_recorded(path, record, as_tensors(content, path), model_class, trusted)
        else:
            weights = open_upstream(path, content, hints.get("n_head"))
        weights.run_dir = run_folder(path)

    if model_class is not None:
        if not issubclass(model_class, weights.model_class):
            raise UserError(f"{source} holds a {weights.model_class.__name__}, not a {model_class.__name__}.")
        weights.model_class = model_class
    if issubclass(weights.model_class, LLaMA):
        weights.settings["size"] = size_of(weights.settings)  # So that another size is a conflict.
    return weights
