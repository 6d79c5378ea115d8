"""The whole product on one CUDA device. `pytest -m gpu` runs this, with the kernels' and the strategies' own checks."""

import json
import math
import subprocess
import sys
import traceback
import warnings
from functools import cache

import pytest
import torch
import yaml
from pytorch_lightning import Callback

from lm_modules import RWKV, HuggingFaceLM, LLaMA, NanoGPT, Qwen35, load

from .conftest import ROOT
from .harness import History, cli, loader, quiet_trainer, read_rows, shifted

pytestmark = pytest.mark.gpu

DEVICE = "cuda"
VOCAB = 256
SIZE = {"n_layer": 2, "n_embd": 128}  # Two heads of 64 everywhere, so that Triton compiles each kernel once.
GPTJ = {"model_type": "gptj", "n_head": 2, "rotary_dim": 16, "n_positions": 128, "bos_token_id": 0, "eos_token_id": 0}
MODELS = {f"rwkv{version}": (RWKV, SIZE | {"version": version}) for version in (4, 5, 6, 7)} | {
    "llama": (LLaMA, SIZE | {"n_head": 2, "n_kv_head": 1}),
    "qwen35": (Qwen35, SIZE | {"n_head": 2, "layer_types": ["linear_attention", "full_attention"]}),
    "nanogpt": (NanoGPT, SIZE | {"n_head": 2}),
    "huggingface": (HuggingFaceLM, {"config": SIZE | GPTJ | {"vocab_size": VOCAB}}),
}
every_model = pytest.mark.parametrize("name", MODELS)


@pytest.fixture(autouse=True)
def default_settings():
    yield
    torch.set_float32_matmul_precision("highest")
    torch.compiler.reset()


def make_model(name, **settings):
    """With noise added, since RWKV starts with zero matrices that would hide its recurrence."""
    torch.manual_seed(0)
    model_class, size = MODELS[name]
    model = model_class(vocab_size=VOCAB, **size, **settings)
    for parameter in model.parameters():
        parameter.data += 0.03 * torch.randn_like(parameter)
    return model


def make_tokens(*shape):
    return torch.randint(16, shape, generator=torch.Generator().manual_seed(1))


def train(name, device, precision="32-true", rows=4, **settings):
    """The losses and gradient norms of six updates, with accumulation and clipping."""
    history = History()
    loop = {"max_steps": 6, "accumulate_grad_batches": 2, "gradient_clip_val": 1.0, "callbacks": [history]}
    trainer = quiet_trainer(accelerator=device, devices=1, precision=precision, **loop)
    trainer.fit(make_model(name, **settings), loader(shifted(make_tokens(12, rows, 101))))
    assert history.losses[-1] < history.losses[0] - 0.01
    return history


@cache
def on_the_cpu(name, **settings):
    return train(name, "cpu", **settings)


def assert_alike(ours, wanted, tolerance):
    assert ours.losses == pytest.approx(wanted.losses, rel=tolerance)
    assert ours.grad_norms == pytest.approx(wanted.grad_norms, rel=10 * tolerance)


@every_model
@pytest.mark.parametrize(
    ("precision", "matmul", "tolerance"),
    [
        ("32-true", "highest", 1e-5),
        ("32-true", "high", 1e-3),
        ("bf16-mixed", "highest", 5e-3),
        ("16-mixed", "highest", 1e-3),
    ],
    ids=["fp32", "tf32", "bf16", "fp16"],
)
def test_trains_as_on_the_cpu(name, precision, matmul, tolerance):
    wanted = on_the_cpu(name)
    torch.set_float32_matmul_precision(matmul)
    assert_alike(train(name, DEVICE, precision), wanted, tolerance)


@pytest.mark.standin
@every_model
@pytest.mark.parametrize("settings", [{"optimizer": "muon"}, {"lora_rank": 4}], ids=["muon", "lora"])
def test_other_ways_to_train(name, settings):
    assert_alike(train(name, DEVICE, "bf16-mixed", **settings), on_the_cpu(name, **settings), 5e-3)


@every_model
def test_activation_checkpointing(name):
    assert_alike(train(name, DEVICE, "bf16-mixed", grad_cp=True), train(name, DEVICE, "bf16-mixed"), 1e-4)


@every_model
def test_compiles_without_a_graph_break(name):
    run = name, DEVICE, "bf16-mixed", 512  # The compiler fuses reductions differently from about this many rows on.
    with torch._dynamo.error_on_graph_break(True):
        compiled = train(*run, compile=True, grad_cp=True)
    assert_alike(compiled, train(*run), 2e-3)


@every_model
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 5e-2), (torch.float16, 5e-3)])
def test_continues_from_a_state(name, dtype, tolerance):
    model, tokens = make_model(name).eval(), make_tokens(2, 100)
    with torch.inference_mode():
        wanted = model(tokens)
    model, state = model.to(DEVICE, dtype), model.new_state()
    with torch.inference_mode():
        ours = torch.cat([model(part, state) for part in tokens.to(DEVICE).split([70, 1, 1, 28], 1)], 1)
    assert (ours.cpu() - wanted).norm() <= tolerance * wanted.norm()


