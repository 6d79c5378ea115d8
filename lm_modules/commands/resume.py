"""Decide where a run starts, as a pure function of what its folder holds and what the command asks for."""

import hashlib
import json
import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

Settings = dict[str, Any]  # By their dotted names.

BRANCH_MAY_CHANGE = {"data", "data.seed", "data.overlong"}


@dataclass(frozen=True)
class RunInfo:
    """What a run's `run.json` records."""

    identity: Settings  # The model, the data and the seed. With any other, it is another run.
    hyperparameters: Settings  # The learning rate and the like. They may change while the run has steps to go.
    limits: Settings  # The settings that end the run.
    # Where the folder was, which tells a copy of its `config.yaml` from an edited one. Release 0.1 has None.
    run_dir: str | None = None
    # The `path` and the `step` of the checkpoint that `--ckpt_path` named, and whether it was `foreign`.
    origin: dict[str, Any] = field(default_factory=dict)
    # The hub model as `weights`, with its revision, the commit of each hub data set as `data`, and a digest of the
    # `command` that named them.
    pin: dict[str, Any] = field(default_factory=dict)
    ended: dict[str, Any] = field(default_factory=dict)  # The last `step`, and the `reason` if that came early.
    defaults: int = 1  # The number of the defaults that the run began with.
    # What the run chose for each setting that was `auto`, and a digest of the `inputs` that it chose for.
    auto: dict[str, Any] = field(default_factory=dict)
    # The precision that it trains in, which `hyperparameters` has only if it was given. Defaults 1 and 2 have None.
    precision: str | None = None


class Progress(NamedTuple):
    """The updates that lie before a point of a run, and the samples of its present data."""

    step: int
    samples: int


@dataclass(frozen=True)
class Length:
    """How long a run is."""

    first_step: int  # The update after which a fresh run starts. It is 0 unless `epoch_begin` is given.
    epoch_steps: int
    samples_per_step: int  # Over all ranks and micro-batches.
    sample_budget: float | None  # The samples that reach `max_tokens` or `max_passes`.
    step_limit: int | None  # The update that reaches the Trainer's `max_steps` or `max_epochs`.

    @property
    def start(self) -> Progress:
        return Progress(self.first_step, self.first_step * self.samples_per_step)

    def budget_step(self, progress: Progress) -> int | None:
        """The update that spends the sample budget. The batch may have had another size before `progress`."""
        if self.sample_budget is None:
            return None
        return progress.step + math.ceil((self.sample_budget - progress.samples) / self.samples_per_step)

    def last_step(self, progress: Progress) -> int | None:
        """The update at which a run that goes on from `progress` ends, if it has a fixed length."""
        limits = [limit for limit in (self.budget_step(progress), self.step_limit) if limit is not None]
        return min(limits, default=None)


@dataclass(frozen=True)
class Command:
    """What a `fit` command asks for."""

    info: RunInfo  # The `run.json` that it would write in an empty folder.
    length: Length
    ckpt_path: str | None = None  # The checkpoint to resume from, or `last` or `best`.
    names_folder: bool = False  # Only a command that names its folder may branch off another run.
    weights: str | None = None  # The name of the weights that it starts from.
    fixed_by_weights: frozenset[str] = frozenset()  # The keys of its identity that those weights decide.
    starts_from_folder: bool = False  # Whether those weights are its own folder, or one of that folder's checkpoints.
    # The default of each setting that it changes. A run that predates a setting had that value.
    defaults_of_chosen: Settings = field(default_factory=dict)

    def differences(self, identity: Settings) -> dict[str, str]:
        """How a stored identity differs from this command's. Empty if it is the same run."""
        ours = self.info.identity
        world, none = digest({"kind": "world"}, 16), digest(None, 16)
        if identity.get("tokenizer") == none and ours.get("tokenizer") == world:
            identity = identity | {"tokenizer": world}  # Release 0.1 did not guess it from 65,536 ids.
        return differences(self.defaults_of_chosen | identity, ours)

    def is_run(self, info: RunInfo | None) -> bool:
        """Whether a stored run is this command's."""
        return info is not None and not self.differences(info.identity)

    def changes(self, info: RunInfo) -> dict[str, str]:
        """How a stored run's hyperparameters differ from this command's."""
        found = differences(info.hyperparameters, self.info.hyperparameters)
        if info.precision and info.precision == self.info.precision:  # One of the two may have left it to the device.
            found.pop("trainer.precision", None)
        return found

    def has_ended(self, info: RunInfo) -> bool:
        """Whether a stored run came to its end under this command's limits."""
        return bool(info.ended) and info.limits == self.info.limits


