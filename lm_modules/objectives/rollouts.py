"""An update's completions with their rewards: the advantages and metrics that follow, and the log of examples."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pytorch_lightning import LightningModule, Trainer

from ..callbacks.core.base import Callback
from ..callbacks.core.console import warn
from ..callbacks.core.metrics import add_text
from ..models.layers.heads import Mean
from .reward_functions import Logged
from .sampling import Completion

STD_EPSILON = 1e-4
SHOWN_COMPLETIONS = 4
UPDATES_WITHOUT_SIGNAL = 3  # After so many at a run's start, the user is told.


class Group(NamedTuple):
    """The results for one prompt, as all ranks get them."""

    by_function: dict[str, list[float | None]]  # Each function's reward for each completion.
    rewards: list[float | None]  # Their weighted sum, or None if no function applies.
    lengths: list[int]
    cut_off: list[bool]

    @property
    def known(self) -> list[float]:
        return [reward for reward in self.rewards if reward is not None]

    @property
    def has_signal(self) -> bool:
        return len(set(self.known)) > 1


class RankResults(NamedTuple):
    groups: list[Group]
    entropy: float  # Summed over the tokens.
    logged_metrics: dict[str, list[float]]


@dataclass
class Rollouts:
    """What GRPO has sampled and scored for one update.

    Attributes:
        completions, advantages: This rank's, group after group.
        groups: This rank's too.
        logged: What its reward functions have logged.
        metrics: Over all ranks.
    """

    completions: list[Completion]
    advantages: list[float]
    groups: list[Group]
    logged: Logged
    metrics: dict[str, Mean]

    def examples(self) -> str:
        """A few completions of one prompt with their rewards, from the best to the worst."""
        number = next((number for number, group in enumerate(self.groups) if group.has_signal), 0)
        group = self.groups[number]
        size = len(group.rewards)
        ranked = sorted(range(size), key=lambda member: self.advantages[number * size + member], reverse=True)
        shown = dict.fromkeys(ranked[: SHOWN_COMPLETIONS // 2] + ranked[-SHOWN_COMPLETIONS // 2 :])
        content = self.completions[number * size].prompt.content
        if not isinstance(content, str):
            content = "\n".join(f"{message['role']}: {message.get('content')}" for message in content)
        parts = [content]
        for member in shown:
            row = number * size + member
            values = {"reward": group.rewards[member]} | {name: x[member] for name, x in group.by_function.items()}
            values |= {name: x[row] for name, x in self.logged.extra.items() if len(x) == len(self.completions)}
            words = [f"{name} {x:.4g}" if isinstance(x, float) else f"{name} {x}" for name, x in values.items()]
            words += ["cut off"] if group.cut_off[member] else []
            parts.append(f"--- {', '.join(words)}\n{self.completions[row].text}")
        return "\n".join(parts)


def make_group(
    completions: Sequence[Completion], by_function: dict[str, list[float | None]], weights: Sequence[float]
) -> Group:
    rewards: list[float | None] = []
    for values in zip(*by_function.values(), strict=True):
        terms = [weight * value for weight, value in zip(weights, values, strict=True) if value is not None]
        rewards.append(sum(terms) if terms else None)
    return Group(by_function, rewards, [len(each.ids) for each in completions], [each.cut_off for each in completions])


def advantages_of(groups: Sequence[Group], all_groups: Sequence[Group], scale: str) -> list[float]:
    """Each reward less its group's mean, over the deviation within the `group`, within the whole `batch`, or `none`."""
    advantages = []
    everything = [reward for group in all_groups for reward in group.known]
    batch_deviation = statistics.stdev(everything) if scale == "batch" and len(everything) > 1 else 0.0
    for group in groups:
        if not group.has_signal:
            advantages += [0.0] * len(group.rewards)
            continue
        mean, deviation = statistics.fmean(group.known), statistics.stdev(group.known)
        divisor = {"group": deviation + STD_EPSILON, "batch": batch_deviation + STD_EPSILON, "none": 1.0}[scale]
        advantages += [0.0 if reward is None else (reward - mean) / divisor for reward in group.rewards]
    return advantages


def metrics_of(results: Sequence[RankResults]) -> dict[str, Mean]:
    values: dict[str, list[Any]] = {"reward": []}
    groups = [group for result in results for group in result.groups]
    for group in groups:
        values["reward"] += group.known
        for name, rewards in group.by_function.items():
            values.setdefault(f"reward/{name}", []).extend(reward for reward in rewards if reward is not None)
    values["completion_length"] = [length for group in groups for length in group.lengths]
    values["cut_off"] = [flag for group in groups for flag in group.cut_off]
    values["no_signal"] = [not group.has_signal for group in groups]
    for result in results:
        for name, numbers in result.logged_metrics.items():
            values.setdefault(f"logged/{name}", []).extend(numbers)
    metrics = {name: Mean(sum(numbers), len(numbers)) for name, numbers in values.items()}
    return metrics | {"entropy": Mean(sum(result.entropy for result in results), metrics["completion_length"].total)}


class RolloutLog(Callback):
    """Log a few completions at each logged step, and warn of a run that has nothing to learn from."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._updates_without_signal: int | None = 0  # None once an update has had some.

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        rollouts = getattr(getattr(batch, "prompts", None), "rollouts", None)
        if not (self.clock.updated and isinstance(rollouts, Rollouts)):
            return
        if self.clock.logs_now(trainer):
            add_text(trainer, "completions", rollouts.examples())
        without_signal, groups = rollouts.metrics["no_signal"]
        if without_signal < groups or self._updates_without_signal is None:
            self._updates_without_signal = None
            return
        self._updates_without_signal += 1
        if self._updates_without_signal == UPDATES_WITHOUT_SIGNAL:
            cut_off, completions = rollouts.metrics["cut_off"]
            warn(
                trainer,
                f"In {UPDATES_WITHOUT_SIGNAL} updates no group's rewards have differed, so the model has learnt "
                f"nothing. {cut_off / completions:.0%} of the completions are cut off. Check the reward on these, or "
                f"try easier prompts, SFT first, or a larger group_size or max_new_tokens:\n{rollouts.examples()}",
            )
