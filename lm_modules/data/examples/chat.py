"""Apply a tokenizer's chat template, so that a prompt has the same tokens in training and in generation.

Texts here are "marked", as `Tokenizer.encode_marked` expects: the string of a special token is that token, unless
`ESCAPE` precedes it. Messages are escaped before they are rendered, so that a user's words cannot start a turn.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any, Literal, NamedTuple

from ...errors import UserError
from ..tokenizers.builtin import PLAIN_CHAT, RWKV_CHAT
from ..tokenizers.tokenizer import ESCAPE, Tokenizer, any_of, as_list
from .messages import STANDARD_KEYS, ChatExample, Message, MessageParser, parse_tools
from .names import ALIASES
from .template import PROBE_WITH_CALL, ChatTemplate, TemplateRefusal, marker
from .values import has_content, is_missing, listed

_THINK, _END_THINK = "<think>", "</think>"
_RWKV_STOP = "\n\nUser:"  # Ends a reply in RWKV's format.
_CALL_LINKS = {"name", "tool_call_id"}  # A template may drop these: the order of messages ties a result to its call.
_TEXT_BESIDE_CALL = "the text beside a call"

Variables = dict[str, Any]  # Of a chat template, such as `tools` and `enable_thinking`.
# How much of what follows an answer's text is in the loss: nothing, up to the stop token, or all, as in TRL's DPO.
ScoredEnding = Literal["none", "stop", "all"]


class Turn(NamedTuple):
    """One answer with its whole prompt, as marked text."""

    prompt: str
    answer: str
    stop: str = ""  # What ends the answer. The loss counts it, and bits per byte do not count it as text.
    add_eos: bool = False  # Whether EOS must be appended, since `stop` has no token that stops generation.


class Chat:
    """A tokenizer's chat format. Without a chat template, turns read `User: ...`, a blank line, `Assistant: ...`.

    Args:
        use: Decides what happens if the template would drop a key or a variable. "generation" and "training" refuse
            that, each with its own remedy. "reading 1" accepts it, as version 0.2 did, and notes it in `dropped`.

    Attributes:
        bookkeeping: Keys that the template did not read, but that are no part of a chat, such as `timestamp`.
        wrote_calls_as_text: Whether tool calls were put into an answer's text, for a template that writes none.
    """

    def __init__(
        self, tokenizer: Tokenizer, use: Literal["generation", "training", "reading 1"] = "generation"
    ) -> None:
        self.tokenizer, self._use = tokenizer, use
        self.template = tokenizer.chat_template or PLAIN_CHAT
        self.dropped: set[str] = set()
        self.bookkeeping: set[str] = set()
        self.wrote_calls_as_text = False
        self._default = self._for_tools = ChatTemplate(self.template, tokenizer)
        if tokenizer.tool_template:
            self._for_tools = ChatTemplate(tokenizer.tool_template, tokenizer)
        self._checked_shapes: set[Any] = set()

    def prompt(self, messages: list[Message], **variables: Any) -> list[int]:
        """The ids that the next answer follows. `variables` go to the template, as `tools` does."""
        [ids] = self.tokenizer.encode_marked([self.marked_prompt(messages, variables)])
        return self.tokenizer.with_bos(as_list(ids))

    def prompt_text(self, messages: list[Message], **variables: Any) -> str:
        """The text of `prompt`. Unlike the ids, it cannot tell a special token from its string in a message."""
        return unescaped(self.marked_prompt(messages, variables), self.tokenizer)

    def continued_text(self, messages: list[Message]) -> str:
        """The text up to the end of the last message's content, as with transformers' `continue_final_message`."""
        messages, _ = self._escaped(MessageParser().parse(messages).messages, {})
        messages[-1]["content"] += f"{marker(0)} "
        text, found, rest = self._default.render(messages).rpartition(marker(0))
        if not found:
            raise UserError("the chat template drops the last message, so that it cannot be continued.")
        if not rest.startswith(" "):  # The template trims a message.
            text = text.rstrip()
        return unescaped(text, self.tokenizer)

    def marked_prompt(self, raw: list[Message], variables: Variables) -> str:
        """The marked text of `prompt`."""
        tools = variables.pop("tools", None)
        if tools:
            variables["tools"] = parse_tools(tools, "tools")
        parser = MessageParser()
        messages, variables = self._escaped(parser.parse(raw).messages, variables)
        template = self._template_for(variables)
        self.check_lost_keys(parser.lost_keys)
        self._check_keys(template, messages, variables)
        self._check_rendering(template, messages, variables, has_answer=False)
        return template.render(messages, True, variables)

    @cached_property
    def stop_tokens(self) -> list[str]:
        """The tokens with which the template ends an answer, and a tool call."""
        ending = self._default.answer_ending
        stops = [ending.stop_token or ""] if ending else []
        if self.template not in (PLAIN_CHAT, RWKV_CHAT):
            with suppress(TemplateRefusal):
                stops.append(self._turn(self._for_tools, "", self._for_tools.render(PROBE_WITH_CALL), "stop").stop)
        tokens = [self._final_token(stop) for stop in stops]
        return list(dict.fromkeys(token for token in tokens if token.strip()))

    @cached_property
    def stop_ids(self) -> list[int]:
        """A reply ends at any of these: the stop tokens and EOS."""
        ids = [self.tokenizer.named_ids[token] for token in self.stop_tokens]
        if self.tokenizer.eos_id is not None and self.tokenizer.eos_id not in ids:
            ids.append(self.tokenizer.eos_id)
        return ids

    @cached_property
    def stop_strings(self) -> list[str]:
        """A reply also ends at any of these, in a format that has no stop token."""
        if self.template == RWKV_CHAT:
            return [_RWKV_STOP]
        ending = self._default.answer_ending
        if ending and ending.stop_token:
            return []
        if ending and ending.stop:
            return [ending.stop]
        return ["\n\n"] if self.tokenizer.eos_id is None else []

    def turns(self, conversation: ChatExample, scored_ending: ScoredEnding = "stop") -> Iterator[Turn]:
        """Each answer with the prompt that it would have in generation, which need not extend the one before."""
        messages, variables = self._escaped(conversation.messages, conversation.options)
        template, answers = self._template_for(variables), conversation.answers
        if answers:
            self._check_keys(template, messages[: answers[-1] + 1], variables)
        for i in answers:
            prompt, answer = _split_at_answer(template, messages[: i + 1], variables)
            self._check_rendering(template, messages[: i + 1], variables, has_answer=True)
            chat_goes_on = i != answers[-1] and messages[i + 1]["role"] in ("user", "tool")
            if not chat_goes_on or scored_ending == "none":
                yield self._turn(template, prompt, answer, scored_ending)
            elif self.template == RWKV_CHAT:
                yield Turn(prompt, answer, _RWKV_STOP)
            else:
                yield self._turn(template, prompt, answer, "stop")

    def _turn(self, template: ChatTemplate, prompt: str, rendered_answer: str, scored_ending: ScoredEnding) -> Turn:
        """Divide a rendered answer into its text and its ending."""
        ending = template.answer_ending
        if ending and rendered_answer.endswith(ending.stop + ending.trailing):
            stop, trailing, has_stop_token = ending.stop, ending.trailing, bool(ending.stop_token)
        else:  # A tool call may end with a token of its own.
            trimmed = rendered_answer.rstrip()
            stop, trailing = self._final_token(trimmed), rendered_answer[len(trimmed) :]
            has_stop_token = stop in self.tokenizer.special_tokens
            if not has_stop_token:
                stop = ""
        text = rendered_answer.removesuffix(stop + trailing)
        if scored_ending == "none":
            return Turn(prompt, text)
        if not has_stop_token and (not stop or self.tokenizer.eos_id is not None):
            return Turn(prompt, text, stop, add_eos=True)
        if scored_ending == "all":
            stop += trailing
        return Turn(prompt, text, stop)

    def _final_token(self, text: str) -> str:
        """The special or added token with which a marked text ends. It is empty if there is none."""
        parts = self.tokenizer.cut_marked(text)  # Text and tokens in turn, with text first and last.
        return parts[-2] if len(parts) > 1 and not parts[-1] else ""

    def _template_for(self, variables: Variables) -> ChatTemplate:
        return self._for_tools if "tools" in variables else self._default

    def _escaped(self, messages: list[Message], variables: Variables) -> tuple[list[Message], Variables]:
        in_answers, elsewhere = self._escape_patterns
        result = []
        for message in messages:
            if self._use != "reading 1":
                message = {key: value for key, value in message.items() if not is_missing(value)}
            result.append(escaped(message, in_answers if message["role"] == "assistant" else elsewhere))
        return result, escaped(variables, elsewhere)

    @cached_property
    def _escape_patterns(self) -> tuple[re.Pattern[str], re.Pattern[str]]:
        """The tokens whose strings stay text: in an answer, where templates look for the think tags, and elsewhere."""
        special = set(self.tokenizer.special_tokens)
        around_turns = self._default.turn_tokens if self.tokenizer.named_ids.keys() - special else []
        in_answers = special.union(around_turns) - {_THINK, _END_THINK}
        return escape_pattern(in_answers), escape_pattern(in_answers | special)

    def check_variables(self, variables: Variables) -> None:
        """Refuse the variables that have content and that the template never reads."""
        template = self._template_for(variables)
        unread = [name for name in sorted(variables) if has_content(variables[name]) and name not in template.variables]
        if unread:
            self._report_dropped(listed(unread), unread)

    def check_lost_keys(self, keys: set[str]) -> None:
        """Refuse keys of messages, parts or calls that the template will not see, unless they are bookkeeping."""
        harmless = set(ALIASES.group("any", keys).get("bookkeeping", ()))
        self.bookkeeping |= harmless
        lost = sorted(keys - harmless)
        if lost:
            self._report_dropped(f"{listed(lost)} in a message", lost)

    def _report_dropped(self, what: str, keys: list[str]) -> None:
        """The template would drop `what`. `keys` are the names under which the user can have it ignored."""
        if self._use == "reading 1":
            self.dropped.update(keys or [what])
        elif self._use == "generation":
            raise UserError(
                f"the chat template has no place for {listed(keys)}, so the model would not see that. Leave it out. "
                "For a file of prompts, name it in --ignore_keys."
            )
        else:
            remedy = "Give another in data.chat_template"
            if keys:
                remedy += f", or leave that out with --data.ignore_keys '[{listed(keys)}]'"
            raise UserError(
                f"the chat template has no place for {what}, so the chat would be trained on without that. {remedy}."
            )

    def _check_keys(self, template: ChatTemplate, messages: list[Message], variables: Variables) -> None:
        """Refuse the tool calls, variables and keys of messages that the template's source never looks at."""
        keys = set().union(*messages)
        if "tool_calls" in keys and template.call_style is None:
            self.wrote_calls_as_text = True
            # SmolLM3's template writes no calls, but asks the model for the very tags that are then written.
            if self._use != "reading 1" and "<tool_call>" not in template.source:
                raise UserError(
                    "this chat has tool calls, and the chat template has no place for calls. "
                    "Give one that has in data.chat_template."
                )
        self.check_variables(variables)
        self.check_lost_keys({key for key in keys - STANDARD_KEYS - _CALL_LINKS if not template.reads_key(key)})
        names_a_speaker = any("name" in message and message["role"] != "tool" for message in messages)
        if names_a_speaker and not template.reads_key("name"):
            self.bookkeeping.add("name")

    def _check_rendering(
        self, template: ChatTemplate, messages: list[Message], variables: Variables, has_answer: bool
    ) -> None:
        """Refuse a chat of which the template drops a message, a call, or a part of the answer that ends it.

        The chat is rendered with a marker in place of each text, once for each shape of chat.
        """
        history, answer_shape = messages, None
        if has_answer:
            history, answer_shape = messages[:-1], _shape(messages[-1])
        latest = len(history)  # Where the messages since the previous answer start.
        while latest and history[latest - 1]["role"] != "assistant":
            latest -= 1
        # A template may forget earlier turns, as it then would in generation too.
        required = [i for i, message in enumerate(history) if i >= latest or message["role"] in ("system", "developer")]
        history_shape = tuple((i == 0, i >= latest, _shape(history[i])) for i in required)
        shape = history_shape, latest > 0, answer_shape, frozenset(variables)
        if shape in self._checked_shapes:
            return

        probe = [dict(message) for message in messages]
        for i, message in enumerate(probe):
            if message["content"]:
                message["content"] = marker(10 + i)
        expected = {probe[i]["content"]: f"a {probe[i]['role']} message" for i in required}
        if has_answer:
            expected |= _mark_answer(probe[-1], has_reasoning=bool(_reasoning_of(messages[-1])))
            text = "".join(_split_at_answer(template, probe, variables))
        else:
            text = template.render(probe, True, variables)
        for word, what in expected.items():
            if word in text:
                continue
            if what not in ("reasoning", _TEXT_BESIDE_CALL):
                raise UserError(
                    f"the chat template drops {what} of this chat. Remove it, or give another in data.chat_template."
                )
            has_own_key = what == "reasoning" and "reasoning_content" in messages[-1]
            self._report_dropped(what, [what] if has_own_key else [])
        self._checked_shapes.add(shape)


