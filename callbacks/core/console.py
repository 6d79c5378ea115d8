"""Messages to the user. Output that is lost, as when a terminal closes, need not end the run."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, TextIO

if TYPE_CHECKING:
    from pytorch_lightning import Trainer


def say(message: str) -> None:
    """Print on standard error."""
    print(message, file=sys.stderr, flush=True)


def report(trainer: "Trainer", message: str) -> None:
    """Print on rank 0's standard error."""
    if trainer.is_global_zero:
        say(message)


def warn(trainer: "Trainer", message: str) -> None:
    """Warn on rank 0."""
    if trainer.is_global_zero:
        warnings.warn(message, stacklevel=2)


@contextmanager
def output_may_be_lost() -> Iterator[None]:
    """In this context, a failure to write to standard output or standard error raises nothing."""
    streams = {name: _TolerantStream(getattr(sys, name)) for name in ("stdout", "stderr") if getattr(sys, name)}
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


class _TolerantStream:
    """A stream that goes to the null device once it has failed."""

    def __init__(self, inner: TextIO) -> None:
        self.inner = inner

    def write(self, text: str) -> int:
        try:
            return self.inner.write(text)
        except OSError:
            self._redirect_to_null()
            return len(text)

    def flush(self) -> None:
        try:
            self.inner.flush()
        except OSError:
            self._redirect_to_null()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    def _redirect_to_null(self) -> None:
        with suppress(OSError), open(os.devnull, "w") as null:
            os.dup2(null.fileno(), self.inner.fileno())
