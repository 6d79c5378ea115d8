"""Kill real runs with SIGKILL again and again, and compare their ends with those of unbroken runs.

    python benchmarks/kill.py [--kills 100] [--strategies one ddp fsdp zero3] [--seed 0]

Each run saves in the background and has a mirror. A third of the kills come at a random time in the start, a third in
training, and a third in a save. After one kill in five a bit of the newest checkpoint is flipped, and after another
the whole local folder is deleted. Every rank is forked from a process that has already imported everything.
"""

import argparse
import gc
import importlib
import io
import json
import os
import random
import shutil
import signal
import socket
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path

os.environ |= {"OMP_NUM_THREADS": "1", "DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": "", "MASTER_ADDR": "127.0.0.1"}
sys.path.insert(0, str(Path(__file__).parent.parent))

import torch
from lightning_utilities.core.rank_zero import rank_zero_only

from lm_modules.callbacks.storage.run_dir import RunDir
from lm_modules.commands import fit

RUN = """
    --config nanogpt.yaml --model.n_layer 2 --model.n_embd 32 --model.dropout 0.1 --loss_plot null
    --data.ctx_len 16 --data.micro_bsz 2 --data.epoch_steps 10 --data.val_tokens 128 --data.tokenizer byte
    --lr.warmup_steps 5 --lr.total_steps 300 --checkpoint.every_n_steps 3 --checkpoint.background true
    --trainer.accelerator cpu --trainer.accumulate_grad_batches 2 --trainer.val_check_interval 6
    --trainer.log_every_n_steps 1 --trainer.enable_progress_bar false
"""
STRATEGIES = {"one": ("auto", 1), "ddp": ("ddp", 2), "fsdp": ("fsdp", 2), "zero3": ("deepspeed_stage_3", 2)}
ENDLESS = 10**6


class Attempt:
    """One start of the command, with a child process for each rank."""

    def __init__(self, folder: Path, strategy: str, steps: int = ENDLESS) -> None:
        self.folder, self.output, self.started = folder, folder.with_suffix(".txt"), time.time_ns()
        self.earlier_starts = start_ids(folder) | start_ids(mirror_of(folder))
        name, ranks = STRATEGIES[strategy]
        argv = [
            *RUN.split(),
            f"--trainer.strategy={name}",
            f"--trainer.devices={ranks}",
            f"--trainer.max_steps={steps}",
        ]
        argv += [f"--run_dir={folder}", f"--checkpoint.mirror={mirror_of(folder).as_uri()}"]
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            os.environ["MASTER_PORT"] = str(probe.getsockname()[1])
        self.output.write_text("")
        sys.stdout.flush()
        self.running = [os.fork() or self._be_rank(rank, argv) for rank in range(ranks)]

    def _be_rank(self, rank: int, argv: list[str]) -> int:
        try:
            os.environ["LOCAL_RANK"], rank_zero_only.rank = str(rank), rank  # type: ignore[attr-defined]
            descriptor = os.open(self.output, os.O_WRONLY | os.O_APPEND)
            for stream in (sys.stdout, sys.stderr):
                os.dup2(descriptor, stream.fileno())
            fit.main(argv)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)

    def wait_until(self, condition: Callable[[], bool] = lambda: False) -> None:
        while self.running and not condition():
            time.sleep(0.002)
            for pid, status in [os.waitpid(pid, os.WNOHANG) for pid in self.running]:
                self.running = [other for other in self.running if other != pid]
                if status:
                    self.kill()
                    sys.exit(f"An attempt failed:\n{self.output.read_text()}")

    def kill(self) -> None:
        for pid in self.running:
            os.kill(pid, signal.SIGKILL)
        for pid in self.running:
            os.waitpid(pid, 0)

    def has_written(self, pattern: str) -> bool:
        try:
            return any(path.stat().st_mtime_ns > self.started for path in self.folder.glob(pattern))
        except FileNotFoundError:  # It was renamed meanwhile.
            return False

    def is_training(self) -> bool:
        return bool(start_ids(self.folder) - self.earlier_starts) and self.has_written("train_log.txt")

    def is_saving(self) -> bool:
        return self.has_written("checkpoints/.*.ckpt.partial") or self.has_written(".*.pth.partial")


def start_ids(folder: Path) -> set[str]:
    return set(RunDir(folder).history().start_ids)


def mirror_of(folder: Path) -> Path:
    return folder.with_suffix(".mirror")


def last_step(folder: Path) -> int:
    path = folder / "metrics.jsonl"
    whole_lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    return json.loads(whole_lines[-1])["step"] if whole_lines else 0


