"""Write checkpoints whole or not at all, under any strategy, at once or while training goes on."""

import copy
import hashlib
import os
import secrets
import shutil
import time
from collections import ChainMap
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor

from ..errors import SettingError
from ..storage import checkpoints, files
from ..storage.checkpoints import FROZEN, FROZEN_VERSION, MANIFEST, WEIGHTS, file_crc32, save_file, write_manifest
from ..storage.history import SavedFile
from ..storage.retries import start_thread
from ..storage.run_dir import RunDir
from .base import find
from .hooks import ModuleHooks, StrategyHooks, optional_method
from .ranks import all_gather, broadcast, full_state_dict, on_any_rank, on_rank_zero
from .run_state import RunState

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

SEEN_WITHIN = 10.0  # The seconds that a network file system may take to show one node's new file to another.

# One rank's work between two collectives. It is given what the stage before it returned on every rank.
Stage = Callable[[list[Any]], Any]


@dataclass
class _Save:
    """A save in flight."""

    names: list[str]  # One state may take two names, as a step's checkpoint and as the best.
    target: Path  # The path of the last name. The state is written beside it, and copied for the others.
    saved: SavedFile
    on_done: Callable[[], None] | None
    stages: list[Stage] = field(default_factory=list)  # Those still to start.
    running: Future[Any] | None = None

    @property
    def partial(self) -> Path:
        return files.partial_path(self.target)


