"""Weights to keep."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .base import FolderCallback
from .checkpoint_files import save_file
from .divergence_guard import check_before_saving
from .errors import SettingError, require_at_least
from .files import atomic, explain_failure
from .gather import full_state_dict
from .progress import epoch_is_whole
from .ranks import on_rank_zero

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer


class EpochCheckpoint(FolderCallback):
    """Write the weights alone as `<prefix>-N.pth`, one ordinary file under every strategy.

    Args:
        dirpath: The folder to write in. None takes the Trainer's.
        every_n_epochs: Write after epoch N, counted from 0, when N is a multiple of this. The last epoch is always
            written, and with 0 it is the only one.
        prefix: The start of the files' names. None takes the module's class name, in lower case.
    """

    def __init__(self, dirpath: str | Path | None = None, every_n_epochs: int = 1, prefix: str | None = None) -> None:
        super().__init__(dirpath)
        require_at_least(0, every_n_epochs=every_n_epochs)
        if prefix and Path(prefix).name != prefix:
            raise SettingError(f"prefix starts a file's name, so it cannot be the path {prefix!r}. Set dirpath.")
        self.every_n_epochs, self.prefix = every_n_epochs, prefix
        self._unwritten: int | None = None

    @property
    def state_key(self) -> str:
        return self._generate_state_key(dirpath=str(self.dirpath), prefix=self.prefix)

    def setup(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        # Sharding may give the module a class of another name.
        self._stem = self.prefix or type(pl_module).__name__.lower()
        self._unwritten = None

    def on_train_epoch_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._unwritten = trainer.current_epoch
        if self.every_n_epochs and trainer.current_epoch % self.every_n_epochs == 0 and epoch_is_whole(trainer):
            self._save(trainer, pl_module)

    def on_train_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if self._unwritten is not None:
            self._save(trainer, pl_module)

    def _save(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        check_before_saving(trainer)
        weights = full_state_dict(trainer, pl_module)
        on_rank_zero(trainer, lambda: self._write(pl_module, weights))
        self._unwritten = None

    def _write(self, module: Any, weights: dict[str, Any]) -> None:
        path = self.folder / f"{self._stem}-{self._unwritten}.pth"
        with explain_failure(path):
            if callable(getattr(module, "record", None)):
                with atomic(self.folder / f"{self._stem}.json") as partial:
                    partial.write_text(json.dumps(module.record(), indent=1), encoding="utf-8")
            with atomic(path) as partial:
                save_file(module.plain_weights(weights) if hasattr(module, "plain_weights") else weights, partial)
