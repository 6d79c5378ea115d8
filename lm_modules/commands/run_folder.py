"""Take a run's folder for training: lock it, fetch its mirror, act on `plan_resume`, and keep its metadata true."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from pytorch_lightning import LightningModule, Trainer

from ..callbacks.core.base import Callback, Priority
from ..callbacks.core.ranks import broadcast, on_rank_zero
from ..callbacks.core.run_state import RunState
from ..callbacks.storage import files
from ..callbacks.storage.checkpoints import save_file, stamp_of
from ..callbacks.storage.mirror import Mirror
from ..callbacks.storage.run_dir import RunDir
from ..errors import UserError
from ..models.module import LanguageModel
from . import stored_runs
from .resolve import Run
from .resume import (
    Complete,
    Fresh,
    Refuse,
    Resume,
    ResumePlan,
    RunInfo,
    next_run_info,
    plan_resume,
    progress_at,
    starting_checkpoint,
)
from .trainer import early_stop_reason


def preview_plan(run: Run) -> ResumePlan:
    """Where the run would start now, by its local folder. This takes no lock and writes nothing."""
    if run.config.trainer["fast_dev_run"] or not run.config.data["path"]:
        return Fresh()
    return plan_resume(stored_runs.read_state(run.folder, run.save_dir, run.command), run.command)


def check_plan(run: Run) -> ResumePlan:
    """The result of `preview_plan`. It raises a refusal, unless that may be for a checkpoint in the mirror."""
    plan = preview_plan(run)
    if isinstance(plan, Refuse) and not (run.config.mirror and run.config.ckpt_path):
        raise UserError(plan.message)
    return plan


@contextmanager
def claim_folder(run: Run, trainer: Trainer) -> Iterator[tuple[ResumePlan, RunInfo]]:
    """Hold the run's folder, and give where the run starts and its `run.json`. A refusal is raised.

    Every rank calls this. Rank 0 decides for all, so that no rank reads the folder while it changes.
    """
    if run.config.trainer["fast_dev_run"]:
        yield Fresh(), run.command.info
        return
    launcher = trainer.strategy.launcher
    spawns = "MultiProcessing" in type(launcher).__name__  # As under ddp_spawn, the ranks exist only inside `fit`.
    with ExitStack() as lock:

        def decide_on_rank_zero() -> tuple[ResumePlan, RunInfo]:
            trainer.strategy.connect(run.model)
            trainer.strategy.setup_environment()
            decision = []
            on_rank_zero(trainer, lambda: decision.append(_take_folder(run, lock)))
            return broadcast(trainer, decision)[0]

        if trainer.world_size == 1 or launcher is None or spawns:
            decision = _take_folder(run, lock)
        else:
            decision = launcher.launch(decide_on_rank_zero, trainer=trainer)
        if spawns:
            lock.close()  # The process that trains takes the lock itself.
        yield decision


def _take_folder(run: Run, lock: ExitStack) -> tuple[ResumePlan, RunInfo]:
    if not run.config.mirror or stored_runs.read_run_info(run.folder) is None:
        check_plan(run)  # Taking the lock makes the folder, and a refused run writes nothing.
    run_dir = RunDir(run.folder)
    lock.enter_context(run_dir.lock())
    run_dir.recover()
    files.recover(run.save_dir / "checkpoints")
    mirror = None
    if run.config.mirror:
        mirror = Mirror(run.config.mirror, run.folder)
        mirror.restore(lambda logs: _check_mirrored_run(run, logs))

    state = stored_runs.read_state(run.folder, run.save_dir, run.command)
    plan, info = plan_resume(state, run.command), next_run_info(state, run.command)
    if isinstance(plan, Refuse):
        raise UserError(plan.message)
    # The Trainer has its length already. In tokens or passes, that was counted before any checkpoint was fetched.
    progress = progress_at(starting_checkpoint(state, run.command), run.command)
    if run.progress == run.length.start and run.length.budget_step(progress) != run.length.budget_step(run.progress):
        raise UserError("The checkpoint from the mirror has another batch size. Run the command again to use it.")
    if isinstance(plan, Complete):
        if mirror:
            mirror.finish()
        return plan, info
    if mirror:
        mirror.check()
    if not run.command.is_run(state.info):
        lost_only_run_json = isinstance(plan, Resume) and run_dir.contains(plan.checkpoint)
        if not lost_only_run_json:
            run_dir.archive_previous_run()
        _write_metadata(run.folder, info, run.stored_settings(info))
    return plan, info


def _check_mirrored_run(run: Run, logs: dict[str, bytes]) -> None:
    """Refuse another run's mirror, before any of it is fetched."""
    url, command = run.config.mirror, run.command
    if "run.json" not in logs:
        raise UserError(f"The mirror {url} holds a run that `fit` did not make. Choose another URL.")
    info = stored_runs.parse_run_info(logs["run.json"], str(url))
    found = command.differences(info.identity)
    if command.has_ended(info):
        found |= command.changes(info)
    if found:
        raise UserError(f"The mirror {url} holds a different run ({'; '.join(found.values())}). Choose another URL.")


def _write_metadata(folder: Path, info: RunInfo, settings: dict[str, Any] | None = None) -> None:
    files.write_text(folder / "run.json", stored_runs.format_run_info(info))
    if settings is not None:
        files.write_text(folder / "config.yaml", yaml.safe_dump(settings, sort_keys=False, allow_unicode=True))


class MetadataWriter(Callback):
    """Write `run.json` and `config.yaml` when training starts, and record in the first that the run has ended."""

    priority = Priority.EARLY
    writes_files = True
    keeps_history = True

    # The content of the two files. `fit` sets it once it has claimed the folder.
    info: RunInfo
    settings: dict[str, Any]

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self.run_state = RunState.of(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.run_state.begin(trainer)  # Any archive that this makes gets copies of the old files.
        on_rank_zero(trainer, lambda: _write_metadata(self.folder, self.info, self.settings))

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        reason = early_stop_reason(trainer)
        if reason or not trainer.should_stop:  # Any other callback's stop may be a pause.
            info = replace(self.info, ended={"step": trainer.global_step, "reason": reason})
            on_rank_zero(trainer, lambda: _write_metadata(self.folder, info))


def write_initial_weights(model: LanguageModel, folder: Path) -> Path:
    """Write the untrained weights with their settings, as RWKV-LM's `--train_stage 1` does."""
    path = folder / f"{type(model).__name__.lower()}-init.pth"
    with RunDir(folder).lock(), files.explain_failure(path), files.atomic(path) as partial:
        model.materialize()
        save_file(model.plain_weights(model.state_dict()), partial)
        if path.exists() and stamp_of(path) != stamp_of(partial):
            raise UserError(f"{path} already holds other weights. Choose another folder, or delete the file.")
        files.write_text(path.with_suffix(".json"), json.dumps(model.record(), indent=1))
    return path
