"""Read the runs on disk: their `run.json`, which folder a command has, and what its run chose when it began."""

import glob
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ..callbacks.storage.checkpoints import BEST, has_checksums, peek, step_of
from ..callbacks.storage.files import local_folder
from ..callbacks.storage.run_dir import RunDir
from ..data.batches.settings import data_paths
from ..data.files.hub import hub_repositories
from ..data.tokenizers.choice import WeightsVocabulary
from ..errors import UserError
from ..models.config import Affects
from ..models.module import RECORD_KEY, LanguageModel
from ..weights.hub import hub_name
from .command_line import CommandLine
from .config import Config
from .resume import Checkpoint, Command, FolderState, RunInfo, Settings, checkpoint_requested, digest
from .settings import CALLBACKS

FORMAT_VERSION = 1
RUNS = Path("runs")  # Where the default folders lie.


def read_run_info(folder: Path) -> RunInfo | None:
    """The folder's `run.json` in today's form, whichever release wrote it. None if there is none."""
    text = RunDir(folder).read("run.json")
    if text is None:
        return None
    info = parse_run_info(text, str(folder))
    if info.run_dir is not None:
        return info
    try:  # Release 0.1 recorded only the identity.
        return replace(info, hyperparameters=hyperparameters_of(RunDir(folder).config()))
    except (KeyError, TypeError, AttributeError):
        return info


def parse_run_info(text: bytes, folder: str) -> RunInfo:
    """The content of a `run.json`. `folder` is for messages."""
    try:
        content = json.loads(text)
        version = int(content["format_version"])
        info = RunInfo(
            identity=dict(content["identity"]),
            hyperparameters=dict(content.get("course", {})),
            run_dir=content.get("run_dir"),
            defaults=int(content.get("defaults", 1)),
            precision=content.get("precision"),
            **{name: dict(content.get(name, {})) for name in ("limits", "origin", "pin", "ended", "auto")},
        )
    except (ValueError, KeyError, TypeError):
        raise UserError(
            f"{folder}/run.json is damaged. If this is that run's command, delete it and add --ckpt_path last."
        ) from None
    if version > FORMAT_VERSION:
        raise UserError(f"{folder} was written by a newer lm-modules. Upgrade to continue it.")
    return info


def format_run_info(info: RunInfo) -> str:
    """The text of a `run.json`, whose key for the hyperparameters is `course`."""
    content = {"course" if key == "hyperparameters" else key: value for key, value in asdict(info).items()}
    return json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2) + "\n"


def hyperparameters_of(settings: Mapping[str, Any]) -> Settings:
    """Those of a config's settings that change the updates, and leave it the same run."""
    names = ("gradient_clip_val", "gradient_clip_algorithm", "precision", "limit_train_batches")
    found = {f"trainer.{name}": settings["trainer"][name] for name in names}
    found["lr"] = "no schedule" if settings["lr"] is None else "a schedule"
    for section in ("lr", "divergence_guard"):
        found |= {f"{section}.{name}": value for name, value in (settings[section] or {}).items()}
    return found


def model_identity(settings: Mapping[str, Any], model_class: type[LanguageModel] = LanguageModel) -> Settings:
    """A model's settings as a run's identity has them. Those that change only the class's speed are left out."""
    plain = json.loads(json.dumps(dict(settings), default=str))
    speed = model_class.setting_names(Affects.SPEED)
    return {f"model.{key}": value for key, value in plain.items() if key not in speed}


def _runs_in(folders: Iterable[Path]) -> Iterator[tuple[Path, RunInfo]]:
    """Those of these folders that hold a run. A damaged `run.json` is passed over, as it may be any other run's."""
    for folder in folders:
        try:
            info = read_run_info(folder)
        except UserError:
            continue
        if info:
            yield folder, info


def _step_checkpoints(folder: Path) -> list[Path]:
    """A run's step checkpoints, the newest first. They are not verified."""
    return [folder / name for name in RunDir(folder).checkpoints()]


