"""The host's waits for a GPU, and dynamo's graphs, in real runs on a stand-in device: `python -m benchmarks.waits`.

The stand-in, from ../shared/standin, computes on the CPU. These are counts, and no measurement on a card.
"""

import argparse
import io
import json
import random
import sys
import tempfile
import warnings
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[2] / "shared/standin"))

import standin  # isort: skip
import torch
import yaml
from pytorch_lightning import Callback, Trainer

import lm_modules
from lm_modules.commands import fit
from lm_modules.commands.main import main as command
from lm_modules.inference.generation import Request, run_requests
from lm_modules.inference.sampling import SamplingParams
from lm_modules.objectives import GRPO, Distill, Objective
from lm_modules.ops import fla_internals, wkv

from . import standin_kernels

SIZE = {"n_layer": 2, "n_embd": 32}
WRAPPED = {"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 64}
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "rwkv4": ("RWKV", SIZE | {"version": 4}),
    **{f"rwkv{version}": ("RWKV", SIZE | {"version": version, "head_size": 16}) for version in (5, 6, 7)},
    "llama": ("LLaMA", SIZE | {"n_head": 4, "n_kv_head": 2}),
    "windowed": ("LLaMA", SIZE | {"n_head": 4, "n_kv_head": 2, "sliding_window": 24, "qk_norm": True}),
    "qwen35": (
        "Qwen35",
        SIZE | {"n_head": 2, "delta_value_heads": 4, "layer_types": ["linear_attention", "full_attention"]},
    ),
    "nanogpt": ("NanoGPT", SIZE | {"n_head": 2}),
    "wrapped": ("HuggingFaceLM", {"config": WRAPPED | {"num_attention_heads": 2, "vocab_size": 256}}),
}
# For each way to train: its data, and the settings of the data and of the model.
WAYS: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
    "text": ("text.txt", {}, {}),
    "packed": ("chats.jsonl", {"pack": True}, {}),
    "lora": ("chats.jsonl", {}, {"lora_rank": 2, "grad_cp": True}),
    "qlora": ("chats.jsonl", {}, {"lora_rank": 2, "frozen_dtype": "nf4"}),
    "dpo": ("pairs.jsonl", {"pairs": True}, {"objective": "dpo", "lora_rank": 2}),
    "chunks": ("chats.jsonl", {"pack": True}, {"chunk_len": 24}),
    "muon": ("text.txt", {}, {"optimizer": "muon"}),
}
STEPS, LOG_EVERY = 6, 3


class Waits(Callback):
    """Counts the waits from the start of each update to that of the next."""

    by_update: dict[int, Counter[str]] = {}

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        standin.waits = self.by_update.setdefault(trainer.global_step + 1, Counter())


def write_data(folder: Path) -> None:
    generator = random.Random(0)

    def words() -> str:
        return " ".join(generator.choice(["a", "be", "sea", "deep"]) for _ in range(generator.randint(1, 5)))

    def chat() -> dict[str, Any]:
        return {"messages": [{"role": "user", "content": words()}, {"role": "assistant", "content": words()}]}

    def pair() -> dict[str, Any]:
        return {"prompt": words(), "chosen": f" {words()}!", "rejected": f" {words()}?"}

    (folder / "text.txt").write_text("\n".join(words() for _ in range(300)))
    for name, record in ("chats", chat), ("pairs", pair):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(record()) + "\n" for _ in range(70)))


def train(folder: Path, name: str, way: str, *flags: str, **settings: Any) -> Counter[str]:
    """Run `fit`, with accumulation, logging, validation and a save. Return the waits of the updates between logs."""
    (path, data, own), (class_name, model) = WAYS[way], MODELS[name]
    config = {
        "model": {"class_path": class_name, "init_args": model | own | settings},
        "data": {"path": str(folder / path), "tokenizer": "byte", "ctx_len": 80, "micro_bsz": 2} | data,
        "loss_plot": None,
        "trainer": {"max_steps": STEPS, "accumulate_grad_batches": 2, "log_every_n_steps": LOG_EVERY},
    }
    config["data"] |= {"epoch_steps": STEPS, "val_tokens": 210}
    config["trainer"]["callbacks"] = [{"class_path": f"{__name__}.Waits"}]
    run = Path(tempfile.mkdtemp(dir=folder))
    (run / "recipe.yaml").write_text(yaml.safe_dump(config))
    Waits.by_update.clear()
    output = io.StringIO()
    with redirect_stdout(output), redirect_stderr(output), mock.patch.object(fit, "SAMPLE_TOKENS", 1):
        status = command(["fit", "--config", str(run / "recipe.yaml"), "--run_dir", str(run / "run"), *flags])
    assert status == 0, output.getvalue()
    assert len(Waits.by_update) == STEPS and Waits.by_update[LOG_EVERY], "a logged update must wait"
    return sum((waits for update, waits in Waits.by_update.items() if update > 1 and update % LOG_EVERY), Counter())


def ways_of(name: str) -> list[str]:
    skipped = set() if name.startswith(("rwkv", "qwen35")) else {"chunks"}
    if name not in ("llama", "wrapped"):  # The other models' layers are quantised alike.
        skipped.add("qlora")
    return [way for way in WAYS if way not in skipped]


def count_updates(folder: Path, name: str) -> dict[str, Any]:
    """For each way to train, the places where an update that is not logged waits."""
    found = {way: dict(train(folder, name, way)) for way in ways_of(name)}
    return found | {"fp16": dict(train(folder, name, "text", "--precision", "fp16"))}


