"""`compare`, with real training processes."""

import json
import os
import shutil
import signal
import statistics
import sys
import threading

import pytest
from pytorch_lightning import Callback

from lm_modules import load
from lm_modules.commands import compare
from tests.commands.tiny import QUICK, write_corpus
from tests.harness import cli, read_rows

RECIPE = """model: {class_path: lm_modules.NanoGPT, init_args: {n_layer: 1, n_embd: 32}}
data: {path: %s, ctx_len: %d, micro_bsz: 4, epoch_steps: 50}
trainer: {max_steps: %d}
lr: {init: 1e-3}
"""


@pytest.fixture
def args(tmp_path, monkeypatch):
    """Two configs of one model, which ask for different data, batches and lengths."""
    monkeypatch.chdir(tmp_path)
    write_corpus(tmp_path / "words.txt")
    (tmp_path / "a.yaml").write_text(RECIPE % ("words.txt", 16, 7))
    (tmp_path / "b.yaml").write_text(RECIPE % ("builtin", 8, 3))
    return ["compare", "--configs", "a.yaml", "b.yaml", "--run_dir=out", *QUICK]


class SignalsCompare(Callback):
    """In a process that `compare` started, send SIGTERM to `compare`, and wait until it is passed on."""

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 2 and os.environ["COMPARE_PID"] == str(os.getppid()):
            arrived, stop = threading.Event(), signal.getsignal(signal.SIGTERM)
            signal.signal(signal.SIGTERM, lambda *args: (stop(*args), arrived.set()))
            os.kill(os.getppid(), signal.SIGTERM)
            assert arrived.wait(60)


@pytest.mark.slow
def test_runs_share_batches_and_budget_and_resume_after_a_signal(args, tmp_path, monkeypatch):
    args += ["--seeds", "1", "2", "--tokens=640", f"--trainer.callbacks={__name__}.SignalsCompare"]
    monkeypatch.setenv("COMPARE_PID", str(os.getpid()))
    cli(*args, status=128 + signal.SIGTERM)
    assert not (tmp_path / "out" / "comparison.md").exists()

    monkeypatch.setattr(compare, "_fit", lambda argv: cli("fit", *argv))  # In this process, which spares the imports.
    result = cli(*args)
    folders = {name: [tmp_path / "out" / name / f"seed-{seed}" for seed in (1, 2)] for name in "ab"}
    assert "RESUMED" in (folders["a"][0] / "train_log.txt").read_text()
    curves = {name: [[row["train/loss"] for row in read_rows(f, "train/loss")] for f in folders[name]] for name in "ab"}
    assert curves["a"] == curves["b"]
    assert curves["a"][0] != curves["a"][1]
    assert len(curves["a"][0]) == 10

    table = (tmp_path / "out" / "comparison.md").read_text()
    assert table in result.out
    cells = [cell.strip() for cell in table.splitlines()[2].strip("|").split("|")]
    best = [min(row["val/loss"] for row in read_rows(folder, "val/loss")) for folder in folders["a"]]
    parameters = sum(weight.numel() for weight in load(folders["a"][0]).parameters())
    assert cells[:4] == ["a", f"{parameters:,}", f"{statistics.mean(best):.4f}", f"± {statistics.stdev(best):.4f}"]
    assert all(cells)
    assert (tmp_path / "out" / "comparison.png").read_bytes().startswith(b"\x89PNG")
    assert "Run 1 of" not in cli(*args).out


def test_it_goes_on_after_a_process_that_succeeds_and_ends_with_one_that_fails(args, monkeypatch):
    monkeypatch.setattr(sys, "executable", shutil.which("true"))
    assert "2 runs are left to train" in cli(*args, "--dry_run").out
    monkeypatch.setattr(sys, "executable", shutil.which("false"))
    assert "Run 2 of" not in cli(*args, status=1).out


def test_a_mistake_in_any_config_stops_it_before_the_first_run(args, tmp_path):
    (tmp_path / "b.yaml").write_text("model: {class_path: lm_modules.LLaMA, init_args: {n_embd: 30}}")
    assert "n_embd (30)" in cli(*args, status=2).err
    assert not (tmp_path / "out").exists()
    assert "same file name" in cli("compare", "--configs", "a.yaml", "a.yaml", "--run_dir=out", status=2).err


@pytest.mark.slow
def test_a_sweep_trains_every_combination_on_the_same_tokens(args, tmp_path, monkeypatch):
    monkeypatch.setattr("lm_modules.commands.compare._fit", lambda argv: cli("fit", *argv))  # In this process.
    sweeps = ["--sweep", "lr.init", "1e-3", "1e-2", "--sweep", "data.micro_bsz", "4", "8"]
    args = [word for word in args if word != "b.yaml"] + [*sweeps, "--tokens=2.56e2"]
    names = [line.split("|")[1].strip() for line in cli(*args).out.splitlines() if line.startswith("| a")]
    assert names == [f"a lr.init={rate} data.micro_bsz={batch}" for rate in ("1e-3", "1e-2") for batch in (4, 8)]
    for rate, batch in (("1e-3", 4), ("1e-2", 8)):
        folder = tmp_path / f"out/a/lr.init={rate}/data.micro_bsz={batch}/seed-42"
        rows = read_rows(folder, "train/loss")
        assert (rows[0]["lr"], rows[-1]["tokens"], len(rows)) == (float(rate), 256, 16 // batch)

    with (folder / "metrics.jsonl").open("a") as file:
        file.writelines(json.dumps({"step": 2, "benchmark/quiz/acc": score}) + "\n" for score in (0.25, 0.75))
    table = [line.strip("| ").split("|") for line in cli(*args).out.splitlines() if line.startswith("|")]
    assert (table[0][-1].strip(), table[-1][-1].strip()) == ("quiz acc", "0.7500")


@pytest.mark.parametrize(
    "sweep, words",
    [(["lr.init"], "and then its values"), (["max_tokens", "1", "2"], "--tokens"), (["lr.nit", "1"], "--lr.init")],
)
def test_a_sweep_that_cannot_work_is_refused(args, sweep, words):
    assert words in cli(*args, "--sweep", *sweep, status=2).err
