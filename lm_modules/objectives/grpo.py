"""Group relative policy optimisation (Shao et al., 2024), with TRL's loss and defaults."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch
from pytorch_lightning import Trainer
from torch import nn

from ..batch import Batch, Prompt
from ..callbacks.core.base import find
from ..callbacks.core.ranks import all_gather, on_any_rank
from ..callbacks.run_checkpoint import RunCheckpoint
from ..errors import UserError, require_positive
from ..inference.sampling import SamplingParams
from ..models.module import LanguageModel
from ..models.network import Network, Scores
from ..models.objective import Objective
from .log_probs import TokenLogProbs, can_share_prompts, completion_log_probs
from .reference import reference_modules, reference_network
from .reward_functions import Logged, RewardError, TrainerState, reward_functions
from .rollouts import Group, RankResults, RolloutLog, Rollouts, advantages_of, make_group, metrics_of
from .sampling import Completion, prompts_of, sample_completions, trainer_of

LossType = Literal["dapo", "grpo", "dr_grpo", "bnpo"]
Scale = Literal["group", "batch", "none"]
_NOT_RECORDED = ("generation_batch_size", "reward_time_limit")  # They change no update.


@dataclass(eq=False)
class GRPO(Objective):
    """Samples a group of completions for each prompt, and makes those with the higher rewards likelier.

    Each update samples anew, so the ratio that PPO clips is always 1.

    Args:
        rewards: Functions as TRL takes them, their import paths, or `exact_answer`, `math` and `{pattern: REGEX}`.
        reward_weights: A weight for each. By default 1.
        group_size: The completions of each prompt.
        max_new_tokens: The most tokens in a completion.
        temperature: Divides the logits, in sampling and in the loss.
        top_k: Sample from this many of the likeliest tokens. 0 sets no limit.
        top_p: Then, from the fewest whose probabilities add up to this.
        beta: The weight of the KL term, which holds the model to its first weights. 0 needs no reference.
        loss_type: The tokens' losses are averaged over the update (`dapo`), within each completion first (`grpo`) or
            within each micro-batch first (`bnpo`), or divided by the completions times max_new_tokens (`dr_grpo`).
        scale_rewards: Divide an advantage by the rewards' standard deviation in its `group`, in the update's whole
            `batch`, or by `none`.
        mask_truncated_completions: Train on no completion that was cut off. Its reward still counts for its group.
        val_group_size: The completions of each held-out prompt. By default `group_size`.
        generation_batch_size: The most completions that one device samples at once. It changes only speed and memory.
        reward_time_limit: The seconds after which a call of a reward function stops the run. None sets no limit.
    """

    rewards: Sequence[Any] = ()
    reward_weights: Sequence[float] | None = None
    group_size: int = 8
    max_new_tokens: int = 512
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    beta: float = 0.0
    loss_type: LossType = "dapo"
    scale_rewards: Scale = "group"
    mask_truncated_completions: bool = False
    val_group_size: int | None = None
    generation_batch_size: int = 64
    reward_time_limit: float | None = 600.0

    data_form = "prompts"
    uses_dropout = False
    constant_modules = ("reference",)
    best_metric = ("val/reward", "max")

    def __post_init__(self) -> None:
        if not isinstance(self.rewards, list | tuple):
            self.rewards = [self.rewards]
        if not self.rewards:
            raise UserError("GRPO needs a reward. Give --objective.rewards '[exact_answer]' or '[module.function]'.")
        self._functions = reward_functions(self.rewards)
        self._weights = [1.0] * len(self.rewards) if self.reward_weights is None else list(self.reward_weights)
        if len(self._weights) != len(self.rewards) or not all(map(math.isfinite, self._weights)):
            raise UserError(
                f"reward_weights is {self._weights}. Give a number for each of {len(self.rewards)} rewards."
            )
        if self.group_size < 2:
            raise UserError(f"group_size must be at least 2, for rewards to compare, not {self.group_size}.")
        require_positive(max_new_tokens=self.max_new_tokens, generation_batch_size=self.generation_batch_size)
        if self.val_group_size is not None:
            require_positive(val_group_size=self.val_group_size)
        for name in ("temperature", "reward_time_limit"):
            if getattr(self, name) is not None and not 0 < getattr(self, name) < math.inf:
                raise UserError(f"{name} must be a number above 0, not {getattr(self, name)}.")
        if not 0 <= self.beta < math.inf:
            raise UserError(f"beta must be at least 0, not {self.beta}.")
        for name, choices in ("loss_type", get_args(LossType)), ("scale_rewards", get_args(Scale)):
            if getattr(self, name) not in choices:
                raise UserError(f"{name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}.")
        self._params = SamplingParams(self.max_new_tokens, self.temperature, self.top_k, self.top_p)

    def settings(self) -> dict[str, Any]:
        recorded = super().settings()["objective"]
        recorded |= {"rewards": [each.record for each in self._functions], "reward_weights": self._weights}
        return {"objective": {name: value for name, value in recorded.items() if name not in _NOT_RECORDED}}

    def extra_modules(self, model: LanguageModel) -> dict[str, nn.Module]:
        return reference_modules(model) if self.beta else {}

    def completion_shape(self) -> tuple[int, int]:
        return self.group_size, self.max_new_tokens

    def setup(self, trainer: Trainer) -> None:
        RolloutLog.of(trainer)

    def loss(self, model: LanguageModel, batch: Batch) -> Scores:
        prompts, size = prompts_of(model, batch), self._group_size(model)
        if batch.first_prompt == 0:
            prompts.rollouts = self._roll_out(model, prompts.all, size)
        rollouts: Rollouts = prompts.rollouts
        own = slice(batch.first_prompt * size, (batch.first_prompt + len(batch.inputs)) * size)
        completions, advantages = rollouts.completions[own], rollouts.advantages[own]
        weights, count = self._token_weights(completions)

        # Without the KL term, a completion that has no advantage adds nothing to the gradient.
        rows = [row for row, weight in enumerate(weights) if weight and (self.beta or advantages[row])]
        factors = torch.tensor([[weights[row], advantages[row]] for row in rows] or [[0.0, 0.0]], device="cpu")
        weight, advantage = factors.to(batch.inputs.device, non_blocking=batch.inputs.is_cuda).unbind(1)
        metrics: dict[str, Any] = dict(rollouts.metrics)
        if not (self.beta or torch.is_grad_enabled()):  # The loss is then known without a pass.
            known = -sum(weights[row] * advantages[row] * len(completions[row].ids) for row in rows)
            return Scores(weight.new_full((), known), metrics=metrics, count=count)

        log_probs_of = self._log_probs_function(model, [completions[row] for row in rows], batch.inputs.device)
        if self.beta:
            with reference_network(model) as network:
                reference = log_probs_of(network).values
            torch.clear_autocast_cache()  # Its copies of the adapters were made without gradients.
        log_probs, owner, is_token = log_probs_of(model.network)
        weight = weight[owner] * is_token
        ratio = (log_probs - log_probs.detach()).exp()  # It is 1, with the gradient of the log-probability.
        total = -(weight * advantage[owner] * ratio).sum()
        if self.beta:
            kl = (weight * ratio * ((reference - log_probs).expm1() - (reference - log_probs))).sum()
            total, metrics["kl"] = total + self.beta * kl, kl.detach() / max(count, 1)
        return Scores(total, metrics=metrics, count=count)

    def _group_size(self, model: LanguageModel) -> int:
        trainer = trainer_of(model)
        is_training = trainer.training if trainer else model.training
        return self.group_size if is_training else self.val_group_size or self.group_size

    def _token_weights(self, completions: Sequence[Completion]) -> tuple[list[float], int]:
        """The weight of each completion's tokens in the summed loss, and this batch's part of the update's divisor."""
        lengths = [0 if each.cut_off and self.mask_truncated_completions else len(each.ids) for each in completions]
        if self.loss_type == "grpo":
            return [length and 1 / length for length in lengths], len(lengths)
        if self.loss_type == "bnpo":
            return [length and 1 / sum(lengths) for length in lengths], int(bool(lengths))
        count = sum(lengths) if self.loss_type == "dapo" else len(lengths) * self.max_new_tokens
        return [float(length > 0) for length in lengths], count

    def _log_probs_function(
        self, model: LanguageModel, completions: Sequence[Completion], device: torch.device
    ) -> Callable[[Network], TokenLogProbs]:
        shares = can_share_prompts(model.network, completions)
        if model.network.is_sharded:
            shares = not on_any_rank(model.trainer, not shares)
        return lambda network: completion_log_probs(network, completions, self.temperature, shares, device)

    def _roll_out(self, model: LanguageModel, prompts: list[Prompt], size: int) -> Rollouts:
        """Sample and score. The ranks then exchange their results, or all raise the error that one has met."""
        trainer, logged = trainer_of(model), Logged()
        outcome: RankResults | UserError
        try:
            window, batch_size = model.context_window, self.generation_batch_size
            completions, entropy = sample_completions(model, prompts, size, self._params, batch_size, window)
            groups = self._score(completions, size, _trainer_state(trainer), logged)
            outcome = RankResults(groups, entropy, dict(logged.metrics))
        except UserError as error:
            outcome = error

        results = []
        for result in all_gather(trainer, outcome) if trainer else [outcome]:
            if isinstance(result, RewardError) and trainer:
                raise _with_saved_run(trainer, result) from (result.__cause__ if result is outcome else None)
            if isinstance(result, UserError):
                raise result
            results.append(result)
        if trainer and trainer.distributed_sampler_kwargs:  # Under tensor parallelism, neighbours share their prompts.
            results = results[:: trainer.world_size // trainer.distributed_sampler_kwargs["num_replicas"]]
        all_groups = [group for result in results for group in result.groups]
        advantages = advantages_of(groups, all_groups, self.scale_rewards)
        return Rollouts(completions, advantages, groups, logged, metrics_of(results))

    def _score(self, completions: list[Completion], size: int, state: TrainerState, logged: Logged) -> list[Group]:
        rewards = {each.name: each(completions, state, logged, self.reward_time_limit) for each in self._functions}
        groups = []
        for start in range(0, len(completions), size):
            by_function = {name: values[start : start + size] for name, values in rewards.items()}
            groups.append(make_group(completions[start : start + size], by_function, self._weights))
        return groups


def _trainer_state(trainer: Trainer | None) -> TrainerState:
    if trainer is None:
        return TrainerState()
    firsts = trainer.is_global_zero, trainer.local_rank == 0
    return TrainerState(trainer.global_step, trainer.max_steps, trainer.current_epoch, *firsts)


def _with_saved_run(trainer: Any, error: RewardError) -> RewardError:
    """Save the updates so far, since the failed one has changed nothing yet, and add that to the error."""
    if trainer.state.fn != "fit" or not hasattr(trainer.datamodule, "step_back"):
        return error
    if trainer.training:
        trainer.datamodule.step_back()
    saved = [path for saver in find(trainer, RunCheckpoint) if (path := saver.save_before_failure(trainer))]
    if not saved:
        return error
    return RewardError(f"{error} The run is saved in {saved[0]}. Mend the function, and give the same command again.")
