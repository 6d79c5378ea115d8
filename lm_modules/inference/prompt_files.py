"""A file of prompts, in the forms that training reads, or as one prompt a line."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..data.examples.forms import ALPACA, COMPLETION, Completion, Record, form_of, meanings, tidied
from ..data.examples.messages import TOO_DEEP, field_names, refuse_unusable, shown
from ..data.files.formats import Source, recognise
from ..data.files.records import place, read_records
from ..errors import UserError
from .text import TextDraft, Writer


def read_prompts(name: str, writer: Writer) -> tuple[list[dict[str, Any]], list[TextDraft]]:
    """Each record, and a draft of what follows its prompt. A record's own `completion` becomes its `reference`."""
    path = Path(name).expanduser()
    if not path.is_file():
        raise UserError(f"There is no file {name}." if not path.exists() else f"{name} must be an ordinary file.")
    records, drafts = [], []
    try:
        for source, number, record in _records(path):
            try:
                record = {"prompt": record} if isinstance(record, str) else record
                drafts.append(_begin(tidied(record, source), writer))
                if "completion" in record and "reference" in record:
                    raise UserError("its own `completion` would be lost, since `reference` is taken. Rename either.")
            except UserError as error:
                raise UserError(f"{place(source, number)}: {error}") from None
            except RecursionError:
                raise UserError(f"{place(source, number)}: {TOO_DEEP}") from None
            records.append({"reference" if key == "completion" else key: value for key, value in record.items()})
    except UserError as error:  # The readers' advice names settings that only training has.
        raise UserError(re.sub(r"(?<=\.) [A-Z][^.]* data\.\w.*", "", str(error))) from None
    if not records:
        raise UserError(f"{name} holds no prompts.")
    return records, drafts


def _records(path: Path) -> Iterator[tuple[Source, int, Any]]:
    for source in recognise(path, "auto", None, False):
        if not isinstance(source, Source):
            raise UserError(f"{path} holds tokens, not prompts.")
        if source.format == "text":
            lines = enumerate("".join(source.text()).split("\n"), 1)
            yield from ((source, number, line) for number, line in lines if line.strip())
        else:
            yield from ((source, number, record) for number, record in read_records(source))


def _begin(record: Any, writer: Writer) -> TextDraft:
    """The prompt is what would precede the record's last answer in training."""
    if not isinstance(record, dict):
        raise UserError(f"the record is {shown(record)}, which holds no prompt.")
    refuse_unusable(record)
    if not (form := form_of(record)):
        if not (names := [name for name in ("prompt", "instruction", "text") if name in record]):
            found = field_names(record)
            raise UserError(f"there is no `prompt`, `messages`, `instruction` or `text` among its fields, {found}.")
        if (name := Record(record).find(*names) or names[0]) == "text":
            return writer.begin(Record(record).text("text"))
        form = COMPLETION if name == "prompt" else ALPACA
    stand_in = {COMPLETION: {"completion": record.get("completion") or "any"}, ALPACA: {"output": "any"}}.get(form, {})
    if not (sides := meanings(Record(record | stand_in), form, False)):
        raise UserError("its `instruction` is empty.")
    meaning = sides[0]
    if isinstance(meaning, Completion):
        return writer.begin(meaning.prompt)
    answered = bool(meaning.messages) and meaning.messages[-1]["role"] == "assistant"
    return writer.begin(meaning.messages[:-1] if answered else meaning.messages, meaning.options)
