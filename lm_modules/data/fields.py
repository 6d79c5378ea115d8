"""What a record means: a document, or an example whose answers are scored."""

import json
import re
import string
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from ..errors import UserError
from .chat import Chat, Segment
from .formats import Source
from .records import place, read_records

_CHAT_KEYS = ("messages", "conversations")  # The second is ShareGPT's.
_NAMING = re.compile(r"(id|url|name|path|source|label)$", re.IGNORECASE)


@dataclass(frozen=True)
class Fields:
    """The settings that pick text out of records."""

    text_key: str | None = None
    prompt_template: str | None = None
    answer_template: str | None = None
    label_words: dict[str, str | None] | None = None

    def check(self) -> None:
        if (self.prompt_template is None) != (self.answer_template is None):
            raise UserError("data.prompt_template and data.answer_template go together. Set both.")
        if self.label_words and not self.answer_template:
            raise UserError("data.label_words maps the fields of data.answer_template. Set the two templates too.")
        if self.text_key and self.answer_template:
            raise UserError("Set data.text_key, for documents, or the two templates, for answers. Not both.")
        for name in ("prompt_template", "answer_template"):
            try:
                parts = list(string.Formatter().parse(getattr(self, name) or ""))
            except ValueError as error:
                raise UserError(f"data.{name}: {error}. Write a field as {{name}} and a brace as {{{{.") from None
            if any(field == "" or spec or conversion for _, field, spec, conversion in parts):
                raise UserError(f"data.{name}: write a field as {{name}} and a literal brace as {{{{ or }}}}.")

    def has_answers(self, source: Source) -> bool:
        """Whether this file holds examples, going by the settings and its first record."""
        if source.format == "text":
            if self.answer_template or self.text_key:
                setting = "text_key" if self.text_key else "answer_template"
                raise UserError(f"data.{setting} needs JSON Lines or Parquet, and {source} is plain text.")
            return False
        if self.answer_template is not None or self.text_key:
            return not self.text_key
        _, record = next(read_records(source), (0, None))
        keys = set(record) if isinstance(record, dict) else set()
        return not keys.isdisjoint(_CHAT_KEYS) or {"prompt", "completion"} <= keys

    def documents(self, source: Source, advance: Callable[[int], Any] | None) -> Iterator[tuple[int, str]]:
        """Each record's line and text, which is empty where the field is null."""
        key = self.text_key
        for number, record in read_records(source, advance):
            try:
                if type(record) is dict:
                    key = key or _text_key(record)
                    # A first record that lacks its text must not pass another field off as the text.
                    if key != "text" and not self.text_key and record.get(key) and _text_key(record) != key:
                        raise UserError(f"the text is not under {key!r}, as it was before. Set data.text_key.")
                    record = record[key] if key in record else _lookup(record, key, "data.text_key")
                if record is not None and type(record) is not str:
                    what = f"the field {key!r}" if key else "the record"
                    raise UserError(f"{what} is {_shown(record)}, not text. Mend it, or set data.text_key.")
            except UserError as error:
                raise UserError(f"{place(source, number)}: {error}") from None
            yield number, record or ""

    def examples(
        self, source: Source, advance: Callable[[int], Any] | None, chat: Chat
    ) -> Iterator[tuple[int, list[Segment]]]:
        """Each record's line and segments. It has none if its label is to be left out, or if it has no answer."""
        for number, record in read_records(source, advance):
            try:
                segments = self._segments(record, chat)
            except UserError as error:
                raise UserError(f"{place(source, number)}: {error}") from None
            yield number, segments

    def _segments(self, record: Any, chat: Chat) -> list[Segment]:
        if not isinstance(record, dict):
            raise UserError(f"the record is {_shown(record)}, not an object with fields.")
        if self.answer_template is None and (key := next((key for key in _CHAT_KEYS if key in record), None)):
            return chat.segments(record[key])
        if self.answer_template is None and isinstance(record.get("prompt"), list):
            if not isinstance(record.get("completion"), list):
                raise UserError("`prompt` is a list of messages, so `completion` must be one too.")
            return chat.segments(record["prompt"] + record["completion"], len(record["prompt"]))
        answer = _fill(self.answer_template or "{completion}", record, "data.answer_template", self.label_words)
        if answer is None:
            return []
        template = "{prompt}" if self.prompt_template is None else self.prompt_template
        return [Segment(_fill(template, record, "data.prompt_template") or "", False), Segment(answer, True, True)]


def _text_key(record: dict[str, Any]) -> str:
    named = [key for key in record if key.strip().lower() == "text"]
    strings = [key for key, value in record.items() if isinstance(value, str)]
    if "text" in record:
        return "text"
    if len(named) == 1:
        return named[0]
    # The only string is the text, unless it just names a record whose content has another form.
    if len(strings) == 1 and not _NAMING.search(strings[0]) and list not in map(type, record.values()):
        return strings[0]
    raise UserError(
        f"there is no field `text` among {_names(record)}. Name the field in data.text_key, "
        "or set data.prompt_template and data.answer_template to train on answers."
    )


def _lookup(record: dict[str, Any], name: str, setting: str) -> Any:
    """A field, or with dots a field of a field or an element of a list."""
    value: Any = record
    for part in [name] if name in record else name.split("."):
        if isinstance(value, list) and part.isdecimal() and int(part) < len(value):
            value = value[int(part)]
        elif isinstance(value, dict) and part in value:
            value = value[part]
        else:
            raise UserError(f"there is no field {name!r} among {_names(record)}. Mend the record, or set {setting}.")
    return value


def _fill(
    template: str, record: dict[str, Any], setting: str, words: dict[str, str | None] | None = None
) -> str | None:
    parts = []
    for literal, name, _, _ in string.Formatter().parse(template):
        parts.append(literal)
        if name is None:
            continue
        value = _lookup(record, name, setting)
        if words:
            if label_key(value) not in words:
                raise UserError(
                    f"{name} is {_shown(value)}, which data.label_words lacks. "
                    "Add it with its word, or with null to leave such rows out."
                )
            if (value := words[label_key(value)]) is None:
                return None
        if not isinstance(value, str | int | float):
            raise UserError(f"the field {name!r} is {_shown(value)}, not text or a number. Mend it, or set {setting}.")
        parts.append(value if isinstance(value, str) else json.dumps(value))
    return "".join(parts)


def label_key(value: Any) -> str:
    """One spelling for 1, 1.0 and "1", since a config's keys become strings in JSON."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if isinstance(value, str) else json.dumps(value, default=str)


def _names(record: dict[str, Any]) -> str:
    return (
        ", ".join(ascii(key[:40]) if not key.isprintable() else repr(key[:40]) for key in list(record)[:12]) or "none"
    )


def _shown(value: Any) -> str:
    text = json.dumps(value, default=str)
    return text if len(text) <= 40 else text[:40] + "..."
