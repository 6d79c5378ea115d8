"""Files on a local disk: atomic writes, which leave the old content or the new after any crash, and a folder's lock."""

import errno
import hashlib
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from filelock import BaseFileLock, FileLock, Timeout

from ..errors import RunError, SettingError
from .secrets import without_secrets

LOCK = ".lock"

# By process id and folder. A forked child is another run, and must not re-enter its parent's lock.
_locks: dict[tuple[int, Path], BaseFileLock] = {}


@contextmanager
def atomic(path: str | Path) -> Iterator[Path]:
    """Yield a temporary path at which to write a file or a folder. Then sync it, and rename it to `path`."""
    path = Path(path)
    partial = begin(path)
    try:
        yield partial
        commit(path)
    except BaseException:
        discard(path)
        raise


def write_text(path: Path, text: str) -> None:
    """Write a UTF-8 file atomically. A failure is a RunError that names the file."""
    write_bytes(path, text.encode())


def write_bytes(path: Path, content: bytes) -> None:
    """Write a file atomically. A failure is a RunError that names the file."""
    with explain_failure(path), atomic(path) as partial:
        partial.write_bytes(content)


# The steps of `atomic`, for a write that spans threads or ranks: `begin`, then `commit` or `discard`.


def partial_path(path: Path) -> Path:
    """Where the new version of `path` lies until it is committed."""
    return path.with_name(f".{path.name}.partial")


def begin(path: Path) -> Path:
    """Delete any unfinished version of `path`, and return where to write the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    _erase(partial_path(path))
    return partial_path(path)


def flush(path: Path) -> None:
    """Wait until the new version of `path` is on the disk."""
    partial = partial_path(path)
    if partial.is_dir():
        for part in partial.rglob("*"):
            sync(part)
    sync(partial)


def commit(path: Path) -> None:
    """Put the new version of `path` in place."""
    partial = partial_path(path)
    replaced = path.with_name(f".{path.name}.replaced")
    flush(path)
    if path.is_dir() or (path.exists() and partial.is_dir()):
        # No portable rename swaps two folders. If the process dies between the two renames, `recover` undoes this one.
        _erase(replaced)
        path.rename(replaced)
    partial.replace(path)
    sync(path.parent)
    _erase(replaced)


def discard(path: Path) -> None:
    """Delete the unfinished version of `path`."""
    with suppress(OSError):
        _erase(partial_path(path))


def recover(folder: Path) -> None:
    """Clean up after a process that died while it wrote in `folder`. The caller holds the folder's lock."""
    for replaced in folder.glob(".*.replaced"):
        original = folder / replaced.stem.removeprefix(".")
        if original.exists():
            _erase(replaced)
        else:
            replaced.rename(original)
    for partial in folder.glob(".*.partial"):
        _erase(partial)


def remove(path: Path) -> None:
    """Delete a file or a folder. It is renamed first, so that a crash leaves no part of it under its name."""
    if path.exists():
        _erase(path.rename(begin(path)))


def link(source: Path, target: Path) -> None:
    """Hard-link a file, or each file of a folder. A file system without hard links gets a copy."""
    if source.is_dir():
        shutil.copytree(source, target, copy_function=lambda old, new: link(Path(old), Path(new)))
    elif not target.exists():
        try:
            os.link(source, target)
        except OSError:
            shutil.copyfile(source, target)


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems have no such call.
            raise
    finally:
        os.close(descriptor)


def hash_file(path: Path, algorithm: str = "sha256") -> str:
    """The hex digest of a file, by one of hashlib's algorithms."""
    hasher = hashlib.new(algorithm)
    with path.open("rb") as stream:
        for block in iter(lambda: stream.read(1 << 20), b""):
            hasher.update(block)
    return hasher.hexdigest()


def stays_inside(name: str) -> bool:
    """Whether a relative name, such as one that a server gave, leads to a place within its folder."""
    path = PurePosixPath(name)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts and "\\" not in name


def local_folder(name: str | Path) -> Path:
    """The path of a run's folder. A URL is refused."""
    if re.match(r"[A-Za-z][\w+.-]+:/", str(name)):
        raise SettingError(
            f"A run's folder must be on a disk, and {without_secrets(str(name))} is a URL. "
            "Give a local folder, and the URL as checkpoint.mirror."
        )
    return Path(name).expanduser()


class FolderLock:
    """Keeps other processes out of a folder. It is re-entrant, and the system frees it when the process dies.

    Args:
        dirpath: The folder. It is made if it does not exist.
        wait_for_ranks: In a job of several ranks, wait for the lock. Ranks that a scheduler starts together ask at
            the same time, and cannot talk to each other yet.
    """

    def __init__(self, dirpath: str | Path, wait_for_ranks: bool = False) -> None:
        self.folder = Path(dirpath).resolve()
        world_size = int(os.environ.get("WORLD_SIZE") or os.environ.get("SLURM_NTASKS") or 1)
        self._blocking = wait_for_ranks and world_size > 1

    def __enter__(self) -> None:
        key = (os.getpid(), self.folder)
        if key not in _locks:
            _locks[key] = FileLock(self.folder / LOCK, thread_local=False)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            _locks[key].acquire(blocking=self._blocking)
        except Timeout:
            raise SettingError(f"Another run is using {self.folder}. Stop it, or choose another folder.") from None
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise RunError(f"Could not write {self.folder}: {error.strerror}. Free some space.") from error
            raise SettingError(f"Cannot write in {self.folder}: {error.strerror}. Choose another folder.") from error

    def __exit__(self, *exception: object) -> None:
        _locks[os.getpid(), self.folder].release()


@contextmanager
def explain_failure(path: Path) -> Iterator[None]:
    """Turn a failure to write `path` into a RunError, however a library has wrapped it."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit, RunError):
        raise
    except BaseException as error:  # The error of torch's sharded checkpoints is no Exception.
        reason = write_failure(error)
        if reason is None:
            raise
        remedy = "Free some space or make the folder writable, then resume."
        if reason == os.strerror(errno.ENOENT):
            remedy = "If the run's folder was moved, resume in its new place."
        raise RunError(f"Could not write {path}: {reason}. Earlier checkpoints are whole. {remedy}") from error


def write_failure(error: BaseException | None) -> str | None:
    """Why a write failed, from anywhere in an error's chain of causes. None if it is another kind of error."""
    while error is not None:
        if isinstance(error, OSError):
            return error.strerror or str(error)
        if "file write failed" in str(error) or "unexpected pos" in str(error):  # torch.save drops the errno.
            return write_failure(error.__context__) or "the write was cut short, as on a full disk"
        for failure, _ in getattr(error, "failures", {}).values():  # One for each rank of a sharded save.
            return write_failure(failure)
        error = error.__cause__ or error.__context__
    return None


def _erase(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
