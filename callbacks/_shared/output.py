from ..core.console import output_may_be_lost as output_may_be_lost  # SHIM
from ..core.console import say as say  # SHIM
