"""Ready reward functions for GRPO: an exact answer, a pattern, and mathematics. A config names them as in `READY`."""

import atexit
import json
import math
import subprocess
import sys
import unicodedata
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import regex

from ..data.examples.messages import MessageParser
from ..data.examples.names import folded
from ..data.examples.settings import label_key
from ..data.examples.values import field_names, has_content, is_missing
from ..errors import UserError

# Where a record's answer is looked for, in this order. A chat has it as its last message.
ANSWER_FIELDS = (
    *("answer", "ground_truth", "target", "solution", "completion", "output", "response", "label"),
    *("messages", "conversations"),
)
_MARKED_ANSWER = regex.compile(r"<answer>((?:(?!<answer>).)*?)</answer>|\\boxed\{((?:[^{}]++|\{(?2)\})*+)\}", regex.S)
_HAS_LATEX_MARKS = regex.compile(r"(?<!\\)\$|\\boxed|\\\(|\\\[")


@dataclass
class _Grader:
    """Grades each completion alone. One that takes over `time_limit` seconds gets 0."""

    def __call__(self, completions: list[Any], **fields: Any) -> list[float | None]:
        rewards = []
        for index, completion in enumerate(completions):
            text = completion if isinstance(completion, str) else completion[-1]["content"]
            record = {name: values[index] for name, values in fields.items() if isinstance(values, list)}
            try:
                rewards.append(self.grade(text, record))
            except TimeoutError:
                warnings.warn(f"{self} ran out of time on a completion, which gets 0.", stacklevel=1)
                rewards.append(0.0)
        return rewards

    def grade(self, text: str, record: Mapping[str, Any]) -> float | None:
        raise NotImplementedError


@dataclass
class Pattern(_Grader):
    """1 if the whole completion, without the white space around it, matches a regular expression. `.` matches all."""

    pattern: str
    time_limit: float = 10.0

    def __post_init__(self) -> None:
        _check_settings(self.time_limit, self.pattern)

    def grade(self, text: str, record: Mapping[str, Any]) -> float:
        return float(bool(regex.fullmatch(self.pattern, text.strip(), regex.S, timeout=self.time_limit)))


@dataclass
class ExactAnswer(_Grader):
    """1 if the completion's answer is the record's, or one of its list. None if the record has none.

    Args:
        field: That of the record's answer. By default the first of `ANSWER_FIELDS` that it has.
        pattern: A regular expression whose last match, or that match's group, is the completion's answer. By default
            it is the last in <answer> tags or in \\boxed{}, or else all of the text after any </think>.
    """

    field: str | None = None
    pattern: str | None = None
    time_limit: float = 10.0

    def __post_init__(self) -> None:
        _check_settings(self.time_limit, self.pattern)

    def grade(self, text: str, record: Mapping[str, Any]) -> float | None:
        references = _references(record, self.field)
        if not references:
            return None
        if self.pattern is None:
            answer, references = self._marked_answer(text), list(map(self._marked_answer, references))
        else:
            answer = self._last_match(regex.compile(self.pattern, regex.S), text) or ""
        return float(_normalised_answer(answer) in map(_normalised_answer, references))

    def _marked_answer(self, text: str) -> str:
        text = text.rpartition("</think>")[2]
        return self._last_match(_MARKED_ANSWER, text) or text.strip()

    def _last_match(self, pattern: Any, text: str) -> str | None:
        matches = list(pattern.finditer(text, timeout=self.time_limit))
        return matches[-1][matches[-1].lastindex or 0].strip() if matches else None


@dataclass
class Math(_Grader):
    """1 if the completion's result equals the record's, as math-verify judges: ½ is 0.5. None if it cannot read that.

    Args:
        field: As for `ExactAnswer`.
    """

    field: str | None = None
    time_limit: float = 10.0

    def __post_init__(self) -> None:
        _check_settings(self.time_limit)
        if find_spec("math_verify") is None:
            raise UserError("The reward `math` needs math-verify. In a clone, run: pip install '.[math]'")

    def grade(self, text: str, record: Mapping[str, Any]) -> float | None:
        rewards = []
        for reference in _references(record, self.field):
            if not _HAS_LATEX_MARKS.search(reference):
                reference = f"${reference}$"
            rewards.append(_grade_in_process(reference, text.rpartition("</think>")[2], self.time_limit))
        return max((reward for reward in rewards if reward is not None), default=None)


READY = {"exact_answer": ExactAnswer, "pattern": Pattern, "math": Math}


def _check_settings(time_limit: Any, pattern: Any = None) -> None:
    if not isinstance(time_limit, int | float) or not 0 < time_limit < math.inf:
        raise UserError(f"time_limit must be a number of seconds above 0, not {time_limit!r}.")
    try:
        regex.compile("" if pattern is None else pattern)
    except (regex.error, TypeError) as error:
        raise UserError(f"The pattern {pattern!r} is no regular expression: {error}.") from None


def _normalised_answer(answer: str) -> str:
    """Saving a file may write 12 as 12.0, and an accent as a character of its own."""
    return regex.sub(r"^(-?\d+)\.0+$", r"\1", unicodedata.normalize("NFC", answer))


def _references(record: Mapping[str, Any], field: str | None) -> list[str]:
    """The record's right answers as text. Of a worked solution in GSM8K's form, only the result after #### counts."""
    spellings = {folded(name): name for name in record}
    names = [spellings[folded(name)] for name in ([field] if field else ANSWER_FIELDS) if folded(name) in spellings]
    if not names:
        own = {name: None for name in record if name not in ("prompts", "completion_ids")}
        wanted = f"field {field!r}" if field else "answer"
        raise UserError(f"the records have no {wanted} among their fields, {field_names(own)}. Set the reward's field.")
    value = next((record[name] for name in names if has_content(record[name])), None)
    values = value if isinstance(value, list) else [value]
    if isinstance(values[0], dict):
        last = MessageParser().parse(values, names[0]).messages[-1]
        values = [last["content"]] if last["role"] == "assistant" else []
    texts = (label_key(each).rpartition("####")[2].strip() for each in values if not is_missing(each))
    return list(filter(None, texts))


def _grade_in_process(reference: str, text: str, time_limit: float) -> float | None:
    process = _grading_process()
    with suppress(BrokenPipeError):
        print(json.dumps([reference, text, time_limit]), file=process.stdin, flush=True)
    line = process.stdout.readline()
    if not line:
        _grading_process.cache_clear()
        _end(process)
        raise TimeoutError
    return json.loads(line)


@cache
def _grading_process() -> Any:
    command = [sys.executable, str(Path(__file__).with_name("math_grader.py"))]
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    # In a session of its own, it outlives the Ctrl-C after which the run finishes its update.
    process: Any = subprocess.Popen(command, text=True, start_new_session=True, **pipes)
    atexit.register(_end, process)
    if process.stdout.readline() != "ready\n":
        raise UserError(f"math-verify does not start. To see why, run: {' '.join(command)}")
    return process


def _end(process: Any) -> None:
    process.kill()
    with suppress(BrokenPipeError), process:  # It closes the pipes, and waits.
        pass