class CheckpointWriter:
    """Writes into one run folder, with at most one save in flight. Every rank calls its methods together.

    The ranks meet only on the main thread, between the stages of a save, so no collective crosses one of training.

    Args:
        run_dir: The run's folder.
        run_state: Enters each file in the folder's history.
        background: Copy the state to main memory, and write it on a thread.
        frozen_once: Keep the weights that do not train in one file beside the checkpoints.
    """

    def __init__(
        self, run_dir: RunDir, run_state: RunState, background: bool = False, frozen_once: bool = False
    ) -> None:
        self._run_dir, self._run_state = run_dir, run_state
        self._background, self._frozen_once = background, frozen_once
        self._save: _Save | None = None
        self._frozen_files: dict[tuple[str, ...], str] = {}  # From the names of frozen weights to their file's.
        self._stager: Any = None

    def write(self, trainer: "Trainer", names: list[str], on_done: Callable[[], None] | None = None) -> None:
        """Save the run under these names, in order. Rank 0 calls `on_done` once all are in place."""
        self.advance(trainer)
        names, target = broadcast(trainer, (names, self._run_dir.path / names[-1]))
        save = _Save(names, target, self._run_state.describe(trainer), on_done)
        if has_plugin(trainer):
            self._write_through_plugin(trainer, save)
            return
        self._save = save
        with self._discarding_on_failure(trainer):
            with files.explain_failure(target):
                on_rank_zero(trainer, partial(files.begin, target))
                save.stages = self._capture(trainer, save)
            self._start_stage(save, [])
        if not self._background:
            self.advance(trainer)

    def advance(self, trainer: "Trainer", block: bool = True) -> None:
        """Take the save in flight to its end, or without `block` as far as it has come. All ranks raise a failure."""
        with self._discarding_on_failure(trainer):
            while self._save and self._save.running:
                running = self._save.running
                if not block and on_any_rank(trainer, not running.done()):
                    return
                own_failure = running.exception()
                outcomes = all_gather(trainer, (own_failure, None if own_failure else running.result()))
                for failure, _ in outcomes:
                    if failure:
                        raise own_failure or failure
                if self._save.stages:
                    self._start_stage(self._save, [result for _, result in outcomes])
                else:
                    self._save = None

    def wait_for_stage(self) -> None:
        """Without the other ranks, let the stage in flight end. That completes a checkpoint of one file."""
        if self._save and self._save.running:
            wait([self._save.running])

    def _capture(self, trainer: "Trainer", save: _Save) -> list[Stage]:
        """Take the state from the Trainer, and return this rank's stages that put it on the disk."""
        strategy = cast(StrategyHooks, trainer.strategy)
        is_deferred = self._background and hasattr(strategy, "background_save")
        with ExitStack() as stack:
            captured = stack.enter_context(_capturing(strategy))
            shard_writes = stack.enter_context(strategy.background_save()) if is_deferred else []
            trainer.save_checkpoint(save.partial, weights_only=False)
        is_sharded = captured.checkpoint is None and (is_deferred or save.partial.is_dir())
        if on_any_rank(trainer, trainer.is_global_zero and is_sharded):
            return self._sharded_stages(trainer, save, shard_writes)
        if not trainer.is_global_zero:
            return [lambda _: None]

        checkpoint = captured.checkpoint  # None if the strategy has written the file itself.
        if checkpoint is not None and self._frozen_once:
            self._leave_out_frozen(trainer, save, checkpoint)
        content = self._copy_for_thread(checkpoint)

        def write_file(_: list[Any]) -> None:
            if content is not None:
                save_file(content, save.partial)
            self._commit(save)

        return [write_file]

    def _sharded_stages(self, trainer: "Trainer", save: _Save, shard_writes: list[Future[Any]]) -> list[Stage]:
        folder, rank, world_size = save.partial, trainer.global_rank, trainer.world_size
        is_first_on_node = trainer.local_rank == 0
        weights = _weights_checkpoint(trainer)
        if rank == 0:
            weights = self._copy_for_thread(weights)

        def write_shards(_: list[Any]) -> list[str]:
            wait(shard_writes)
            for future in shard_writes:
                future.result()
            if rank == 0:
                save_file(weights, folder / WEIGHTS)
            return _shard_names(folder)

        def checksum_share(listings: list[list[str]]) -> dict[str, int]:
            # A listing may have caught another rank's file under a temporary name.
            names = [name for name in sorted(set().union(*listings)) if (folder / name).exists()]
            if is_first_on_node:  # Rank 0 cannot flush another node's cache.
                for name in names:
                    files.sync(folder / name)
            return {name: file_crc32(folder / name) for name in names[rank::world_size]}

        def commit(shares: list[dict[str, int]]) -> None:
            if rank == 0:
                write_manifest(folder, dict(ChainMap(*shares)))
                self._commit(save)

        return [write_shards, checksum_share, commit]

    def _start_stage(self, save: _Save, results: list[Any]) -> None:
        stage = save.stages.pop(0)

        def run_stage() -> Any:
            with files.explain_failure(save.target):
                return stage(results)

        if self._background:
            save.running = start_thread(run_stage)
            return
        save.running = Future()
        try:
            save.running.set_result(run_stage())
        except Exception as error:  # `advance` raises it on every rank.
            save.running.set_exception(error)

    def _commit(self, save: _Save) -> None:
        duplicate = shutil.copytree if save.partial.is_dir() else shutil.copyfile
        for name in save.names:
            path = self._run_dir.path / name
            if path != save.target:
                duplicate(save.partial, files.begin(path))
            files.flush(path)  # The slow part, for which the history need not be held.
            with self._run_state.recording(self._run_dir, name, save.saved):
                files.commit(path)
        if save.on_done:
            save.on_done()

    def _write_through_plugin(self, trainer: "Trainer", save: _Save) -> None:
        """A plugin may write anywhere, in any format and at any time, so it is given the final name."""
        for name in save.names:
            path = broadcast(trainer, self._run_dir.path / name)
            with ExitStack() as stack, files.explain_failure(path):
                recording = self._run_state.recording(self._run_dir, name, replace(save.saved, by_plugin=True))
                on_rank_zero(trainer, partial(stack.enter_context, recording))
                trainer.save_checkpoint(path, weights_only=False)
                if on_any_rank(trainer, trainer.is_global_zero and path.is_dir()):
                    on_rank_zero(trainer, partial(_complete_folder, path, _weights_checkpoint(trainer)))
        if save.on_done:
            on_rank_zero(trainer, save.on_done)

    def _leave_out_frozen(self, trainer: "Trainer", save: _Save, checkpoint: dict[str, Any]) -> None:
        """Move the frozen weights from `checkpoint` to a file beside it, which is named by their content."""
        frozen = {}
        weights = trainer.lightning_module.named_parameters(remove_duplicate=False)
        for name, weight in [*weights, *ModuleHooks.of(trainer).constant_tensors().items()]:
            if not weight.requires_grad and name in checkpoint["state_dict"]:
                frozen[name] = checkpoint["state_dict"].pop(name)
        if not frozen:
            return
        key = tuple(frozen)
        if key in self._frozen_files:
            path = save.target.with_name(self._frozen_files[key])
            is_written = path.exists()
        else:
            path = save.target.with_name(f"frozen-{_digest(frozen)}.pt")
            is_written = checkpoints.is_valid(path)
            self._frozen_files[key] = path.name
        if not is_written:
            with files.atomic(path) as partial_file:
                save_file(frozen, partial_file)
        with self._run_dir.edit_history() as history:
            history.files[f"checkpoints/{path.name}"] = SavedFile(None, 0, checkpoints.stamp_of(path))
        save.saved = replace(save.saved, needs=path.name)
        checkpoint[FROZEN] = {"version": FROZEN_VERSION, "file": path.name}

    def _copy_for_thread(self, state: Any) -> Any:
        """In the background, a copy of `state` in main memory, whose buffers serve the next save too."""
        if not self._background or state is None:
            return state
        if self._stager is None:
            from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

            options = StagingOptions(
                use_pinned_memory=False, use_shared_memory=False, use_async_staging=False, use_non_blocking_copy=False
            )
            self._stager = DefaultStager(options)
        # Only tensors are staged: the stager is slow on plain values, of which every rank's random state has thousands.
        staged = self._stager.stage({id(tensor): tensor for tensor in _tensors_in(state)})
        return copy.deepcopy(state, memo=staged)

    @contextmanager
    def _discarding_on_failure(self, trainer: "Trainer") -> Iterator[None]:
        try:
            yield
        except BaseException:
            save, self._save = self._save, None
            if save and trainer.is_global_zero:
                for name in save.names:
                    files.discard(self._run_dir.path / name)
            raise


