"""Render a Jinja chat template as transformers does, and find out its conventions by rendering probe conversations.

A template comes with a downloaded model. Jinja's sandbox alone would let it loop for ever or fill the memory, so the
second half of this file adds limits on time and size.
"""

import re
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from datetime import datetime
from functools import cache, cached_property, lru_cache
from itertools import product
from os.path import commonprefix
from typing import Any, NamedTuple

import jinja2
from jinja2 import nodes, pass_context
from jinja2.visitor import NodeTransformer

from ...errors import UserError
from ..tokenizers.builtin import PLAIN_CHAT, RWKV_CHAT
from ..tokenizers.tokenizer import Tokenizer
from .messages import Message
from .values import as_json

MAX_SECONDS = 2.0  # Of processor time for one rendering.
MAX_SECONDS_PER_MESSAGE = 0.005  # On top of that.
MAX_LENGTH = 1 << 26  # Of any text or list that a template makes.
_MAX_WIDTH = 1 << 12  # Of padding, and the bits of a number.
_PADDING_FUNCTIONS = {"center", "ljust", "rjust", "zfill", "expandtabs", "indent", "tojson", "batch", "slice"}
_deadline: ContextVar[float] = ContextVar("deadline")


class TemplateRefusal(UserError):
    """The chat template cannot render these messages, though it may render others."""

    def __init__(self, error: Exception) -> None:
        reason = str(error)[:500].rstrip(".")
        remedy = "Mend them, or give another in data.chat_template."
        super().__init__(f"the chat template refuses these messages: {reason}. {remedy}")


class _OverLimit(UserError):
    def __init__(self, what: str) -> None:
        super().__init__(f"the chat template {what}, which is its limit. Give another in data.chat_template.")


def marker(number: int) -> str:
    """A word to look for in a rendering. No template holds it, and it survives trimming and conversion to JSON."""
    return f"7359{number:05}4861"


# Message i of the probe conversation has marker(i) as its text.
_PROBE = [{"role": role, "content": marker(i)} for i, role in enumerate(["user", "assistant"] * 2)]
_PROBE_SYSTEM = {"role": "system", "content": marker(5)}
_PROBE_CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": marker(8), "arguments": {"x": marker(9)}}}
PROBE_WITH_CALL: list[Message] = [_PROBE[0], {"role": "assistant", "content": "", "tool_calls": [_PROBE_CALL]}]


class AnswerEnding(NamedTuple):
    """What a template writes after the text of a last answer. For ChatML it is ("<|im_end|>", "\\n", "<|im_end|>")."""

    stop: str  # Up to where the model stops generating.
    trailing: str  # The rest.
    stop_token: str | None  # The token with which `stop` ends, if it ends with one.


class CallStyle(NamedTuple):
    """How a template expects a message with tool calls."""

    empty_content: str | None  # "" or None, for a message that has only calls.
    arguments_as_json: bool  # Whether the arguments are a string of JSON, and not an object.


