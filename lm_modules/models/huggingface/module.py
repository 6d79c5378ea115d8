from . import HuggingFaceLM  # noqa: F401  # SHIM
