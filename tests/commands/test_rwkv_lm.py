"""RWKV-LM's flags."""

import math
import re
import shlex
import shutil

import numpy as np
import pytest
import torch
import yaml

from lm_modules import load
from lm_modules.commands.rwkv_lm import RWKV_LM_FLAGS
from tests.commands.tiny import QUICK, fit_args, write_corpus
from tests.harness import cli, read_rows

PASTED = """
--load_model "" --wandb "" --proj_dir out --data_file words.txt --data_type utf-8 --vocab_size 0 --ctx_len 16
--epoch_steps 2 --epoch_count 3 --epoch_begin 0 --epoch_save 2 --micro_bsz 3 --n_layer 2 --n_embd 32 --pre_ffn 0
--head_qk 0 --lr_init 8e-4 --lr_final 1e-5 --warmup_steps 0 --beta1 0.8 --beta2 0.98 --adam_eps 1e-7 --grad_cp 0
--data_workers 0 --accelerator cpu --devices 1 --num_nodes 1 --precision fp32 --strategy auto"""

# What the scripts for RWKV-7 have in common, at a size for a CPU: 16 updates of 5,040 tokens make an epoch.
TODAY = """
--wandb "" --proj_dir out --data_file tokens.npy --vocab_size 32 --my_testing x070 --ctx_len 2 --n_layer 2 --n_embd 16
--head_size 8 --my_exit_tokens 100800 --magic_prime 50021 --lr_final 6e-5 --warmup_steps 2 --beta1 0.9 --beta2 0.99
--num_nodes 1 --accelerator cpu --devices 1 --epoch_begin 0 --epoch_save 1 --grad_cp 0 --precision fp32
--train_stage 1 --epoch_count 1 --micro_bsz 1 --lr_init 1e-5 --adam_eps 1e-8 --weight_decay 0"""
STAGE_3 = """
--load_model 0 --train_stage 3 --epoch_count 999999 --micro_bsz 2520 --lr_init 6e-4 --adam_eps 1e-18
--weight_decay 0.001 --kernel @rwkv3 --head_chunk 0 --ds_bucket_mb 2 --enable_progress_bar True"""
MORE = (
    STAGE_3 + " --random_seed 7 --dim_att 0 --dim_ffn 48 --grad_clip 0.5 --load_partial 0 --accumulate_grad_batches 2"
)
# The defaults of RWKV-v5/train.py, for the flags that only it has.
V5 = """
--train_type "" --dropout 0 --my_pile_stage 0 --head_size_a 64 --my_pile_edecay 0 --my_pile_version 1 --my_pile_shift -1
--my_random_steps 0 --my_qa_mask 0 --my_exit 99999999 --my_sample_len 0 --weight_decay_final -1 --layerwise_lr 1
--head_size_divisor 8 --tiny_att_dim 0 --tiny_att_layer -999 --my_pos_emb 0 --my_att_shift 1 --my_ffn_shift 1"""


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


def test_the_defaults_of_rwkv_v5s_script_give_the_same_model():
    usual, pasted = (fit("--my_testing=x052", "--n_embd=64", "--dry_run", *more).out for more in ([], shlex.split(V5)))
    assert re.findall("Parameters .*", pasted)[0] in usual
    assert "--my_pile_edecay" in pasted.partition("Not used")[2]


def test_every_flag_reaches_its_setting():
    typed = {word[2:] for word in shlex.split(PASTED + TODAY + MORE + V5) if word.startswith("--")}
    assert typed == {*RWKV_LM_FLAGS, "epoch_begin"}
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


def today(flags="", *more, config="rwkv7-lm.yaml", status=0):
    np.save("tokens.npy", np.arange(100_100, dtype=np.uint16) % 31)
    quick = ["--trainer.log_every_n_steps=1", "--loss_plot=null"]
    return cli("fit", "--config", config, *shlex.split(TODAY + " " + flags), *quick, *more, status=status)


def test_todays_flags_reach_their_settings_after_either_recipe():
    found = yaml.safe_load(cli("fit", "--config=rwkv7-lm.yaml", "--print_config").out)["model"]["init_args"]
    assert [found[key] for key in ("version", "adam_eps", "weight_decay")] == [7, 1e-18, 0]
    more = ["--train_stage=0", "--load_model=", "--my_testing=x052", "--print_config"]
    found = yaml.safe_load(today(MORE, *more, config="rwkv-lm.yaml").out)
    model = {"version": 5, "n_ffn": 48, "head_size": 8, "weight_decay": 0.001}
    assert model.items() <= found["model"]["init_args"].items()
    trainer = {"gradient_clip_val": 0.5, "accumulate_grad_batches": 2, "max_epochs": None, "enable_progress_bar": True}
    assert trainer.items() <= found["trainer"].items()
    assert (found["seed_everything"], found["max_tokens"], found["data"]["magic_prime"]) == (7, 100800, 50021)


