from typing import Any

from ..core.base import Callback
from ..core.run_state import RunState


class Keeper(Callback):  # SHIM: use Callback with keeps_history, and RunState
    writes_files = keeps_history = True

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self.run_state = RunState.of(trainer)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self.run_state.begin(trainer)