def _split_at_answer(template: ChatTemplate, messages: list[Message], variables: Variables) -> tuple[str, str]:
    """The generation prompt for the last message, and that message as the template renders it."""
    history, reasoning = messages[:-1], _reasoning_of(messages[-1])
    whole = template.render(messages, False, variables)
    prompt = template.render(history, True, variables) if history else None
    if prompt is not None and whole.startswith(prompt):
        return prompt, whole[len(prompt) :]
    if reasoning and "enable_thinking" not in variables and "enable_thinking" in template.variables:
        return _split_at_answer(template, messages, variables | {"enable_thinking": True})

    # The template renders a prompt differently once it is answered. A marker as the answer shows where answers start.
    with_marker = template.render([*history, {"role": "assistant", "content": marker(0)}], False, variables)
    before, found, _ = with_marker.rpartition(marker(0))
    if found:
        before = before.removesuffix(template.answer_prefix)
    if not (found and whole.startswith(before)):
        raise UserError(
            "the chat template drops this answer, or rewrites it so that its start cannot be found. "
            "Give another in data.chat_template, or render the conversation yourself, as `prompt` and `completion`."
        )
    answer = whole[len(before) :]
    if prompt is None:
        return before, answer
    if not prompt.rstrip().endswith(_THINK):
        return prompt, answer
    # The prompt opens the reasoning, as DeepSeek-R1's does, so the answer must close it.
    if _END_THINK in answer:
        return prompt, answer.lstrip().removeprefix(_THINK).lstrip("\n")
    return prompt, f"{reasoning}\n{_END_THINK}\n\n{answer}"