def kill_once(
    folder: Path, strategy: str, moment: int, dice: random.Random, start_seconds: float
) -> tuple[bool, float]:
    """Returns whether the kill left a half-written file, and how long a start takes."""
    attempt = Attempt(folder, strategy)
    if moment == 0:
        deadline = time.monotonic() + dice.uniform(0, start_seconds)
        attempt.wait_until(lambda: time.monotonic() > deadline or attempt.is_training())
    else:
        attempt.wait_until(attempt.is_training)
        start_seconds = (time.time_ns() - attempt.started) / 1e9
        target = last_step(folder) + dice.randint(2, 9)
        attempt.wait_until(lambda: last_step(folder) >= target)
        attempt.wait_until(attempt.is_saving if moment == 2 else lambda: dice.random() < 0.1)
    attempt.kill()
    return attempt.is_saving(), start_seconds


def damage_newest(folder: Path, dice: random.Random) -> bool:
    for name in RunDir(folder).checkpoints()[:1]:
        newest = folder / name
        path = max(newest.rglob("*.*"), key=lambda part: part.stat().st_size) if newest.is_dir() else newest
        content = bytearray(path.read_bytes())
        content[dice.randrange(len(content))] ^= 1 << dice.randrange(8)
        path.write_bytes(content)
        return True
    return False


def outcome(folder: Path, steps: int) -> dict[str, object]:
    """All that a run leaves, without its timings. Earlier epochs' weights may be in the mirror alone."""
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    found: dict[str, object] = {
        "metrics.jsonl": [{k: v for k, v in row.items() if not k.endswith(("_s", "_gb"))} for row in rows],
        "the mirror's checkpoints": sorted(path.name for path in mirror_of(folder).glob("checkpoints/*.ckpt")),
    }
    last, best = (folder / "checkpoints" / name for name in (f"step-{steps}.ckpt", "best.ckpt"))
    for path in (last, best, *mirror_of(folder).glob("*.pth")):
        content = torch.load(path / "weights.ckpt" if path.is_dir() else path, weights_only=True)
        found[path.name] = {name: value.numpy().tobytes() for name, value in content.get("state_dict", content).items()}
    return found


def trial(root: Path, strategy: str, kills: range, dice: random.Random) -> None:
    unbroken, killed = root / f"{strategy}-unbroken", root / f"{strategy}-killed"
    counts, start_seconds, reached = Counter[str](), 1.0, 0
    for kill in kills:
        in_save, start_seconds = kill_once(killed, strategy, (kill + 1) % 3, dice, start_seconds)
        reached = max(reached, last_step(killed))
        counts["in a save"] += in_save
        counts["damaged"] += kill % 5 == 1 and damage_newest(killed, dice)
        if kill % 5 == 3 and killed.exists():
            shutil.rmtree(killed)
            counts["deleted"] += 1
    steps = reached + 2
    for folder in (killed, unbroken):
        Attempt(folder, strategy, steps).wait_until()
    expected, found = outcome(unbroken, steps), outcome(killed, steps)
    starts = RunDir(killed).history().starts
    print(
        f"{strategy}: {len(kills)} kills over {steps} steps, {counts['in a save']} in a save; {counts['damaged']} "
        f"checkpoints damaged, {counts['deleted']} folders deleted; the last start was at step {starts[-1]['step']}."
    )
    if different := sorted(name for name in expected.keys() | found.keys() if expected.get(name) != found.get(name)):
        sys.exit(f"Different from the unbroken run: {', '.join(different)}")
    print(f"  The rows and all {len(found) - 2} files of weights are identical to those of the unbroken run.")


def preload(strategies: list[str]) -> None:
    """What each attempt would otherwise spend seconds on."""
    names = ["torch._dynamo", "torch.distributed.checkpoint.staging", "torch.distributed.fsdp"]
    for name in names + ["deepspeed", "torch._inductor.compile_fx"] * ("zero3" in strategies):
        importlib.import_module(name)
    importlib.import_module("numba.core.registry").cpu_target.target_context.refresh()
    with redirect_stdout(io.StringIO()):
        fit.main([*RUN.split(), "--dry_run"])
    fit._sample = lambda run: None  # The closing sample takes longer than a run.
    gc.freeze()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=100, help="In all. The strategies share them.")
    parser.add_argument("--strategies", nargs="+", choices=list(STRATEGIES), default=list(STRATEGIES))
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(argv)
    preload(options.strategies)
    dice, count = random.Random(options.seed), len(options.strategies)
    with tempfile.TemporaryDirectory() as root:
        for index, strategy in enumerate(options.strategies):
            kills = range(options.kills * index // count, options.kills * (index + 1) // count)
            trial(Path(root), strategy, kills, dice)
    print(f"{options.kills} kills in all.")
    gc.unfreeze()


if __name__ == "__main__":
    main()
