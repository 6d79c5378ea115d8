"""Tokenize in other processes, for a library that holds Python's lock while it works.

A fresh interpreter loads the vocabulary and forks the workers, which share it in memory and in the processor's cache.
A process pool would fork this process, which has threads, or import the user's script, or load a vocabulary a worker.
"""

import os
import pickle
import sys
from array import array
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from queue import SimpleQueue
from subprocess import PIPE, Popen

import numpy as np

from ...errors import UserError
from .tokenizer import Tokenizer

_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",  # Or NumPy starts threads before the fork.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # World's trie takes 300 MB, and is a tenth faster in huge pages.
}


@contextmanager
def encoding_processes(tokenizer: Tokenizer, count: int) -> Iterator[Callable[[list[str]], list[np.ndarray]]]:
    """An `encode_batch` that `count` threads can call at once."""
    idle: SimpleQueue[Connection] = SimpleQueue()

    def encode_batch(texts: list[str]) -> list[np.ndarray]:
        worker = idle.get()
        try:
            worker.send(texts)
            ids, ends = worker.recv()
        except (OSError, EOFError):
            raise UserError("A tokenizing process ended before its work was done. Is memory short?") from None
        finally:
            idle.put(worker)
        ids = np.frombuffer(ids, np.uintc)
        return [ids[start:end] for start, end in zip([0, *ends], ends, strict=False)]

    pipes = [Pipe() for _ in range(count)]
    descriptors = [theirs.fileno() for _, theirs in pipes]
    command, environment = [sys.executable, "-c", _START, *map(str, sys.path)], _ENVIRONMENT | os.environ
    # In a session of their own they do not see Ctrl-C. They end when our pipes close, however that comes about.
    server = Popen(command, stdin=PIPE, env=environment, pass_fds=descriptors, start_new_session=True)
    with server, ExitStack() as stack:
        for ours, theirs in pipes:
            theirs.close()
            idle.put(stack.enter_context(ours))
        assert server.stdin is not None
        with suppress(BrokenPipeError), server.stdin:  # The first batch reports a process that has died.
            pickle.dump((tokenizer, descriptors), server.stdin)
        yield encode_batch


def serve() -> None:
    tokenizer, descriptors = pickle.load(sys.stdin.buffer)
    tokenizer.encode("")  # Loads the vocabulary.
    pipes: list[Connection] = list(map(Connection, descriptors))
    for _ in descriptors:
        with pipes.pop() as pipe:
            if os.fork() == 0:
                pipes.clear()  # Held here too, a dead worker's pipe would stay open.
                _work(tokenizer, pipe)
                os._exit(0)
    for _ in descriptors:
        os.wait()
    os._exit(0)  # Freeing the vocabulary piece by piece would keep the parent waiting.


def _work(tokenizer: Tokenizer, pipe: Connection) -> None:
    with suppress(EOFError, OSError):
        while True:
            ids, ends = array("I"), []
            for text in pipe.recv():
                ids.fromlist(tokenizer.encode(text))
                ends.append(len(ids))
            pipe.send((ids, ends))
