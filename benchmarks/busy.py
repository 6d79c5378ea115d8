"""A quick start's speed beside one busy process, as a share of its speed alone: `python -m benchmarks.busy`.

Whole runs of `fit` take turns. `spinning` is OpenMP's own default, which giving GOMP_SPINCOUNT brings back. Whole runs
are too noisy to show a few percent, so what following the load costs on an idle machine is also timed in short turns.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

from lm_modules.strategies.cpu_threads import sharing_cores

from .contenders import Contender, prepare

CASES = {
    "alone": (False, False),
    "alone, spinning": (False, True),
    "busy": (True, False),
    "busy, spinning": (True, True),
}


def run(config: str, seconds: int, is_busy: bool, spins: bool) -> tuple[float, list[float]]:
    """The tokens a second after the first logged step, and the logged losses."""
    environment = os.environ | ({"GOMP_SPINCOUNT": "300000"} if spins else {})
    neighbour = subprocess.Popen([sys.executable, "-c", "while True: pass"]) if is_busy else None
    try:
        with tempfile.TemporaryDirectory() as folder:
            flags = f"--run_dir={folder} --trainer.max_time=00:00:00:{seconds:02} --trainer.limit_val_batches=0"
            command = [sys.executable, "-m", "lm_modules", "fit", f"--config={config}", *flags.split()]
            subprocess.run(command, env=environment, check=True, capture_output=True)
            rows = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    finally:
        if neighbour:
            neighbour.kill()
            neighbour.wait()
    rows = [row for row in rows if "tokens_per_s" in row and row["step"] % 10 == 0]
    return statistics.harmonic_mean([row["tokens_per_s"] for row in rows[1:] or rows]), [
        row["train/loss"] for row in rows
    ]


def speed_when_following(turns: int = 40, seconds: float = 1.0) -> list[float]:
    """The quartiles of RWKV-4's speed at `small` inside `sharing_cores`, as a share of that outside it."""
    work = prepare(Contender("rwkv4", "small"))

    def rate(follows: bool) -> float:
        steps, start = 0, time.perf_counter()
        with sharing_cores() if follows else nullcontext():
            while time.perf_counter() - start < seconds:
                work.step()
                steps += 1
            return steps / (time.perf_counter() - start)

    rates = [{follows: rate(follows) for follows in (turn % 2 == 0, turn % 2 == 1)} for turn in range(1 + turns)]
    return statistics.quantiles([each[True] / each[False] for each in rates[1:]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="*", default=["rwkv.yaml", "llama.yaml"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=10)
    options = parser.parse_args()
    print("Alone, in short turns: {1:.2f} (quartiles {0:.2f} and {2:.2f})".format(*speed_when_following()), flush=True)
    for config in options.configs:
        run(config, 3, False, False)  # The kernels may have to be compiled.
        rounds = []
        for index in range(options.rounds):
            order = list(CASES)[:: -1 if index % 2 else 1]
            rounds.append({name: run(config, options.seconds, *CASES[name]) for name in order})
        losses = [losses for each in rounds for _, losses in each.values()]
        same = all(each == max(losses, key=len)[: len(each)] for each in losses)
        print(f"{config}: the losses are {'identical' if same else 'NOT identical'}")
        for name in CASES:
            shares = [each[name][0] / each["alone, spinning"][0] for each in rounds]
            speed = statistics.median(each[name][0] for each in rounds)
            spread = f"{min(shares):.2f}-{max(shares):.2f}"
            print(f"  {name:16} {speed:8,.0f} tokens/s  {statistics.median(shares):.2f} ({spread})", flush=True)


if __name__ == "__main__":
    main()