def follow_moved_run(command_line: CommandLine) -> CommandLine:
    """Where the run's folder comes from the `config.yaml` of a copied or moved run, make that name its new place."""
    files = list(command_line.files)
    naming = [index for index, file in enumerate(files) if "run_dir" in file.settings]
    if not naming or command_line.has_flag("run_dir"):
        return command_line
    file = files[naming[-1]]
    name, new = file.settings["run_dir"], file.path.parent
    if file.path.name != "config.yaml" or not isinstance(name, str) or not _has_moved(name, new):
        return command_line
    old, settings = local_folder(name), file.settings | {"run_dir": str(new)}
    for key in CALLBACKS:  # A callback's own folder inside the run's moves along.
        section = settings.get(key)
        if isinstance(section, dict) and Path(str(section.get("dirpath"))).is_relative_to(old):
            settings[key] = section | {"dirpath": str(new / Path(section["dirpath"]).relative_to(old))}
    files[naming[-1]] = replace(file, settings=settings)
    return replace(command_line, files=tuple(files))


def _has_moved(name: str, folder: Path) -> bool:
    """Whether the run in `folder` came from the place of this name. Otherwise the user has edited its config."""
    old, info = local_folder(name), read_run_info(folder)
    if info is None or folder.resolve() == old.resolve():
        return False
    if info.run_dir is not None:
        return info.run_dir == name
    there = read_run_info(old)  # Release 0.1 did not record the place.
    return not old.exists() or (there is not None and there.identity == info.identity)


def _local_runs(config: Config) -> Iterator[tuple[Path, RunInfo]]:
    """The run in the folder that the command names, or else those in the default folders of its recipe."""
    if config.named_folder:
        return _runs_in([config.named_folder])
    recipe = recipe_name(config)
    return _runs_in(sorted(RUNS.glob(f"{glob.escape(recipe)}-*" if recipe else "*")))


def candidate_runs(config: Config) -> Iterator[tuple[Path | None, RunInfo]]:
    """The runs that this command may go on from, each with its folder, or with None for the one in its mirror."""
    local = list(_local_runs(config))
    yield from local
    is_trial = config.dry_run or config.trainer["fast_dev_run"]  # Neither reaches for a store.
    if config.mirror and not is_trial and not (config.named_folder and local):
        text = RunDir(config.mirror).read("run.json")
        if text is not None:
            yield None, parse_run_info(text, config.mirror)
    trunk = RunDir.of(Path(config.ckpt_path).expanduser()) if config.ckpt_path else None
    if trunk:
        yield from _runs_in([trunk.path])


def continued_run(config: Config, command: Command, folder: Path, save_dir: Path) -> RunInfo | None:
    """The stored run that a command with this folder goes on from, or branches off. None if it starts afresh."""
    info = read_run_info(folder)
    if info and command.is_run(info) and (info.ended or info.origin or _step_checkpoints(save_dir)):
        return info
    trunk = RunDir.of(Path(config.ckpt_path).expanduser()) if config.ckpt_path else None
    for place, other in candidate_runs(config):
        is_mirror = place is None and command.is_run(other)
        if is_mirror or (trunk and place == trunk.path):
            return other
    return None


def recipe_name(config: Config) -> str | None:
    return config.recipe.path.stem if config.recipe else None


def command_digest(config: Config) -> str:
    """Enough of a command to find its run in `runs/` before the weights, which name its folder, are opened."""
    part = [config.data[name] for name in ("subset", "split") if config.data[name]]
    return digest([recipe_name(config), str(config.data["path"]), config.seed_everything, *part])


def pinned_weights(config: Config, weights: str) -> str:
    """`weights`, with the revision on which this command's run began, if it names a hub model and no revision."""
    if not hub_name(weights) or "@" in weights or Path(weights).exists():
        return weights
    for _, info in _local_runs(config):
        is_same_model = info.pin.get("weights", "").startswith(f"{weights}@")
        if is_same_model and (config.named_folder or info.pin["command"] == command_digest(config)):
            return info.pin["weights"]
    return weights


def pinned_revisions(config: Config) -> dict[str, str]:
    """The commit at which this command's run first read each data set of the hub."""
    if not hub_repositories(data_paths([config.data["path"], config.data["val_path"]])):
        return {}
    for folder, info in candidate_runs(config):
        is_ours = folder is None or config.named_folder or info.pin.get("command") == command_digest(config)
        if is_ours and "data" in info.pin:
            return info.pin["data"]
    return {}


