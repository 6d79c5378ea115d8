"""What a long sample costs under `chunk_len`: `python -m benchmarks.long_context`. It needs Linux.

RWKV-7 makes updates on one short sample, read at once, and on one long sample, read in chunks of the short one's
length. Each has a process of its own. They take turns of half a second all through one long update, by being stopped
and continued, so that a busy host slows both alike. Time is the processor time of an update, and memory the peak
resident size, with the interpreter and libraries.
"""

import argparse
import multiprocessing
import os
import resource
import signal
import time
from multiprocessing.connection import Connection
from typing import Any

import torch

from lm_modules import RWKV

TURN = 0.5  # Seconds, for the short sample.
LONG_TURNS = 5  # The long one gets this many in a row.
VOCAB = 256


def train(pipe: Connection, options: argparse.Namespace, length: int) -> None:
    """Send the seconds and the peak bytes after a warm-up, and after each update."""
    torch.manual_seed(0)
    shape = {"n_layer": options.n_layer, "n_embd": options.n_embd, "vocab_size": VOCAB}
    model = RWKV(version=7, ctx_len=length, chunk_len=options.short if length > options.short else 0, **shape)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 1e-4, fused=True)
    tokens = torch.randint(VOCAB, (1, min(length, options.short + 64) + 1))
    while True:
        start = time.process_time()
        model.training_step((tokens[:, :-1], tokens[:, 1:])).backward()
        optimizer.step()
        optimizer.zero_grad()
        pipe.send((time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024))
        tokens = torch.randint(VOCAB, (1, length + 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"short": 1024, "long": 65_536, "n_layer": 6, "n_embd": 512}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()

    context = multiprocessing.get_context("spawn")
    pipes, processes = {}, {}
    pids: dict[int, Any] = {}
    updates: dict[int, list[tuple[float, int]]] = {options.short: [], options.long: []}
    try:
        for length in updates:
            pipes[length], theirs = context.Pipe()
            processes[length] = context.Process(target=train, args=(theirs, options, length))
            processes[length].start()
            pids[length] = processes[length].pid
            theirs.close()
            pipes[length].recv()
            os.kill(pids[length], signal.SIGSTOP)
        while not all(updates.values()):
            for length, turns in (options.short, 1), (options.long, LONG_TURNS):
                os.kill(pids[length], signal.SIGCONT)
                time.sleep(turns * TURN)
                os.kill(pids[length], signal.SIGSTOP)
                while pipes[length].poll():
                    updates[length].append(pipes[length].recv())
    finally:
        for process in processes.values():
            process.kill()
            process.join()

    speeds = {length: length * len(found) / sum(seconds for seconds, _ in found) for length, found in updates.items()}
    peaks = {length: found[-1][1] for length, found in updates.items()}
    print("| Tokens a sample | Updates | Tokens a processor-second | Ratio | Peak | Ratio |\n|---|---|---|---|---|---|")
    for length, found in updates.items():
        speed, peak = speeds[length], peaks[length]
        ratios = speed / speeds[options.short], peak / peaks[options.short]
        print(f"| {length:,} | {len(found)} | {speed:.0f} | {ratios[0]:.2f} | {peak / 1e9:.2f} GB | {ratios[1]:.2f} |")


if __name__ == "__main__":
    main()
