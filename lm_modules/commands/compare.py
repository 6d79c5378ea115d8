"""`compare`: train several configs or settings on the same data and the same number of tokens, and tabulate them."""

import argparse
import itertools
import json
import os
import signal
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import quote

from ..callbacks.core.console import output_may_be_lost
from ..callbacks.storage.files import atomic, explain_failure, local_folder, write_text
from ..callbacks.storage.secrets import without_secrets
from ..errors import UserError, require_positive
from .command_line import read_command_line
from .config import parse_config
from .earlier_runs import find_earlier_run
from .parsing import LENGTH_SETTINGS
from .resolve import Run, resolve_run
from .resume import Complete
from .run_folder import check_plan
from .stored_runs import follow_moved_run

# With the `data` section, these decide the batches and when they are scored. The first config sets them for all.
_SHARED = ("accumulate_grad_batches", "val_check_interval", "check_val_every_n_epoch", "limit_val_batches")
_NOT_SWEPT = {"seed_everything": "--seeds", "run_dir": "--run_dir", **dict.fromkeys(LENGTH_SETTINGS, "--tokens")}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}.")


@dataclass
class _Contender:
    """A config with one combination of the swept values. It has a row of the table."""

    name: str
    parameters: int
    tokens_per_step: int
    folders: list[Path]  # One run for each seed.


def main(argv: list[str]) -> None:
    parser = _Parser(
        prog="lm-modules compare",
        description="Train several configs on the first one's data, batches and length. Run it again to resume.",
        epilog="Any other option is one of fit's, and applies to every config.",
        allow_abbrev=False,
    )
    parser.add_argument("--configs", nargs="+", required=True, help="Paths or bundled names.")
    parser.add_argument("--run_dir", required=True, help="Gets the table, the plot and each run's folder.")
    parser.add_argument("--seeds", nargs="+", type=int, help="Train each config once for each seed.")
    parser.add_argument("--tokens", type=count, help="Each run's budget. By default, the first config's length.")
    parser.add_argument(
        "--sweep",
        nargs="+",
        action="append",
        metavar=("SETTING", "VALUE"),
        help="Train each config with each value, as in --sweep lr.init 1e-3 3e-3. Several sweeps make a grid.",
    )
    options, flags = parser.parse_known_args(argv)
    with output_may_be_lost():
        compare(options.configs, local_folder(options.run_dir), options.seeds, options.tokens, flags, options.sweep)


def count(text: str) -> int:
    """A whole number, which may be written as 1e6."""
    if not float(text).is_integer():
        raise ValueError(text)
    return int(float(text))


def compare(
    configs: list[str],
    run_dir: Path,
    seeds: list[int] | None,
    tokens: int | None,
    flags: list[str],
    sweeps: list[list[str]] | None = None,
) -> None:
    """Train each config with each combination of swept values and each seed, and write the table and the plot."""
    names = [Path(config).stem for config in configs]
    if len(set(names)) < len(names):
        raise UserError("Two configs have the same file name, which names their folder and row. Rename one.")
    points = _grid(sweeps or [])
    first = _resolve(["--config", configs[0], *flags, *(f"--{pair}" for pair in points[0])])
    flags = flags + _shared_flags(first, tokens)

    # Every run is checked before the first one starts.
    contenders, commands = [], []
    for (name, config), point in itertools.product(zip(names, configs, strict=True), points):
        labels, folders = [name, *without_secrets(point)], []
        for seed in dict.fromkeys(seeds or [first.config.seed_everything]):
            place = "/".join([name, *(quote(label, safe="=+") for label in labels[1:]), f"seed-{seed}"])
            folders.append(run_dir / place)
            argv = ["--config", config, *flags, *(f"--{pair}" for pair in point)]
            argv += [f"--seed_everything={seed}", f"--run_dir={folders[-1]}", *_own_mirror(first, place)]
            run = _resolve(argv)
            _check(run, first, " ".join(labels), same_batches=point == points[0])
            is_complete = isinstance(check_plan(run), Complete)
            if run.config.mirror or not is_complete:  # A finished run may still have to be sent.
                commands.append(argv)
        contenders.append(_Contender(" ".join(labels), run.parameters, run.tokens_per_step, folders))

    if first.config.dry_run or first.config.trainer["fast_dev_run"]:
        for argv in commands:
            _fit(argv)
        print(f"\n{len(commands)} runs are left to train. Nothing was kept.")
        return
    for number, argv in enumerate(commands, 1):
        print(f"\nRun {number} of {len(commands)}", flush=True)
        _fit(argv)
    print(f"\n{_write_report(contenders, run_dir)}\nThe table and the plot are in {run_dir}")