def newest_rwkv_weights(folder: Path) -> tuple[Path, int] | None:
    """The `rwkv-N.pth` or `rwkv-init.pth` from which `--train_stage` goes on, and the epoch that follows it.

    If a run of ours has checkpoints there, it is the file that this run started from, so that it resumes exactly.
    """
    labels = [path.stem.removeprefix("rwkv-") for path in folder.glob("rwkv-*.pth")]
    epochs = [int(label) for label in labels if label.isdecimal()]
    newest, next_epoch = folder / "rwkv-init.pth", 0
    if epochs:
        newest, next_epoch = folder / f"rwkv-{max(epochs)}.pth", max(epochs) + 1
    info, source = read_run_info(folder), RunDir(folder).config().get("weights")
    if info and source and _step_checkpoints(folder):
        first, first_epoch, history = folder / Path(source).name, info.identity["epoch_begin"], RunDir(folder).history()
        # RWKV-LM itself may have trained on since.
        is_overtaken = history.starts and next_epoch > first_epoch and newest.name not in history.files
        if first.is_file() and not is_overtaken:
            return first, first_epoch
    return (newest, next_epoch) if newest.is_file() else None


def stored_auto_values(config: Config, inputs: str) -> dict[str, Any]:
    """What this command's run chose for its `auto` settings when it began on these inputs. Empty if it has not."""
    runs = [info for _, info in candidate_runs(config)]
    for info in runs:
        if info.auto.get("inputs") == inputs:
            return info.auto
    # A branch on other data chooses for that data, but goes on with the model, and so with its context.
    for info in runs:
        is_branch = config.ckpt_path or info.origin.get("foreign")
        if is_branch and "ctx_len" in info.auto:
            return {"ctx_len": info.auto["ctx_len"]}
    return {}


def stored_model(config: Config) -> dict[str, Any] | None:
    """The model's record in the checkpoint that `--ckpt_path` names, or else in the named folder's newest."""
    checkpoints = [Path(config.ckpt_path).expanduser()] if config.ckpt_path else []
    if config.named_folder:
        checkpoints += _step_checkpoints(config.named_folder)
    return next((content[RECORD_KEY] for content in map(peek, checkpoints) if RECORD_KEY in content), None)


def branch_vocabulary(config: Config) -> WeightsVocabulary | None:
    """A branch's tokenizer and vocabulary size. On its new data, `char` or `bpe:N` would give other ids."""
    folder = config.named_folder
    if folder is None:
        return None
    info = read_run_info(folder)
    is_branch = info is not None and info.origin.get("foreign")
    if config.ckpt_path and config.ckpt_path not in ("last", "best"):
        is_branch = is_branch or not RunDir(folder).contains(Path(config.ckpt_path).expanduser())
    record = stored_model(config) if is_branch else None
    if record is None or not record["tokenizer"]:
        return None
    return WeightsVocabulary(record["tokenizer"], record["settings"]["vocab_size"])


def default_folder(first: Path, command: Command) -> Path:
    """`first`, which the identity names, or a folder beside it if that has finished with other hyperparameters."""
    beside = sorted(first.parent.glob(f"{glob.escape(first.name)}-*"))
    if command.ckpt_path:
        for folder in (first, *beside):
            if RunDir(folder).contains(Path(command.ckpt_path).expanduser()):
                return folder
    for folder in beside:
        info = read_run_info(folder)
        if info and not command.changes(info):
            return folder
    info = read_run_info(first)
    if info is None or command.ckpt_path not in (None, "last") or not command.changes(info):
        return first
    checkpoints, limit = _step_checkpoints(first), command.length.step_limit
    if checkpoints:
        is_finished = limit is not None and (step_of(checkpoints[0]) or 0) >= limit
    else:
        is_finished = any(first.glob("*.pth"))
    if is_finished or command.has_ended(info):
        return first.with_name(f"{first.name}-{digest(command.info.hyperparameters, 6)}")
    return first


