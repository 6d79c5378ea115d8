"""`fit` as a user meets it: files, reruns, refusals and weights."""

import json
import shutil
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
import yaml

from lm_modules import load
from lm_modules.data.tokenizers import from_record
from tests.commands.tiny import fit_args, write_corpus
from tests.conftest import ROOT
from tests.harness import cli, read_rows

BAR = ("Training:", "Scoring:", "Step ", "\x1b[A")


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus") / "words.txt")


@pytest.fixture(scope="module")
def finished(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished") / "run"
    return folder, cli(*fit_args(corpus, "--run_dir", folder))


@pytest.fixture
def old(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "old")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def losses(folder):
    return [row["train/loss"] for row in read_rows(folder, "train/loss")]


def test_a_run_tells_what_it_does_and_where_its_files_are(finished):
    folder, result = finished
    count = sum(weight.numel() for weight in load(folder).parameters())
    for text in (f"{count:,} trainable, 0 frozen", "64 a step", "192 an epoch", "cosine", "32-true", torch.__version__):
        assert text in result.out
    assert f"Validation loss {read_rows(folder, 'val/loss')[-1]['val/loss']:.4f}" in result.out
    assert "Sample:" in result.out
    assert result.out.endswith(f"{folder}\n")
    assert "6/6" in result.err
    names = {path.name for path in folder.rglob("*")}
    assert names >= {"config.yaml", "train_log.txt", "llama-0.pth", "llama-1.pth", "best.ckpt", "step-6.ckpt"}
    assert {"train/bpc", "passes", "lr", "tokens_per_s"} <= set(read_rows(folder, "train/loss")[-1])


@pytest.mark.parametrize(
    ("flags", "has_bf16", "advice"),
    [
        (["--model.n_embd=512"], True, "--precision bf16"),
        (["--model.n_embd=512"], False, None),
        (["--model.n_embd=512", "--precision=bf16"], True, None),
        ([], True, None),
        (["--trainer.accelerator=cuda", "--precision=fp32"], False, "--trainer.precision bf16-mixed"),
        (["--trainer.accelerator=cuda", "--precision=bf16"], False, None),
    ],
)
def test_the_summary_suggests_only_what_is_clearly_faster(corpus, monkeypatch, flags, has_bf16, advice):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_bf16}, raising=False)
    lines = cli(*fit_args(corpus, *flags, "--dry_run")).out.splitlines()
    assert [line.partition("try ")[2] for line in lines if line.startswith("Faster")] == ([advice] if advice else [])


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_the_embedding_and_the_head_learn_at_their_own_rates(corpus, optimizer):
    """Adam's first update moves a weight by the learning rate, whatever the size of its gradient."""
    flags = [f"--model.optimizer={optimizer}", "--model.weight_decay=0", "--lr.decay=constant"]
    for name, rate in {"slow": 0.01, "fast": 0.02}.items():
        cli(*fit_args(corpus, *flags, f"--lr.init={rate}", f"--run_dir={name}", config="llama-fast.yaml", steps=1))
    slow, fast = (load(name).network.state_dict() for name in ("slow", "fast"))
    for name, scale in {"emb.weight": 4, "head.weight": 3, "norm.weight": 1}.items():
        assert (fast[name] - slow[name]).abs().max().item() == pytest.approx(0.01 * scale, rel=1e-3)
    cli(*fit_args(corpus, "--config=lora.yaml", "--weights=fast", "--dry_run"))  # The multiples are not inherited.


def test_a_dry_run_is_quiet_writes_nothing_and_tells_of_a_refusal(corpus, old, tmp_path):
    before = contents(tmp_path)
    assert cli(*fit_args(corpus, "--dry_run")).err == ""
    summary = cli(*fit_args(corpus, "--run_dir", old, "--seed_everything=1", "--dry_run")).out
    assert f"refused: {old} holds a different run (seed_everything 42, not 1)" in summary
    assert contents(tmp_path) == before and not (tmp_path / "runs").exists()


