"""The settings that say how records are read, and what they decide about a file and about the tokenizer."""

import datetime
import json
import os
import re
import string
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

from ...errors import UserError
from ..files.cache import CacheEntry, content_hash, digest
from ..files.records import NumberedRecords, read_records, text_lines
from ..files.source import Source, decode_text
from ..tokenizers import open_tokenizer, read_json
from ..tokenizers.tokenizer import Tokenizer, named_template
from . import reading_1
from .chat import Chat
from .forms import DataRecord, ParseOptions, prompt_of
from .messages import ChatExample, is_message
from .names import ALIASES, Aliases
from .values import first_item, has_content, refuse_long, unstringified, without_nulls

DECIDING_RECORDS = 1000  # So many records at the start of a file decide whether it holds answers.
_PRINTED_MESSAGES = re.compile(r"\[?\{(?='.*(role|from)': ').*'(content|value)': ", re.DOTALL)  # By Python's `repr`.


@dataclass(frozen=True)
class RecordSettings:
    """`TokenData` documents each setting. Their names and values are part of stored cache keys."""

    text_key: str | None = None
    prompt_template: str | None = None
    answer_template: str | None = None
    label_words: dict[str, str | None] | None = None
    chat_template: str | None = None
    end_token: str | None = None
    pairs: bool = False
    score_end: bool = True
    as_chat: bool = False
    ignore_keys: tuple[str, ...] = ()
    prompts: bool = False
    reading: int = 2  # The version of the rules. It rises when the same records would give other tokens.

    def check(self) -> None:
        if self.reading not in (1, 2):
            raise UserError(f"data.reading is {self.reading}. Leave it out, or give 1 for a run that began with it.")
        if self.prompts and (self.pairs or not self.score_end or self.reading == 1):
            raise UserError("data.prompts reads no answers. Leave data.pairs, data.score_end and data.reading out.")
        needs_no_answer = self.prompts and self.answer_template is None
        if (self.prompt_template is None) != (self.answer_template is None) and not needs_no_answer:
            raise UserError("data.prompt_template and data.answer_template go together. Set both.")
        if self.label_words and not self.answer_template:
            raise UserError("data.label_words maps the fields of data.answer_template. Set the two templates too.")
        if self.text_key and (self.answer_template or self.prompt_template):
            raise UserError("Set data.text_key, for documents, or the two templates, for answers. Not both.")
        if self.pairs and self._names_the_fields:
            raise UserError("data.pairs reads `chosen` and `rejected`. Leave data.text_key and the two templates out.")
        for name in ("prompt_template", "answer_template"):
            try:
                parts = list(string.Formatter().parse(getattr(self, name) or ""))
            except ValueError as error:
                raise UserError(f"data.{name}: {error}. Write a field as {{name}} and a brace as {{{{.") from None
            if any(field == "" or spec or conversion for _, field, spec, conversion in parts):
                raise UserError(f"data.{name}: write a field as {{name}} and a literal brace as {{{{ or }}}}.")

    @property
    def _names_the_fields(self) -> bool:
        """Whether the user says which fields to read, so that no form is looked for."""
        return bool(self.text_key) or self.prompt_template is not None

    def raw_records(self, source: Source) -> NumberedRecords:
        """Each record as the file has it, with its line or row. A JSON array of messages is one record.

        Where plain text is read as prompts, each line that is not blank is one.
        """
        if self.prompts and source.format == "text":
            return ((number, line) for number, line in enumerate(text_lines(source), 1) if line.strip())
        finds_chats = self.reading > 1 and not self._names_the_fields
        return read_records(source, is_message if finds_chats else None, keeps_dates=self.prompts)

    def to_record(self, raw: Any, source: Source) -> DataRecord | None:
        """A raw record with its fields in the usual shape, or None if it has no fields, as a string has none."""
        if self.reading > 1 and isinstance(raw, list) and is_message(first_item(raw)):
            return DataRecord({"messages": raw}, _aliases(self.ignore_keys))
        if not isinstance(raw, dict):
            return None
        if self.reading == 1:
            return reading_1.to_record(raw, source)
        return DataRecord(_normalised(raw, source), _aliases(self.ignore_keys))

    def has_answers(self, source: Source) -> bool:
        """Whether a file holds examples with answers and not only documents, by the settings and its first records."""
        if source.format == "text":
            for setting in ("text_key", "answer_template", "prompt_template", "pairs"):
                if getattr(self, setting):
                    raise UserError(f"data.{setting} needs records, such as JSON Lines, and {source} is plain text.")
        if self.prompts or source.format == "text":
            return self.prompts  # Prompts are stored as examples are.
        if self._names_the_fields or self.pairs:
            return not self.text_key
        records = (self.to_record(raw, source) for _, raw in islice(self.raw_records(source), DECIDING_RECORDS))
        return any(record and record.form for record in records)

    def has_chats(self, source: Source) -> bool:
        """Whether any example of a file is a chat. Its other examples are then made chats too."""
        if self.as_chat or self._names_the_fields or source.format == "text":
            return self.as_chat
        verdicts = (self._is_chat(raw, source) for _, raw in self.raw_records(source))
        if any(islice(verdicts, DECIDING_RECORDS)):
            return True
        next_verdict = next(verdicts, None) if self.reading > 1 else None
        if next_verdict is None:
            return False
        # The rest of a long file is searched only once.
        key = digest(content_hash(source.path), source.member, source.format, source.encoding, self.ignore_keys)
        kind = "prompt-forms" if self.prompts else "forms"
        return CacheEntry(kind, key, lambda _: {"chats": next_verdict or any(verdicts)}).summary["chats"]

    def _is_chat(self, raw: Any, source: Source) -> bool:
        record = self.to_record(raw, source)
        if not (record and (record.form or self.prompts)):
            return False
        with suppress(UserError, RecursionError):  # Tokenizing reports a bad record, with its line.
            if self.reading > 1:
                refuse_long(record.known_values())
            if self.prompts:
                return isinstance(prompt_of(record), ChatExample)
            return any(isinstance(example, ChatExample) for example in record.examples(ParseOptions(as_chat=False)))
        return False

    def configure_tokenizer(
        self, tokenizer: Tokenizer, with_answers: Sequence[Source], date: str | None = None
    ) -> Tokenizer:
        """The tokenizer with this run's chat template, EOS and stop tokens, so that checkpoints and exports have them.

        Args:
            with_answers: The files that hold answers.
            date: The day that a resumed run gave to a chat template that asks for the date.
        """
        tokenizer = self.with_chat_template(tokenizer, self.end_token)
        if not with_answers and (self.as_chat or not self.score_end):
            setting = "as_chat" if self.as_chat else "score_end"
            raise UserError(f"data.{setting} concerns answers, and the data holds only documents. Leave it out.")
        if not any(map(self.has_chats, with_answers)):
            return tokenizer
        chat = Chat(tokenizer)
        if "strftime_now" in chat.template + (tokenizer.tool_template or ""):
            tokenizer = tokenizer.with_chat(date=date or tokenizer.date or _day_first_read(with_answers, chat.template))
        if not tokenizer.chat_template:
            tokenizer = tokenizer.with_chat(template=chat.template)
        if chat.stop_tokens and chat.stop_ids != [tokenizer.eos_id]:
            tokenizer = tokenizer.with_chat(stops=chat.stop_tokens)
        return tokenizer

    def with_chat_template(self, tokenizer: Tokenizer, end_token: str | None) -> Tokenizer:
        """The tokenizer with the template that `chat_template` is or names, and any template for tools beside that."""
        template, tool_template = self.chat_template or None, None
        if template and not _is_jinja(template):
            template, tool_template = _templates_named(template)
            if not template or not _is_jinja(template):
                raise UserError(f"data.chat_template is {self.chat_template}, which holds no Jinja template.")
        tokenizer = tokenizer.with_chat(template=template, tool_template=tool_template, end_token=end_token)
        return tokenizer.without_tool_template() if self.reading == 1 else tokenizer