def _resolve(argv: list[str]) -> Run:
    command_line = follow_moved_run(read_command_line(argv))
    config = parse_config("fit", command_line)
    return find_earlier_run(command_line, config) or resolve_run(config)


def _grid(sweeps: list[list[str]]) -> list[list[str]]:
    """Every combination of the swept values, each as `name=value`."""
    axes = {}
    for name, *values in sweeps:
        if not values or "=" in name:
            raise UserError("--sweep takes a setting and then its values, as in --sweep lr.init 1e-3 3e-3.")
        for setting, _ in read_command_line([f"--{name}={values[0]}"]).flags:
            if setting in _NOT_SWEPT:
                raise UserError(f"{name} cannot be swept, since {_NOT_SWEPT[setting]} sets it for the comparison.")
        if name in axes:
            raise UserError(f"{name} is swept twice. Give all its values after one --sweep.")
        axes[name] = [f"{name}={value}" for value in dict.fromkeys(values)]
    return [list(point) for point in itertools.product(*axes.values())]


def _shared_flags(first: Run, tokens: int | None) -> list[str]:
    """The flags that give every run the first one's data, batches and length."""
    if tokens is not None:
        require_positive(tokens=tokens)
        tokens += first.length.first_step * first.tokens_per_step
    elif first.last_step is None:
        raise UserError("The first config has no fixed length. Give --tokens.")
    else:
        tokens = first.last_step * first.tokens_per_step
    shared: dict[str, Any] = {f"data.{key}": value for key, value in first.config.data.items()}
    shared["data.holdout_seed"] = first.data.settings.holdout_seed  # Every seed is scored on the same records.
    shared |= {f"trainer.{key}": first.config.trainer[key] for key in _SHARED}
    shared |= dict.fromkeys([*LENGTH_SETTINGS, "trainer.max_time"]) | {"trainer.max_steps": -1, "max_tokens": tokens}
    return [f"--{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in shared.items()]


def _own_mirror(first: Run, place: str) -> list[str]:
    """The flag that gives a run a folder of its own under the comparison's mirror, if there is one."""
    mirror = first.config.mirror
    return [f"--checkpoint.mirror={mirror.rstrip('/')}/{place}"] if mirror else []


def _check(run: Run, first: Run, name: str, same_batches: bool) -> None:
    """A sweep may change the size of the batches, and nothing may change the text that is scored."""
    other_size = same_batches and run.tokens_per_step != first.tokens_per_step
    if other_size or run.data.fingerprint != first.data.fingerprint:
        raise UserError(f"{name} would see other batches than the first run: its data, tokenizer or devices differ.")
    if "file_log" not in run.callbacks:
        raise UserError(f"{name} turns file_log off, and the comparison is read from its metrics.jsonl.")


def _fit(argv: list[str]) -> None:
    """Train in a process of its own, so that peak memory is this run's. A signal to us stops that run gracefully."""
    package_home = str(Path(__file__).parents[2])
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


class _Metrics:
    """The rows of one run's `metrics.jsonl`."""

    def __init__(self, folder: Path, tokens_per_step: int) -> None:
        self.tokens_per_step = tokens_per_step
        rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text(encoding="utf-8").splitlines()]
        self.training = [row for row in rows if "train/loss" in row]
        self.metric, best = ("reward", max) if any("val/reward" in row for row in rows) else ("loss", min)
        self.key = f"val/{self.metric}"
        self.validation = [row for row in rows if row.get(self.key) is not None]
        self.best: dict[str, Any] = best(self.validation, key=lambda row: row[self.key], default={})
        self.scores: dict[str, float] = {}  # The last of each benchmark.
        for row in rows:
            self.scores |= {key: value for key, value in row.items() if key.startswith("benchmark/")}

    def column(self, key: str) -> list[float]:
        return [row[key] for row in self.training if row.get(key) is not None]


