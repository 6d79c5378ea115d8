from .token_files import write_index  # noqa: F401  # SHIM
