"""Run a function on several real processes, which meet on loopback."""

import multiprocessing
import os
import pickle
import socket
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NamedTuple

multiprocessing.set_forkserver_preload(["tests.strategies.preload"])


class Rank(NamedTuple):
    value: Any
    error: BaseException | None
    output: str  # All that the process wrote, from Python or from C++.


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_ranks(count, function, *args, environments=None, start="forkserver", timeout=300, **kwargs):
    """Each rank's outcome. `environments` has each rank's variables, in place of those of Lightning's launcher."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    shared |= {name: value for name, value in os.environ.items() if name.startswith(("LM_MODULES_", "WANDB_"))}
    environments = environments or [{"LOCAL_RANK": str(rank)} for rank in range(count)]
    with tempfile.TemporaryDirectory() as folder:
        stems = [Path(folder, str(rank)) for rank in range(count)]
        processes = [
            multiprocessing.get_context(start).Process(target=_main, args=(stem, shared | own, function, args, kwargs))
            for stem, own in zip(stems, environments, strict=True)
        ]
        for process in processes:
            process.start()
        deadline = time.monotonic() + timeout
        while (alive := [p.sentinel for p in processes if p.is_alive()]) and time.monotonic() < deadline:
            wait(alive, deadline - time.monotonic())
        for process in processes:
            process.kill()
            process.join()
        outputs = [stem.with_suffix(".txt").read_text() for stem in stems]
        assert all(stem.exists() for stem in stems), "A rank hung or crashed:\n" + "\n".join(outputs)
        return [Rank(*pickle.loads(stem.read_bytes()), output) for stem, output in zip(stems, outputs, strict=True)]


def on_ranks(count, function, *args, **kwargs):
    """Each rank's return value. None may fail."""
    ranks = run_ranks(count, function, *args, **kwargs)
    assert not any(rank.error for rank in ranks), "\n".join(rank.output for rank in ranks if rank.error)
    return [rank.value for rank in ranks]


def _main(stem, environment, function, args, kwargs):
    from lightning_utilities.core.rank_zero import rank_zero_only

    os.environ |= environment
    # Lightning reads the rank when it is imported, which was before the fork.
    rank_zero_only.rank = int(stem.name)
    os.chdir(stem.parent)
    with open(stem.with_suffix(".txt"), "w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    try:
        outcome = pickle.dumps((function(*args, **kwargs), None))
    except BaseException as error:
        traceback.print_exc()
        outcome = pickle.dumps((None, error))
    sys.stdout.flush()
    stem.write_bytes(outcome)
