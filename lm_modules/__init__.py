"""Train language models with PyTorch Lightning.

The public names load on first use, so `lm_modules.callbacks` and `--help` pay for no model code.
"""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .data.datamodule import TokenData
    from .models.huggingface.module import HuggingFaceLM
    from .models.llama.module import LLaMA
    from .models.nanogpt.module import NanoGPT
    from .models.rwkv.module import RWKV
    from .weights.loading import load

__version__ = "0.1.0"
__all__ = ["RWKV", "HuggingFaceLM", "LLaMA", "NanoGPT", "TokenData", "load"]

_HOMES = {
    "RWKV": ".models.rwkv.module",
    "HuggingFaceLM": ".models.huggingface.module",
    "LLaMA": ".models.llama.module",
    "NanoGPT": ".models.nanogpt.module",
    "TokenData": ".data.datamodule",
    "load": ".weights.loading",
}

# An installation has callbacks/ and configs/ inside this package. A checkout has them beside it.
if not Path(__file__).with_name("callbacks").is_dir():
    __path__.append(str(Path(__file__).parent.parent))


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
