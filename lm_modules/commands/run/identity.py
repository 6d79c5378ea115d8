from ...callbacks.storage.checkpoints import peek as small_state  # noqa: F401  # SHIM
