"""Data sets of the Hugging Face hub: which files make up a subset's splits, and their copies in the hub's cache."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import yaml
from fsspec.utils import glob_translate

from ...callbacks.storage.files import atomic
from ...errors import UserError
from . import folders
from .cache import digest
from .remote import HUB_REPOSITORY, HUB_TIMEOUT, download_hub_files, first_line, http_status

Splits = dict[str, list[str]]  # Each split's files, by their names in the repository.

_NAME = re.compile(rf"{HUB_REPOSITORY}(@(?P<revision>[\w./-]+))?", re.ASCII)
_FILE_ENDING = re.compile(r"\.(jsonl?|ndjson|parquet|arrow|[ct]sv|txt|text|md|bin|idx|npy|gz|bz2|xz|zst|zip)$", re.I)
_SHARD = re.compile(r"data/(?P<split>[\w.]+)-\d{5}-of-\d{5}.*")  # As `push_to_hub` names them.


def hub_dataset(name: object) -> re.Match[str] | None:
    """Parse `owner/name` with any `@revision`. What looks like a path gives None, so that a typo causes no request."""
    match = _NAME.fullmatch(name) if isinstance(name, str) else None
    if match is None or _FILE_ENDING.search(match["repository"]) or Path(match["repository"]).parent.exists():
        return None
    return match


def hub_repositories(paths: Iterable[str]) -> set[str]:
    """The data sets of the hub among these paths, without their revisions."""
    return {match["repository"] for match in map(hub_dataset, paths) if match}


@dataclass(frozen=True)
class HubChoice:
    """Which part of a data set to read.

    Attributes:
        subset: What `datasets` calls the config's name.
        split: The split to train on or to score.
        revisions: The commit at which a run has read each repository. It serves where a name gives no revision.
    """

    subset: str | None = None
    split: str | None = None
    revisions: Mapping[str, str] = field(default_factory=dict)


class HubDataset:
    """One commit of a data set. If the hub does not answer, its cache serves.

    Attributes:
        repository: Its name.
        commit: The commit that is read.
    """

    def __init__(self, name: str, choice: HubChoice) -> None:
        match = hub_dataset(name)
        assert match is not None
        self.repository, self._choice = match["repository"], choice
        self._is_offline = False
        listing = self._listing(match["revision"] or choice.revisions.get(self.repository))
        self.commit: str = listing["commit"]
        self._names: list[str] = listing["files"]

    def files(self, scoring: bool) -> dict[str, list[Path]]:
        """The local files to `train` on, with the set's own `validation` and `test` splits for that one.

        When `scoring`, there is only the one split, which by default is a held-out one.
        """
        splits = self._splits()
        name = self._choice.split
        if name is None and len(splits) == 1 and (scoring or _kind(*splits) not in ("validation", "test")):
            name = next(iter(splits))
        for kind in ("validation", "test") if scoring else ("train",):
            name = name or next((split for split in splits if folders.SPLIT_WORDS.get(split) == kind), None)
        if name not in splits:
            asked = f"no split {name}" if name else "no split that is plainly meant"
            raise UserError(f"{self.repository} has {asked}. Give data.split one of: {folders.some_of(list(splits))}.")
        chosen = {"train": splits[name]}
        for other in splits:  # Such as `test_sft` for `train_sft`.
            if not scoring and _kind(name) == "train" != _kind(other) and _other_words(other) == _other_words(name):
                chosen.setdefault(_kind(other) or "", splits[other])
        chosen.pop("", None)
        for names in chosen.values():
            if not names:
                raise UserError(f"{self.repository} lacks the files that its README.md names for a split.")
        return {kind: self._download(names) for kind, names in chosen.items()}

    def _listing(self, revision: str | None) -> dict[str, Any]:
        """The commit and its files. They are kept beside the hub's cache, which knows only those that it has."""
        from huggingface_hub import HfApi, cached_assets_path

        def stored_at(revision: str | None) -> Path:
            return cached_assets_path("lm-modules", "datasets") / f"{digest(self.repository, revision)}.json"

        stored = None
        with suppress(OSError, ValueError):
            stored = json.loads(stored_at(revision).read_bytes())
        try:
            # One request, without the minutes of retries that a download makes.
            info = HfApi().dataset_info(self.repository, revision=revision, timeout=HUB_TIMEOUT)
        except Exception as error:  # The HTTP library beneath differs between versions, and so do its errors.
            if stored is None:
                raise UserError(self._why_not(error, revision)) from error
            self._is_offline = True
            return stored
        names = [file.rfilename for file in info.siblings or []]
        listing = {"commit": info.sha, "files": [name for name in names if not re.search(r"^/|(^|/)\.\./", name)]}
        for key in revision, info.sha:
            with suppress(OSError), atomic(stored_at(key)) as path:
                path.write_text(json.dumps(listing), encoding="utf-8")
        return listing

    def _why_not(self, error: Exception, revision: str | None) -> str:
        from huggingface_hub.errors import GatedRepoError

        start = f"There is no file or folder {self.repository}, and the Hugging Face hub"
        if isinstance(error, GatedRepoError):
            return self._gated_message()
        if http_status(error) not in (401, 403, 404):
            return f"{start} cannot be reached."
        what = f"such data set with the revision {revision}" if revision else "such data set"
        return f"{start} has no {what} that is open to you. Check the name. For a private one, run `hf auth login`."

    def _gated_message(self) -> str:
        return f"The data set {self.repository} is gated. Accept its terms on the hub, and run `hf auth login`."

    def _download(self, names: list[str]) -> list[Path]:
        """The files' copies. A token file brings along its index and metadata."""
        stems = [name.removesuffix(".bin") for name in names if name.endswith(".bin")]
        beside = {stem + ending for stem in stems for ending in (".idx", ".meta.json")} & set(self._names)
        options = {"repo_type": "dataset", "revision": self.commit, "local_files_only": self._is_offline}
        try:
            return download_hub_files(self.repository, [*names, *beside], **options)[: len(names)]
        except Exception as error:
            if http_status(error) in (401, 403):
                raise UserError(self._gated_message()) from error
            if self._is_offline:
                raise UserError(f"The hub does not give {self.repository}, and its cache has only a part.") from error
            raise UserError(f"{self.repository} could not be downloaded. Run again. ({first_line(error)})") from error

    def _splits(self) -> Splits:
        """By the `configs` in the header of README.md, as `datasets` reads them, or else by the files' names."""
        try:
            subsets = self._subsets()
            if not subsets:  # A folder may stand for a subset.
                return self._splits_by_name(self._choice.subset if self._choice.subset != "default" else None)
            subset = subsets[self._subset_name(subsets)]
            folder, patterns = subset.get("data_dir"), subset.get("data_files")
            if not patterns:
                return self._splits_by_name(folder)
            if isinstance(patterns, str) or all(isinstance(pattern, str) for pattern in patterns):
                patterns = patterns if isinstance(patterns, dict) else {"train": patterns}
            else:
                patterns = {entry["split"]: entry["path"] for entry in patterns}
            return {str(split): self._matching(folder, paths) for split, paths in patterns.items()}
        except (KeyError, TypeError, AttributeError, ValueError, RecursionError, yaml.YAMLError) as error:
            raise UserError(
                f"The `configs` in the README.md of {self.repository} cannot be read ({error!r})."
            ) from None

    def _subsets(self) -> dict[str, dict[str, Any]]:
        if "README.md" not in self._names:
            return {}
        text = self._download(["README.md"])[0].read_text("utf-8-sig", "replace").lstrip()
        header = yaml.safe_load(text[3:].partition("\n---")[0]) if text.startswith("---") else None
        return {str(entry.get("config_name", "default")): entry for entry in (header or {}).get("configs") or ()}

    def _subset_name(self, subsets: Mapping[str, dict[str, Any]]) -> str:
        name = self._choice.subset
        if name is None:
            defaults = [key for key, entry in subsets.items() if entry.get("default")] or ["default"]
            name = next(iter(subsets)) if len(subsets) == 1 else defaults[0]
        if name not in subsets:
            problem = f"no subset {name}" if self._choice.subset else "several subsets"
            raise UserError(
                f"{self.repository} has {problem}. Give data.subset one of: {folders.some_of(list(subsets))}."
            )
        return name

    def _matching(self, folder: str | None, patterns: str | list[str]) -> list[str]:
        found: list[str] = []
        for pattern in [patterns] if isinstance(patterns, str) else patterns:
            wanted = re.compile(glob_translate(str(PurePosixPath(folder or "", pattern))))
            found += sorted(filter(wanted.match, self._names))
        paths = folders.choose_matches(map(PurePosixPath, set(found)), PurePosixPath(), lambda _: ())
        return list(map(str, paths))

    def _splits_by_name(self, folder: str | None) -> Splits:
        root = PurePosixPath(folder or "")
        paths = [path.relative_to(root) for path in map(PurePosixPath, self._names) if path.is_relative_to(root)]
        data = [path for path in paths if path.suffix != ".py"]
        corpus, _ = folders.choose_corpus(dict.fromkeys(data, 1), self.repository)
        if not corpus:
            top = [name.partition("/")[0] for name in self._names if "/" in name]
            if folder:
                raise UserError(
                    f"{self.repository} has no subset {folder}. Its folders: {folders.some_of(top) or 'none'}."
                )
            raise UserError(
                f"{self.repository} has no data files. If a script makes them, save its result with `datasets`."
            )
        shards = [_SHARD.fullmatch(path.as_posix()) for path in corpus]
        labels = [shard["split"] for shard in shards if shard]
        if len(labels) < len(corpus):
            by_path = dict(zip(corpus, folders.splits_of(corpus, reading=2), strict=True))
            try:
                folders.check_layout(by_path, self.repository)
            except UserError as error:
                cause = str(error).partition(". Give")[0]
                raise UserError(
                    f"{cause}. Name one of its folders as data.subset, or its files as data.path "
                    f"'hf://datasets/{self.repository}/GLOB'."
                ) from None
            labels = list(map(str, by_path.values()))
        splits: Splits = defaultdict(list)
        for path, label in zip(corpus, labels, strict=True):
            splits[label].append(str(root / path))
        return dict(splits)


def _kind(split: str) -> str | None:
    """`train`, `validation` or `test`, if a word of a split's name says so."""
    return next(filter(None, map(folders.SPLIT_WORDS.get, re.split(r"[_.]", split))), None)


def _other_words(split: str) -> list[str]:
    return [word for word in re.split(r"[_.]", split) if word not in folders.SPLIT_WORDS]
