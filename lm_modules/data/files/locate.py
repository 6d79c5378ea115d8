"""From the paths, globs, URLs and hub names that the user gives to the local files of each split."""

import glob
import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePath, PurePosixPath

from ...callbacks.storage.secrets import is_url
from ...errors import UserError
from . import folders
from .cache import CacheEntry, cache_folder, digest
from .folders import AnyPath, ListFolder
from .hub import HubChoice, HubDataset, hub_dataset
from .remote import RemoteData
from .token_files import sibling

Fetch = Callable[[AnyPath], Path]  # From a listed path to the local file.


@dataclass
class SplitFiles:
    """The files of one corpus. `val` and `test` are those that are named so within a folder or a glob."""

    train: list[Path] = field(default_factory=list)
    val: list[Path] = field(default_factory=list)
    test: list[Path] = field(default_factory=list)
    left_out: int = 0  # How many other files of its folders might have been data.
    revisions: dict[str, str] = field(default_factory=dict)  # The commit of each data set of the hub.

    @property
    def all(self) -> list[Path]:
        return self.train + self.val + self.test


def locate(
    names: Iterable[str],
    reading: int = 2,
    scoring: bool = False,
    held_out: Collection[Path] = (),
    hub: HubChoice | None = None,
) -> SplitFiles:
    """Find the files of a corpus, and download those that are at a URL.

    Args:
        names: Each is a file, a binidx prefix, a folder or a glob, on the disk or at a URL, a data set of the hub, or
            `builtin` or `builtin-digits`.
        reading: `data.reading`.
        scoring: Whether all the files will be scored, so that their splits need not be clear.
        held_out: The files of `data.val_path`. They may lie in a folder without being named for a split.
        hub: Which part of a data set of the hub to read.
    """
    finder = _Finder(reading, scoring, {path.resolve() for path in held_out}, hub or HubChoice())
    for name in names:
        try:
            finder.add(name.removeprefix("file://"))
        except OSError as error:
            raise UserError(f"Cannot read {error.filename or name}: {error.strerror}.") from None
    files = finder.files
    if finder.strict and not files.train:
        raise UserError(
            f"There is nothing to train on: by their names, {folders.some_of([str(path) for path in files.all])} are "
            "held-out data. To train on such a file all the same, give the file itself as data.path."
        )
    return files


