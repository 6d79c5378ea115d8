from pathlib import Path
from typing import Any

from .checkpoints import FROZEN as FROZEN  # SHIM
from .checkpoints import WEIGHTS as WEIGHTS  # SHIM
from .checkpoints import is_valid
from .checkpoints import save_file as save_file  # SHIM
from .checkpoints import step_of as step_of  # SHIM
from .checkpoints import with_frozen as with_frozen  # SHIM


def by_step(names: Any) -> list[Any]:  # SHIM: use RunDir.checkpoints
    return sorted((name for name in names if step_of(name) is not None), key=lambda name: -(step_of(name) or 0))


def is_whole(path: Path, saved: Any = None) -> bool:  # SHIM: use RunDir.is_valid
    return is_valid(path, bool(saved and saved.by_plugin))
