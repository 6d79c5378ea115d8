from .convert import NanoGPTConverter  # SHIM

to_transformers = NanoGPTConverter().to_hf  # SHIM