def count_graphs(folder: Path, name: str) -> dict[str, Any]:
    """For each way to train: dynamo's graphs, the calls of a block that ran none of them, and the waits."""
    compile_function, counts = torch.compile, Counter[str]()

    def backend(graph: Any, inputs: Any) -> Any:
        counts["graphs"] += 1
        return lambda *arguments: counts.update(["graph calls"]) or graph(*arguments)

    def counting_compile(function: Any, **_: Any) -> Any:
        compiled = compile_function(function, backend=backend)
        return lambda *args, **kwargs: counts.update(["calls"]) or compiled(*args, **kwargs)

    found = {}
    for way in ways_of(name)[:-1]:  # The optimiser is not compiled.
        torch.compiler.reset()
        counts.clear()
        with mock.patch.object(torch, "compile", counting_compile):
            waits = train(folder, name, way, compile=True)
        eager = counts["calls"] - counts["graph calls"]
        found[way] = {"graphs": counts["graphs"], "calls": counts["calls"], "eager": eager, "waits": waits.total()}
    return found


def count_sampling(folder: Path, name: str) -> dict[str, Any]:
    """By the batch's size, the waits for each further token. The prompts are unequal, and some rows end early."""
    class_name, settings = MODELS[name]
    model = getattr(lm_modules, class_name)(vocab_size=256, ctx_len=80, **settings).to("cuda").eval()

    def waits(rows: int, tokens: int) -> int:
        requests = []
        for row in range(rows):
            params = SamplingParams(
                3 if row % 3 == 2 else tokens, top_k=20, top_p=0.9, repetition_penalty=1.1, seed=row
            )
            requests.append(Request(model, [1] * (5 + row), params))
        standin.waits = Counter()
        with torch.autocast("cuda", torch.bfloat16):
            for _ in run_requests(model, requests, rows):
                pass
        return standin.waits.total()

    waits(1, 12), waits(6, 12)  # Each kernel's check on first use waits.
    return {str(rows): (waits(rows, 20) - waits(rows, 12)) / 8 for rows in (1, 6)}


def count_rollouts(folder: Path, name: str) -> dict[str, Any]:
    """For each objective that samples, the waits for each further token in a whole update, and all its other waits."""
    class_name, settings = MODELS[name]
    data = lm_modules.TokenData(folder / "chats.jsonl", tokenizer="byte", ctx_len=80, micro_bsz=3, prompts=True)
    teacher = folder / "teacher.ckpt"

    def build(**more: Any) -> lm_modules.LanguageModel:
        torch.manual_seed(0)
        model = getattr(lm_modules, class_name)(vocab_size=256, ctx_len=128, **settings, **more)
        model.tokenizer_record = {"kind": "byte"}
        return model

    def first_ids(completion_ids: list[list[int]]) -> list[int]:
        return [ids[0] for ids in completion_ids]

    def waits(objective: Objective) -> int:
        model, batch = build(objective=objective, lora_rank=2).to("cuda"), next(iter(data.train_dataloader()))
        batch, standin.waits = batch.to(torch.device("cuda")), Counter()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model.loss(batch).loss
        loss.backward()
        return standin.waits.total()

    trainer = Trainer(accelerator="cpu", barebones=True)
    trainer.strategy.connect(build())
    trainer.save_checkpoint(teacher)
    objectives: dict[str, Any] = {
        "grpo": partial(GRPO, [first_ids], beta=0.1),
        "distill": partial(Distill, teacher, on_policy=True),
    }
    found = {}
    for way, objective in objectives.items():
        _, short, long = (waits(objective(max_new_tokens=tokens)) for tokens in (12, 12, 20))  # First uses wait.
        found[way] = {"a token": (long - short) / 8, "others": short - 12}
    return found


def count_fla() -> dict[str, int]:
    """The waits in fla-core's own code for packed documents, forward and backward. Its kernels are not launched."""
    from triton.runtime.jit import JITFunction

    def tokens(*shape: int) -> torch.Tensor:
        return torch.zeros(1, 200, *shape, dtype=torch.bfloat16, device="cuda", requires_grad=True)

    heads, parameter = [tokens(2, 64) for _ in range(6)], torch.ones(2, 64, device="cuda")
    inputs = {
        "wkv4": [*parameter, tokens(64), tokens(64)],
        "wkv6": [*heads[:3], parameter, heads[3]],
        "wkv7": heads,
    }
    found = {}
    with warnings.catch_warnings(), mock.patch.object(JITFunction, "run") as launch:
        warnings.simplefilter("ignore")
        with mock.patch("lm_modules.ops.wkv_fla.fla_kernels", fla_internals.fla_kernels):
            for op, tensors in inputs.items():
                standin.waits, launches = Counter(), launch.call_count
                wkv.run_on("fla", op, tensors, None, torch.tensor([0, 3, 80, 200]))[0].sum().backward()
                assert launch.call_count > launches
                found[op] = standin.waits.total()
    return found


COUNTS = {"updates": count_updates, "graphs": count_graphs, "sampling": count_sampling, "rollouts": count_rollouts}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", nargs="+", choices=[*COUNTS, "fla"], default=[*COUNTS, "fla"])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    options = parser.parse_args()
    standin_kernels.install()
    warnings.filterwarnings("error", ".*is not usable")  # A fallback is not the path that a card takes.
    warnings.filterwarnings("ignore", ".*freezes the weights")
    with tempfile.TemporaryDirectory() as folder:
        write_data(Path(folder))
        for count in options.counts:
            if count == "fla":
                print(json.dumps({"count": count, "result": count_fla()}), flush=True)
                continue
            for name in options.models:
                print(
                    json.dumps({"count": count, "model": name, "result": COUNTS[count](Path(folder), name)}), flush=True
                )


if __name__ == "__main__":
    main()
