from .damage import flip as flip  # SHIM
