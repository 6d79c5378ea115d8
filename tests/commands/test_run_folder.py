"""No run is overwritten, mixed up or silently damaged."""

import hashlib
import io
import json
import os
import random
import shutil
import signal
import sys
from functools import cache
from pathlib import Path

import pytest
import torch
import yaml
from pytorch_lightning import Callback, Trainer

from lm_modules import load
from lm_modules.callbacks.core import writer
from lm_modules.commands.main import main
from lm_modules.commands.trainer import early_stop_reason
from lm_modules.errors import UserError
from tests.callbacks.damage import flip, room_for
from tests.commands.tiny import TINY, write_corpus
from tests.data.files.test_remote import SECRET, s3  # noqa: F401
from tests.harness import cli, read_rows
from tests.strategies.ranks import run_ranks

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("lm_modules.commands.fit._sample", lambda *_: None)  # It takes longer than the run.


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipe")
    (folder / "tiny.yaml").write_text(yaml.safe_dump(TINY))
    return ["fit", "--config", folder / "tiny.yaml", "--data.path", write_corpus(folder / "words.txt")]


@pytest.fixture
def fit(command):
    return lambda *more, status=0: cli(*command, *more, status=status)


@pytest.fixture(scope="module")
def finished(command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished") / "run"
    cli(*command, "--run_dir", folder)
    return folder


@pytest.fixture
def run(finished):
    return Path(shutil.copytree(finished, "run"))


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def column(folder, key="train/loss"):
    return [row[key] for row in read_rows(Path(folder), "train/loss")]


def mark(weights):
    """The same for a .pth and a checkpoint with the same weights."""
    tensors = weights.state_dict() if isinstance(weights, torch.nn.Module) else read_tensors(weights.read_bytes())
    return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors.values())).digest()


@cache
def read_tensors(file_content):
    content = torch.load(io.BytesIO(file_content))
    return content.get("state_dict", content)


class Act(Callback):
    """Before the third update, signal the process or rename the run's folder."""

    def __init__(self, what: str):
        self.what = what

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 2 and self.what == "rename":
            os.rename("old", "new")
        elif trainer.global_step == 2:
            signal.raise_signal(signal.Signals[self.what])


def act(what):
    return ["--trainer.callbacks", json.dumps([{"class_path": f"{__name__}.Act", "init_args": {"what": what}}])]


def test_going_back_makes_the_newer_branch_count_and_sets_the_older_aside(fit, run, finished):
    back = ["--run_dir=run", "--ckpt_path=run/checkpoints/step-4.ckpt", "--lr.init=0.1", "--trainer.max_steps=5"]
    assert "earlier-1" in fit(*back).err
    assert mark(load(run)) == mark(run / "checkpoints/step-5.ckpt") and column(run, "lr") == [0.01] * 4 + [0.1]
    assert "is complete" in fit(*back).out
    aside = run / "earlier-1"
    assert mark(load(aside)) == mark(aside / "nanogpt-2.pth") == mark(load(finished))
    assert (
        column(aside) == column(finished) and yaml.safe_load((aside / "config.yaml").read_text())["lr"]["init"] == 0.01
    )


def test_finished_weights_without_checkpoints_are_not_trained_over(fit, run):
    shutil.rmtree(run / "checkpoints")
    before = contents(run)
    assert "lr.init 0.01, not 0.1" in fit("--run_dir=run", "--lr.init=0.1", status=2).err
    assert "no checkpoint to go on from" in fit("--run_dir=run", "--trainer.max_steps=8", status=2).err
    assert "is complete" in fit("--run_dir=run").out and contents(run) == before


def test_a_sweep_trains_each_setting_once_and_each_finds_its_folder_again(fit):
    changes = [[], ["--lr.init=0.1"], ["--data.micro_bsz=1"]]
    assert all("Finished at step 2" in fit(*change, "--trainer.max_steps=2").out for change in changes)
    first, *others = sorted(Path("runs").iterdir())
    assert len(others) == 2 and all(other.name.startswith(first.name) for other in others)
    assert "is complete" in fit("--lr.init=0.1", "--trainer.max_steps=2").out
    assert fit("--ckpt_path", others[0] / "checkpoints/step-2.ckpt", "--dry_run").out.split()[-1] == str(others[0])
    fit("--lr.init=0.1", "--trainer.max_steps=3")
    fit("--lr.init=0.2", "--trainer.max_steps=3")  # A longer run with no folder of its own extends the first.
    assert column(first, "lr") == [0.01, 0.01, 0.2] and [0.1] * 3 in [column(other, "lr") for other in others]


