from json import detect_encoding  # noqa: F401  # SHIM

from .source import decode_text  # noqa: F401  # SHIM
from .source import is_legacy_encoding as is_legacy  # noqa: F401  # SHIM
