"""The learning rate as a function of the update's number."""

import math
from typing import TYPE_CHECKING, Any, Literal, get_args

from torch import Tensor

from ._shared.base import Callback, Companion, report, stock_names, warn
from .errors import SettingError, require_at_least

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer

Decay = Literal["exp", "linear", "cosine", "constant", "wsd"]


class BuiltRates(Companion):
    """The learning rates that the module gave its groups. A LearningRateFinder will set them all to one value."""

    runs = "first"

    def on_fit_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self.rates = _rates(trainer)


class LRSchedule(Callback):
    """Warm the learning rate up, then decay it. The first parameter group gets it, and the others keep their ratios.

    Args:
        init: The peak learning rate, reached when the warm-up ends. None takes the optimiser's, or what a
            LearningRateFinder suggests.
        final: The learning rate of the last update. None takes a tenth of the peak.
        warmup_steps: The updates of linear warm-up, or below 1, their fraction of the total.
        decay: The way from the peak to `final`. `exp` is a straight line if either end is 0. `wsd` holds the peak,
            and then falls in a straight line.
        total_steps: The updates that the schedule spans. None takes the length of the run.
        decay_fraction: For `wsd`, the part of the updates after the warm-up that the fall takes.
    """

    def __init__(
        self,
        init: float | None = None,
        final: float | None = None,
        warmup_steps: int | float = 0,
        decay: Decay = "exp",
        total_steps: int | None = None,
        decay_fraction: float = 0.2,
    ) -> None:
        require_at_least(0, init=init, final=final, warmup_steps=warmup_steps)
        require_at_least(1, total_steps=total_steps)
        if decay not in get_args(Decay):
            raise SettingError(f"decay must be one of {', '.join(get_args(Decay))}, not {decay!r}.")
        if warmup_steps > 1 and warmup_steps % 1:
            raise SettingError(f"warmup_steps must be a whole number or a fraction below 1, not {warmup_steps}.")
        if not 0 < decay_fraction <= 1:
            raise SettingError(f"decay_fraction must be above 0 and at most 1, not {decay_fraction}.")
        self.init, self.final, self.warmup_steps = init, final, warmup_steps
        self.decay, self.total_steps, self.decay_fraction = decay, total_steps, decay_fraction
        self._peak = init
        self._total: float = math.inf
        self._saved: dict[str, Any] | None = None
        self._built: BuiltRates | None = None

    def rate(self, step: int, total_steps: float) -> float:
        """The rate of update `step`, counted from 0, in a run of `total_steps`."""
        assert self._peak is not None, "The peak comes from the optimiser, which does not exist yet."
        total = self.total_steps or total_steps
        peak, warmup = self._peak, self._warmup(total)
        final = peak / 10 if self.final is None else self.final
        if step < warmup:
            return peak * (step + 1) / (warmup + 1)
        if self.decay == "constant":
            return peak
        done = min(1.0, (step - warmup) / max(1, total - warmup - 1))
        if self.decay == "exp" and peak > 0 and final > 0:
            return peak * (final / peak) ** done
        if self.decay == "cosine":
            done = (1 - math.cos(math.pi * done)) / 2
        elif self.decay == "wsd":
            done = max(0.0, 1 - (1 - done) / self.decay_fraction)
        return peak * (1 - done) + final * done

    def describe(self, total_steps: float | None) -> str:
        """The schedule in one line, for a run of `total_steps`. It refuses a run whose length it needs and lacks."""
        total = self._length(total_steps)
        peak = "the optimiser's learning rate" if self._peak is None else f"{self._peak:g}"
        if self.decay == "constant":
            line = f"constant at {peak}"
        else:
            final = self._peak / 10 if self.final is None and self._peak is not None else self.final
            end = "a tenth of it" if final is None else f"{final:g}"
            line = f"{self.decay} from {peak} to {end} over {total:,.0f} steps"
        warmup = self._warmup(total)
        return f"{line}, with {warmup:,} of warm-up" if warmup else line

    def setup(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._saved = None
        finders = any("LearningRateFinder" in stock_names(callback) for callback in trainer.callbacks)  # type: ignore[attr-defined]
        self._built = BuiltRates.of(trainer) if finders else None

    def on_fit_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        # These are the rates that the module asks for. A checkpoint's are restored only later.
        rates = self._built.rates if self._built else _rates(trainer)
        first = next((rate for group_rates in rates for rate in group_rates if rate), 0.0)
        self._peak = first if self.init is None else self.init
        self._scales = [[rate / first if first else 1.0 for rate in group_rates] for group_rates in rates]
        if trainer.lr_scheduler_configs:
            name = type(trainer.lr_scheduler_configs[0].scheduler).__name__
            warn(trainer, f"LRSchedule overrides the module's scheduler, {name}, at every step. Remove one of them.")

    def on_train_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if self._built:
            self._take_found_rate(trainer, self._built.rates)
        run_length = _run_length(trainer)
        self._total = self._length(self.total_steps or run_length)
        if (warmup := self._warmup(self._total)) >= run_length > 0 and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            warn(
                trainer,
                f"The warm-up of {warmup:,} steps is longer than the run of {run_length:,.0f}, "
                "so the learning rate never reaches its peak. Lower warmup_steps.",
            )
        if self._saved and self.clock.step and self._saved["schedule"] != self.describe(self._total):
            step, rate = self.clock.step, self.rate(self.clock.step, self._total)
            report(
                trainer,
                f"The learning rate goes from {self._saved['rate']:.4g} to {rate:.4g} after step {step}. "
                f"The schedule was {self._saved['schedule']}, and is now {self.describe(self._total)}.",
            )

    def on_train_batch_start(self, trainer: "Trainer", *_: Any, **__: Any) -> None:
        rate = self.rate(self.clock.step, self._total)
        previous = float(trainer.optimizers[0].param_groups[0]["lr"]) if self._has_new_groups(trainer) else 0.0
        for optimizer, scales in zip(trainer.optimizers, self._scales, strict=True):
            for index, group in enumerate(optimizer.param_groups):
                if index == len(scales):  # Added during the run, as fine-tuning callbacks do.
                    scales.append(float(group["lr"]) / previous if previous else 1.0)
                if isinstance(group["lr"], Tensor):
                    group["lr"].fill_(rate * scales[index])
                else:
                    group["lr"] = rate * scales[index]

    def state_dict(self) -> dict[str, Any]:
        """The schedule follows from the step. This is kept to tell the user of a change, and for a found peak."""
        if self._peak is None or (self._needs_length and math.isinf(self._total)):
            return {}
        rate = self.rate(max(0, self.clock.step - 1), self._total)
        return {"schedule": self.describe(self._total), "rate": rate, "peak": self._peak}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._saved = state_dict

    @property
    def _needs_length(self) -> bool:
        return self.decay != "constant" or 0 < self.warmup_steps < 1

    def _take_found_rate(self, trainer: "Trainer", built: list[list[float]]) -> None:
        """A resumed run keeps the peak that it started with, since a finder then tries other weights."""
        found = _rates(trainer)[0][0]
        if self.clock.step:
            self._peak = (self._saved or {}).get("peak", self._peak) if self.init is None else self.init
        elif found not in (built[0][0], self.init):
            if self.init is None:
                self._peak = found
            else:
                warn(trainer, f"LRSchedule keeps its init of {self.init:g}, not the {found:g} that was found for it.")

    def _has_new_groups(self, trainer: "Trainer") -> bool:
        return sum(len(optimizer.param_groups) for optimizer in trainer.optimizers) > sum(map(len, self._scales))

    def _warmup(self, total: float) -> int:
        return round(self.warmup_steps * total if 0 < self.warmup_steps < 1 else self.warmup_steps)

    def _length(self, run_length: float | None) -> float:
        total = self.total_steps or (math.inf if run_length is None or run_length < 0 else run_length)
        if math.isinf(total) and self._needs_length:
            raise SettingError(
                "The learning rate's schedule needs the length of the run, which is unknown. "
                "Set the Trainer's max_steps or the schedule's total_steps, or use decay='constant'."
            )
        return total


def _rates(trainer: "Trainer") -> list[list[float]]:
    return [[float(group.get("initial_lr", group["lr"])) for group in o.param_groups] for o in trainer.optimizers]


def _run_length(trainer: "Trainer") -> float:
    """Updates in the whole run. Lightning's `max_steps` counts each optimiser's steps, and ours does not."""
    by_steps = math.ceil(trainer.max_steps / max(1, len(trainer.optimizers))) if trainer.max_steps >= 0 else math.inf
    if trainer.max_epochs is None or trainer.max_epochs < 0 or math.isinf(trainer.num_training_batches):
        return by_steps
    return min(by_steps, math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches) * trainer.max_epochs)
