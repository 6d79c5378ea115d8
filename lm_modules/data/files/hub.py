from .remote import _HUB_TIMEOUT as _TIMEOUT  # noqa: F401  # SHIM
from .remote import NotOnHub, cached_snapshot  # noqa: F401  # SHIM
from .remote import download_from_hub as download_files  # noqa: F401  # SHIM
