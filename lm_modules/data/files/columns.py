from .records import MAX_COLUMNS  # noqa: F401  # SHIM
