"""Schedule, accumulation and resume, with the real models and data."""

import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from pytorch_lightning import Callback, seed_everything

from lm_modules import RWKV, LLaMA, NanoGPT, TokenData
from lm_modules.callbacks import EpochCheckpoint, FileLog, LRSchedule, RunCheckpoint
from lm_modules.callbacks._shared.internals import start_at

from .conftest import ROOT
from .harness import cli, quiet_trainer, read_rows

WINDOWS, CTX_LEN = 40, 4
MODELS = {
    "nanogpt": lambda **settings: NanoGPT(n_head=2, **settings),
    "llama": lambda **settings: LLaMA(n_head=2, **settings),
    "rwkv4": lambda **settings: RWKV(version=4, **settings),
    "rwkv7": lambda **settings: RWKV(version=7, head_size=8, **settings),
}
SMALL = [
    *("--config", "nanogpt.yaml", "--model.n_layer", 1, "--model.n_embd", 16, "--model.n_head", 2),
    *("--data.ctx_len", 8, "--data.val_tokens", 64, "--data.epoch_steps", 5, "--loss_plot", "null"),
    *("--trainer.accelerator", "cpu", "--trainer.log_every_n_steps", 1),
]


class Seen(Callback):
    """The first token of every training sample, which in this corpus tells its window."""

    def __init__(self):
        self.samples = []

    def on_train_batch_start(self, trainer, module, batch, index):
        self.samples += batch[0][:, 0].tolist()


@pytest.fixture
def train(tmp_path):
    """Train, or go on training, in a folder. Returns the weights and the samples that this call saw."""
    np.save(tmp_path / "train.npy", np.arange(WINDOWS * CTX_LEN + 1))
    np.save(tmp_path / "val.npy", np.arange(2 * CTX_LEN + 1))

    def train(name, max_steps, model="nanogpt", dropout=0.2, micro_bsz=4, workers=0, epoch_steps=5, **options):
        seed_everything(1, verbose=False)
        sizes = {"ctx_len": CTX_LEN, "micro_bsz": micro_bsz, "epoch_steps": epoch_steps, "workers": workers}
        data = TokenData(tmp_path / "train.npy", tmp_path / "val.npy", **sizes)
        # With the usual epsilon, Adam makes a whole step of the rounding error in a gradient that cancels.
        settings = {"n_layer": 1, "n_embd": 16, "dropout": dropout, "adam_eps": 1e-3}
        module = MODELS[model](vocab_size=data.vocab_size, ctx_len=CTX_LEN, **settings)
        saver, seen = RunCheckpoint(tmp_path / name, every_n_steps=1, keep_last=None), Seen()
        callbacks = [LRSchedule(1e-2, 1e-3, 2, total_steps=20), saver, FileLog(), EpochCheckpoint(), seen]
        begin, ckpt_path = options.pop("begin", None), options.pop("ckpt_path", saver.latest())
        defaults = {"default_root_dir": tmp_path / name, "log_every_n_steps": 1, "gradient_clip_val": 1.0}
        trainer = quiet_trainer(max_steps=max_steps, callbacks=callbacks, **defaults | options)
        if begin:
            start_at(trainer, *begin)
        trainer.fit(module, data, ckpt_path=ckpt_path, weights_only=True)
        return dict(module.state_dict()), seen.samples

    return train


def table(folder, *keys):
    return [tuple(row[key] for key in ("step", "epoch", *keys)) for row in read_rows(folder, keys[0])]


