"""A second copy of a run's folder, in any store that fsspec knows.

fsspec moves the files. This module decides which, and in what order, so that no failure loses a checkpoint:

- The copy's history is written after its files, and lists only those that arrived whole.
- Only files that the run wrote are replaced or deleted, and a checkpoint only once a newer one is there.
- A process puts a token in `.writer` before it first writes, and stops for good when it finds another's there.
- What comes back is verified before the local folder is changed.
"""

import json
import os
import shutil
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path, PurePosixPath

from ..errors import RunError, SettingError, StoreError
from . import files, retries
from .checkpoints import BEST, MANIFEST, is_frozen_file, is_valid, stamp_of, step_checkpoints, step_of
from .history import HISTORY, LOGS, History, SavedFile, log_names
from .restore import RemoteFiles, restore_run
from .run_dir import RunDir

_WRITER = ".writer"
_ANOTHER_RUN = "holds another run, or one that went on elsewhere"


class _Conflict(Exception):
    """The mirror holds something that this folder's run must not touch. The message says what."""


class Mirror:
    """Keeps `url` up to date with a local run folder, whose lock the caller holds, and restores the folder from it."""

    def __init__(self, url: str, folder: Path = Path()) -> None:  # SHIM: `folder` is required
        self.url = self.store = url  # SHIM: `store` goes
        self._local, self._remote = RunDir(folder), RunDir(url)
        self._store = self._remote.store
        self._scratch = folder / ".mirroring"
        self._token = os.urandom(8).hex().encode()
        self._has_written = False
        self._conflict: _Conflict | None = None  # Once there is one, nothing more is copied.
        self._warned: set[str] = set()  # What the user was told since the last complete copy.
        self._shard_sizes: dict[str, dict[str, int]] = {}  # From the manifests in the store, by their stamps.
        self._thread_lock = threading.Lock()  # For the three attributes below.
        self._thread: Future[None] | None = None
        self._copy_wanted = False
        self._copy_began = 0.0

    def restore(self, vet: Callable[[dict[str, bytes]], None] | None = None) -> None:
        """Fetch the newest checkpoint if the folder lacks it, with the logs, the best checkpoint and the last weights.

        This raises a RunError wherever the run would otherwise start over although the mirror may hold its work.
        `vet` is given the mirror's logs by name before anything is written, and may raise to refuse that run.
        """
        restore_run(self._remote, self._local, vet)

    def _in(self, folder: Path | None) -> None:  # SHIM: check() and finish() take no folder
        if folder:
            self._local, self._scratch = RunDir(folder), folder / ".mirroring"

    def check(self, folder: Path | None = None) -> None:
        """Before training: refuse a URL that holds anything but this folder's run, and make a trial write."""
        self._in(folder)  # SHIM
        if self._store.is_at(self._local.path):
            raise SettingError(f"The mirror {self.url} is the run's own folder. Choose another place.")
        try:
            self._refuse_other_run(RemoteFiles.of(self._remote), self._local.history())
        except _Conflict as conflict:
            raise SettingError(f"The mirror {self.url} {conflict}. Choose another URL.") from None
        trial = self._local.path / ".trial.partial"
        try:
            with files.explain_failure(trial):
                trial.write_bytes(self._token)
            self._store.try_writing(trial)
        except StoreError as error:
            raise RunError(
                f"The mirror {self.url} cannot be written: {error.reason}. Check its address, space and credentials."
            ) from None
        finally:
            trial.unlink(missing_ok=True)

    def update(self) -> None:
        """Have a thread copy what the mirror lacks, after any copy that is under way. A failure is a warning."""
        with self._thread_lock:
            self._copy_wanted = True
            if self._thread is None:
                self._copy_began = time.monotonic()
                self._thread = retries.start_thread(self._copy_while_wanted)
            elif time.monotonic() - self._copy_began > retries.PATIENCE:
                self._warn("is slower than the saves, so it will skip some checkpoints")

    def flush(self) -> None:
        """Bring the mirror up to date now, or raise a RunError."""
        with self._thread_lock:
            self._copy_wanted, thread = False, self._thread
        if thread:
            thread.result()
        try:
            self._copy()
        except _Conflict as conflict:
            raise RunError(
                f"The mirror {self.url} {conflict}, so this run's last checkpoint is only in {self._local.path}. "
                "To mirror it, run the same command with another URL."
            ) from None
        except (RunError, OSError) as error:
            raise RunError(
                f"The mirror {self.url} is not up to date. {error} What the run has saved is in {self._local.path}, "
                "and the same command on this machine completes the mirror."
            ) from None

    def finish(self, folder: Path | None = None) -> None:
        """Like `flush`, for a run that is complete. Its last checkpoint is sent even if its history lacks that."""
        self._in(folder)  # SHIM
        latest = self._local.latest_checkpoint()
        if latest is not None:
            name = f"checkpoints/{latest.name}"
            with self._local.edit_history() as history:
                if not history.starts:
                    history.starts.append({"id": os.urandom(4).hex(), "step": 0})
                if history.writer_of(name) is None:
                    self._local.set_latest(history, name, history.start_ids[-1], step_of(name) or 0)
        self.flush()

    def _copy_while_wanted(self) -> None:
        while True:
            with self._thread_lock:
                if not self._copy_wanted:
                    self._thread = None
                    return
                self._copy_wanted, self._copy_began = False, time.monotonic()
            try:
                self._copy()
                self._warned.clear()
            except _Conflict as conflict:
                self._warn(f"{conflict}. Nothing more is copied to it, and this run will end with an error")
            except Exception as error:
                self._warn("is not up to date, and the next save tries again", str(error))

    def _copy(self) -> None:
        if self._conflict:
            raise self._conflict
        try:
            for _ in range(2):  # If another machine's file has taken a name, a second look tells whose the mirror is.
                if self._try_copy():
                    return
            raise RunError("Something else has the name of a file that was to be sent.")
        except _Conflict as conflict:
            self._conflict = conflict
            raise
        finally:
            shutil.rmtree(self._scratch, ignore_errors=True)

    def _try_copy(self) -> bool:
        """Send what the mirror lacks. False if something else has taken the name of a new file."""
        shutil.rmtree(self._scratch, ignore_errors=True)
        self._scratch.mkdir()
        remote, local = RemoteFiles.of(self._remote), self._local.history()
        self._refuse_other_run(remote, local)
        listed = self._follow_archives(remote, local)
        arrived = self._intact(listed, remote)
        local, lacking = self._link_lacking(arrived)
        log_sizes = self._log_sizes(remote, local)

        available = arrived | {name: local.files[name] for name in lacking}
        kept = {name: saved for name, saved in available.items() if name in local.files}
        if not step_checkpoints(kept):  # What the run has pruned goes only once a newer checkpoint is there.
            kept = available
        wanted = replace(local, files=kept)
        logs_differ = any(remote.sizes.get(name) != size for name, size in log_sizes.items())
        if lacking or logs_differ or wanted != remote.history:
            if remote.history is None:  # Files without a history would be taken for another run's.
                self._publish(History(local.starts), remote)
            self._claim(remote)
            for name in log_sizes:  # From a copy, because a log grows while it is sent.
                shutil.copyfile(self._local.path / name, self._scratch / "log")
                self._store.put(self._scratch / "log", name)
            for name in lacking:
                if not self._send(name, remote):
                    return False
            self._publish(wanted, remote)
            self._prune(listed.keys() - local.files.keys(), kept, remote)
        for name in _needed_to_resume(local.current_files):
            if name not in kept:
                raise RunError(f"{self._local.path / name} is missing or damaged, so it could not be sent.")
        return True

    def _refuse_other_run(self, remote: RemoteFiles, local: History) -> None:
        if remote.history is None:
            taken = [name for name in remote.sizes if name in LOGS or ".ckpt" in name or name.endswith(".pth")]
            if taken and not self._has_written and not self._came_from_here(remote):
                raise _Conflict(f"holds another run, or files of your own, such as {min(taken)}")
        elif remote.history.files and not _descends_from(local, remote.history):
            raise _Conflict(_ANOTHER_RUN)

    def _came_from_here(self, remote: RemoteFiles) -> bool:
        """For a mirror without a history: whether its files are copies of the folder's, and none is newer."""
        theirs, ours = step_checkpoints(remote.sizes), self._local.checkpoints()
        if not theirs:
            run_json = self._local.read("run.json")
            return run_json is not None and self._remote.read("run.json") == run_json
        if step_checkpoints(ours + theirs)[0] not in ours:
            return False
        return any(self._remote.stamp(name) == self._local.stamp(name) for name in ours if name in theirs)

    def _follow_archives(self, remote: RemoteFiles, local: History) -> dict[str, SavedFile]:
        """Move the files that the run has archived, and return the mirror's files under their new names.

        They are not sent again, because the mirror may have the only copy of an earlier epoch's weights.
        """
        stored = remote.history.files if remote.history else {}
        listed = dict(stored)
        for new, saved in local.files.items():
            old = new.partition("/")[2]
            is_newly_archived = new.startswith("earlier-") and new not in stored
            if is_newly_archived and saved.same_as(listed.get(old)) and not is_frozen_file(old):
                self._claim(remote)
                for part in remote.parts(old):
                    moved = new + part.removeprefix(old)
                    remote.sizes[moved] = remote.sizes.pop(part)
                    self._store.move(part, moved, remote.sizes[moved])
                self._store.remove(old)  # A file system keeps the empty folder.
                listed[new] = listed.pop(old)
        if listed != stored:
            self._publish(replace(local, files=listed), remote)
        return listed

    def _intact(self, listed: dict[str, SavedFile], remote: RemoteFiles) -> dict[str, SavedFile]:
        """The files that the store has at their right sizes. Those that a resume needs must have their stamps too."""
        intact = {name: saved for name, saved in listed.items() if self._has_right_size(name, saved.stamp, remote)}
        for name in [*_needed_to_resume(intact), BEST]:
            if name in intact and intact[name].stamp and self._remote.stamp(name) != intact[name].stamp:
                del intact[name]
        return intact

    def _has_right_size(self, name: str, stamp: str | None, remote: RemoteFiles) -> bool:
        if stamp is None:  # A plugin's format is unknown.
            return bool(remote.parts(name))
        if name in remote.sizes:
            return stamp.startswith(f"{remote.sizes[name]}-")
        if f"{name}/{MANIFEST}" not in remote.sizes:
            return False
        if stamp not in self._shard_sizes:
            try:
                manifest = json.loads(self._remote.read(f"{name}/{MANIFEST}") or b"")
                self._shard_sizes[stamp] = dict(manifest["sizes"])
            except (ValueError, KeyError, TypeError):
                return False
        return all(remote.sizes.get(f"{name}/{part}") == size for part, size in self._shard_sizes[stamp].items())

    def _link_lacking(self, arrived: dict[str, SavedFile]) -> tuple[History, list[str]]:
        """The folder's history, and its valid files that the mirror lacks.

        Each is linked into the scratch folder, so that the run can prune it while it is sent.
        """
        linked = []
        with self._local.edit_history() as history:
            for name, saved in history.files.items():
                if not saved.same_as(arrived.get(name)) and (self._local.path / name).exists():
                    (self._scratch / name).parent.mkdir(parents=True, exist_ok=True)
                    files.link(self._local.path / name, self._scratch / name)
                    linked.append(name)
        lacking = []
        for name in linked:
            path, saved = self._scratch / name, history.files[name]
            if saved.stamp in (None, stamp_of(path)) and is_valid(path, saved.by_plugin):
                lacking.append(name)
        return history, lacking

    def _log_sizes(self, remote: RemoteFiles, local: History) -> dict[str, int]:
        """The sizes of the folder's logs. None of them may replace a file that this run did not write."""
        own_names = log_names(remote.history.current_files if remote.history else [])
        sizes = {}
        for name in log_names(local.current_files):
            if not (self._local.path / name).is_file():
                continue
            # The name of the JSON file beside the epochs' weights was not known when the mirror was checked.
            if name in remote.sizes and name not in own_names and self._remote.read(name) != self._local.read(name):
                raise _Conflict(f"holds a {name} that this run did not write")
            sizes[name] = (self._local.path / name).stat().st_size
        return sizes

    def _claim(self, remote: RemoteFiles) -> None:
        """Before each write: become the mirror's one writer, or make sure that no other has become it since."""
        writer = self._store.read(_WRITER)
        if writer == self._token:
            return
        if self._has_written and writer:
            raise _Conflict("is being written by another machine")
        self._put_bytes(self._token, _WRITER)
        if not self._has_written:
            now = self._remote.stored_history()
            if now and now.files and now != remote.history:  # The other writer has saved since we looked.
                self._put_bytes(writer or b"", _WRITER)
                raise _Conflict(_ANOTHER_RUN)
        self._has_written = True

    def _send(self, name: str, remote: RemoteFiles) -> bool:
        """Upload a checkpoint or a weights file. False if something else has taken its name."""
        self._claim(remote)
        path = self._scratch / name
        if path.is_file():
            if name not in remote.sizes and remote.parts(name):  # Another strategy saved it as a folder.
                self._store.remove(name)
            return self._store.put(path, name, replace=name in remote.sizes)
        self._store.remove(name)
        parts = [part for part in path.rglob("*") if part.is_file()]
        parts.sort(key=lambda part: part.name == MANIFEST)  # The manifest goes last, and marks the folder as whole.
        return all(self._store.put(part, part.relative_to(self._scratch).as_posix(), replace=False) for part in parts)

    def _publish(self, history: History, remote: RemoteFiles) -> None:
        self._claim(remote)
        self._put_bytes(history.to_json(), HISTORY)

    def _prune(self, pruned: set[str], kept: dict[str, SavedFile], remote: RemoteFiles) -> None:
        """Delete what the run has pruned, and what an interrupted copy has left."""
        names = pruned | {name for name in remote.sizes if PurePosixPath(name).match(".*.partial")}
        if step_checkpoints(kept):
            names.update(step_checkpoints(remote.sizes))
        try:
            for name in sorted(names - kept.keys()):
                self._store.remove(name)
        except StoreError as error:
            warnings.warn(f"The mirror keeps files that the run has pruned. {error}", stacklevel=2)

    def _put_bytes(self, content: bytes, name: str) -> None:
        (self._scratch / name).write_bytes(content)
        self._store.put(self._scratch / name, name)

    def _warn(self, fault: str, cause: str = "") -> None:
        if fault not in self._warned:
            self._warned.add(fault)
            warnings.warn(f"The mirror {self.url} {fault}. {cause}".strip(), stacklevel=2)


def _needed_to_resume(saved_files: dict[str, SavedFile]) -> list[str]:
    """The newest step checkpoint among these files, and its file of frozen weights if it has one."""
    names = step_checkpoints(saved_files)[:1]
    if names and saved_files[names[0]].needs:
        names.append(f"checkpoints/{saved_files[names[0]].needs}")
    return names


def _descends_from(local: History, remote: History) -> bool:
    """Whether the local run has been where the mirror's now ends, so that to overwrite the mirror loses nothing."""
    if not remote.starts or remote.start_ids[-1] not in local.start_ids:
        return False
    stored = step_checkpoints(remote.current_files)
    if stored and any(remote.files[stored[0]].same_as(saved) for saved in local.files.values()):
        return True
    later_starts = local.starts[local.start_ids.index(remote.start_ids[-1]) + 1 :]
    if not later_starts:
        return local.latest_step >= remote.latest_step
    # A start from an earlier step has archived what came after that.
    return later_starts[0].get("step", 0) >= remote.latest_step or bool(later_starts[0].get("set_aside"))
