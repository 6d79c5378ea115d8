# ruff: noqa
from .choice import bpe_size as bpe_size  # SHIM
from .huggingface import END_OF_TEXT as END  # SHIM
