"""The entry point: run a subcommand, with short messages for mistakes and harmless output. It imports no torch."""

import atexit
import gc
import io
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from importlib import import_module
from types import ModuleType
from typing import Any, TextIO

from ..errors import UserError
from ..version import __version__

COMMANDS = {
    "fit": "Train a model, or continue a run that was stopped",
    "validate": "Score weights on a corpus, or on their run's validation split",
    "test": "Score weights on a corpus, or on their run's test split",
    "generate": "Continue a prompt",
    "evaluate": "Run lm-eval's benchmarks on weights",
    "chat": "Talk to a model",
    "export": "Write weights for llama.cpp, transformers, peft or RWKV's programs",
    "preview": "Show examples as they are trained on",
    "prepare": "Tokenize text ahead of time, into binidx",
    "compare": "Train several configs on the same batches and tabulate the results",
    "cache": "Show or prune the cache of prepared data",
}

# Every control character but a tab and a line break, in Unix's or Windows' form.
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]|\r(?!\n)")
# What a library that draws on the terminal may start a write with. tqdm's bars go on with a title, such as a file's
# name. wandb prints through click, and Lightning's RichProgressBar through rich.
_DRAWING = {"tqdm": re.compile(r"\r|(\x1b\[A)+"), **dict.fromkeys(("click", "rich"), re.compile(".*", re.DOTALL))}


def usage() -> str:
    from .command_line import bundled_names

    commands = "\n".join(f"  {name:<10}{purpose}" for name, purpose in COMMANDS.items())
    return (
        "usage: lm-modules COMMAND [options]\n\n"
        f"Train RWKV, LLaMA and GPT language models.\n\ncommands:\n{commands}\n\n"
        "Start with `lm-modules fit --config rwkv.yaml`. `lm-modules COMMAND --help` lists a command's options.\n\n"
        f"bundled configs: {', '.join(bundled_names())}"
    )


def main(argv: Sequence[str] | None = None) -> int:
    """Run the program and return its exit status."""
    if argv is None:
        argv = sys.argv[1:]
    command, arguments = argv[0] if argv else "--help", list(argv[1:])
    if command in ("-h", "--help"):
        print(usage())
        return 0
    if command == "--version":
        print(f"lm-modules {__version__}")
        return 0
    if command not in COMMANDS:
        return _fail(f"There is no command {command!r}. The commands are {', '.join(COMMANDS)}.", 2)
    try:
        with _escaped_output(exact_when_piped=command in ("generate", "chat")):
            return _run(command, arguments)
    except KeyboardInterrupt:
        return 130


def _import_command(command: str) -> ModuleType:
    """Import a command with the garbage collector off. It would spend seconds on the lasting objects of torch."""
    name = f"{__package__}.{command}"
    if "torch" in sys.modules:  # Some other program has called `main`, and the collector is its own.
        return import_module(name)
    gc.disable()
    try:
        return import_module(name)
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # Triton reports what outlives the interpreter as leaks.


def _run(command: str, arguments: list[str]) -> int:
    module = _import_command(command)
    from ..callbacks.errors import RunError, SettingError

    formatter = warnings.formatwarning
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"  # Without a line of our source.
    try:
        module.main(arguments)
    except (UserError, SettingError) as error:
        return _fail(error, 2)
    except RunError as error:
        return _fail(error, 1)
    finally:
        warnings.formatwarning = formatter
    return 0


def _fail(message: object, status: int) -> int:
    print(f"error: {message}", file=sys.stderr)
    return status


@contextmanager
def _escaped_output(exact_when_piped: bool = False) -> Iterator[None]:
    """Print control characters as text, as in `\\x1b`, so that no text can steer the terminal.

    Args:
        exact_when_piped: Standard output is a result, which a file or another program gets as it is.
    """
    out: Any = sys.stdout
    err: Any = sys.stderr
    if isinstance(out, io.TextIOWrapper):  # A terminal's encoding may lack what a model writes.
        out.reconfigure(errors="backslashreplace")
    if out is not None and (out.isatty() or not exact_when_piped):
        out = _Escaping(out)
    if err is not None:
        err = _Escaping(err)
    with redirect_stdout(out), redirect_stderr(err):
        yield


class _Escaping:
    """A stream that escapes control characters, except those with which a known library draws."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        if not _CONTROL.search(text):
            return self._stream.write(text)
        drawing = _DRAWING.get(_writing_package())
        own = drawing.match(text) if drawing else None
        kept = own.end() if own else 0
        self._stream.write(text[:kept] + _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text[kept:]))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _writing_package() -> str:
    """The package whose code is printing. Streams that wrap this one, and so have a `write`, do not count."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_name.startswith("write"):
        frame = frame.f_back
    return frame.f_globals.get("__name__", "").partition(".")[0]
