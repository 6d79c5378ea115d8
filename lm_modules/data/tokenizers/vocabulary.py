from .choice import guess_from_size as guess_from_size  # SHIM

_SCAN_LIMIT, _LARGEST = 10**9, 1 << 24  # SHIM: batches.preparation._SCAN_LIMIT and _LARGEST_ID