def test_a_named_folder_refuses_other_settings_for_a_finished_run(fit, run):
    assert "lr.init 0.01, not 0.1" in fit("--run_dir=run", "--lr.init=0.1", status=2).err


def test_damaged_weights_are_never_used(fit, run, finished):
    for path in (run / "nanogpt-2.pth", run / "checkpoints/step-6.ckpt"):
        flip(path)
        with pytest.raises(UserError, match="fails its checksums"):
            load(path)
    assert "is damaged" in fit("--run_dir=run", "--ckpt_path", path, status=2).err
    with pytest.warns(UserWarning, match="step-6.ckpt is damaged"):
        assert mark(load(run)) == mark(run / "nanogpt-1.pth")
        assert "from run/checkpoints/step-4.ckpt" in fit("--run_dir=run").out
    assert mark(load(run)) == mark(load(run / "nanogpt-2.pth")) == mark(load(finished))


def test_the_config_of_a_copy_trains_in_the_copy(run, finished):
    before = contents(finished)
    cli("fit", "--config=run/config.yaml", "--trainer.max_steps=7")
    assert len(column(run)) == 7 and contents(finished) == before
    settings = yaml.safe_load((run / "config.yaml").read_text())
    (run / "config.yaml").write_text(yaml.safe_dump(settings | {"run_dir": "edited"}))
    assert cli("fit", "--config=run/config.yaml", "--dry_run").out.split()[-1] == "edited"


def test_a_run_whose_folder_is_renamed_stops_and_loses_nothing(fit, finished):
    error = fit("--run_dir=old", *act("rename"), status=1).err
    assert "old was moved or deleted" in error and "Saved old/checkpoints/step-3.ckpt" in error
    fit("--run_dir=new", "--ckpt_path=old/checkpoints/step-3.ckpt")
    assert mark(load("new")) == mark(load(finished))
    assert sorted(column("old") + column("new")) == sorted(column(finished))


def test_a_missing_run_json_is_named_and_can_be_written_again(fit, run):
    (run / "run.json").unlink()
    assert "run.json that tells whose they are is missing" in fit("--run_dir=run", status=2).err
    assert "n_embd 8, not 16" in fit("--run_dir=run", "--ckpt_path=last", "--model.n_embd=16", status=2).err
    fit("--run_dir=run", "--ckpt_path=last", "--trainer.max_steps=7")
    assert len(column(run)) == 7 and (run / "run.json").exists() and not (run / "earlier-1").exists()


def test_last_and_best_name_the_runs_own_checkpoints(fit, run):
    for word, name in (("last", "step-6.ckpt"), ("best", "best.ckpt")):
        assert f"from run/checkpoints/{name}" in fit("--run_dir=run", "--ckpt_path", word, "--dry_run").out
    assert "no checkpoint at new/checkpoints/best.ckpt" in fit("--run_dir=new", "--ckpt_path=best", status=2).err


def test_after_early_stopping_the_run_is_complete_until_its_limits_change(fit):
    stopper = {"class_path": "EarlyStopping", "init_args": {"monitor": "val/loss", "min_delta": 9, "patience": 1}}
    early = ["--run_dir=run", "--trainer.callbacks", json.dumps([stopper])]
    assert "Finished at step 4.\nEarlyStopping" in fit(*early).out
    assert "complete" in (out := fit(*early).out) and "did not improve" in out and len(column("run")) == 4
    assert "Finished at step 6" in fit("--run_dir=run").out


def test_a_users_own_timer_is_not_taken_for_lightnings():
    class Timer(Callback):
        pass

    assert early_stop_reason(Trainer(callbacks=[Timer()], logger=False)) is None


def test_a_url_is_no_run_folder_and_a_full_disk_gets_a_message(fit):
    assert "checkpoint.mirror" in fit("--run_dir=memory://bucket/run", status=2).err and not os.listdir()
    with room_for(100) as fill_disk:
        fill_disk()
        assert "Could not write run/run.json" in fit("--run_dir=run", status=1).err


def test_a_length_in_tokens_holds_when_the_mirror_has_another_batch_size(fit, tmp_path):
    flags = ["--run_dir=run", f"--checkpoint.mirror=file://{tmp_path}/mirror", "--max_tokens=96"]
    fit(*flags, "--trainer.max_steps=2")
    shutil.rmtree("run")
    assert "Run the command again" in fit(*flags, "--data.micro_bsz=4", status=2).err
    assert "Finished at step 4" in fit(*flags, "--data.micro_bsz=4").out


def test_a_run_inside_its_corpus_resumes(fit):
    write_corpus(Path("words.txt"))
    fit("--data.path=.", "--trainer.max_steps=2")
    assert "Resuming" in fit("--data.path=.", "--trainer.max_steps=3").out


