"""Which files of a folder or an archive are the corpus, and which split each of them belongs to."""

import mimetypes
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path, PurePath, PurePosixPath
from typing import NamedTuple, NoReturn, TypeVar

from tqdm import tqdm

from ...errors import UserError
from .source import content_suffix, zip_members

AnyPath = TypeVar("AnyPath", bound=PurePath)  # On the disk, in a store or in an archive.
ListFolder = Callable[[PurePath], Iterable[str]]  # From a folder to the names in it.

TOKEN_SUFFIXES = (".bin", ".npy")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".jsonlines", ".json")
CSV_SUFFIXES = (".csv", ".tsv")
_DOCUMENT_SUFFIXES = (*JSON_SUFFIXES, ".parquet", ".arrow", ".txt", ".text", ".md", ".zip")

_HIDDEN = re.compile(r"\..*|~\$.*|.*~|__macosx|__pycache__|thumbs\.db|desktop\.ini|icon\r", re.IGNORECASE)
_METADATA = re.compile(
    r"(readme|license|licence)(\.\w+)?|.*\.idx|(.*\.)?meta\.(json|pkl)|merges\.txt|cache-[0-9a-f_of]{16,}\.arrow"
    r"|(vocab|tokenizer|tokenizer_config|special_tokens_map|dataset_infos?|dataset_dict)\.json"
    r"|(?-i:nohup\.out|slurm-[\d_]+\.out)",
    re.IGNORECASE,
)
_RUN_MARKS = {"run.json", "metrics.jsonl", "train_log.txt", "comparison.md"}  # Only a run writes these.
_RUN_FILES = _RUN_MARKS | {".lock", "config.yaml", "checkpoints", "comparison.png", "loss.png", "metrics.old.jsonl"}

# The split of each word that `datasets` knows. docs/records.md lists them.
SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "dev", "val"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}
_SHARD_ENDING = re.compile(r"-\d{5}-of-\d{5}.*")
_DATASET_ENDING = re.compile(r"\.(jsonl?|ndjson|jsonlines|parquet|arrow|csv|tsv|bin|npy)(\.\w+)?$", re.IGNORECASE)
_TEXT_ENDING = re.compile(r"\.(txt|text|raw|tokens)(\.\w+)?$|^[^.]*$", re.IGNORECASE)  # Or a name without one.


def choose_corpus(
    sizes: Mapping[AnyPath, int], folder: str | Path, archive: Path | None = None
) -> tuple[list[AnyPath], int]:
    """The corpus among a folder's files, and how many others were left out that might have been data.

    The corpus is the token files; if there are none, the documents; else the CSV files; else all files. CSV comes
    late because beside documents it is usually a list of them.

    Args:
        sizes: The size of each file, by its path within the folder.
        folder: The folder's name, for a warning.
        archive: The zip archive, if the files are its members.
    """
    children: dict[PurePath, set[str]] = defaultdict(set)
    for path in sizes:
        for child in (path, *path.parents[:-1]):
            children[child.parent].add(child.name)
    visible = [path for path in sizes if not is_hidden(*path.parts)]
    data = [path for path in visible if not _is_metadata_or_output(path, PurePath(), children.__getitem__)]
    # An empty text file is skipped. An empty token file is a fault, which opening it reports.
    candidates = {path: sizes[path] for path in data if sizes[path] or archive or path.suffix.lower() in TOKEN_SUFFIXES}
    for suffixes in (TOKEN_SUFFIXES, _DOCUMENT_SUFFIXES, CSV_SUFFIXES):
        chosen = {path for path in candidates if content_suffix(path) in suffixes}
        if chosen:
            if suffixes is not TOKEN_SUFFIXES:  # Beside tokens usually lie the text and the script that made them.
                _warn_of_left_out(candidates, chosen, folder, archive)
            return sorted(chosen, key=_natural_order), len(data) - len(chosen)
    return sorted(candidates, key=_natural_order), len(data) - len(candidates)


def choose_matches(matches: Iterable[AnyPath], root: PurePath, list_folder: ListFolder) -> list[AnyPath]:
    """Those of a glob's matches that are data, in order. `root` is the glob's deepest folder without a wildcard."""
    names_in = cache(lambda folder: set(list_folder(folder)))
    data = [path for path in matches if not (is_hidden(path.name) or _is_metadata_or_output(path, root, names_in))]
    return sorted(data, key=_natural_order)