@dataclass
class _Finder:
    """Gathers `files` from one name after another."""

    reading: int
    scoring: bool
    held_out: set[Path]
    hub: HubChoice
    files: SplitFiles = field(default_factory=SplitFiles)

    @property
    def strict(self) -> bool:
        """Whether to refuse a layout in which held-out data might be trained on."""
        return self.reading > 1 and not self.scoring

    def add(self, name: str) -> None:
        if not name.strip():
            raise UserError("The data's path is empty. Give a file, a folder, a glob or a URL.")
        path = Path(os.path.expanduser(name))
        if name == "builtin":
            self._add_file(_builtin_corpus())
        elif name == "builtin-digits":
            self._add_file(_builtin_prompts())
        elif is_url(name):
            self._add_remote(RemoteData(name))
        elif hub_dataset(name):
            dataset = HubDataset(name, self.hub)
            self.files.revisions[dataset.repository] = dataset.commit
            for split, paths in dataset.files(self.scoring).items():
                for file in paths:
                    self._add_file(file, split)
        elif path.is_file() and path.suffix.lower() == ".idx":
            tokens = sibling(path, path.stem + ".bin")
            if tokens is None:
                raise UserError(f"{path} is only an index. Put {path.stem}.bin, which holds the tokens, beside it.")
            self._add_file(tokens)
        elif path.is_file():
            self._add_file(path)
        elif tokens := sibling(path, path.name + ".bin"):  # A binidx prefix.
            self._add_file(tokens)
        elif path.is_dir():
            self._add_folder(_file_sizes(path), str(path), path.joinpath)
        elif path.exists():
            raise UserError(f"{name} is a pipe or a device. Save its content to a file, since it is read many times.")
        else:
            self._add_glob(_local_matches(path), path, f"{path} (from {Path.cwd()})", os.listdir, Path)

    def _add_remote(self, remote: RemoteData) -> None:
        if remote.is_on_web:
            self._add_file(remote.download_from_web())
            return
        file = remote.file_path() or remote.file_path(".bin")
        if file:
            self._add_file(remote.download_from_store(re.sub(r"\.idx$", ".bin", file)))
            return
        root, sizes = PurePosixPath(remote.path), remote.file_sizes()
        if not sizes:
            raise UserError(f"There is no data file at {remote.label}. Check the data's path.")
        if re.search(r"[*?]", remote.path):
            self._add_glob(sizes, root, remote.label, remote.list_folder, remote.download_from_store)
        else:
            sizes = {path.relative_to(root): size for path, size in sizes.items()}
            self._add_folder(sizes, remote.label.rstrip("/"), lambda path: remote.download_from_store(root / path))

    def _add_file(self, path: Path, split: str | None = None) -> None:
        if split == "validation":
            self.files.val.append(path)
        elif split == "test":
            self.files.test.append(path)
        else:
            self.files.train.append(path)
            if self.strict and path.suffix.lower() == ".zip":
                folders.check_archive(path)

    def _add_glob(
        self, found: Iterable[AnyPath], pattern: PurePath, label: str, list_folder: ListFolder, fetch: Fetch[AnyPath]
    ) -> None:
        """A glob says what to train on. Its matches are held out only if others among them are named for training."""
        root = next(parent for parent in pattern.parents if not re.search(r"[*?[]", str(parent)))
        matches = folders.choose_matches(found, root, list_folder)
        if not matches:
            raise UserError(f"No data file matches {label}.")
        splits = folders.splits_of([match.relative_to(root) for match in matches], self.reading)
        if self.reading == 1 or "train" not in splits:
            splits = ["train"] * len(matches)
        for match, split in zip(matches, splits, strict=True):
            self._add_file(fetch(match), split)

    def _add_folder(self, sizes: Mapping[AnyPath, int], folder: str, fetch: Fetch[AnyPath]) -> None:
        chosen, left_out = folders.choose_corpus(sizes, folder)
        if not chosen:
            raise UserError(f"The folder {folder} holds no data files.")
        self.files.left_out += left_out
        # Each subfolder of a saved DatasetDict is a split, whatever its name.
        is_dataset_dict = PurePath("dataset_dict.json") in sizes and len({path.parts[0] for path in chosen}) > 1
        splits = dict(zip(chosen, folders.splits_of(chosen, self.reading, is_dataset_dict), strict=True))
        if self.strict:
            for path in chosen:
                if splits[path] is None and self.held_out and fetch(path).resolve() in self.held_out:
                    del splits[path]
            folders.check_layout(splits, folder)
            for path in sizes:
                if path.as_posix() == "README.md":
                    folders.check_dataset_card(fetch(path), folder)
        for path, split in splits.items():
            self._add_file(fetch(path), split)


def _file_sizes(folder: Path) -> dict[Path, int]:
    """The size of each file under a folder, by its relative path. Hidden folders and the cache are skipped."""

    def fail(error: OSError) -> None:
        raise error

    sizes, our_cache = {}, cache_folder().resolve()
    for parent, subfolders, names in os.walk(folder, followlinks=True, onerror=fail):
        real_parent = Path(parent).resolve()
        targets = {name: (real_parent / name).resolve() for name in subfolders if not folders.is_hidden(name)}
        skipped = {our_cache, real_parent, *real_parent.parents}  # A link to a parent would repeat the corpus.
        subfolders[:] = [name for name in targets if targets[name] not in skipped]
        for name in names:
            path = Path(parent, name)
            # A dead link must not pass for an empty file, which would be skipped.
            sizes[path.relative_to(folder)] = path.stat().st_size if path.exists() else 1
    return sizes


def _local_matches(pattern: Path) -> list[Path]:
    matches = [Path(match) for match in glob.glob(str(pattern), recursive=True) if os.path.isfile(match)]
    if not matches and not re.search(r"[*?]", str(pattern)):
        raise UserError(f"There is no file or folder {pattern.absolute()}. Check the data's path.")
    our_cache = cache_folder()
    return [match for match in matches if not match.absolute().is_relative_to(our_cache)]


def _builtin_corpus() -> Path:
    """The Python reference manual that ships with the interpreter, as a file in the cache."""
    from pydoc_data.topics import topics

    text = "\n".join(topics[name] for name in sorted(topics))
    return _as_cached_file("python-reference.txt", text)


def _builtin_prompts() -> Path:
    """A task with answers to check: for each number of four digits, its last digit and then its first."""
    numbers = [f"{number:04}" for number in range(10_000)]
    lines = [json.dumps({"prompt": f"{digits}>", "answer": digits[-1] + digits[0]}) for digits in numbers]
    return _as_cached_file("digits.jsonl", "\n".join(lines))


def _as_cached_file(name: str, text: str) -> Path:
    entry = CacheEntry("builtin", digest(text), lambda folder: {"bytes": (folder / name).write_bytes(text.encode())})
    return entry.folder / name
