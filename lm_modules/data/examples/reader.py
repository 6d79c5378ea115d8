"""Read a file's records as documents and as turns of text, and report which fields were used and which were not."""

import json
import re
import string
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest

from ...errors import UserError
from ..files.records import at_record
from ..files.source import Source
from ..tokenizers.builtin import PLAIN_CHAT, RWKV_CHAT
from ..tokenizers.tokenizer import ESCAPE, Tokenizer, verbatim
from .chat import Chat, ScoredEnding, Turn, escape_pattern, escaped
from .forms import PAIR, Completion, DataRecord, Example, Form, ParseOptions, single_turn
from .messages import STANDARD_KEYS, ChatExample, refuse_media_and_masks
from .names import ALIASES, folded
from .settings import DECIDING_RECORDS, RecordSettings, label_key
from .values import (
    MAX_CHARACTERS,
    MOST_NAMES,
    field_names,
    has_content,
    is_missing,
    listed,
    refuse_long,
    shown,
    size_of,
    without_nulls,
)

# The chat template renders the whole history for each answer, so these two bound the work.
MAX_MESSAGES = 2048
MAX_CHARACTERS_TIMES_ANSWERS = 1 << 29
_IDENTIFIER = re.compile(r"(id|idx|url|name|path|source)$|index|^unnamed", re.IGNORECASE)  # Keys that name a record.
_DOCUMENTS = "documents"

# Reduces the turns of one example to a list of what is needed of them. Together, a long chat's prompts are too large
# to hold, since each repeats the history.
Condense = Callable[[Iterable[Turn]], list[Any]]


class RecordText(NamedTuple):
    """What a record in a file with answers gives: a document, condensed turns, or neither if it is left out."""

    holdout_key: int = 0
    document: str = ""
    sides: tuple[list[Any], ...] = ()  # One, or the chosen and the rejected side of a pair.


