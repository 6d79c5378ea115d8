"""DDP, and the launcher that every strategy here uses to start the other ranks of a node.

The launcher sees to it that no process outlives a dead one. Lightning's own kills rank 0 when another rank exits with
a non-zero status, even one that has saved and stopped on a signal, and nothing watches rank 0. torchrun and SLURM watch
the processes that they start.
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
from pytorch_lightning.strategies import DDPStrategy

from .lightning_internals import LauncherMixin, ScriptLauncher

_PARENT_VARIABLE = "LM_MODULES_LAUNCHER_PID"

# In seconds.
_POLL = 0.2
_HEAD_START = 3.0  # For rank 0 to report an error that every rank has met, so that it is printed once.
_GRACE = 10.0  # For a process to end by itself.


class Launcher(ScriptLauncher):
    """Runs the same command once for each further rank. `launch` may be called again, and then starts none."""

    _is_child = False

    def launch(self, function: Callable[..., Any], *args: Any, trainer: Any = None, **kwargs: Any) -> Any:
        self.cluster_environment.validate_settings(num_devices=self.num_processes, num_nodes=self.num_nodes)
        parent = os.environ.pop(_PARENT_VARIABLE, None)
        if parent:
            self._is_child = True
        if parent and os.name == "posix":
            threading.Thread(target=_exit_with_parent, args=(int(parent),), daemon=True).start()
        elif not self.cluster_environment.creates_processes_externally and self.num_processes * self.num_nodes > 1:
            self._start_children()
        self.divide_threads()
        try:
            return function(*args, **kwargs)
        except Exception as error:
            if self._is_child:
                time.sleep(_HEAD_START)
            # A collective fails when its peer has died. Say which rank that was, not how the socket closed.
            from_collective = type(error) is RuntimeError or isinstance(error, dist.DistError)
            message = self._wait_for_death(seconds=2.0) if from_collective and self.procs else None
            self._kill_children()
            if message:
                raise SystemExit(message) from None
            raise

    def _start_children(self) -> None:
        os.environ[_PARENT_VARIABLE] = str(os.getpid())
        try:
            self.start_other_ranks()
        finally:
            del os.environ[_PARENT_VARIABLE]
        threading.Thread(target=self._exit_with_children, daemon=True).start()
        atexit.register(self._wait_for_children)

    def _exit_with_children(self) -> None:
        """End this process if another rank dies. NCCL does not notice a dead peer, and would wait until its timeout."""
        while self.procs:
            message = self._wait_for_death(seconds=1.0)
            if message:
                time.sleep(_GRACE)
                self._kill_children()
                print(message, file=sys.stderr, flush=True)
                os._exit(1)

    def _wait_for_death(self, seconds: float) -> str | None:
        """A message about a rank that has died, or that dies within this time."""
        for _ in range(round(seconds / _POLL)):
            for rank, process in enumerate(self.procs, start=1):
                status = process.poll()
                if not status or status >= 128:  # From 128 up, the ranks have agreed to stop on a signal.
                    continue
                how = f"exited with status {status}"
                if status < 0:
                    how = f"was killed: {signal.strsignal(-status)}"
                return f"Rank {rank} of this node {how}, so the run has stopped. The same command resumes it."
            time.sleep(_POLL)
        return None

    def _kill_children(self) -> None:
        processes, self.procs = self.procs, []
        for process in processes:
            process.kill()
            process.wait()

    def _wait_for_children(self) -> None:
        for process in self.procs:
            with suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE)


def _exit_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_POLL)
    os._exit(1)


class DDP(LauncherMixin, DDPStrategy):
    """Lightning's DDP, in which every rank holds the whole model, with processes that end together."""

    launcher_class = Launcher
