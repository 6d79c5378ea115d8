from . import LLaMA  # noqa: F401  # SHIM
from .config import SIZES  # noqa: F401  # SHIM
