from .config import Affects  # SHIM
from .llama import LLaMA  # SHIM
from .rwkv import RWKV  # SHIM

_KINDS = Affects.TRAINING, Affects.SPEED  # SHIM
TRAINING_SETTINGS = RWKV.setting_names(*_KINDS) | LLaMA.setting_names(*_KINDS)  # SHIM