def fit_command(name, folder, *flags, **settings):
    model_class, size = MODELS[name]
    config = {
        "model": {"class_path": f"lm_modules.{model_class.__name__}", "init_args": size | settings},
        "data": {"path": "builtin", "tokenizer": "byte", "ctx_len": 100, "micro_bsz": 4, "val_tokens": 2000},
        "lr": {"init": 3e-3, "final": 3e-4, "warmup_steps": 0, "total_steps": 20},
        "trainer": {"accelerator": DEVICE, "devices": 1, "max_steps": 20, "log_every_n_steps": 5},
    }
    folder.mkdir(exist_ok=True)
    (folder / "recipe.yaml").write_text(yaml.safe_dump(config))
    return ["fit", "--config", str(folder / "recipe.yaml"), "--run_dir", str(folder / "run"), *map(str, flags)]


def logged(folder, key):
    return [row[key] for row in read_rows(folder / "run", key)]


@every_model
@pytest.mark.parametrize("precision", ["fp32", "tf32", "bf16", "fp16"])
def test_command_line_trains_and_resumes(tmp_path, name, precision):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    settings = {"dropout": 0.2} if name in ("llama", "nanogpt") else {}  # That draws from the device's random state.
    summary = cli(*fit_command(name, whole, "--precision", precision, **settings)).out
    assert ("fla" in summary) == name.startswith("rwkv")
    assert logged(whole, "val/loss")[-1] < math.log(VOCAB) - 1
    for steps in 10, 20:
        cli(*fit_command(name, broken, "--precision", precision, "--trainer.max_steps", steps, **settings))
    # Some of torch's CUDA kernels add in no fixed order, so the two are close and need not be equal.
    assert logged(broken, "train/loss") == pytest.approx(logged(whole, "train/loss"), rel=1e-3)


@pytest.mark.standin
@every_model
def test_weights_move_between_devices(tmp_path, name):
    cli(*fit_command(name, tmp_path, "--precision", "fp32"))
    run = tmp_path / "run"
    files = list(run.glob("*.pth"))
    assert {tensor.device.type for file in files for tensor in torch.load(file).values()} == {"cpu"}
    assert load(run).device.type == "cpu"
    for device in "cpu", DEVICE:
        flags = "--trainer.accelerator", device, "--trainer.devices", 1, "--trainer.precision", "32-true"
        scores = cli("validate", "--weights", run, *flags).out
        assert json.loads(scores.splitlines()[-1])["val/loss"] == pytest.approx(logged(tmp_path, "val/loss")[-1], 1e-4)
    command = "generate", "--weights", run, "--prompt", "The ", "--max_tokens", 20, "--seed", 0, "--dtype", "float32"
    assert cli(*command, "--device", DEVICE).out == cli(*command, "--device", "cpu").out


class SyncWatch(Callback):
    """Notes, by update, each place where the host waits for the device."""

    places = {}

    def on_train_start(self, trainer, pl_module):
        def note(message, *_):
            if "synchronizing CUDA operation" in str(message):
                self.places.setdefault(self.update, []).append("".join(traceback.format_stack()[-8:-2]))

        self.update = 0
        self.places.clear()
        self.catcher = warnings.catch_warnings()
        self.catcher.__enter__()
        warnings.simplefilter("always")
        warnings.showwarning = note
        torch.cuda.set_sync_debug_mode("warn")

    def on_train_batch_start(self, trainer, *_):
        self.update = trainer.global_step + 1

    def teardown(self, *_, **__):
        torch.cuda.set_sync_debug_mode("default")
        self.catcher.__exit__(None, None, None)


@pytest.mark.parametrize("name", [name for name in MODELS if name != "huggingface"])  # Its code is not ours.
def test_only_logged_steps_wait_for_the_device(tmp_path, name):
    flags = "--trainer.accumulate_grad_batches", 2, "--trainer.callbacks+", f"{__name__}.SyncWatch"
    cli(*fit_command(name, tmp_path, "--precision", "bf16", *flags))
    assert 10 in SyncWatch.places
    between = {place for update, places in SyncWatch.places.items() if update > 5 and update % 5 for place in places}
    assert not between, "\n".join(between)


@pytest.mark.parametrize(
    "flags",
    [
        "--config rwkv.yaml",
        "--config rwkv7.yaml --precision bf16",
        "--config llama.yaml --config fsdp.yaml",
        "--config llama.yaml --config deepspeed.yaml",
    ],
)
def test_a_quick_start_takes_the_gpu_and_prints_no_warning(tmp_path, flags):
    command = [sys.executable, ROOT / "cli.py", "fit", *flags.split(), "--trainer.max_steps", "30"]
    process = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    print(process.stdout)
    assert process.returncode == 0
    assert "GPU" in process.stdout
    before_the_sample = process.stdout.partition("Sample:")[0].lower()
    assert not [word for word in ("warn", "consider", "you should") if word in before_the_sample]
