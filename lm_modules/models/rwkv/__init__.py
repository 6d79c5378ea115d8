"""RWKV, versions 4 to 7: a recurrence in place of attention."""

from ..module import LanguageModel
from ..spec import ModelSpec
from .config import RWKVConfig
from .convert import RWKVConverter
from .model import RWKVNetwork


class RWKV(LanguageModel):
    """RWKV-4, 5.2, 6 and 7, with RWKV-LM's defaults and initial values."""

    spec = ModelSpec("rwkv", RWKVConfig, RWKVNetwork, RWKVConverter())
