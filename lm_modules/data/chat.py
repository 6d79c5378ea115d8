"""A conversation as text, with the assistant's turns marked."""

import re
from functools import cached_property
from typing import Any, NamedTuple

from ..errors import UserError
from .vocabularies.base import Tokenizer

_HOLE = "\ue000answer\ue001"  # Characters for private use, which no template contains or trims.
_ROLES = {"human": "user", "gpt": "assistant"}  # ShareGPT's names.


class Segment(NamedTuple):
    text: str
    scored: bool
    close: bool = False  # Whether the tokenizer's end token follows.


class Chat:
    """Uses the tokenizer's chat template. Without one, turns read `User: ...`, a blank line, `Assistant: ...`."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self.tokenizer: Any = tokenizer

    def segments(self, messages: Any, scored_from: int = 0) -> list[Segment]:
        """The text up to the end of the last answer. Answers are the assistant's messages from `scored_from` on."""
        if not isinstance(messages, list):
            raise UserError("`messages` must be a list of objects with `role` and `content`.")
        messages = [_normal(message) for message in messages]
        answers = [i for i, message in enumerate(messages) if message["role"] == "assistant" and i >= scored_from]
        if not answers:
            return []
        messages = messages[: answers[-1] + 1]
        if self.tokenizer is not None and self.tokenizer.chat_template:
            return self._templated(messages, answers)
        segments, waiting = [], ""
        for i, message in enumerate(messages):
            waiting += f"{message['role'].capitalize()}:"
            if i in answers:
                segments += [Segment(waiting, False), Segment(f" {message['content']}", True, True)]
                waiting = ""
            else:
                waiting += f" {message['content']}\n\n"
        return segments

    def _templated(self, messages: list[dict[str, Any]], answers: list[int]) -> list[Segment]:
        """Render once as it is and once with holes for the answers: what differs is scored."""
        text = self.tokenizer.render_chat(messages)
        holes = [{**message, "content": _HOLE} if i in answers else message for i, message in enumerate(messages)]
        frames = self.tokenizer.render_chat(holes).split(_HOLE)
        if len(frames) != len(answers) + 1 or not text.startswith(frames[0]):
            raise self._rewritten()
        segments, done, start = [], 0, len(frames[0])
        for i, frame in zip(answers, frames[1:], strict=True):
            content = messages[i]["content"]
            forms = (content, content.strip(), content.lstrip(), content.rstrip())  # Many templates trim.
            if (form := next((form for form in forms if text.startswith(form + frame, start)), None)) is None:
                raise self._rewritten()
            # The token that ends the turn is scored, or the model would never learn to stop.
            ending = self._ending.match(frame)
            end = start + len(form) + (ending.end() if ending else 0)
            segments += [
                Segment(text[done:start], False),
                Segment(text[start:end], True, i == answers[-1] and not ending),
            ]
            done, start = end, start + len(form) + len(frame)
        return segments

    @cached_property
    def _ending(self) -> re.Pattern[str]:
        return re.compile(rf"\s*(?:{'|'.join(map(re.escape, self.tokenizer.special_tokens)) or '(?!)'})")

    @staticmethod
    def _rewritten() -> UserError:
        return UserError(
            "the tokenizer's chat template rewrites or drops an answer, so its tokens cannot be marked. "
            "Render the conversation yourself, as `prompt` and `completion`."
        )


def _normal(message: Any) -> dict[str, Any]:
    if not isinstance(message, dict):
        raise UserError("each message must be an object with `role` and `content`.")
    if message.get("tool_calls"):
        raise UserError("tool calls are not supported. Write them into `content` as the model should.")
    role, content = message.get("role", message.get("from")), message.get("content", message.get("value"))
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        content = "".join(part["text"] for part in content)
    if not (isinstance(role, str) and isinstance(content, str)):
        raise UserError("each message needs text under `role` and under `content`.")
    role = role.strip().lower()
    role = _ROLES.get(role, role)
    if role not in ("system", "developer", "user", "assistant", "tool"):
        raise UserError(f"a message has the role {role[:40]!r}. Use system, user, assistant or tool.")
    return {"role": role, "content": content}
