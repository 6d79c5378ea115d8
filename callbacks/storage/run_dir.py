"""A run's folder, on a disk or at a URL. Only this class reads a run's history and finds its latest checkpoint."""

import json
import os
import shutil
import threading
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from ..errors import SettingError, StoreError
from . import checkpoints, files
from .checkpoints import BEST, FROZEN, MANIFEST, WEIGHTS, is_frozen_file, stamp_of, step_checkpoints, step_of
from .history import HISTORY, History, Lineage, SavedFile, log_names
from .secrets import without_secrets
from .store import Store, check_url

# Gives the local path of one of a run's files, or None if it is damaged. It raises FileNotFoundError for a missing one.
Loader = Callable[[str], Path | None]

_editing = threading.RLock()  # Saves and the mirror edit a history from threads of their own.
# The history that this process last wrote in each folder, and its text. A long run would spend its saves on parsing.
_last_written: dict[Path, tuple[bytes, History]] = {}


def check_run_url(url: str) -> None:
    """Refuse a URL that cannot work, or that holds a key, which a run's config must not keep. This makes no request."""
    check_url(url)
    if without_secrets(url) != url:
        raise SettingError(
            f"{without_secrets(url)} has a key in it, which would reach the logs. "
            "Give that in the environment, or in fsspec's own config."
        )


