"""Read records as prompts to sample from. Each keeps its fields, for a reward function."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...errors import UserError
from ..files.records import at_record, place
from ..files.source import Source
from ..files.stream import TokenFile
from ..tokenizers.tokenizer import Tokenizer, verbatim
from .chat import unescaped
from .forms import DataRecord, ParseOptions, prompt_of, refuse_unasked_choices, single_turn
from .messages import ChatExample
from .reader import ExampleReader, holdout_key
from .settings import RecordSettings
from .values import listed, refuse_long, shown, without_nulls

MAX_FIELDS = 1000  # Different names, over all records.


class PromptText(NamedTuple):
    holdout_key: int
    marked: str  # What the model reads.
    content: str | list[dict[str, Any]]  # The text or the messages, as a reward function gets them.
    fields: dict[str, Any]

    def stored(self, source: int, line: int) -> bytes:
        """The record and its place as JSON. What that has no type for, such as a table's decimals, becomes text."""
        return json.dumps([self.content, self.fields, source, line], default=str).encode()


@dataclass(frozen=True)
class StoredRecords:
    """The records behind prepared prompts.

    Attributes:
        content: Each one's `PromptText.stored`, one after another.
        ends: For each, where it ends.
        sources: The files that they came from.
    """

    content: TokenFile
    ends: TokenFile
    sources: Sequence[Source]

    def read(self, number: int) -> tuple[Any, dict[str, Any], str]:
        """A record's prompt, its fields and its place."""
        start = int(self.ends.read_range(number - 1, number)[0]) if number else 0
        stop = int(self.ends.read_range(number, number + 1)[0])
        content, fields, source, line = json.loads(self.content.read_range(start, stop).tobytes())
        return content, fields, place(self.sources[source], line)


class PromptReader(ExampleReader):
    """A record's prompt is what would precede its last answer in training, and the answer may be missing.

    Attributes:
        field_names: Those of all records so far, as an ordered set.
    """

    def __init__(self, settings: RecordSettings, tokenizer: Tokenizer) -> None:
        super().__init__(settings, tokenizer)
        self.field_names: dict[str, None] = {}
        self._keys: dict[int, int] = {}  # From a prompt's hash to the holdout key of its first record.

    def prompts(self, source: Source) -> Iterator[tuple[int, PromptText | None]]:
        """Each record's line and prompt. The prompt is None if it is empty."""
        as_chat = self._settings.has_chats(source)
        for number, raw in self._settings.raw_records(source):
            with at_record(source, number):
                prompt = self._read({"prompt": raw} if isinstance(raw, str) else raw, source, as_chat)
            yield number, prompt

    def _read(self, raw: Any, source: Source, as_chat: bool) -> PromptText | None:
        record = self._settings.to_record(raw, source)
        if record is None:
            raise UserError(f"the record is {shown(raw)}, which holds no prompt.")
        refuse_long(record.data)
        fields = {name: value for name, value in record.data.items() if name != "prompt"}
        if self._settings.text_key or self._settings.prompt_template is not None:
            prompt = self._from_named_fields(record, without_nulls(raw) if source.is_table else raw, fields)
        elif record.is_blank_prompt():
            return None
        else:
            refuse_unasked_choices(record)
            prompt = prompt_of(record, as_chat)
            prompt = verbatim(prompt) if isinstance(prompt, str) else prompt
        if not (prompt if isinstance(prompt, str) else prompt.messages):
            return None

        self.field_names |= dict.fromkeys(fields)
        if len(self.field_names) > MAX_FIELDS:
            raise UserError(f"the records have more than {MAX_FIELDS:,} different fields, which is the limit.")
        key = self._holdout_key(record, prompt, as_chat)
        if isinstance(prompt, str):
            self._has_completions = True
            return PromptText(key, prompt, unescaped(prompt, self._tokenizer), fields)
        self._has_chats = True
        self._chat.check_lost_keys(record.parser.lost_keys)
        return PromptText(key, self._chat.marked_prompt(prompt.messages, dict(prompt.options)), prompt.messages, fields)

    def _from_named_fields(self, record: DataRecord, raw: dict[str, Any], fields: dict[str, Any]) -> str | ChatExample:
        """The prompt that `text_key` or `prompt_template` gives. `answer_template` adds the field `answer`."""
        if self._settings.text_key:
            self._text_key = self._settings.text_key
            text = self._marked(self._document(raw), is_from_settings=True)
        else:
            text = self._fill_template("prompt_template", raw, record.used) or ""
        if self._settings.answer_template is not None:
            answer = self._fill_template("answer_template", raw, record.used)
            if answer is None:
                return ""
            fields["answer"] = unescaped(answer, self._tokenizer)
        if not (text and self._settings.as_chat):
            return text
        chat = single_turn(record, text, "")
        return ChatExample(chat.messages[:-1], [], chat.options)

    def _holdout_key(self, record: DataRecord, prompt: str | ChatExample, as_chat: bool) -> int:
        """Equal prompts share the key that SFT gives the first, so SFT on the same file has not seen those held out."""
        key = holdout_key(prompt)
        if key not in self._keys:
            self._keys[key] = key
            with suppress(UserError):  # An answer that is no text serves a reward function all the same.
                for example in record.examples(ParseOptions(as_chat))[:1]:
                    self._keys[key] = holdout_key(example)
        return self._keys[key]

    @property
    def notes(self) -> list[str]:
        self._forms.clear()
        fields = [f"fields {listed(list(self.field_names))}"] if self.field_names else []
        return fields + super().notes
