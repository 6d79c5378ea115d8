from .builtin import WorldTokenizer as WorldTokenizer  # SHIM
