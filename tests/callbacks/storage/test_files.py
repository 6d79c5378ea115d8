"""Atomic writes, and the lock of a run's folder."""

import os
import signal
import sys
from contextlib import contextmanager
from itertools import count

import pytest

from lm_modules.callbacks import EpochCheckpoint, FileLog, RunCheckpoint
from lm_modules.callbacks.errors import SettingError
from lm_modules.callbacks.storage import files
from lm_modules.callbacks.storage.files import FolderLock
from tests.callbacks.strangers import At, fit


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
