"""The architectures that come with the package."""

from .huggingface import HuggingFaceLM
from .llama import LLaMA
from .module import LanguageModel
from .nanogpt import NanoGPT
from .qwen35 import Qwen35
from .rwkv import RWKV

# By the names that configs and `--model` use. Checkpoints use each one's `spec.name`.
ARCHITECTURES: dict[str, type[LanguageModel]] = {
    each.__name__: each for each in (RWKV, LLaMA, Qwen35, NanoGPT, HuggingFaceLM)
}
