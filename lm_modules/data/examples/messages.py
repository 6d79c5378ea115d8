"""Convert the messages and tools of OpenAI, Anthropic, Gemini, ShareGPT and others to what chat templates expect."""

from dataclasses import dataclass, field
from typing import Any

from ...errors import UserError
from .names import ALIASES, AliasedDict, Aliases
from .values import as_json, has_content, shown, unstringified

Message = dict[str, Any]

STANDARD_KEYS = {"role", "content", "reasoning_content", "tool_calls"}
_PLAIN_KEYS = {"role", "content"}
_FLAG_VALUES = {"true": True, "false": False, "1": True, "0": False, "1.0": True, "0.0": False}
_EMPTY: tuple[Any, ...] = (None, "", [], {})
_PART_KINDS = ("text", "reasoning", "call", "result", "json", "cache")
_NEEDS_TEXT = "each message needs text under `role` and under `content`."


@dataclass
class ChatExample:
    messages: list[Message]
    answers: list[int]  # The indices of the messages that the loss counts.
    options: dict[str, Any] = field(default_factory=dict)  # The chat template's other variables, such as `tools`.


@dataclass
class _Content:
    """A message's content, sorted by kind. The APIs give it as a list of typed parts."""

    text: str = ""
    reasoning: str = ""
    calls: list[Any] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)

    @property
    def is_only_text(self) -> bool:
        return not (self.reasoning or self.calls or self.results)


