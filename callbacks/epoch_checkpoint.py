"""Weights to keep, after each epoch."""

import json
import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .core.base import Callback, keeps_files
from .core.hooks import ModuleHooks
from .core.internals import epoch_is_complete
from .core.ranks import full_state_dict, on_rank_zero
from .core.run_state import RunState
from .errors import SettingError, require_at_least
from .storage import files
from .storage.checkpoints import save_file
from .storage.history import History

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer


class EpochCheckpoint(Callback):
    """Write the weights alone as `<prefix>-N.pth`, one ordinary file under every strategy.

    Args:
        dirpath: The folder to write in. None takes the Trainer's.
        every_n_epochs: Write after epoch N, counted from 0, when N is a multiple of this. The last epoch is always
            written, and with 0 it is the only one.
        prefix: The start of the files' names. None takes the module's class name, in lower case.
        keep_last: How many of the files that this run wrote to keep. None keeps all.
        final: When the run ends, also write its weights as `<prefix>-final.pth`.
    """

    writes_files = True
    keeps_history = True

    def __init__(
        self,
        dirpath: str | Path | None = None,
        every_n_epochs: int = 1,
        prefix: str | None = None,
        keep_last: int | None = None,
        final: bool = False,
    ) -> None:
        super().__init__(dirpath)
        require_at_least(0, every_n_epochs=every_n_epochs)
        require_at_least(1, keep_last=keep_last)
        if prefix and Path(prefix).name != prefix:
            raise SettingError(f"prefix starts a file's name, so it cannot be the path {prefix!r}. Set dirpath.")
        self.every_n_epochs, self.prefix, self.keep_last, self.final = every_n_epochs, prefix, keep_last, final
        self._last_epoch: int | None = None  # The last that has ended.
        self._last_is_written = False

    @property
    def state_key(self) -> str:
        return self.state_key_with(dirpath=str(self.dirpath), prefix=self.prefix)

    def setup(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self.run_state = RunState.of(trainer)
        self._stem = self.prefix or type(pl_module).__name__.lower()  # Now, since sharding may rename the class.
        self._last_epoch = None

    def files_in_the_way(self, trainer: "Trainer", history: History) -> list[str]:
        """The weights of the epochs that are still to come, and the final ones."""
        present = self.run_dir.listing()
        names = [self._name(epoch) for epoch in self._epochs_in(present) if epoch >= trainer.current_epoch]
        if self._name("final") in present:
            names.append(self._name("final"))
        return names

    def on_train_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self.run_state.begin(trainer)

    def on_train_epoch_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._last_epoch = trainer.current_epoch
        is_due = self.every_n_epochs > 0 and self._last_epoch % self.every_n_epochs == 0
        self._last_is_written = is_due and epoch_is_complete(trainer)
        if self._last_is_written and keeps_files(trainer):
            self._save(trainer, [self._name(self._last_epoch)])
            on_rank_zero(trainer, self._prune)

    def on_train_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if self._last_epoch is None or not keeps_files(trainer):
            return
        names = []
        if not self._last_is_written:
            names.append(self._name(self._last_epoch))
        if self.final:
            names.append(self._name("final"))
        if names:
            self._save(trainer, names)
        on_rank_zero(trainer, partial(self._record_end, trainer))

    def _name(self, label: int | str) -> str:
        return f"{self._stem}-{label}.pth"

    def _epochs_in(self, names: Iterable[str]) -> list[int]:
        matches = (re.fullmatch(rf"{re.escape(self._stem)}-(0|[1-9]\d*)\.pth", name) for name in names)
        return sorted(int(match[1]) for match in matches if match)

    def _save(self, trainer: "Trainer", names: list[str]) -> None:
        self.run_state.before_save(trainer)
        weights = full_state_dict(trainer, trainer.lightning_module)
        for name in names:
            on_rank_zero(trainer, partial(self._write, trainer, name, weights))

    def _write(self, trainer: "Trainer", name: str, weights: dict[str, Any]) -> None:
        path, hooks = self.folder / name, ModuleHooks.of(trainer)
        with files.explain_failure(path):
            try:
                save_file(hooks.plain_weights(weights), files.begin(path))
                files.flush(path)
                with self.run_state.recording(self.run_dir, name, self.run_state.describe(trainer)):
                    record = hooks.record()
                    if record is not None:
                        files.write_text(self.folder / f"{self._stem}.json", json.dumps(record, indent=1))
                    files.commit(path)
            finally:
                files.discard(path)

    def _record_end(self, trainer: "Trainer") -> None:
        """From now on, to resume from an earlier checkpoint is to branch off, which archives the later weights."""
        with self.run_dir.edit_history() as history:
            history.latest = (self.run_state.starts[-1][0], trainer.global_step)
        self._prune()

    def _prune(self) -> None:
        if not self.keep_last:
            return
        with self.run_dir.edit_history() as history:
            own = self._epochs_in(name for name in history.files if history.writer_of(name) is not None)
            for name in map(self._name, own[: -self.keep_last]):
                if self.run_dir.owns(history, name):
                    files.remove(self.folder / name)
                    del history.files[name]
