"""A step's memory, operators and FLOPs at real sizes, on tensors without values: `python -m benchmarks.counts`.

It needs ../shared/standin. These are counts of eager steps in bf16, and no measurement on a card.
"""

import argparse
import gc
import json
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[2] / "shared/standin"))

from counting import Count, FakeTensorMode, fill  # isort: skip
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.flop_counter import FlopCounterMode

from lm_modules import RWKV, Batch, HuggingFaceLM, LanguageModel, LLaMA, NanoGPT, Qwen35
from lm_modules.commands.memory import MicroBatches, settings_that_fit
from lm_modules.models.frozen import CastWeights
from lm_modules.models.muon import Muon
from lm_modules.strategies.layout import read_layout

SMALL = {"vocab_size": 50_304, "n_layer": 12, "n_embd": 768}
QWEN = {"vocab_size": 151_936, "n_layer": 28, "n_embd": 1536, "n_head": 12, "n_kv_head": 2, "n_ffn": 8960}
QWEN |= {"qkv_bias": True, "tie_head": True}
QWEN35 = {"vocab_size": 248_320, "n_layer": 24, "n_embd": 1024, "n_head": 8, "n_kv_head": 2, "head_size": 256}
QWEN35 |= {"delta_key_heads": 16, "delta_key_size": 128, "tie_head": True}
WRAPPED = {"model_type": "granite", "vocab_size": 250_000, "num_hidden_layers": 12, "hidden_size": 768}
WRAPPED |= {"num_attention_heads": 12, "intermediate_size": 2048, "logits_scaling": 8.0}
MODELS: dict[str, Callable[..., LanguageModel]] = {
    "nanogpt": lambda **more: NanoGPT(n_head=12, **SMALL | more),
    "llama": lambda **more: LLaMA(n_head=12, **SMALL | more),
    "rwkv7": lambda **more: RWKV(version=7, **SMALL | more),
    "qwen": lambda **more: LLaMA(**QWEN | more),
    "7B": lambda **more: LLaMA(size="7B", vocab_size=32_000, **more),
    "qwen35": lambda **more: Qwen35(**QWEN35 | more),
    "native": lambda **more: LLaMA(vocab_size=250_000, n_layer=12, n_embd=768, n_head=12, n_ffn=2048, **more),
    "wrapped": lambda **more: HuggingFaceLM(WRAPPED, **more),
}


def step(name: str, rows: int, length: int, document: int = 0, dtype: Any = torch.bfloat16, **settings: Any) -> Any:
    """The counts of a forward and a backward pass. With `document`, the rows are packed with documents so long."""
    with torch.device("meta"):
        model = MODELS[name](ctx_len=length, **settings)
    CastWeights([model.network], dtype)  # As a Trainer does. Without values, the embedding stays in float32.
    tokens = torch.zeros(rows, length, dtype=torch.int64)
    positions = torch.arange(length).remainder(document).repeat(rows, 1) if document else None
    batch, count = Batch(tokens, tokens, positions, paired=model.objective.data_form == "pairs"), Count()
    gc.collect()
    with FakeTensorMode(allow_non_fake_inputs=True), count:
        fill(model)
        with torch.autocast("cuda", dtype):
            loss = model.training_step(batch._moved(lambda x: torch.empty(x.shape, dtype=x.dtype, device="cuda")))
        loss.backward()

    # `Count` knows no FLOPs for variable-length attention. They are those of causal attention within each document.
    flops, window = count.flops.total(), settings.get("sliding_window")
    if count.ops["_varlen_attn"]:
        seen = window - window**2 / length / 2 if window else document / 2
        flops += count.ops["_varlen_attn"] * 14 * rows * length * model.config.n_embd * seen
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    return {
        "peak GB": round(count.peak / 1e9, 2),
        "AdamW GB": round(8 * trained / 1e9, 2),
        "operators": count.ops.total(),
        "TFLOP": round(flops / 1e12, 1),
        "GB moved": round(count.bytes.total() / 1e9),
        "masked attention": sum(calls for op, calls in count.ops.items() if "efficient_attention" in op),
        "fused loss": count.ops["loss_and_gradient"],
        "softmax": sum(calls for op, calls in count.ops.items() if "softmax" in op),
    }


