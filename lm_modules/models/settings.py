from .config import Affects  # SHIM
from .llama.config import LLaMAConfig  # SHIM
from .rwkv.config import RWKVConfig  # SHIM

SPEED_SETTINGS = RWKVConfig.names(Affects.SPEED)  # SHIM
_ALL = RWKVConfig.names(Affects.TRAINING) | LLaMAConfig.names(Affects.TRAINING)  # SHIM
TRAINING_SETTINGS = SPEED_SETTINGS | _ALL - {"ctx_len"}  # SHIM
