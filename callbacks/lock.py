"""One run at a time in a folder."""

import os
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from .errors import SettingError

# By process too: a forked child is another run, and must not re-enter its parent's lock.
_locks: dict[tuple[int, Path], BaseFileLock] = {}


class FolderLock:
    """Hold a folder against other processes. It is re-entrant, and the system frees it when the process dies."""

    def __init__(self, dirpath: str | Path) -> None:
        self.folder = Path(dirpath).resolve()

    def __enter__(self) -> "FolderLock":
        key = (os.getpid(), self.folder)
        if key not in _locks:
            _locks[key] = FileLock(self.folder / ".lock", thread_local=False)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            _locks[key].acquire(blocking=False)
        except Timeout:
            raise SettingError(f"Another run is using {self.folder}. Stop it, or choose another folder.") from None
        except OSError as error:
            raise SettingError(f"Cannot write in {self.folder}: {error.strerror}. Choose another folder.") from error
        return self

    def __exit__(self, *exception: object) -> None:
        _locks[os.getpid(), self.folder].release()
