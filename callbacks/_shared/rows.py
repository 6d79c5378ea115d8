from ..core.metrics import add_row as add_row  # SHIM
from ..core.metrics import add_text as add_text  # SHIM
