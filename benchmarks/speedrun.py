"""The last row of `speed.py`: whole runs of speedrun.yaml and nanogpt-shakespeare.yaml, from start to exit."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
TEXT = ROOT.parent / "shared" / "data" / "tinyshakespeare.txt"
LOSS, PEER_LOSS = 1.88, 1.93


def fit(config: str, text: Path, device: str, *flags: str) -> tuple[float, float]:
    """The seconds that a run takes, and its last loss over the whole validation split."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, ROOT / "cli.py", "fit", "--config", config, "--data.path", text, "--run_dir", folder]
        start = time.perf_counter()
        done = subprocess.run([*command, "--trainer.accelerator", device, *flags], capture_output=True, text=True)
        seconds = time.perf_counter() - start
        if done.returncode:
            raise RuntimeError(f"{config} failed:\n{done.stderr}")
        rows = map(json.loads, (Path(folder) / "metrics.jsonl").read_text().splitlines())
        return seconds, [row["val/loss"] for row in rows if "val/loss" in row][-1]


def run(text: Path, rounds: int, device: str) -> None:
    fit("speedrun.yaml", text, device, "--trainer.max_steps", "20")  # Fills the caches of kernels and tokens.
    ratios = []
    for _ in range(rounds):
        (ours, loss), (peer, peer_loss) = (fit(c, text, device) for c in ("speedrun.yaml", "nanogpt-shakespeare.yaml"))
        print(
            f"speedrun {ours:.1f} s, loss {loss:.3f} vs nanogpt-shakespeare {peer:.1f} s, loss {peer_loss:.3f}",
            flush=True,
        )
        if loss > LOSS or peer_loss > PEER_LOSS:
            raise SystemExit(f"The recipes must reach losses of {LOSS} and {PEER_LOSS}, or their times say nothing.")
        ratios.append(peer / ours)
    print(f"{statistics.median(ratios):.1f} times sooner")
