from ..parsing import run_function as run_function  # SHIM
from ..parsing import short_errors as short_errors  # SHIM
