"""Tokenize in other processes, for a library that holds Python's lock while it works.

These are plain subprocesses. `multiprocessing` would either fork a process that has threads, or import the user's
script again.
"""

import pickle
import subprocess
import sys
from array import array
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from queue import SimpleQueue
from typing import Any

import numpy as np

from ..errors import UserError
from .vocabularies.base import Tokenizer

_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


@contextmanager
def encoding_processes(tokenizer: Tokenizer, count: int) -> Iterator[Callable[[list[str]], list[np.ndarray]]]:
    """An `encode_batch` that `count` threads can call at once."""
    idle: SimpleQueue[Any] = SimpleQueue()

    def encode_batch(texts: list[str]) -> list[np.ndarray]:
        process = idle.get()
        try:
            _send((tokenizer, texts), process.stdin)
            ids, ends = pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            raise UserError(f"A tokenizing process ended with status {process.wait()}. Is memory short?") from None
        finally:
            idle.put(process)
        ids = np.frombuffer(ids, np.uintc)
        return [ids[start:end] for start, end in zip([0, *ends], ends, strict=False)]

    with ExitStack() as stack:
        for _ in range(count):
            # In a session of its own it does not see Ctrl-C. It ends when its input closes, however that comes about.
            command = [sys.executable, "-c", _START, *map(str, sys.path)]
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
            stack.callback(_stop, process)
            idle.put(process)
        yield encode_batch


def _stop(process: Any) -> None:
    with suppress(OSError), process:  # Closing the pipe to a dead process fails.
        process.kill()


def _send(value: Any, pipe: Any) -> None:
    pipe.write(pickle.dumps(value))
    pipe.flush()


def serve() -> None:
    tokenizer = None
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            sent, texts = pickle.load(sys.stdin.buffer)
            tokenizer = tokenizer or sent  # The first has its vocabulary loaded by now.
            ids, ends = array("I"), []
            for text in texts:
                ids.fromlist(tokenizer.encode(text))
                ends.append(len(ids))
            _send((ids, ends), sys.stdout.buffer)
