from .remote import _HUB_TIMEOUT as _TIMEOUT  # noqa: F401  # SHIM