def muon(ranks: int, **settings: Any) -> dict[str, float]:
    """One update of a LLaMA's matrices on the first of so many ranks, beside torch's Muon on all of them."""
    with torch.device("meta"):
        shapes = [x.shape for x in LLaMA(**settings).network.blocks.parameters() if x.ndim == 2]
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    mesh = init_device_mesh("cpu", (ranks,))

    def update(optimizer_class: Any, sharded: bool) -> tuple[float, int]:
        weights = [torch.empty(rows // ranks if sharded else rows, columns, device="meta") for rows, columns in shapes]
        if sharded:
            weights = [DTensor.from_local(weight, mesh, [Shard(0)]) for weight in weights]
        for weight in weights:
            weight.grad = torch.empty_like(weight)
        optimizer = optimizer_class(weights)
        optimizer.step()  # It makes the state.
        with FlopCounterMode(display=False) as flops:
            optimizer.step()
        with Launches() as launches:
            optimizer.step()
        return round(flops.get_total_flops() / 1e12, 1), launches.total

    ours, theirs = update(Muon, ranks > 1), update(torch.optim.Muon, False)
    dist.destroy_process_group()
    return {"TFLOP": ours[0], "operators": ours[1], "torch's TFLOP": theirs[0], "torch's operators": theirs[1]}


class Launches(torch.utils._python_dispatch.TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.total += op.namespace == "aten" and not op.is_view
        return op(*args, **kwargs or {})


def advice(name: str, rows: int, length: int, gigabytes: int, **settings: Any) -> dict[str, Any]:
    """What is advised when a card of this size runs out of memory, and the peak before and after following it."""
    with torch.device("meta"):
        model = MODELS[name](ctx_len=length, **settings)
    layout = read_layout({"accelerator": "cuda", "precision": "bf16-mixed"})
    with mock.patch.object(torch.cuda.get_device_properties(0), "total_memory", gigabytes * 10**9):
        message = settings_that_fit(model, layout, MicroBatches(rows, 1, length, 1))
    flags = dict(re.findall(r"--(\S+) (\S+)", message))
    new_shape = int(flags.get("data.micro_bsz", rows)), int(flags.get("data.ctx_len", length))
    steps = step(name, rows, length, **settings), step(name, *new_shape, grad_cp="model.grad_cp" in flags, **settings)
    before, after = (round(counts["peak GB"] + counts["AdamW GB"], 1) for counts in steps)
    return {"flags": flags, "GB": gigabytes, "GB before": before, "GB after": after}


COUNTS: dict[str, Callable[[], Any]] = {
    "nanogpt": lambda: step("nanogpt", 32, 1024),
    "llama": lambda: step("llama", 32, 1024),
    "rwkv7": lambda: step("rwkv7", 32, 1024),
    "long": lambda: step("llama", 4, 8192),
    "packed": lambda: step("llama", 4, 8192, document=1024),
    "packed, one document a row": lambda: step("llama", 4, 8192, document=8192),
    "sliding window": lambda: step("llama", 4, 8192, sliding_window=1024),
    "lora": lambda: step("qwen", 1, 2048, lora_rank=8),
    "qlora, 7B": lambda: step("7B", 1, 2048, lora_rank=8, frozen_dtype="nf4", grad_cp=True),
    "qwen35": lambda: step("qwen35", 1, 2048, lora_rank=8),
    "native": lambda: step("native", 4, 1024),
    "wrapped": lambda: step("wrapped", 4, 1024),
    "few tokens": lambda: step("qwen", 1, 64, lora_rank=8, n_layer=1),
    "fp16": lambda: step("qwen", 1, 2048, dtype=torch.float16, lora_rank=8, n_layer=1),
    "dpo": lambda: step("qwen", 2, 1024, lora_rank=8, objective="dpo", n_layer=1),
    "muon": lambda: muon(1, n_head=12, **SMALL),
    "muon, 7B on 8 ranks": lambda: muon(8, size="7B", vocab_size=32_000),
    "advice for llama": lambda: advice("llama", 48, 1024, 12),
    "advice for rwkv7": lambda: advice("rwkv7", 32, 1024, 16),
    "advice for qwen35": lambda: advice("qwen35", 16, 2048, 24, lora_rank=8),
    "advice for a long row": lambda: advice("llama", 1, 131_072, 8),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", nargs="+", choices=COUNTS, default=list(COUNTS))
    for name in parser.parse_args().counts:
        print(json.dumps({"count": name, "result": COUNTS[name]()}), flush=True)


if __name__ == "__main__":
    main()
