"""The entry point: choose the subcommand, and turn mistakes into short messages. It imports no torch."""

import atexit
import gc
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

from .. import __version__
from ..errors import UserError
from .terminal import plain_text_output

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
        with plain_text_output(exact_when_piped=command in ("generate", "chat")):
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