def test_the_same_command_finds_its_run_and_a_changed_one_starts_afresh(corpus, tmp_path):
    cli(*fit_args(corpus, steps=2))
    [folder] = (tmp_path / "runs").iterdir()
    assert folder.name.startswith("llama-")
    before = contents(folder)
    assert "is complete" in cli(*fit_args(corpus, steps=2)).out
    assert contents(folder) == before
    assert "Resuming" in cli(*fit_args(corpus, "--model.grad_cp=true", steps=4)).out
    assert [row["step"] for row in read_rows(folder, "train/loss")] == [1, 2, 3, 4]

    other = write_corpus(tmp_path / "other.txt", seed=1)
    changes = ([], ["--model.n_embd=64"], ["--seed_everything=1"], ["--data.path", other], ["--weights", folder])
    folders = [cli(*fit_args(corpus, *change, "--dry_run")).out.split()[-1] for change in changes]
    assert tmp_path / folders[0] == folder
    assert len(set(folders)) == len(changes)


def test_the_saved_config_runs_again_as_it_is(corpus, tmp_path, monkeypatch):
    shutil.copy(corpus, "here.txt")
    cli(*fit_args("here.txt", "--run_dir=first"))
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    assert "is complete" in cli("fit", "--config", "../first/config.yaml").out
    cli("fit", "--config", "../first/config.yaml", "--run_dir=../second")
    assert losses(tmp_path / "second") == losses(tmp_path / "first")


@pytest.mark.parametrize("change", ["n_embd 32, not 64", "other data", "model llama, not nanogpt"])
def test_a_folder_of_another_run_is_refused(corpus, old, tmp_path, change):
    flags = {
        "n_embd 32, not 64": ["--model.n_embd=64"],
        "other data": ["--data.path", write_corpus(tmp_path / "other.txt", seed=1)],
        "model llama, not nanogpt": ["--model=NanoGPT"],
    }[change]
    before = contents(old)
    error = cli(*fit_args(corpus, "--run_dir", old, *flags), status=2).err
    assert change in error
    assert f"--run_dir NEW --weights {old}" in error
    checkpoint = old / "checkpoints" / "step-3.ckpt"
    error = cli(*fit_args(corpus, "--ckpt_path", checkpoint, *flags), status=2).err
    assert change in error
    assert contents(old) == before
    assert not (tmp_path / "runs").exists()


def test_ckpt_path_resumes_in_a_new_folder(corpus, old, tmp_path):
    cli(*fit_args(corpus, "--run_dir=new", "--ckpt_path", old / "checkpoints" / "step-3.ckpt"))
    assert losses(tmp_path / "new") == losses(old)[3:]


def test_a_config_that_the_user_keeps_in_the_run_folder_is_not_lost(corpus, tmp_path):
    (tmp_path / "config.yaml").write_text("# Mine.\nlr: {init: 1e-3}\n")
    cli(*fit_args(corpus, "--config=config.yaml", "--run_dir=.", steps=1))
    assert (tmp_path / "earlier-1" / "config.yaml").read_text().startswith("# Mine.")


@pytest.mark.parametrize(
    "flags, words",
    [
        (["--data.path=missing.txt"], "missing.txt"),
        (["--config=missing.yaml"], "no config missing.yaml"),
        (["--weights=missing.pth"], "missing.pth"),
        (["--ckpt_path=missing.ckpt"], "missing.ckpt"),
        (["--model.n_layers=2"], "no setting model.n_layers"),
        (["--lr.peak=2"], "no setting lr.peak"),
        (["--trainer.max_step=2"], "--trainer.max_step"),
        (["--model=Mamba"], "no model class Mamba"),
        (["--model.n_embd=30"], "n_embd (30)"),
        (["--model.n_layer=0"], "n_layer must be at least 1"),
        (["--model.n_layer=two"], "model.n_layer must be of type int, not two"),
        (["--model.vocab_size=5"], "5"),
        (["--data.ctx_len=0"], "ctx_len"),
        (["--data.epoch_steps=0"], "epoch_steps"),
        (["--lr.init=-1"], "init"),
        (["--lr.decay=sine"], "sine"),
        (["--trainer.max_steps=-1"], "no length"),
        (["--trainer.accumulate_grad_batches=0"], "accumulate_grad_batches"),
        (["--trainer.gradient_clip_algorithm=soft"], "soft"),
        (["--seed_everything=-1"], "seed_everything"),
        (["--trainer.gradient_clip_val=-1"], "gradient_clip_val must be at least 0"),
        (["--lr.init=.inf"], "lr.init must be a finite number"),
        (["--model.ctx_len=8"], "model.ctx_len is 8, below data.ctx_len, 16"),
        (["--model.objective=dpo"], "--data.pairs true"),
        (["--lr_scheduler=StepLR"], "no setting lr_scheduler. The learning rate follows"),
        (["--lr=1e-3"], "--lr.init"),
        (["--model.n_embd=1e6", "--model.n_head=1000"], "Lower model.n_embd"),
        (["--model.n_embd=1e12"], "model.n_embd 1,000,000,000,000"),
        (["--model.n_layer=100000", "--dry_run"], "Lower model.n_layer to 2,048"),
        (["--data.micro_bsz=1e10"], "Lower data.micro_bsz"),
        (["--run_dir"], "--run_dir needs a value"),
        (["--lr.init", "1", "2"], "2 belongs to no option"),
    ],
)
def test_a_mistake_gets_one_line_before_anything_is_written(corpus, tmp_path, flags, words):
    error = cli(*fit_args(corpus, *flags), status=2).err
    assert words in error
    assert error.count("\n") == 1
    assert not list(tmp_path.iterdir())


