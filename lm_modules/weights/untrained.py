from .tokens import untrained_tokens as untrained_tokens  # SHIM
