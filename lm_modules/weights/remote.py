from .hub import hub_name as hub_name  # SHIM
from .hub import with_revision as with_revision  # SHIM
