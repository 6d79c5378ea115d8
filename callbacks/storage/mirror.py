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
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath

from ..errors import RunError, SettingError, StoreError
from . import files
from .checkpoints import BEST, MANIFEST, is_frozen_file, is_valid, stamp_of, step_checkpoints, step_of
from .history import HISTORY, LOGS, History, SavedFile, log_names
from .retries import start_thread
from .run_dir import RunDir

_WRITER = ".writer"
_ANOTHER_RUN = "holds another run, or one that went on elsewhere"


class _Conflict(Exception):
    """The mirror holds something that this folder's run must not touch. The message says what."""


@dataclass
class _Listing:
    """What the mirror held when it was listed."""

    history: History | None  # None if `.lineage.json` is absent or damaged.
    sizes: dict[str, int]  # Of every file, by its name.

    @property
    def saved(self) -> dict[str, SavedFile]:
        return self.history.files if self.history else {}

    def parts(self, name: str) -> list[str]:
        """The files that make up `name`: itself, or those inside it if it is a folder."""
        if name in self.sizes:
            return [name]
        return [part for part in self.sizes if part.startswith(f"{name}/")]


class Mirror:
    """Keeps `url` up to date with a local run folder, whose lock the caller holds, and restores the folder from it."""

    def __init__(self, url: str, folder: Path) -> None:
        self.url = url
        self._local, self._remote = RunDir(folder), RunDir(url)
        self._store = self._remote.store
        self._scratch = folder / ".mirroring"
        self._token = os.urandom(8).hex().encode()
        self._has_written = False
        self._copying = threading.Lock()
        self._copy_is_queued = False

    def restore(self, vet: Callable[[dict[str, bytes]], None] | None = None) -> None:
        """Fetch the newest checkpoint if the folder lacks it, with the logs, the best checkpoint and the last weights.

        This raises a RunError wherever the run would otherwise start over although the mirror may hold its work.
        If the mirror's run is further on, the folder takes over its history. `vet` is first given its logs by name,
        and may raise to refuse it.
        """
        remote, local = self._list(), self._local.history()
        local_step = max((step_of(name) or 0 for name in self._local.checkpoints()), default=0)
        if remote.history is None:
            if (HISTORY in remote.sizes or step_checkpoints(remote.sizes)) and not local_step:
                raise RunError(
                    f"The mirror {self.url} holds a run whose history, {HISTORY}, is damaged or missing. The same "
                    f"command mends it on the machine that wrote it. Otherwise copy the rest into {self._local.path}."
                )
            return
        is_ahead = _is_ahead(remote.history, local, local_step)
        if is_ahead:
            contents = {name: self._remote.read(name) for name in log_names(remote.history.current_files)}
            logs = {name: content for name, content in contents.items() if content is not None}
            if vet:
                vet(logs)
        with self._using_scratch():
            fetched = self._fetch(remote.saved if is_ahead else local.files, remote, check_stamps=is_ahead)
            if is_ahead:
                self._take_over(remote.history, logs)
            for name in fetched:
                with files.explain_failure(self._local.path / name), files.atomic(self._local.path / name) as path:
                    (self._scratch / name).rename(path)
                print(f"Fetched {name} from {self.url}", file=sys.stderr, flush=True)

    def check(self) -> None:
        """Before training: refuse a URL that holds anything but this folder's run, and make a trial write."""
        if self._store.is_at(self._local.path):
            raise SettingError(f"The mirror {self.url} is the run's own folder. Choose another place.")
        try:
            self._refuse_other_run(self._list(), self._local.history())
        except _Conflict as conflict:
            raise SettingError(f"The mirror {self.url} {conflict}. Choose another URL.") from None
        try:
            with files.explain_failure(self._scratch), self._using_scratch():
                trial = self._scratch / ".trial.partial"
                trial.write_bytes(self._token)
                self._store.try_writing(trial)
        except StoreError as error:
            raise RunError(
                f"The mirror {self.url} cannot be written: {error.reason}. Check its address, space and credentials."
            ) from None

    def update(self) -> None:
        """Have a thread copy what the mirror lacks, after any copy that is under way. A failure is a warning."""
        if not self._copy_is_queued:
            self._copy_is_queued = True
            start_thread(self._copy_if_queued)

    def flush(self) -> None:
        """Bring the mirror up to date now, or raise a RunError."""
        self._copy_is_queued = False
        try:
            with self._copying, self._using_scratch():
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

    def finish(self) -> None:
        """Like `flush`, for a run that is complete. Its last checkpoint is sent even if its history lacks that."""
        latest = self._local.latest_checkpoint()
        if latest is not None:
            name = f"checkpoints/{latest.name}"
            with self._local.edit_history() as history:
                if not history.starts:
                    history.starts.append({"id": os.urandom(4).hex(), "step": 0})
                if history.writer_of(name) is None:
                    self._local.set_latest(history, name, history.start_ids[-1], step_of(name) or 0)
        self.flush()

    def _list(self) -> _Listing:
        history = self._remote.stored_history()
        if history is not None:
            history = self._remote.migrate(history)
        return _Listing(history, self._store.listing(depth=6))

    @contextmanager
    def _using_scratch(self) -> Iterator[None]:
        shutil.rmtree(self._scratch, ignore_errors=True)
        self._scratch.mkdir()
        try:
            yield
        finally:
            shutil.rmtree(self._scratch, ignore_errors=True)

    # From the folder to the mirror.

    def _copy_if_queued(self) -> None:
        with self._copying:
            if not self._copy_is_queued:  # `flush` has come first.
                return
            self._copy_is_queued = False
            try:
                with self._using_scratch():
                    self._copy()
            except _Conflict as conflict:
                warnings.warn(f"The mirror {self.url} {conflict}, so this run will end with an error.", stacklevel=1)
            except Exception as error:
                message = f"The mirror {self.url} is not up to date, and the next save tries again. {error}"
                warnings.warn(message, stacklevel=1)

    def _copy(self) -> None:
        remote, local = self._list(), self._local.history()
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
                self._send(name, remote)
            self._publish(wanted, remote)
            self._prune(listed.keys() - local.files.keys(), kept, remote)
        for name in _needed_to_resume(local.current_files):
            if name not in kept:
                raise RunError(f"{self._local.path / name} is missing or damaged, so it could not be sent.")

    def _refuse_other_run(self, remote: _Listing, local: History) -> None:
        if remote.history is None:
            taken = [name for name in remote.sizes if name in LOGS or ".ckpt" in name or name.endswith(".pth")]
            if taken and not self._has_written and not self._came_from_here(remote):
                raise _Conflict(f"holds another run, or files of your own, such as {min(taken)}")
        elif remote.saved and not _descends_from(local, remote.history):
            raise _Conflict(_ANOTHER_RUN)

    def _came_from_here(self, remote: _Listing) -> bool:
        """For a mirror without a history: whether its files are copies of the folder's, and none is newer."""
        theirs, ours = step_checkpoints(remote.sizes), self._local.checkpoints()
        if not theirs:
            run_json = self._local.read("run.json")
            return run_json is not None and self._remote.read("run.json") == run_json
        if step_checkpoints(ours + theirs)[0] not in ours:
            return False
        return any(self._remote.stamp(name) == self._local.stamp(name) for name in ours if name in theirs)

    def _follow_archives(self, remote: _Listing, local: History) -> dict[str, SavedFile]:
        """Move the files that the run has archived, and return the mirror's files under their new names.

        They are not sent again, because the mirror may have the only copy of an earlier epoch's weights.
        """
        listed = dict(remote.saved)
        for new, saved in local.files.items():
            old = new.partition("/")[2]
            is_newly_archived = new.startswith("earlier-") and new not in remote.saved
            if is_newly_archived and saved.same_as(listed.get(old)) and not is_frozen_file(old):
                self._claim(remote)
                for part in remote.parts(old):
                    moved = new + part.removeprefix(old)
                    remote.sizes[moved] = remote.sizes.pop(part)
                    self._store.move(part, moved, remote.sizes[moved])
                self._store.remove(old)  # A file system keeps the empty folder.
                listed[new] = listed.pop(old)
        if listed != remote.saved:
            self._publish(replace(local, files=listed), remote)
        return listed

    def _intact(self, listed: dict[str, SavedFile], remote: _Listing) -> dict[str, SavedFile]:
        """The files that the store has at their right sizes. Those that a resume needs must have their stamps too."""
        intact = {name: saved for name, saved in listed.items() if self._has_right_size(name, saved.stamp, remote)}
        for name in [*_needed_to_resume(intact), BEST]:
            if name in intact and intact[name].stamp and self._remote.stamp(name) != intact[name].stamp:
                del intact[name]
        return intact

    def _has_right_size(self, name: str, stamp: str | None, remote: _Listing) -> bool:
        if stamp is None:  # A plugin's format is unknown.
            return bool(remote.parts(name))
        if name in remote.sizes:
            return stamp.startswith(f"{remote.sizes[name]}-")
        try:
            shards = json.loads(self._remote.read(f"{name}/{MANIFEST}") or b"")["sizes"].items()
        except (ValueError, KeyError, TypeError, AttributeError):
            return False
        return all(remote.sizes.get(f"{name}/{shard}") == size for shard, size in shards)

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
        return history, [name for name in linked if _is_as_saved(self._scratch / name, history.files[name])]

    def _log_sizes(self, remote: _Listing, local: History) -> dict[str, int]:
        """The sizes of the folder's logs. None of them may replace a file that this run did not write."""
        own_names = log_names(remote.saved)
        sizes = {}
        for name in log_names(local.current_files):
            if not (self._local.path / name).is_file():
                continue
            # The name of the JSON file beside the epochs' weights was not known when the mirror was checked.
            if name in remote.sizes and name not in own_names and self._remote.read(name) != self._local.read(name):
                raise _Conflict(f"holds a {name} that this run did not write")
            sizes[name] = (self._local.path / name).stat().st_size
        return sizes

    def _claim(self, remote: _Listing) -> None:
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

    def _send(self, name: str, remote: _Listing) -> None:
        """Upload a checkpoint or a weights file. It replaces no file that has appeared since the listing."""
        self._claim(remote)
        path = self._scratch / name
        if path.is_file():
            if name not in remote.sizes and remote.parts(name):  # Another strategy saved it as a folder.
                self._store.remove(name)
            self._store.put(path, name, replace=name in remote.sizes)
            return
        self._store.remove(name)
        parts = [part for part in path.rglob("*") if part.is_file()]
        for part in sorted(parts, key=lambda part: part.name == MANIFEST):  # The manifest marks the folder as whole.
            self._store.put(part, part.relative_to(self._scratch).as_posix(), replace=False)

    def _publish(self, history: History, remote: _Listing) -> None:
        self._claim(remote)
        self._put_bytes(history.to_json(), HISTORY)

    def _prune(self, pruned: set[str], kept: dict[str, SavedFile], remote: _Listing) -> None:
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

    # From the mirror to the folder.

    def _fetch(self, wanted: dict[str, SavedFile], remote: _Listing, check_stamps: bool) -> list[str]:
        """Download into the scratch folder those of `wanted` that a resume needs and the folder lacks, and name them.

        With `check_stamps`, a local file under the same name counts only if it has the same content.
        """
        fetched = []

        def obtain(name: str, verify: bool = True) -> bool:
            saved, path = wanted[name], self._local.path / name
            is_here = path.exists() and (not check_stamps or stamp_of(path) == saved.stamp)
            if is_here and (not verify or is_valid(path, saved.by_plugin)):
                return True
            download = partial(self._download, remote=remote)
            if saved.same_as(remote.saved.get(name)) and self._remote.first_valid([name], download):
                fetched.append(name)
            return name in fetched

        checkpoints = step_checkpoints(wanted)
        newest = next(filter(obtain, checkpoints), None)
        if newest is None and any(wanted[name].same_as(remote.saved.get(name)) for name in checkpoints):
            raise RunError(
                f"The mirror {self.url} lists {checkpoints[0]}, but none of its checkpoints is whole. "
                "Put one back, or choose another URL to start from what this machine has."
            )
        weights = [name for name in wanted if name.endswith(".pth") and "/" not in name]
        weights.sort(key=lambda name: wanted[name].step)
        for name in [*weights[-1:], BEST]:
            if name in wanted:
                obtain(name, verify=False)
        frozen = {f"checkpoints/{wanted[name].needs}" for name in (newest, BEST) if name in wanted}
        for name in frozen & wanted.keys():
            obtain(name)
        return fetched

    def _download(self, name: str, remote: _Listing) -> Path | None:
        saved, path = remote.saved[name], self._scratch / name
        with files.explain_failure(self._local.path / name):
            for part in remote.parts(name):
                self._store.get(part, self._scratch / part, remote.sizes[part])
        if not path.exists():
            raise FileNotFoundError(name)
        return path if _is_as_saved(path, saved) else None

    def _take_over(self, remote: History, logs: dict[str, bytes]) -> None:
        """Give the folder the mirror's history and logs, and archive the weights that this history does not know."""
        folder = self._local.path
        with self._local.edit_history() as local:
            foreign = []
            for name in {*local.current_files, *remote.current_files, *self._local.checkpoints()}:
                is_known = name in remote.files and remote.files[name].stamp == stamp_of(folder / name)
                if (folder / name).exists() and not is_known and not is_frozen_file(name):
                    foreign.append(name)
            has_users_config = (folder / "config.yaml").exists() and not (folder / "run.json").exists()
            if foreign or has_users_config:
                archive = self._local.archive(local, foreign, self._local.next_archive(local.files | remote.files))
                print(f"What the mirror's run did not write is now in {archive}.", file=sys.stderr, flush=True)
            for name, content in logs.items():
                files.write_bytes(folder / name, content)
            local.starts, local.latest, local.files = remote.starts, remote.latest, dict(remote.files)


def _is_as_saved(path: Path, saved: SavedFile) -> bool:
    return saved.stamp in (None, stamp_of(path)) and is_valid(path, saved.by_plugin)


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


def _is_ahead(remote: History, local: History, local_step: int) -> bool:
    """Whether the mirror's run has gone on from the folder's, whose newest checkpoint is of `local_step`."""
    if not remote.files or not remote.starts:
        return False
    if remote.start_ids[-1] in local.start_ids:
        return remote.start_ids == local.start_ids and remote.latest_step > local.latest_step
    if local.starts:
        return local.start_ids[-1] in remote.start_ids or not local_step
    return remote.latest_step >= local_step  # The folder is empty, or has lost its history.
