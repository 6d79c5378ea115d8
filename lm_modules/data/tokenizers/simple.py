from .builtin import ByteTokenizer as ByteTokenizer  # SHIM
from .builtin import CharTokenizer as CharTokenizer  # SHIM
from .builtin import UnknownCharacter as UnknownCharacter  # SHIM
