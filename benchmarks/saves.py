"""How long a save stops training, at once and in the background, and what checksums add to a load.

    python benchmarks/saves.py [--n_layer 12] [--n_embd 1152] [--rounds 3]

One run takes turns between the two kinds of save. The stall is the time for which the loop stands still. The updates
that share the machine with a write are timed too, since on a CPU they compete with it for cores.
"""

import argparse
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer
from torch.utils.data import DataLoader

sys.path.insert(0, str(Path(__file__).parent.parent))

from lm_modules import LLaMA, load
from lm_modules.callbacks import EpochCheckpoint, RunCheckpoint
from lm_modules.callbacks.storage.checkpoints import is_valid

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
seconds: dict[str, list[float]] = defaultdict(list)


def timed(name: str, work: Callable[[], object]) -> None:
    start = time.perf_counter()
    work()
    seconds[name].append(time.perf_counter() - start)


class AtOnce(RunCheckpoint):
    """Saves only when `Turns` says so."""

    def on_resume_point(self, trainer: Trainer, final: bool) -> None:
        pass

    def take_turn(self, trainer: Trainer) -> None:
        timed(type(self).__name__, lambda: RunCheckpoint.on_resume_point(self, trainer, False))


class InBackground(AtOnce):
    pass


class Turns(AtOnce):
    """A round is a save at once, an update, a save in the background, and the updates until that is written."""

    def __init__(self, folder: Path, savers: list[AtOnce], rounds: int) -> None:
        super().__init__(folder)
        self.turns, self.awaited = savers * rounds, folder

    def on_train_batch_start(self, *_: Any) -> None:
        self.began = time.perf_counter()
        self.shares = not self.awaited.exists()

    def on_resume_point(self, trainer: Trainer, final: bool) -> None:
        if final:
            return
        if trainer.global_step > 1:
            seconds["update in a write" if self.shares else "update"].append(time.perf_counter() - self.began)
        if self.awaited.exists() and not self.shares:
            if not self.turns:
                trainer.should_stop = True
                return
            saver = self.turns.pop(0)
            saver.take_turn(trainer)
            self.awaited = saver.folder / "checkpoints" / f"step-{trainer.global_step}.ckpt"


class Resume(Callback):
    def on_train_start(self, *_: Any) -> None:
        raise InterruptedError


def time_loads(folder: Path, checkpoint: Path, make: Callable[[], LLaMA], batches: DataLoader[Any]) -> None:
    """Each check is of a file that has just been touched, and each load then finds the check's result cached."""

    def resume() -> None:
        try:
            Trainer(max_steps=10**6, callbacks=[Resume()], **QUIET).fit(model, batches, ckpt_path=checkpoint)  # type: ignore[arg-type]
        except InterruptedError:
            return

    [weights] = folder.glob("*.pth")
    for path, name in ((checkpoint, "checkpoint"), (weights, "weights")):
        path.touch()
        timed(f"check {name}", lambda: is_valid(path) or sys.exit(f"{path} is damaged"))  # noqa: B023
    timed("load weights", lambda: load(weights))
    model = make()
    timed("load checkpoint", resume)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--n_layer", type=int, default=12)
    parser.add_argument("--n_embd", type=int, default=1152)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    def make() -> LLaMA:
        return LLaMA(vocab_size=4096, ctx_len=16, n_layer=options.n_layer, n_embd=options.n_embd, n_head=8)

    tokens = torch.randint(4096, (1, 17))
    batches: DataLoader[Any] = DataLoader([(tokens[:, :-1], tokens[:, 1:])] * 10**4, batch_size=None)  # type: ignore[arg-type]
    with tempfile.TemporaryDirectory() as name:
        root, model = Path(name), make()
        parameters = sum(weight.numel() for weight in model.parameters())
        savers = [
            kind(root / kind.__name__, every_n_steps=1, keep_last=1, background=kind is InBackground)
            for kind in (AtOnce, InBackground)
        ]
        used = [*savers, Turns(root, savers, options.rounds), EpochCheckpoint(root, every_n_epochs=0)]
        Trainer(max_epochs=1, callbacks=used, **QUIET).fit(model, batches)  # type: ignore[arg-type]
        del model, savers, used
        [checkpoint] = root.glob("AtOnce/checkpoints/step-*.ckpt")
        size = checkpoint.stat().st_size
        for _ in range(options.rounds):
            time_loads(root, checkpoint, make, batches)

    print(f"{parameters / 1e6:.0f}M parameters, a checkpoint of {size / 1e9:.2f} GB, {torch.get_num_threads()} threads")
    for what, times in seconds.items():
        print(f"{what:<20} median {median(times):6.2f} s of", *(f"{each:.2f}" for each in times[:8]))
    middle = {what: median(times) for what, times in seconds.items()}
    at_once, stall = middle["AtOnce"], middle["InBackground"]
    slowed = sum(each - middle["update"] for each in seconds["update in a write"]) / options.rounds
    print(f"A save in the background stalls training for {stall / at_once:.2f} of the time of one at once,")
    print(f"or {(stall + slowed) / at_once:.2f} with what it takes from the updates that run meanwhile.")
    for kind in ("checkpoint", "weights"):
        print(f"Verifying the {kind} takes {middle[f'check {kind}'] / middle[f'load {kind}']:.3f} of the load's time.")


if __name__ == "__main__":
    main()