class ExampleReader:
    """Reads one file after another. `notes` and `warnings` then describe all that it has read."""

    def __init__(self, settings: RecordSettings, tokenizer: Tokenizer) -> None:
        self._settings, self._tokenizer = settings, tokenizer
        self._strict = settings.reading > 1  # Reading 1 accepted more, and its runs must go on.
        self._chat = Chat(tokenizer, "training" if self._strict else "reading 1")
        self._special_tokens = escape_pattern(tokenizer.special_tokens)
        self._scored_ending: ScoredEnding = "all" if settings.pairs else "stop"
        if not settings.score_end:
            self._scored_ending = "none"
        self._text_key: str | None = None  # The field that holds the current file's documents.

        # For the report. The dicts are ordered sets.
        self._forms: dict[str, None] = {}
        self._fields_seen: dict[str, None] = {}
        self._fields_used: set[str] = set()
        self._has_chats = self._has_completions = False
        self._rejected_answers = 0

    def documents(self, source: Source) -> Iterator[tuple[int, str]]:
        """For a file without answers, each record's line and text. The text is empty where the field is null."""
        self._text_key, usual_keys = self._settings.text_key, None
        for number, raw in self._settings.raw_records(source):
            # The fast path, since a corpus may have billions of records with the same keys.
            if type(raw) is dict and raw.keys() == usual_keys and type(raw[self._text_key]) is str:
                yield number, raw[self._text_key]
                continue
            with at_record(source, number):
                form = self._form_of(raw, source)
                if form:
                    raise UserError(
                        f"{form.name} start here, after {DECIDING_RECORDS:,} documents. "
                        "Shuffle the file, or make it two files."
                    )
                text = self._document(raw)
            if self._is_always_a_document(raw, source):
                usual_keys = set(raw)
            yield number, text

    def examples(self, source: Source, condense: Condense) -> Iterator[tuple[int, RecordText]]:
        """For a file with answers, each record's line and content."""
        settings = self._settings
        as_chat = settings.as_chat or (self._strict and settings.has_chats(source))
        # In DPO, the words with which both answers start cancel out, so they may stay in the prompt.
        options = ParseOptions(as_chat, whole_answer=self._strict and not settings.pairs)
        self._text_key = settings.text_key
        for number, raw in settings.raw_records(source):
            with at_record(source, number):
                content = self._record_text(raw, source, options, condense)
            yield number, content

    def _form_of(self, raw: Any, source: Source) -> Form | None:
        if self._settings.text_key:
            return None
        record = self._settings.to_record(raw, source)
        return record.form if record else None

    def _is_always_a_document(self, raw: Any, source: Source) -> bool:
        """Whether any record with these keys is a document, whatever its values, and adds nothing to the report."""
        key = self._settings.text_key or "text"
        if type(raw) is not dict or key != self._text_key or key not in raw:
            return False
        with_messages_everywhere = dict.fromkeys(raw, [{"role": "user", "content": ""}])
        return raw.keys() <= self._fields_seen.keys() and not self._form_of(with_messages_everywhere, source)

    def _document(self, raw: Any) -> str:
        text = raw
        if type(raw) is dict:
            key = self._text_key = self._text_key or _guess_text_key(raw)
            # A first record that lacks its text must not pass another field off as the text.
            if key != "text" and not self._settings.text_key and raw.get(key) and _guess_text_key(raw) != key:
                raise UserError(f"the text is not under {key!r}, as it was before. Set data.text_key.")
            field, text = _look_up(raw, key, "data.text_key")
            self._note_fields(_DOCUMENTS, raw, {field})
        if is_missing(text):
            return ""
        if type(text) is not str:
            what = f"the field {self._text_key!r}" if self._text_key else "the record"
            raise UserError(f"{what} is {shown(text)}, not text. Mend it, or set data.text_key.")
        return text

    def _record_text(self, raw: Any, source: Source, options: ParseOptions, condense: Condense) -> RecordText:
        record, pairs = self._settings.to_record(raw, source), self._settings.pairs
        if self._settings.answer_template is not None:
            if record is None or not isinstance(raw, dict):
                raise UserError(f"the record is {shown(raw)}, not an object with fields.")
            if source.is_table:
                raw = without_nulls(raw)
            examples = self._templated_examples(record, raw)
            self._note_fields("prompts and answers", raw, record.used)
            return self._rendered(record, examples, condense)

        if record and self._strict:
            refuse_long(record.known_values())
            if record.is_incomplete_example() and (record.keys_for("chosen") or not pairs):
                return RecordText()
        if pairs and not (record and record.form is PAIR):
            raise UserError("data.pairs is set, and this record has no `chosen` and `rejected`.")
        if not (record and record.form):
            text = self._document(raw)
            return RecordText(holdout_key(text), document=text)
        refuse_media_and_masks(record)
        if not record.is_preferred():
            self._rejected_answers += 1
            return RecordText()
        examples = record.examples(options)
        if len(examples) > 1 and not pairs:
            self._rejected_answers += 1
            examples = examples[:1]
        self._note_fields(record.form.name, record.data, record.used)
        # In a prompt and a completion that are given as text, the string of a special token is that token.
        examples = [Completion(*map(verbatim, each)) if isinstance(each, Completion) else each for each in examples]
        return self._rendered(record, examples, condense)

    def _rendered(self, record: DataRecord, examples: list[Example], condense: Condense) -> RecordText:
        if self._strict:
            self._chat.check_lost_keys(record.parser.lost_keys)
        sides = tuple(condense(self._turns(example)) for example in examples)
        if not sides or not all(sides) or (self._settings.pairs and len(sides) < 2):
            return RecordText()
        return RecordText(holdout_key(examples[0]), sides=sides)

    def _turns(self, example: Example) -> Iterable[Turn]:
        skips_empty_answers = self._strict and not self._settings.pairs
        if isinstance(example, Completion):
            self._has_completions = True
            if skips_empty_answers and not example.answer:
                return []
            return [Turn(example.prompt, example.answer, add_eos=self._settings.score_end)]
        self._has_chats = True
        if self._strict:
            _refuse_long_chat(example)
        if skips_empty_answers:
            example = replace(example, answers=[i for i in example.answers if _says_something(example.messages[i])])
        return self._chat.turns(example, self._scored_ending)

    def _templated_examples(self, record: DataRecord, fields: dict[str, Any]) -> list[Example]:
        """The example that `prompt_template` and `answer_template` make, or none if the record has no answer."""
        answer = self._fill_template("answer_template", fields, record.used)
        if answer is None:
            return []
        prompt = self._fill_template("prompt_template", fields, record.used) or ""
        if self._strict:
            refuse_long([prompt, answer])
        if self._settings.as_chat:
            return [single_turn(record, prompt, answer)]
        return [Completion(prompt, answer)]

    def _fill_template(self, setting: str, fields: dict[str, Any], used: set[str]) -> str | None:
        """One of the two templates with the fields' values in it. None means that the record is to be left out."""
        is_answer = setting == "answer_template"
        words = self._settings.label_words if is_answer else None
        parts = []
        for literal, name, _, _ in string.Formatter().parse(getattr(self._settings, setting)):
            parts.append(self._marked(literal, is_from_settings=True))
            if name is None:
                continue
            field, value = _look_up(fields, name, f"data.{setting}")
            used.add(field)
            if words and label_key(value) in words:
                value = words[label_key(value)]
                if value is None:
                    return None
            elif self._strict and is_missing(value):
                if is_answer:
                    return None
                value = None  # So that NaN is refused below, like null.
            elif words:
                raise UserError(
                    f"{name} is {shown(value)}, which data.label_words lacks. "
                    "Add it with its word, or with null to leave such rows out."
                )
            if isinstance(value, int | float):
                value = json.dumps(value)
            if not isinstance(value, str):
                raise UserError(
                    f"the field {name!r} is {shown(value)}, not text or a number. Mend it, or set data.{setting}."
                )
            parts.append(self._marked(value, is_from_settings=bool(words)))
        return "".join(parts)

    def _marked(self, text: str, is_from_settings: bool) -> str:
        """Marked text, in which only what comes from the settings can hold special tokens, and no field's value."""
        if self._settings.as_chat:
            return text  # `Chat` escapes the whole message.
        return verbatim(text) if is_from_settings else escaped(text, self._special_tokens)

    def _note_fields(self, form: str, fields: dict[str, Any], used: set[str]) -> None:
        self._forms[form] = None
        self._fields_used |= used
        if len(self._fields_seen) < 100 * MOST_NAMES:
            for name, value in fields.items():
                if name not in self._fields_seen and has_content(value):
                    self._fields_seen[name] = None

    @property
    def notes(self) -> list[str]:
        """Phrases for the summary, on how the records were read."""
        notes = []
        if self._forms:
            used = [name for name in self._fields_seen if name in self._fields_used]
            unused = [name for name in self._fields_seen if name not in self._fields_used]
            notes.append(f"{' and '.join(self._forms)} from {listed(used)}")
            if unused:
                notes.append(f"unread: {listed(unused)}")
        not_rendered = self._chat.dropped | self._chat.bookkeeping
        if not_rendered:
            notes.append(f"unread by the chat template: {listed(sorted(not_rendered))}")
        if self._rejected_answers:
            notes.append(f"only preferred answers ({self._rejected_answers:,} rejected left out)")
        if self._has_chats:
            built_in = {PLAIN_CHAT: "User:/Assistant: turns", RWKV_CHAT: "RWKV's chat format"}
            origin = "data.chat_template" if self._settings.chat_template else "the tokenizer's chat template"
            date = f", dated {self._tokenizer.date}" if self._tokenizer.date else ""
            notes.append(built_in.get(self._chat.template, origin) + date)
        if self._has_completions and self._tokenizer.chat_template not in (None, PLAIN_CHAT):
            notes.append("joined as they are, without the chat template that `chat` uses (data.as_chat applies it)")
        return notes + self._eos_notes()

    def _eos_notes(self) -> list[str]:
        if not self._settings.score_end and (self._has_chats or self._has_completions):
            return ["end token not scored"]
        tokens = self._chat.stop_tokens[:1] if self._has_chats else []
        if self._has_completions or _DOCUMENTS in self._forms or not tokens:
            eos = self._tokenizer.template_tokens.get("eos_token")
            if eos is None:  # Only a tokenizer with special tokens has one that the user could name.
                return ["no end token (data.end_token names one)"] if self._tokenizer.special_tokens else []
            if (self._forms or self._settings.end_token) and eos not in tokens:
                tokens.append(eos)
        return [f"end token {listed(tokens)}"] if tokens else []

    @property
    def warnings(self) -> list[str]:
        """They are stored with the prepared tokens, so that every start repeats them."""
        warnings = []
        for name in ("prompt_template", "answer_template"):
            template = getattr(self._settings, name) or ""
            if "\\n" in template and "\n" not in template:
                warnings.append(
                    f"data.{name} holds a backslash and an n, which is no line break. For one, write $'...\\n...' in "
                    'a shell, or "...\\n..." in YAML.'
                )
        if self._chat.dropped:
            warnings.append(
                "The chat template has no place for these, so they are not trained on: "
                f"{listed(sorted(self._chat.dropped))}. data.chat_template gives another."
            )
        if self._chat.wrote_calls_as_text:
            warnings.append(
                "The chat template knows no tool calls, so they are trained on as JSON in <tool_call> tags."
            )
        if self._settings.chat_template and self._has_completions and not self._has_chats:
            warnings.append("data.chat_template is not applied to prompts and answers that are text. Set data.as_chat.")
        return warnings


