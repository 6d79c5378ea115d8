from .resolve import run_folder as run_folder  # SHIM
