from .source import decode_text  # noqa: F401  # SHIM