def _warn_of_left_out(
    sizes: Mapping[AnyPath, int], chosen: set[AnyPath], folder: str | Path, archive: Path | None
) -> None:
    left_out = [path for path in sizes if path not in chosen and not _is_media(path)]
    bytes_by_suffix: Counter[str] = Counter()
    for path in left_out:
        bytes_by_suffix[path.suffix] += sizes[path]
    if not bytes_by_suffix.total():
        return
    left_out_size = tqdm.format_sizeof(bytes_by_suffix.total(), "B")
    chosen_size = tqdm.format_sizeof(sum(sizes[path] for path in chosen), "B")
    [(largest_suffix, _)] = bytes_by_suffix.most_common(1)
    first = "unpack it and " if archive else ""
    warnings.warn(
        f"{len(left_out):,} file(s) of {archive or folder} are left out ({left_out_size}), and {len(chosen):,} read "
        f"({chosen_size}). To take the largest part of the rest, {first}add '{folder}/**/*{largest_suffix}' to "
        "data.path.",
        stacklevel=2,
    )


def _is_media(path: PurePath) -> bool:
    mime_type = mimetypes.guess_type(path.name)[0] or ""
    return mime_type.startswith(("image/", "audio/", "video/"))


def is_hidden(*names: str) -> bool:
    """Whether any of these names is that of a hidden file, a backup, or something that the system keeps."""
    return any(_HIDDEN.fullmatch(name) for name in names)


def _is_metadata_or_output(path: PurePath, root: PurePath, names_in: Callable[[PurePath], set[str]]) -> bool:
    """Whether a file under `root` only describes the data, or was written by a run."""
    if _METADATA.fullmatch(path.name) or (path.name == "state.json" and "dataset_info.json" in names_in(path.parent)):
        return True
    relative = path.relative_to(root)
    for folder in relative.parents[:-1]:
        if folder.name in ("wandb", "lightning_logs") or _is_run_folder(names_in(root / folder)):
            return True
    if not _is_run_folder(names_in(root)):
        return False
    # The corpus shares its folder with a run.
    top = relative.parts[0]
    if top in _RUN_FILES or re.fullmatch(r"earlier-\d+/.*|[^/]*\.(pth|ckpt)", relative.as_posix()):
        return True
    weights = re.compile(rf"{re.escape(path.stem)}-\w+\.pth")  # NAME.json describes the weights in NAME-1.pth.
    return path.suffix == ".json" and any(map(weights.fullmatch, names_in(root)))


def _is_run_folder(names: set[str]) -> bool:
    return not _RUN_MARKS.isdisjoint(names) and len(_RUN_FILES & names) > 1


def _natural_order(path: PurePath) -> list[str | int]:
    """A sort key that puts shard 2 before shard 10."""
    parts = re.split("([0-9]+)", path.as_posix())
    return [int(part) if i % 2 else part for i, part in enumerate(parts)]


class _SplitLabel(NamedTuple):
    """A word for a split in a path. For `en/wiki_test.txt` it is ("test", ("en",), ("wiki",))."""

    split: str
    parent: tuple[str, ...]  # The folders above the name that has the word.
    other_words: tuple[str, ...]  # The other words of that name.


def splits_of(paths: Sequence[PurePath], reading: int, is_dataset_dict: bool = False) -> list[str | None]:
    """Each file's split, or None if its path names none. If the files are not laid out by split, all are `train`."""
    if reading == 1:
        splits = [_split_in_reading_1(path) for path in paths]
    else:
        labels = [_split_label(path) for path in paths]
        splits = [label.split if label else None for label in labels]
        if is_dataset_dict or _is_laid_out_by_split(paths, labels):
            return splits
    if "train" in splits and None not in splits:
        return splits
    return ["train"] * len(paths)


def _split_in_reading_1(path: PurePath) -> str | None:
    """Version 0.2 took the last word for a split, wherever it stood, and knew fewer of them."""
    known = ("train", "val", "valid", "validation", "dev", "test")
    words = re.findall("[a-z]+", path.as_posix().lower())
    return next((SPLIT_WORDS[word] for word in reversed(words) if word in known), None)


