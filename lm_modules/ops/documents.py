from typing import Any


def has_tokens(x: Any) -> bool:  # SHIM: wkv flattens by itself
    return x.dim() > 2