class MessageParser:
    """Parses the messages of one record.

    A message keeps its unknown keys, since the chat template may read them. No template can read the unknown keys of
    a part or a tool call, so those are gathered in `lost_keys`.
    """

    def __init__(self, aliases: Aliases = ALIASES) -> None:
        self.aliases = aliases
        self.lost_keys: set[str] = set()

    def parse(self, raw: Any, name: str = "messages") -> ChatExample:
        """Each assistant's message is an answer, unless a flag such as `weight: 0` masks it. `name` is for errors."""
        raw = unstringified(raw)
        if not isinstance(raw, list):
            raise UserError(f"`{name}` must be a list of objects with `role` and `content`.")
        messages, answers = [], []
        for item in raw:
            if not isinstance(item, dict):
                raise UserError(f"each of `{name}` must be an object with `role` and `content`.")
            flags = {}
            if item.keys() == _PLAIN_KEYS and item["role"] in ("user", "assistant") and type(item["content"]) is str:
                messages.append({"role": item["role"], "content": item["content"]})  # The fast path, for nearly all.
            else:
                message = AliasedDict(item, "message", self.aliases)
                refuse_media_and_masks(message)
                flags = _take_loss_flags(message)
                messages += self._convert(message)
            role = messages[-1]["role"]
            if role == "assistant" and all(flags.values()):
                answers.append(len(messages) - 1)
            for key, is_scored in flags.items():
                # A `weight` of 1 is only the default, and some files give it to every message.
                if is_scored and role != "assistant" and key not in message.keys_for("weight"):
                    raise UserError(f"`{key}` asks to score a {role} message. Only the assistant's are scored.")
        return ChatExample(messages, answers)

    def system_text(self, content: Any) -> str:
        """The text of a system prompt that is given as a list of parts, or as a message."""
        if isinstance(content, dict):
            message = AliasedDict(content, "message", self.aliases)
            message.take("role")
            content = _take_agreed(message, "content")
            self.lost_keys.update(message.unused())
        parsed = self._parse_content(content, "system")
        if not parsed.is_only_text or not isinstance(content, str | list):
            raise UserError(f"the system prompt is {shown(content)}, not text.")
        return parsed.text

    def _convert(self, message: AliasedDict) -> list[Message]:
        """One standard message. If its parts hold tool results, each of those becomes a tool's message before it."""
        role, content = self._role_and_content(message)
        if (content.calls or content.reasoning) and role != "assistant":
            what = "tool calls" if content.calls else "reasoning"
            raise UserError(f"a {role} message has {what}, which only an answer can.")
        if _take_flag(message, "ends turn") is False and not (content.calls or role == "tool"):
            raise UserError("`eot` is false, and the chat template ends each message. Join it to the next one.")

        converted = {"role": role, "content": content.text} | _other_keys(message)
        if content.reasoning and not self.aliases.ignores("message", "reasoning"):
            converted["reasoning_content"] = content.reasoning
        if content.calls:
            converted["tool_calls"] = [self._parse_call(call) for call in content.calls]
        if not content.results:
            return [converted]
        if not (content.text or content.calls or content.reasoning):
            self.lost_keys.update(message.unused())
            return content.results
        if role == "assistant":
            raise UserError("an answer holds a tool's result. Give the result a message of its own.")
        return [*content.results, converted]

    def _role_and_content(self, message: AliasedDict) -> tuple[str, _Content]:
        """Reasoning and calls may stand among the parts, under keys of their own, or in place of the text."""
        role, raw = _take_role(message), _take_agreed(message, "content")
        reasoning, calls = _take_agreed(message, "reasoning"), _take_agreed(message, "calls")
        if _take_flag(message, "is call") and role == "assistant":
            role, raw = "call", self._parse_content(raw, role).text
        if role == "call":
            if has_content(raw):
                self.lost_keys.update(message.filled_keys("calls"))
                calls = raw
            role, raw = "assistant", None
        content = self._parse_content(raw, role)
        if reasoning and has_content(reasoning):
            if not isinstance(reasoning, str):
                raise UserError(f"a message's reasoning is {shown(reasoning)}, not text.")
            if content.reasoning not in ("", reasoning):
                self.lost_keys.add("thinking")
            content.reasoning = reasoning
        if not (isinstance(raw, str | list) or content.text or content.reasoning or has_content(calls)):
            raise UserError(_NEEDS_TEXT)
        calls = unstringified(calls)
        if calls and has_content(calls):
            content.calls += calls if isinstance(calls, list) else [calls]
        return role, content

    def _parse_content(self, raw: Any, role: str) -> _Content:
        content = _Content()
        if isinstance(raw, str):
            content.text = raw
        elif isinstance(raw, list) and all(map(self._is_part, raw)):
            for part in raw:
                self._add_part(AliasedDict(part, "part", self.aliases), content)
        elif role == "tool" and raw is not None:
            content.text = as_json(raw)
        elif has_content(raw):
            raise UserError(f"a message's content is {shown(raw)}. It needs text, or a list of parts.")
        return content

    def _is_part(self, item: Any) -> bool:
        """Whether an item of a list is a part of a message, and not just data that a tool returned."""
        if not isinstance(item, dict):
            return False
        part = AliasedDict(item, "part", self.aliases)
        if part.keys_for("type") or "text" in self.aliases.group("field", item):
            return True
        if any(isinstance(part.peek(kind), dict) for kind in ("reasoning", "call", "result")):
            return True
        return len(item) == 1 and bool(part.keys_for("json", "cache"))

    def _add_part(self, part: AliasedDict, content: _Content) -> None:
        """A part names its kind under `type`, or has its value under the name of its kind."""
        refuse_media_and_masks(part)
        type_name = part.take("type")
        if has_content(type_name):
            kind = self.aliases.meaning_of("part", str(type_name))
        else:
            kind = next((kind for kind in _PART_KINDS if part.find(kind)), "text")
        if _take_flag(part, "is reasoning") and kind == "text":
            kind = "reasoning"

        if kind == "call":
            content.calls.append(unstringified(_take_payload(part, "call", "text")))
        elif kind == "result":
            content.results.append(self._parse_result(_take_payload(part, "result")))
        elif kind == "json":
            content.text += as_json(part.take("json"))
        elif kind == "text" and isinstance(part.peek("text"), str):
            content.text += part.take("text")
        elif kind == "reasoning" and self.aliases.ignores("message", "reasoning"):
            return
        elif kind == "reasoning":
            content.reasoning += self._parse_reasoning(part)
        elif kind != "cache":
            raise UserError(f"a message has a part of type {shown(type_name)}. Only parts with text can be trained on.")
        self.lost_keys.update(part.unused())

    def _parse_reasoning(self, part: AliasedDict) -> str:
        value = part.take("reasoning", "text")
        if isinstance(value, dict):  # Bedrock wraps it twice.
            inner = AliasedDict(value, "part", self.aliases)
            value = self._parse_reasoning(inner)
            self.lost_keys.update(inner.unused())
        if not isinstance(value, str):
            raise UserError(f"a message's reasoning is {shown(part.data)}, not text.")
        return value

    def _parse_result(self, raw: Any) -> Message:
        if not isinstance(raw, dict):
            raise UserError(f"a tool's result is {shown(raw)}, not an object.")
        result = AliasedDict(raw, "result", self.aliases)
        content = self._parse_content(result.take("content"), "tool")
        if not content.is_only_text:
            raise UserError(f"a tool's result is {shown(raw)}, which is neither text nor data.")
        message = {"role": "tool", "content": content.text}
        for meaning in ("tool_call_id", "name", "is_error", "status"):
            value = result.take(meaning)
            if has_content(value) and value is not False and value != "success":
                message[meaning] = value
        self.lost_keys.update(result.unused())
        return message

    def _parse_call(self, raw: Any) -> dict[str, Any]:
        """A tool call as OpenAI writes it, but with its arguments as an object and not as a string of JSON."""
        call = AliasedDict(raw if isinstance(raw, dict) else {}, "call", self.aliases)
        function, converted = call, {"type": "function"}
        if isinstance(call.peek("function"), dict):
            function = AliasedDict(call.take("function"), "call", self.aliases)
            # A template may print the whole call, so its keys keep their order.
            renamed = dict.fromkeys(call.keys_for("function"), "function") | dict.fromkeys(call.keys_for("id"), "id")
            converted |= {renamed.get(key, key): value for key, value in call.data.items()}
        if call.keys_for("id"):
            converted["id"] = call.take("id")
        name, arguments = function.take("name"), function.take("arguments")
        if not isinstance(name, str):
            raise UserError(f"the tool call {shown(raw)} needs a function's `name` and its `arguments`.")
        arguments = unstringified(arguments or {})
        if not isinstance(arguments, dict):
            raise UserError(f"the `arguments` of the call to {name[:40]} are {shown(arguments)}, not a JSON object.")
        self.lost_keys |= (call.unused().keys() | function.unused().keys()) - {"type"}
        return converted | {"function": {"name": name, "arguments": arguments}}


