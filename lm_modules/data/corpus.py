"""From settings to the rows of each split. Nothing here needs torch or Lightning."""

import math
import warnings
from collections.abc import Sequence
from fractions import Fraction
from itertools import groupby
from pathlib import Path

import numpy as np

from ..errors import UserError
from .cache import digest
from .contents import Contents
from .formats import Source
from .locate import Files, locate
from .preparation import prepare_cached
from .rows import Examples, Rows, Windows
from .settings import Settings
from .stream import Stream
from .vocabulary import Pretrained


class Corpus:
    """The opened data. `train`, `val` and `test` have an entry for each corpus that contributes to them.

    With `whole`, all of `path` is the validation split, and nothing is trained on.
    """

    def __init__(self, settings: Settings, pretrained: Pretrained | None = None, whole: bool = False) -> None:
        settings.check()
        self.settings, self.left_out = settings, 0
        mixed = settings.mix and not whole
        groups = [locate([name]) for name in settings.paths] if mixed else [locate(settings.paths)]
        held_out = [] if whole else locate(settings.val_paths).all
        self.files_left_out = sum(group.left_out for group in groups)
        if held_out:
            groups = [_without(group, held_out) for group in groups]
        self.paths = [path for group in groups for path in group.all]
        self._contents = Contents.of(self.paths + held_out, settings, pretrained)
        self.tokenizer, self.has_answers = self._contents.vocabulary.tokenizer, self._contents.has_answers
        self.vocab_size = self._contents.vocabulary.size(self._contents.token_files)

        self.train: list[Rows] = []
        self.val: list[Rows] = [self._rows(files) for files in [groups[0].all if whole else held_out] if files]
        self.test: list[Rows] = []
        for group, weight in zip([] if whole else groups, settings.weights, strict=False):
            self._divide(group, weight / sum(settings.weights), bool(held_out))
        splits = [[rows.fingerprint() for rows in split] for split in (self.train, self.val, self.test)]
        shares = [weight / sum(settings.weights) for weight in settings.weights]
        self.fingerprint = digest(splits, shares, self.tokenizer and self.tokenizer.record())[:16]
        self.truncated = self._report_truncated()
        lengths = [share * rows.mean_length for share, rows in zip(shares, self.train, strict=False)]
        self.tokens_per_sample = round(sum(lengths)) or settings.ctx_len
        self._text_per_target: dict[str, list[float]] = {}

    def split(self, name: str) -> list[Rows]:
        return {"train": self.train, "val": self.val, "test": self.test or self.val}[name]

    def text_per_target(self, name: str) -> list[float]:
        """The bytes and characters of text behind a split's average target. Zero where that is unknown."""
        if not (self.tokenizer and (corpora := self.split(name))):
            return [0.0, 0.0]
        if name not in self._text_per_target:
            totals = np.array([[*rows.measure(self.tokenizer), rows.targets] for rows in corpora])
            if name == "train":  # Training draws rows by weight.
                totals *= (np.array(self.settings.weights) / [len(rows) for rows in corpora])[:, None]
            self._text_per_target[name] = (totals[:, :2].sum(0) / totals[:, 2].sum()).tolist()
        return self._text_per_target[name]

    def _rows(self, paths: Sequence[Path]) -> Rows:
        """All of these files as rows to be scored."""
        files, ctx_len = [], self.settings.ctx_len
        items = [item for path in paths for item in self._contents.items[path]]
        for is_text, run in groupby(items, lambda item: isinstance(item, Source)):
            if not is_text:
                files += list(run)
                continue
            assert self.tokenizer is not None
            prepared = prepare_cached(list(run), self.settings.fields, self.tokenizer, self.has_answers)  # type: ignore[arg-type]
            files.append(prepared.tokens)
            self.left_out += prepared.summary["left_out"]
        stream = Stream(files, self.vocab_size)  # type: ignore[arg-type]
        if len(stream) < 2:
            what = "no example with an answer" if self.has_answers else f"{len(stream)} tokens"
            raise UserError(f"{_name(paths)} is empty or too short to use: it gives {what}.")
        if not self.has_answers:
            return Windows(stream, ctx_len, training=False)
        arrays = prepared.array("scored", "?"), prepared.array("ends", "<i8"), prepared.array("answers", "<i8")
        return Examples(stream, *arrays, range(prepared.summary["documents"]), ctx_len)

    def _divide(self, files: Files, share: float, has_val_path: bool) -> None:
        """Training comes first in the corpus, then validation, then the test."""
        settings, rows = self.settings, self._rows(files.train)
        size = rows.units
        test = 0 if files.test else math.ceil(size * Fraction(str(settings.test_fraction)))
        val = 0 if files.val or has_val_path else math.ceil(size * Fraction(str(settings.val_fraction)))
        if val:
            val = max(rows.fewest, min(val, rows.units_before(size - test, int(settings.val_tokens * share))))
        test = test and max(rows.fewest, test)
        train = rows.part(0, max(0, size - val - test), training=True)
        if not len(train):
            raise UserError(self._too_short(files.train, size, train.units))
        self.train.append(train)
        for split, own, start, count in (
            (self.val, files.val, train.units, val),
            (self.test, files.test, size - test, test),
        ):
            if own or count:
                split.append(self._rows(own) if own else rows.part(start, start + count, training=False))

    def _too_short(self, paths: Sequence[Path], size: int, train: int) -> str:
        if self.has_answers:
            return f"{_name(paths)} has {size} example(s), all held out. Add more, or set data.val_fraction to 0."
        ctx_len = self.settings.ctx_len
        return (
            f"{_name(paths)} has {size} tokens, {train} of them for training, and a context of {ctx_len} needs "
            f"{ctx_len + 1}. Give more data or a smaller data.ctx_len."
        )

    def _report_truncated(self) -> int:
        lengths = [rows.lengths for rows in self.train + self.val + self.test if isinstance(rows, Examples)]
        count = sum(int((part > self.settings.ctx_len).sum()) for part in lengths)
        if count:
            warnings.warn(
                f"{count} of {sum(map(len, lengths))} examples are truncated to a context of {self.settings.ctx_len}. "
                f"A data.ctx_len of {max(part.max() for part in lengths)} would hold them all.",
                stacklevel=2,
            )
        return count


def _without(files: Files, held_out: Sequence[Path]) -> Files:
    """`val_path` replaces a folder's validation files, and may lie in the folder or match the glob itself."""
    taken = {path.resolve() for path in held_out}
    if not (train := [path for path in files.train if path.resolve() not in taken]):
        raise UserError(f"data.path and data.val_path are both {_name(files.train)}. Leave data.val_path out.")
    return Files(train, [], files.test)


def _name(paths: Sequence[Path]) -> str:
    return str(paths[0]) + (f" with {len(paths) - 1} more file(s)" if len(paths) > 1 else "")
