"""Any causal model of transformers, on the shared training step."""

from typing import Any

from ...local_paths import without_absolute_paths
from ..module import LanguageModel
from ..spec import ModelSpec
from .config import HuggingFaceConfig
from .convert import HuggingFaceConverter
from .model import HuggingFaceNetwork


class HuggingFaceLM(LanguageModel):
    """transformers' `AutoModelForCausalLM`. From a config it starts fresh, and with `--weights` pretrained."""

    spec = ModelSpec("huggingface", HuggingFaceConfig, HuggingFaceNetwork, HuggingFaceConverter())
    never_from_files = {"trust_remote_code": False}

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        # A run's default folder is named after the settings that differ from these.
        return super().defaults() | {"ctx_len": LanguageModel.defaults()["ctx_len"]}

    def shareable_settings(self) -> dict[str, Any]:
        config = dict(self.config.config)
        if "_name_or_path" in config:
            config["_name_or_path"] = without_absolute_paths(config["_name_or_path"])
        return self.settings | {"config": config}
