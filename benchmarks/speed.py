"""Training speed and memory against the peers: `python -m benchmarks.speed [ROW ...]`.

Both sides train on the same threads, with fused AdamW and clipping, and take turns. A speed is the median
over the rounds of the peer's time a token divided by ours.
"""

import argparse
import statistics
from collections import defaultdict
from pathlib import Path

import torch

from . import speedrun
from .contenders import OURS, RWKVS, Contender, prepare
from .timing import Timing, race

Match = tuple[Contender, Contender]  # Ours, and its peer.


def versus(models: list[str], peer: str, *shapes: str) -> list[Match]:
    return [(Contender(model, shape), Contender(peer, shape)) for shape in shapes for model in models]


MATMUL = Contender("matmul", variant="ours")  # What a linear layer runs on here.
ROWS = {
    "rwkv4": versus(["rwkv4"], "hf-rwkv", "small", "wide"),
    "gpt2": versus([*RWKVS, "nanogpt"], "hf-gpt2", "small", "wide"),
    "llama": versus(["llama"], "hf-llama", "small", "wide"),
    "qwen35": versus(["qwen35"], "hf-qwen35", "0.8B", "0.8B-blocks"),
    "wrapped": versus(["wrapped"], "llama", "250k"),
    "vocab": versus(OURS, "hf-llama", "vocab"),
    "flops": [(Contender(m, "wide"), MATMUL) for m in OURS] + [(Contender("matmul", variant="torch"), MATMUL)],
    "bf16": [(Contender(model, "wide", "bf16"), Contender("matmul", variant="bf16")) for model in OURS],
    "precision": [(Contender(m, s, "bf16"), Contender(m, s)) for s in ("small", "wide") for m in ("rwkv7", "llama")],
    "plain": [(Contender(model, "wide"), Contender(model, "wide", "plain")) for model in RWKVS[1:]],
    "compiled": [(Contender(model, "small", "compiled"), Contender("hf-gpt2", "small")) for model in RWKVS],
    "context": [(Contender(model, "long"), Contender(model, "wide")) for model in RWKVS],
}


def report(match: Match, ours: Timing, peer: Timing) -> None:
    """Print one line. Against a matmul, speed is in FLOP/s."""
    unit, work = (
        ("tokens/s", [ours.tokens, peer.tokens]) if peer.tokens else ("GFLOP/s", [ours.flops / 1e9, peer.flops / 1e9])
    )
    rates = [
        [amount / seconds for seconds in timing.seconds] for amount, timing in zip(work, (ours, peer), strict=True)
    ]
    ratios = [a / b for a, b in zip(*rates, strict=True)]
    speed, memory = statistics.median(ratios), ours.peak_bytes / peer.peak_bytes
    print(
        f"{match[0]!s:21} vs {match[1]!s:18}",
        f"{statistics.median(rates[0]):6.0f} vs {statistics.median(rates[1]):6.0f} {unit:8}",
        f"{speed:5.2f}x ({min(ratios):.2f}-{max(ratios):.2f})",
        f"  {ours.peak_bytes / 1e9:.2f} vs {peer.peak_bytes / 1e9:.2f} GB {memory:.2f}x",
        flush=True,
    )


def run(matches: list[Match], rounds: int, device: str) -> None:
    """Race each peer against all that are compared with it."""
    by_peer = defaultdict(list)
    for ours, peer in matches:
        by_peer[peer].append(ours)
    for peer, group in by_peer.items():
        timings = race([*group, peer], rounds, device)
        for ours in group:
            report((ours, peer), timings[ours], timings[peer])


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


def main() -> None:
    names = [*ROWS, "speedrun"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(names)}; by default all")
    parser.add_argument("--only", default="", help="keep the lines whose first column has this text, such as wide")
    parser.add_argument("--rounds", type=int, default=5, help="the least turns for each side; quick ones get more")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--text", type=Path, default=speedrun.TEXT, help="Tiny Shakespeare, for the speedrun")
    parser.add_argument("--profile", nargs=2, metavar=("MODEL", "SHAPE"), help="list the costs of five updates instead")
    args = parser.parse_args()
    rows = args.rows or names
    if unknown := set(rows) - set(names):
        parser.error(f"no such row: {', '.join(unknown)}")
    if args.profile:
        profile(Contender(*args.profile), args.device)
        return
    if "speedrun" in rows and not args.text.is_file():
        parser.error(f"the speedrun needs Tiny Shakespeare, and {args.text} is missing. Give it with --text.")

    print(f"torch {torch.__version__}, {args.device}, {torch.get_num_threads()} threads")
    for row in rows:
        print(f"\n{row}", flush=True)
        if row == "speedrun":
            speedrun.run(args.text, min(args.rounds, 3), args.device)
        else:
            run([match for match in ROWS[row] if args.only in str(match[0])], args.rounds, args.device)


if __name__ == "__main__":
    main()
