"""Inference inside a Trainer: callbacks that log benchmark scores and text samples, and the rank sync they need."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from numbers import Real
from typing import Any, TypeVar

from pytorch_lightning import LightningModule, Trainer
from tqdm import tqdm

from ..batch import IGNORE, Batch
from ..callbacks.core.base import Callback
from ..callbacks.core.console import report, warn
from ..callbacks.core.internals import run_ends
from ..callbacks.core.metrics import add_row, add_text
from ..callbacks.core.ranks import all_gather, on_any_rank
from ..data.examples.chat import Chat
from ..data.tokenizers import Tokenizer
from ..errors import UserError, require_positive
from ..models.module import LanguageModel
from .generation import prefill
from .tasks import Tasks
from .text import TextGenerator, stream, tokenizer_of

SAMPLE_PROMPT_TOKENS = 16  # How much of a batch of plain text serves as a sample's prompt.

Item = TypeVar("Item")
Result = TypeVar("Result")


class Benchmarks(Callback):
    """Run lm-eval's tasks at an interval and at the end, and log each score as `benchmark/TASK/METRIC`.

    The ranks divide the work. Training goes exactly as it would without it.

    Args:
        tasks: Names of lm-eval's tasks or groups, or task files, as a list or with commas between them.
        every_n_steps: Run them after every so many updates. None runs them only at the end.
        limit: Score only so many records of each task, or if it is below 1, that share of them.
        num_fewshot: Few-shot examples before each question. None leaves it to each task.
        include_path: A folder of task files, whose names `tasks` may use.
        apply_chat_template: Ask through the model's chat template.
        max_length: The longest sequence that the model sees. None takes a transformer's context window.
        batch_size: The most requests in a batch.
    """

    def __init__(
        self,
        tasks: str | list[str],
        every_n_steps: int | None = None,
        limit: float | None = None,
        num_fewshot: int | None = None,
        include_path: str | None = None,
        apply_chat_template: bool = False,
        max_length: int | None = None,
        batch_size: int = 32,
    ) -> None:
        if every_n_steps is not None:
            require_positive(every_n_steps=every_n_steps)
        self.tasks = tasks
        self.every_n_steps = every_n_steps
        self.max_length = max_length
        self.batch_size = batch_size
        self._load_tasks = partial(Tasks, tasks, include_path, limit, num_fewshot, apply_chat_template)
        self._loaded: Tasks | None = None
        self._has_unscored_updates = False

    def check(self, model: LanguageModel) -> Tasks:
        """On the first call, load the tasks and tokenize all their requests. The model may be empty."""
        if self._loaded is None:
            tasks = self._load_tasks()
            for message in tasks.dry_run(model, self.max_length, self.batch_size):
                warnings.warn(message, stacklevel=2)
            self._loaded = tasks
        return self._loaded

    def describe(self) -> str:
        """The tasks and their interval, for the summary at a run's start."""
        names = self.tasks if isinstance(self.tasks, str) else ", ".join(self.tasks)
        interval = f"every {self.every_n_steps:,} steps and " if self.every_n_steps else ""
        return f"{names}, {interval}at the end"

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.check(_as_language_model(self, pl_module))
        self._has_unscored_updates = False

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        if not self.clock.updated:
            return
        self._has_unscored_updates = True
        is_due = self.every_n_steps is not None and self.clock.step % self.every_n_steps == 0
        # The last scores cannot wait for `on_train_end`: a run counts as complete once its last checkpoint is written.
        if is_due or run_ends(trainer):
            self._score(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._has_unscored_updates:  # The run was stopped early.
            self._score(trainer, pl_module)

    def _score(self, trainer: Trainer, model: Any) -> None:
        from .adapter import DistributedAdapter  # It imports lm-eval, which is optional.

        self._has_unscored_updates = False
        adapter = DistributedAdapter(model, self.max_length, self.batch_size, partial(map_over_ranks, trainer, model))
        options = {"limit": 2} if trainer.fast_dev_run else {}  # type: ignore[attr-defined]
        try:
            with self.clock.paused():
                results = self.check(model).run_quietly(adapter, **options)["results"]
        except (UserError, OverflowError) as error:  # A diverged model raises these. Training goes on.
            warn(trainer, f"There are no benchmark scores for step {self.clock.step}: {error}")
            return
        add_row(trainer, _benchmark_columns(results))


def _benchmark_columns(results: Mapping[str, Mapping[str, Any]]) -> dict[str, float]:
    """From lm-eval's `METRIC,FILTER` to `benchmark/TASK/METRIC/FILTER`. The filter `none` is left out."""
    columns = {}
    for task, scores in results.items():
        for key, value in scores.items():
            if "," in key and "_stderr," not in key and isinstance(value, Real):
                name = key.removesuffix(",none").replace(",", "/")
                columns[f"benchmark/{task}/{name}"] = float(value)
    return columns


class Samples(Callback):
    """Print and log a short text from the model at each validation, always with the same prompt and seed.

    Args:
        prompt: The text to continue. None takes the start of the validation data, or its first example's prompt.
        max_tokens: The most tokens to generate.
        temperature: Divides the logits. 0 is greedy decoding.
    """

    def __init__(self, prompt: str | None = None, max_tokens: int = 100, temperature: float = 0.8) -> None:
        self.max_tokens = max_tokens
        self.temperature = temperature
        self.prompt: str | Batch | None = prompt  # If None, the first validation batch takes its place.

    def check(self, model: LanguageModel) -> None:
        """Refuse bad settings, a model without a tokenizer, or a prompt that it cannot tokenize, before training."""
        generator = TextGenerator(model, self.max_tokens, temperature=self.temperature)
        if isinstance(self.prompt, str):
            generator.request(self.prompt)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.check(_as_language_model(self, pl_module))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.enable_validation:
            warn(trainer, "This run does not validate, so it logs no samples.")

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, *_: Any, **__: Any
    ) -> None:
        if self.prompt is None:
            self.prompt = Batch.of(batch).to("cpu")

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking:
            return
        model = _as_language_model(self, pl_module)

        def sample_each(prompts: list[Any]) -> list[str]:
            return [sample_text(model, prompt, self.max_tokens, self.temperature) for prompt in prompts]

        try:
            with self.clock.paused():
                [text] = map_over_ranks(trainer, model, sample_each, [self.prompt], groups=[0])
        except UserError as error:
            warn(trainer, f"There is no sample for step {self.clock.step}: {error}")
            return
        add_text(trainer, "sample", text)
        with tqdm.external_write_mode():  # It takes any progress bar off the screen meanwhile.
            report(trainer, f"Sample at step {self.clock.step}:\n{text}")


