"""Training speed and memory against the peers: `python -m benchmarks.speed [ROW ...]`.

Both sides train in float32 on the same threads, with fused AdamW and clipping, and take turns. A speed is the median
over the rounds of the peer's time a token divided by ours. The exit status is 1 if a target is missed.
"""

import argparse
import statistics
import sys
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import torch

from . import speedrun
from .contenders import OURS, RWKVS, Contender, prepare
from .timing import Timing, race


class Match(NamedTuple):
    ours: Contender
    peer: Contender
    speed: float | None  # The least that ours must reach, as a multiple of the peer's.
    memory: float | None = None  # The most.


def versus(models: list[str], peer: str, shape: str, speed: float, memory: float | None = None) -> list[Match]:
    return [Match(Contender(model, shape), Contender(peer, shape), speed, memory) for model in models]


ROWS = {
    "rwkv4": versus(["rwkv4"], "hf-rwkv", "small", 2.5) + versus(["rwkv4"], "hf-rwkv", "wide", 5),
    "plain": [
        Match(Contender(m, shape), Contender(m, shape, "plain"), 3, 0.5 if (m, shape) == ("rwkv7", "wide") else None)
        for shape in ("small", "wide")
        for m in RWKVS[1:]
    ],
    "gpt2": versus(RWKVS, "hf-gpt2", "small", 0.55) + versus(RWKVS, "hf-gpt2", "wide", 0.95),
    "compiled": [Match(Contender(model, "small", "compiled"), Contender("hf-gpt2", "small"), 0.8) for model in RWKVS],
    "transformers": [
        Match(Contender(model, shape), Contender(peer, shape), speed)
        for shape, speed in (("small", 1.1), ("wide", 1))
        for model, peer in (("llama", "hf-llama"), ("nanogpt", "hf-gpt2"))
    ],
    "flops": [Match(Contender(model, "wide"), Contender("matmul"), 0.7) for model in OURS]
    + [Match(Contender("matmul", variant="onednn"), Contender("matmul"), None)] * torch.backends.mkldnn.is_available(),
    "vocab": versus(OURS, "hf-llama", "vocab", 1, 0.7),
    "context": [Match(Contender(model, "long"), Contender(model, "wide"), 1 / 1.15) for model in RWKVS],
}


def report(match: Match, ours: Timing, peer: Timing) -> bool:
    """Print one line, and return whether the targets are met. Against a matrix product, speed is in FLOP/s."""
    unit, work = (
        ("tokens/s", [ours.tokens, peer.tokens]) if peer.tokens else ("GFLOP/s", [ours.flops / 1e9, peer.flops / 1e9])
    )
    rates = [
        [amount / seconds for seconds in timing.seconds] for amount, timing in zip(work, (ours, peer), strict=True)
    ]
    ratios = [a / b for a, b in zip(*rates, strict=True)]
    speed, memory = statistics.median(ratios), ours.peak_bytes / peer.peak_bytes
    met = speed >= (match.speed or 0) and memory <= (match.memory or memory)
    print(
        f"{match.ours!s:21} vs {match.peer!s:18}",
        f"{statistics.median(rates[0]):6.0f} vs {statistics.median(rates[1]):6.0f} {unit:8}",
        f"{speed:5.2f}x ({min(ratios):.2f}-{max(ratios):.2f})" + (f" target {match.speed:.2f}" if match.speed else ""),
        f"  {ours.peak_bytes / 1e9:.2f} vs {peer.peak_bytes / 1e9:.2f} GB {memory:.2f}x",
        (f"target {match.memory:.2f}" if match.memory else "") + ("" if met else " MISSED"),
        flush=True,
    )
    return met


def run(matches: list[Match], rounds: int, device: str) -> bool:
    """Race each peer against all that are compared with it."""
    by_peer = defaultdict(list)
    for match in matches:
        by_peer[match.peer].append(match)
    met = True
    for peer, group in by_peer.items():
        timings = race([*(match.ours for match in group), peer], rounds, device)
        for match in group:
            met &= report(match, timings[match.ours], timings[peer])
    return met


def profile(contender: Contender, device: str) -> None:
    work = prepare(contender, device)
    for _ in range(3):
        work.step()
    with torch.profiler.profile() as profiler:
        for _ in range(5):
            work.step()
    print(
        profiler.key_averages().table(sort_by=f"self_{'cpu' if device == 'cpu' else 'device'}_time_total", row_limit=25)
    )


def main() -> int:
    names = [*ROWS, "speedrun"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(names)}; by default all")
    parser.add_argument("--only", default="", help="keep the lines whose first column has this text, such as wide")
    parser.add_argument("--rounds", type=int, default=5, help="the least turns for each side; quick ones get more")
    parser.add_argument("--device", default="cpu", help="the targets are for a CPU")
    parser.add_argument("--text", type=Path, default=speedrun.TEXT, help="Tiny Shakespeare, for the speedrun")
    parser.add_argument("--profile", nargs=2, metavar=("MODEL", "SHAPE"), help="list the costs of five updates instead")
    args = parser.parse_args()
    rows = args.rows or names
    if unknown := set(rows) - set(names):
        parser.error(f"no such row: {', '.join(unknown)}")
    if args.profile:
        profile(Contender(*args.profile), args.device)
        return 0
    if "speedrun" in rows and not args.text.is_file():
        parser.error(f"the speedrun needs Tiny Shakespeare, and {args.text} is missing. Give it with --text.")

    print(f"torch {torch.__version__}, {args.device}, {torch.get_num_threads()} threads")
    met = True
    for row in rows:
        print(f"\n{row}", flush=True)
        if row == "speedrun":
            met &= speedrun.run(args.text, min(args.rounds, 3), args.device)
        else:
            met &= run([match for match in ROWS[row] if args.only in str(match.ours)], args.rounds, args.device)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
