"""From what the user typed to a list of files."""

import glob
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import TypeVar

from ..errors import UserError
from .cache import cached, digest
from .compression import SUFFIXES
from .download import download

P = TypeVar("P", bound=PurePath)

TOKEN_SUFFIXES = (".bin", ".npy")
RECORD_SUFFIXES = (".jsonl", ".ndjson", ".jsonlines", ".json")
_DOCUMENT_SUFFIXES = (*RECORD_SUFFIXES, ".parquet", ".txt", ".text", ".md", ".zip")
_SYSTEM = re.compile(r"\..*|~\$.*|.*~|__macosx|__pycache__|thumbs\.db|desktop\.ini|icon\r", re.IGNORECASE)
_COMPANION = re.compile(
    r"(readme|license|licence)(\.\w+)?|.*\.idx|(.*\.)?meta\.(json|pkl)|merges\.txt"
    r"|(vocab|tokenizer|tokenizer_config|special_tokens_map|dataset_infos?)\.json",
    re.IGNORECASE,
)
_SPLIT_WORDS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "dev": "val", "test": "test"}


@dataclass
class Files:
    """The files of one corpus. `val` and `test` are those that a folder names so."""

    train: list[Path] = field(default_factory=list)
    val: list[Path] = field(default_factory=list)
    test: list[Path] = field(default_factory=list)
    left_out: int = 0

    @property
    def all(self) -> list[Path]:
        return self.train + self.val + self.test


def locate(names: Iterable[str]) -> Files:
    """Each name is a file, a binidx prefix, a folder, a glob, a URL or `builtin`."""
    files = Files()
    for name in names:
        try:
            _add(files, name)
        except OSError as error:
            raise UserError(f"Cannot read {error.filename or name}: {error.strerror}.") from None
    return files


def _add(files: Files, name: str) -> None:
    if not name.strip():
        raise UserError("The data's path is empty. Give a file, a folder, a glob or a URL.")
    path = Path(os.path.expanduser(name))
    if name == "builtin":
        files.train.append(_builtin())
    elif re.match("https?://", name, re.IGNORECASE):
        files.train.append(download(name))
    elif path.is_file():
        files.train.append(_tokens_of(path) if path.suffix.lower() == ".idx" else path)
    elif pair := beside(path, path.name + ".bin"):
        files.train.append(pair)
    elif path.is_dir():
        _add_folder(files, path)
    elif path.exists():
        raise UserError(f"{name} is a pipe or a device. Save its content to a file, since it is read many times.")
    else:
        files.train += _matches(path)


def beside(path: Path, name: str) -> Path | None:
    """The file of that name in the folder of `path`, with its extension in either case."""
    stem, _, suffix = name.rpartition(".")
    return next((file for s in (suffix, suffix.upper()) if (file := path.parent / f"{stem}.{s}").is_file()), None)


def content_suffix(path: PurePath) -> str:
    """The extension in lower case, under any compression's."""
    suffix = path.suffix.lower()
    return (PurePath(path.stem).suffix.lower() or suffix) if suffix in SUFFIXES else suffix


def choose(names: Iterable[P]) -> list[P]:
    """The corpus among the files of a folder or an archive: token files, else documents, else all but the strays."""
    visible = [name for name in names if not any(map(_SYSTEM.fullmatch, name.parts))]
    candidates = [name for name in visible if not _COMPANION.fullmatch(name.name)]
    tokens = [name for name in candidates if content_suffix(name) in TOKEN_SUFFIXES]
    documents = [name for name in candidates if content_suffix(name) in _DOCUMENT_SUFFIXES]
    return sorted(tokens or documents or candidates, key=_natural)


def _natural(path: PurePath) -> list[str | int]:
    """A sort key that puts shard 2 before shard 10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split("([0-9]+)", path.as_posix()))]


def _add_folder(files: Files, folder: Path) -> None:
    names: list[Path] = []
    for parent, folders, children in os.walk(folder, followlinks=True, onerror=_refuse):
        # A link back to a parent would repeat the corpus.
        real = Path(parent).resolve()
        folders[:] = [n for n in folders if not (_SYSTEM.fullmatch(n) or real.is_relative_to((real / n).resolve()))]
        names += [Path(parent, name).relative_to(folder) for name in children if not _SYSTEM.fullmatch(name)]
    # An empty note is a stray. An empty shard is a fault, which opening it reports.
    chosen = choose(name for name in names if name.suffix.lower() in TOKEN_SUFFIXES or _has_content(folder / name))
    if not chosen:
        raise UserError(f"The folder {folder} holds no data files.")
    files.left_out += sum(not _COMPANION.fullmatch(name.name) for name in names) - len(chosen)
    splits = [_split_of(name) for name in chosen]
    # A shelf of books may hold "The Last Train" and "The Test". Only a folder that is laid out by split counts.
    by_split = "train" in splits and None not in splits
    for name, split in zip(chosen, splits, strict=True):
        getattr(files, split if by_split and split else "train").append(folder / name)


def _has_content(path: Path) -> bool:
    return not path.exists() or path.stat().st_size > 0  # A broken link is a fault too.


def _refuse(error: OSError) -> None:
    raise error


def _split_of(name: Path) -> str | None:
    words = re.findall("[a-z]+", name.as_posix().lower())
    return next((_SPLIT_WORDS[word] for word in reversed(words) if word in _SPLIT_WORDS), None)


def _matches(pattern: Path) -> list[Path]:
    matches = [Path(match) for match in glob.glob(str(pattern), recursive=True) if os.path.isfile(match)]
    found = [match for match in matches if not (_SYSTEM.fullmatch(match.name) or _COMPANION.fullmatch(match.name))]
    if found:
        return sorted(found, key=_natural)
    if re.search(r"[*?]", str(pattern)):
        raise UserError(f"No data file matches {pattern} (from {Path.cwd()}).")
    raise UserError(f"There is no file or folder {pattern.absolute()}. Check the data's path.")


def _tokens_of(index: Path) -> Path:
    if tokens := beside(index, index.stem + ".bin"):
        return tokens
    raise UserError(f"{index} is only an index. Put {index.stem}.bin, which holds the tokens, beside it.")


def _builtin() -> Path:
    from pydoc_data.topics import topics

    text = "\n".join(topics[name] for name in sorted(topics))
    name = "python-reference.txt"
    return (
        cached("builtin", digest(text), lambda folder: {"bytes": (folder / name).write_bytes(text.encode())})[0] / name
    )
