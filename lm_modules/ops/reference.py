from .numerics import upcast as precise  # noqa: F401  # SHIM
from .wkv import empty_state  # noqa: F401  # SHIM

NAME = "naive"  # SHIM