def test_a_branch_takes_other_data_with_the_optimiser_and_the_tokenizer(fit, run):
    Path("dogs.txt").write_text("a lazy dog\n" * 99)  # With fewer characters, so its own table would be another.
    branch = ["--ckpt_path=run/checkpoints/step-4.ckpt", "--data.path=dogs.txt"]
    before = contents(run)
    assert "add a new --run_dir" in fit(*branch, status=2).err
    assert "other data" in fit(*branch, "--run_dir=run", status=2).err
    assert "Raise --trainer.max_steps" in fit(*branch, "--run_dir=decay", "--trainer.max_steps=4", status=2).err
    assert "first sample of the new data" in fit(*branch, "--run_dir=decay", "--trainer.max_steps=5").out
    state = torch.load("decay/checkpoints/step-5.ckpt")
    assert state["optimizer_states"][0]["state"][0]["step"] == 5 and state["TokenData"]["sample"] == 2
    assert load("decay").tokenizer_record == load(run).tokenizer_record and contents(run) == before
    fit(*branch, "--run_dir=whole", "--trainer.max_steps=7")
    shutil.rmtree(run)
    assert "from decay/checkpoints/step-5.ckpt" in fit(*branch, "--run_dir=decay").out
    cli("fit", "--config=decay/config.yaml", "--trainer.max_steps=7")
    assert column("decay") == column("whole") and len(column("decay")) == 3


@pytest.fixture
def signals():
    """Whatever the tests' own process ignores."""
    usual = {number: signal.signal(number, signal.SIG_DFL) for number in (signal.SIGHUP, signal.SIGUSR1)}
    yield
    for number, handler in usual.items():
        signal.signal(number, handler)


def test_a_hang_up_saves_unless_it_is_ignored(fit, signals):
    assert "step-3.ckpt" in fit("--run_dir=a", *act("SIGHUP"), status=129).err
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    assert "Finished at step 4" in fit("--run_dir=b", "--trainer.max_steps=4", *act("SIGHUP")).out


@pytest.mark.parametrize(("more", "status", "step"), [([], 0, 6), (act("SIGINT"), 130, 3)])
def test_lost_output_changes_neither_the_saves_nor_the_status(command, monkeypatch, more, status, step):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as out, open(os.dup(writing), "w") as err, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", out)
        patch.setattr(sys, "stderr", err)
        try:
            found = main([*map(str, command), "--run_dir=run", "--trainer.enable_progress_bar=true", *more])
        except SystemExit as exit:
            found = exit.code
    assert found == status and Path(f"run/checkpoints/step-{step}.ckpt").exists()


