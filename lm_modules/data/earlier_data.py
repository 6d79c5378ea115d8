"""Resume a checkpoint whose data was read, split or truncated by other rules than today's defaults."""

from dataclasses import replace
from typing import Any

from ..errors import UserError
from .batches.auto import choose_row_format
from .batches.corpus import Corpus
from .batches.settings import DataSettings, RowFormat
from .batches.splits import Splits

# The defaults up to version 0.2, whose checkpoints do not record them. A run that began then keeps them.
EARLIER_DATA_DEFAULTS = {"reading": 1, "holdout": "end", "overlong": "truncate"}


def rules_of(settings: DataSettings) -> dict[str, Any]:
    """The data settings whose defaults have changed between releases. A checkpoint records them."""
    return {"reading": settings.records.reading, "holdout": settings.holdout, "overlong": settings.overlong}


def reopen_as_saved(settings: DataSettings, row_format: RowFormat | None, state: dict[str, Any]) -> Corpus | None:
    """The data under the rules in a checkpoint's `state`, in place of those that are left at their defaults.

    None if that changes no rule, or does not give the data that the checkpoint was trained on.
    """
    rules, defaults = rules_of(settings), rules_of(DataSettings([]))
    for name, earlier_default in EARLIER_DATA_DEFAULTS.items():
        if rules[name] == defaults[name]:
            rules[name] = state.get(name, earlier_default)
    if rules == rules_of(settings) or "fingerprint" not in state:
        return None
    records = replace(settings.records, reading=rules["reading"])
    try:
        corpus = Corpus(replace(settings, records=records, holdout=rules["holdout"], overlong=rules["overlong"]))
        splits = Splits(corpus, row_format or choose_row_format(corpus))
    except UserError:  # Data that those rules cannot read is not the checkpoint's.
        return None
    return corpus if splits.fingerprint == state["fingerprint"] else None


def changed_reading_note(corpus: Corpus) -> str:
    """Why a run that version 0.1 began on these files may meet other tokens now. Empty if it cannot."""
    formats = {source.format for source in corpus.contents.sources}
    has_records = bool(formats - {"text"})
    adds_bos = bool(formats and corpus.tokenizer and corpus.tokenizer.start_ids)
    if not (has_records or adds_bos):
        return ""
    return (
        "If the files are unchanged, the cause is that this release reads such files more exactly than the one "
        "that began the run (chats, start and end tokens, CSV, Arrow), so its place in the data is lost. "
        "Go on from its weights with --weights RUN --run_dir NEW, or finish it with that release."
    )
