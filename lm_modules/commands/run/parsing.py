from ..parsing import run_function as run_function  # SHIM
