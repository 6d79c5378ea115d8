from ..divergence_guard import SPIKE_WARMUP as FEWEST  # noqa: F401  # SHIM
