"""Forwarders to `core`."""  # SHIM
