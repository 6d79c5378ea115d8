"""From Trainer settings to a strategy, a layout or a refusal. No process starts here."""

from types import SimpleNamespace

import pytest
import torch
from pytorch_lightning import Trainer
from pytorch_lightning.plugins import AsyncCheckpointIO, TorchCheckpointIO
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.strategies import FSDPStrategy, ModelParallelStrategy, SingleDeviceStrategy

from lm_modules.errors import UserError
from lm_modules.strategies.ddp import DDP
from lm_modules.strategies.fsdp import FSDP
from lm_modules.strategies.select import bytes_per_device, checked_layout, select_strategy

from .runs import build

TORCHRUN = {"TORCHELASTIC_RUN_ID": "1", "WORLD_SIZE": "6", "LOCAL_WORLD_SIZE": "3"}
SLURM = {"SLURM_JOB_ID": "1", "SLURM_STEP_ID": "0", "SLURM_NTASKS": "6", "SLURM_NTASKS_PER_NODE": "3"}


def layout_of(model="llama", options=None, **settings):
    return checked_layout({"accelerator": "cpu"} | settings, build(model, **options or {}))


def selected(**settings):
    return select_strategy({"accelerator": "cpu", "logger": False} | settings, build("llama"))


@pytest.fixture
def environment(monkeypatch):
    def use(variables, without=None):
        for name in variables.keys() - {without}:
            monkeypatch.setenv(name, variables[name])

    return use


@pytest.fixture
def eight_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(total_memory=80e9))


@pytest.mark.parametrize(
    ("settings", "description", "replicas", "sharded"),
    [
        ({}, "1 CPU process", 1, False),
        ({"devices": 3}, "DDP on 3 CPU processes", 3, False),
        ({"strategy": "ddp"}, "DDP on 2 CPU processes", 2, False),
        ({"strategy": "fsdp", "devices": "4", "num_nodes": 2}, "FSDP on 8 CPU processes over 2 nodes", 8, True),
        ({"strategy": "deepspeed"}, "DeepSpeed ZeRO-2 on 2 CPU processes", 2, False),
        ({"strategy": "deepspeed_stage_1_offload"}, "ZeRO-1 on 2 CPU processes, optimizer offloaded", 2, False),
        ({"strategy": "deepspeed_stage_3_offload"}, "optimizer and weights offloaded", 2, True),
        ({"strategy": "tensor_parallel"}, "2-way tensor parallelism on 2", 1, True),
        ({"strategy": "tensor_parallel", "num_nodes": 3}, "2-way tensor parallelism and 3-way FSDP", 3, True),
        ({"strategy": FSDP(tensor_parallel_size=2), "devices": 8}, "and 4-way FSDP", 4, True),
        ({"strategy": ModelParallelStrategy(data_parallel_size=2), "devices": 2}, "FSDP on 2", 2, True),
        ({"strategy": "fsdp", "accelerator": "gpu", "devices": 64}, "FSDP on 64 GPUs", 64, True),
    ],
)
def test_a_layout_needs_no_devices(settings, description, replicas, sharded):
    result = layout_of(**settings)
    assert description in result.description
    assert (result.data_parallel_size, result.shards_weights) == (replicas, sharded)


def test_auto_means_every_gpu(eight_gpus):
    for strategy, description in (("auto", "DDP on 8 GPUs"), ("fsdp", "FSDP on 8 GPUs")):
        assert layout_of(accelerator="auto", strategy=strategy).description == description
    assert selected(accelerator="auto", devices="2,5")["devices"] == [2, 5]
    with pytest.raises(UserError, match="needs 9 GPUs"):
        selected(accelerator="auto", devices=9)
    with pytest.raises(UserError, match="CUDA_VISIBLE_DEVICES"):
        selected(accelerator="auto", devices=[2, 5], strategy="deepspeed")


