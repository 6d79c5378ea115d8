from ..command_line import bundled_names as bundled_names  # SHIM
