from .resolve import is_local as is_local  # SHIM
