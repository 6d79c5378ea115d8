"""What the commands do on a GPU with no flag, and what a run that exists keeps."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml

from lm_modules import load
from lm_modules.commands import gpu_defaults
from lm_modules.models.layers.heads import Head
from lm_modules.ops import cuda
from tests.harness import cli, read_rows

from .tiny import SMALL, write_corpus

pytestmark = [pytest.mark.gpu, pytest.mark.standin]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_corpus(tmp_path / "corpus.txt")
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.fixture
def types(monkeypatch):
    """A list that gains the type in which each call of a head multiplies on the GPU."""
    found, forward = [], Head.forward

    def spy(head, hidden, *arguments):
        if hidden.is_cuda:
            found.append(torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else hidden.dtype)
        return forward(head, hidden, *arguments)

    monkeypatch.setattr(Head, "forward", spy)
    return found


def card(monkeypatch, *capability):
    monkeypatch.setattr(cuda, "is_ampere_or_later", lambda device: capability >= (8, 0))


def fit(*flags, steps=3, status=0):
    quick = "--loss_plot=null", "--lr.warmup_steps=0", "--lr.total_steps=6", "--trainer.log_every_n_steps=1"
    data = "--data.path=corpus.txt", "--data.val_tokens=64", "--trainer.devices=1"
    return cli(
        "fit", "--config=llama.yaml", *SMALL, *quick, *data, f"--trainer.max_steps={steps}", *flags, status=status
    )


def line(result, name):
    return next((text[12:] for text in result.out.splitlines() if text.startswith(name)), None)


def only_run():
    (run,) = Path("runs").iterdir()
    return run


@pytest.mark.parametrize(
    ("capability", "precision", "dtype"), [((8, 6), "bf16-mixed", torch.bfloat16), ((7, 5), "16-mixed", torch.float16)]
)
def test_training_scoring_and_sampling_take_the_cards_precision(monkeypatch, types, capability, precision, dtype):
    card(monkeypatch, *capability)
    assert line(fit(), "Precision").startswith(precision)
    assert yaml.safe_load((only_run() / "config.yaml").read_text())["trainer"]["precision"] == precision
    scored = cli("validate", "--weights", only_run(), "--trainer.devices=1").out
    assert f"Precision {precision}" in scored
    logged = read_rows(only_run(), "val/loss")[-1]["val/loss"]
    assert json.loads(scored.splitlines()[-1])["val/loss"] == pytest.approx(logged, rel=1e-3)
    calls = len(types)
    assert str(dtype)[6:] in cli("generate", "--weights", only_run(), "--max_tokens=3").err
    assert len(types) == calls + 3 and set(types) == {dtype}
    cli("generate", "--weights", only_run(), "--max_tokens=1", "--dtype=float32")
    assert types[-1] == torch.float32


@pytest.mark.parametrize("flag", ["--precision=fp32", "--precision=tf32", "--matmul_precision=high"])
def test_a_flag_outranks_the_card(types, flag):
    assert line(fit(flag), "Precision").startswith("32-true")
    assert set(types) == {torch.float32}


def test_deepspeeds_config_outranks_the_card():
    Path("zero.json").write_text(json.dumps({"zero_optimization": {"stage": 2}, "bf16": {"enabled": False}}))
    strategy = {"class_path": "lm_modules.strategies.deepspeed.DeepSpeed", "init_args": {"config": "zero.json"}}
    assert line(fit(f"--trainer.strategy={json.dumps(strategy)}", "--dry_run"), "Precision").startswith("32-true")
    assert line(fit("--config=deepspeed.yaml", "--dry_run"), "Precision").startswith("bf16-mixed")


def test_a_card_that_torch_has_no_code_for_gets_a_message(monkeypatch):
    fit("--trainer.accelerator=cpu")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (7, 0))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "sm_120", "compute_120"])
    for result in fit(steps=6, status=2), cli("generate", "--weights", only_run(), status=2):
        assert "compute capability 7.0" in result.err and "CUDA 12.6" in result.err
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_50", "sm_70"])
    cuda.check_supported(0)


@pytest.mark.parametrize("first", ["--trainer.accelerator=cpu", "--precision=fp32"])
def test_a_run_in_float32_goes_on_in_it(types, first):
    fit(first, steps=3)
    assert line(fit(steps=6), "Precision") == "32-true, matmul_precision highest: the run keeps its own"
    assert set(types) == {torch.float32}
    assert "is complete" in fit(steps=6).out and "is complete" in fit(first, steps=6).out
    assert [row["step"] for row in read_rows(only_run(), "train/loss")] == [1, 2, 3, 4, 5, 6]


def test_a_run_keeps_its_precision_on_another_machine_and_by_its_stored_config(monkeypatch):
    card(monkeypatch, 7, 5)
    fit(steps=2)
    card(monkeypatch, 9, 0)
    assert line(fit(steps=3), "Precision").startswith("16-mixed")
    cli("fit", "--config", only_run() / "config.yaml", "--trainer.max_steps=4")
    assert "is complete" in fit(steps=4).out
    assert line(fit("--trainer.accelerator=cpu", steps=5), "Precision").startswith("16-mixed")
    assert line(fit("--precision=bf16", steps=6), "Precision").startswith("bf16-mixed")
    assert len(read_rows(only_run(), "train/loss")) == 6


def test_a_mirror_and_a_checkpoint_bring_their_precision(tmp_path):
    mirror = f"--checkpoint.mirror={tmp_path / 'mirror'}"
    fit(mirror, "--trainer.accelerator=cpu")
    shutil.move(only_run(), "moved")
    assert line(fit(mirror, steps=4), "Precision").startswith("32-true")
    branch = "--run_dir=branch", "--ckpt_path=moved/checkpoints/step-3.ckpt"
    assert line(fit(*branch, steps=4), "Precision").startswith("32-true")
    assert line(fit("--run_dir=fresh"), "Precision").startswith("bf16-mixed")


def test_a_released_run_stays_in_float32_and_eager(monkeypatch, types):
    monkeypatch.setattr(gpu_defaults, "_REPAYS_AFTER", 0)
    fit("--trainer.accelerator=cpu")
    record = only_run() / "run.json"
    content = json.loads(record.read_text())
    del content["precision"]
    record.write_text(json.dumps(content | {"defaults": 2}))
    for steps in 4, 5:
        assert line(fit(steps=steps), "Compile") is None
    assert set(types) == {torch.float32}
    sharded = "--config=fsdp.yaml", "--trainer.accumulate_grad_batches=2", "--dry_run"
    assert "in each micro-batch" in fit(*sharded, steps=6).out
    assert "once an update" in fit(*sharded, "--run_dir=new").out


@pytest.mark.parametrize(
    ("flags", "compiles"),
    [
        ("--trainer.max_steps=800", False),
        ("--trainer.max_steps=1000000", True),
        (
            "--trainer.max_steps=3000 --model.n_layer=12 --model.n_embd=768 --data.ctx_len=128 --data.micro_bsz=512",
            True,
        ),
        ("--trainer.max_steps=1000000 --model.compile=false", False),
        ("--trainer.max_steps=1000000 --trainer.max_time=00:00:01:00", False),
        ("--trainer.max_steps=1000000 --trainer.accelerator=cpu", False),
        ("--trainer.max_steps=1000000 --trainer.strategy=deepspeed_stage_3", False),
    ],
)
def test_a_run_is_compiled_if_it_is_long_enough(flags, compiles):
    assert bool(line(fit(*flags.split(), "--dry_run"), "Compile")) == compiles


def test_a_run_goes_on_if_compiling_fails(monkeypatch):
    def broken(graph, inputs):
        raise OSError("no C compiler")

    fit("--run_dir=eager")
    torch.compiler.reset()
    compile_function = torch.compile
    monkeypatch.setattr(gpu_defaults, "_REPAYS_AFTER", 0)
    monkeypatch.setattr(torch, "compile", lambda function, **_: compile_function(function, backend=broken))
    with pytest.warns(UserWarning, match=r"torch.compile is not usable \(OSError: no C compiler") as caught:
        assert line(fit("--run_dir=run"), "Compile")
    assert sum("compile" in str(each.message) for each in caught) == 1
    ours, wanted = ([row["train/loss"] for row in read_rows(Path(run), "train/loss")] for run in ("run", "eager"))
    assert ours == pytest.approx(wanted, rel=1e-4)


def test_a_fine_tune_leaves_the_base_as_it_was():
    fit("--run_dir=base", "--trainer.accelerator=cpu")
    fit("--config=lora.yaml", "--weights=base", "--run_dir=tuned", "--model.lora_targets=[query]")
    base, tuned = (load(run).state_dict() for run in ("base", "tuned"))
    assert [name for name in base if not torch.equal(base[name], tuned[name])] == ["network.blocks.0.att.query.weight"]


@pytest.mark.parametrize(("rate", "dtype"), [(1e-5, torch.float32), (1e-1, torch.bfloat16)])
def test_weights_stay_in_float32_where_rounding_would_undo_their_adapters(types, rate, dtype):
    fit("--run_dir=base", "--trainer.accelerator=cpu")
    cli("export", "--weights=base", "--format=hf", "--dtype=bfloat16", "--out=published")
    fit("--config=lora.yaml", "--weights=published", "--run_dir=tuned", f"--lr.init={rate}", f"--lr.final={rate}")
    types.clear()
    cli("validate", "--weights=tuned", "--trainer.devices=1")
    assert ("fine-tuning away" in cli("generate", "--weights=tuned", "--max_tokens=1").err) == (dtype == torch.float32)
    assert set(types) == {dtype}


def test_sampling_that_runs_out_of_memory_is_told_a_smaller_batch(monkeypatch):
    def forward(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    fit()
    Path("prompts.txt").write_text("the\n" * 9)
    monkeypatch.setattr(Head, "forward", forward)
    result = cli("generate", "--weights", only_run(), "--prompts=prompts.txt", "--batch_size=8", status=1)
    assert result.err.splitlines()[-1].endswith("Try --batch_size 4.")
