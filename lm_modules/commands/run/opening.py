from ..loading import open_model as open_source  # noqa: F401  # SHIM
