from ..commands.generate import MAX_BYTES, MAX_LINES, MAX_PROMPTS  # noqa: F401  # SHIM
