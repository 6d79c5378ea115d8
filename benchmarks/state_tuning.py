"""State tuning at several learning rates: `python -m benchmarks.state_tuning WEIGHTS TEXT`.

Each is a run of `cli.py fit` with the shipped recipe, on the same batches. The loss is on text that is held out.
"""

import argparse
import contextlib
import io
import json
import tempfile
from pathlib import Path

from lm_modules.commands.main import main as cli

RATES = [1e-5, 1e-3, 1e-2, 0.1, 1.0, 10.0]


def validation_loss(flags: list[str]) -> float:
    with tempfile.TemporaryDirectory() as run, contextlib.redirect_stdout(io.StringIO()):
        if cli(["fit", *flags, "--run_dir", run]):
            raise SystemExit("The run failed.")
        rows = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
        return [row["val/loss"] for row in rows if "val/loss" in row][-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `fit`.")
    parser.add_argument("weights")
    parser.add_argument("text")
    parser.add_argument("--rates", type=float, nargs="+", default=RATES)
    options, flags = parser.parse_known_args()
    recipe = ["--config", "finetune.yaml", "--config", "state-tuning.yaml", "--trainer.enable_progress_bar", "false"]
    recipe += ["--weights", options.weights, "--data.path", options.text, *flags]

    print("| Peak learning rate | Validation loss |\n|---|---|")
    untuned = ["--lr.init", "1e-30", "--lr.final", "0", "--lr.warmup_steps", "0", "--trainer.max_steps", "1"]
    print(f"| untuned | {validation_loss(recipe + untuned):.4f} |", flush=True)
    for rate in options.rates:
        schedule = ["--lr.init", str(rate), "--lr.final", str(rate / 10)]
        print(f"| {rate:g} | {validation_loss(recipe + schedule):.4f} |", flush=True)


if __name__ == "__main__":
    main()