@dataclass(frozen=True)
class Checkpoint:
    """What is known of one checkpoint."""

    path: Path
    step: int = 0
    samples: int | None = None  # Those behind it, if it records them.
    data: str | None = None  # The fingerprint of the data that it was trained on, if it records that.
    # The model's part of its identity. None if it is no checkpoint of ours, and empty in a plugin's format.
    model: Settings | None = field(default_factory=dict)
    run: RunInfo | None = None  # The run in whose folder it lies.
    is_foreign: bool = False  # Whether it lies outside this run's folder and that folder's archives.
    exists: bool = True
    is_damaged: bool = False


@dataclass(frozen=True)
class FolderState:
    """What the run's folder holds, and the checkpoints that the command may start from."""

    path: Path
    info: RunInfo | None = None
    has_config: bool = False
    has_checkpoints: bool = False  # Of any name.
    weight_files: tuple[str, ...] = ()  # The names of its `.pth` files.
    highest_step: int | None = None  # Among the step checkpoints, valid or not.
    latest: Checkpoint | None = None  # The newest valid one of those.
    requested: Checkpoint | None = None  # The one that `--ckpt_path` names.
    requested_as: str | None = None  # That one's path, as `RunInfo.origin` records it.
    origin: Checkpoint | None = None  # The checkpoint of another run from which the run here began.
    # The runs that began from weights of the command's name, each with its newest checkpoint.
    same_source: tuple[tuple[RunInfo, Path], ...] = ()

    @property
    def has_trained_weights(self) -> bool:
        return any(not name.endswith("-init.pth") for name in self.weight_files)


@dataclass(frozen=True)
class Fresh:
    """Start from the initial weights."""


@dataclass(frozen=True)
class Resume:
    """Go on exactly where the checkpoint was saved."""

    checkpoint: Path


@dataclass(frozen=True)
class Branch:
    """Go on with another run's weights, optimiser and step, at the first sample of other data."""

    checkpoint: Path


@dataclass(frozen=True)
class Complete:
    """Nothing is left to train. `checkpoint` is None where only the weights are left."""

    checkpoint: Path | None
    message: str


@dataclass(frozen=True)
class Refuse:
    """The command would mix two runs, or lose one's work."""

    message: str


ResumePlan = Fresh | Resume | Branch | Complete | Refuse


def plan_resume(state: FolderState, command: Command) -> ResumePlan:
    """Where the command's run starts in this folder, or why it does not."""
    requested = checkpoint_requested(state, command)
    if not command.is_run(state.info):
        refusal = _refuse_folder(state, command, requested)
        if refusal:
            return Refuse(refusal)
    checkpoint = starting_checkpoint(state, command)
    if checkpoint and not checkpoint.exists:
        return Refuse(f"There is no checkpoint at {checkpoint.path}.")

    complete = _completion(state, command, checkpoint)
    if requested:
        refusal = _refuse_checkpoint(requested, command)
    else:
        refusal = _refuse_changes(state, command, checkpoint, complete is not None)
    if refusal:
        return Refuse(refusal)

    if checkpoint and _is_branch(checkpoint, command):
        if complete:
            return Refuse(f"A branch counts on from the step of {checkpoint.path}. Raise --trainer.max_steps.")
        return Branch(checkpoint.path)
    if complete:
        return complete
    return Resume(checkpoint.path) if checkpoint else Fresh()


def checkpoint_requested(state: FolderState, command: Command) -> Checkpoint | None:
    """The checkpoint that `--ckpt_path` names, unless this very command has gone on from it before."""
    info = state.info
    if info is None or not command.is_run(info) or state.highest_step is None or state.requested is None:
        return state.requested
    if info.origin.get("path") != state.requested_as or state.highest_step < info.origin["step"]:
        return state.requested
    is_same_command = not command.changes(info) and info.limits == command.info.limits
    return None if is_same_command or info.origin["foreign"] else state.requested


def starting_checkpoint(state: FolderState, command: Command) -> Checkpoint | None:
    """The checkpoint from which the command goes on, unless it is refused."""
    requested = checkpoint_requested(state, command)
    if requested or not command.is_run(state.info):
        return requested
    return state.latest or state.origin


