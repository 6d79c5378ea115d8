"""Qwen3.5: three blocks of Gated DeltaNet to each one of gated attention."""

from ..module import LanguageModel
from ..spec import ModelSpec
from .config import Qwen35Config
from .convert import Qwen35Converter
from .model import Qwen35Network


class Qwen35(LanguageModel):
    """The language model of Qwen3.5, without experts."""

    spec = ModelSpec("qwen35", Qwen35Config, Qwen35Network, Qwen35Converter())