def holdout_key(content: str | Example) -> int:
    """A hash of a document or an example, which decides its split. It depends on no file format or tokenizer."""
    if isinstance(content, ChatExample):
        messages = [{key: message[key] for key in STANDARD_KEYS & message.keys()} for message in content.messages]
        content = json.dumps([messages, content.answers, content.options], sort_keys=True, default=str)
    elif isinstance(content, Completion):
        content = json.dumps([text.replace(ESCAPE, "") for text in content])
    return xxh3_64_intdigest(content.encode(errors="ignore"))


def _says_something(message: dict[str, Any]) -> bool:
    return any(message.get(key) for key in ("content", "reasoning_content", "tool_calls"))


def _refuse_long_chat(chat: ChatExample) -> None:
    if len(chat.messages) > MAX_MESSAGES:
        raise UserError(f"the chat has {len(chat.messages):,} messages, and the limit is {MAX_MESSAGES:,}. Split it.")
    if len(chat.answers) * MAX_CHARACTERS > MAX_CHARACTERS_TIMES_ANSWERS:  # With fewer answers it cannot be too long.
        size = size_of([chat.messages, chat.options])
        if size * len(chat.answers) > MAX_CHARACTERS_TIMES_ANSWERS:
            raise UserError(
                f"the chat has {size:,} characters and {len(chat.answers):,} answers, and the limit on their product "
                f"is {MAX_CHARACTERS_TIMES_ANSWERS:,}. Split it."
            )


