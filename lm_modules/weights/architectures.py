"""The registered architectures, and the modules beside each that map its weights to other formats.

`mapping` reads files without settings, `hf_mapping` converts to and from transformers, and `gguf_mapping` to llama.cpp.
An architecture has whichever of them apply.
"""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Literal

import lm_modules

from ..models.module import LanguageModel

Kind = Literal["mapping", "hf_mapping", "gguf_mapping"]


def registered() -> dict[str, type[LanguageModel]]:
    """The classes, by the names that checkpoints record."""
    classes = (getattr(lm_modules, name) for name in lm_modules.ARCHITECTURES)
    return {model_class.architecture: model_class for model_class in classes}


def mapping_of(architecture: str, kind: Kind) -> ModuleType | None:
    model_class = registered().get(architecture)
    name = f"{model_class.__module__.rpartition('.')[0]}.{kind}" if model_class else None
    return import_module(name) if name and find_spec(name) else None


def mappings(kind: Kind) -> dict[type[LanguageModel], ModuleType]:
    found = {model_class: mapping_of(name, kind) for name, model_class in registered().items()}
    return {model_class: mapping for model_class, mapping in found.items() if mapping}
