"""The forms of record that need no setting, and what each means."""

from itertools import takewhile
from os.path import commonprefix
from typing import Any, NamedTuple

from ...errors import UserError
from ..files.formats import Source
from .messages import (
    Conversation,
    Message,
    decoded,
    has_content,
    is_counted,
    read_messages,
    read_tools,
    refuse_unusable,
    shown,
)

CHAT, ALPACA, COMPLETION, PAIR = "chats", "Alpaca instructions", "prompts and completions", "preference pairs"
_CHAT_KEYS = ("messages", "conversations", "conversation")
_PAIR_KEYS = (("chosen", "rejected"), ("chosen_response", "rejected_response"))
_TEXT_OR_CHAT = ("conversation", "prompt", "completion", *_PAIR_KEYS[0], *_PAIR_KEYS[1])
_SYSTEM_KEYS = ("system", "system_prompt")
_TOOL_KEYS = ("tools", "functions")
_OF_CHATS = (*_SYSTEM_KEYS, *_TOOL_KEYS, "history")
_RESERVED = {"messages", "conversations", "chat_template", "add_generation_prompt", "continue_final_message"}


class Completion(NamedTuple):
    """A prompt and an answer that no chat template surrounds."""

    prompt: str
    answer: str


Meaning = Conversation | Completion


class Record:
    """A record that remembers which of its fields were read."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self.fields = fields
        self.read: set[str] = set()

    def find(self, *names: str) -> str | None:
        """The first of these fields that has content."""
        return next((name for name in names if has_content(self.fields.get(name))), None)

    def take(self, name: str | None) -> Any:
        if name is None or name not in self.fields:
            return None
        self.read.add(name)
        return self.fields[name]

    def text(self, name: str | None) -> str:
        if name is None:
            return ""
        if not isinstance(value := self.take(name), str | int | float):
            raise UserError(f"the field {name!r} is {shown(value)}, not text or a number. Mend the record.")
        return value if isinstance(value, str) else shown(value)


def tidied(fields: Any, source: Source) -> Any:
    """A record as JSON would hold it, without what its table adds."""
    if source.is_table:
        return {name: _without_nulls(value) for name, value in fields.items()}
    if source.format in ("csv", "tsv"):
        return fields | {name: _cell(fields[name]) for name in _TEXT_OR_CHAT if name in fields}
    return fields


def _without_nulls(value: Any) -> Any:
    """Arrow gives every nested object the keys of all the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _cell(text: str) -> Any:
    """The messages that a cell holds as JSON. Other JSON is text that a model may be meant to write."""
    first = value[0] if isinstance(value := decoded(text), list) and value else value
    is_message = isinstance(first, dict) and ({"role", "content"} <= first.keys() or {"from", "value"} <= first.keys())
    return value if is_message else text


def form_of(fields: Any) -> str | None:
    """None for a document. A table that mixes forms has every column in every row, so empty ones decide nothing."""
    if not isinstance(fields, dict):
        return None

    def has(*names: str) -> bool:
        return all(name in fields for name in names) and any(fields[name] not in (None, "") for name in names)

    if any(has(*pair) and isinstance(fields[pair[0]], str | list | dict) for pair in _PAIR_KEYS):
        return PAIR
    if has("messages") or has("conversations") or isinstance(fields.get("conversation"), list):
        return CHAT
    if has("prompt", "completion"):
        return COMPLETION
    return ALPACA if has("instruction", "output") or has("instruction", "response") else None


def is_preferred(record: Record) -> bool:
    """False for an answer that is marked as bad, as in data for KTO, or that has no weight."""
    refuse_unusable(record.fields)
    labels = [name for name in ("label", "kto_tag") if str(record.fields.get(name)).lower() in ("true", "false")]
    return False not in [is_counted(name, record.take(name)) for name in (*labels, record.find("weight")) if name]


