"""`data.reading: 1`: records as version 0.2 read them, for the runs that began then.

Such a run resumes only on the very same tokens, so this keeps that version's faults too. The few other differences
are where the code tests `reading`.
"""

import json
from typing import Any

from ..files.source import Source
from .forms import ALPACA, CHAT, COMPLETION, PAIR, DataRecord, Form
from .names import NAMES, Aliases
from .values import first_item, has_content, is_missing, without_nulls

_KNOWN_NAMES = {
    "field": "text messages conversations conversation prompt completion instruction question input context output "
    "response chosen rejected chosen_response rejected_response system system_prompt tools functions history "
    "documents chat_template_kwargs label kto_tag weight",
    "message": "role from content value refusal reasoning_content thinking reasoning tool_calls function_call weight "
    "train training loss",
    "part": "type text content value input_text output_text refusal thinking reasoning reasoning_content",
    "call": "function name arguments parameters id",
    "any": "image images audio audios video videos train_detail train_details loss_scale loss_mask mask",
}
_PAIR_FIELDS = ("chosen", "rejected")
_OTHER_PAIR_FIELDS = ("chosen_response", "rejected_response")


def _known_aliases() -> Aliases:
    """Today's table with only the names that version 0.2 knew, in their exact spelling."""
    table: dict[str, dict[str, tuple[str, ...]]] = {kind: {} for kind in NAMES}
    for kind, meanings in NAMES.items():
        known = _KNOWN_NAMES.get(kind, "").split()
        for meaning, names in meanings.items():
            table[kind][meaning] = tuple(name for name in names if name in known)
    return Aliases(table, fold=str)


_ALIASES = _known_aliases()


def to_record(raw: dict[str, Any], source: Source) -> DataRecord:
    """The record with its fields rearranged, so that today's parsers give what version 0.2 gave."""
    fields = without_nulls(raw) if source.is_table else dict(raw)
    if source.is_csv:
        for name in fields.keys() & {"conversation", "prompt", "completion", *_PAIR_FIELDS, *_OTHER_PAIR_FIELDS}:
            fields[name] = _messages_in_cell(fields[name])
    form = _form_of(fields)
    for name, value in fields.items():
        if value is not None and is_missing(value):
            fields[name] = "NaN"
    if form is not ALPACA:
        _drop(fields, "output", "response")
    if form in (ALPACA, PAIR):
        _drop(fields, "completion")
    if form is PAIR:
        unread = _OTHER_PAIR_FIELDS if fields.keys() >= set(_PAIR_FIELDS) else _PAIR_FIELDS
        _drop(fields, *unread)
    _keep_one_question(fields, form)
    if form and "conversation" in fields:
        fields["conversation"] = _parse_json(fields["conversation"])
    record = DataRecord(fields, _ALIASES)
    record.form = form
    return record


def _form_of(fields: dict[str, Any]) -> Form | None:
    def has(*names: str) -> bool:
        return all(name in fields for name in names) and any(fields[name] not in (None, "") for name in names)

    for chosen, rejected in (_PAIR_FIELDS, _OTHER_PAIR_FIELDS):
        if has(chosen, rejected) and isinstance(fields[chosen], str | list | dict):
            return PAIR
    if has("messages") or has("conversations") or isinstance(fields.get("conversation"), list):
        return CHAT
    if has("prompt", "completion"):
        return COMPLETION
    if has("instruction", "output") or has("instruction", "response"):
        return ALPACA
    return None


def _keep_one_question(fields: dict[str, Any], form: Form | None) -> None:
    has_question = any(has_content(fields.get(name)) for name in ("instruction", "question", "input"))
    if has_content(fields.get("instruction")):
        _drop(fields, "question")
    elif "instruction" in fields and has_content(fields.get("input")):
        fields["instruction"] = fields["input"]
        _drop(fields, "input", "context", "question")
    elif has_content(fields.get("question")):
        _drop(fields, "context", "input")
    else:
        _drop(fields, "context")
    if has_question or fields.get("prompt") not in ([], {}):
        return
    if form is PAIR:
        _drop(fields, "prompt")
    if form is COMPLETION and isinstance(fields["completion"], str):  # The whole text was taken for the prompt.
        fields["prompt"] = fields["completion"].removesuffix(" ")
        fields["completion"] = fields["completion"].removeprefix(fields["prompt"])


def _drop(fields: dict[str, Any], *names: str) -> None:
    for name in names:
        fields.pop(name, None)


def _parse_json(text: Any) -> Any:
    try:
        return json.loads(text, strict=False)
    except (TypeError, ValueError, RecursionError):
        return text


def _messages_in_cell(text: str) -> Any:
    value = _parse_json(text)
    first = first_item(value)
    if isinstance(first, dict) and (first.keys() >= {"role", "content"} or first.keys() >= {"from", "value"}):
        return value
    return text
