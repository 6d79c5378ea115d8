NAME = "naive"  # SHIM
