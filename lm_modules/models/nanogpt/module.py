from . import NanoGPT  # noqa: F401  # SHIM