def sample_text(model: LanguageModel, prompt: Any, max_tokens: int, temperature: float = 0.8, seed: int = 0) -> str:
    """A prompt, followed by its completion up to EOS.

    `prompt` is text, or a batch whose first row supplies it: an example's whole prompt, or the start of plain text.
    """
    if isinstance(prompt, str):
        return prompt + "".join(stream(model, prompt, max_tokens=max_tokens, temperature=temperature, seed=seed))

    tokenizer = tokenizer_of(model)
    inputs, targets = Batch.of(prompt)
    loss_mask = (targets[0] != IGNORE).int()
    first_scored = int(loss_mask.argmax())
    if first_scored > 0:  # An example: its prompt is masked, and its first scored target starts the answer.
        prompt_length = first_scored + 1
        stop = Chat(tokenizer).stop_strings
    else:
        leading_scored = int(loss_mask.cumprod(0).sum())
        prompt_length = min(SAMPLE_PROMPT_TOKENS, max(1, leading_scored))
        stop = []
    ids = inputs[0, :prompt_length].tolist()
    generator = TextGenerator(model, max_tokens, seed, stop, temperature=temperature)
    return _printable_prompt(tokenizer, ids) + "".join(generator.stream(generator.request_from_ids(ids)))


def _printable_prompt(tokenizer: Tokenizer, ids: list[int]) -> str:
    """Detokenize with a line break for special tokens, which have no text. Otherwise a chat's turns run together."""
    text = ""
    for is_text, tokens in groupby(ids, lambda token: token < len(tokenizer.pieces) and bool(tokenizer.pieces[token])):
        if is_text:
            text += "".join(tokenizer.stream(tokens))
        elif text and not text.endswith("\n"):
            text += "\n"
    return text


def _as_language_model(callback: Callback, module: LightningModule) -> LanguageModel:
    if not isinstance(module, LanguageModel):
        raise UserError(f"{type(callback).__name__} needs one of lm-modules' models, not a {type(module).__name__}.")
    return module


def map_over_ranks(
    trainer: Trainer,
    model: LanguageModel,
    function: Callable[[list[Item]], list[Result]],
    items: Sequence[Item],
    groups: Sequence[int],
) -> list[Result]:
    """Compute `function(items)`, which runs the model, with the items divided among the data-parallel ranks.

    All the items that have the same number in `groups` go to one rank. Every rank must make this call. Each gets all
    the results, or raises the `UserError` that any of them met.
    """
    # Tensor-parallel ranks of one replica have the same data-parallel rank, and so the same items.
    layout = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
    own_indices = [index for index, group in enumerate(groups) if group % layout["num_replicas"] == layout["rank"]]

    outcome: dict[int, Result] | UserError
    with trainer.precision_plugin.forward_context(), rank_sync(trainer, model):
        try:
            own_results = function([items[index] for index in own_indices])
            outcome = dict(zip(own_indices, own_results, strict=True))
        except UserError as error:
            outcome = error

    results: dict[int, Result] = {}
    for rank_outcome in all_gather(trainer, outcome):
        if isinstance(rank_outcome, UserError):
            raise rank_outcome
        results = rank_outcome | results  # Where tensor-parallel ranks overlap, the lowest counts.
    return [results[index] for index in range(len(items))]


@contextmanager
def rank_sync(trainer: Trainer, model: LanguageModel) -> Iterator[None]:
    """Let each rank make its own number of forward passes inside the block. Every rank must enter it.

    FSDP and ZeRO-3 gather weights in each pass, so a rank that stopped early would hang the others. Before each pass,
    a rank therefore tells all the others that it is busy. One that has left the block answers each time with a pass
    over a dummy token, until none is busy.
    """

    def announce_busy(*_: object) -> None:
        on_any_rank(trainer, True)

    with model.network.register_forward_pre_hook(announce_busy, prepend=True):
        yield
    while on_any_rank(trainer, False):
        prefill(model, [[0]], model.new_state())
