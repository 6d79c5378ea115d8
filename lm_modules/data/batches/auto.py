"""Choose the settings that are given as `auto`: the sequence length, the packing, and the passes of a fine-tune.

All of these are pure functions. Their caller keeps the result, and hands a `RowFormat` to `TokenData.set_row_format`.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from .corpus import Corpus
from .rows import Examples, best_fit
from .settings import DEFAULT_CTX_LEN, LengthLimit, RowFormat
from .splits import Splits, most_dropped, record_lengths

PASSES = 3
MOST_TEXT_TOKENS = 20_000_000  # Of plain text, which has no natural end as a set of examples has.
_FEWEST_UPDATES = 40  # A tiny file takes more passes, since a few updates teach nothing.

_ALWAYS_HELD = 512  # Tokens. An example this short is no outlier, however short the others are.
_OUTLIER_FACTOR = 4  # An outlier is over this many times as long as all but a few of the other examples.
_FEWEST_WINDOWS, _SHORTEST_WINDOW = 64, 32  # A short text gets short windows, so that batches differ.

_LONGEST_PACKED_ROW = 1024  # Tokens. Short examples are packed into rows of up to this length,
_UPDATES_IN_A_PASS = 1000  # as long as a pass still has this many updates.
_BATCH_OVERHEAD = 128  # What a batch costs apart from its tokens, counted in tokens.
_LEAST_SAVING = 0.1  # Of the time, for packing to be worth it.


@dataclass(frozen=True)
class TrainingStep:
    """What decides whether packing is safe, and whether it saves time. `samples_per_step` counts all ranks."""

    model: Any
    micro_bsz: int
    samples_per_step: int
    device_type: str

    @property
    def allows_packing(self) -> bool:
        """A model with a loss of its own may not keep the examples of a row apart."""
        network = getattr(self.model, "network", None)
        return getattr(network, "separates_documents", False) and self.model.reports_likelihood

    def cost(self, rows: int, length: int) -> float:
        """The work for so many rows of this length, in no particular unit."""
        tokens = rows * (length + _BATCH_OVERHEAD / self.micro_bsz)
        if self.device_type == "cpu":  # It attends to each example apart. Others compute the masked scores too.
            return tokens
        return tokens * self.model.flops_per_token(length)


def model_limit(model: Any) -> LengthLimit | None:
    """The positions that one of our models has, or was trained for. None for any other module."""
    positions = getattr(model, "context_window", None)
    return LengthLimit(positions, "the model's limit") if positions else None


def choose_row_format(
    corpus: Corpus,
    *,
    limit: LengthLimit | None = None,
    stored: Mapping[str, Any] | None = None,
    step: TrainingStep | None = None,
) -> RowFormat:
    """Resolve `ctx_len` and `pack`. A setting that is not `auto` stays as it is.

    Args:
        corpus: The data, with its settings.
        limit: A limit on `ctx_len: auto` beside that of the settings, such as the memory's. The tighter one counts.
        stored: The values that the run chose when it began, on whatever machine. They are kept.
        step: How the data will be trained on. Without it, `pack: auto` does not pack.
    """
    settings, stored = corpus.settings, stored or {}
    limits = [settings.limit]
    if settings.ctx_len == "auto":
        limits.append(limit)
    limit = min(filter(None, limits), key=lambda each: each.tokens, default=None)
    longest = limit.tokens if limit else math.inf

    may_lengthen = False  # Whether packed rows may be longer than the examples need.
    if settings.hold_every_example:
        shortest = DEFAULT_CTX_LEN if settings.ctx_len == "auto" else settings.ctx_len
        ctx_len = max(shortest, int(min(record_lengths(corpus).max(initial=0), longest)))
    elif settings.ctx_len != "auto":
        ctx_len = settings.ctx_len
    elif "ctx_len" in stored:
        ctx_len = stored["ctx_len"]
    else:
        ctx_len = int(min(max(_length_for_examples(corpus), _length_for_text(corpus)), longest))
        may_lengthen = True

    if settings.pack != "auto":
        return RowFormat(ctx_len, settings.pack, limit)
    if "pack" in stored:
        return RowFormat(ctx_len, stored["pack"], limit)
    unpacked = RowFormat(ctx_len, False, limit)
    if step is None or not step.allows_packing or not corpus.train:
        return unpacked
    # Packing would change the loss of plain text, and prompts and the sides of a pair need a row each.
    records = settings.records
    if records.pairs or records.prompts or not all(isinstance(rows, Examples) for rows in corpus.all_rows):
        return unpacked
    return _packed_if_faster(Splits(corpus, unpacked), step, may_lengthen)


def _length_for_examples(corpus: Corpus) -> int:
    """A multiple of 64 that holds every example but the outliers. 0 if there are no examples."""
    lengths = np.sort(record_lengths(corpus))
    if not len(lengths):
        return 0
    usual = lengths[max(0, len(lengths) - 1 - most_dropped(len(lengths)))]
    longest = lengths[lengths <= max(_ALWAYS_HELD, _OUTLIER_FACTOR * usual)].max()
    return math.ceil(longest / 64) * 64


def _length_for_text(corpus: Corpus) -> int:
    """The length of a window. 0 if there is no plain text."""
    tokens = sum(rows.document_tokens for rows in corpus.all_rows)
    if not tokens:
        return 0
    window = DEFAULT_CTX_LEN
    while window > _SHORTEST_WINDOW and tokens < _FEWEST_WINDOWS * window:
        window //= 2
    return window


def _packed_if_faster(splits: Splits, step: TrainingStep, may_lengthen: bool) -> RowFormat:
    """The format of these unpacked examples, or a packed one if that saves time."""
    unpacked = splits.row_format
    lengths = np.sort(np.concatenate([rows.span_lengths for rows in splits.train if isinstance(rows, Examples)]))
    row_length = unpacked.ctx_len
    if may_lengthen and splits.has_answers:
        wanted = int(lengths.sum()) // (_UPDATES_IN_A_PASS * step.samples_per_step) // 64 * 64
        if unpacked.limit:
            wanted = min(wanted, unpacked.limit.tokens)
        row_length = max(row_length, min(wanted, _LONGEST_PACKED_ROW))

    packed_rows = int(best_fit(lengths, row_length).max()) + 1
    if PASSES * packed_rows < _FEWEST_UPDATES * step.samples_per_step:  # The run would only take more passes.
        return unpacked
    # A batch is padded to the longest of its examples. These are the chances that each length is that one.
    chances = np.diff(np.linspace(0, 1, len(lengths) + 1) ** step.micro_bsz)
    padded_length = round(chances @ lengths)
    if step.cost(packed_rows, row_length) > (1 - _LEAST_SAVING) * step.cost(len(lengths), padded_length):
        return unpacked
    return RowFormat(row_length, True, unpacked.limit)


def choose_passes(splits: Splits, samples_per_step: int) -> float:
    """The length of a fine-tune, in passes. In a mix, the corpus that is repeated most often sets it."""
    mix = list(zip(splits.train, splits.shares, strict=True))
    rows_per_sample = splits.settings.rows_per_sample
    samples = float(min(PASSES * (len(rows) // rows_per_sample) / share for rows, share in mix))
    text_share = sum(float(share) * rows.document_tokens / rows.tokens for rows, share in mix)
    if text_share:
        samples = min(samples, MOST_TEXT_TOKENS / (text_share * splits.tokens_per_sample))
    return max(samples, _FEWEST_UPDATES * samples_per_step) / splits.samples_per_pass
