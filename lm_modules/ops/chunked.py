NAME = "chunked"  # SHIM
