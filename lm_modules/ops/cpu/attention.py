from .transformer import causal_attention  # noqa: F401  # SHIM