def _write_report(contenders: list[_Contender], folder: Path) -> str:
    """Write comparison.md and comparison.png, and return the table."""
    runs = {}
    for contender in contenders:
        runs[contender.name] = [_Metrics(place, contender.tokens_per_step) for place in contender.folders]
    every_run = list(itertools.chain.from_iterable(runs.values()))
    unit, bits = "bpb", "Bits per byte"
    if any("val/bpc" in run.best for run in every_run):
        unit, bits = "bpc", "Bits per character"
    scores = list(dict.fromkeys(itertools.chain.from_iterable(run.scores for run in every_run)))
    head = [
        "Config",
        "Parameters",
        f"Best validation {_metric_of(runs)}",
        "Spread",
        bits,
        "Tokens a second",
        "Peak memory",
    ]
    head += [key.removeprefix("benchmark/").replace("/", " ") for key in scores]
    rows = [head, *(_row(contender, runs[contender.name], unit, scores) for contender in contenders)]
    widths = [max(len(row[column]) for row in rows) for column in range(len(head))]
    rows.insert(1, ["-" * width for width in widths])
    table = "".join("| " + " | ".join(map(str.ljust, row, widths)) + " |\n" for row in rows)
    write_text(folder / "comparison.md", table)
    with explain_failure(folder), atomic(folder / "comparison.png") as file:
        _plot(runs, file)
    return table


def _metric_of(runs: dict[str, list[_Metrics]]) -> str:
    return " or ".join(sorted({run.metric for seeds in runs.values() for run in seeds}))


def _row(contender: _Contender, seeds: list[_Metrics], unit: str, scores: list[str]) -> list[str]:
    def mean(values: list[float | None], digits: int) -> str:
        known = [value for value in values if value is not None]
        return f"{statistics.mean(known):.{digits}f}" if known else ""

    losses = [run.best[run.key] for run in seeds if run.best]
    speeds, peaks = [], []
    for run in seeds:
        speeds += run.column("tokens_per_s")
        peaks += run.column("peak_memory_gb")
    return [
        contender.name.replace("|", "\\|"),
        f"{contender.parameters:,}",
        mean(losses, 4),
        f"± {statistics.stdev(losses):.4f}" if len(losses) > 1 else "",
        mean([run.best.get(f"val/{unit}") for run in seeds], 3),
        f"{statistics.median(speeds):,.0f}" if speeds else "",
        f"{max(peaks):.2f} GB" if peaks else "",
        *(mean([run.scores.get(key) for run in seeds], 4) for key in scores),
    ]


def _plot(runs: dict[str, list[_Metrics]], file: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    figure = Figure(figsize=(10, 4), layout="constrained")
    by_tokens, by_time = figure.subplots(1, 2, sharey=True)
    for number, (name, seeds) in enumerate(runs.items()):
        for seed, run in enumerate(seeds):
            tokens = [row["step"] * run.tokens_per_step for row in run.validation]
            seconds = [row["elapsed_s"] for row in run.validation]
            losses = [row[run.key] for row in run.validation]
            style: dict[str, Any] = {"color": f"C{number}", "marker": ".", "linewidth": 1}
            by_tokens.plot(tokens, losses, label=None if seed else name.replace("$", r"\$"), **style)
            by_time.plot(seconds, losses, **style)
    by_tokens.set(xlabel="Tokens", ylabel=f"Validation {_metric_of(runs)}")
    by_time.set(xlabel="Seconds")
    by_tokens.xaxis.set_major_formatter(EngFormatter(sep=""))
    figure.legend(loc="outside right upper")
    for axes in (by_tokens, by_time):
        axes.grid(alpha=0.3)
    figure.savefig(file, format="png", dpi=100)
