from . import RWKV  # noqa: F401  # SHIM
