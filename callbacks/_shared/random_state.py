from ..core.run_state import get_random_state as get_random_state  # SHIM
from ..core.run_state import set_random_state as set_random_state  # SHIM
