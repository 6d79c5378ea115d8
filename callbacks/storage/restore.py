"""Bring a run back from its mirror. Whatever comes back is verified before the local folder is changed."""

import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import RunError
from . import files
from .checkpoints import BEST, is_frozen_file, is_valid, stamp_of, step_checkpoints, step_of
from .history import HISTORY, History, SavedFile, log_names
from .run_dir import RunDir


@dataclass
class RemoteFiles:
    """What a mirror held when it was listed."""

    history: History | None  # None if `.lineage.json` is absent or damaged.
    sizes: dict[str, int]  # Of every file, by its name.

    @classmethod
    def of(cls, mirror: RunDir) -> "RemoteFiles":
        history = mirror.stored_history()
        if history is not None:
            history = mirror.migrate(history)
        return cls(history, mirror.store.listing(depth=6))

    def parts(self, name: str) -> list[str]:
        """The files that make up `name`: itself, or those inside it if it is a folder."""
        if name in self.sizes:
            return [name]
        return [part for part in self.sizes if part.startswith(f"{name}/")]


def restore_run(mirror: RunDir, folder: RunDir, vet: Callable[[dict[str, bytes]], None] | None) -> None:
    """Give `folder` what it lacks to resume. If the mirror's run is further on, the folder takes over its history."""
    remote, local = RemoteFiles.of(mirror), folder.history()
    if remote.history is None:
        if (HISTORY in remote.sizes or step_checkpoints(remote.sizes)) and not _newest_step(folder):
            raise RunError(
                f"The mirror {mirror.store.url} holds a run whose history, {HISTORY}, is damaged or missing. The same "
                f"command mends it on the machine that wrote it. Otherwise copy its other files into {folder.path}."
            )
        return
    is_ahead = _is_ahead(remote.history, local, _newest_step(folder))
    logs = {}
    if is_ahead:
        for name in log_names(remote.history.current_files):
            content = mirror.read(name)
            if content is not None:
                logs[name] = content
        if vet:
            vet(logs)
    wanted = remote.history.files if is_ahead else local.files
    download = _Download(mirror, remote, folder.path, wanted, check_stamps=is_ahead)
    try:
        download.fetch_all()
        if is_ahead:
            _take_over(remote.history, logs, folder)
        for name in download.fetched:
            with files.explain_failure(folder.path / name), files.atomic(folder.path / name) as partial:
                (download.staging / name).rename(partial)
            print(f"Fetched {name} from {mirror.store.url}", file=sys.stderr, flush=True)
    finally:
        shutil.rmtree(download.staging, ignore_errors=True)


class _Download:
    """Fetches into `staging` those of the `wanted` files that a resumed run needs and the folder lacks.

    With `check_stamps`, a local file under the same name counts only if it has the same content.
    """

    def __init__(
        self, mirror: RunDir, remote: RemoteFiles, folder: Path, wanted: dict[str, SavedFile], check_stamps: bool
    ) -> None:
        self._mirror, self._remote, self._folder = mirror, remote, folder
        self._wanted, self._check_stamps = wanted, check_stamps
        self.staging = files.partial_path(folder / "fetched")
        self.fetched: list[str] = []

    def fetch_all(self) -> None:
        shutil.rmtree(self.staging, ignore_errors=True)
        checkpoints = step_checkpoints(self._wanted)
        newest = next((name for name in checkpoints if self._ensure_valid(name)), None)
        if newest is None and any(self._is_in_mirror(name) for name in checkpoints):
            raise RunError(
                f"The mirror {self._mirror.store.url} lists {checkpoints[0]}, but none of its checkpoints is whole. "
                "Put one back, or choose another URL to start from what this machine has."
            )
        weights = [name for name in self._wanted if name.endswith(".pth") and "/" not in name]
        weights.sort(key=lambda name: self._wanted[name].step)
        for name in [*weights[-1:], BEST]:
            if name in self._wanted and not self._is_here(name):
                self._fetch(name)
        for needs in {self._wanted[name].needs for name in (newest, BEST) if name in self._wanted}:
            if needs and f"checkpoints/{needs}" in self._wanted:
                self._ensure_valid(f"checkpoints/{needs}")

    def _ensure_valid(self, name: str) -> bool:
        if self._is_here(name) and is_valid(self._folder / name, self._wanted[name].by_plugin):
            return True
        return self._fetch(name)

    def _is_here(self, name: str) -> bool:
        path = self._folder / name
        return path.exists() and (not self._check_stamps or stamp_of(path) == self._wanted[name].stamp)

    def _is_in_mirror(self, name: str) -> bool:
        assert self._remote.history is not None
        return self._wanted[name].same_as(self._remote.history.files.get(name))

    def _fetch(self, name: str) -> bool:
        if not self._is_in_mirror(name) or self._mirror.first_valid([name], self._download) is None:
            return False
        self.fetched.append(name)
        return True

    def _download(self, name: str) -> Path | None:
        saved, path = self._wanted[name], self.staging / name
        with files.explain_failure(self._folder / name):
            for part in self._remote.parts(name):
                self._mirror.store.get(part, self.staging / part, self._remote.sizes[part])
        if not path.exists():
            raise FileNotFoundError(name)
        if is_valid(path, saved.by_plugin) and saved.stamp in (None, stamp_of(path)):
            return path
        return None


def restore(url: str, folder: Path, report: object, vet: Any) -> None:  # SHIM: use Mirror.restore
    restore_run(RunDir(url), RunDir(folder), vet)


def _newest_step(folder: RunDir) -> int:
    return max((step_of(name) or 0 for name in folder.checkpoints()), default=0)


def _is_ahead(remote: History, local: History, local_step: int) -> bool:
    """Whether the mirror's run has gone on from the folder's, whose newest checkpoint is of `local_step`."""
    if not remote.files or not remote.starts:
        return False
    if remote.start_ids[-1] in local.start_ids:
        return remote.start_ids == local.start_ids and remote.latest_step > local.latest_step
    if local.starts:
        return local.start_ids[-1] in remote.start_ids or not local_step
    return remote.latest_step >= local_step  # The folder is empty, or has lost its history.


def _take_over(remote: History, logs: dict[str, bytes], folder: RunDir) -> None:
    """Give the folder the mirror's history and logs, and archive the weights that this history does not know."""
    with folder.edit_history() as local:
        foreign = []
        for name in {*local.current_files, *remote.current_files, *folder.checkpoints()}:
            is_known = name in remote.files and remote.files[name].stamp == folder.stamp(name)
            if (folder.path / name).exists() and not is_known and not is_frozen_file(name):
                foreign.append(name)
        has_users_config = (folder.path / "config.yaml").exists() and not (folder.path / "run.json").exists()
        if foreign or has_users_config:
            archive = folder.archive(local, foreign, folder.next_archive(local.files | remote.files))
            print(f"What the mirror's run did not write is now in {archive}.", file=sys.stderr, flush=True)
        for name, content in logs.items():
            files.write_bytes(folder.path / name, content)
        local.starts, local.latest, local.files = remote.starts, remote.latest, dict(remote.files)