def test_under_slurm_only_our_choice_of_checkpoint_counts(fit, run, monkeypatch, tmp_path, signals):
    Path("scontrol").write_text(f'#!/bin/sh\necho "$@" > {tmp_path}/called\n')
    Path("scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    job = {"JOB_ID": "77", "NTASKS": "1", "PROCID": "0", "LOCALID": "0", "NODEID": "0", "JOB_NAME": "train"}
    for name, value in job.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    fit("--run_dir=job", *act("SIGUSR1"), status=128 + signal.SIGUSR1)
    assert Path("called").read_text() == "requeue 77\n" and not list(Path("job").glob("hpc*"))

    shutil.copy(run / "checkpoints/step-4.ckpt", run / "hpc_ckpt_2.ckpt")
    weights = {path: path.read_bytes() for path in run.glob("*.pth")}
    fit("--run_dir=run", "--weights=run/nanogpt-2.pth", "--epoch_begin=3", "--trainer.max_steps=2")
    assert {path: path.read_bytes() for path in weights} == weights
    assert torch.load(run / "checkpoints/step-8.ckpt")["optimizer_states"][0]["state"][0]["step"] == 2


def _on_its_own_disk(argv, root):
    writer.SEEN_WITHIN = 0.3
    (disk := Path(root, os.environ["LOCAL_RANK"])).mkdir()
    os.chdir(disk)
    return main(argv)


def test_ranks_without_a_shared_disk_are_refused(command, tmp_path):
    argv = [*map(str, command), "--run_dir=run", "--trainer.devices=2", "--trainer.strategy=fsdp"]
    for rank in run_ranks(2, _on_its_own_disk, argv, tmp_path):
        assert rank.value == 2 and "Rank 1 does not see" in rank.output


def test_a_lora_run_goes_on_from_s3_on_an_empty_machine(fit, finished, s3, tmp_path):  # noqa: F811
    store, bucket = s3
    lora = ["--weights", finished, "--model.lora_rank=2", "--checkpoint.frozen_once=true"]
    mirrored = [*lora, "--checkpoint.background=true", f"--checkpoint.mirror={bucket}/run", "--run_dir=run"]
    fit(*lora, "--run_dir=whole")
    printed = fit(*mirrored, *act("SIGTERM"), status=143)
    assert "in the background, from a copy of" in printed.out and f"mirrored to {bucket}/run" in printed.out
    assert all("lora_" in name for name in torch.load("run/checkpoints/step-3.ckpt")["state_dict"])
    shutil.rmtree("run")
    assert "different run (seed_everything 42, not 1)" in fit(*mirrored, "--seed_everything=1", status=2).err
    assert "from run/checkpoints/step-3.ckpt" in fit(*mirrored).out
    assert column("run") == column("whole")
    for name in ("", "/checkpoints/best.ckpt", "/nanogpt-2.pth"):
        assert mark(load(f"{bucket}/run{name}")) == mark(load(f"whole{name}"))
    assert "val/loss" in cli("validate", "--weights", f"{bucket}/run").out
    assert "no file or folder" in cli("validate", "--weights", f"{bucket}/none", status=2).err
    store.invalidate_cache()
    stored = [store.cat_file(name) for name in store.find(bucket)]
    assert not any(SECRET.encode() in content for content in [*stored, *contents(Path("run")).values()])


@pytest.mark.parametrize("seed", range(2))
def test_no_sequence_of_acts_loses_or_confuses_weights(fit, seed):
    """A folder's history is the learning rate of each update. That names its weights at every step."""
    dice, marks = random.Random(seed), {}
    histories, checked = {Path("0"): ()}, {}

    def saved(folder):
        return {int(path.stem[5:]): path for path in folder.glob("checkpoints/step-*.ckpt")}

    def everything():
        return {mark(path) for path in Path().rglob("*") if path.suffix in (".pth", ".ckpt")}

    def train(folder, rate, steps, back_to=None):
        history, before = histories[folder], everything()
        start = back_to or max(saved(folder), default=0)
        flags = [f"--lr.init={rate}", f"--trainer.max_steps={steps}", "--checkpoint.keep_last=null"]
        flags += ["--ckpt_path", saved(folder)[back_to]] if back_to else []
        if history and dice.random() < 0.5:
            result = cli("fit", "--config", folder / "config.yaml", *flags, status=None)
        else:
            result = fit("--run_dir", folder, *flags, status=None)
        if start >= steps:
            assert result.status == (0 if rate == history[-1] else 2), result
        elif start or not history:
            assert result.status == 0, result
            histories[folder] = history[:start] + (rate,) * (steps - start)
        else:  # Only weights are left.
            assert result.status == (0 if (rate, steps) == (history[-1], len(history)) else 2), result
        assert before <= everything()

    def check(folder, history):
        assert tuple(column(folder, "lr")) == history
        files = [*saved(folder).items(), *((2 * int(path.stem[8:]) + 2, path) for path in folder.glob("*.pth"))]
        files += [(torch.load(path)["global_step"], path) for path in folder.glob("checkpoints/best.ckpt")]
        for step, path in files:
            assert step <= len(history) and marks.setdefault(history[:step], mark(path)) == mark(path), path
        assert mark(load(folder)) == marks[history[: max(saved(folder), default=len(history))]]
        assert len(set(marks.values())) == len(marks)

    train(Path("0"), 0.01, 4)
    for _ in range(22):
        folder, rate = dice.choice(list(histories)), dice.choice([0.01, 0.02, 0.03])
        history, steps = histories[folder], sorted(saved(folder))
        match dice.choice(["again", "extend", "rewind", "rewind", "change", "copy", "delete"]):
            case "again":
                train(folder, history[-1], len(history))
            case "extend":
                train(folder, rate, len(history) + 2)
            case "rewind" if steps:
                train(folder, rate, (step := dice.choice(steps)) + dice.choice([2, 4]), back_to=step)
            case "change":
                train(folder, rate, len(history))
            case "copy":
                histories[Path(shutil.copytree(folder, str(len(histories))))] = history
            case "delete" if steps:
                what = dice.choice([f"checkpoints/step-{steps[-1]}.ckpt", ".lineage.json", "checkpoints/*.ckpt"])
                for path in folder.glob(what) if len(histories) > 1 or "*" not in what else ():
                    path.unlink()
        for folder, history in histories.items():
            if checked.get(folder) != (history, contents(folder)):  # Most folders are as they were, byte for byte.
                check(folder, history)
                checked[folder] = history, contents(folder)
