"""Schedule, accumulation and resume, with the real models and data."""

import multiprocessing
import os
import resource
import shutil
import signal
import sys
import time

import numpy as np
import pytest
import torch
from pytorch_lightning import Callback, seed_everything

from lm_modules import RWKV, LLaMA, NanoGPT, TokenData
from lm_modules.callbacks import EpochCheckpoint, FileLog, LRSchedule, RunCheckpoint
from lm_modules.callbacks.core.internals import start_at
from lm_modules.commands import fit
from lm_modules.commands.main import main
from lm_modules.strategies import cpu_heap

from .harness import cli, quiet_trainer, read_rows
from .strategies.ranks import on_ranks, run_ranks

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
        saver, seen = (
            RunCheckpoint(tmp_path / name, every_n_steps=options.pop("save_every", 100), keep_last=None),
            Seen(),
        )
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


@pytest.mark.parametrize("model", ["nanogpt", *(pytest.param(m, marks=pytest.mark.slow) for m in list(MODELS)[1:])])
def test_20_steps_equal_7_and_13_with_and_without_workers(tmp_path, train, model):
    whole, _ = train("whole", 20, model)
    for workers in (0, 2):
        name = f"parts-{workers}"
        train(name, 7, model, workers=workers)
        assert_identical(train(name, 20, model, workers=workers)[0], whole)
        for keys in (("train/loss", "train/grad_norm", "lr", "tokens", "passes"), ("val/loss",)):
            assert table(tmp_path / name, *keys) == table(tmp_path / "whole", *keys)


@pytest.mark.slow
def test_every_step_resumes_exactly_with_validation_on_some(tmp_path, train):
    options = {"accumulate_grad_batches": 2, "val_check_interval": 6, "check_val_every_n_epoch": None}
    whole, samples = train("whole", 12, save_every=1, **options)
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


def _train_until_sigterm(argv):
    """Once this process has saved, another tries the same command and then stops it."""
    multiprocessing.set_start_method("fork", force=True)  # For the loader's workers, as in a plain `python`.
    first = os.getpid()
    second = os.fork()
    if not second:
        try:
            while not os.path.exists(os.path.join(argv[-1], "checkpoints/best.ckpt")) and os.getppid() == first:
                time.sleep(0.02)
            print("The second ends with", main(argv), flush=True)
        finally:
            os.kill(first, signal.SIGTERM)
            os._exit(0)
    try:
        return main(argv)
    except SystemExit as exit:
        return exit.code


@pytest.mark.slow
def test_a_real_process_refuses_a_second_run_and_saves_on_sigterm(tmp_path):
    command = ["fit", *SMALL, "--trainer.max_steps", 10**6, "--data.workers", 2, "--run_dir", tmp_path]
    [process] = run_ranks(1, _train_until_sigterm, list(map(str, command)), environments=[{}])
    assert "Another run is using" in process.output and "The second ends with 2" in process.output
    step = read_rows(tmp_path, "train/loss")[-1]["step"]
    assert process.value == 143 and f"Stopped by SIGTERM after step {step}" in process.output
    assert "Traceback" not in process.output
    assert RunCheckpoint(tmp_path).latest().name == f"step-{step}.ckpt"


def _kill_runs():
    from benchmarks import kill

    kill.main(["--kills", "6", "--strategies", "one", "fsdp", "zero3"])


@pytest.mark.slow
def test_killed_runs_end_with_the_weights_of_an_unbroken_one():
    [process] = run_ranks(1, _kill_runs, environments=[{}], timeout=900)
    assert process.error is None and "6 kills in all" in process.output, process.output


def _peak_of(argv):
    """The most memory that a process for this command has held, in ru_maxrss's unit."""
    # Count only live tensors. The freed blocks that fit keeps for speed differ by a model's size between runs.
    cpu_heap.keep_freed_blocks = cpu_heap.return_large_blocks
    fit._sample = lambda run: None
    output = cli(*argv).out
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, output


@pytest.mark.slow
def test_resuming_a_large_model_takes_no_more_memory_than_starting_it(tmp_path):
    np.save(tmp_path / "tokens.npy", np.arange(1000) % 50)
    command = ["fit", *SMALL, "--model.n_embd=1024", "--model.n_layer=2", "--data.micro_bsz=1", "--data.val_tokens=16"]
    command += ["--data.path", tmp_path / "tokens.npy", "--run_dir", tmp_path / "run"]
    [(fresh, _)] = on_ranks(1, _peak_of, [*command, "--trainer.max_steps=2"], environments=[{}])
    [(resumed, output)] = on_ranks(1, _peak_of, [*command, "--trainer.max_steps=4"], environments=[{}])
    assert "Resuming from" in output
    weights = 2 * 12 * 1024**2 * 4 / (1 if sys.platform == "darwin" else 1024)
    assert resumed < fresh + weights / 2  # One forgotten copy of the weights would be twice this.
    shutil.rmtree(tmp_path / "run")
