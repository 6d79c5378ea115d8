from .lora import ROW_SCALE as SCALE  # noqa: F401  # SHIM
from .lora import ROWS as WEIGHT  # noqa: F401  # SHIM
