"""Train language models with PyTorch Lightning.

The public names load on first use, so `lm_modules.callbacks` and `--help` pay for no model code.
"""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .version import __version__ as __version__

if TYPE_CHECKING:
    from .batch import Batch as Batch
    from .data.datamodule import TokenData as TokenData
    from .inference.tasks import evaluate as evaluate
    from .inference.text import Conversation as Conversation
    from .inference.text import complete as complete
    from .inference.text import stream as stream
    from .models.huggingface import HuggingFaceLM as HuggingFaceLM
    from .models.llama import LLaMA as LLaMA
    from .models.module import LanguageModel as LanguageModel
    from .models.nanogpt import NanoGPT as NanoGPT
    from .models.network import Scores as Scores
    from .models.qwen35 import Qwen35 as Qwen35
    from .models.registry import ARCHITECTURES as ARCHITECTURES
    from .models.rwkv import RWKV as RWKV
    from .weights.loading import load as load

_HOMES = {
    "ARCHITECTURES": ".models.registry",
    "RWKV": ".models.rwkv",
    "LLaMA": ".models.llama",
    "Qwen35": ".models.qwen35",
    "NanoGPT": ".models.nanogpt",
    "HuggingFaceLM": ".models.huggingface",
    "Batch": ".batch",
    "LanguageModel": ".models.module",
    "Scores": ".models.network",
    "TokenData": ".data.datamodule",
    "Conversation": ".inference.text",
    "complete": ".inference.text",
    "stream": ".inference.text",
    "evaluate": ".inference.tasks",
    "load": ".weights.loading",
}
__all__ = sorted(_HOMES)

# An installation has callbacks/ and configs/ inside this package. A checkout has them beside it.
if not Path(__file__).with_name("callbacks").is_dir():
    __path__.append(str(Path(__file__).parent.parent))


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
