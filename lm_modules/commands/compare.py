"""`compare`: train several configs on the same batches and the same number of tokens."""

import argparse
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any, NoReturn

import lm_modules

from ..errors import UserError, require_positive
from .comparison import Entry, write_report
from .run import Run

# With the `data` section, these decide the batches and when they are scored. The first config sets them for all.
_SHARED = ("accumulate_grad_batches", "val_check_interval", "check_val_every_n_epoch", "limit_val_batches")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}.")


def main(argv: list[str]) -> None:
    parser = _Parser(
        prog="lm-modules compare",
        description="Train several configs on the first one's data, batches and length. Run it again to resume.",
        epilog="Any other option is one of fit's, and applies to every config.",
        allow_abbrev=False,
    )
    parser.add_argument("--configs", nargs="+", required=True, help="Paths or bundled names.")
    parser.add_argument("--run_dir", required=True, type=Path, help="Gets the table, the plot and each run's folder.")
    parser.add_argument("--seeds", nargs="+", type=int, help="Train each config once for each seed.")
    parser.add_argument("--tokens", type=int, help="Each run's budget. By default, the first config's length.")
    options, flags = parser.parse_known_args(argv)
    compare(options.configs, options.run_dir, options.seeds, options.tokens, flags)


def compare(configs: list[str], run_dir: Path, seeds: list[int] | None, tokens: int | None, flags: list[str]) -> None:
    names = [Path(config).stem for config in configs]
    if len(set(names)) < len(names):
        raise UserError("Two configs have the same file name, which names their folder and row. Rename one.")
    first = Run(["--config", configs[0], *flags])
    flags = flags + _shared_flags(first, tokens)

    # Every run is checked before the first one starts.
    entries, commands = [], []
    for name, config in zip(names, configs, strict=True):
        folders = []
        for seed in dict.fromkeys(seeds or [first.config.seed_everything]):
            folders.append(run_dir / name / f"seed-{seed}")
            argv = ["--config", config, *flags, f"--seed_everything={seed}", f"--run_dir={folders[-1]}"]
            run = Run(argv)
            _check(run, first, name)
            if not run.is_complete(run.checkpoint()):
                commands.append(argv)
        entries.append(Entry(name, run.parameters, folders))

    for number, argv in enumerate(commands, 1):
        print(f"\nRun {number} of {len(commands)}", flush=True)
        _fit(argv)
    print(f"\n{write_report(entries, first.tokens_per_step, run_dir)}\nThe table and the plot are in {run_dir}")


def _shared_flags(first: Run, tokens: int | None) -> list[str]:
    if tokens is not None:
        require_positive(tokens=tokens)
        steps = -(-tokens // first.tokens_per_step)
    elif first.total_steps is None:
        raise UserError("The first config has no fixed length. Give --tokens.")
    else:
        steps = first.total_steps - first.first_step
    settings = first.program.settings()
    shared: dict[str, Any] = {f"data.{key}": value for key, value in settings["data"].items()}
    shared |= {f"trainer.{key}": settings["trainer"][key] for key in _SHARED}
    shared |= {"trainer.max_steps": steps, "trainer.max_epochs": None, "trainer.max_time": None}
    return [f"--{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in shared.items()]


def _check(run: Run, first: Run, name: str) -> None:
    if (run.data.fingerprint, run.tokens_per_step) != (first.data.fingerprint, first.tokens_per_step):
        raise UserError(f"{name} would see other batches than the first config: its tokenizer or devices differ.")
    if "file_log" not in run.callbacks:
        raise UserError(f"{name} turns file_log off, and the comparison is read from its metrics.jsonl.")
    run.check_folder()


def _fit(argv: list[str]) -> None:
    """Train in a process of its own, so that peak memory is this run's. A signal to us stops that run gracefully."""
    package_home = str(Path(lm_modules.__file__).parent.parent)
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), package_home]))
    command = [sys.executable, "-m", "lm_modules", "fit", *argv]
    # In a session of its own, the run hears Ctrl-C once, from us, and not a second time from the terminal.
    child = subprocess.Popen(command, env=os.environ | {"PYTHONPATH": path}, start_new_session=True)
    stops = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP") if hasattr(signal, name)]
    before = {stop: signal.signal(stop, lambda number, _: child.send_signal(number)) for stop in stops}
    try:
        status = child.wait()
    finally:
        for stop, handler in before.items():
            signal.signal(stop, handler)
    if status:
        raise SystemExit(status if status > 0 else 128 - status)
