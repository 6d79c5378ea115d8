"""Find reward functions by their names, and call them as TRL does. A fault in one is told with its name and record."""

import asyncio
import inspect
import math
import os
import signal
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import cache, partial
from itertools import groupby
from pkgutil import resolve_name
from typing import Any

from torch import nn

from ..data.examples.values import shown
from ..errors import UserError
from .rewards import READY
from .sampling import Completion

_ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")


class RewardError(UserError):
    """A reward function has failed."""


class _OutOfTime(BaseException):
    """It is no `Exception`, so that a function which catches all of those does not go on."""


@dataclass
class TrainerState:
    """The attributes of transformers' class that tell a reward function how far the run is."""

    global_step: int = 0
    max_steps: int = 0
    epoch: float = 0
    is_world_process_zero: bool = True
    is_local_process_zero: bool = True


@dataclass
class Logged:
    """What the functions have given to `log_extra`, a value for each completion, and to `log_metric`."""

    extra: dict[str, list[Any]] = field(default_factory=dict)
    metrics: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    def log_extra(self, column: str, values: Sequence[Any]) -> None:
        self.extra.setdefault(str(column), []).extend(values)

    def log_metric(self, name: str, value: float) -> None:
        self.metrics[str(name)].append(float(value))


@dataclass(frozen=True)
class RewardFunction:
    """A function with the name under which it is logged, and with what a run records of it."""

    name: str
    function: Callable[..., Any]
    record: Any

    def __call__(
        self, completions: Sequence[Completion], state: TrainerState, logged: Logged, time_limit: float | None
    ) -> list[float | None]:
        """A reward for each completion, or None where the function does not apply."""
        if not completions:
            return []
        try:
            with _time_limit(time_limit):
                result = self._call(completions, state, logged)
        except _OutOfTime:
            cause = f"ran for over {time_limit:g} s, the objective's reward_time_limit"
            raise self._error(completions, cause) from None
        except Exception as error:
            raise self._error_at_record(error, completions, state, time_limit) from error

        result = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(result, list | tuple) or len(result) != len(completions):
            what = f"{len(result)} rewards" if isinstance(result, list | tuple) else shown(result)
            raise self._error(completions, f"returned {what} for {len(completions)} completions")
        for value, completion in zip(result, completions, strict=True):
            if value is not None and not _is_finite_number(value):
                cause = f"returned {shown(value)} for the completion {shown(completion.text)}"
                raise self._error([completion], f"{cause}. A reward is a finite number, or None")
        return [None if value is None else float(value) for value in result]

    def _call(self, completions: Sequence[Completion], state: TrainerState, logged: Logged) -> Any:
        prompts = [each.prompt for each in completions]
        arguments = {name: [prompt.fields[name] for prompt in prompts] for name in prompts[0].fields}
        taken = arguments.keys() & _ARGUMENTS
        if taken:
            raise UserError(f"the field {min(taken)!r} has the name of an argument. List it in data.ignore_keys.")
        replies = [
            each.text if isinstance(each.prompt.content, str) else [{"role": "assistant", "content": each.text}]
            for each in completions
        ]
        contents, ids = [prompt.content for prompt in prompts], [list(each.ids) for each in completions]
        given: Any = contents, replies, ids, state, logged.log_extra, logged.log_metric
        arguments |= dict(zip(_ARGUMENTS, given, strict=True))
        parameters = inspect.signature(self.function).parameters
        if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            arguments = {name: value for name, value in arguments.items() if name in parameters}
        result = self.function(**arguments)
        if inspect.iscoroutine(result):
            return asyncio.run_coroutine_threadsafe(result, _event_loop()).result()
        return result

    def _error_at_record(
        self, error: Exception, completions: Sequence[Completion], state: TrainerState, time_limit: float | None
    ) -> RewardError:
        """Call the function with one record after another, to find the first at which it raises."""
        for _, members in groupby(completions, lambda each: each.prompt):
            group = list(members)
            try:
                with _time_limit(time_limit):
                    self._call(group, state, Logged())
            except _OutOfTime:
                break
            except Exception as own_error:
                completions, error = group, own_error
                break
        if isinstance(error, UserError):
            return self._error(completions, f"failed: {str(error).removesuffix('.')}")
        frame = traceback.extract_tb(error.__traceback__)[-1]
        where = "" if frame.filename == __file__ else f" ({frame.filename}, line {frame.lineno})"
        return self._error(completions, f"raised {type(error).__name__}: {error}{where}")

    def _error(self, completions: Sequence[Completion], cause: str) -> RewardError:
        prompt = completions[0].prompt
        others = len({each.prompt.place for each in completions}) - 1
        content = prompt.content if isinstance(prompt.content, str) else prompt.content[-1].get("content")
        place = f"{prompt.place} ({shown(content)})" + (f", with {others} more records" if others else "")
        return RewardError(f"{place}: the reward {self.name} {cause}.")


