"""The peak memory of a rank under each strategy: `python -m benchmarks.memory`. It needs Linux.

A LLaMA of about 200M parameters trains through `cli.py fit` on two CPU processes, in float32, validates and saves.
The peak is the larger of the two ranks' resident memory, as the kernel records it, with the interpreter and libraries.
"""

import argparse
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parent.parent
STRATEGIES = ["ddp", "fsdp", "deepspeed_stage_3"]
MODEL = "--config llama.yaml --n_layer 16 --n_embd 1024 --model.n_head 16 --ctx_len 64 --micro_bsz 1"
RUN = "--accelerator cpu --devices 2 --warmup_steps 0 --data.val_tokens 128 --epoch_checkpoint null --loss_plot null"


def peak_bytes(strategy: str, steps: int, folder: Path) -> int:
    """Run the ranks as children of this process, so that each one's peak can be read."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    command = [sys.executable, str(ROOT / "cli.py"), "fit", *f"{MODEL} {RUN}".split(), "--run_dir", str(folder / "run")]
    # Bare tokens, since with a tokenizer a run under DDP would end by loading a second model for a sample.
    np.save(folder / "tokens.npy", np.random.default_rng(0).integers(256, size=100_000, dtype=np.uint16))
    command += ["--data.path", str(folder / "tokens.npy")]
    command += ["--strategy", strategy, "--trainer.max_steps", str(steps), "--trainer.enable_progress_bar", "false"]
    ranks = [
        subprocess.Popen(command, env=os.environ | meeting | {"LOCAL_RANK": rank}, stdout=subprocess.DEVNULL)
        for rank in "01"
    ]
    endings = [os.wait4(rank.pid, 0) for rank in ranks]
    if any(status for _, status, _ in endings):
        raise SystemExit(f"The run under {strategy} failed.")
    return max(usage.ru_maxrss for _, _, usage in endings) * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("strategies", nargs="*", default=STRATEGIES, help="The first is the baseline.")
    parser.add_argument("--steps", type=int, default=2)
    options = parser.parse_args()
    print("| Strategy | Peak | Ratio |\n|---|---|---|")
    baseline = None
    for strategy in options.strategies:
        with tempfile.TemporaryDirectory() as folder:
            peak = peak_bytes(strategy, options.steps, Path(folder))
        baseline = baseline or peak
        print(f"| `{strategy}` | {peak / 1e9:.2f} GB | {peak / baseline:.2f} |", flush=True)


if __name__ == "__main__":
    main()