def _take_role(message: AliasedDict) -> str:
    name = _take_agreed(message, "role")
    if name is None and "parts" in message.data:
        return "user"  # Gemini's default.
    if not isinstance(name, str):
        raise UserError(_NEEDS_TEXT)
    role = ALIASES.meaning_of("role", name[:100])
    if role is None:
        raise UserError(f"a message has the role {name[:40]!r}. Use system, user, assistant or tool.")
    return role


def _take_agreed(message: AliasedDict, meaning: str) -> Any:
    """The message's value with this meaning. If it stands under several names, they must agree."""
    value, filled = message.take(meaning), message.filled_keys(meaning)
    if not message.used.issuperset(filled):
        names = " and ".join(f"`{key}`" for key in filled)
        raise UserError(f"a message has both {names}, and they differ.")
    return value


def _take_payload(part: AliasedDict, *meanings: str) -> Any:
    """The call or the result that a part wraps. In Anthropic's form, that is all the rest of the part."""
    payload = part.take(*meanings)
    if payload is None:
        payload = {key: value for key, value in part.data.items() if key not in part.used}
        part.used.update(payload)
    return payload


def _take_flag(message: AliasedDict, meaning: str) -> bool | None:
    key = message.find(meaning)
    return None if key is None else parse_flag(key, message.take(meaning))


