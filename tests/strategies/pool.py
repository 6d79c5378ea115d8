"""Ranks that stay alive for all the tests of one file. Starting them and warming their caches costs more than a run.

A test that changes its process for good, with a limit or a launcher's environment, uses `ranks.run_ranks` instead.
"""

import gc
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
import warnings
from contextlib import suppress
from multiprocessing.connection import wait
from threading import Thread

from .ranks import Rank, run_ranks

TIMEOUT, AFTER_AN_ERROR = 300, 20  # In seconds. When one rank fails, the others may wait for it for ever.
_pools = {}


class Pool:
    def __init__(self, count):
        self.connections, theirs = zip(*(multiprocessing.Pipe() for _ in range(count)), strict=True)
        self.thread = Thread(target=self._keep_running, args=(theirs,), daemon=True)
        self.thread.start()
        assert all(connection.poll(TIMEOUT) for connection in self.connections), "The ranks did not start."
        self.pids = [connection.recv() for connection in self.connections]

    @staticmethod
    def _keep_running(connections):
        with suppress(AssertionError):  # That they were killed.
            run_ranks(len(connections), _serve, connections, timeout=24 * 3600)
        for connection in connections:
            connection.close()

    def call(self, function, args, kwargs):
        for connection in self.connections:
            connection.send_bytes(pickle.dumps((function, args, kwargs)))
        outcomes, deadline = {}, time.monotonic() + TIMEOUT
        while waiting := [connection for connection in self.connections if connection not in outcomes]:
            ready = wait(waiting, max(deadline - time.monotonic(), 0))
            assert ready, "A rank hung:\n" + "\n".join(rank.output for rank in outcomes.values())
            for connection in ready:
                outcomes[connection] = Rank(*pickle.loads(connection.recv_bytes()))
                if outcomes[connection].error:
                    deadline = time.monotonic() + AFTER_AN_ERROR
        return [outcomes[connection] for connection in self.connections]

    def close(self):
        if self.thread.is_alive():
            for pid in self.pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        self.thread.join()


def run_pooled(count, function, *args, **kwargs):
    """Each rank's outcome, as from `ranks.run_ranks`. After a failure, the next call gets new ranks."""
    pool = _pools.pop(count, None) or Pool(count)
    try:
        outcomes = pool.call(function, args, kwargs)
    except BaseException:
        pool.close()
        raise
    if any(rank.error for rank in outcomes):
        pool.close()
    else:
        _pools[count] = pool
    return outcomes


def on_pool(count, function, *args, silent=False, **kwargs):
    """Each rank's return value. None may fail, and with `silent` none may print."""
    outcomes = run_pooled(count, function, *args, **kwargs)
    output = "".join(rank.output for rank in outcomes)
    assert not any(rank.error for rank in outcomes) and not (silent and output), output
    return [rank.value for rank in outcomes]


def close_pools():
    while _pools:
        _pools.popitem()[1].close()


def _serve(connections):
    connection = connections[int(os.environ["LOCAL_RANK"])]
    connection.send(os.getpid())
    while True:
        function, args, kwargs = pickle.loads(connection.recv_bytes())
        value = error = None
        # Each call starts with the same warning filters, and sees again the warnings that an earlier one has seen.
        with tempfile.TemporaryFile("w+") as output, warnings.catch_warnings():
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
            try:
                value = function(*args, **kwargs)
            except BaseException as failure:
                traceback.print_exc()
                error = failure
            sys.stdout.flush()
            sys.stderr.flush()
            output.seek(0)
            connection.send_bytes(pickle.dumps((value, error, output.read())))
        gc.freeze()  # DeepSpeed collects garbage often, and would visit all that earlier calls have left.
