"""Tokenize in other processes, for a library that holds Python's lock while it works.

A fresh interpreter loads the vocabulary and forks the workers, which share it in memory and in the processor's cache.
`multiprocessing` would either fork this process, which has threads, or import the user's script again.
"""

import os
import pickle
import socket
import subprocess
import sys
from array import array
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from queue import SimpleQueue

import numpy as np

from ..errors import UserError
from .vocabularies.base import Tokenizer

_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",  # Or NumPy starts threads before the fork.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # World's trie takes 300 MB, and is a tenth faster in huge pages.
}


@contextmanager
def encoding_processes(tokenizer: Tokenizer, count: int) -> Iterator[Callable[[list[str]], list[np.ndarray]]]:
    """An `encode_batch` that `count` threads can call at once."""
    idle: SimpleQueue[socket.socket] = SimpleQueue()

    def encode_batch(texts: list[str]) -> list[np.ndarray]:
        worker = idle.get()
        try:
            worker.sendall(pickle.dumps(texts))
            with worker.makefile("rb") as answer:
                ids, ends = pickle.load(answer)
        except (OSError, EOFError, pickle.UnpicklingError):
            raise UserError("A tokenizing process ended before its work was done. Is memory short?") from None
        finally:
            idle.put(worker)
        ids = np.frombuffer(ids, np.uintc)
        return [ids[start:end] for start, end in zip([0, *ends], ends, strict=False)]

    with ExitStack() as stack:
        ours, theirs = zip(*(socket.socketpair() for _ in range(count)), strict=True)
        descriptors = [end.fileno() for end in theirs]
        # In a session of their own they do not see Ctrl-C. They end when our sockets close, however that comes about.
        process = subprocess.Popen(
            [sys.executable, "-c", _START, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            env=_ENVIRONMENT | os.environ,
            pass_fds=descriptors,
            start_new_session=True,
        )
        stack.callback(process.wait)
        for end, other_end in zip(ours, theirs, strict=True):
            other_end.close()
            idle.put(stack.enter_context(end))
        assert process.stdin is not None
        with suppress(BrokenPipeError), process.stdin:  # The first batch reports a process that has died.
            pickle.dump((tokenizer, descriptors), process.stdin)
        yield encode_batch


def serve() -> None:
    tokenizer, descriptors = pickle.load(sys.stdin.buffer)
    tokenizer.encode("")  # Loads the vocabulary.
    workers = []
    while descriptors:
        with socket.socket(fileno=descriptors.pop()) as connection:
            workers.append(os.fork())
            if workers[-1] == 0:
                for descriptor in descriptors:  # Held here too, a dead worker's socket would stay open.
                    os.close(descriptor)
                _work(tokenizer, connection)
                os._exit(0)
    for worker in workers:
        os.waitpid(worker, 0)
    os._exit(0)  # Freeing the vocabulary piece by piece would keep the parent waiting.


def _work(tokenizer: Tokenizer, connection: socket.socket) -> None:
    with suppress(EOFError, ConnectionError, pickle.UnpicklingError), connection.makefile("rb") as requests:
        while True:
            ids, ends = array("I"), []
            for text in pickle.load(requests):
                ids.fromlist(tokenizer.encode(text))
                ends.append(len(ids))
            connection.sendall(pickle.dumps((ids, ends)))