def test_a_file_is_no_run_folder(corpus):
    assert f"{corpus}/run" in cli(*fit_args(corpus, "--run_dir", corpus / "run"), status=2).err


@pytest.mark.parametrize("failure", [None, torch.OutOfMemoryError("CUDA"), RuntimeError("CUBLAS_STATUS_ALLOC_FAILED")])
def test_an_allocators_failure_gets_settings_with_which_the_run_goes_on(corpus, monkeypatch, failure):
    def loss(self, batch):
        if len(batch.inputs) > 2 and self.training and self.global_step == 3:
            raise failure or torch.empty(2**60, dtype=torch.uint8)
        return self.objective.loss(self, batch)

    cli(*fit_args(corpus, "--run_dir=whole"))
    monkeypatch.setattr("lm_modules.LLaMA.loss", loss)
    error = cli(*fit_args(corpus, "--run_dir=run"), status=1).err
    assert "micro-batches of 4 × 16 tokens" in error and error.count("error:") == 1 and "Traceback" not in error
    flags = error.rpartition("make the same updates: ")[2].split()
    assert flags == ["--data.micro_bsz", "2", "--trainer.accumulate_grad_batches", "2"]
    assert "Resuming" in cli(*fit_args(corpus, "--run_dir=run", *flags)).out
    ours, wanted = ([row["train/loss"] for row in read_rows(Path(run), "train/loss")] for run in ("run", "whole"))
    assert ours == pytest.approx(wanted, abs=1e-5)


@pytest.mark.slow
def test_a_length_in_tokens_replaces_the_recipes_and_outlasts_a_change_of_batch(corpus, tmp_path):
    args = [word for word in fit_args(corpus, "--run_dir=run") if "max_steps" not in str(word)]
    assert "16 steps in all: 1,024 tokens" in cli(*args, "--max_tokens=1e3", "--dry_run").out
    cli(*args, "--max_tokens=640", "--trainer.max_steps=4")
    assert "7 steps in all: 640 tokens" in cli(*args, "--max_tokens=640", "--data.micro_bsz=8").out
    last = read_rows(tmp_path / "run", "train/loss")[-1]
    assert (last["step"], last["tokens"], last["lr"]) == (7, 640, pytest.approx(2e-4))
    assert "is complete" in cli("fit", "--config=run/config.yaml").out


@pytest.mark.slow
def test_a_length_in_passes_ends_with_the_update_that_reaches_it(corpus, tmp_path):
    result = cli(*fit_args(corpus, "--run_dir=run", "--max_passes=0.5", "--data.epoch_steps=99", steps=-1))
    passes = [row["passes"] for row in read_rows(tmp_path / "run", "passes")]
    assert passes[-2] < 0.5 <= passes[-1]
    assert f"{passes[-1]:.2f} passes" in result.out


@pytest.mark.slow
def test_no_key_in_a_url_reaches_the_output_or_the_folder(corpus, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(QuietHandler, directory=corpus.parent)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/words.txt?X-Amz-Signature=hunter2"
        try:
            result = cli(*fit_args(url, "--run_dir=run", "--trainer.logger=true", steps=1))
            assert "Give --data.path again" in cli("fit", "--config=run/config.yaml", status=2).err
            assert "is complete" in cli("fit", "--config=run/config.yaml", "--data.path", url).out
        finally:
            server.shutdown()
    assert "hunter2" not in result.out + result.err
    assert [path for path, content in contents(tmp_path).items() if b"hunter2" in content] == []


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *args):
        pass


