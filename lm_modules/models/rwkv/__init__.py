"""RWKV, versions 4 to 7."""