def parse_flag(key: str, value: Any) -> bool:
    """A boolean, or a loss weight of 0 or 1, which CSV gives as a string. `key` is for the error."""
    flag = _FLAG_VALUES.get(str(value).strip().lower())
    if flag is None:
        raise UserError(f"`{key}` is {shown(value)}. An answer is scored or it is not: use 1 or 0.")
    return flag


def _take_loss_flags(message: AliasedDict) -> dict[str, bool]:
    """For each key that sets the message's loss mask, whether it lets the loss count the message."""
    flags = {key: parse_flag(key, message.data[key]) for key in message.filled_keys("weight", "train")}
    flags |= {key: not parse_flag(key, message.data[key]) for key in message.filled_keys("masked")}
    message.used.update(flags)
    return flags


def _other_keys(message: AliasedDict) -> dict[str, Any]:
    """The items that are passed on to the chat template, with `name` and `tool_call_id` under those names."""
    renamed = {message.find(meaning): meaning for meaning in ("name", "tool_call_id")}
    others = {key: value for key, value in message.data.items() if key not in message.used and value not in _EMPTY}
    return {renamed.get(key, key): value for key, value in others.items()}


def is_message(value: Any) -> bool:
    """Whether a value is an object with a role and content. One with `text` may be a document with its author."""
    if not isinstance(value, dict):
        return False
    message = AliasedDict(value, "message", ALIASES)
    has_body = any(ALIASES.meaning_of("field", key) != "text" for key in message.keys_for("content", "calls"))
    return has_body and isinstance(message.peek("role"), str)


def refuse_media_and_masks(item: AliasedDict) -> None:
    """Refuse a record, a message or a part with images and the like, or with a loss mask finer than a message."""
    groups = item.aliases.group("any", item.data)
    for key in groups.get("media", ()):
        if has_content(item.data[key]):
            raise UserError(
                f"`{key}` cannot be trained on, and the answer would lose its subject. Remove such records."
            )
    for key in groups.get("mask", ()):
        if has_content(item.data[key]):
            raise UserError(f"`{key}` is not supported. To leave an answer unscored, give its message `weight: 0`.")


def parse_tools(raw: Any, name: str, aliases: Aliases = ALIASES) -> list[dict[str, Any]]:
    """Tools as a server passes them to a template: `{"type": "function", "function": ...}`. `name` is for errors."""
    raw = unstringified(raw)
    tools = []
    for tool in map(unstringified, raw if isinstance(raw, list) else [raw]):
        if not isinstance(tool, dict):
            raise UserError(f"`{name}` must be a list of JSON schemas, and is {shown(raw)}.")
        groups = aliases.group("tool", tool)
        is_function = "parameters" in groups or tool.get("type", "function") == "function"
        if "function" in tool:
            tools.append(tool)
        elif "name" in groups and is_function:
            renamed = {keys[0]: meaning for meaning, keys in groups.items() if meaning != "group"}
            function = {renamed.get(key, key): value for key, value in tool.items() if key != "type"}
            if "parameters" in function:
                function["parameters"] = _standard_schema(function["parameters"])
            tools.append({"type": "function", "function": function})
        elif "group" in groups:
            tools += parse_tools(tool[groups["group"][0]], name, aliases)
        elif "type" in tool:  # A built-in tool, such as web search.
            tools.append(tool)
        elif "cache" not in aliases.group("part", tool):
            tools.append({"type": "function", "function": tool})
    return tools


def _standard_schema(schema: Any) -> Any:
    """A JSON schema without Bedrock's wrapper, and with Gemini's types, such as OBJECT, in lower case."""
    if not isinstance(schema, dict):
        return schema
    if schema.keys() == {"json"}:
        return unstringified(schema["json"])
    schema = dict(schema)
    if isinstance(schema.get("type"), str) and schema["type"].isupper():
        schema["type"] = schema["type"].lower()
        if "items" in schema:
            schema["items"] = _standard_schema(schema["items"])
        if isinstance(schema.get("properties"), dict):
            schema["properties"] = {key: _standard_schema(value) for key, value in schema["properties"].items()}
    return schema
