"""GRPO and distillation on one CUDA device, whose kernels carry gradients into a shared prompt's state."""

import math
import traceback

import pytest
import torch

from lm_modules import TokenData, load
from lm_modules.objectives import GRPO, Distill
from tests.harness import cli, read_rows
from tests.models.tiny import gradients
from tests.strategies.ranks import on_ranks
from tests.test_gpu import MODELS, make_model, make_tokens
from tests.weights.tiny import save_checkpoint

from .test_grpo import whole_row_loss
from .tiny import write_prompts

pytestmark = pytest.mark.gpu

PRECISIONS = pytest.mark.parametrize(("is_mixed", "tolerance"), [(False, 1e-4), (True, 5e-2)], ids=["fp32", "bf16"])


def byte_model(name, **settings):
    model = make_model(name, **settings)
    model.tokenizer_record = {"kind": "byte"}
    return model


def low_ids(completion_ids, **_):
    return [sum(token < 128 for token in ids) for ids in completion_ids]


def flat_gradient(model, loss):
    return torch.cat([gradient.flatten().cpu() for gradient in gradients(model, loss)])


@pytest.mark.standin
@PRECISIONS
@pytest.mark.parametrize("name", MODELS)
def test_grpos_gradient_is_the_cpus_on_the_same_samples(name, is_mixed, tolerance, tmp_path):
    data = TokenData(write_prompts(tmp_path / "prompts.jsonl"), tokenizer="byte", ctx_len=16, micro_bsz=4, prompts=True)
    batch = next(iter(data.train_dataloader())).to(torch.device("cuda"))
    model = byte_model(name, objective=GRPO([low_ids], group_size=4, max_new_tokens=20, temperature=0.8)).cuda()
    with torch.autocast("cuda", torch.bfloat16, is_mixed):
        loss = model.loss(batch).loss
    found, plain = flat_gradient(model, loss), byte_model(name)
    wanted = flat_gradient(plain, whole_row_loss(plain, batch.prompts.rollouts, 0.8))
    assert (found - wanted).norm() < tolerance * wanted.norm()


@pytest.mark.standin
@PRECISIONS
@pytest.mark.parametrize(("student", "teacher"), [("rwkv7", "llama"), ("llama", "huggingface")])
def test_so_is_distillations(student, teacher, is_mixed, tolerance, tmp_path):
    save_checkpoint(byte_model(teacher), tmp_path / "teacher.ckpt")
    tokens = make_tokens(4, 101)

    def gradient(device, is_mixed):
        model = byte_model(student, objective=Distill(tmp_path / "teacher.ckpt", beta=0.5, temperature=2.0))
        model.teacher.load_state_dict(load(tmp_path / "teacher.ckpt").state_dict())  # Without the student's noise.
        with torch.autocast(device, torch.bfloat16, is_mixed):
            loss = model.to(device).loss((tokens[:, :-1].to(device), tokens[:, 1:].to(device))).loss
        return flat_gradient(model, loss)

    wanted = gradient("cpu", False)
    assert (gradient("cuda", is_mixed) - wanted).norm() < tolerance * wanted.norm()


@pytest.mark.parametrize("recipe", ["rwkv7.yaml", "llama.yaml"])
def test_the_example_learns_with_the_defaults(recipe, tmp_path):
    short = ["--trainer.max_steps=100", "--lr.total_steps=400", "--validations=1"]
    assert "GPU" in cli("fit", "--config", recipe, "--config=grpo-digits.yaml", *short, "--run_dir", tmp_path).out
    first, last = (row["val/reward"] for row in read_rows(tmp_path, "val/reward"))
    assert last > 5 * first > 0


REWARD = ["--config=grpo.yaml", f"--objective.rewards=[{__name__}.low_ids]", "--objective.max_new_tokens=20"]
TEACHER = ["--config=distill.yaml", "--objective.teacher={folder}/nanogpt.ckpt"]
WAYS = {
    "kl": [*REWARD, "--objective.beta=0.1"],
    "lora": [*REWARD, "--objective.beta=0.1", "--config=lora.yaml"],
    "qlora": [*REWARD, "--config=qlora.yaml"],
    "fp16": [*REWARD, "--precision=fp16"],
    "compiled": [*REWARD, "--model.compile=true"],
    "distill": TEACHER,
    "on-policy": [*TEACHER, "--objective.on_policy=true", "--objective.max_new_tokens=20"],
}
STRATEGIES = {"alone": [], "ddp": ["--trainer.strategy=ddp"], "fsdp": ["--config=fsdp.yaml"]}
STRATEGIES["zero"] = ["--config=deepspeed.yaml"]
CASES = [(way, "alone") for way in WAYS] + [(way, name) for name in list(STRATEGIES)[1:] for way in ("kl", "on-policy")]


def every_run(folder):
    """Each case's rows of training and of validation, or its traceback. Those without a process group come first."""
    runs = {}
    for way, strategy in CASES:
        run = folder / f"{way}-{strategy}"
        words = ["fit", "--config=finetune.yaml", *(flag.format(folder=folder) for flag in WAYS[way])]
        words += [*STRATEGIES[strategy], f"--weights={folder}/llama.ckpt", f"--data.path={folder}/prompts.jsonl"]
        words += ["--lr.init=1e-2", "--lr.total_steps=12", "--trainer.log_every_n_steps=1", "--trainer.devices=1"]
        try:
            for steps in 6, 12:
                cli(*words, f"--trainer.max_steps={steps}", f"--run_dir={run}", "--loss_plot=null")
            runs[way, strategy] = read_rows(run, "train/loss"), read_rows(run, "val/loss")
        except Exception:
            runs[way, strategy] = traceback.format_exc()
    return runs


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for name in "llama", "nanogpt":
        save_checkpoint(byte_model(name), folder / f"{name}.ckpt")
    write_prompts(folder / "prompts.jsonl", 100)
    return on_ranks(1, every_run, folder, start="spawn", timeout=600)[0]


@pytest.mark.slow
def test_each_way_and_strategy_trains_and_resumes(runs):
    assert not (failed := [f"{case}\n{run}" for case, run in runs.items() if isinstance(run, str)]), "\n".join(failed)
    for case, (training, validation) in runs.items():
        assert len(training) == 12 and all(math.isfinite(row["train/loss"]) for row in training), case
        if "train/reward" in training[0]:
            assert validation[-1]["val/reward"] > validation[0]["val/reward"], case
        else:
            assert validation[-1]["val/loss"] < validation[0]["val/loss"], case
