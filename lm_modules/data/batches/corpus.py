"""Open the data: find the files, tokenize them, and divide the tokens into training, validation and test splits."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from functools import partial
from itertools import chain, groupby
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np

from ...callbacks.storage.secrets import short_url
from ...errors import UserError
from ..examples.prompts import StoredRecords
from ..files.cache import digest
from ..files.hub import HubChoice, hub_dataset, hub_repositories
from ..files.locate import SplitFiles, locate
from ..files.source import Source
from ..files.stream import TokenFile, TokenStream
from .holdout import Partition, held_out_counts, held_out_keys, holds_out_by_hash, split_at_end, split_by_keys
from .preparation import CachedTokens, Contents, content_key
from .rows import Examples, Rows, Windows
from .settings import DataSettings


class TrainingSet(NamedTuple):
    """The training split of one corpus of a mix."""

    paths: list[Path]
    kinds: list[Rows]  # Its documents, its examples, or both.
    whole_units: list[int]  # The size of each kind before anything was held out.


class Corpus:
    """The data, tokenized and split. Nothing here depends on the sequence length, which `Splits` adds.

    Attributes:
        paths: The files that `data.path` stands for.
        files_left_out: How many other files its folders and globs have.
        revisions: The commit at which each data set of the hub was read.
        train: One entry for each corpus of a mix.
        val, test: An entry for each corpus or named set. One that has both documents and examples gives two.
        all_rows: The entries of all three splits.
        field_names: For prompts, the fields that any record has, as an ordered set.
    """

    def __init__(self, settings: DataSettings) -> None:
        settings.check()
        self.settings = settings
        # The one place where paths become local files. This downloads what is remote.
        find = partial(locate, reading=settings.records.reading, hub=settings.hub)
        if settings.score_all:
            corpora = [find(settings.paths, scoring=True)]
            val_sets: dict[str | None, list[Path]] = {None: corpora[0].all}
            val_files, found = [], {}
        else:
            found = {
                name: find(paths, scoring=True, hub=_hub_part(paths, settings))
                for name, paths in settings.val_paths.items()
            }
            val_sets = {name: files.all for name, files in found.items()}
            val_files = list(chain.from_iterable(val_sets.values()))
            groups = [[path] for path in settings.paths] if settings.mix else [settings.paths]
            corpora = [find(paths, held_out=val_files) for paths in groups]
        self.revisions = {
            name: commit for files in (*found.values(), *corpora) for name, commit in files.revisions.items()
        }
        self.files_left_out = sum(files.left_out for files in corpora)
        if val_files:
            corpora = [_without(files, val_files) for files in corpora]
        self.paths = list(chain.from_iterable(files.all for files in corpora))
        self.contents = Contents(corpora, val_files, settings)
        self.tokenizer, self.vocab_size = self.contents.tokenizer, self.contents.vocab_size

        self._cached: list[CachedTokens] = []
        self._is_split_by_hash = False
        self.field_names: dict[str, None] = {}
        self.train: list[TrainingSet] = []
        self.val: list[Rows] = []
        self.test: list[Rows] = []
        for name, paths in val_sets.items():
            self.val += self._read(paths, name)
        if not settings.score_all:
            names = _mix_names(settings.paths) if len(corpora) > 1 else [None]
            for number, files in enumerate(corpora):
                self._add_corpus(number, files, names[number])
        self.all_rows = [*chain.from_iterable(each.kinds for each in self.train), *self.val, *self.test]
        self.records_left_out = sum(cached.summary["left_out"] for cached in self._cached)
        for warning in self.remarks("warnings"):
            warnings.warn(warning, stacklevel=2)

    def remarks(self, kind: str) -> list[str]:
        """The `notes` or the `warnings` from reading the records, each once."""
        return list(dict.fromkeys(chain.from_iterable(cached.summary.get(kind, ()) for cached in self._cached)))

    def fingerprint(self, train: Sequence[Rows], pack: bool) -> str:
        """A hash of the tokens, the splits, the mix and the packing. Stored runs depend on its exact value."""
        settings, tokenizer = self.settings, self.tokenizer
        splits = [train, self.val, self.test]
        content: list[Any] = [[rows.fingerprint() for rows in split] for split in splits]
        if tokenizer and tokenizer.date:  # The tokens depend on the day, and the run must not. So hash the files.
            sizes = settings.val_fraction, settings.val_tokens, settings.test_fraction, list(map(len, splits))
            token_files = TokenStream(self.contents.token_files, self.vocab_size).fingerprint()
            content = [content_key(self.contents.sources, settings.records), token_files, sizes]
            if self._is_split_by_hash:
                content.append(settings.holdout_seed)
        shares = [weight / sum(settings.mix_weights) for weight in settings.mix_weights]
        identity = tokenizer.identity() if tokenizer else None
        options = {"pack": pack, "pairs": settings.records.pairs, "magic_prime": settings.magic_prime}
        options_in_use = [(name, value) for name, value in options.items() if value]
        return digest(content, shares, identity, *options_in_use)[:16]

    def _read(self, paths: Sequence[Path], name: str | None) -> list[Rows]:
        """All of these files: their documents, then their examples, as far as they have any."""
        documents, examples = self.contents.of_kind(paths, answers=False), self.contents.of_kind(paths, answers=True)
        is_unnamed_mix = name is None and documents and examples
        found: list[Rows] = []
        if documents:
            found.append(self._read_documents(documents, paths, "text" if is_unnamed_mix else name))
        if examples:
            found.append(self._read_examples(examples, paths, "answers" if is_unnamed_mix else name))
        return found

    def _read_documents(self, items: Sequence[Any], paths: Sequence[Path], name: str | None) -> Windows:
        files: list[TokenFile] = []
        for is_text, neighbours in groupby(items, lambda item: isinstance(item, Source)):
            if is_text:
                files.append(self._tokenize(list(neighbours), answers=False).tokens)
            else:
                files += neighbours
        unmarked = [file.path for file in files if file.document_starts is None]
        if unmarked and self.settings.pack is True:
            raise UserError(
                f"data.pack keeps documents apart, and {unmarked[0]} does not record where they end. "
                "Give the text or binidx, or turn data.pack off."
            )
        stream = TokenStream(files, self.vocab_size)
        if len(stream) < Windows.fewest_units:
            raise UserError(f"{name_files(paths)} is empty or too short to use: it gives {len(stream)} tokens.")
        return Windows(stream, name)

    def _read_examples(self, sources: Sequence[Source], paths: Sequence[Path], name: str | None) -> Examples:
        cached = self._tokenize(sources, answers=True)
        if cached.tokens.count < 2:
            notes = "".join(f"; {note}" for note in cached.summary["notes"])
            wanted = "prompt that is not empty" if self.settings.records.prompts else "example with an answer"
            raise UserError(f"{name_files(paths)} gives no {wanted}{notes}.")
        records = None
        if self.settings.records.prompts:
            self.field_names |= dict.fromkeys(cached.summary["fields"])
            records = StoredRecords(cached.array("records"), cached.array("record_ends"), sources)
        return Examples(
            stream=TokenStream([cached.tokens], self.vocab_size),
            loss_mask=cached.array("scored"),
            ends=cached.array("ends"),
            answer_starts=cached.array("answers"),
            same_record=cached.array("joined"),
            numbers=np.arange(cached.summary["documents"]),
            pairs=self.settings.records.pairs,
            records=records,
            name=name,
        )

    def _tokenize(self, sources: Sequence[Source], answers: bool) -> CachedTokens:
        assert self.tokenizer is not None
        self._cached.append(CachedTokens(sources, self.settings.records, self.tokenizer, answers))
        return self._cached[-1]

    def _add_corpus(self, number: int, files: SplitFiles, name: str | None) -> None:
        """Add one corpus of the mix to the three splits."""
        kinds, weights = self._read(files.train, name), self.settings.mix_weights
        val_tokens = int(self.settings.val_tokens * (weights[number] / sum(weights))) // len(kinds)
        training = []
        for rows in kinds:
            parts = self._split_by_hash(rows, files, val_tokens) or self._split_at_end(rows, number, files, val_tokens)
            train, val, test = parts
            if isinstance(train, Windows):  # Training batches are padded only if the data has examples too.
                train = replace(train, keeps_last=bool(self.contents.with_answers))
            training.append(train)
            if val is not None:
                self.val.append(val)
            if test is not None:
                self.test.append(test)
        self.train.append(TrainingSet(files.train, training, [rows.units for rows in kinds]))
        self.val += self._read(files.val, name)
        self.test += self._read(files.test, name)

    def _split_by_hash(self, rows: Rows, files: SplitFiles, val_tokens: int) -> Partition | None:
        """None if these files are not split in this way, or have too few different records."""
        settings, answers = self.settings, isinstance(rows, Examples)
        if not holds_out_by_hash(settings, self.contents.of_kind(files.train, answers)):
            return None
        cached = next(each for each in self._cached if each.tokens == rows.stream.files[0])
        keys = cached.array("keys").array
        record_keys = keys[rows.record_starts] if isinstance(rows, Examples) else keys
        chosen = held_out_keys(settings, files, record_keys, answers)
        if not chosen:
            return None
        if not answers:  # One long document must not take the place of a large part of the corpus.
            val_share, _ = held_out_counts(settings, files, rows.units)
            val_tokens = min(val_tokens, 2 * val_share)
        self._is_split_by_hash = True
        train, val_rows, test_rows = split_by_keys(rows, keys, chosen[0], chosen[1], val_tokens)
        if isinstance(val_rows, Windows):
            val_rows = val_rows.part(0, max(Windows.fewest_units, val_tokens))
        return train, val_rows, test_rows

    def _split_at_end(self, rows: Rows, number: int, files: SplitFiles, val_tokens: int) -> Partition:
        val, test = held_out_counts(self.settings, files, rows.units)
        if val:
            val = max(rows.fewest_units, min(val, rows.units_before(rows.units - test, val_tokens)))
        unseen = self.contents.unseen_by_bpe.get((number, isinstance(rows, Examples)))
        if unseen and self.tokenizer:  # Hold out no text that the tokenizer was trained on.
            share = min(Fraction(1), Fraction(rows.units_at_end(unseen, self.tokenizer), val + test))
            if val:
                val = max(rows.fewest_units, int(val * share))
            if test:
                test = max(rows.fewest_units, int(test * share))
        return split_at_end(rows, val, test)


def _without(files: SplitFiles, val_files: Sequence[Path]) -> SplitFiles:
    """`val_path` replaces a folder's validation files. It may also lie in the folder, or match the glob."""
    taken = {path.resolve() for path in val_files}
    train = [path for path in files.train if path.resolve() not in taken]
    if not train:
        raise UserError(f"data.path and data.val_path are both {name_files(files.train)}. Leave data.val_path out.")
    return replace(files, train=train, val=[])


def _hub_part(val_paths: Sequence[str], settings: DataSettings) -> HubChoice:
    """For a set of `data.val_path`: its own held-out split, and `data.subset` only if it is also trained on."""
    is_trained = bool(hub_repositories(val_paths) & hub_repositories(settings.paths))
    return HubChoice(settings.hub.subset if is_trained else None, None, settings.hub.revisions)


def _mix_names(paths: Sequence[str]) -> list[str | None]:
    """A name for each corpus of a mix: the last telling part of its path. Equal names get their number."""
    names = []
    for path in paths:
        name = "corpus"
        on_hub = hub_dataset(path)
        for part in PurePath(on_hub["repository"] if on_hub else short_url(path)).parts:
            stem = part.partition(".")[0]
            if stem not in ("", "/", "train", "data") and not re.search(r"[*?]", part):
                name = re.sub(r"[^\w-]+", "_", stem)
        names.append(name)
    return [name if names.count(name) == 1 else f"{name}-{number}" for number, name in enumerate(names, 1)]


def name_files(paths: Sequence[Path]) -> str:
    """Some files, for a message."""
    return f"{paths[0]} with {len(paths) - 1} more file(s)" if len(paths) > 1 else str(paths[0])
