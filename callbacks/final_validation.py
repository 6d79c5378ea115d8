"""A validation of the last weights."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .base import Callback
from .progress import force_validation, run_ends, validation_follows
from .random_state import get_random_state, set_random_state

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer


class FinalValidation(Callback):
    """Validate after the run's last update, when Lightning's intervals would not.

    A longer run would not validate here, so the random state is put back, and extending the run stays exact.
    """

    def __init__(self) -> None:
        self._undo: Callable[[], None] | None = None

    def on_train_batch_end(self, trainer: "Trainer", *_: Any, **__: Any) -> None:
        if self.clock.updated and run_ends(trainer) and not validation_follows(trainer):
            self._random_state = get_random_state(trainer.strategy.root_device)
            self._undo = force_validation(trainer)

    def on_train_epoch_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if self._undo:
            self._undo()
            self._undo = None
            set_random_state(self._random_state, trainer.strategy.root_device)
