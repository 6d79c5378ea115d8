"""GRPO on a CPU: `python -m benchmarks.grpo speed` against TRL's `GRPOTrainer`, and `curve` for what it learns.

For `speed`, each trainer has a process of its own, and they take turns, an update each. The reward differs within every
group, so that no group is left out of our backward pass.
"""

import argparse
import json
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

WEIGHTS = "HuggingFaceTB/SmolLM2-135M-Instruct"
WARM_UP = 1  # Updates that are not timed.
_CURVES = ("reward", "completion_length", "cut_off", "entropy")
NAMES = ("Tom", "Ana", "Li", "Omar", "Eva", "Sam", "Ravi", "Mia")
THINGS = ("apples", "coins", "books", "pens", "cards", "eggs")


def word_problems(count: int) -> list[dict[str, Any]]:
    """Sums of two numbers up to 20, each pair once."""
    generator = random.Random(0)
    records = []
    for a, b in generator.sample([(a, b) for a in range(1, 21) for b in range(1, 21)], count):
        name, things = generator.choice(NAMES), generator.choice(THINGS)
        question = f"{name} has {a} {things} and gets {b} more. How many {things} does {name} have now?"
        records.append({"prompt": [{"role": "user", "content": question}], "answer": a + b})
    return records


def long_questions() -> list[dict[str, Any]]:
    """Their completions run to the limit, so both trainers have the same lengths."""
    ending = " Work it out step by step, explain each step at length, and then tell a long story about it."
    return [
        {"prompt": [each["prompt"][0] | {"content": each["prompt"][0]["content"] + ending}]}
        for each in word_problems(64)
    ]


def train_ours(options: argparse.Namespace, reward: Callable[..., Any], turn: Callable[[], None], folder: Path) -> None:
    from pytorch_lightning import Trainer
    from pytorch_lightning.callbacks import LambdaCallback

    from lm_modules import TokenData, load
    from lm_modules.callbacks import LRSchedule
    from lm_modules.objectives import GRPO
    from lm_modules.strategies import cpu_heap

    cpu_heap.keep_freed_blocks()  # As `fit` does.
    (folder / "prompts.jsonl").write_text("".join(json.dumps(record) + "\n" for record in long_questions()))
    data = TokenData(folder / "prompts.jsonl", tokenizer=options.weights, micro_bsz=options.prompts, val_fraction=0)
    objective = GRPO([reward], group_size=options.group_size, max_new_tokens=options.tokens)
    model = load(options.weights, objective=objective, lora_rank=options.lora_rank)
    callbacks = [LRSchedule(1e-6, 1e-6, decay="constant"), LambdaCallback(on_train_batch_start=lambda *_: turn())]
    quiet: Any = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    precision = "bf16-mixed" if options.bf16 else "32-true"
    trainer = Trainer(
        accelerator="cpu", precision=precision, max_steps=1000, gradient_clip_val=1, callbacks=callbacks, **quiet
    )
    trainer.fit(model, data)


