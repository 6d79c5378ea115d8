from .convert import LLaMAConverter  # SHIM

from_transformers = LLaMAConverter().from_hf  # SHIM
to_transformers = LLaMAConverter().to_hf  # SHIM