class ChatTemplate:
    """One Jinja template, with the special tokens and the date of `tokenizer`."""

    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self.source, self.tokenizer = source, tokenizer
        self._program = _with_fixed_date(source, tokenizer.date) if tokenizer.date else source

    @cached_property
    def variables(self) -> set[str]:
        """The variables that the template reads."""
        try:
            tree = _environment().parse(self.source)
            return {node.name for node in tree.find_all(nodes.Name) if node.ctx == "load"}
        except Exception as error:  # Such as bad syntax, or nesting too deep to parse.
            raise TemplateRefusal(error) from None

    def reads_key(self, key: str) -> bool:
        """Whether the source has `.key` or "key". The quoted form covers `get`, `in` and filters like `selectattr`."""
        name = re.escape(key)
        return re.search(rf"""(?<!loop)\.{name}\b(?!\()|['"]{name}['"]""", self.source) is not None

    def render(
        self, messages: list[Message], add_generation_prompt: bool = False, variables: dict[str, Any] | None = None
    ) -> str:
        adapted = [self._adapted(message) for message in messages]
        return self._execute(adapted, add_generation_prompt, variables or {})

    def _execute(self, messages: list[Message], add_generation_prompt: bool, variables: dict[str, Any]) -> str:
        variables = {"tools": None, "documents": None} | self.tokenizer.template_tokens | variables
        variables |= {"messages": messages, "add_generation_prompt": add_generation_prompt}
        try:
            compiled = _compile(self._program)
            _deadline.set(time.thread_time() + MAX_SECONDS + MAX_SECONDS_PER_MESSAGE * len(messages))
            return compiled.render(variables)
        except _OverLimit:
            raise
        except Exception as error:  # A template is a program, and may fail in any way.
            raise TemplateRefusal(error) from None

    def _adapted(self, message: Message) -> Message:
        """A message with its reasoning and its calls where this template looks for them."""
        if "reasoning_content" in message:
            message = message | {"thinking": message["reasoning_content"]}  # gpt-oss's name for it.
        if "tool_calls" not in message:
            return message
        if self.call_style:
            return _with_calls_in_style(message, self.call_style)
        message = dict(message)  # The calls go into the text, in the tags that Hermes and Qwen use.
        calls = [f"<tool_call>\n{as_json(call['function'])}\n</tool_call>" for call in message.pop("tool_calls")]
        return message | {"content": "\n".join(filter(None, [message["content"], *calls]))}

    @cached_property
    def call_style(self) -> CallStyle | None:
        """None if the template writes no tool calls in any style."""
        question, answer = PROBE_WITH_CALL
        for empty_content, arguments_as_json in product(("", None), (False, True)):
            style = CallStyle(empty_content, arguments_as_json)
            with suppress(TemplateRefusal):
                text = self._execute([question, _with_calls_in_style(answer, style)], False, {})
                is_python_repr = "{'x':" in text
                if marker(8) in text and marker(9) in text and not is_python_repr:
                    return style
        return None

    def _text_after(self, index: int, length: int, add_generation_prompt: bool = False) -> str | None:
        """In a probe of `length` messages, what stands between the text of message `index` and that of the next."""
        for system in ([], [_PROBE_SYSTEM]):  # Some templates insist on a system prompt.
            with suppress(TemplateRefusal):
                _, found, rest = self.render(system + _PROBE[:length], add_generation_prompt).partition(marker(index))
                if found:
                    return rest.partition(marker(index + 1))[0]
        return None

    def _tokens_in(self, text: str | None) -> list[str]:
        """The special and added tokens in a text, other than white space."""
        return [name for name in self.tokenizer.cut_marked(text or "")[1::2] if name.strip()]

    @cached_property
    def answer_ending(self) -> AnswerEnding | None:
        """None if the probe's answer cannot be found in its rendering."""
        eos = self.tokenizer.template_tokens.get("eos_token")
        built_in = {PLAIN_CHAT: eos or "\n\n", RWKV_CHAT: ""}
        tail = built_in.get(self.source)
        if tail is None:
            tail = self._text_after(1, length=2)
        if tail is None:
            return None
        tokens = self._tokens_in(tail)
        if tokens:
            stop_token = self._stop_token_among(tokens, eos)
            before, _, trailing = tail.partition(stop_token)
            return AnswerEnding(before + stop_token, trailing, stop_token)
        stop = tail.rstrip()
        if not stop and eos is None:  # Nothing but the white space could end a reply.
            stop = tail
        return AnswerEnding(stop, tail[len(stop) :], None)

    def _stop_token_among(self, tokens: list[str], eos: str | None) -> str:
        """The token that ends a turn. After a last answer there may also be an end of text, or the next header."""
        if len(tokens) == 1:
            return tokens[0]
        in_mid_chat = self._tokens_in(self._text_after(1, length=4))
        after_every_answer = commonprefix([tokens, in_mid_chat]) or tokens[:1]
        preferred = [eos]
        after_user = self._text_after(0, length=1, add_generation_prompt=True)
        if after_user == self._text_after(0, length=1):  # The template always adds the next header.
            preferred += self._tokens_in(after_user)[:1]
        return next((token for token in preferred if token and token in after_every_answer), after_every_answer[-1])

    @cached_property
    def answer_prefix(self) -> str:
        """What stands between the generation prompt and an answer's text, such as a space."""
        generation_prompt = self._text_after(0, length=1, add_generation_prompt=True) or ""
        before_answer = self._text_after(0, length=2) or ""
        return before_answer[len(generation_prompt) :] if before_answer.startswith(generation_prompt) else ""

    @cached_property
    def turn_tokens(self) -> list[str]:
        """The tokens that the template puts around turns. Some tokenizers do not flag them as special."""
        text = ""
        for messages in (_PROBE[:3], [_PROBE_SYSTEM, _PROBE[0]]):
            with suppress(TemplateRefusal):
                text += self.render(messages, add_generation_prompt=True)
        return self._tokens_in(text)


def _with_calls_in_style(message: Message, style: CallStyle) -> Message:
    calls = []
    for call in message["tool_calls"]:
        if style.arguments_as_json:
            function = call["function"]
            call = call | {"function": function | {"arguments": as_json(function["arguments"])}}
        calls.append(call)
    return message | {"content": message["content"] or style.empty_content, "tool_calls": calls}


