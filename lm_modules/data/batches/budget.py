from .auto import MOST_TEXT_TOKENS as MOST_TEXT_TOKENS  # SHIM
from .auto import PASSES as PASSES  # SHIM
