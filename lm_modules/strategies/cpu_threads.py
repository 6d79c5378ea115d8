"""Have torch's threads sleep at their barriers, and not spin, for as long as other programs use the cores.

Spinning is the fastest way to wait on an idle machine. On a busy one, a thread spins away the time in which the thread
that it waits for could run. GNU OpenMP reads its policy only when it loads. But it also stops spinning whenever it has
more threads than there are cores, so an idle team of threads serves as a switch. The working threads stay the same,
and so does every result.
"""

import ctypes
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import torch

_INTERVAL = 0.25  # Seconds between two looks at the load.
# In cores that torch's threads lack: they sleep from above the first, until it is below the second.
_CROWDED, _FREE = 0.3, 0.15


@contextmanager
def sharing_cores() -> Iterator[None]:
    """Follow the load inside the block. It does nothing without GNU OpenMP, or where the user has set a policy."""
    start_team = None
    if hasattr(os, "sched_getaffinity") and not os.environ.keys() & {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"}:
        start_team = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    done = threading.Event()
    if start_team is not None and torch.get_num_threads() > 1:
        arguments = start_team, torch.get_num_threads(), done
        threading.Thread(target=_follow_load, args=arguments, name="cpu-load", daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _follow_load(start_team: Any, threads: int, done: threading.Event) -> None:
    cores = os.sched_getaffinity(0)
    loads = (others + threads - len(cores) for others in _use_by_others(cores, done))

    def hold_idle_team() -> None:
        """The team lasts as long as the thread that started it. Each of its members calls `free(NULL)` once."""
        start_team(ctypes.CDLL(None).free, None, max(2, len(cores) - threads + 2), 0)
        for lacking in loads:
            if lacking < _FREE:
                return

    for lacking in loads:
        if lacking > _CROWDED:
            holder = threading.Thread(target=hold_idle_team, name="cpu-idle-team", daemon=True)
            holder.start()
            holder.join()


def _use_by_others(cores: set[int], done: threading.Event) -> Iterator[float]:
    """At each interval, how many of these cores other processes have kept busy."""

    def seconds() -> float:
        times = (each for core, each in enumerate(psutil.cpu_times(percpu=True)) if core in cores)
        return sum(each.user + each.nice + each.system for each in times) - time.process_time()

    used, then = seconds(), time.monotonic()
    while not done.wait(_INTERVAL):
        before, start = used, then
        used, then = seconds(), time.monotonic()
        yield (used - before) / (then - start)
