"""Published weights in our modules against transformers: `python -m benchmarks.generation`.

Both sides draw the same greedy tokens after one prompt, in float32 on the CPU, with a key-value cache, in turns.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from transformers import AutoModelForCausalLM

from lm_modules import load
from lm_modules.data.tokenizers import from_record
from lm_modules.models.generation import generate

PROMPT = "Shall I compare thee to a summer's day? Thou art more lovely and"


def seconds(job: Callable[[], object]) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def measure(name: str, count: int, rounds: int) -> str:
    """One row of the table."""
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
    speeds = [count / statistics.median(side) for side in zip(*times, strict=True)]
    ratios = [slow / fast for fast, slow in times]
    return (
        f"| {name} | {error:.1e} | {sum(a == b for a, b in zip(drawn, expected, strict=True))} of {count} "
        f"| {speeds[0]:.1f} | {speeds[1]:.1f} | {statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f}) |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
    parser.add_argument("--tokens", type=int, default=50)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads\n")
    print("| Model | Largest logit error | Same tokens | Ours, tokens/s | transformers | Ratio (range) |")
    print("|---|---|---|---|---|---|")
    for name in options.models:
        print(measure(name, options.tokens, options.rounds), flush=True)


if __name__ == "__main__":
    main()
