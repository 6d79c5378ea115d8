"""The link between the callbacks that save and the one that ends a diverged run. Neither imports the other."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from .base import Callback, FolderCallback, find
from .ranks import largest

if TYPE_CHECKING:
    from pytorch_lightning import Trainer


class Guard(Callback):
    """A callback that is asked before each save."""

    def check(self, trainer: "Trainer") -> None:
        """Raise if the run is not fit to be saved. Every rank calls this."""


@runtime_checkable
class KeepsCheckpoints(Protocol):
    def latest(self) -> Path | None:
        """The newest whole checkpoint."""


def check_before_saving(trainer: "Trainer") -> None:
    """Give the Trainer's guard, if it has one, the chance to end the run first."""
    for guard in find(trainer, Guard):
        guard.check(trainer)


def latest_checkpoint(trainer: "Trainer") -> Path | None:
    """The newest whole checkpoint that one of our callbacks keeps."""
    keepers = (each for each in find(trainer, FolderCallback) if isinstance(each, KeepsCheckpoints))
    return next((keeper.latest() for keeper in keepers), None)


def weights_are_finite(trainer: "Trainer") -> bool:
    """Whether every trained weight is finite, on every rank. Each rank reads its own shards."""
    shards = (_own_part(weight) for weight in trainer.lightning_module.parameters() if weight.requires_grad)
    device = trainer.strategy.root_device
    flags = [shard.isfinite().all().to(device) for shard in shards]
    return not largest(trainer, int(bool(flags) and not torch.stack(flags).all()))


def _own_part(weight: Any) -> Tensor:
    part = getattr(weight, "ds_tensor", weight).detach()  # Under ZeRO-3 the parameter itself is empty.
    return part.to_local() if hasattr(part, "to_local") else part