def label_key(value: Any) -> str:
    """One spelling for 1, 1.0 and "1" as a key of `label_words`, since a config's keys become strings in JSON."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if isinstance(value, str) else json.dumps(value, default=str)


@cache
def _aliases(ignored: tuple[str, ...]) -> Aliases:
    return Aliases(ignored=ignored)


def _normalised(raw: dict[str, Any], source: Source) -> dict[str, Any]:
    """A record's fields with the messages in its strings parsed, and without what its file format has added."""
    fields = without_nulls(raw) if source.is_table else dict(raw)
    groups = ALIASES.group("field", fields)
    for meaning in ("dialogue", "prompt", "completion", "chosen", "rejected"):
        for key in groups.get(meaning, ()):
            fields[key] = _text_or_messages(fields[key], source.is_csv)
    for key in groups.get("messages", ()):
        fields[key] = unstringified(fields[key]) or fields[key]
    if source.is_csv:
        for key in groups.get("system", ()):
            fields[key] = _system_prompt_in_cell(fields[key])
    for key in groups.get("question", ()):  # OpenAI's pairs have their messages and tools under `input`.
        inner = fields[key]
        if "chosen" in groups:
            inner = unstringified(inner)
        if isinstance(inner, dict) and "messages" in ALIASES.group("field", inner):
            return inner | {name: value for name, value in fields.items() if name != key and has_content(value)}
    return fields


def _text_or_messages(text: Any, is_csv: bool) -> Any:
    """The messages that a string holds as Python prints them, or in CSV as JSON. Other JSON may be meant as text."""
    if not isinstance(text, str):
        return text
    is_printed = _PRINTED_MESSAGES.match(text)
    if not (is_printed or is_csv):
        return text
    value = unstringified(text)
    if is_message(first_item(value)):
        return value
    if is_printed and isinstance(value, str):
        return [text]  # The print is broken. As a list, it is refused with its line when the messages are parsed.
    return text


def _system_prompt_in_cell(text: Any) -> Any:
    """The message or the list of parts that a CSV cell holds, or else its text."""
    value = unstringified(text)
    is_parts = isinstance(value, list) and isinstance(first_item(value), dict) and "text" in value[0]
    return value if is_parts or is_message(value) else text


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


def _templates_named(name: str) -> tuple[str | None, str | None]:
    """The chat template and the one for tools in a Jinja file, a `tokenizer_config.json`, or any tokenizer."""
    path, lower_name = Path(os.path.expanduser(name)), name.lower()
    if os.path.isfile(path) and not lower_name.endswith((".json", ".model")):
        return decode_text(path.read_bytes(), name), None
    if os.path.isfile(path) and lower_name.endswith(".json"):
        config = read_json(path)
        if named_template(config):
            return named_template(config), named_template(config, "tool_use")
    if lower_name.endswith((".jinja", ".j2")):
        raise UserError(f"data.chat_template is {name}, and there is no such file.")
    try:
        tokenizer = open_tokenizer(name)
    except UserError as error:
        raise UserError(f"data.chat_template is no Jinja template, and names none. {error}") from None
    return tokenizer.chat_template, tokenizer.tool_template


def _day_first_read(sources: Sequence[Source], template: str) -> str:
    """The day on which these chats were first read. It is cached, so that tomorrow's start finds today's tokens."""
    key = digest([content_hash(source.path) for source in sources], template)
    return CacheEntry("dates", key, lambda _: {"date": datetime.date.today().isoformat()}).summary["date"]
