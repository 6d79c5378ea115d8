"""RWKV-LM's flags."""

import shlex

import pytest
import torch
import yaml

from lm_modules import load
from lm_modules.commands.aliases import ALIASES
from tests.commands.tiny import QUICK, write_corpus
from tests.harness import cli, read_rows

PASTED = """
--load_model "" --wandb "" --proj_dir out --data_file words.txt --data_type utf-8 --vocab_size 0 --ctx_len 16
--epoch_steps 2 --epoch_count 3 --epoch_begin 0 --epoch_save 2 --micro_bsz 3 --n_layer 2 --n_embd 32 --pre_ffn 0
--head_qk 0 --lr_init 8e-4 --lr_final 1e-5 --warmup_steps 0 --beta1 0.8 --beta2 0.98 --adam_eps 1e-7 --grad_cp 0
--data_workers 0 --accelerator cpu --devices 1 --num_nodes 1 --precision fp32 --strategy auto"""


@pytest.fixture(autouse=True)
def folder_with_corpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_corpus(tmp_path / "words.txt")


def fit(*more, config="rwkv-lm.yaml", status=0):
    return cli("fit", "--config", config, *shlex.split(PASTED), *QUICK, *more, status=status)


def settings(*more, **options):
    return yaml.safe_load(fit(*more, "--print_config", **options).out)


def column(folder, key):
    return [row[key] for row in read_rows(folder, "train/loss")]


def test_the_recipe_has_the_scripts_defaults():
    found = yaml.safe_load(cli("fit", "--config=rwkv-lm.yaml", "--print_config").out)
    assert found["model"]["init_args"] == {"version": 4, "n_layer": 6, "n_embd": 512, "betas": [0.9, 0.99]}
    assert [found["data"][key] for key in ("ctx_len", "micro_bsz", "epoch_steps")] == [1024, 12, 1000]
    assert [found["lr"][key] for key in ("init", "final", "warmup_steps", "decay")] == [6e-4, 1e-5, 0, "exp"]
    assert (found["trainer"]["max_epochs"], found["epoch_checkpoint"]["every_n_epochs"]) == (500, 5)


def test_every_flag_reaches_its_setting():
    assert {word[2:] for word in shlex.split(PASTED) if word.startswith("--")} == {*ALIASES, "epoch_begin"}
    found = settings(
        "--pre_ffn=1", "--head_qk=8", "--grad_cp=1", "--wandb=mine", "--precision=tf32", "--data_workers=2"
    )
    model = {"n_layer": 2, "n_embd": 32, "pre_ffn": True, "head_qk": 8, "grad_cp": True, "adam_eps": 1e-7}
    assert found["model"]["init_args"] == {"version": 4, "betas": [0.8, 0.98], **model}
    data = {"path": "words.txt", "format": "utf-8", "ctx_len": 16, "micro_bsz": 3, "epoch_steps": 2, "workers": 2}
    assert data.items() <= found["data"].items()
    assert (found["lr"]["init"], found["lr"]["final"], found["run_dir"], found["weights"]) == (8e-4, 1e-5, "out", None)
    assert (found["matmul_precision"], found["wandb_log"]["project"]) == ("high", "mine")
    assert settings("--wandb=mine", "--wandb", "")["wandb_log"] is None
    precisions = [settings(f"--precision={name}")["trainer"]["precision"] for name in ("fp16", "bf16", "bf16-true")]
    assert precisions == ["16-mixed", "bf16-mixed", "bf16-true"]


def test_the_flags_follow_any_recipe_and_replace_its_length():
    assert "6 steps in all" in fit("--dry_run", config="llama.yaml").out
    assert "2,000 steps in all" in fit("--dry_run", "--epoch_count=1000", config="nanogpt.yaml").out
    assert "no setting model.head_qk" in fit("--head_qk=8", config="llama.yaml", status=2).err


def test_epoch_begin_goes_on_in_the_old_folder_as_if_those_epochs_had_passed(tmp_path):
    out, whole = tmp_path / "out", tmp_path / "whole"
    fit("--proj_dir=whole", "--epoch_count=5")
    fit("--lr.total_steps=10")
    before = {path: path.read_bytes() for path in out.glob("*.pth")}
    assert sorted(path.name for path in before) == ["rwkv-0.pth", "rwkv-2.pth"]

    assert "--epoch_begin 3" in fit("--load_model=out/rwkv-0.pth", "--epoch_begin=1", status=2).err
    assert "different run" in fit("--load_model=out/rwkv-2.pth", status=2).err
    again = ["--load_model=out/rwkv-2.pth", "--epoch_begin=3", "--epoch_count=2"]
    fit(*again)

    assert {path: path.read_bytes() for path in before} == before
    assert (out / "earlier-1" / "checkpoints" / "step-6.ckpt").exists()
    assert not torch.equal(load(out / "rwkv-4.pth").network.head.weight, load(out / "rwkv-2.pth").network.head.weight)
    for key in ("step", "lr", "tokens"):
        assert column(out, key) == column(whole, key)
    assert column(out, "train/loss")[:7] == column(whole, "train/loss")[:7]  # Then the fresh optimiser shows.
    lines = [line.split() for line in (out / "train_log.txt").read_text().splitlines() if line[0].isdigit()]
    assert [(line[0], line[-1]) for line in lines] == [("0", "0"), ("1", "1"), ("2", "2"), ("3", "0"), ("4", "1")]
    assert "is complete" in fit(*again).out
