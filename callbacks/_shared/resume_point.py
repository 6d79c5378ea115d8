from ..core.writer import SEEN_WITHIN as SEEN_WITHIN  # SHIM