def progress_at(checkpoint: Checkpoint | None, command: Command) -> Progress:
    """What lies behind the command's first update, if it starts from this checkpoint."""
    if checkpoint is None or checkpoint.samples is None:
        return command.length.start
    if _is_branch(checkpoint, command):
        return Progress(checkpoint.step, 0)
    return Progress(checkpoint.step, checkpoint.samples)


def next_run_info(state: FolderState, command: Command) -> RunInfo:
    """The `run.json` that the command writes when it trains in this folder."""
    origin, auto, hyperparameters = {}, command.info.auto, command.info.hyperparameters
    pin = command.info.pin
    if state.info and command.is_run(state.info):
        pin = pin | {"command": state.info.pin["command"]} if pin and state.info.pin else pin  # The first command's.
        auto = auto | state.info.auto  # The run's config.yaml has no `auto`, and must not erase these.
        was_open = state.info.hyperparameters.get("trainer.precision", "") is None
        if was_open and state.info.precision == command.info.precision:  # That file names the precision, too.
            hyperparameters = hyperparameters | {"trainer.precision": None}
        if state.info.origin.get("foreign") or command.ckpt_path:
            origin = state.info.origin
    requested = checkpoint_requested(state, command)
    # Going back within a branch does not make it forget which run it came from.
    if requested and command.ckpt_path != "last" and (requested.is_foreign or not origin.get("foreign")):
        origin = {"path": state.requested_as, "step": requested.step, "foreign": requested.is_foreign}
    return replace(command.info, origin=origin, auto=auto, hyperparameters=hyperparameters, pin=pin)


def _is_branch(checkpoint: Checkpoint, command: Command) -> bool:
    has_other_data = checkpoint.data not in (None, command.info.identity["data"])
    return command.names_folder and checkpoint.is_foreign and has_other_data


def _completion(state: FolderState, command: Command, checkpoint: Checkpoint | None) -> Complete | None:
    """The plan for a run that has nothing left to train."""
    more = "A larger --trainer.max_steps, --max_tokens or --max_passes extends it, and a new --run_dir starts afresh."
    last_step = command.length.last_step(progress_at(checkpoint, command))
    if checkpoint and checkpoint.step and last_step is not None and checkpoint.step >= last_step:
        return Complete(checkpoint.path, f"This run is complete: {checkpoint.path}\n{more}")

    info = state.info
    if not (info and command.is_run(info) and command.has_ended(info)) or checkpoint_requested(state, command):
        return None
    if checkpoint is None and state.weight_files:
        return Complete(None, f"This run is complete: its weights are in {state.path}.\nA new --run_dir starts afresh.")
    if checkpoint and checkpoint.step >= info.ended["step"] and info.ended["reason"]:
        return Complete(checkpoint.path, f"This run is complete: {checkpoint.path}\n{info.ended['reason']} {more}")
    return None


def _refuse_folder(state: FolderState, command: Command, requested: Checkpoint | None) -> str | None:
    """Why a run may not start in a folder that is not yet its own."""
    folder, info = state.path, state.info
    if info is None and requested and not requested.is_foreign:
        return None  # The checkpoint itself tells whether it is this run's.
    if info is None and state.has_config and state.has_checkpoints and state.highest_step is not None:
        return (
            f"{folder} has checkpoints, but the run.json that tells whose they are is missing. "
            "If this command is that run's, add --ckpt_path last. Otherwise choose a new --run_dir."
        )
    found = command.differences(info.identity) if info else {}
    if command.weights and command.info.identity["epoch_begin"]:
        return _refuse_continuation(state, command, found)
    if command.weights and not requested:
        for other, newest in state.same_source:
            if command.differences(other.identity).keys() == {"weights"}:
                return (
                    f"The weights in {command.weights} have changed since {newest.parent.parent} began from them: "
                    f"their fingerprint was {other.identity['weights']}, and is {command.info.identity['weights']}. "
                    f"Give a new --run_dir to start from the present ones, and add --ckpt_path {newest} to go on with "
                    "that run as it was."
                )
    if not (state.has_checkpoints or state.has_trained_weights):
        return None
    if info is None:
        return f"{folder} holds weights, and no run.json that tells of which run. {_new_folder(folder)}"
    return f"{folder} holds a different run ({_listed(found)}). {_new_folder(folder)}"


