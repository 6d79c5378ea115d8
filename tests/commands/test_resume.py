"""`plan_resume` as a table: what a folder holds, what the command asks for, and where the run starts."""

from dataclasses import replace
from pathlib import Path

import pytest

from lm_modules.commands.resume import (
    Branch,
    Checkpoint,
    Command,
    Complete,
    FolderState,
    Fresh,
    Length,
    Refuse,
    Resume,
    RunInfo,
    digest,
    next_run_info,
    plan_resume,
)

FOLDER = Path("run")
IDENTITY = {"model": "llama", "model.n_embd": 8, "data": "abc", "tokenizer": "t", "weights": None, "epoch_begin": 0}
INFO = RunInfo(IDENTITY, {"lr.init": 0.01}, {"max_steps": 6}, run_dir="/run")
ENDED = replace(INFO, ended={"step": 6, "reason": None})
STOPPED_EARLY = replace(INFO, ended={"step": 4, "reason": "EarlyStopping: no gain."})


def other(changes, info=INFO):
    return replace(info, identity=info.identity | changes)


def command(identity=None, lr=0.01, steps=6, samples=None, **more):
    """Updates of 2 samples, in epochs of 2 updates."""
    info = replace(other(identity or {}), hyperparameters={"lr.init": lr}, limits={"max_steps": steps})
    first_step = 2 * info.identity["epoch_begin"]
    return Command(info, Length(first_step, 2, 2, samples, steps and first_step + steps), **more)


def own(step, **more):
    return replace(Checkpoint(FOLDER / f"checkpoints/step-{step}.ckpt", step, 2 * step, "abc", run=INFO), **more)


def foreign(step, **more):
    return replace(own(step), path=Path(f"trunk/checkpoints/step-{step}.ckpt"), is_foreign=True, **more)


def state(info=None, latest=None, requested=None, **more):
    found = FolderState(FOLDER, info, has_config=info is not None, latest=latest, requested=requested)
    if latest:
        found = replace(found, has_checkpoints=True, highest_step=latest.step)
    if requested:
        found = replace(found, requested_as=f"/{requested.path}")
    return replace(found, **more)


def came_from(checkpoint, info=INFO):
    origin = {"path": f"/{checkpoint.path}", "step": checkpoint.step, "foreign": checkpoint.is_foreign}
    return replace(info, origin=origin)


NAMED = {"ckpt_path": "a.ckpt"}
BRANCH = {"identity": {"data": "new"}, "names_folder": True, **NAMED}
BRANCHED = came_from(foreign(4), other({"data": "new"}))
CONTINUE = {"identity": {"weights": "w", "epoch_begin": 2}, "weights": "run/rwkv-1.pth", "steps": 4}

