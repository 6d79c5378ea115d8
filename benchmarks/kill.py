"""Kill a real run with SIGKILL again and again, and compare its end with that of an unbroken run.

    python benchmarks/kill.py [--kills 30] [--steps 400] [--seed 0]

Every attempt is the same `fit` command, forked from a process that has already imported everything. A third of the
kills come at a random time after the attempt starts, a third at a random time in training, and a third in a save.
"""

import argparse
import json
import os
import random
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path

import torch
import torch._dynamo  # Optimisers import it when first built, which would cost every attempt seconds.

sys.path.insert(0, str(Path(__file__).parent.parent))

from lm_modules.commands import fit

SAVE_EVERY = 3
RUN = f"""
    --config nanogpt.yaml --model.n_layer 2 --model.n_embd 64 --model.dropout 0.1 --loss_plot null
    --data.ctx_len 32 --data.micro_bsz 4 --data.epoch_steps 10 --data.val_tokens 512 --data.workers 2
    --checkpoint.every_n_steps {SAVE_EVERY} --trainer.accelerator cpu --trainer.accumulate_grad_batches 2
    --trainer.val_check_interval 6 --trainer.log_every_n_steps 1
"""


class Attempt:
    """One start of the command, in a child process."""

    def __init__(self, folder: Path, steps: int) -> None:
        self.folder, self.output = folder, folder.with_suffix(".txt")
        self.started = time.time_ns()
        self.status: int | None = None
        self.pid = os.fork()
        if self.pid == 0:
            try:
                descriptor = os.open(self.output, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
                for stream in (sys.stdout, sys.stderr):
                    os.dup2(descriptor, stream.fileno())
                fit.main([*RUN.split(), "--run_dir", str(folder), "--trainer.max_steps", str(steps)])
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)

    def wait_until(self, condition: Callable[[], bool]) -> None:
        while self.status is None and not condition():
            time.sleep(0.0002)
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            self.status = status if pid else None
        if self.status:
            sys.exit(f"An attempt failed:\n{self.output.read_text()}")

    def wait_for(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        self.wait_until(lambda: time.monotonic() > end)

    def kill(self) -> None:
        if self.status is not None:
            sys.exit("The run ended before the last kill. Give more --steps.")
        os.kill(self.pid, signal.SIGKILL)
        os.waitpid(self.pid, 0)

    def has_written(self, pattern: str) -> bool:
        try:
            return any(path.stat().st_mtime_ns > self.started for path in self.folder.glob(pattern))
        except FileNotFoundError:  # It was renamed meanwhile.
            return False

    def is_training(self) -> bool:
        return self.has_written("train_log.txt")

    def is_saving(self) -> bool:
        return self.has_written("checkpoints/.*.ckpt.partial") or self.has_written(".*.pth.partial")


def outcome(folder: Path, steps: int) -> dict[str, object]:
    """All that a run leaves, without its timings."""
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    found: dict[str, object] = {
        "metrics.jsonl": [{k: v for k, v in row.items() if not k.endswith(("_s", "_gb"))} for row in rows],
        "checkpoints": sorted(path.name for path in (folder / "checkpoints").iterdir()),
    }
    for path in (folder / f"checkpoints/step-{steps}.ckpt", folder / "checkpoints/best.ckpt", *folder.glob("*.pth")):
        content = torch.load(path, weights_only=True)
        found[path.name] = {name: value.numpy().tobytes() for name, value in content.get("state_dict", content).items()}
    return found


def kill_repeatedly(
    folder: Path, steps: int, kills: int, random_numbers: random.Random, pace: tuple[float, float]
) -> int:
    """Returns how many kills left a half-written file."""
    start_seconds, step_seconds = pace
    in_saves = 0
    for kill in range(kills):
        attempt = Attempt(folder, steps)
        if kill % 3 == 0:
            deadline = time.monotonic() + random_numbers.uniform(0, start_seconds)
            attempt.wait_until(lambda: time.monotonic() > deadline or attempt.is_training())  # noqa: B023
        else:
            attempt.wait_until(attempt.is_training)
            # By rows and not by the clock, so that a change in the machine's load cannot let the run finish.
            target = last_step(folder) + random_numbers.randint(1, max(1, steps // kills))
            attempt.wait_until(lambda: last_step(folder) >= target)  # noqa: B023
            attempt.wait_for(random_numbers.uniform(0, step_seconds))
        if kill % 3 == 2:
            attempt.wait_until(attempt.is_saving)
        attempt.kill()
        in_saves += attempt.is_saving()
    return in_saves


def last_step(folder: Path) -> int:
    path = folder / "metrics.jsonl"
    whole_lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    return json.loads(whole_lines[-1])["step"] if whole_lines else 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as root:
        unbroken, killed = Path(root, "unbroken"), Path(root, "killed")
        attempt = Attempt(unbroken, options.steps)
        attempt.wait_until(attempt.is_training)
        start_seconds = (time.time_ns() - attempt.started) / 1e9
        attempt.wait_until(lambda: False)
        last_row = json.loads((unbroken / "metrics.jsonl").read_text().splitlines()[-1])
        pace = (start_seconds, last_row["elapsed_s"] / options.steps)

        in_saves = kill_repeatedly(killed, options.steps, options.kills, random.Random(options.seed), pace)
        reached = last_step(killed)
        Attempt(killed, options.steps).wait_until(lambda: False)
        expected, found = outcome(unbroken, options.steps), outcome(killed, options.steps)

    print(f"{options.kills} kills, {in_saves} of them in a save, over steps 0 to {reached} of {options.steps}.")
    if different := sorted(name for name in expected.keys() | found.keys() if expected.get(name) != found.get(name)):
        sys.exit(f"Different from the unbroken run: {', '.join(different)}")
    print(f"The rows and all {len(found) - 2} files of weights are identical to those of the unbroken run.")


if __name__ == "__main__":
    main()
