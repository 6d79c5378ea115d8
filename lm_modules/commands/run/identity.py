from ..stored_runs import small_state as small_state  # SHIM
