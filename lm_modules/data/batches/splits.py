"""Lay a corpus out in rows of one sequence length, packed or not, and describe the result."""

import math
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction

import numpy as np

from ...callbacks.storage.secrets import short_url
from ...errors import UserError
from .corpus import Corpus, TrainingSet, name_files
from .rows import Examples, Rows, Windows
from .settings import RowFormat


class Splits:
    """The rows of the training, validation and test splits. They never change: another format makes new `Splits`.

    Attributes:
        train, val, test: An entry for each corpus or named set. One that has both documents and examples gives two.
        shares: For each entry of `train`, its share of the samples.
        fingerprint: Changes with the tokens, the split and the packing, and with nothing else.
        unpacked_fingerprint: The same, whatever the packing.
        truncated: How many examples, or pairs, were cut to the sequence length.
        dropped: How many were left out as too long for it.
        has_answers: Whether every example has an answer, and none is a plain document.
        tokens_per_sample: The mean number of inputs in a training sample, without padding.
    """

    def __init__(self, corpus: Corpus, row_format: RowFormat) -> None:
        self.corpus, self.settings, self.row_format = corpus, corpus.settings, row_format
        settings = self.settings
        self._unit = "pair" if settings.records.pairs else "prompt" if settings.records.prompts else "example"
        self._refuse_many_overlong()
        self.truncated = self.dropped = 0

        self.train: list[Rows] = []
        self.shares: list[Fraction] = []
        fingerprinted: list[Rows] = []  # With their overlong examples, so that the fingerprint suits any length.
        weights = [Fraction(str(weight)) for weight in settings.mix_weights]
        for training_set, weight in zip(corpus.train, weights, strict=False):
            kinds = self._training_rows(training_set)
            fingerprinted += kinds if settings.magic_prime else training_set.kinds
            self.train += kinds
            self.shares += [weight / sum(weights) * len(rows) / sum(map(len, kinds)) for rows in kinds]
        self.val, self.test = self._evaluation_rows(corpus.val), self._evaluation_rows(corpus.test)

        self.fingerprint = self.unpacked_fingerprint = corpus.fingerprint(fingerprinted, pack=False)
        if row_format.pack:
            self.fingerprint = corpus.fingerprint(fingerprinted, pack=True)
        self.has_answers = not any(rows.document_tokens for rows in corpus.all_rows)
        self.samples_per_pass = sum(map(len, self.train)) // settings.rows_per_sample
        lengths = [share * rows.input_tokens / len(rows) for share, rows in zip(self.shares, self.train, strict=True)]
        self.tokens_per_sample = round(settings.rows_per_sample * sum(lengths)) or row_format.ctx_len
        self._target_sizes: dict[str, np.ndarray] = {}

    def __getitem__(self, split: str) -> list[Rows]:
        """`train`, `val` or `test`. Without a test split, the validation split is tested."""
        return {"train": self.train, "val": self.val, "test": self.test or self.val}[split]

    # Laying out.

    def _refuse_many_overlong(self) -> None:
        """Stop if more than a few records are too long, unless `overlong` says what to do with them."""
        if self.settings.overlong or self.settings.score_documents:
            return
        lengths, ctx_len = record_lengths(self.corpus), self.row_format.ctx_len
        count = int((lengths > ctx_len).sum())
        if count == 0 or count <= min(most_dropped(len(lengths)), len(lengths) - 1):
            return
        message = f"{count:,} of {len(lengths):,} records are longer than the context of {ctx_len:,} tokens"
        if self.row_format.limited_by:
            message += f", {self.row_format.limited_by}. The longest has {lengths.max():,}. "
        else:
            message += f". The longest has {lengths.max():,}. A data.ctx_len of {lengths.max()} would hold them all. "
        raise UserError(
            message + "Set data.overlong to drop, to leave them out, or to truncate, to cut their start and their end."
        )

    def _lay_out(self, rows: Rows) -> Rows:
        """The rows in this format. It counts the examples that are dropped or truncated."""
        ctx_len, per_sample = self.row_format.ctx_len, self.settings.rows_per_sample
        rows = replace(rows, ctx_len=ctx_len)
        if isinstance(rows, Examples):
            kept = self._without_dropped(rows)
            self.dropped += (rows.units - kept.units) // per_sample
            self.truncated += int((kept.needed_lengths > ctx_len).reshape(-1, per_sample).any(1).sum())
            rows = kept
        return replace(rows, packed=self.row_format.pack)

    def _without_dropped(self, examples: Examples) -> Examples:
        """The examples that are trained on or scored. The two sides of a pair stay or go together."""
        keep = examples.needed_lengths <= examples.ctx_len
        if examples.pairs:
            keep = keep.reshape(-1, 2).all(1).repeat(2)
        if self.settings.overlong != "truncate":
            return examples.select(keep)
        if not examples.pairs or self.settings.records.reading == 1:
            return examples
        for chosen in np.flatnonzero(~keep)[::2]:  # A pair teaches nothing once the cut has taken all that differs.
            keep[chosen : chosen + 2] = not np.array_equal(examples[chosen].targets, examples[chosen + 1].targets)
        return examples.select(keep)

    def _training_rows(self, training_set: TrainingSet) -> list[Rows]:
        name = name_files(training_set.paths)
        kinds = [self._lay_out(rows) for rows in training_set.kinds]
        for rows, before, size in zip(kinds, training_set.kinds, training_set.whole_units, strict=True):
            if len(rows):
                continue
            if isinstance(rows, Windows):
                raise UserError(
                    f"{name} has {size} tokens, {rows.units} of them for training, and a context of {rows.ctx_len} "
                    f"needs {rows.ctx_len + 1}. Give more data or a smaller data.ctx_len."
                )
            if before.units:
                raise UserError(f"{name} leaves nothing to train on: {self.dropped_note}.")
            raise UserError(f"{name} has {size} example(s), all held out. Add more, or set data.val_fraction to 0.")
        if self.settings.magic_prime:
            return [self._first_windows(kinds[0], training_set.whole_units[0], self.settings.magic_prime)]
        return kinds

    def _first_windows(self, rows: Rows, tokens: int, prime: int) -> Rows:
        """RWKV-LM trains on as many windows as its magic prime says."""
        if self.corpus.contents.with_answers:
            raise UserError("data.magic_prime orders the windows of plain text, and the data has answers.")
        best = next(filter(_is_magic_prime, range(len(rows), 1, -1)), None)
        if prime == best or (0.9 * len(rows) < prime <= len(rows) and _is_magic_prime(prime)):
            return rows.part(0, prime * rows.ctx_len + 1)
        size = f"{tokens:,} tokens"
        if rows.units < tokens:
            size += f", {tokens - rows.units:,} of them held out"
        remedy = f"Use {best}." if best else "Leave it out."
        raise UserError(
            f"data.magic_prime is {prime}. It must be a prime of the form 3n + 2 within a tenth below the "
            f"{len(rows):,} training windows ({size}, context {rows.ctx_len}). {remedy}"
        )

    def _evaluation_rows(self, sets: Sequence[Rows]) -> list[Rows]:
        if self.settings.score_documents:
            return [rows.whole() for rows in sets]
        return [rows for rows in map(self._lay_out, sets) if rows.units]

    # Counting.

    def text_per_target(self, split: str, name: str | None = None) -> list[float]:
        """The bytes and the characters behind the mean target of a split, or of one named set in it. 0: unknown."""
        sets, tokenizer = self[split], self.corpus.tokenizer
        chosen = [name in (None, rows.name) for rows in sets]
        if tokenizer is None or not any(chosen):
            return [0.0, 0.0]
        if split not in self._target_sizes:
            sizes = np.array([rows.measure_targets(tokenizer, estimate=split == "train") for rows in sets])
            if split == "train":  # Training draws each corpus by its share, whatever its size.
                sizes *= (np.array(self.shares, float) / list(map(len, sets)))[:, None]
            self._target_sizes[split] = sizes
        total_bytes, total_chars, targets = self._target_sizes[split][chosen].sum(0).tolist()
        return [total_bytes / targets, total_chars / targets] if targets else [0.0, 0.0]

    def token_counts(self) -> tuple[np.ndarray, np.ndarray]:
        """How often each id is a scored target, and how often an input, in the training split or a sample of it."""
        vocab_size = self.corpus.vocab_size
        targets, inputs = np.zeros((2, vocab_size), np.int64)
        for rows in self.train:
            for tokens, is_input, is_target in rows.masked_tokens():
                targets += np.bincount(tokens[is_target], minlength=vocab_size)
                inputs += np.bincount(tokens[is_input], minlength=vocab_size)
        return targets, inputs

    # Describing.

    @property
    def dropped_note(self) -> str:
        """A line on the examples that are left out as too long. Empty if there are none."""
        if not self.dropped:
            return ""
        unit = self._unit if self.dropped == 1 else f"{self._unit}s"
        note = f"{self.dropped:,} {unit} left out as too long for the context of {self.row_format.ctx_len:,}"
        if self.row_format.limited_by:
            note += f", {self.row_format.limited_by}"
        return note

    @property
    def truncated_note(self) -> str:
        """A warning about the examples that are truncated, if there are any."""
        lengths = np.concatenate([rows.needed_lengths for rows in self.corpus.all_rows if isinstance(rows, Examples)])
        total = np.count_nonzero(lengths) // self.settings.rows_per_sample
        return (
            f"{self.truncated} of {total} {self._unit}s are truncated to a context of {self.row_format.ctx_len}. "
            f"A data.ctx_len of {lengths.max()} would hold them all."
        )

    def describe(self) -> str:
        """The data's lines in the start-up summary."""
        corpus = self.corpus
        counts = self._describe_sizes(Examples, f"{self._unit}s")
        counts += self._describe_sizes(Windows, corpus.tokenizer.name if corpus.tokenizer else "tokens")
        if corpus.contents.with_answers:
            counts.append(f"{self.truncated:,} truncated")
        if corpus.records_left_out:
            counts.append(f"{corpus.records_left_out:,} records left out (no text, answer or label)")
        lines = [
            f"{self._describe_files()}: {', '.join(counts)}; vocabulary {corpus.vocab_size:,}",
            ", ".join(f"{name} at commit {commit[:10]}" for name, commit in corpus.revisions.items()),
            "; ".join(corpus.remarks("notes")),
            self.dropped_note,
        ]
        if self.row_format.pack and self.train:
            full = self.tokens_per_sample / self.row_format.ctx_len
            lines.append(f"packed into {self.samples_per_pass:,} rows, {full:.0%} full, where no document sees another")
        names = dict.fromkeys(rows.name for rows in self.val if rows.name)
        if names:
            lines.append(f"validation sets: {', '.join(names)}")
        return "\n".join(filter(None, lines))

    def _describe_files(self) -> str:
        settings, corpus = self.settings, self.corpus
        name = short_url(settings.paths[0]).partition("#sha")[0]
        if name == "builtin":
            name = "the Python reference manual (builtin)"
        if len(settings.paths) > 1:
            name += f" and {len(settings.paths) - 1} more"
        notes = []
        if len(corpus.paths) > 1:
            notes.append(f"{len(corpus.paths):,} files")
        if corpus.files_left_out:
            notes.append(f"{corpus.files_left_out:,} other files left out")
        if settings.mix and self.train:
            notes.append("mixed " + ":".join(f"{weight:g}" for weight in settings.mix))
        return f"{name} ({', '.join(notes)})" if notes else name

    def _describe_sizes(self, kind: type, unit: str) -> list[str]:
        """As in ["90 examples for training", "10 for validation"]."""
        val_role = "for validation" if self.train else "to score"
        phrases: list[str] = []
        for role, split in ("for training", self.train), (val_role, self.val), ("for testing", self.test):
            size = sum(rows.units for rows in split if isinstance(rows, kind)) // self.settings.rows_per_sample
            if size:
                phrases.append(f"{size:,} {role}" if phrases else f"{size:,} {unit} {role}")
        return phrases


def record_lengths(corpus: Corpus) -> np.ndarray:
    """The sequence length that each record with an answer needs, which is that of its longest example."""
    found = [np.empty(0, np.int64)]
    for rows in corpus.all_rows:
        if isinstance(rows, Examples) and rows.units:
            found.append(np.maximum.reduceat(rows.needed_lengths, rows.record_starts))
    lengths = np.concatenate(found)
    return lengths[lengths > 0]


def most_dropped(records: int) -> int:
    """How many records may be left out by default: one in fifty, and of a small file one in ten, up to five."""
    return max(records // 50, min(5, math.ceil(records / 10)))


def _is_magic_prime(number: int) -> bool:
    return number % 3 == 2 and all(number % factor for factor in range(2, math.isqrt(number) + 1))