@pytest.mark.slow
def test_added_tokens_reach_the_tokenizer_and_the_vocabulary(corpus, old, tmp_path):
    for name, start in {"fresh": ["--data.tokenizer=byte"], "tuned": ["--weights", old]}.items():
        size = 256 if name == "fresh" else load(old).vocab_size
        cli(*fit_args(corpus, "--model.added_tokens=[quick, lazy]", "--run_dir", name, *start, steps=1))
        model = load(name)
        assert model.vocab_size == size + 2
        assert list(from_record(model.tokenizer_record).encode("lazy quick"))[::2] == [size + 1, size]
        scored = json.loads(cli("validate", "--weights", name, "--trainer.accelerator=cpu").out.splitlines()[-1])
        assert scored["val/loss"] == pytest.approx(read_rows(tmp_path / name, "val/loss")[-1]["val/loss"], abs=1e-6)


@pytest.mark.slow
def test_the_closing_sample_of_a_run_on_chats_ends_with_the_answer(tmp_path):
    chat = {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]}
    (tmp_path / "chats.jsonl").write_text((json.dumps(chat) + "\n") * 40)
    flags = ["--data.tokenizer=byte", "--data.ctx_len=32", "--lr.init=3e-2", "--data.epoch_steps=60"]
    output = cli(*fit_args("chats.jsonl", *flags, steps=60)).out
    assert output.partition("Sample:\n")[2].partition("Files are in")[0].strip().endswith("Assistant: Yes")


def test_a_recipe_without_data_says_where_to_get_it():
    error = cli("fit", "--config", "nanogpt-shakespeare.yaml", status=2).err
    assert "--data.path" in error
    assert "tinyshakespeare/input.txt" in error
    assert "premise" in cli("fit", "--config", "gptj-mnli.yaml", status=2).err  # Before the weights are fetched.


def test_validation_counts_updates_and_follows_the_last_one(corpus, tmp_path):
    flags = ["--run_dir=run", "--trainer.accumulate_grad_batches=2", "--trainer.val_check_interval=4"]
    cli(*fit_args(corpus, *flags, steps=10))
    assert [row["step"] for row in read_rows(tmp_path / "run", "val/loss")] == [4, 8, 10]


def test_weights_outrank_a_recipe_but_not_a_flag(corpus, old, tmp_path):
    start = ["fit", "--config=nanogpt.yaml", "--data.path", corpus, "--weights", old / "llama-1.pth", "--lr.init=0"]
    result = cli(*start, "--lr.final=0", "--trainer.max_steps=1", "--run_dir=new", "--trainer.accelerator=cpu")
    assert "they set LLaMA, n_layer 1, n_embd 32" in result.out
    torch.testing.assert_close(load("new").state_dict(), load(old).state_dict(), atol=0, rtol=0)
    assert yaml.safe_load((tmp_path / "new" / "config.yaml").read_text())["model"]["class_path"] == "lm_modules.LLaMA"
    assert "is complete" in cli("fit", "--config=new/config.yaml").out
    assert "n_embd 32, not 64" in cli(*start, "--model.n_embd=64", status=2).err
    assert "holds a LLaMA, not a NanoGPT" in cli(*start, "--model=NanoGPT", status=2).err


@pytest.mark.slow
def test_the_quick_start_learns_prints_no_warning_and_exits_quietly(tmp_path):
    command = [sys.executable, ROOT / "cli.py", "fit", "--config", "rwkv.yaml", "--trainer.max_steps=40"]
    command += ["--data.val_tokens=4000"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "Python reference manual" in result.stdout
    assert [line for line in result.stderr.splitlines() if line.strip() and not line.startswith(BAR)] == []
    [folder] = (tmp_path / "runs").iterdir()
    assert read_rows(folder, "val/loss")[-1]["val/loss"] < 3.0  # Character frequencies alone give about 3.2.
    assert (folder / "loss.png").is_file()


@pytest.mark.slow
@pytest.mark.parametrize("config", ["llama.yaml", "nanogpt.yaml"])
def test_the_other_quick_starts_learn(config, tmp_path):
    flags = ["--trainer.max_steps=60", "--data.val_tokens=4000"]
    cli("fit", "--config", config, *flags, "--run_dir=run", "--trainer.accelerator=cpu", "--loss_plot=null")
    assert read_rows(tmp_path / "run", "val/loss")[-1]["val/loss"] < 3.0
