"""Each strategy on CUDA, on as many GPUs as divide the batch. All cases share one launch."""

import math
import os
import traceback
from functools import partial

import pytest
import torch

from .ranks import on_ranks
from .runs import train

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

ZERO = ["deepspeed_stage_1", "deepspeed_stage_2", "zero3", "deepspeed_stage_2_offload", "deepspeed_stage_3_offload"]
TENSOR = ["fsdp-and-tensor"] if torch.cuda.device_count() > 1 else []
RESUMED = ["fsdp", "deepspeed_stage_2", "zero3", "deepspeed_stage_2_offload"]
CASES = [
    *(("llama", strategy, "32-true") for strategy in ["ddp", "fsdp", *TENSOR, *ZERO]),
    *((model, strategy, "32-true") for model in ("rwkv4", "lora", "gpt2") for strategy in ("fsdp", "zero3")),
    *((model, strategy, "bf16-mixed") for model in ("llama", "rwkv7") for strategy in ("ddp", "fsdp", "zero3")),
    *(("llama", strategy, "16-mixed") for strategy in ("ddp", "fsdp", "deepspeed_stage_2", "zero3")),
]


def every_run(gpus, folder):
    def attempt(model, strategy, devices=gpus, **settings):
        try:
            return train(model, strategy, devices, accelerator="cuda", **settings)
        except Exception:
            return traceback.format_exc()

    # These come first, since a process group would make them average over the ranks.
    runs = {model: attempt(model, "auto", 1) for model in {case[0] for case in CASES}}
    for model, strategy, precision in CASES:
        runs[model, strategy, precision] = attempt(model, strategy, precision=precision, options={"grad_cp": True})
    for strategy in RESUMED:
        run = partial(attempt, "llama", strategy)
        run(steps=4, save_to=folder / strategy)
        runs["resumed", strategy] = run(ckpt_path=folder / strategy, options={"seed": 1})
    return runs if os.environ["LOCAL_RANK"] == "0" else None


@pytest.fixture(scope="module")
def gpus():
    return max(count for count in (1, 2, 4) if count <= torch.cuda.device_count())


@pytest.fixture(scope="module")
def run_of(gpus, tmp_path_factory):
    runs = on_ranks(gpus, every_run, gpus, tmp_path_factory.mktemp("runs"), start="spawn", timeout=900)[0]

    def find(key):
        assert not isinstance(runs[key], str), runs[key]
        return runs[key]

    return find


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_a_strategy_trains_as_one_gpu_does(run_of, case):
    model, _, precision = case
    run, expected = run_of(case), run_of(model)
    print("optimizer:", run.optimizer)
    assert len(run.losses) == 10 and all(map(math.isfinite, run.losses))
    if precision == "16-mixed":  # The loss scale starts high, so some updates are skipped.
        first = next(step for step, norm in enumerate(run.norms) if math.isfinite(norm))
        assert run.losses[0] == pytest.approx(expected.losses[0], rel=1e-3) and 0.5 < run.norms[first] < 5
        assert run.losses[-1] < run.losses[0] - 0.1
    elif precision == "bf16-mixed":
        assert run.losses == pytest.approx(expected.losses, rel=0.01)
    else:
        assert run.losses == pytest.approx(expected.losses, abs=1e-4, rel=0)
        assert run.norms == pytest.approx(expected.norms, abs=1e-4, rel=1e-4)


@pytest.mark.parametrize("strategy", RESUMED)
def test_a_resumed_run_keeps_its_optimiser_state(run_of, strategy):
    assert run_of(("resumed", strategy)).losses == pytest.approx(run_of("llama").losses[4:], abs=1e-4, rel=0)


def test_deepspeed_runs_on_cpu_processes_beside_a_gpu(run_of):
    run = on_ranks(2, train, "llama", "zero3", 2, start="spawn")[0]
    assert run.losses == pytest.approx(run_of("llama").losses, abs=1e-4, rel=0)