def read_state(folder: Path, save_dir: Path, command: Command, verify: bool = True) -> FolderState:
    """All that `plan_resume` needs to know of a folder. Nothing is written.

    Args:
        folder: The run's folder.
        save_dir: The folder in which the checkpoint callback keeps `checkpoints/`. Usually it is the same.
        command: The command, which says which checkpoints matter.
        verify: Whether to read all of those, to test their checksums. Otherwise only the run's progress is reliable.
    """
    info, steps = read_run_info(folder), _step_checkpoints(save_dir)
    latest = None
    if command.is_run(info) or (info is None and command.ckpt_path == "last"):
        latest = _latest_checkpoint(save_dir, verify)
    origin = None
    if info and info.origin.get("foreign") and latest is None:
        origin = _peek_checkpoint(Path(info.origin["path"]), save_dir)

    requested = None
    stock_last = save_dir / "checkpoints/last.ckpt"  # As Lightning's ModelCheckpoint names it.
    if command.ckpt_path == "best":
        requested = _peek_checkpoint(save_dir / BEST, save_dir)
    elif command.ckpt_path and command.ckpt_path != "last":
        requested = _peek_checkpoint(Path(command.ckpt_path).expanduser(), save_dir)
    elif command.ckpt_path and not steps and stock_last.exists():
        requested = _peek_checkpoint(stock_last, save_dir)
    elif command.ckpt_path and info is None:
        requested = latest

    state = FolderState(
        path=folder,
        info=info,
        has_config=(folder / "config.yaml").exists(),
        has_checkpoints=any(folder.glob("checkpoints/*.ckpt")),
        weight_files=tuple(path.name for path in folder.glob("*.pth")),
        highest_step=step_of(steps[0]) if steps else None,
        latest=latest,
        requested=requested,
        requested_as=str(requested.path.resolve()) if requested else None,
        origin=origin,
    )
    if verify and requested and requested.exists and checkpoint_requested(state, command):
        state = replace(state, requested=_verified(requested))
    if verify and command.weights and not command.is_run(info):
        state = replace(state, same_source=_runs_from_same_source(folder, command))
    return state


def _latest_checkpoint(save_dir: Path, verify: bool) -> Checkpoint | None:
    """The newest checkpoint that passes its checksums, or without `verify` the newest that opens."""
    path = RunDir(save_dir).latest_checkpoint() if verify else next(filter(peek, _step_checkpoints(save_dir)), None)
    return _peek_checkpoint(path, save_dir) if path else None


def _peek_checkpoint(path: Path, save_dir: Path) -> Checkpoint:
    content = peek(path)
    data, record = content.get("TokenData", {}), content.get(RECORD_KEY)
    model = None
    if record:
        model = {"model": record["architecture"]} | model_identity(record["settings"])
    return Checkpoint(
        path,
        step=step_of(path) or content.get("global_step", 0),
        samples=data.get("sample"),
        data=data.get("fingerprint"),
        model=model,
        is_foreign=not RunDir(save_dir).contains(path),
        exists=path.exists(),
    )


def _verified(checkpoint: Checkpoint) -> Checkpoint:
    """A checkpoint that `--ckpt_path` names, with the result of its checksums and with the run that wrote it."""
    path = checkpoint.path
    folder, run = RunDir(path.parent.parent), RunDir.of(path)
    saved = folder.history().files.get(f"checkpoints/{path.name}")
    if checkpoint.model is None and saved and saved.by_plugin:
        checkpoint = replace(checkpoint, model={})
    can_tell = path.is_file() or has_checksums(path)
    is_damaged = can_tell and not folder.is_valid(path)
    return replace(checkpoint, is_damaged=is_damaged, run=read_run_info(run.path) if run else None)


def _runs_from_same_source(folder: Path, command: Command) -> tuple[tuple[RunInfo, Path], ...]:
    """The runs, here or under the same recipe, that began from weights of the command's name."""
    assert command.weights is not None
    names = (command.weights, os.path.abspath(os.path.expanduser(command.weights)))
    folders = [folder]
    if not command.names_folder:
        folders = sorted(folder.parent.glob(f"{glob.escape(folder.name.rpartition('-')[0])}-*"))
    found = []
    for other, info in _runs_in(folders):
        checkpoints = _step_checkpoints(other)
        if checkpoints and RunDir(other).config().get("weights") in names:
            found.append((info, checkpoints[0]))
    return tuple(found)
