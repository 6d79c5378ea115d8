from .builtin import PLAIN_CHAT as PLAIN_CHAT  # SHIM
from .builtin import RWKV_CHAT as RWKV_CHAT  # SHIM
from .tokenizer import named_template as named_template  # SHIM
