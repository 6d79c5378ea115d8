"""The names that data sets and APIs use for the same thing, and dicts in which a key is found by its meaning."""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any

from .values import has_content

AliasTable = Mapping[str, Mapping[str, tuple[str, ...]]]

# Kind of object -> meaning -> names. If an object has several names with one meaning, the first in this list counts.
# docs/records.md explains each row, and a test holds the two together.
NAMES: AliasTable = {
    "field": {
        "text": ("text",),
        "body": ("content", "contents", "body", "document", "raw_content"),
        "messages": ("messages", "conversations"),
        "dialogue": ("conversation", "contents", "dialogue"),
        "prompt": ("prompt",),
        "completion": ("completion",),
        "instruction": ("instruction",),
        "question": ("question", "query", "problem", "input", "input_text", "message_1", "article"),
        "context": ("input", "context", "question", "article", "passage"),
        "answer": ("output", "response", "solution", "answer", "generation", "output_text", "message_2", "summary"),
        "chosen": (
            *("chosen", "chosen_response", "chosen_messages", "chosen_conversations"),
            *("preferred_output", "preferred_completion"),
        ),
        "rejected": (
            *("rejected", "rejected_response", "rejected_messages", "rejected_conversations"),
            *("non_preferred_output", "non_preferred_completion"),
        ),
        "candidates": ("completions",),
        "system": ("system", "system_prompt", "system_instruction", "system_message"),
        "tools": ("tools", "functions", "tool_config"),
        "history": ("history",),
        "documents": ("documents",),
        "options": ("chat_template_kwargs",),
        "label": ("label", "kto_tag"),
        "weight": ("weight", "loss_weight"),
        "choices": ("choices", "options"),
    },
    "message": {
        "role": ("role", "from"),
        "content": ("content", "value", "parts", "text", "refusal"),
        "reasoning": ("reasoning_content", "thinking", "reasoning"),
        "calls": ("tool_calls", "tool_call", "function_call"),
        "name": ("name",),
        "tool_call_id": ("tool_call_id", "tool_use_id", "call_id"),
        "weight": ("weight",),
        "train": ("train", "training", "loss", "loss_weight"),
        "masked": ("masked",),
        "is call": ("ipython",),
        "ends turn": ("eot",),
        "candidates": ("candidates",),
    },
    "role": {
        "system": ("system",),
        "developer": ("developer",),
        "user": ("user", "human", "prompter"),
        "assistant": ("assistant", "gpt", "model", "ai", "chatbot"),
        "call": ("function_call", "tool_call"),
        "tool": ("tool", "observation", "function", "function_response", "tool_response", "ipython"),
    },
    "part": {
        "type": ("type",),
        "text": ("text", "content", "value", "input_text", "output_text", "refusal"),
        "reasoning": ("thinking", "reasoning", "reasoning_content", "reasoning_text"),
        "is reasoning": ("thought",),
        "call": ("tool_use", "tool_call", "function_call"),
        "result": ("tool_result", "function_response"),
        "json": ("json",),
        "cache": ("cache_point",),
    },
    "call": {
        "function": ("function",),
        "name": ("name",),
        "arguments": ("arguments", "parameters", "args", "input"),
        "id": ("id", "tool_use_id", "call_id", "tool_call_id"),
    },
    "result": {
        "content": ("content", "response", "output", "result"),
        "name": ("name",),
        "tool_call_id": ("tool_use_id", "tool_call_id", "call_id", "id"),
        "is_error": ("is_error",),
        "status": ("status",),
    },
    "tool": {
        "group": ("tools", "function_declarations", "tool_spec"),
        "name": ("name",),
        "description": ("description",),
        "parameters": ("parameters", "input_schema", "parameters_json_schema"),
    },
    "candidate": {
        "answer": ("completion",),
        "score": ("score", "preference_label"),
    },
    "any": {
        "media": ("image", "images", "audio", "audios", "video", "videos"),
        "mask": ("train_detail", "train_details", "loss_scale", "loss_mask", "mask", "segments"),
        "bookkeeping": (
            *("id", "type", "index", "timestamp", "created_at", "model", "language", "finish_reason", "stop_reason"),
            *("signature", "thought_signature", "cache_control", "cache_point"),
        ),
    },
}


