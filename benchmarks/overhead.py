"""The time of `fit`, with its default callbacks, over that of a bare loop on the same network.

    python benchmarks/overhead.py [--config rwkv.yaml] [--steps 300] [more flags for fit]

The shape is 4 x 128, context 64, batch 12, 65 tokens. `fit` runs as from the command line, and after every ten of its
updates a bare loop makes ten on a twin of the network, so both meet the same changes in the machine's speed.
`fit`'s time includes reading data, logs, the progress bar, the plot and each epoch's saves. It has no validation.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pytorch_lightning import Callback

sys.path.insert(0, str(Path(__file__).parent.parent))

from lm_modules.commands import fit
from lm_modules.models.optimizer import build_optimizer

TURN = 10
SHAPE = "--model.n_layer 4 --model.n_embd 128 --data.ctx_len 64 --data.micro_bsz 12 --trainer.accelerator cpu"
turns: list[tuple[float, float]] = []  # Seconds in `fit`, and then in the bare loop.


class BareLoop(Callback):
    def on_train_start(self, trainer: Any, module: Any) -> None:
        self.network = type(module)(**module.settings).network
        self.optimizer = build_optimizer(self.network, module.config)
        self.since: float | None = None

    def on_train_batch_start(self, trainer: Any, module: Any, *_: Any) -> None:
        if trainer.global_step % TURN or trainer.global_step == 0:
            return
        paused = time.perf_counter()
        # A CPU's speed depends on the values, so the twin keeps to the same weights.
        self.network.load_state_dict(module.network.state_dict())
        batches = [self.batch(tokens) for tokens in torch.randint(65, (TURN, 12, 65))]
        start = time.perf_counter()
        for inputs, targets in batches:
            (self.network(inputs, targets).loss / targets.numel()).backward()
            torch.nn.utils.clip_grad_norm_(self.network.parameters(), 1.0, foreach=True)
            self.optimizer.step()
            self.optimizer.zero_grad()
        if self.since is not None:  # Each side's first turn warms up.
            turns.append((paused - self.since, time.perf_counter() - start))
        self.since = time.perf_counter()

    @staticmethod
    def batch(tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--config", default="rwkv.yaml")
    parser.add_argument("--steps", type=int, default=300)
    options, flags = parser.parse_known_args()

    with tempfile.TemporaryDirectory() as folder:
        np.save(f"{folder}/tokens.npy", np.random.default_rng(0).integers(65, size=10**6, dtype=np.uint16))
        fit.main(
            [
                *("--config", options.config, *SHAPE.split(), "--run_dir", f"{folder}/run"),
                *("--data.path", f"{folder}/tokens.npy", "--trainer.limit_val_batches", "0"),
                *("--trainer.max_steps", str(options.steps + TURN + 1), "--trainer.callbacks+", "__main__.BareLoop"),
                *flags,
            ]
        )
    in_fit, bare = (1000 * sum(side) / (len(turns) * TURN) for side in zip(*turns, strict=True))
    median = statistics.median(first / second for first, second in turns)
    print(f"\n{options.config} on {torch.get_num_threads()} threads, {len(turns) * TURN} updates each")
    print(f"fit {in_fit:.1f} ms an update, the bare loop {bare:.1f} ms")
    print(f"ratio {in_fit / bare:.3f} in all, {median:.3f} in the median turn")


if __name__ == "__main__":
    main()