def meanings(record: Record, form: str, as_chat: bool) -> list[Meaning]:
    """One, or for a pair the chosen and then the rejected. None for an instruction or an output that is empty."""
    if form == CHAT:
        name = record.find(*_CHAT_KEYS) or next(name for name in _CHAT_KEYS if name in record.fields)
        chat = read_messages(record.take(name), name)
        if (reply := record.find("completion")) and chat.messages and chat.messages[-1]["role"] != "assistant":
            return [_answered(record, chat.messages, record.take(reply), reply)]
        return [_in_context(record, chat)]
    if form == ALPACA:
        name = record.find("output", "response") or next(key for key in ("output", "response") if key in record.fields)
        asked, answer = _asked(record), record.text(name)
        return [_answered(record, asked, answer, name)] if asked and answer else []
    names = ["completion"] if form == COMPLETION else list(next(p for p in _PAIR_KEYS if set(p) <= set(record.fields)))
    answers = [record.take(name) if _is_chat(record.fields[name]) else record.text(name) for name in names]
    if form == PAIR and all(isinstance(a, list) and _starts_with_prompt(a) for a in answers):
        return _whole_pair(record, answers, names)
    is_chat = as_chat or record.find(*_OF_CHATS) or not all(isinstance(answer, str) for answer in answers)
    if not (is_chat or _is_chat(record.fields.get("prompt"))) and (form == COMPLETION or record.find("prompt")):
        return [Completion(record.text("prompt"), answer) for answer in answers]
    if asked := _asked(record):
        return [_answered(record, asked, answer, name) for answer, name in zip(answers, names, strict=True)]
    if is_chat:
        raise UserError(f"there is no prompt for `{names[0]}`. Put it under `prompt`, or in the messages.")
    shared = commonprefix(answers).removesuffix(" ")  # Each text holds the prompt, as in Anthropic's HH-RLHF.
    return [Completion(shared, answer[len(shared) :]) for answer in answers]


def exchange(record: Record, prompt: str, answer: str) -> Conversation:
    return _answered(record, [_said("user", prompt)], answer, "answer")


def _said(role: str, text: str) -> Message:
    return {"role": role, "content": text}


def _is_chat(value: Any) -> bool:
    return isinstance(value, list | dict)


def _starts_with_prompt(messages: list[Any]) -> bool:
    return any(message["role"] not in ("assistant", "tool") for message in read_messages(messages[:1]).messages)


def _asked(record: Record) -> list[Message]:
    """The messages before an answer that has a field of its own."""
    if name := record.find("prompt") if _is_chat(record.fields.get("prompt")) else record.find(*_CHAT_KEYS):
        return read_messages(record.take(name), name).messages
    if "instruction" in record.fields and record.find("instruction", "input"):
        parts = record.text(record.find("instruction")), record.text(record.find("input", "context"))
        return [_said("user", "\n\n".join(filter(None, parts)))]
    name = record.find("prompt", "question", "input")
    return [_said("user", record.text(name))] if name else []


def _answered(record: Record, asked: list[Message], answer: Any, name: str) -> Conversation:
    """Only the answer is scored, and no earlier one."""
    answer = _said("assistant", answer) if isinstance(answer, str) else answer
    reply = read_messages([answer] if isinstance(answer, dict) else answer, name)
    if asked and asked[-1]["role"] == "assistant" and name.startswith(("chosen", "rejected")):
        asked = asked[:-1]  # The chat with its preferred answer, for trainers that know no pairs.
    return _in_context(record, Conversation(asked + reply.messages, [len(asked) + i for i in reply.answers]))


def _whole_pair(record: Record, answers: list[Any], names: list[str]) -> list[Meaning]:
    """Two whole conversations. Their prompt is the messages that they share."""
    chats = [read_messages(answer, name) for answer, name in zip(answers, names, strict=True)]
    pairs = zip(chats[0].messages[:-1], chats[1].messages[:-1], strict=False)
    shared = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
    return [_in_context(record, Conversation(c.messages, [i for i in c.answers if i >= shared])) for c in chats]


def _in_context(record: Record, chat: Conversation) -> Conversation:
    """With what the record holds beside its messages: a system prompt, earlier turns, tools and options."""
    first, messages = [], chat.messages
    if system := record.text(name := record.find(*_SYSTEM_KEYS)):
        if not (messages and messages[0]["role"] == "system"):
            first.append(_said("system", system))
        elif messages[0]["content"] != system:
            raise UserError(f"`{name}` and the first message are different system prompts. Keep one.")
    if history := decoded(record.take(record.find("history"))):
        if not (isinstance(history, list) and all(map(_is_exchange, history))):
            raise UserError(f"`history` must be a list of [question, answer], and is {shown(history)}.")
        first += [_said(*said) for turn in history for said in zip(("user", "assistant"), turn, strict=True)]
    options = decoded(record.take(record.find("chat_template_kwargs"))) or {}
    if not isinstance(options, dict) or _RESERVED & options.keys():
        raise UserError(f"`chat_template_kwargs` must be an object without {', '.join(sorted(_RESERVED))}.")
    if (name := record.find(*_TOOL_KEYS)) and (tools := read_tools(record.take(name), name)):
        options = options | {"tools": tools}
    if documents := decoded(record.take(record.find("documents"))):
        options = options | {"documents": documents}
    return Conversation(first + messages, [len(first) + i for i in chat.answers], options)


def _is_exchange(turn: Any) -> bool:
    return isinstance(turn, list) and len(turn) == 2 and all(isinstance(text, str) for text in turn)