# The state, the command, and either the plan, or its class with words of its message.
TABLE = {
    "an empty folder": (state(), command(), Fresh()),
    "its own folder, before any save": (state(INFO), command(), Fresh()),
    "another run that saved nothing": (state(other({"data": "x"})), command(), Fresh()),
    "only initial weights": (state(weight_files=("rwkv-init.pth",)), command(), Fresh()),
    "an unfinished run": (state(INFO, own(4)), command(), Resume(own(4).path)),
    "an unfinished run, at another rate": (state(INFO, own(4)), command(lr=0.1), Resume(own(4).path)),
    "the newest checkpoint is damaged": (state(ENDED, own(4), highest_step=6), command(), Resume(own(4).path)),
    "a run without a fixed length": (state(INFO, own(6)), command(steps=None), Resume(own(6).path)),
    "a finished run": (state(ENDED, own(6)), command(), (Complete, "extends it")),
    "a finished run, extended": (state(ENDED, own(6)), command(steps=8, lr=0.1), Resume(own(6).path)),
    "a finished run, at another rate": (state(ENDED, own(6)), command(lr=0.1), (Refuse, "lr.init 0.01, not 0.1")),
    "a budget that is spent": (state(INFO, own(3, samples=12)), command(steps=None, samples=12), (Complete, "step-3")),
    "a budget after smaller batches": (
        state(INFO, own(6, samples=6)),
        command(steps=None, samples=12),
        Resume(own(6).path),
    ),
    "an early stop": (state(STOPPED_EARLY, own(4)), command(), (Complete, "no gain")),
    "an early stop, with other limits": (state(STOPPED_EARLY, own(4)), command(steps=8), Resume(own(4).path)),
    "only weights are left": (state(ENDED, weight_files=("a-2.pth",)), command(), (Complete, "its weights are in")),
    "only weights, extended": (state(ENDED, weight_files=("a-2.pth",)), command(steps=8), (Refuse, "no checkpoint to")),
    "only weights, at another rate": (state(INFO, weight_files=("a-0.pth",)), command(lr=0.1), (Refuse, "not 0.1")),
    "killed before its first checkpoint": (state(INFO, weight_files=("a-0.pth",)), command(), Fresh()),
    "another model": (state(other({"model.n_embd": 4}), own(4)), command(), (Refuse, "model.n_embd 4, not 8")),
    "other data": (state(other({"data": "x"}), own(4)), command(), (Refuse, "different run (other data)")),
    "a stranger's weights": (state(weight_files=("a-0.pth",)), command(), (Refuse, "no run.json that tells")),
    "a lost run.json": (state(None, own(4), has_config=True), command(), (Refuse, "add --ckpt_path last")),
    "a lost run.json, with last": (
        state(None, own(4), own(4, run=None), has_config=True),
        command(ckpt_path="last"),
        Resume(own(4).path),
    ),
    "a setting that the run predates": (state(INFO, own(4)), command({"model.new": 0}), Resume(own(4).path)),
    "that setting, away from its default": (
        state(INFO, own(4)),
        command({"model.new": 1}, defaults_of_chosen={"model.new": 0}),
        (Refuse, "model.new 0, not 1"),
    ),
    "release 0.1 guessed no tokenizer": (
        state(other({"tokenizer": digest(None, 16)}), own(4)),
        command({"tokenizer": digest({"kind": "world"}, 16)}),
        Resume(own(4).path),
    ),
    "going back": (state(ENDED, own(6), own(2)), command(**NAMED), Resume(own(2).path)),
    "going back, again": (state(came_from(own(2)), own(4), own(2)), command(**NAMED), Resume(own(4).path)),
    "going back, at another rate": (
        state(came_from(own(2)), own(4), own(2)),
        command(lr=0.1, **NAMED),
        Resume(own(2).path),
    ),
    "a named checkpoint at the end": (state(ENDED, own(6), own(6)), command(**NAMED), (Complete, "step-6")),
    "a missing checkpoint": (state(requested=own(2, exists=False)), command(**NAMED), (Refuse, "no checkpoint at")),
    "a damaged checkpoint": (state(requested=foreign(2, is_damaged=True)), command(**NAMED), (Refuse, "is damaged")),
    "a stranger's checkpoint": (state(requested=foreign(2, model=None)), command(**NAMED), (Refuse, "of lm-modules")),
    "a weights file": (state(requested=Checkpoint(Path("a.pth"))), command(**NAMED), (Refuse, "use --weights")),
    "another model's checkpoint": (
        state(requested=foreign(2, model={"model.n_embd": 4}, run=None)),
        command(**NAMED),
        (Refuse, "model.n_embd 4, not 8"),
    ),
    "the same run in a new folder": (state(requested=foreign(2)), command(**NAMED), Resume(foreign(2).path)),
    "a branch": (state(requested=foreign(4)), command(**BRANCH), Branch(foreign(4).path)),
    "a branch without a folder": (
        state(requested=foreign(4)),
        command(**BRANCH | {"names_folder": False}),
        (Refuse, "add a new --run_dir"),
    ),
    "a branch that is too short": (
        state(requested=foreign(6)),
        command(**BRANCH),
        (Refuse, "Raise --trainer.max_steps"),
    ),
    "a branch's budget counts new data": (
        state(requested=foreign(6)),
        command(steps=None, samples=2, **BRANCH),
        Branch(foreign(6).path),
    ),
    "a branch whose trunk is gone": (
        state(BRANCHED, own(5, data="new"), foreign(4, exists=False)),
        command(**BRANCH),
        Resume(own(5).path),
    ),
    "a branch before its first save": (
        state(BRANCHED, origin=foreign(4)),
        command({"data": "new"}, names_folder=True),
        Branch(foreign(4).path),
    ),
    "its base has changed": (
        state(same_source=((other({"weights": "old"}), foreign(4).path),)),
        command({"weights": "new"}, weights="base"),
        (Refuse, "since trunk began from them"),
    ),
    "later epochs in an old folder": (state(ENDED, own(4), weight_files=("rwkv-1.pth",)), command(**CONTINUE), Fresh()),
    "later epochs that exist": (state(weight_files=("rwkv-3.pth",)), command(**CONTINUE), (Refuse, "--epoch_begin 4")),
    "epochs after this run's last": (state(weight_files=("rwkv-4.pth",)), command(**CONTINUE), Fresh()),
    "later epochs of another model": (
        state(other({"model.n_embd": 4})),
        command(fixed_by_weights=frozenset({"model.n_embd"}), **CONTINUE),
        (Refuse, "a different model"),
    ),
    "later epochs from its checkpoint": (
        state(INFO),
        command(starts_from_folder=True, **CONTINUE),
        (Refuse, ".pth files"),
    ),
}


@pytest.mark.parametrize("case", TABLE)
def test_where_a_run_starts(case):
    folder, asked, expected = TABLE[case]
    plan = plan_resume(folder, asked)
    if isinstance(expected, tuple):
        assert type(plan) is expected[0] and expected[1] in plan.message
    else:
        assert plan == expected


@pytest.mark.parametrize(
    "case, origin",
    [
        ("an unfinished run", {}),
        ("a lost run.json, with last", {}),
        ("going back", came_from(own(2)).origin),
        ("going back, again", came_from(own(2)).origin),
        ("a branch", BRANCHED.origin),
        ("a branch before its first save", BRANCHED.origin),
    ],
)
def test_what_the_run_records_of_its_origin(case, origin):
    assert next_run_info(*TABLE[case][:2]).origin == origin


def test_a_run_keeps_the_auto_values_that_its_stored_config_no_longer_asks_for():
    chosen = replace(ENDED, auto={"ctx_len": 64})
    assert next_run_info(state(chosen, own(6)), command()) == replace(INFO, auto={"ctx_len": 64})
    assert next_run_info(state(chosen), command({"data": "x"})).auto == {}
