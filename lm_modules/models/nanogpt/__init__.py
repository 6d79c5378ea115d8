"""GPT-2, as nanoGPT has it."""

from ..module import LanguageModel
from ..spec import ModelSpec
from .config import NanoGPTConfig
from .convert import NanoGPTConverter
from .model import NanoGPTNetwork


class NanoGPT(LanguageModel):
    """GPT-2, with nanoGPT's defaults and initial values."""

    spec = ModelSpec("nanogpt", NanoGPTConfig, NanoGPTNetwork, NanoGPTConverter())