def assert_identical(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("model", ["nanogpt", *(pytest.param(m, marks=pytest.mark.slow) for m in list(MODELS)[1:])])
def test_20_steps_equal_7_and_13(tmp_path, train, model, workers):
    whole, _ = train("whole", 20, model)
    train("parts", 7, model, workers=workers)
    assert_identical(train("parts", 20, model, workers=workers)[0], whole)
    for keys in (("train/loss", "train/grad_norm", "lr", "tokens", "passes"), ("val/loss",)):
        assert table(tmp_path / "parts", *keys) == table(tmp_path / "whole", *keys)


@pytest.mark.slow
def test_every_step_resumes_exactly_with_validation_on_some(tmp_path, train):
    options = {"accumulate_grad_batches": 2, "val_check_interval": 6, "check_val_every_n_epoch": None}
    whole, samples = train("whole", 12, **options)
    for step in range(1, 12):
        folder = shutil.copytree(tmp_path / "whole", tmp_path / str(step))
        weights, rest = train(str(step), 12, ckpt_path=folder / f"checkpoints/step-{step}.ckpt", **options)
        assert_identical(weights, whole)
        assert rest == samples[8 * step :]
        assert table(folder, "val/loss") == table(tmp_path / "whole", "val/loss")
    assert [row[0] for row in table(tmp_path / "whole", "val/loss")] == [3, 6, 9, 12]


def test_resuming_twice_and_at_nine_tenths_of_a_pass_repeats_no_batch(train):
    samples = [sample for steps in (4, 9, 20) for sample in train("run", steps)[1]]
    windows = list(range(0, WINDOWS * CTX_LEN, CTX_LEN))
    assert sorted(samples[:WINDOWS]) == sorted(samples[WINDOWS:]) == windows
    assert samples[:WINDOWS] != samples[WINDOWS:]


@pytest.mark.parametrize("model", ["nanogpt", *(pytest.param(m, marks=pytest.mark.slow) for m in list(MODELS)[1:])])
def test_batch_8_equals_batch_2_accumulated_4_times_also_across_a_resume(tmp_path, train, model):
    def run(name, max_steps, accumulation):
        options = {"val_check_interval": 3 * accumulation, "check_val_every_n_epoch": None, "log_every_n_steps": 2}
        return train(name, max_steps, model, 0.0, 8 // accumulation, accumulate_grad_batches=accumulation, **options)

    whole, samples = run("whole", 8, 1)
    runs = {
        "accumulated": [run("accumulated", 8, 4)],
        "mixed": [run("mixed", *part) for part in [(3, 1), (7, 4), (8, 2)]],
    }
    for name, parts in runs.items():
        torch.testing.assert_close(parts[-1][0], whole, rtol=0, atol=1e-5)  # A thousandth of one update.
        assert [sample for _, seen in parts for sample in seen] == samples
        assert table(tmp_path / name, "lr", "tokens") == table(tmp_path / "whole", "lr", "tokens")
        assert [row[:2] for row in table(tmp_path / name, "val/loss")] == [(3, 0), (6, 1)]


def test_a_resume_with_shorter_epochs_begins_the_next(tmp_path, train):
    samples = train("run", 4)[1] + train("run", 8, epoch_steps=3)[1]
    assert samples == train("whole", 8)[1]
    assert [row[1] for row in table(tmp_path / "run", "lr")] == [0, 0, 0, 0, 1, 1, 1, 2]


def test_a_later_start_counts_on_as_if_those_epochs_had_passed(tmp_path, train):
    options = {"accumulate_grad_batches": 2, "val_check_interval": 8, "check_val_every_n_epoch": None}
    _, samples = train("whole", 15, **options)
    late = train("late", 7, begin=(5, 1), **options)[1] + train("late", 15, **options)[1]
    assert late == samples[40:]
    assert table(tmp_path / "late", "lr", "tokens") == table(tmp_path / "whole", "lr", "tokens")[5:]
    assert [row[0] for row in table(tmp_path / "late", "val/loss")] == [8, 12]
    last = (tmp_path / "late/train_log.txt").read_text().splitlines()[-1].split()
    assert (last[0], last[-1]) == ("2", "1")
    assert sorted(path.name for path in (tmp_path / "late").glob("*.pth")) == ["nanogpt-1.pth", "nanogpt-2.pth"]


def test_two_epochs_of_five_steps_make_ten_updates_and_a_final_save(tmp_path):
    cli("fit", *SMALL, "--run_dir", tmp_path, "--epoch_count", 2)
    assert [row["step"] for row in read_rows(tmp_path, "train/loss")] == list(range(1, 11))
    assert torch.load(tmp_path / "checkpoints/step-10.ckpt", weights_only=True)["global_step"] == 10
    assert (tmp_path / "nanogpt-1.pth").exists()


def test_validation_every_10_steps_accumulating_4_and_then_another_peak_rate(tmp_path):
    command = ["fit", *SMALL, "--run_dir", tmp_path, "--lr.decay", "constant", "--lr.warmup_steps", 0]
    command += ["--trainer.accumulate_grad_batches", 4, "--trainer.val_check_interval", 10]
    cli(*command, "--lr.init", 0.001, "--trainer.max_steps", 11)
    assert [row["step"] for row in read_rows(tmp_path, "val/loss")] == [10, 11]
    assert "from 0.001 to 0.004 after step 11" in cli(*command, "--lr.init", 0.004, "--trainer.max_steps", 12).err
    assert [row["lr"] for row in read_rows(tmp_path, "lr")[-2:]] == [0.001, 0.004]


def test_a_diverging_run_exits_with_1_and_names_a_checkpoint_that_is_good(tmp_path):
    command = ["fit", *SMALL, "--run_dir", tmp_path, "--checkpoint.every_n_steps", 3]
    cli(*command, "--trainer.max_steps", 3)
    before = {path: path.read_bytes() for path in (tmp_path / "checkpoints").iterdir()}
    error = cli(*command, "--trainer.max_steps", 9, "--lr.init", 1e30, status=1).err
    assert "nan at step 5" in error and "step-3.ckpt" in error and "Traceback" not in error
    assert {path: path.read_bytes() for path in (tmp_path / "checkpoints").iterdir()} == before


@pytest.mark.slow
def test_a_real_process_refuses_a_second_run_and_saves_on_sigterm(tmp_path):
    command = ["fit", *SMALL, "--run_dir", tmp_path, "--trainer.max_steps", 10**6, "--data.workers", 2]
    program = [sys.executable, ROOT / "cli.py", *map(str, command)]
    with subprocess.Popen(program, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        try:
            while not (tmp_path / "checkpoints/best.ckpt").exists():
                with pytest.raises(subprocess.TimeoutExpired):
                    process.wait(0.1)
            assert "Another run is using" in cli(*command, status=2).err
        finally:
            process.send_signal(signal.SIGTERM)
        error = process.communicate(timeout=120)[1]
    step = read_rows(tmp_path, "train/loss")[-1]["step"]
    assert process.returncode == 143 and f"Stopped by SIGTERM after step {step}" in error and "Traceback" not in error
    assert RunCheckpoint(tmp_path).latest().name == f"step-{step}.ckpt"


@pytest.mark.slow
def test_killed_runs_end_with_the_weights_of_an_unbroken_one():
    command = [sys.executable, ROOT / "benchmarks/kill.py", "--kills", "6", "--strategies", "one", "fsdp", "zero3"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0 and "6 kills in all" in result.stdout, result.stdout + result.stderr


PEAK = """
import os, sys
from lm_modules.commands import fit
from lm_modules.strategies import cpu_heap

# Count only tensors that are alive. The freed blocks that fit keeps for speed differ by a model's size between runs.
cpu_heap.keep_freed_blocks = cpu_heap.return_large_blocks

for steps in ("2", "4"):  # The second resumes the first.
    child = os.fork()
    if not child:
        fit.main([*sys.argv[1:], "--trainer.max_steps", steps])
        sys.stdout.flush()
        os._exit(0)
    _, status, usage = os.wait4(child, 0)
    print("peak", status, usage.ru_maxrss, flush=True)
"""


@pytest.mark.slow
def test_resuming_a_large_model_takes_no_more_memory_than_starting_it(tmp_path):
    np.save(tmp_path / "tokens.npy", np.arange(1000) % 50)
    large = [
        "--model.n_embd",
        1024,
        "--model.n_layer",
        2,
        "--data.micro_bsz",
        1,
        "--data.path",
        tmp_path / "tokens.npy",
    ]
    command = [sys.executable, "-c", PEAK, *map(str, [*SMALL, *large, "--run_dir", tmp_path / "run"])]
    output = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, check=True).stdout
    fresh, resumed = (list(map(int, line.split()[1:])) for line in output.splitlines() if line.startswith("peak"))
    assert fresh[0] == resumed[0] == 0 and "Resuming from" in output
    weights = 2 * 12 * 1024**2 * 4 / (1 if sys.platform == "darwin" else 1024)  # In ru_maxrss's unit.
    assert resumed[1] < fresh[1] + weights / 2  # One forgotten copy of the weights would be twice this.
    shutil.rmtree(tmp_path / "run")
