"""Messages, as OpenAI, ShareGPT and others write them, in the one form that chat templates read."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ...errors import UserError

Message = dict[str, Any]

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")} | {
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    "function": "tool",
    "function_response": "tool",
    "ipython": "tool",
}
_REASONING = ("reasoning_content", "thinking", "reasoning")
_WEIGHTS = ("weight", "train", "training", "loss")  # OpenAI's, Axolotl's two and ms-swift's.
_PARTIAL = ("train_detail", "train_details", "loss_scale", "loss_mask", "mask")
_MEDIA = ("image", "images", "audio", "audios", "video", "videos")
_TRUTH = {"true": True, "false": False, "1": True, "0": False, "1.0": True, "0.0": False}
STANDARD = {"role", "content", "reasoning_content", "tool_calls"}
MOST_NAMES = 12  # Of fields, in one message to the user.
TOO_DEEP = "the JSON in one of its strings is nested too deep."


@dataclass
class Conversation:
    messages: list[Message]
    answers: list[int]  # The messages that are scored.
    options: dict[str, Any] = field(default_factory=dict)  # The template's other variables, such as `tools`.


def read_messages(raw: Any, name: str = "messages") -> Conversation:
    """Every assistant's message is an answer, unless its weight is 0."""
    if not isinstance(raw := decoded(raw), list):
        raise UserError(f"`{name}` must be a list of objects with `role` and `content`.")
    messages, answers = [], []
    for i, entry in enumerate(raw):
        if not isinstance(entry, dict):
            raise UserError(f"each of `{name}` must be an object with `role` and `content`.")
        rest = {key: value for key, value in entry.items() if value is not None}
        weights = {key: is_counted(key, rest.pop(key)) for key in _WEIGHTS if key in rest}
        messages.append(_message(rest))
        if messages[-1]["role"] == "assistant":
            answers += [i] if all(weights.values()) else []
        elif key := next((key for key, counted in weights.items() if counted and key != "weight"), None):
            raise UserError(f"`{key}` asks to score a {messages[-1]['role']} message. Only the assistant's are scored.")
    return Conversation(messages, answers)


def _message(rest: dict[str, Any]) -> Message:
    refuse_unusable(rest)
    name = _take(rest, "role", "from")
    if not isinstance(name, str):
        raise UserError("each message needs text under `role` and under `content`.")
    if (role := _ROLES.get(name := name.strip().lower())) is None:
        raise UserError(f"a message has the role {name[:40]!r}. Use system, user, assistant or tool.")
    content, reasoning = _take(rest, "content", "value", "refusal"), _take(rest, *_REASONING)
    calls = _take(rest, "tool_calls", "function_call")
    if name == "function_call":
        content, calls = None, content
    if role == "tool" and not isinstance(content, str | None) and not _are_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    if _are_parts(content):
        content, thought = _joined(content)
        reasoning = reasoning or thought
    if content is None and (calls or reasoning):
        content = ""
    if not isinstance(content, str):
        raise UserError("each message needs text under `role` and under `content`.")
    if not isinstance(reasoning, str | None):
        raise UserError(f"a message's reasoning is {shown(reasoning)}, not text.")
    if (calls or reasoning) and role != "assistant":
        raise UserError(f"a {role} message has {'tool calls' if calls else 'reasoning'}, which only an answer can.")
    message = {"role": role, "content": content} | {key: value for key, value in rest.items() if has_content(value)}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls and (calls := decoded(calls)):
        message["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    return message


def _take(rest: dict[str, Any], *names: str) -> Any:
    """Remove a field that goes by several names, and return its value."""
    found = {name: rest.pop(name) for name in names if name in rest}
    filled = {name: value for name, value in found.items() if has_content(value)}
    values = list((filled or found).values())
    if filled and any(value != values[0] for value in values):
        raise UserError(f"a message has both {' and '.join(f'`{name}`' for name in filled)}, and they differ.")
    return values[0] if values else None


def _are_parts(content: Any) -> bool:
    return isinstance(content, list) and all(
        isinstance(part, dict) and ("type" in part or "text" in part) for part in content
    )


def _joined(parts: list[dict[str, Any]]) -> tuple[str, str]:
    """The text and the reasoning of content in parts."""
    text, reasoning = "", ""
    for part in parts:
        kind = part.get("type") or "text"
        value = _take(dict(part), *dict.fromkeys(("text", "content", "value", str(kind))))
        if kind in ("text", "input_text", "output_text", "refusal") and isinstance(value, str):
            text += value
        elif kind in _REASONING and isinstance(value, str):
            reasoning += value
        else:
            raise UserError(f"a message has a part of type {shown(kind)}. Only parts with text can be trained on.")
    return text, reasoning


def _call(call: Any) -> dict[str, Any]:
    """A call with its arguments as an object, where OpenAI has a string of JSON."""
    if isinstance(call, dict) and not isinstance(call.get("function"), dict):
        call = {key: call[key] for key in ("id",) if key in call} | {"function": call}
    if not (isinstance(call, dict) and isinstance(call["function"].get("name"), str)):
        raise UserError(f"the tool call {shown(call)} needs a function's `name` and its `arguments`.")
    function = call["function"]
    if not isinstance(arguments := decoded(function.get("arguments") or function.get("parameters") or {}), dict):
        raise UserError(f"the `arguments` of the call to {function['name']} are {shown(arguments)}, not a JSON object.")
    return {"type": "function", **call, "function": {"name": function["name"], "arguments": arguments}}


def read_tools(raw: Any, name: str) -> list[dict[str, Any]]:
    """Tools as a server passes them to a template: each function inside an object with a `type`."""
    tools = [decoded(tool) for tool in raw] if isinstance(raw := decoded(raw), list) else [raw]
    if not all(isinstance(tool, dict) for tool in tools):
        raise UserError(f"`{name}` must be a list of JSON schemas, and is {shown(raw)}.")
    return [tool if "function" in tool or "type" in tool else {"type": "function", "function": tool} for tool in tools]


def refuse_unusable(fields: dict[str, Any]) -> None:
    for name in fields:
        if name in _MEDIA and has_content(fields[name]):
            raise UserError(
                f"`{name}` cannot be trained on, and the answer would lose its subject. Remove such records."
            )
        if name in _PARTIAL and has_content(fields[name]):
            raise UserError(f"`{name}` is not supported. To leave an answer unscored, give its message `weight: 0`.")


def is_counted(name: str, weight: Any) -> bool:
    if (counted := _TRUTH.get(str(weight).strip().lower())) is None:
        raise UserError(f"`{name}` is {shown(weight)}. An answer is scored or it is not: use 1 or 0.")
    return counted


def decoded(value: Any) -> Any:
    """The list or object in a string of JSON, as a table's cell holds it. Anything else is returned as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value, strict=False)
    return value


def has_content(value: Any) -> bool:
    return value is not None and not (isinstance(value, str | list | dict) and not value)


def shown(value: Any) -> str:
    text = json.dumps(value, default=str)
    return text if len(text) <= 40 else text[:40] + "..."


def field_names(record: dict[str, Any]) -> str:
    return ", ".join(repr(key[:40]) for key in list(record)[:MOST_NAMES]) or "none"
