from ..core.base import Callback as Callback  # SHIM
from ..core.base import find as find  # SHIM
from ..core.base import stock_names as stock_names  # SHIM
from ..core.console import report as report  # SHIM
from ..core.console import warn as warn  # SHIM


class _WritesFiles(type):  # SHIM: use `isinstance(callback, Callback) and callback.writes_files`
    def __instancecheck__(cls, callback: object) -> bool:
        return isinstance(callback, Callback) and callback.writes_files


class FolderCallback(metaclass=_WritesFiles):  # SHIM
    pass
