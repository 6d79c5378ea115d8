"""Models that hold more than one network, call one several times or train next to nothing, under every engine."""

from functools import cache

import pytest
import torch

from .pool import on_pool
from .runs import VARIANTS, result_of, train_all

pytestmark = pytest.mark.slow

ENGINES = {strategy: VARIANTS.keys() - {"qwen"} for strategy in ("ddp", "fsdp", "deepspeed_stage_2", "zero3")}
ENGINES["zero3"] -= {"qlora", "qlora-experts"}
ENGINES["tensor_parallel"] = {"distilled", "dpo", "qwen"}


@cache
def runs_under(strategy):
    devices = 1 if strategy == "auto" else 2
    common = {"strategy": strategy, "devices": devices, "steps": 2}
    runs = {model: common | {"model": model} for model in sorted(ENGINES.get(strategy, VARIANTS))}
    if strategy in ("fsdp", "zero3"):
        runs["bf16"] = runs["distilled"] | {"precision": "bf16-mixed"}
        runs["frozen"] = runs["dpo-lora"] | {"precision": "bf16-mixed", "options": {"frozen_dtype": "bfloat16"}}
    if strategy in ("fsdp", "deepspeed_stage_2"):
        runs["nf4"] = runs["qlora"] | {"precision": "bf16-mixed"}
    if strategy == "fsdp":
        runs["fp16"] = runs["distilled"] | {"precision": "16-mixed", "steps": 1}
    return on_pool(devices, train_all, runs)[0]


@pytest.mark.parametrize(("strategy", "model"), [(key, model) for key in ENGINES for model in sorted(ENGINES[key])])
def test_it_trains_as_on_one_process(strategy, model):
    run, expected = result_of(runs_under(strategy), model), result_of(runs_under("auto"), model)
    assert min(expected.norms) > 1e-3
    assert run.losses == pytest.approx(expected.losses, abs=1e-5, rel=0)
    assert run.norms == pytest.approx(expected.norms, abs=1e-5, rel=1e-5)
    torch.testing.assert_close(run.start, expected.start, atol=0, rtol=0)
    torch.testing.assert_close(run.end, expected.end, atol=3e-4, rtol=0)  # A tenth of one update.
    if strategy in ("fsdp", "zero3"):
        assert run.held < 0.6 * expected.held


@pytest.mark.parametrize(
    ("strategy", "name", "model"),
    [
        *((strategy, "bf16", "distilled") for strategy in ("fsdp", "zero3")),
        *((strategy, "frozen", "dpo-lora") for strategy in ("fsdp", "zero3")),
        *((strategy, "nf4", "qlora") for strategy in ("fsdp", "deepspeed_stage_2")),
        ("fsdp", "fp16", "distilled"),
    ],
)
def test_half_precision_stays_close(strategy, name, model):
    run, expected = result_of(runs_under(strategy), name), result_of(runs_under("auto"), model)
    assert run.losses == pytest.approx(expected.losses[: len(run.losses)], rel=0.01)