def train_trl(options: argparse.Namespace, reward: Callable[..., Any], turn: Callable[[], None], folder: Path) -> None:
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    class Turns(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            turn()

    config = GRPOConfig(
        str(folder),
        per_device_train_batch_size=options.prompts * options.group_size,
        num_generations=options.group_size,
        max_completion_length=options.tokens,
        max_steps=1000,
        use_cpu=True,
        bf16=options.bf16,
        gradient_checkpointing=False,  # Its default would recompute every block.
        report_to="none",
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
    )
    lora = LoraConfig(r=options.lora_rank, lora_alpha=16, target_modules="all-linear") if options.lora_rank else None
    model = AutoModelForCausalLM.from_pretrained(options.weights, dtype=torch.float32)
    records = Dataset.from_list(long_questions())
    GRPOTrainer(model, reward, config, train_dataset=records, callbacks=[Turns()], peft_config=lora).train()


def _serve(pipe: Connection, train: Callable[..., None], options: argparse.Namespace, folder: Path) -> None:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    lengths: list[int] = []

    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        lengths[:] = map(len, completion_ids)
        return [random.random() for _ in completion_ids]

    def turn() -> None:
        pipe.send(lengths)
        pipe.recv()

    train(options, reward, turn, folder)


def speed(options: argparse.Namespace, folder: Path) -> None:
    context = multiprocessing.get_context("spawn")
    trainers = {"ours": train_ours, "TRL": train_trl}
    pipes, processes = {}, []
    seconds: dict[str, list[float]] = {name: [] for name in trainers}
    lengths: dict[str, list[int]] = {name: [] for name in trainers}
    try:
        for name, train in trainers.items():
            pipes[name], theirs = context.Pipe()
            processes.append(context.Process(target=_serve, args=(theirs, train, options, folder)))
            processes[-1].start()
            theirs.close()
            pipes[name].recv()
        for index in range(WARM_UP + options.rounds):
            for name in list(trainers)[:: -1 if index % 2 else 1]:
                time.sleep(0.1)  # The other's threads spin for a moment before they sleep.
                start = time.perf_counter()
                pipes[name].send(None)
                lengths[name] += pipes[name].recv()
                seconds[name].append(time.perf_counter() - start)
    finally:
        for process in processes:
            process.kill()
            process.join()
    for name in trainers:
        median = statistics.median(seconds[name][WARM_UP:])
        print(f"{name}: {median:.2f} s an update, {statistics.fmean(lengths[name]):.1f} tokens a completion")
    ratios = [ours / trl for ours, trl in zip(*seconds.values(), strict=True)][WARM_UP:]
    print(f"Ours over TRL's: {statistics.median(ratios):.2f}, from {min(ratios):.2f} to {max(ratios):.2f}")


def curve(options: argparse.Namespace, flags: list[str], folder: Path) -> None:
    from lm_modules.commands.main import main as cli

    (folder / "sums.jsonl").write_text("".join(json.dumps(record) + "\n" for record in word_problems(400)))
    last_number = {"exact_answer": {"pattern": r"\d+"}}
    recipe = [f"--config={name}.yaml" for name in ("finetune", "grpo", "lora")]
    task = [f"--data.path={folder}/sums.jsonl", f"--objective.rewards={json.dumps([last_number])}"]
    task += [f"--objective.max_new_tokens={options.tokens}", f"--run_dir={folder}/run"]
    if cli(["fit", *recipe, f"--weights={options.weights}", *task, *flags]):
        raise SystemExit("`fit` failed.")
    print("| Update | Held-out reward | Tokens a completion | Cut off | Entropy |\n" + "|---" * 5 + "|")
    for row in map(json.loads, (folder / "run" / "metrics.jsonl").read_text().splitlines()):
        if "val/reward" in row:
            cells = [row["step"], *(row[f"val/{name}"] for name in _CURVES)]
            print("| {} | {:.3f} | {:.1f} | {:.0%} | {:.2f} |".format(*cells))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="For `curve`, other flags go to `fit`.")
    parser.add_argument("mode", choices=["speed", "curve"])
    parser.add_argument("--weights", default=WEIGHTS)
    parser.add_argument("--tokens", type=int, default=64, help="the most in a completion")
    parser.add_argument("--prompts", type=int, default=2, help="in an update")
    parser.add_argument("--group_size", type=int, default=8)
    parser.add_argument("--lora_rank", type=int, default=8, help="0 trains all weights")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--rounds", type=int, default=5)
    options, flags = parser.parse_known_args()
    if flags and options.mode == "speed":
        parser.error(f"unrecognized arguments: {' '.join(flags)}")
    with tempfile.TemporaryDirectory() as scratch:
        if options.mode == "speed":
            speed(options, Path(scratch))
        else:
            curve(options, flags, Path(scratch))


if __name__ == "__main__":
    main()
