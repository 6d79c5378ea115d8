# ruff: noqa
from .chunks import CHUNK_CHARS as SIZE  # SHIM
from .chunks import split_text as cut  # SHIM