def _with_fixed_date(source: str, date: str) -> str:
    """The template with a macro `strftime_now` that always gives the start of that day."""
    day = datetime.fromisoformat(date)
    directives = sorted(set(re.findall(r"(?<!\{)%-?[a-zA-Z]", source)))
    filters = "".join(f" | replace({as_json(code)}, {as_json(day.strftime(code))})" for code in directives)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + source


@cache
def _environment() -> jinja2.Environment:
    # This is private, but nothing else gives the environment that templates are written for, with its filters and tags.
    from transformers.utils.chat_template_utils import _compile_jinja_template

    environment = _compile_jinja_template("").environment.overlay()
    checks = (_timed_loop, _check_time, _limited_length, _limited_width)
    environment.filters = environment.filters | {check.__name__: check for check in checks}
    environment.globals = {name: value for name, value in environment.globals.items() if name != "lipsum"}
    environment.intercepted_binops = frozenset(["*", "**"])
    environment.binop_table = environment.binop_table | {"*": _limited_product, "**": _limited_power}
    environment.concat = _limited_join
    return environment


@lru_cache(maxsize=32)
def _compile(source: str) -> jinja2.Template:
    environment = _environment()
    tree = _AddLimits().visit(environment.parse(source))
    template = environment.from_string(tree.set_environment(environment))
    template.globals = dict(template.globals)  # Each rendering copies them, which is slow for Jinja's ChainMap.
    return template


class _AddLimits(NodeTransformer):
    """Inserts a checking filter wherever work can repeat or a value can grow: in loops, calls and assignments."""

    def generic_visit(self, node: Any, *args: Any, **kwargs: Any) -> nodes.Node:
        super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _filtered(node.iter, "_timed_loop")
        elif isinstance(node, nodes.Assign):
            node.node = _filtered(node.node, "_limited_length")
        elif isinstance(node, nodes.Macro):
            node.body.insert(0, nodes.ExprStmt(_filtered(nodes.Const(None), "_check_time")))
        elif isinstance(node, nodes.Call | nodes.Filter):
            name = node.name if isinstance(node, nodes.Filter) else getattr(node.node, "attr", None)
            check = "_limited_width" if name in _PADDING_FUNCTIONS else "_limited_length"
            node.args = [_filtered(argument, check) for argument in node.args]
            for keyword in node.kwargs:
                keyword.value = _filtered(keyword.value, check)
        return node


def _filtered(node: nodes.Node, filter_name: str) -> nodes.Expr:
    return nodes.Filter(node, filter_name, [], [], None, None, lineno=node.lineno or 1)


@pass_context  # On each filter, this keeps Jinja from running it while it compiles.
def _check_time(*_: Any) -> None:
    if time.thread_time() > _deadline.get():
        raise _OverLimit(f"runs for more than {MAX_SECONDS:g} seconds")


def _check_length(length: int) -> None:
    if length > MAX_LENGTH:
        raise _OverLimit(f"makes a text of more than {MAX_LENGTH:,} characters")


def _check_bits(bits: int) -> None:
    if bits > _MAX_WIDTH:
        raise _OverLimit(f"makes a number of more than {_MAX_WIDTH:,} bits")


@pass_context
def _timed_loop(_: Any, items: Iterable[Any]) -> Iterator[Any]:
    for count, item in enumerate(items):
        if count % 16 == 0:  # Reading the clock is slow.
            _check_time()
        yield item


@pass_context
def _limited_length(_: Any, value: Any) -> Any:
    if isinstance(value, str | list | tuple):
        _check_length(len(value))
    return value


@pass_context
def _limited_width(_: Any, value: Any) -> Any:
    if isinstance(value, int) and value > _MAX_WIDTH:
        raise _OverLimit(f"pads a text to more than {_MAX_WIDTH:,} characters")
    return value


def _limited_join(texts: Iterable[str]) -> str:
    parts, length = [], 0
    for text in texts:
        parts.append(text)
        length += len(text)
        _check_length(length)
    return "".join(parts)


def _limited_product(left: Any, right: Any) -> Any:
    if isinstance(left, int) and isinstance(right, int):
        _check_bits(left.bit_length() + right.bit_length())
    for repeated, times in ((left, right), (right, left)):
        if isinstance(repeated, str | list | tuple) and isinstance(times, int):
            _check_length(len(repeated) * times)
    return left * right


def _limited_power(base: Any, exponent: Any) -> Any:
    if isinstance(base, int) and isinstance(exponent, int):
        _check_bits((base.bit_length() - 1) * exponent)
    return base**exponent
