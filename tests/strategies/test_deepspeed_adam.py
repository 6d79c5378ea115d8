"""DeepSpeed's compiled Adam is built only on GPUs (see test_gpu.py). These are the ways back to torch's."""

import os

import pytest
import torch

from lm_modules.strategies.deepspeed_adam import adopt_state, compiled_adam

from .ranks import run_ranks


def stepped(steps):
    weight = torch.nn.Parameter(torch.ones(3))
    optimizer = torch.optim.AdamW([("weight", weight)], fused=True)
    for step in range(steps):
        weight.grad = torch.full((3,), step + 1.0)
        optimizer.step()
    return weight, optimizer


def without_a_compiler(folder):
    os.environ |= {"CXX": str(folder / "none"), "TORCH_EXTENSIONS_DIR": str(folder)}
    _, optimizer = stepped(0)
    return compiled_adam(optimizer, offloaded=True) is optimizer


@pytest.mark.slow
def test_without_a_compiler_torchs_adam_stays(tmp_path):
    (rank,) = run_ranks(1, without_a_compiler, tmp_path)
    assert rank.value is True and rank.output == ""


def test_torchs_adam_continues_from_a_state_in_deepspeeds_form():
    weight, first = stepped(2)
    group = {key: first.param_groups[0][key] for key in ("lr", "betas", "eps", "weight_decay")}
    _, second = stepped(0)
    second.param_groups[0]["params"] = [weight]
    state = first.state[weight] | {"step": 2}
    second.load_state_dict({"state": {0: state}, "param_groups": [group | {"params": [0], "bias_correction": True}]})
    adopt_state(second)
    weight.grad = torch.full((3,), 3.0)
    second.step()
    torch.testing.assert_close(weight, stepped(3)[0])