@pytest.mark.parametrize(
    ("strategy", "precision", "weights", "gradients", "optimizer"),
    [
        ("ddp", "32", 4, 4, 8),
        ("ddp", "bf16-true", 2, 2, 4),
        ("fsdp", "bf16-mixed", 1, 1, 2),
        ("deepspeed_stage_1", "bf16-mixed", 2, 2, 3),
        ("deepspeed_stage_2", "16-mixed", 2, 0.5, 3),
        ("deepspeed_stage_3", "32", 1, 1, 3),
        ("deepspeed_stage_2_offload", "bf16", 2, 0, 0),
        ("deepspeed_stage_3_offload", "bf16", 0, 0, 0),
    ],
)
def test_bytes_for_each_parameter_on_four_gpus(strategy, precision, weights, gradients, optimizer):
    count = sum(weight.numel() for weight in build("llama").parameters())
    model = build("llama", allow_bf16_true=True)
    layout = checked_layout({"strategy": strategy, "precision": precision, "accelerator": "cuda", "devices": 4}, model)
    sizes = bytes_per_device(model, layout)
    assert sizes == {"weights": weights * count, "gradients": gradients * count, "optimizer": optimizer * count}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lora_rank": 2},
        {"objective": "dpo"},
        *({"optimizer": name} for name in ("muon", "sgd", "rmsprop")),
        {"optimizer": {"class_path": "Adam", "init_args": {"amsgrad": True}}},
    ],
    ids=str,
)
def test_the_bytes_are_those_of_a_real_update(options):
    from lm_modules.models.optimizer import build_optimizer

    model = build("llama", empty=False, **options)
    optimizer = build_optimizer(model.network, model.config)
    model(torch.zeros(1, 2, dtype=torch.long)).sum().backward()
    optimizer.step()
    assert bytes_per_device(build("llama", **options), layout_of(options=options)) == {
        "weights": sum(weight.nbytes for weight in model.parameters()),
        "gradients": sum(weight.grad.nbytes for weight in model.parameters() if weight.requires_grad),
        "optimizer": sum(x.nbytes for state in optimizer.state.values() for x in state.values() if x.ndim),
    }


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"strategy": "deepspeed_stage_4"}, "Choose auto, ddp"),
        ({"strategy": "fsdp", "options": {"optimizer": "adafactor"}}, "Adafactor needs whole"),
        ({"strategy": "fsdp", "options": {"optimizer": "rprop"}}, "Rprop fails"),
        ({"strategy": "deepspeed_stage_1", "options": {"optimizer": "muon"}}, "Muon needs whole"),
        ({"strategy": "deepspeed", "precision": 16}, "no fp16 on a CPU"),
        ({"strategy": "deepspeed", "gradient_clip_algorithm": "value"}, "by norm only"),
        ({"strategy": "deepspeed_stage_3", "options": {"compile": True}}, "--model.compile false"),
        ({"strategy": "fsdp", "plugins": AsyncCheckpointIO()}, "never call the plugin AsyncCheckpointIO"),
        ({"strategy": "fsdp", "precision": 64}, "float64"),
        ({"precision": "16-true"}, "16-mixed"),
        ({"precision": "8"}, "trainer.precision"),
        ({"accelerator": "tpu"}, "trainer.accelerator"),
        ({"devices": 0}, "trainer.devices"),
        ({"devices": "two"}, "trainer.devices"),
        ({"devices": [0, 1]}, "Give a count"),
        ({"num_nodes": 0}, "trainer.num_nodes"),
        ({"strategy": "tensor_parallel", "model": "rwkv4"}, "is for LLaMA"),
        ({"strategy": "tensor_parallel", "devices": 4}, r"n_kv_head \(2\)"),
        ({"strategy": "tensor_parallel", "options": {"lora_rank": 2}}, "LoRA"),
        ({"strategy": FSDP(tensor_parallel_size=2), "devices": 3}, "must be the number of processes"),
        ({"strategy": FSDPStrategy()}, "--trainer.strategy fsdp"),
        ({"strategy": type("Mine", (ModelParallelStrategy,), {})()}, "Derive it from lm_modules"),
        ({"strategy": SingleDeviceStrategy(), "devices": 2}, "runs on one device"),
    ],
)
def test_what_would_be_wrong_is_refused(settings, words):
    with pytest.raises(UserError, match=words):
        layout_of(**settings)


def test_scoring_does_not_mind_the_optimiser():
    settings = {"accelerator": "cpu", "strategy": "fsdp", "precision": "16-true"}
    assert isinstance(
        select_strategy(settings, build("llama", optimizer="adafactor"), training=False)["strategy"], FSDP
    )


@pytest.mark.parametrize(("name", "kind"), [("auto", SingleDeviceStrategy), ("ddp", DDP), ("fsdp", FSDP)])
def test_fp16_is_real_and_a_users_plugins_stay(name, kind):
    own = TorchCheckpointIO()
    trainer = Trainer(**selected(strategy=name, precision="16-mixed", plugins=own))
    assert type(trainer.strategy) is kind and trainer.strategy.checkpoint_io is own
    assert trainer.precision == "16-mixed" and trainer.precision_plugin.scaler.is_enabled()


@pytest.mark.parametrize("variables", [TORCHRUN, SLURM])
def test_a_launcher_decides_the_devices_and_nodes(environment, variables):
    environment(variables)
    settings = selected()
    assert (settings["devices"], settings["num_nodes"], type(settings["strategy"])) == (3, 2, DDP)
    with pytest.raises(UserError, match="started 6 processes, 3 on each node"):
        selected(devices=4)


@pytest.mark.parametrize(("missing", "words"), [("SLURM_STEP_ID", "srun"), ("SLURM_NTASKS_PER_NODE", "--ntasks-per")])
def test_slurm_jobs_that_would_hang_are_refused(environment, missing, words):
    environment(SLURM, without=missing)
    with pytest.raises(UserError, match=words):
        selected()


@pytest.mark.parametrize("devices", ["auto", 3])
def test_one_gpu_for_each_slurm_task_gets_the_flag_to_use(environment, eight_gpus, monkeypatch, devices):
    environment(SLURM)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(UserError, match="--gpus-per-node=3, in place of --gpus-per-task"):
        selected(accelerator="auto", devices=devices)


def test_one_slurm_task_starts_its_own_ranks(environment):
    environment({"SLURM_JOB_ID": "1", "SLURM_NTASKS": "1"})
    assert type(Trainer(**selected(strategy="fsdp")).strategy.cluster_environment) is LightningEnvironment