def _refuse_continuation(state: FolderState, command: Command, found: dict[str, str]) -> str | None:
    """Why `epoch_begin` may not go on from weights in an earlier run's folder. That run's weights must stay whole."""
    folder, length = state.path, command.length
    other_model = {key: words for key, words in found.items() if key in command.fixed_by_weights}
    if other_model:  # The weight files share one record of these settings.
        return f"{folder} holds a different model ({_listed(other_model)}). Choose a new --run_dir."
    if command.starts_from_folder:
        return f"To go on in {folder}, give --weights one of its .pth files. Or choose a new --run_dir."
    last_step = length.last_step(length.start)
    end = math.inf if last_step is None else math.ceil(last_step / length.epoch_steps)
    labels = [Path(name).stem.rpartition("-")[2] for name in state.weight_files if "-" in name]
    epochs = [int(label) for label in labels if label.isdecimal()]
    overwritten = [epoch for epoch in epochs if command.info.identity["epoch_begin"] <= epoch < end]
    if overwritten:
        return (
            f"{folder} already has the weights of epoch {max(overwritten)}, which this run would overwrite. "
            f"Use --epoch_begin {max(overwritten) + 1}, or a new --run_dir."
        )
    return None


def _refuse_checkpoint(checkpoint: Checkpoint, command: Command) -> str | None:
    """Why the command may not go on from the checkpoint that `--ckpt_path` names."""
    path = checkpoint.path
    from_weights = f"To start from its weights, use --weights {path}."
    if path.suffix != ".ckpt":
        return f"--ckpt_path takes a .ckpt from a run's checkpoints folder. For {path}, use --weights."
    if checkpoint.is_damaged:
        return f"{path} is damaged or incomplete, or is no checkpoint. Give an earlier one."
    if checkpoint.model is None:
        return f"{path} is no checkpoint of lm-modules. {from_weights}"

    found = {key: words for key, words in command.differences(checkpoint.model).items() if key.startswith("model")}
    if checkpoint.run:
        found |= command.differences(checkpoint.run.identity)
    may_change = {"weights"}
    if command.names_folder and checkpoint.is_foreign:
        may_change |= BRANCH_MAY_CHANGE
    found = {key: words for key, words in found.items() if key not in may_change}
    if not found:
        return None
    remedy = from_weights
    if "data" in found:
        remedy += " To branch off with other data and keep its optimiser, add a new --run_dir."
    return f"{path} belongs to a different run ({_listed(found)}). {remedy}"


def _refuse_changes(
    state: FolderState, command: Command, checkpoint: Checkpoint | None, is_complete: bool
) -> str | None:
    """Why a run may not use its own folder: it would claim a finished result, or train over final weights."""
    folder, info = state.path, state.info
    if info is None or not command.is_run(info):
        return None
    changes = _listed(command.changes(info))
    if is_complete and changes:
        extend = " To train it on with these settings, raise --trainer.max_steps." if checkpoint else ""
        return f"{folder} holds a finished run with other settings ({changes}). {_new_folder(folder)}{extend}"
    if is_complete or checkpoint or not state.has_trained_weights or info.identity["epoch_begin"]:
        return None
    if changes or info.ended:
        run = f"a run with other settings ({changes})" if changes else "a run"
        return f"{folder} has the weights of {run}, and no checkpoint to go on from. {_new_folder(folder)}"
    return None


def differences(old: Settings, new: Settings) -> dict[str, str]:
    """Each difference in words, by its key. A key that one side lacks belongs to another class or release."""
    found = {}
    for key in new:
        if key not in old or _without_private_keys(old[key]) == _without_private_keys(new[key]):
            continue
        if key in ("data", "tokenizer", "weights"):  # Their values are hashes.
            found[key] = f"other {key}"
        else:
            found[key] = f"{key} {old[key]}, not {new[key]}"
    return found


def digest(value: Any, length: int = 8) -> str:
    """A short hash of plain data."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:length]


def _without_private_keys(value: Any) -> Any:
    """A transformers config says where the model's own code lies, in keys that start with an underscore."""
    if not isinstance(value, dict):
        return value
    return {key: item for key, item in value.items() if not key.startswith("_")}


def _listed(found: dict[str, str]) -> str:
    return "; ".join(found.values())


def _new_folder(folder: Path) -> str:
    return f"Choose a new --run_dir. To start from its weights, use --run_dir NEW --weights {folder}."
