from .model import RWKVNetwork  # noqa: F401  # SHIM
