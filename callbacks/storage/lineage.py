from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from .checkpoints import MANIFEST as MANIFEST  # SHIM
from .checkpoints import stamp_of as stamp_of  # SHIM
from .run_dir import RunDir


class Record:  # SHIM: use RunDir.history
    @staticmethod
    def read(folder: Path) -> Any:
        return RunDir(folder).history()


@contextmanager
def editing(folder: Path) -> Any:  # SHIM: use RunDir.archive_previous_run and Mirror.finish
    yield SimpleNamespace(
        name_of=lambda path: path.relative_to(folder).as_posix(),
        files={},
        enter=lambda *_: None,
        present=RunDir(folder).history().current_files,
        set_aside=lambda _: RunDir(folder).archive_previous_run(),
    )


def read_identity(folder: Path | None) -> Any:  # SHIM: use RunDir.identity
    return RunDir(folder).identity() if folder else None