def has_plugin(trainer: "Trainer") -> bool:
    """Whether the Trainer has a CheckpointIO that saves or removes otherwise than Lightning's TorchCheckpointIO."""
    plugin = trainer.strategy.checkpoint_io
    methods = (plugin.save_checkpoint, plugin.remove_checkpoint)
    return not all(getattr(method, "__qualname__", "").startswith("TorchCheckpointIO.") for method in methods)


def require_shared_folder(trainer: "Trainer", folder: Path) -> None:
    """Refuse ranks that see different folders: their shards would be scattered, and they would resume apart."""
    if trainer.world_size == 1:
        return
    marker = folder / broadcast(trainer, f".seen-{secrets.token_hex(8)}.partial")
    with files.explain_failure(folder):
        on_rank_zero(trainer, marker.touch)
    deadline = time.monotonic() + SEEN_WITHIN
    while not marker.exists() and time.monotonic() < deadline:
        time.sleep(0.2)
        for parent in reversed(marker.absolute().parents):  # To open a folder makes NFS ask the server again.
            with suppress(OSError):
                os.scandir(parent).close()
    seen = all_gather(trainer, marker.exists())
    on_rank_zero(trainer, marker.unlink)
    if not all(seen):
        raise SettingError(
            f"Rank {seen.index(False)} does not see the {folder} that rank 0 writes in. "
            "Put the run's folder on a disk that all nodes share."
        )


class FrozenWeightsIO:
    """Wraps a CheckpointIO, so that it loads checkpoints which keep their frozen weights in another file."""

    def __init__(self, inner: Any) -> None:
        self.inner = inner
        self.save_checkpoint, self.remove_checkpoint = inner.save_checkpoint, inner.remove_checkpoint
        self.teardown = inner.teardown

    def load_checkpoint(self, path: str | Path, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return checkpoints.with_frozen(self.inner.load_checkpoint(path, *args, **kwargs), path)


class _CapturingIO:
    """A CheckpointIO that only keeps what it is given. Lightning's would copy it in memory, and write through /tmp."""

    checkpoint: dict[str, Any] | None = None

    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        self.checkpoint = checkpoint


@contextmanager
def _capturing(strategy: Any) -> Iterator[_CapturingIO]:
    usual, captured = strategy.checkpoint_io, _CapturingIO()
    strategy.checkpoint_io = captured
    try:
        yield captured
    finally:
        strategy.checkpoint_io = usual


def _weights_checkpoint(trainer: "Trainer") -> dict[str, Any]:
    """The unsharded weights, as a checkpoint. A callback may add to it in a method `describe_weights(checkpoint)`."""
    module = trainer.lightning_module
    checkpoint = {"state_dict": full_state_dict(trainer, module), "global_step": trainer.global_step}
    for callback in find(trainer, object):
        describe_weights = optional_method(callback, "describe_weights", 1)
        if describe_weights:
            describe_weights(checkpoint)
    module.on_save_checkpoint(checkpoint)
    return checkpoint


def _complete_folder(folder: Path, weights: dict[str, Any]) -> None:
    save_file(weights, folder / WEIGHTS)
    write_manifest(folder, {name: file_crc32(folder / name) for name in _shard_names(folder)})


def _shard_names(folder: Path) -> list[str]:
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    return [name for name in names if name != MANIFEST]


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors_in(item)


def _digest(tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name, tensor in tensors.items():
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]
