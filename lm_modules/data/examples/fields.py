from .settings import RecordSettings as Fields  # noqa: F401  # SHIM
from .settings import label_key  # noqa: F401  # SHIM
