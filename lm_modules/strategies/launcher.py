"""Start the other ranks of a node as Lightning does, and see that no process outlives a dead one.

Lightning's own watcher kills rank 0 when another rank exits with a non-zero status, even one that has saved and
stopped on a signal, and nothing watches rank 0. Under torchrun and SLURM the watching is theirs.
"""

import atexit
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from .internals import ChoosesLauncher, ScriptLauncher

_PARENT = "LM_MODULES_LAUNCHER_PID"

# In seconds.
_POLL = 0.2
_HEAD_START = 3.0  # For rank 0 to report an error that every rank has met, so that it is printed once.
_GRACE = 10.0  # For a process to end by itself.


class Launcher(ScriptLauncher):
    """Runs the same command once for each further rank. `launch` may be called again, and then starts none."""

    _has_parent = False

    def launch(self, function: Callable[..., Any], *args: Any, trainer: Any = None, **kwargs: Any) -> Any:
        self.cluster_environment.validate_settings(num_devices=self.num_processes, num_nodes=self.num_nodes)
        parent = os.environ.pop(_PARENT, None)
        self._has_parent |= bool(parent)
        if parent and os.name == "posix":
            threading.Thread(target=_follow, args=(int(parent),), daemon=True).start()
        elif not self.cluster_environment.creates_processes_externally and self.num_processes * self.num_nodes > 1:
            self._start()
        self.divide_threads()
        try:
            return function(*args, **kwargs)
        except Exception as error:
            if self._has_parent:
                time.sleep(_HEAD_START)
            # A collective fails when its peer has gone. Say which rank that was, not how the socket closed.
            from_collective = type(error) is RuntimeError or isinstance(error, dist.DistError)
            death = self._death(wait=2.0) if from_collective and self.procs else None
            self._kill_all()
            if death:
                raise SystemExit(death) from None
            raise

    def _start(self) -> None:
        os.environ[_PARENT] = str(os.getpid())
        try:
            self.start_other_ranks()
        finally:
            del os.environ[_PARENT]
        threading.Thread(target=self._watch, daemon=True).start()
        atexit.register(self._wait_for_all)

    def _watch(self) -> None:
        """NCCL does not notice a dead peer, and would wait until its timeout."""
        while self.procs:
            if death := self._death(wait=1.0):
                time.sleep(_GRACE)
                self._kill_all()
                print(death, file=sys.stderr, flush=True)
                os._exit(1)

    def _death(self, wait: float) -> str | None:
        """Describe a rank that has died, or that dies within `wait` seconds."""
        for _ in range(round(wait / _POLL)):
            for rank, process in enumerate(self.procs, start=1):
                status = process.poll()
                if status and status < 128:  # From 128 up, the ranks have agreed to stop on a signal.
                    how = f"exited with status {status}" if status > 0 else f"was killed: {signal.strsignal(-status)}"
                    return f"Rank {rank} of this node {how}, so the run has stopped. The same command resumes it."
            time.sleep(_POLL)
        return None

    def _kill_all(self) -> None:
        processes, self.procs = self.procs, []
        for process in processes:
            process.kill()
            process.wait()

    def _wait_for_all(self) -> None:
        for process in self.procs:
            with suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE)


def _follow(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_POLL)
    os._exit(1)


class Launching(ChoosesLauncher):
    """Gives a parallel strategy our launcher."""

    def make_launcher(self: Any) -> Launcher:
        return Launcher(self.cluster_environment, self.num_processes, self.num_nodes)