def _split_label(path: PurePath) -> _SplitLabel | None:
    """As in `datasets`, a folder whose whole name is a split's word decides. Otherwise the last such word does."""
    stem = _SHARD_ENDING.sub("", path.name)
    stem = _DATASET_ENDING.sub("", stem)
    stem = _TEXT_ENDING.sub("", stem) or path.name
    label = None
    for depth, name in enumerate([*path.parts[:-1], stem]):
        words = re.findall(r"[^\W\d_]+", name.lower())
        for word in words:
            if word in SPLIT_WORDS:
                other_words = tuple(other for other in words if other != word)
                label = _SplitLabel(SPLIT_WORDS[word], path.parts[:depth], other_words)
        if label and not label.other_words:
            break
    return label


def _is_laid_out_by_split(paths: Sequence[PurePath], labels: Sequence[_SplitLabel | None]) -> bool:
    """Whether some name really means its split, unlike a novel "The Last Train.txt" or a manual's `testing.md`."""
    words_beside_train = {label.other_words for label in labels if label and label.split == "train"}
    for path, label in zip(paths, labels, strict=True):
        if label is None:
            continue
        if _DATASET_ENDING.search(path.name):
            return True
        has_training_twin = label.split != "train" and label.other_words in words_beside_train
        if _TEXT_ENDING.search(path.name) and (has_training_twin or not label.other_words):
            return True
    return False


def check_layout(splits: Mapping[AnyPath, str | None], folder: str) -> None:
    """Refuse a folder with files that belong to no split, or with several configs that each have their own splits."""
    unplaced = [path.parts[0] for path, split in splits.items() if split is None]
    if unplaced:
        raise UserError(
            f"{folder} is laid out by split, and these belong to none: {some_of(unplaced)}. Give data.path what to "
            "train on, as files, folders or a glob, and data.val_path what to validate on."
        )
    labels = {path: label for path in splits if (label := _split_label(path))}
    if len(labels) < len(splits) or not _is_laid_out_by_split(list(labels), list(labels.values())):
        return
    words_beside_held_out = {label.other_words for label in labels.values() if label.split != "train"}
    configs = {}
    for path, label in labels.items():
        if label.split == "train":
            # A name's other words mark a config if it is one of the hub's shards, or if held-out files have them too.
            is_config = _SHARD_ENDING.search(path.name) or label.other_words in words_beside_held_out
            words = label.other_words if is_config else None
            configs[label.parent, words] = "/".join(path.parts[: len(label.parent) + 1])
    parents = {parent for parent, _ in configs}
    named = [words for _, words in configs if words is not None]
    if len(parents) > 1 or len(named) > 1:
        _refuse_configs(list(configs.values()), folder)


def check_dataset_card(card: Path, folder: str) -> None:
    """Refuse a data set of the hub whose README lists several configs in its YAML header."""
    text = card.read_text("utf-8", "replace")
    if text.startswith("---"):
        header = text[3:].partition("\n---")[0]
        configs = re.findall(r"^[ -]+config_name: *(\S.*)", header, re.MULTILINE)
        if len(set(configs)) > 1:
            _refuse_configs(configs, folder)


def check_archive(archive: Path) -> None:
    """An archive is read as one corpus, so it must not hold several splits."""
    members = [path for path in map(PurePosixPath, zip_members(archive)) if not is_hidden(*path.parts)]
    splits = splits_of(members, reading=2)
    held_out = [str(path) for path, split in zip(members, splits, strict=True) if split in ("validation", "test")]
    if held_out and len(held_out) < len(members):
        raise UserError(
            f"{archive} has held-out data, which would be trained on: {some_of(held_out)}. "
            "Unpack it, and give data.path the folder."
        )


def _refuse_configs(configs: Sequence[str], folder: str) -> NoReturn:
    raise UserError(
        f"{folder} holds several configs of a data set: {some_of(configs)}. "
        "Give data.path the folder or the glob of one, or a list of those to join."
    )


def some_of(names: Sequence[str]) -> str:
    """The first few distinct names, for a message."""
    distinct = list(dict.fromkeys(names))
    if len(distinct) > 8:
        return f"{', '.join(distinct[:8])} and {len(distinct) - 8:,} more"
    return ", ".join(distinct)