def _guess_text_key(record: dict[str, Any]) -> str:
    """The field that holds a document: `text`, or else the only string, unless that may be a name or a question."""
    if "text" in record:
        return "text"
    spellings = ALIASES.group("field", record).get("text", [])
    if len(spellings) == 1:
        return spellings[0]
    strings = [key for key, value in record.items() if isinstance(value, str)]
    if len(strings) == 1 and not _IDENTIFIER.search(strings[0]) and strings[0].lower() != "label":
        [key] = strings
        with_content = {name for name, value in record.items() if has_content(value) and not _IDENTIFIER.search(name)}
        has_lists = any(isinstance(value, list) for value in record.values())
        if with_content <= {key} or ("body" in ALIASES.group("field", [key]) and not has_lists):
            return key
    raise UserError(
        f"there is no field `text` among {field_names(record)}. Name the field in data.text_key. "
        "Or, to train on answers, set data.prompt_template and data.answer_template, "
        "with data.as_chat for a model that has a chat template. Prompts to sample from take data.prompts."
    )


def _look_up(record: dict[str, Any], name: str, setting: str) -> tuple[str, Any]:
    """The top-level key and the value of a field. A name such as `answers.text.0` reaches into objects and lists."""
    parts = name.split(".") if _spelling_in(record, name) is None else [name]
    keys: list[Any] = []
    value: Any = record
    for part in parts:
        step: int | str | None = None
        if isinstance(value, list) and part.isdecimal() and int(part) < len(value):
            step = int(part)
        elif isinstance(value, dict):
            step = _spelling_in(value, part)
        if step is None:
            raise UserError(
                f"there is no field {name!r} among {field_names(record)}. Mend the record, or set {setting}."
            )
        keys.append(step)
        value = value[step]
    return keys[0], value


def _spelling_in(record: dict[str, Any], name: str) -> str | None:
    """The name itself if it is a key, or else the only key that differs from it just in case or spacing."""
    if name in record:
        return name
    keys = [key for key in record if folded(key) == folded(name)]
    return keys[0] if len(keys) == 1 else None
