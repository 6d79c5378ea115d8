"""Training speed, memory and utilisation on one CUDA device: `python -m benchmarks.gpu`.

Each model has 50,304 ids, and trains on random tokens through a real Trainer, with AdamW and clipping. It is 12 x 768,
or with `--layers 24 --width 2048 --batch 8` of about 1.5B. Then it generates, with a CUDA graph and without.
"""

import argparse
import gc
import logging
import statistics
import time
import warnings
from collections.abc import Sequence
from functools import partial
from itertools import pairwise, product
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer
from torch.utils.data import DataLoader

from lm_modules import RWKV, LanguageModel, LLaMA, NanoGPT, Qwen35
from lm_modules.callbacks.throughput import known_peak
from lm_modules.inference.decoding import Decoder
from lm_modules.inference.generation import Request, run_requests
from lm_modules.inference.sampling import SamplingParams
from lm_modules.models.frozen import CastWeights
from lm_modules.ops.cuda import fast_dtype

VOCAB = 50_304
WARM_UP, ROUNDS, ROUND = 5, 5, 4  # Updates that are not timed; timed rounds; updates in each.
MODES = ["eager", "compiled", "generation"]
MODELS: dict[str, Any] = {f"rwkv{version}": partial(RWKV, version=version) for version in (4, 5, 6, 7)} | {
    "llama": lambda **size: LLaMA(n_head=size["n_embd"] // 64, **size),
    "qwen35": lambda **size: Qwen35(n_head=size["n_embd"] // 128, **size),
    "nanogpt": lambda **size: NanoGPT(n_head=size["n_embd"] // 64, **size),
}


class Clock(Callback):
    """Reads the time after the warm-up and after each round, once the device has caught up."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        timed = trainer.global_step - WARM_UP
        if timed == 0:
            torch.cuda.reset_peak_memory_stats()
        if timed >= 0 and timed % ROUND == 0:
            torch.cuda.synchronize()
            self.times.append(time.perf_counter())


def build(name: str, options: argparse.Namespace, **settings: Any) -> LanguageModel:
    size = {"vocab_size": VOCAB, "ctx_len": options.ctx_len, "n_layer": options.layers, "n_embd": options.width}
    return MODELS[name](**size, **settings)


def median_and_range(rates: Sequence[float]) -> str:
    """Two cells of a table."""
    median = statistics.median(rates)
    return f"{median:,.0f} | {(max(rates) - min(rates)) / median:.1%}"


def measure_generation(name: str, options: argparse.Namespace) -> str:
    """One row of the second table: the tokens a second over the batch, as `generate` computes them by default."""
    model = build(name, options).requires_grad_(False).eval()
    CastWeights([model.network], fast_dtype(0), keep_exact=False)
    model.to("cuda")

    def rate(captures: bool) -> float:
        Decoder.captures = captures
        requests = [Request(model, [1], SamplingParams(options.tokens, seed=row)) for row in range(options.batch)]
        start = time.perf_counter()
        count = sum(1 for _ in run_requests(model, requests, options.batch))
        return count / (time.perf_counter() - start)

    rounds = [(rate(False), rate(True)) for _ in range(1 + ROUNDS)][1:]
    plain, graph = map(median_and_range, zip(*rounds, strict=True))
    return f"| {name} | {plain} | {graph} |"


def measure(name: str, compiled: bool, options: argparse.Namespace) -> str:
    """One row of the table."""
    torch.manual_seed(0)
    model = build(name, options, compile=compiled)
    tokens = torch.randint(VOCAB, (WARM_UP + ROUNDS * ROUND, options.batch, options.ctx_len + 1))
    batches: Any = [(batch[:, :-1].contiguous(), batch[:, 1:].contiguous()) for batch in tokens]
    clock = Clock()
    trainer = Trainer(
        accelerator="cuda",
        devices=1,
        precision=options.precision,
        max_epochs=1,
        gradient_clip_val=1.0,
        callbacks=[clock],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, DataLoader(batches, batch_size=None, pin_memory=True))
    if not trainer.callback_metrics["train/loss"].isfinite():
        raise SystemExit(f"{name} diverged, so its speed means nothing.")

    rates = [ROUND * options.batch * options.ctx_len / (end - start) for start, end in pairwise(clock.times)]
    rate = statistics.median(rates)
    peak = known_peak(torch.cuda.get_device_name(), options.precision)
    cells = [
        name,
        f"{sum(parameter.numel() for parameter in model.parameters()) / 1e6:.0f}M",
        "compiled" if compiled else "eager",
        median_and_range(rates),
        f"{torch.cuda.max_memory_allocated() / 1e9:.1f}",
        f"{rate * model.flops_per_token(options.ctx_len) / (peak * 1e12):.1%}" if peak else "unknown",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--precision", default="bf16-mixed")
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--tokens", type=int, default=256, help="to generate for each row")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--ctx_len", type=int, default=1024)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA device.")
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="pytorch_lightning")  # Advice on loaders and on validation.
    warnings.filterwarnings("error", ".*is not usable")  # A fallback's speed must not pass for the fast path's.

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {vars(options)}")
    if training := [mode for mode in options.modes if mode != "generation"]:
        print("\n| Model | Parameters | Mode | Tokens/s | Range | Peak GB | Utilisation |\n" + "|---" * 7 + "|")
        for name, mode in product(options.models, training):
            print(measure(name, mode == "compiled", options), flush=True)
            torch.compiler.reset()
            gc.collect()
            torch.cuda.empty_cache()
    if "generation" in options.modes:
        print("\n| Model | Generated tokens/s | Range | With a CUDA graph | Range |\n" + "|---" * 5 + "|")
        for name in options.models:
            print(measure_generation(name, options), flush=True)


if __name__ == "__main__":
    main()
