from .config import LARGEST_SIZE, MOST_LAYERS, check_sizes  # noqa: F401  # SHIM
from .huggingface.config import check_types  # noqa: F401  # SHIM
