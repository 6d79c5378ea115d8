backend = None  # SHIM: patch wkv.choose_backend
