"""Full checkpoints on disk: a file, or a folder where the strategy saves shards."""

import json
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from . import files
from .gather import full_state_dict
from .ranks import largest, on_rank_zero

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

MANIFEST = "manifest.json"
WEIGHTS = "weights.ckpt"


def step_path(folder: Path, step: int) -> Path:
    return folder / f"step-{step}.ckpt"


def newest_whole(folder: Path) -> Path | None:
    """The whole checkpoint of the highest step in `folder`, with a warning for each broken one above it."""
    matches = (re.fullmatch(r"step-(\d+)\.ckpt", path.name) for path in folder.glob("step-*.ckpt"))
    for _, name in sorted(((int(match[1]), match[0]) for match in matches if match), reverse=True):
        if is_whole(folder / name):
            return folder / name
        warnings.warn(f"{folder / name} is damaged or incomplete, so the run will not resume from it.", stacklevel=3)
    return None


def is_whole(path: Path) -> bool:
    """Whether a file still ends in its table of contents, or a folder still has every file at its size."""
    try:
        if path.is_dir():
            sizes = json.loads((path / MANIFEST).read_bytes())["sizes"]
            return all((path / name).stat().st_size == size for name, size in sizes.items())
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith("/data.pkl") for name in archive.namelist())
    except (OSError, ValueError, KeyError, zipfile.BadZipFile):
        return False


def write_checkpoint(trainer: "Trainer", path: Path) -> None:
    """Save the run at `path`, whole or not at all. Every rank calls this."""
    partial = files.partial_path(path)

    def step(action: Callable[[], object]) -> None:
        def explained() -> None:
            with files.explain_failure(path):
                action()

        on_rank_zero(trainer, explained)

    try:
        step(lambda: files.begin(path))
        with files.explain_failure(path), _direct_writer(trainer) as writer:
            trainer.save_checkpoint(partial, weights_only=False)
        step(writer.raise_failure)
        if largest(trainer, int(trainer.is_global_zero and partial.is_dir())):
            weights = _plain_checkpoint(trainer)
            _sync_shards(trainer, partial)
            step(lambda: _complete_folder(partial, weights))
        step(lambda: files.commit(path))
    except BaseException:
        if trainer.is_global_zero:
            files.discard(path)
        raise


def save_file(content: Any, path: Path) -> None:
    with path.open("wb") as file:  # Given a name instead, torch hides the reason for a failed write.
        torch.save(content, file)


def _plain_checkpoint(trainer: "Trainer") -> dict[str, Any]:
    module = trainer.lightning_module
    checkpoint = {"state_dict": full_state_dict(trainer, module), "global_step": trainer.global_step}
    module.on_save_checkpoint(checkpoint)
    return checkpoint


def _sync_shards(trainer: "Trainer", folder: Path) -> None:
    """Flush each other node's cache, which rank 0 cannot do for it."""
    if trainer.local_rank == 0 and not trainer.is_global_zero:
        for path in folder.rglob("*"):
            files.sync(path)
    largest(trainer, 0)


def _complete_folder(folder: Path, weights: dict[str, Any]) -> None:
    save_file(weights, folder / WEIGHTS)
    sizes = {path.relative_to(folder).as_posix(): path.stat().st_size for path in folder.rglob("*") if path.is_file()}
    (folder / MANIFEST).write_text(json.dumps({"version": 1, "sizes": sizes}, indent=1))


class _DirectWriter:
    """A CheckpointIO that streams to its target. Lightning's holds a copy in memory and goes through /tmp."""

    def __init__(self) -> None:
        self.failure: Exception | None = None

    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        try:
            save_file(checkpoint, Path(path))
        except Exception as error:  # The other ranks wait at a barrier, so the error has to wait too.
            self.failure = error

    def raise_failure(self) -> None:
        if self.failure:
            raise self.failure


@contextmanager
def _direct_writer(trainer: "Trainer") -> Iterator[_DirectWriter]:
    strategy: Any = trainer.strategy
    usual, writer = strategy.checkpoint_io, _DirectWriter()
    strategy.checkpoint_io = writer
    try:
        yield writer
    finally:
        strategy.checkpoint_io = usual
