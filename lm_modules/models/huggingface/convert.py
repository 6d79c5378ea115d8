"""The wrapped model's weights in transformers' own format."""

from typing import Any

from torch import Tensor

from ..conversion import Converter, Settings, Tensors


class HuggingFaceConverter(Converter):
    """It claims no `model_type`, since the wrapper takes every folder that no other architecture does."""

    def to_hf(self, settings: Settings, tensors: Tensors) -> tuple[dict[str, Any], dict[str, Tensor]]:
        return dict(settings["config"]), {name.removeprefix("model."): tensor for name, tensor in tensors.items()}

    def untied(self, settings: Settings, tensors: Tensors) -> tuple[dict[str, Any], Tensors]:
        config = settings["config"] | {"tie_word_embeddings": False}
        if "text_config" in config:
            config["text_config"] = config["text_config"] | {"tie_word_embeddings": False}
        return {**settings, "config": config}, tensors  # It has the matrix under both names.