@pytest.mark.parametrize(
    "flags, words",
    [
        ("--dim_att 32", "--dim_att is 32"),
        ("--my_testing x080", "x070"),
        ("--micro_bsz 11", "40,320"),
        ("--train_stage 3", "Run --train_stage 1 first"),
    ],
)
def test_what_cannot_have_its_meaning_is_refused(flags, words, tmp_path):
    assert words in today(flags, status=2).err
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_the_prepare_and_run_scripts_work_in_turn(tmp_path):
    out = tmp_path / "out"
    today()
    assert [path.name for path in out.glob("*.pth")] == ["rwkv-init.pth"]
    initial = (out / "rwkv-init.pth").read_bytes()

    result = today(STAGE_3, "--trainer.max_steps=17")
    assert "rwkv-init.pth" in result.out
    assert result.out.count("--head_chunk") == 1
    assert "16 steps an epoch" in result.out
    assert "Resuming" in today(STAGE_3).out
    cosine = [6e-5 + 5.4e-4 * (1 + math.cos(math.pi * step / 17)) / 2 for step in range(18)]
    assert column(out, "lr")[2:] == pytest.approx(cosine)
    assert column(out, "tokens")[-1] == 100800
    final = load(out / "rwkv-final.pth")
    assert final.settings["version"] == 7
    torch.testing.assert_close(final.state_dict(), load(out).state_dict(), atol=0, rtol=0)
    assert (out / "rwkv-init.pth").read_bytes() == initial
    assert "is complete" in today(STAGE_3).out

    theirs = tmp_path / "theirs"  # As RWKV-LM leaves a folder.
    theirs.mkdir()
    for name in ("rwkv-init.pth", "rwkv-0.pth"):
        shutil.copy(out / name, theirs)
    assert "theirs/rwkv-0.pth" in today(STAGE_3, "--proj_dir=theirs").out
    assert column(theirs, "step") == [17, 18, 19, 20]
    assert column(theirs, "lr") == column(out, "lr")[16:]
    assert column(theirs, "train/loss")[0] == pytest.approx(column(out, "train/loss")[16], rel=1e-6)
    assert (theirs / "rwkv-final.pth").is_file()


@pytest.mark.slow
def test_load_partial_keeps_the_initial_values_of_what_the_file_lacks(tmp_path):
    today("--proj_dir small --random_seed 1")
    today("--proj_dir fresh --n_layer 3")
    grown = "--proj_dir grown --n_layer 3 --load_model small/rwkv-init.pth"
    assert "n_layer 2, not 3" in today(grown, status=2).err
    today(grown, "--load_partial=1")
    small, fresh, found = (torch.load(f"{name}/rwkv-init.pth") for name in ("small", "fresh", "grown"))
    torch.testing.assert_close(found, fresh | small, atol=0, rtol=0)
    assert not torch.equal(small["emb.weight"], fresh["emb.weight"])


def printed_settings(*flags):
    return yaml.safe_load(cli("fit", "--config=rwkv-lm.yaml", "--my_testing=x060", *flags, "--print_config").out)


def test_the_flags_of_rwkv_v5_work():
    model = printed_settings("--head_size_a=32", "--dropout=0.05", "--train_type=states")["model"]["init_args"]
    assert (model["head_size"], model["dropout"], model["state_tuning"]) == (32, 0.05, True)
    assert printed_settings("--train_type=", "--my_pile_edecay=0", "--weight_decay_final=-1.0") == printed_settings()


def test_its_first_stage_writes_the_initial_weights(tmp_path):
    corpus = write_corpus(tmp_path / "words.txt")
    cli(*fit_args(corpus, "--my_pile_stage=1", "--proj_dir", tmp_path / "out", config="rwkv5.yaml"))
    assert [path.name for path in (tmp_path / "out").glob("*.pth")] == ["rwkv-init.pth"]


@pytest.mark.parametrize(
    ("flag", "advice"),
    [("my_pile_edecay=5", "--lr.decay wsd"), ("train_type=lora", "lora.yaml"), ("tiny_att_dim=64", "no such variant")],
)
def test_what_they_cannot_do_is_refused_with_advice(flag, advice):
    assert advice in cli("fit", "--config=rwkv-lm.yaml", f"--{flag}", "--print_config", status=2).err
