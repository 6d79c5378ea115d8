from pathlib import Path
from typing import Any

from .checkpoints import MANIFEST as MANIFEST  # SHIM
from .checkpoints import stamp_of as stamp_of  # SHIM
from .run_dir import RunDir


class Record:  # SHIM: use RunDir.history
    @staticmethod
    def read(folder: Path) -> Any:
        return RunDir(folder).history()


def read_identity(folder: Path | None) -> Any:  # SHIM: use RunDir.identity
    return RunDir(folder).identity() if folder else None
