from .damage import room_for as room_for  # SHIM
