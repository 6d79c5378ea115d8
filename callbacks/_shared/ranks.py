from ..core.ranks import all_gather as from_all  # noqa: F401  # SHIM
from ..core.ranks import all_reduce_max as largest  # noqa: F401  # SHIM
from ..core.ranks import new_host_group as new_host_group  # SHIM
from ..core.ranks import on_rank_zero as on_rank_zero  # SHIM
