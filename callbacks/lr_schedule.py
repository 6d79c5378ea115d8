"""The learning rate as a function of the update's number."""

import math
from itertools import chain
from typing import TYPE_CHECKING, Any, Literal, get_args

from torch import Tensor
from torch.optim import Optimizer

from .core.base import Callback, find, stock_names
from .core.console import report, warn
from .errors import SettingError, require_at_least

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer

Decay = Literal["exp", "linear", "cosine", "constant", "wsd"]


class LRSchedule(Callback):
    """Warm the learning rate up, then decay it. The first parameter group gets it, and the others keep their ratios.

    If the Trainer has a LearningRateFinder, this runs it once, when the run begins. Its suggestion becomes the peak,
    and `final` keeps its ratio to `init`.

    Args:
        init: The peak learning rate, reached when the warm-up ends. None takes the optimiser's.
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
        self._loaded: dict[str, Any] | None = None
        self._finder: Any = None
        self._found: float | None = None  # The finder's suggestion.

    def rate(self, step: int, total_steps: float) -> float:
        """The rate of update `step`, counted from 0, in a run of `total_steps`."""
        assert self._peak is not None, "The peak comes from the optimiser, which does not exist yet."
        total = self.total_steps or total_steps
        peak, warmup = self._peak, self._warmup(total)
        final = self._final_rate(peak)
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
        if self._peak is not None:
            peak, final = f"{self._peak:g}", f"{self._final_rate(self._peak):g}"
        else:
            peak = "the optimiser's learning rate"
            final = "a tenth of it" if self.final is None else f"{self.final:g}"
        line = f"{self.decay} from {peak} to {final} over {total:,.0f} steps"
        if self.decay == "constant":
            line = f"constant at {peak}"
        if self._warmup(total):
            line += f", with {self._warmup(total):,} of warm-up"
        return line

    def setup(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._loaded = self._finder = None
        if stage != "fit":
            return
        # On its own, a finder would search again at every resume, and give all groups one learning rate.
        for callback in find(trainer, object):
            if "LearningRateFinder" in stock_names(callback):
                self._finder = callback
                trainer.callbacks.remove(callback)  # type: ignore[attr-defined]

    def on_fit_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        # These are the rates that the module asks for. A checkpoint's are restored only later.
        rates = [_initial_rates(optimizer) for optimizer in trainer.optimizers]
        first = next(filter(None, chain.from_iterable(rates)), 0.0)
        self._scales = [[rate / first if first else 1.0 for rate in groups] for groups in rates]
        if self._loaded and self._finder:  # Earlier releases stored a suggestion only as the peak.
            self._found = self._loaded.get("found", self._loaded.get("peak"))
        elif trainer.global_step == 0:
            self._found = self._run_finder(trainer, pl_module)
        self._peak = first if self.init is None else self.init
        if self._found:
            self._peak = self._found
        if trainer.lr_scheduler_configs:
            name = type(trainer.lr_scheduler_configs[0].scheduler).__name__
            warn(trainer, f"LRSchedule overrides the module's scheduler, {name}, at every step. Remove one of them.")

    def on_train_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        run_length = _run_length(trainer)
        self._total = self._length(run_length)
        warmup = self._warmup(self._total)
        if 0 < run_length <= warmup and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            warn(
                trainer,
                f"The warm-up of {warmup:,} steps is longer than the run of {run_length:,.0f}, "
                "so the learning rate never reaches its peak. Lower warmup_steps.",
            )
        if self._loaded and self.clock.step and self._loaded["schedule"] != self.describe(self._total):
            step, rate = self.clock.step, self.rate(self.clock.step, self._total)
            report(
                trainer,
                f"The learning rate goes from {self._loaded['rate']:.4g} to {rate:.4g} after step {step}. "
                f"The schedule was {self._loaded['schedule']}, and is now {self.describe(self._total)}.",
            )

    def on_train_batch_start(self, trainer: "Trainer", *_: Any, **__: Any) -> None:
        rate = self.rate(self.clock.step, self._total)
        self._adopt_new_groups(trainer)
        for optimizer, scales in zip(trainer.optimizers, self._scales, strict=True):
            for group, scale in zip(optimizer.param_groups, scales, strict=False):
                if isinstance(group["lr"], Tensor):
                    group["lr"].fill_(rate * scale)
                else:
                    group["lr"] = rate * scale

    def state_dict(self) -> dict[str, Any]:
        """The schedule follows from the step. This is kept to tell the user of a change, and for a finder's peak."""
        if self._peak is None or (self._needs_length and math.isinf(self._total)):
            return {}
        rate = self.rate(max(0, self.clock.step - 1), self._total)
        return {"schedule": self.describe(self._total), "rate": rate, "peak": self._peak, "found": self._found}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = state_dict

    @property
    def _needs_length(self) -> bool:
        return self.decay != "constant" or 0 < self.warmup_steps < 1

    def _run_finder(self, trainer: "Trainer", pl_module: "LightningModule") -> float | None:
        """The learning rate that a LearningRateFinder sets, if there is one and the run is new."""
        if self._finder is None or trainer.ckpt_path is not None:
            return None
        self._finder.on_fit_start(trainer, pl_module)
        trainer.ckpt_path = None  # It names the finder's temporary checkpoint, so the run would pass for a resumed one.
        suggestion = self._finder.optimal_lr.suggestion() if self._finder.optimal_lr else None
        if not suggestion:
            return None
        report(trainer, f"LearningRateFinder suggests a learning rate of {suggestion:.3g}.")
        if trainer.optimizers[0].param_groups[0]["lr"] != suggestion:  # It was told to set nothing.
            return None
        return suggestion

    def _adopt_new_groups(self, trainer: "Trainer") -> None:
        """Note the ratio of each parameter group that was added during the run, as fine-tuning callbacks do."""
        for optimizer, scales in zip(trainer.optimizers, self._scales, strict=True):
            for group in optimizer.param_groups[len(scales) :]:
                first = float(trainer.optimizers[0].param_groups[0]["lr"])
                scales.append(float(group["lr"]) / first if first else 1.0)

    def _final_rate(self, peak: float) -> float:
        if self.final is None:
            return peak / 10
        if self._found and self.init:
            return self.final * self._found / self.init
        return self.final

    def _warmup(self, total: float) -> int:
        """The updates of warm-up in a schedule of `total`."""
        if 0 < self.warmup_steps < 1:
            return round(self.warmup_steps * total)
        return round(self.warmup_steps)

    def _length(self, run_length: float | None) -> float:
        """The updates that the schedule spans, in a run of `run_length`."""
        if run_length is None or run_length < 0:
            run_length = math.inf
        total = self.total_steps or run_length
        if math.isinf(total) and self._needs_length:
            raise SettingError(
                "The learning rate's schedule needs the length of the run, which is unknown. "
                "Set the Trainer's max_steps or the schedule's total_steps, or use decay='constant'."
            )
        return total


def _initial_rates(optimizer: Optimizer) -> list[float]:
    """Each group's learning rate before any torch scheduler has changed it."""
    return [float(group.get("initial_lr", group["lr"])) for group in optimizer.param_groups]


def _run_length(trainer: "Trainer") -> float:
    """Updates in the whole run. Lightning's `max_steps` counts each optimiser's steps, and ours does not."""
    by_steps = math.inf
    if trainer.max_steps >= 0:
        by_steps = math.ceil(trainer.max_steps / max(1, len(trainer.optimizers)))
    if trainer.max_epochs is None or trainer.max_epochs < 0 or math.isinf(trainer.num_training_batches):
        return by_steps
    return min(by_steps, math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches) * trainer.max_epochs)
