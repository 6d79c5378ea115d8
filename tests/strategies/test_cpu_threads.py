"""The idle team of OpenMP threads comes and goes with the load. `benchmarks/busy.py` measures what it gains."""

import os
import queue
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch

from lm_modules.strategies import cpu_threads

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs GNU OpenMP")


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def names():
    return {thread.name for thread in threading.enumerate()}


def test_the_team_lasts_while_the_cores_are_crowded(monkeypatch):
    cores, loads = len(os.sched_getaffinity(0)), queue.Queue()
    monkeypatch.setattr(torch, "get_num_threads", lambda: max(2, cores))
    monkeypatch.setattr(cpu_threads, "_use_by_others", lambda *_: iter(loads.get, None))

    def unknown_threads():
        return {each.id for each in psutil.Process().threads()} - {each.native_id for each in threading.enumerate()}

    before = unknown_threads()
    with cpu_threads.sharing_cores():
        for _ in range(2):
            loads.put(1.0)
            wait_until(lambda: unknown_threads() - before)
            loads.put(-1.0)
            wait_until(lambda: not unknown_threads() - before and "cpu-idle-team" not in names())
        loads.put(None)
    wait_until(lambda: "cpu-load" not in names())


def test_the_users_own_policy_stays(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setenv("OMP_WAIT_POLICY", "ACTIVE")
    wait_until(lambda: "cpu-load" not in names())
    with cpu_threads.sharing_cores():
        assert "cpu-load" not in names()


@pytest.mark.slow
def test_another_process_counts_as_load():
    busy = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        loads = cpu_threads._use_by_others(os.sched_getaffinity(0), threading.Event())
        wait_until(lambda: next(loads) > cpu_threads._CROWDED)
    finally:
        busy.kill()
        busy.wait()
