"""RunCheckpoint and EpochCheckpoint, and the files under them."""

import json
import os
import signal
import sys
from contextlib import contextmanager
from functools import partial
from itertools import count

import pytest
import pytorch_lightning as pl
import torch

from lm_modules.callbacks import EpochCheckpoint, FileLog, RunCheckpoint, run_checkpoint
from lm_modules.callbacks.errors import RunError, SettingError
from lm_modules.callbacks.storage import files
from lm_modules.callbacks.storage.files import FolderLock

from .damage import room_for
from .strangers import At, Regressor, fit, points, saved


class Scripted(Regressor):
    """Its validation loss is lowest after step 4."""

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", abs(self.global_step - 4.0))
        self.log("error", -float(self.global_step))


def steps(*numbers):
    return sorted(f"step-{number}.ckpt" for number in numbers)


def step_of(path):
    return torch.load(path, weights_only=True)["global_step"]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [10, 12]),
        ({"keep_last": None}, [5, 10, 12]),
        ({"every_n_steps": 4, "keep_last": None}, [4, 8, 12]),
        ({"every_n_steps": 7, "every_n_epochs": 2, "keep_last": None}, [7, 10, 12]),
        ({"every_n_steps": 1, "keep_last": 3}, [10, 11, 12]),
    ],
    ids=str,
)
def test_intervals_count_updates_and_the_end_is_saved(tmp_path, settings, expected):
    fit(tmp_path, [RunCheckpoint(**settings)], train=partial(points, 2), max_steps=12, accumulate_grad_batches=2)
    assert saved(tmp_path) == steps(*expected)
    assert [step_of(tmp_path / f"checkpoints/step-{step}.ckpt") for step in expected] == expected


def test_minutes_count_from_the_last_save(tmp_path, monkeypatch):
    class Minutes(pl.Callback):
        now = 0

        def monotonic(self):
            return self.now

        def on_train_batch_start(self, *_):
            self.now += 60

    monkeypatch.setattr(run_checkpoint, "time", clock := Minutes())
    fit(tmp_path, [clock, RunCheckpoint(every_n_minutes=2.5, keep_last=None)], max_steps=7)
    assert saved(tmp_path) == steps(3, 6, 7)


def test_pruning_spares_the_best_the_weights_and_other_files_across_a_resume(tmp_path):
    def run(max_steps):
        saver = RunCheckpoint(tmp_path, every_n_steps=1, keep_last=1)
        used = [saver, EpochCheckpoint(tmp_path / "checkpoints")]
        fit(tmp_path, used, Scripted, val=points, val_check_interval=2, max_steps=max_steps, ckpt_path=saver.latest())

    run(5)
    (tmp_path / "checkpoints/step-1.ckpt").write_text("the user's own")
    run(10)
    assert saved(tmp_path) == [".lineage.json", ".lock", "best.ckpt", "scripted-0.pth", "scripted-1.pth", *steps(1, 10)]
    assert step_of(tmp_path / "checkpoints/best.ckpt") == 4


def test_another_metric_can_mark_the_best(tmp_path):
    fit(tmp_path, [RunCheckpoint(monitor="error")], Scripted, val=points, max_epochs=2)
    assert step_of(tmp_path / "checkpoints/best.ckpt") == 10
    with pytest.raises(SettingError, match=r"'eror', but validation logs only \['error', 'val_loss'\]"):
        fit(tmp_path / "typo", [RunCheckpoint(monitor="eror")], Scripted, val=points, max_epochs=1)


@pytest.mark.parametrize(("saver", "name"), [(RunCheckpoint, "step-10.ckpt"), (EpochCheckpoint, "regressor-1.pth")])
def test_a_full_disk_gives_a_clear_error_and_spares_earlier_files(tmp_path, capsys, saver, name):
    with room_for(1000) as fill_disk, pytest.raises(RunError, match=f"Could not write .*{name}: File too large"):
        fit(tmp_path, [saver(), At(7, fill_disk)], max_epochs=3)
    [earlier] = [path for path in tmp_path.rglob("*") if path.is_file() and path.name not in (".lock", ".lineage.json")]
    assert earlier.name in ("step-5.ckpt", "regressor-0.pth") and torch.load(earlier, weights_only=True)


