"""Our lm-eval adapter against lm-eval's transformers backend: `python -m benchmarks.evaluation`.

Both sides answer the same requests with the same weights, in float32 on the CPU, in turns. The peer gets the better of
two batch sizes. The four-choice task is made of LAMBADA's passages: four in a row as the context, and the last words
of four as the choices. `--whole` prints the scores on all of LAMBADA instead.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import yaml
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

from lm_modules import load
from lm_modules.commands.evaluate import evaluate
from lm_modules.inference.adapter import LMEvalAdapter

LAMBADA = Path(__file__).parent.parent.parent / "shared" / "data" / "lambada_test.jsonl"


def write_lambada(folder: Path, data: Path) -> Path:
    """lm-eval's own `lambada_openai`, on a local file."""
    import lm_eval

    task = {
        "include": str(Path(lm_eval.__file__).parent / "tasks" / "lambada" / "lambada_openai.yaml"),
        "task": "lambada",
        "dataset_path": "json",
        "dataset_name": None,
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")},
    }
    (folder / "lambada.yaml").write_text(yaml.safe_dump(task), encoding="utf-8")
    return folder / "lambada.yaml"


def last_words(texts: list[str]) -> list[tuple[str, str]]:
    return [(context, f" {word}") for context, _, word in (text.rpartition(" ") for text in texts)]


def four_choices(texts: list[str]) -> list[tuple[str, str]]:
    pairs = []
    for start in range(0, len(texts), 4):
        passages = [text.split(" ") for text in texts[start : start + 4]]
        context = " ".join(word for words in passages for word in words[:-6])
        pairs += [(context, " " + " ".join(words[-6:])) for words in passages]
    return pairs


def measure(title: str, pairs: list[tuple[str, str]], ours: LMEvalAdapter, peer: HFLM, rounds: int) -> str:
    """One row of the table."""
    requests = [Instance("loglikelihood", {}, pair, 0) for pair in pairs]

    def timed(batch_size: int | None) -> tuple[float, Any]:
        if batch_size:
            peer.batch_size_per_gpu = batch_size
        start = time.perf_counter()
        results = (peer if batch_size else ours).loglikelihood(requests, disable_tqdm=True)
        return time.perf_counter() - start, results

    (_, found), (single, expected), (batched, _) = timed(None), timed(1), timed(8)  # Also the warm-up.
    best = 1 if single < batched else 8
    times = [(timed(None)[0], timed(best)[0]) for _ in range(rounds)]
    speeds = [len(pairs) / statistics.median(side) for side in zip(*times, strict=True)]
    ratios = [slow / fast for fast, slow in times]
    error = max(abs(a[0] - b[0]) for a, b in zip(found, expected, strict=True))
    return (
        f"| {title} | {len(pairs)} | {error:.1e} | {speeds[0]:.1f} | {speeds[1]:.1f} (batches of {best}) "
        f"| {statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f}) |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--data", type=Path, default=LAMBADA)
    parser.add_argument("--passages", type=int, default=24, help="LAMBADA takes these, and the other task half")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--whole", action="store_true")
    options = parser.parse_args()
    if options.whole:
        with tempfile.TemporaryDirectory() as folder:
            evaluate(options.model, str(write_lambada(Path(folder), options.data)), device="cpu")
        return
    lines = options.data.read_text(encoding="utf-8").splitlines()[: options.passages]
    texts = [json.loads(line)["text"] for line in lines]
    ours, peer = LMEvalAdapter(load(options.model), progress=False), HFLM(options.model, device="cpu", dtype="float32")
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads\n")
    print("| Task | Requests | Largest error | Ours, requests/s | lm-eval's backend | Ratio (range) |")
    print("|---|---|---|---|---|---|")
    for title, pairs in {"LAMBADA": last_words(texts), "Four choices": four_choices(texts[: len(texts) // 2])}.items():
        print(measure(title, pairs, ours, peer, options.rounds), flush=True)


if __name__ == "__main__":
    main()