def _shape(message: Message) -> tuple[Any, ...]:
    """All that a template is likely to branch on in a message."""
    content, calls = message["content"], message.get("tool_calls", [])
    return message["role"], not content, _END_THINK in content, "reasoning_content" in message, len(calls)


def _mark_answer(answer: Message, has_reasoning: bool) -> dict[str, str]:
    """Put markers into a probe answer's reasoning and calls, and return what each of its markers stands for."""
    calls = answer.get("tool_calls", [])
    parts = {answer["content"]: _TEXT_BESIDE_CALL if calls else "a reply"}
    if "reasoning_content" in answer:
        answer["reasoning_content"] = marker(1)
    elif has_reasoning:
        answer["content"] = f"{_THINK}\n{marker(1)}\n{_END_THINK}\n\n{answer['content']}"
    if has_reasoning:
        parts[marker(1)] = "reasoning"
    if calls:
        answer["tool_calls"] = []
    for number, call in enumerate(calls, 1):
        answer["tool_calls"].append(call | {"function": call["function"] | {"name": marker(-number)}})
        parts[marker(-number)] = "a tool call"
    return parts


def _reasoning_of(message: Message) -> str:
    in_tags = message["content"].rpartition(_END_THINK)[0].strip().removeprefix(_THINK)
    return message.get("reasoning_content", in_tags).strip()


def escape_pattern(tokens: Iterable[str]) -> re.Pattern[str]:
    """A pattern for `escaped`, which matches just before each of these tokens' strings."""
    return re.compile(f"(?={any_of([ESCAPE, *tokens])})")


def escaped(value: Any, pattern: re.Pattern[str]) -> Any:
    """A JSON value with all its strings as marked text, in which the tokens that `pattern` finds stay ordinary text."""
    if isinstance(value, str):
        return pattern.sub(ESCAPE, value)
    if isinstance(value, dict):
        return {escaped(key, pattern): escaped(item, pattern) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [escaped(item, pattern) for item in value]
    if value is None or isinstance(value, int | float):
        return value
    return escaped(str(value), pattern)  # A template must not reach the methods of other objects.


def unescaped(text: str, tokenizer: Tokenizer) -> str:
    """Marked text as plain text."""
    return "".join(tokenizer.cut_marked(text)) if ESCAPE in text else text