def test_starting_afresh_among_checkpoints_warns(tmp_path):
    fit(tmp_path, [RunCheckpoint()], max_steps=3)
    with pytest.warns(UserWarning, match="starts from step 0"):
        fit(tmp_path, [RunCheckpoint(every_n_steps=1, keep_last=1)], max_steps=2)
    assert saved(tmp_path) == steps(2) and saved(tmp_path / "earlier-1") == steps(3)


@pytest.mark.parametrize(
    ("every", "limit", "expected"),
    [(2, {"max_epochs": 4}, [0, 2, 3]), (1, {"max_steps": 7}, [0, 1]), (0, {"max_epochs": 2}, [1])],
)
def test_weights_are_kept_at_multiples_and_after_the_last_epoch(tmp_path, every, limit, expected):
    trainer = fit(tmp_path, [EpochCheckpoint(every_n_epochs=every, prefix="m")], **limit)
    assert sorted(path.name for path in tmp_path.glob("m*")) == [f"m-{epoch}.pth" for epoch in expected]
    last = torch.load(tmp_path / f"m-{expected[-1]}.pth", weights_only=True)
    torch.testing.assert_close(last, dict(trainer.lightning_module.state_dict()), rtol=0, atol=0)


def test_a_module_can_choose_its_layout_and_leave_a_record(tmp_path):
    class Tidy(Regressor):
        def plain_weights(self, state):
            return {"only": state["net.0.bias"]}

        def record(self):
            return {"width": 8}

    fit(tmp_path, [EpochCheckpoint()], Tidy, max_steps=1)
    assert list(torch.load(tmp_path / "tidy-0.pth", weights_only=True)) == ["only"]
    assert json.loads((tmp_path / "tidy.json").read_text()) == {"width": 8}


@pytest.mark.parametrize("as_folder", [False, True])
def test_a_death_at_any_point_of_a_write_leaves_the_old_or_the_new(tmp_path, as_folder):
    target = tmp_path / "best.ckpt"

    def write(text):
        with files.atomic(target) as partial:
            if as_folder:
                partial.mkdir()
            (partial / "shard" if as_folder else partial).write_text(text)

    def die_at_call(number):
        calls = count()

        def audit(event, args):
            if event in ("open", "os.rename", "os.remove", "os.rmdir", "os.mkdir") and next(calls) == number:
                os._exit(9)

        sys.addaudithook(audit)
        write("new")
        os._exit(0)

    outcomes, status = [], 1
    while status:
        write("old")
        _, status = os.waitpid(os.fork() or die_at_call(len(outcomes)), 0)
        files.recover(tmp_path)
        assert list(tmp_path.iterdir()) == [target]
        outcomes.append((target / "shard" if as_folder else target).read_text())
    assert outcomes == sorted(outcomes, reverse=True) and outcomes.count("old") > 3 and outcomes.count("new") > 1


def test_data_is_synced_before_the_rename_and_the_folder_after(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd).st_ino, (tmp_path / "a").exists())))
    with files.atomic(tmp_path / "a") as partial:
        partial.write_text("x")
    assert synced == [((tmp_path / "a").stat().st_ino, False), (tmp_path.stat().st_ino, True)]


@contextmanager
def other_run(folder):
    """A process that tries to hold the folder until it is killed. Yields whether it does."""
    reading, writing = os.pipe()
    child = os.fork()
    if not child:
        try:
            with FolderLock(folder):
                os.write(writing, b"held")
                signal.pause()
        finally:
            os._exit(0)
    os.close(writing)
    try:
        yield os.read(reading, 4) == b"held"
    finally:
        os.close(reading)
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


def test_a_second_run_in_a_folder_is_refused_until_the_first_is_killed(tmp_path):
    with other_run(tmp_path) as held:
        assert held
        for writer in (RunCheckpoint, EpochCheckpoint, FileLog):
            with pytest.raises(SettingError, match="Another run is using"):
                fit(tmp_path, [writer()], max_steps=1)
    assert [path.name for path in tmp_path.iterdir()] == [".lock"]

    def intrude(trainer):
        with other_run(tmp_path) as held:
            assert not held

    with FolderLock(tmp_path):
        fit(tmp_path, [RunCheckpoint(), FileLog()], max_steps=1)
        intrude(None)
    with pytest.raises(ZeroDivisionError):
        fit(tmp_path, [FileLog(), At(1, intrude), At(2, lambda _: 1 / 0)], max_steps=2)
    with other_run(tmp_path) as held:
        assert held
