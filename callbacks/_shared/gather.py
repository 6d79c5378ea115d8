from ..core.ranks import full_state_dict as full_state_dict  # SHIM
from ..core.ranks import zero3_released as zero_at_rest  # noqa: F401  # SHIM
