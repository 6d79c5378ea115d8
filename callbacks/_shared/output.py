"""Output that may be lost, as when a terminal closes or the reader of a pipe exits, without ending the run."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TextIO


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@contextmanager
def output_may_be_lost() -> Iterator[None]:
    streams = {name: _Forgiving(stream) for name in ("stdout", "stderr") if (stream := getattr(sys, name))}
    for name, stream in streams.items():
        setattr(sys, name, stream)
    try:
        yield
    finally:
        for name, stream in streams.items():
            with suppress(ValueError):  # It was closed.
                stream.flush()  # Were that to fail at exit instead, Python would change the exit status.
            if getattr(sys, name) is stream:
                setattr(sys, name, stream.inner)


class _Forgiving:
    """A stream that goes to the null device once it has failed."""

    def __init__(self, inner: TextIO) -> None:
        self.inner = inner

    def write(self, text: str) -> int:
        try:
            return self.inner.write(text)
        except OSError:
            self._give_up()
            return len(text)

    def flush(self) -> None:
        try:
            self.inner.flush()
        except OSError:
            self._give_up()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    def _give_up(self) -> None:
        with suppress(OSError), open(os.devnull, "w") as null:
            os.dup2(null.fileno(), self.inner.fileno())
