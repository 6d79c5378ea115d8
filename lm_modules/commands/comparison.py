"""The table and the plot of a comparison, from its runs' metrics."""

import json
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..callbacks.files import atomic


@dataclass
class Entry:
    name: str
    parameters: int
    folders: list[Path]  # One run for each seed.


class _Metrics:
    """One run's rows."""

    def __init__(self, folder: Path, tokens_per_step: int) -> None:
        self.tokens_per_step = tokens_per_step
        rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text(encoding="utf-8").splitlines()]
        self.training = [row for row in rows if "train/loss" in row]
        self.validation = [row for row in rows if row.get("val/loss") is not None]
        self.best: dict[str, Any] = min(self.validation, key=lambda row: row["val/loss"], default={})

    def column(self, key: str) -> list[float]:
        return [row[key] for row in self.training if row.get(key) is not None]

    def curves(self) -> list[list[float]]:
        """Tokens, seconds, and the loss, at each validation."""
        steps, seconds, losses = ([row[key] for row in self.validation] for key in ("step", "elapsed_s", "val/loss"))
        return [[step * self.tokens_per_step for step in steps], seconds, losses]


def write_report(entries: list[Entry], tokens_per_step: int, folder: Path) -> str:
    """Write comparison.md and comparison.png, and return the table."""
    runs = {entry.name: [_Metrics(run, tokens_per_step) for run in entry.folders] for entry in entries}
    unit = "bpc" if any("val/bpc" in run.best for seeds in runs.values() for run in seeds) else "bpb"
    bits = "Bits per character" if unit == "bpc" else "Bits per byte"
    head = ["Config", "Parameters", "Best validation loss", "Spread", bits, "Tokens a second", "Peak memory"]
    rows = [head, *(_row(entry, runs[entry.name], unit) for entry in entries)]
    widths = [max(len(row[column]) for row in rows) for column in range(len(head))]
    rows.insert(1, ["-" * width for width in widths])
    table = "".join("| " + " | ".join(map(str.ljust, row, widths)) + " |\n" for row in rows)
    with atomic(folder / "comparison.md") as file:
        file.write_text(table, encoding="utf-8")
    with atomic(folder / "comparison.png") as file:
        _plot(runs, file)
    return table


def _row(entry: Entry, seeds: list[_Metrics], unit: str) -> list[str]:
    losses = [run.best["val/loss"] for run in seeds if run.best]
    bits = [run.best[f"val/{unit}"] for run in seeds if f"val/{unit}" in run.best]
    speeds = [speed for run in seeds for speed in run.column("tokens_per_s")]
    peaks = [peak for run in seeds for peak in run.column("peak_memory_gb")]
    return [
        entry.name,
        f"{entry.parameters:,}",
        f"{statistics.mean(losses):.4f}" if losses else "",
        f"± {statistics.stdev(losses):.4f}" if len(losses) > 1 else "",
        f"{statistics.mean(bits):.3f}" if bits else "",
        f"{statistics.median(speeds):,.0f}" if speeds else "",
        f"{max(peaks):.2f} GB" if peaks else "",
    ]


def _plot(runs: dict[str, list[_Metrics]], file: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    figure = Figure(figsize=(10, 4), layout="constrained")
    by_tokens, by_time = figure.subplots(1, 2, sharey=True)
    for number, (name, seeds) in enumerate(runs.items()):
        for seed, run in enumerate(seeds):
            tokens, seconds, losses = run.curves()
            style: dict[str, Any] = {"color": f"C{number}", "marker": ".", "linewidth": 1}
            by_tokens.plot(tokens, losses, label=None if seed else name, **style)
            by_time.plot(seconds, losses, **style)
    by_tokens.set(xlabel="Tokens", ylabel="Validation loss")
    by_time.set(xlabel="Seconds")
    by_tokens.xaxis.set_major_formatter(EngFormatter(sep=""))
    figure.legend(loc="outside right upper")
    for axes in (by_tokens, by_time):
        axes.grid(alpha=0.3)
    figure.savefig(file, format="png", dpi=100)
