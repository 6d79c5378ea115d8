"""Generation against its peers: `python -m benchmarks.generation`.

Published weights in our modules race transformers, and a fresh RWKV-7 and LLaMA of 12 × 768 race llama.cpp, whose
`llama-bench` must be on the PATH. Both sides have the same float32 weights and threads, and take turns.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from lm_modules import RWKV, LLaMA, load
from lm_modules.commands.main import main as command
from lm_modules.data.tokenizers import from_record
from lm_modules.inference.generation import generate
from lm_modules.models.module import RECORD_KEY, LanguageModel

PROMPT = "Shall I compare thee to a summer's day? Thou art more lovely and"
SIZE = {"n_layer": 12, "n_embd": 768, "vocab_size": 65_536}
FRESH = {"rwkv7": lambda: RWKV(version=7, **SIZE), "llama": lambda: LLaMA(n_head=12, **SIZE)}


def seconds(job: Callable[[], object]) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def speeds(count: int, times: list[tuple[float, float]]) -> str:
    """The last columns of a row, from each round's seconds on both sides."""
    ours, theirs = (count / statistics.median(side) for side in zip(*times, strict=True))
    ratios = [slow / fast for fast, slow in times]
    return f"| {ours:.1f} | {theirs:.1f} | {statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f}) |"


def against_llama_cpp(model: LanguageModel, count: int, rounds: int) -> str:
    """`llama-bench` only reads tokens, one at a time. Our time includes choosing them."""
    with tempfile.TemporaryDirectory() as folder:
        weights, file = Path(folder, "model.ckpt"), Path(folder, "model.gguf")
        torch.save({"state_dict": model.state_dict(), RECORD_KEY: model.record()}, weights)
        flags = ["--format", "gguf", "--tokenizer", "world", "--out", str(file)]
        if command(["export", "--weights", str(weights), *flags]):
            raise SystemExit(1)
        bench = f"-p 0 -n {count} -r 1 -t {torch.get_num_threads()} -o json".split()

        def ours() -> float:
            return seconds(lambda: list(generate(model, [0], count, temperature=0)))

        def theirs() -> float:
            done = subprocess.run(["llama-bench", "-m", file, *bench], capture_output=True, check=True)
            return json.loads(done.stdout)[0]["avg_ns"] / 1e9

        times = [(ours(), theirs()) for _ in range(1 + rounds)][1:]
    return f"| {type(model).__name__} | llama.cpp | | {speeds(count, times)}"


def against_transformers(name: str, count: int, rounds: int) -> str:
    """Both draw greedy tokens after one prompt."""
    model, peer = load(name), AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    assert model.tokenizer_record is not None
    prompt = from_record(model.tokenizer_record).encode(PROMPT)
    inputs = torch.tensor([prompt])

    def ours() -> list[int]:
        return list(generate(model, prompt, count, temperature=0))

    def theirs() -> list[int]:
        settings = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
        return peer.generate(inputs, attention_mask=torch.ones_like(inputs), **settings)[0, len(prompt) :].tolist()

    drawn, expected = ours(), theirs()  # Also the warm-up.
    with torch.no_grad():
        tokens = torch.tensor([prompt + expected])
        error = (model(tokens) - peer(tokens).logits).abs().max()
    times = [(seconds(ours), seconds(theirs)) for _ in range(rounds)]
    same = sum(a == b for a, b in zip(drawn, expected, strict=True))
    return f"| {name} | transformers | {error:.1e} | {same} of {count} {speeds(count, times)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M", *FRESH])
    parser.add_argument("--tokens", type=int, default=50)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads\n")
    print("| Model | Peer | Largest logit error | Same tokens | Ours, tokens/s | The peer's | Ratio (range) |")
    print("|---|---|---|---|---|---|---|")
    for name in options.models:
        if name in FRESH:
            print(against_llama_cpp(FRESH[name]().eval(), options.tokens, options.rounds), flush=True)
        else:
            print(against_transformers(name, options.tokens, options.rounds), flush=True)


if __name__ == "__main__":
    main()
