from ..core.internals import current_metrics as current_metrics  # SHIM
from ..core.internals import force_validation as force_validation  # SHIM
from ..core.internals import run_ends as run_ends  # SHIM
from ..core.internals import start_at as start_at  # SHIM
from ..core.internals import validation_follows as validation_follows  # SHIM
