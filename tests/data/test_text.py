from .files import zipped  # noqa: F401  # SHIM
