from .tokenizer import ExtendedTokenizer as ExtendedTokenizer  # SHIM