class RunDir:
    """The files of one run, by their names relative to its folder, such as `checkpoints/step-8.ckpt`.

    Args:
        location: A Path is read directly, and can be written. A string may be any URL or path, and is read through a
            Store, so a request that fails is a StoreError and never passes for an absent file.
    """

    def __init__(self, location: str | Path) -> None:
        if isinstance(location, str):
            check_run_url(location)
        self._location = location
        self.path = Path(location)  # Meaningful only for a run on this machine.
        self._is_direct = isinstance(location, Path)

    @classmethod
    def of(cls, path: Path) -> "RunDir | None":
        """The run in whose folder a checkpoint or a weights file lies, if that folder has a `config.yaml`."""
        if path.name == WEIGHTS:
            path = path.parent
        folder = path.parent
        if folder.absolute().name == "checkpoints":
            folder = folder.absolute().parent
        return cls(folder) if (folder / "config.yaml").is_file() else None

    @cached_property
    def store(self) -> Store:
        return Store(self._location)

    # Reading.

    def read(self, name: str) -> bytes | None:
        """The content of a small file. None if there is none."""
        if not self._is_direct:
            return self.store.read(name)
        try:
            return (self.path / name).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None

    def config(self) -> dict[str, Any]:
        """The settings in `config.yaml`. Empty if they cannot be read."""
        try:
            return dict(yaml.safe_load(self.read("config.yaml") or b"{}"))
        except (OSError, ValueError, TypeError, yaml.YAMLError):
            return {}

    def identity(self) -> dict[str, Any] | None:
        """What `run.json` says of the run's model and data. None if it cannot be read."""
        try:
            return dict(json.loads(self.read("run.json") or b"{}")["identity"])
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def listing(self) -> list[str]:
        """The names of the run's files. A run at a URL that has a history gives that history's, which are whole."""
        if not self._is_direct:
            try:
                history = self.stored_history()
            except StoreError as error:
                if not error.denied:  # A bucket that may not be listed denies access to what it lacks.
                    raise
                history = None
            if history is not None:
                return list(self.migrate(history).current_files)
        return self._list_folder()

    def checkpoints(self) -> list[str]:
        """The names of the step checkpoints, the newest first. They are not verified."""
        return step_checkpoints(self.listing())

    def latest_checkpoint(self, load: Loader | None = None) -> Path | None:
        """The newest step checkpoint that passes its checksums, with a warning for each newer one that does not.

        A run at a URL needs `load`, which downloads and verifies one.
        """
        return self.first_valid(self.checkpoints(), load or self._verified_checkpoint)

    def first_valid(self, names: Iterable[str], load: Loader) -> Path | None:
        """The local path of the first of these files that `load` accepts, with a warning for each one before it."""
        for name in names:
            try:
                path, fault = load(name), "damaged or incomplete"
            except FileNotFoundError:
                path, fault = None, "missing"
            if path is not None:
                return path
            shown = self.path / name if self._is_direct else self.store.shown(name)
            warnings.warn(f"{shown} is {fault}, so it is passed over.", stacklevel=2)
        return None

    def is_valid(self, checkpoint: Path) -> bool:
        """Whether a checkpoint in this run's `checkpoints/` is complete and passes its checksums."""
        saved = self.history().files.get(f"checkpoints/{checkpoint.name}")
        return checkpoints.is_valid(checkpoint, by_plugin=saved is not None and saved.by_plugin)

    def contains(self, checkpoint: Path) -> bool:
        """Whether a checkpoint lies in this run's folder, or in one of its archives."""
        home = checkpoint.resolve().parent
        if home.name == "checkpoints":
            home = home.parent
        if home.name.startswith("earlier-"):
            home = home.parent
        return home == self.path.resolve()

    def stamp(self, name: str) -> str | None:
        """The quick fingerprint of a file or a checkpoint. At a URL, only the file's end is downloaded for it."""
        if self._is_direct:
            return stamp_of(self.path / name)
        info = self.store.info(name)
        if info is None:
            return None
        if info["type"] == "directory":
            return self.stamp(f"{name}/{MANIFEST}")
        start = max(0, (info["size"] or 0) - checkpoints.STAMP_BYTES)
        tail = self.store.read(name, start=start or None)
        return None if tail is None else checkpoints.stamp(info["size"], tail)

    # The history.

    def history(self) -> History:
        """The run's history. A folder that has none gets one by which no file in it may be replaced."""
        return self.migrate(self.stored_history() or History())

    def stored_history(self) -> History | None:
        """The content of `.lineage.json`, as it is. None if there is none, or if it is damaged."""
        text = self.read(HISTORY)
        if text is None:
            return None
        if self.path in _last_written and _last_written[self.path][0] == text:
            return _last_written[self.path][1].copy()
        history = History.from_json(text, self._location)
        if history is None and self._is_direct:
            message = f"{self.path / HISTORY} is damaged, so no file in that folder will be replaced."
            warnings.warn(message, stacklevel=2)
        return history

    def migrate(self, history: History) -> History:
        """Give a history that lists no file the checkpoints that are in the folder. Nothing is written.

        Such are a folder of the first release, one that lost its history, and a mirror whose first copy was cut off.
        """
        if history.files:
            return history
        names = self._list_folder()
        stamps = {name: self.stamp(name) for name in step_checkpoints(names)}
        if not any(stamps.values()):
            return history
        stamps[BEST] = self.stamp(BEST)
        history, needs = history.copy(), None
        for name in filter(is_frozen_file, names):
            history.files[name] = SavedFile(None, 0, self.stamp(name))
            needs = Path(name).name
        start = history.start_ids[-1] if history.starts else None
        for name, stamp in stamps.items():
            if stamp is not None:
                history.files[name] = SavedFile(start, step_of(name) or 0, stamp, needs)
        return history

    # Writing, which needs a local folder and its lock.

    def lock(self, wait_for_ranks: bool = False) -> files.FolderLock:
        """A context manager that keeps other runs out of the folder."""
        return files.FolderLock(self.path, wait_for_ranks)

    def recover(self) -> None:
        """Clean up after a process that died in the middle of a write."""
        files.recover(self.path)
        files.recover(self.path / "checkpoints")

    @contextmanager
    def edit_history(self) -> Iterator[History]:
        """Yield the history, and store it afterwards if it has changed."""
        with _editing, files.explain_failure(self.path / HISTORY):
            history = self.history()
            before = history.copy()
            yield history
            if history != before:
                text = history.to_json()
                files.write_bytes(self.path / HISTORY, text)
                _last_written[self.path] = (text, history.copy())

    def owns(self, history: History, name: str) -> bool:
        """Whether a start in `history` wrote this file, and nobody has changed it since."""
        if history.writer_of(name) is None:
            return False
        stamp = history.files[name].stamp
        return stamp is None or not (self.path / name).exists() or stamp == self.stamp(name)

    def set_latest(self, history: History, name: str, start: str, step: int) -> None:
        """Make a checkpoint the run's latest point. If its writer is not known, it is entered as that start's."""
        history.latest = (start, step)
        if history.writer_of(name) is not None:
            return
        needs = checkpoints.peek(self.path / name).get(FROZEN, {}).get("file")
        history.files[name] = SavedFile(start, step, self.stamp(name), needs)
        if needs:
            history.files[f"checkpoints/{needs}"] = SavedFile(None, 0, self.stamp(f"checkpoints/{needs}"))

    def rewind(self, history: History, to: Lineage | None, in_the_way: Iterable[str], keep: str | None) -> Path | None:
        """Archive the files that do not lead to the point where training starts. Returns the archive, if one is made.

        Args:
            history: The history, which is being edited.
            to: Where training starts. None is a fresh start.
            in_the_way: Files that the run would replace, or could be taken to have written.
            keep: The checkpoint that the run starts from, which stays in any case.
        """
        # After a kill, the files that came after the latest checkpoint are this very run's, which writes them again.
        continues = to is not None and history.latest is not None and to.includes(*history.latest)
        if not continues:
            history.latest = None
        leaving = set(in_the_way)
        for name, saved in history.current_files.items():
            is_ancestor = to is not None and to.includes(saved.start, saved.step)
            if (continues or is_ancestor) and self.owns(history, name):
                leaving.discard(name)
            elif to is None and name.endswith(".pth"):  # The run may start from an earlier epoch's weights.
                history.files[name] = replace(saved, start=None)
            elif saved.start is not None:
                leaving.add(name)
        leaving -= {keep}
        return self.archive(history, leaving) if leaving else None

    def archive_previous_run(self) -> None:
        """Before a new run begins, archive the checkpoints and the logs that another run, or the user, has left."""
        with self.edit_history() as history:
            present = self.listing()
            names = {name for name in history.current_files if name.endswith(".ckpt")}
            names.update(step_checkpoints(present), {BEST}.intersection(present))
            if names or {"config.yaml", "metrics.jsonl", "run.json"}.intersection(present):
                self.archive(history, names)
                history.latest = None

    def archive(self, history: History, names: Collection[str], archive: Path | None = None) -> Path:
        """Move files to `archive`, or to a new `earlier-N/`. It gets copies of the logs, so it is a run folder too."""
        archive = archive or self.next_archive(history.files)
        archive.mkdir(exist_ok=True)
        for name in log_names(names):
            if (self.path / name).is_file():
                shutil.copy2(self.path / name, archive / name)
        if any(name.startswith("checkpoints/") for name in names):
            (archive / "checkpoints").mkdir(exist_ok=True)
            for frozen in self.path.glob("checkpoints/frozen-*.pt"):
                files.link(frozen, archive / "checkpoints" / frozen.name)
                history.files[f"{archive.name}/checkpoints/{frozen.name}"] = SavedFile(None, 0, stamp_of(frozen))
        # The newest checkpoint goes last, so that a kill on the way leaves the old run's latest point in place.
        for name in sorted(names, key=lambda name: step_of(name) or 0):
            if (self.path / name).exists():
                (self.path / name).rename(archive / name)
            if name in history.files:
                history.files[f"{archive.name}/{name}"] = history.files.pop(name)
        return archive

    def next_archive(self, known_files: Iterable[str]) -> Path:
        """The first `earlier-N/` that neither exists nor holds one of `known_files`, which may be only in a mirror."""
        taken = {name.partition("/")[0] for name in known_files}
        number = 1
        while f"earlier-{number}" in taken or (self.path / f"earlier-{number}").exists():
            number += 1
        return self.path / f"earlier-{number}"

    def _list_folder(self) -> list[str]:
        if not self._is_direct:
            return list(self.store.listing(depth=3))
        names = []
        for prefix in ("", "checkpoints/"):
            with suppress(FileNotFoundError, NotADirectoryError):
                names += [prefix + name for name in sorted(os.listdir(self.path / prefix))]
        return names

    def _verified_checkpoint(self, name: str) -> Path | None:
        path, saved = self.path / name, self.history().files.get(name)
        if not checkpoints.is_valid(path, by_plugin=saved is not None and saved.by_plugin):
            return None
        if saved and saved.needs:  # The earlier checkpoints need the same file, so none of them is a way out.
            checkpoints.require_frozen(path, saved.needs)
        return path
