from .checkpoints import archive_is_valid as archive_is_sound  # noqa: F401  # SHIM
