"""Load lm-eval's tasks and run them. lm-eval is optional, so it is imported only inside functions."""

import difflib
import io
import random
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ..callbacks.core.run_state import get_random_state, set_random_state
from ..errors import NEAR, UserError
from ..models.module import LanguageModel

if TYPE_CHECKING:
    from .adapter import LMEvalAdapter

# 1,000 resamplings give the standard error of a perplexity to 2%. lm-eval's default of 100,000 can take minutes.
BOOTSTRAP_ITERS = 1000


def evaluate(
    model: LanguageModel,
    tasks: str | Sequence[str],
    max_length: int | None = None,
    batch_size: int = 32,
    **settings: Any,
) -> dict[str, Any]:
    """Score a model on lm-eval's tasks, and return lm-eval's report. Its scores are under `results`.

    `settings` are `include_path`, `limit`, `num_fewshot`, `apply_chat_template`, `system` and
    `confirm_run_unsafe_code`. The global random state is left as it is.
    """
    loaded = Tasks(tasks, **settings)
    from .adapter import LMEvalAdapter  # After `Tasks`, which explains a missing lm-eval.

    return loaded.run(LMEvalAdapter(model, max_length, batch_size))


class Tasks:
    """Tasks that are loaded, data included, and can be run any number of times with the same requests.

    Args:
        names: Names of lm-eval's tasks, groups or tags, patterns for them, or task files. One string may have commas.
        include_path: A folder of task files, whose names `names` may use.
        limit: Score only so many records of each task, or if it is below 1, that share of them.
        num_fewshot: Few-shot examples before each question. None leaves it to each task.
        apply_chat_template: Ask through the model's chat template, with the examples as earlier turns.
        system: A system prompt.
        confirm_run_unsafe_code: Allow tasks that run the code that the model writes.
    """

    def __init__(
        self,
        names: str | Sequence[str],
        include_path: str | Path | None = None,
        limit: float | None = None,
        num_fewshot: int | None = None,
        apply_chat_template: bool = False,
        system: str | None = None,
        confirm_run_unsafe_code: bool = False,
    ) -> None:
        if find_spec("lm_eval") is None:
            raise UserError("Benchmarks need lm-eval. Install it with `pip install lm-eval`.")
        if limit is not None and not (0 < limit < 1 or (limit >= 1 and float(limit).is_integer())):
            raise UserError(f"limit must be a number of records, or a share between 0 and 1, not {limit}.")
        if num_fewshot is not None and num_fewshot < 0:
            raise UserError(f"num_fewshot must be at least 0, not {num_fewshot}.")
        if isinstance(names, str):
            names = names.split(",")
        names = list(dict.fromkeys(name.strip() for name in names if name.strip()))
        if not names:
            raise UserError("There is no task to run. Name at least one, such as lambada_openai.")

        with _isolated_from_caller():
            self._loaded = _load_tasks(names, include_path)
        for name, task in self._loaded["tasks"].items():
            if task.get_config("unsafe_code") and not confirm_run_unsafe_code:
                raise UserError(
                    f"The task {name} runs the code that the model writes. "
                    "Only `evaluate` allows that, with --confirm_run_unsafe_code true."
                )
            # lm-eval's rule: the user's number overrides the task's, unless that is 0.
            own_fewshot = task.get_config("num_fewshot")
            if own_fewshot == 0 and num_fewshot:
                warnings.warn(f"The task {name} takes no examples, so num_fewshot does not apply to it.", stacklevel=2)
            elif num_fewshot is not None or own_fewshot is None:
                task.set_config("num_fewshot", num_fewshot or 0)
        self._options = {
            "limit": limit,
            "bootstrap_iters": BOOTSTRAP_ITERS,
            "log_samples": False,
            "apply_chat_template": apply_chat_template,
            "fewshot_as_multiturn": apply_chat_template,
            "system_instruction": system,
            "confirm_run_unsafe_code": confirm_run_unsafe_code,
        }

    def run(self, adapter: "LMEvalAdapter", **options: Any) -> dict[str, Any]:
        """lm-eval's report. Its scores are under `results`. `options` go to `lm_eval.evaluate`."""
        import lm_eval
        from lm_eval.defaults import DEFAULT_OTHER_SEED

        with _isolated_from_caller():
            for task in self._loaded["tasks"].values():
                task.set_fewshot_seed(DEFAULT_OTHER_SEED)
            return lm_eval.evaluate(adapter, self._loaded, **self._options | options)

    def run_quietly(self, adapter: "LMEvalAdapter", **options: Any) -> dict[str, Any]:
        """Like `run`, but compute no standard errors, and hide lm-eval's progress bars, which have no switch."""
        with redirect_stderr(io.StringIO()):
            return self.run(adapter, bootstrap_iters=0, **options)

    def dry_run(self, model: LanguageModel, max_length: int | None, batch_size: int, **options: Any) -> list[str]:
        """Raise the errors that `run` would, and return its warnings. The model does not run, and may be empty."""
        from .adapter import DryRunAdapter

        with _as_user_error("The tasks cannot run"), warnings.catch_warnings(record=True) as caught:
            self.run_quietly(DryRunAdapter(model, max_length, batch_size), **options)
        messages = [str(warning.message) for warning in caught if warning.category is UserWarning]
        return list(dict.fromkeys(messages))


def _load_tasks(names: list[str], include_path: str | Path | None) -> Any:
    from lm_eval.tasks import TaskManager

    folder = None
    if include_path is not None:
        folder = Path(include_path).expanduser()
        if not folder.is_dir():
            raise UserError(f"include_path is {include_path}, which is not a folder.")
    files = [name for name in names if name.endswith((".yaml", ".yml"))]
    for file in files:
        if not Path(file).expanduser().is_file():
            raise UserError(f"There is no task file {file}.")

    # Indexing lm-eval's own 14,000 files takes many seconds, and a local task needs none of them. A group may.
    manager = TaskManager(include_path=folder, include_defaults=False)
    task_files = [file for file in files if not re.search(rb"(?m)^group:", Path(file).expanduser().read_bytes())]
    if not set(names) <= set(manager.all_subtasks + task_files):
        manager = TaskManager(include_path=folder)

    chosen: list[str] = []
    for name in names:
        matches = [name] if name in files else manager.match_tasks([name])
        if not matches:
            raise _unknown_task(name, manager.all_tasks, folder)
        chosen += matches
    with _as_user_error(f"Cannot load {', '.join(names)}"):
        return manager.load(list(dict.fromkeys(chosen)))


def _unknown_task(name: str, known: list[str], folder: Path | None) -> UserError:
    close = difflib.get_close_matches(name, known, 1, NEAR)
    hint = f"Did you mean {close[0]}?" if close else "`lm-eval ls tasks` lists lm-eval's own."
    message = f"There is no task {name}. {hint}"
    if folder:
        message += f" A broken file in {folder} is passed over: give its path as the task to see why."
    return UserError(message)


@contextmanager
def _as_user_error(prefix: str) -> Iterator[None]:
    """Turn any error into a one-line `UserError`. A task is a program with a data set, and may fail in any way."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{prefix}: {type(error).__name__}: {' '.join(str(error).split())}") from error


@contextmanager
def _isolated_from_caller() -> Iterator[None]:
    """Seed the global generators as lm-eval's command does, and restore them after. Prints go to standard error."""
    from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED

    cpu = torch.device("cpu")
    before = get_random_state(cpu)
    random.seed(DEFAULT_RANDOM_SEED)
    np.random.seed(DEFAULT_OTHER_SEED)
    torch.default_generator.manual_seed(DEFAULT_OTHER_SEED)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        set_random_state(before, cpu)
