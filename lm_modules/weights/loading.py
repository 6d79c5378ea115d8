"""Open weights of any kind that lm-modules knows."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import UserError
from ..models.huggingface.module import HuggingFaceLM
from ..models.llama.module import LLaMA, size_of
from ..models.module import RECORD_KEY, LanguageModel
from ..models.rwkv.module import RWKV
from .adapter import CONFIG, merge_adapter, read_adapter
from .added_tokens import add_tokens
from .finding import find, run_folder
from .opened import Weights
from .pretrained import open_pretrained
from .recorded import open_recorded, record_beside
from .remote import hub_name
from .tensor_files import as_tensors, read_file
from .upstream import open_upstream

__all__ = ["Weights", "load", "open_weights"]


def load(source: str | Path, model_class: type[LanguageModel] | None = None, **overrides: Any) -> LanguageModel:
    """A model with these weights, in float32 on the CPU, in evaluation mode. No code in a file runs.

    Args:
        source: A run folder (its newest whole checkpoint), a checkpoint, an epoch's `.pth`, a weights file of RWKV-LM,
            nanoGPT or lit-llama, a transformers or peft folder, or a hub name.
        model_class: The class to load into. `HuggingFaceLM` runs transformers' code even where we have our own.
        overrides: Settings that complete or replace the file's. One that contradicts the weights is refused.
    """
    return open_weights(source, model_class, **overrides).build(**overrides).eval()


def open_weights(source: str | Path, model_class: type[LanguageModel] | None = None, **hints: Any) -> Weights:
    """Recognise weights without reading them. The arguments are those of `load`.

    Some `hints` matter this early: `n_head`, for a file that does not record it, `added_tokens`, and the settings that
    only `HuggingFaceLM` has, which choose that class.
    """
    weights = _open(source, model_class, hints)
    if weights.model_class is RWKV and weights.tokenizer_record is None and weights.settings["vocab_size"] == 65536:
        weights.likely_tokenizer = {"kind": "world"}
    if hints.get("added_tokens"):
        add_tokens(weights, hints["added_tokens"])
    if model_class is not None:
        if not issubclass(model_class, weights.model_class):
            raise UserError(f"{source} holds a {weights.model_class.__name__}, not a {model_class.__name__}.")
        weights.model_class = model_class
    if issubclass(weights.model_class, LLaMA):
        weights.settings["size"] = size_of(weights.settings)  # So that another size is a conflict.
    return weights


def _open(
    source: str | Path, model_class: type[LanguageModel] | None, hints: Mapping[str, Any], seen: tuple[Path, ...] = ()
) -> Weights:
    path, trusted = find(source), hints.get("trust_remote_code") is True
    if (path / CONFIG).is_file() and not (path / "config.json").is_file():
        if path.resolve() in seen:
            raise UserError(f"The adapter in {path} names itself as its base model.")
        adapter = read_adapter(path)
        try:
            base = _open(adapter.base, model_class, hints, (*seen, path.resolve()))
        except UserError as error:
            raise UserError(f"The base model that {path / CONFIG} names does not open. {error}") from error
        return merge_adapter(base, adapter)
    if path.is_dir():
        if model_class is None and any(name.partition(".")[0] in ("config", "trust_remote_code") for name in hints):
            model_class = HuggingFaceLM
        on_hub = hub_name(source)
        return open_pretrained(path, on_hub[0] if on_hub else str(path.absolute()), model_class, trusted)

    content = read_file(path)
    if isinstance(content, Mapping) and RECORD_KEY in content:
        tensors = as_tensors(content.get("state_dict"), path)
        weights = open_recorded(path, content[RECORD_KEY], tensors, model_class, trusted)
        weights.step = content.get("global_step")
    elif record := record_beside(path):
        weights = open_recorded(path, record, as_tensors(content, path), model_class, trusted)
    else:
        weights = open_upstream(path, content, hints.get("n_head"))
    weights.run_dir = run_folder(path)
    return weights
