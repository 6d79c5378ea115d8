"""Other optimisers and skipped updates under each engine. DeepSpeed's compiled Adam is built only in test_gpu.py."""

import os
from functools import cache, partial

import pytest
import torch

from lm_modules.callbacks import DivergenceGuard, divergence_guard
from lm_modules.errors import UserError
from lm_modules.strategies.deepspeed import DeepSpeed
from lm_modules.strategies.optimizers import convert_loaded_state, deepspeed_adam

from .pool import on_pool
from .ranks import on_ranks, run_ranks
from .runs import build, result_of, train_all

# Between them, the engines meet every optimiser of torch's that updates each number by itself.
NAMES = {
    "fsdp": ["Adadelta", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "SGD", "muon", "own"],
    "deepspeed_stage_2": ["Adagrad", "Adam", "NAdam", "Rprop", "SGD", "own"],
    "zero3": ["Adagrad"],
    "ddp": ["muon"],
}
NAMES["auto"] = sorted(set().union(*NAMES.values()))
RESUMED = [("fsdp", "muon"), ("fsdp", "own"), ("deepspeed_stage_2", "own")]


class Signs(torch.optim.Optimizer):
    """A user's own, whose state is no tensor."""

    def __init__(self, groups, lr=1.0, weight_decay=0.0):
        super().__init__(groups, {"lr": lr, "weight_decay": weight_decay})

    def step(self, closure=None):
        loss = closure() if closure else None
        for group in self.param_groups:
            for weight in group["params"]:
                count = self.state[weight]["count"] = self.state[weight].get("count", 0) + 1
                weight.data -= group["lr"] / count * weight.grad.mul(100).tanh()
        return loss


class Spike:
    """On the last rank alone, makes the gradient of the third update a million times as large."""

    def __init__(self, model):
        self.model = model

    def __call__(self, module, inputs, output):
        trainer = self.model.trainer
        if trainer.global_step == 2 and trainer.global_rank == trainer.world_size - 1:
            output.register_hook(lambda gradient: gradient * 1e6)


def all_runs(strategy, devices, folder):
    divergence_guard.SPIKE_WARMUP = 2
    spiky = build("llama", n_layer=1)
    spiky.network.norm.register_forward_hook(Spike(spiky))
    common = {"model": "llama", "strategy": strategy, "devices": devices, "steps": 3, "accumulate_grad_batches": 1}
    runs = {"spike": common | {"model": spiky, "steps": 4, "callbacks": [DivergenceGuard(spike_factor=50)]}}
    for name in NAMES.get(strategy, []):
        choice = f"{__name__}.Signs" if name == "own" else name
        runs[name] = common | {"options": {"n_layer": 1, "optimizer": choice, "weight_decay": 0}}
    if strategy == "deepspeed_stage_2":
        runs["refused"] = runs["own"]
        runs["own"] = runs["own"] | {"strategy": partial(DeepSpeed, config={"zero_allow_untested_optimizer": True})}
    for name in (name for first, name in RESUMED if first == strategy):
        runs[f"{name} saved"] = runs[name] | {"steps": 1, "save_to": folder / name}
        runs[f"{name} resumed"] = runs[name] | {"strategy": "fsdp", "ckpt_path": folder / name}
    return train_all(runs)


@pytest.fixture(scope="module")
def under(tmp_path_factory):
    @cache
    def runs(strategy):
        devices = 1 if strategy == "auto" else 2
        return on_pool(devices, all_runs, strategy, devices, tmp_path_factory.mktemp("runs"))[0]

    return runs


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "name"),
    [
        *((strategy, name) for strategy in NAMES if strategy not in ("auto", "ddp") for name in NAMES[strategy]),
        *((strategy, f"{name} resumed") for strategy, name in RESUMED),
    ],
)
def test_an_optimiser_trains_as_on_one_process(under, strategy, name):
    run, expected = result_of(under(strategy), name), result_of(under("auto"), name.split()[0])
    assert run.losses == pytest.approx(expected.losses[-len(run.losses) :], abs=1e-5, rel=0)
    if "muon" in name:  # It works in bfloat16, where adding up two ranks' gradients in another order already shows.
        torch.testing.assert_close(run.end, result_of(under("ddp"), "muon").end, atol=1e-6, rtol=0)
        return
    moved = {key: (expected.end[key] - weight).norm() for key, weight in expected.start.items()}
    assert max((run.end[key] - expected.end[key]).norm() / moved[key] for key in moved) < 0.02


@pytest.mark.slow
def test_zero_refuses_an_optimiser_that_nobody_vouches_for(under):
    error = under("deepspeed_stage_2")["refused"].error
    assert isinstance(error, UserError) and "Signs" in str(error) and "zero_allow_untested_optimizer" in str(error)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "deepspeed_stage_2", "deepspeed_stage_2_offload", "zero3"])
def test_a_spike_on_one_rank_is_skipped_on_all(under, strategy):
    run, expected = result_of(under(strategy), "spike"), result_of(under("auto"), "spike")
    assert expected.norms[2] == 0  # The guard left no gradient to clip.
    assert run.losses == pytest.approx(expected.losses, abs=1e-5, rel=0)
    torch.testing.assert_close(run.end, expected.end, atol=3e-4, rtol=0)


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
    return deepspeed_adam(optimizer, offloaded=True) is optimizer


@pytest.mark.slow
def test_without_a_compiler_torchs_adam_stays(tmp_path):
    (rank,) = run_ranks(1, without_a_compiler, tmp_path)
    assert rank.value is True and rank.output == ""


def after_a_killed_build(folder):
    from deepspeed.ops.op_builder import CPUAdamBuilder
    from torch.utils.cpp_extension import load

    (folder / "cpu_adam").mkdir()
    (folder / "cpu_adam/lock").touch()
    (folder / "adam.cpp").touch()
    # DeepSpeed would give up before it comes to torch's lock, on a machine without a compiler or ninja.
    CPUAdamBuilder.load = lambda self, verbose: load(self.name, [str(folder / "adam.cpp")])
    return without_a_compiler(folder)


@pytest.mark.slow
def test_the_lock_of_a_killed_build_holds_up_nothing(tmp_path):
    assert on_ranks(1, after_a_killed_build, tmp_path) == [True]


def test_torchs_adam_continues_from_a_state_in_deepspeeds_form():
    weight, first = stepped(2)
    group = {key: first.param_groups[0][key] for key in ("lr", "betas", "eps", "weight_decay")}
    _, second = stepped(0)
    second.param_groups[0]["params"] = [weight]
    state = first.state[weight] | {"step": 2}
    second.load_state_dict({"state": {0: state}, "param_groups": [group | {"params": [0], "bias_correction": True}]})
    convert_loaded_state(second)
    weight.grad = torch.full((3,), 3.0)
    second.step()
    torch.testing.assert_close(weight, stepped(3)[0])