def folded(name: str) -> str:
    """One spelling for `system_prompt`, `systemPrompt` and ` System Prompt`."""
    return re.sub(r"[\s_\-\ufeff]+", "", name).casefold()


class Aliases:
    """Looks up the meaning of names in a table like `NAMES`.

    Args:
        ignored: `data.ignore_keys`. These keys count as absent, wherever they stand.
        fold: Maps all the spellings of a name to one.
    """

    def __init__(
        self, table: AliasTable = NAMES, ignored: Iterable[str] = (), fold: Callable[[str], str] = folded
    ) -> None:
        self._fold = fold
        self._ignored = {folded(name) for name in ignored}
        self._table: dict[str, dict[str, list[str]]] = {}
        for kind, meanings in table.items():
            self._table[kind] = {meaning: list(map(fold, names)) for meaning, names in meanings.items()}
        # A file has only a few different sets of keys, and each is looked up for every object.
        self._cached_group = lru_cache(maxsize=4096)(self._group)

    def group(self, kind: str, keys: Iterable[str]) -> dict[str, list[str]]:
        """The keys of an object of this kind by their meaning, in the table's order. Unknown keys are left out."""
        return self._cached_group(kind, tuple(keys))

    def _group(self, kind: str, keys: Iterable[str]) -> dict[str, list[str]]:
        spellings: dict[str, list[str]] = {}
        for key in keys:
            spellings.setdefault(self._fold(key), []).append(key)
        groups: dict[str, list[str]] = {}
        for meaning, names in self._table[kind].items():
            for name in names:
                if name in spellings:
                    groups.setdefault(meaning, []).extend(spellings[name])
        return groups

    def meaning_of(self, kind: str, name: str) -> str | None:
        return next(iter(self.group(kind, [name])), None)

    def ignores(self, kind: str, meaning: str) -> bool:
        """Whether any name with this meaning is ignored."""
        return not self._ignored.isdisjoint(self._table[kind][meaning])

    def without_ignored(self, data: dict[str, Any]) -> dict[str, Any]:
        if not self._ignored:
            return data
        return {key: value for key, value in data.items() if folded(key) not in self._ignored}


ALIASES = Aliases()  # The whole table, with no key ignored.


class AliasedDict:
    """A record, a message or another JSON object whose keys are looked up by meaning, such as "answer" for `Output`.

    It tracks which keys were used, so that the others can be reported or refused.
    """

    def __init__(self, data: dict[str, Any], kind: str, aliases: Aliases) -> None:
        self.data = aliases.without_ignored(data)
        self.aliases = aliases
        self.used: set[str] = set()
        self.by_meaning = aliases.group(kind, self.data)

    def keys_for(self, *meanings: str) -> list[str]:
        """All the keys with these meanings, empty or not."""
        keys: list[str] = []
        for meaning in meanings:
            keys += self.by_meaning.get(meaning, ())
        return keys

    def filled_keys(self, *meanings: str) -> list[str]:
        """All the keys with these meanings that have content."""
        return [key for key in self.keys_for(*meanings) if has_content(self.data[key])]

    def find(self, *meanings: str) -> str | None:
        """The first key with one of these meanings that has content."""
        for meaning in meanings:
            for key in self.by_meaning.get(meaning, ()):
                if has_content(self.data[key]):
                    return key
        return None

    def peek(self, *meanings: str) -> Any:
        """The first value with one of these meanings that has content, else an empty one, else None."""
        keys = self.filled_keys(*meanings) or self.keys_for(*meanings)
        return self.data[keys[0]] if keys else None

    def take(self, *meanings: str) -> Any:
        """Like `peek`, and mark as used the key with that value, and any alias that repeats it."""
        value = self.peek(*meanings)
        for key in self.keys_for(*meanings):
            if self.data[key] is value or self.data[key] == value:  # NaN is not equal to itself.
                self.used.add(key)
        return value

    def unused(self) -> dict[str, Any]:
        """The items that have content and were not used."""
        return {key: value for key, value in self.data.items() if key not in self.used and has_content(value)}