def reward_functions(settings: Sequence[Any]) -> list[RewardFunction]:
    """Each setting is a function, a name in `READY`, an import path, or a name or path with its arguments as a mapping.

    This imports code. So give it only what the user wrote, and nothing that a checkpoint holds.
    """
    found: dict[str, RewardFunction] = {}
    for setting in settings:
        function = _function_of(setting)
        name = _name_of(function)
        record: Any = name
        if type(function) in READY.values():
            record = {name: {key: value for key, value in asdict(function).items() if key != "time_limit"}}
        number = 1
        while (unique := name if number == 1 else f"{name}_{number}") in found:
            number += 1
        found[unique] = RewardFunction(unique, function, record)
    return list(found.values())


def _function_of(setting: Any) -> Any:
    function = setting
    if isinstance(setting, Mapping) and len(setting) == 1:
        [(name, arguments)] = setting.items()
        maker = READY.get(name) or _imported(name)
        function = _made(name, maker, {} if arguments is None else arguments)
    elif isinstance(setting, str):
        function = READY.get(setting) or _imported(setting)
    if isinstance(function, type):
        function = _made(_name_of(function) if function is setting else setting, function, {})
    if not callable(function) or isinstance(function, nn.Module):
        raise UserError(
            f"A reward is a function, its import path, or one of {', '.join(READY)}, and not {shown(setting)}. "
            "Give arguments as {name: {argument: value}}. Call a reward model from a function."
        )
    return function


def _made(name: str, maker: Callable[..., Any], arguments: Any) -> Any:
    try:
        return maker(**arguments) if isinstance(arguments, Mapping) else maker(arguments)
    except TypeError as error:
        raise UserError(f"The reward {name} does not take these arguments: {error}.") from None


def _imported(path: Any) -> Any:
    if os.getcwd() not in sys.path:  # A user's file lies there. As the last entry, it hides no installed module.
        sys.path.append(os.getcwd())
    try:
        return resolve_name(path)
    except Exception as error:  # Importing runs the user's module.
        raise UserError(
            f"The reward {path} cannot be imported ({type(error).__name__}: {error}). "
            f"Give module.function, or one of {', '.join(READY)}."
        ) from None


def _name_of(function: Any) -> str:
    while isinstance(function, partial):
        function = function.func
    ready = [name for name, kind in READY.items() if type(function) is kind]
    return ready[0] if ready else getattr(function, "__name__", type(function).__name__).strip("<>")


def _is_finite_number(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return False


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the whole run, since a client that an async function keeps is tied to its loop."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="rewards", daemon=True).start()
    return loop


@contextmanager
def _time_limit(seconds: float | None) -> Iterator[None]:
    """Raise `_OutOfTime` after so long. That takes a signal, and so the main thread of a POSIX system."""
    if seconds is None or os.name != "posix" or threading.current_thread() is not threading.main_thread():
        yield
        return

    def interrupt(*_: Any) -> None:
        raise _OutOfTime

    # Not SIGALRM, which graders set for their own limits.
    timer = threading.Timer(seconds, signal.pthread_kill, (threading.get_ident(), signal.SIGVTALRM))
    before = signal.signal(signal.SIGVTALRM, interrupt)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        signal.signal(signal.SIGVTALRM, before)
