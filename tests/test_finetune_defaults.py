"""`finetune.yaml`, weights and a file, with no other flag."""

import json
import random
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from pytorch_lightning import Callback

from lm_modules import LLaMA, TokenData, load
from lm_modules.batch import IGNORE
from tests.conftest import ROOT
from tests.data.files import jsonl, write
from tests.data.templates import assistant, user
from tests.harness import cli, quiet_trainer, read_rows
from tests.weights import tiny

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    """Models for which every byte is a token. The last two run as HuggingFaceLM, and `mamba` cannot pack."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    folder = tmp_path_factory.mktemp("bases")
    pieces = ["<s>", "<turn>", "<over>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(pieces[:3])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="<over>")
    tokenizer.chat_template = tiny.TEMPLATE
    kinds = {"long": "llama", "short": "llama", "wrapped": "gpt_neox", "mamba": "mamba"}
    for name, kind in kinds.items():
        positions = 128 if name == "short" else 32_768
        sizes = {"vocab_size": len(pieces), "max_position_embeddings": positions, "num_hidden_layers": 1}
        tiny.theirs(kind, **sizes, eos_token_id=2).save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    return folder


@pytest.fixture(autouse=True)
def project(bases, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(bases, tmp_path / "project"))
    return tmp_path / "project"


def chats(lengths):
    """A file with a chat for each length. The template adds 22 tokens to it."""
    talks = [[user(f"{n}?".ljust(length - 6, "x")), assistant(f"No. {n % 7}.")] for n, length in enumerate(lengths)]
    return write(Path("chats.jsonl"), jsonl({"messages": talk} for talk in talks))


def varied(count, longest=300):
    return random.Random(0).choices(range(16, longest), [1 / size for size in range(16, longest)], k=count)


def fit(*flags, weights="long", path="chats.jsonl", status=0):
    recipe = ["--config=finetune.yaml", "--weights", weights, "--data.path", path]
    return cli("fit", *recipe, "--trainer.accelerator=cpu", "--loss_plot=null", *flags, status=status)


def planned(*flags, **settings):
    """The summary, with the steps, the passes and the context that it states."""
    out = fit("--dry_run", *flags, **settings).out
    steps, passes = re.search(r"([\d,]+) steps in all.*?([\d.,]+) passes", out).groups()
    context = re.search(r"data.ctx_len ([\d,]+)", out)
    return out, int(steps.replace(",", "")), float(passes), context and int(context[1].replace(",", ""))


def stored(run):
    return yaml.safe_load((run / "config.yaml").read_text())


class Rows(Callback):
    seen = []

    def on_train_batch_start(self, trainer, module, batch, index):
        Rows.seen += zip(batch.inputs, batch.targets, strict=True)


def test_a_small_file_gets_a_few_passes_ten_validations_and_a_closing_report(project):
    chats([20] * 46)
    out = fit("--config=lora.yaml", "--run_dir=run").out
    rows = read_rows(project / "run", "val/loss")
    assert [row["step"] for row in rows] == list(range(0, 41, 4))
    assert read_rows(project / "run", "passes")[-1]["passes"] < 5

    before = cli("validate", "--config=run/config.yaml", "--weights=run", "--trainer.accelerator=cpu").out
    assert json.loads(before.splitlines()[-1])["val/loss"] == pytest.approx(rows[-1]["val/loss"], abs=1e-5)
    untuned, data = load("long"), TokenData("chats.jsonl", tokenizer="long", seed=42)
    [scores] = quiet_trainer().validate(untuned, data, verbose=False)
    assert rows[0]["val/loss"] == pytest.approx(scores["val/loss"], abs=1e-5)
    assert rows[-1]["val/loss"] < rows[0]["val/loss"]
    assert f"Before tuning it was {rows[0]['val/loss']:.4f}" in out


def test_a_run_that_overfits_ends_with_its_best_step_also_after_a_resume(project):
    noise = random.Random(0)
    talks = [[user(f"{n}?"), assistant("".join(noise.choices("abcdefghijklmnop", k=12)))] for n in range(10)]
    write(Path("chats.jsonl"), jsonl({"messages": talk} for talk in talks))
    flags = ("--run_dir=run", "--lr.init=3e-2", "--lr.final=3e-2", "--trainer.val_check_interval=5")
    fit(*flags, "--trainer.max_steps=35")
    out = fit(*flags, "--trainer.max_steps=40").out
    first, *later = read_rows(project / "run", "val/loss")
    best = min(later, key=lambda row: row["val/loss"])
    assert best["step"] < 35
    report = (
        f"Before tuning it was {first['val/loss']:.4f}. The best was {best['val/loss']:.4f}, at step {best['step']}, "
        f"and the last {later[-1]['val/loss']:.4f}."
    )
    assert report in out
    assert torch.load(project / "run/checkpoints/best.ckpt", weights_only=True)["global_step"] == best["step"]


class Dying(Callback):
    def on_train_batch_start(self, *_):
        raise ZeroDivisionError


def test_a_run_that_died_in_its_first_update_logs_its_first_validation_once(project):
    chats([20] * 12)
    with pytest.raises(ZeroDivisionError):
        fit("--run_dir=run", "--trainer.max_steps=2", f"--trainer.callbacks+={__name__}.Dying")
    fit("--run_dir=run", "--trainer.max_steps=2")
    assert [row["step"] for row in read_rows(project / "run", "val/loss")] == [0, 1, 2]


@pytest.mark.parametrize("count", [6, 40, 400, 6000])
def test_the_length_suits_the_number_of_examples(count):
    chats(varied(count, 60))
    _, steps, passes, _ = planned()
    assert steps >= 40
    assert count < 40 or 3 <= passes < 5


def test_a_large_corpus_of_text_gets_a_bounded_run_that_the_summary_states():
    np.save("tokens.npy", np.random.default_rng(0).integers(0, 256, 12_000_000, np.uint8))
    out, steps, passes, context = planned(path="tokens.npy")
    assert steps * 4 * context == pytest.approx(20e6, rel=1e-3) and passes < 2
    assert "bounded at 20,000,000 tokens" in out


def test_a_short_text_gets_short_windows():
    write(Path("notes.txt"), "The tide turns at noon. " * 100)
    out, steps, passes, context = planned(path="notes.txt")
    assert (steps, context) == (51, 32) and "bounded" not in out and "packed" not in out


def test_a_mix_ends_when_its_most_repeated_corpus_has_had_its_passes():
    chats([20] * 400)
    write(Path("notes.txt"), "The tide turns at noon. " * 100_000)
    steps = planned("--data.mix=[1, 1]", path="[chats.jsonl, notes.txt]")[1]
    assert steps * 4 / 2 == 3 * 360


def test_every_example_is_trained_whole_and_one_giant_sets_no_context(project):
    chats([*varied(40), 400, 9000])
    Rows.seen = []
    out = fit("--run_dir=run", "--data.val_fraction=0", f"--trainer.callbacks+={__name__}.Rows").out
    assert stored(project / "run")["data"]["ctx_len"] == 448
    assert "1 example left out as too long for the context of 448" in out
    assert len({tuple(inputs[:12].tolist()) for inputs, _ in Rows.seen}) == 41
    for inputs, targets in Rows.seen:
        assert inputs[0] == 0 and targets[targets != IGNORE][-1] == 2


def test_a_few_examples_past_the_models_limit_are_left_out_and_more_stop_the_run(project):
    chats([30] * 44 + [200] * 2)
    assert "2 examples left out as too long" in planned(weights="short")[0]
    chats([30] * 30 + [200] * 16)
    error = fit(weights="short", status=2).err
    assert "16 of 46 records" in error and "the model's limit" in error and "data.overlong" in error
    assert not (project / "runs").exists()

    dropped = planned("--data.overlong=drop", "--data.ctx_len=128", weights="short")[0]
    with pytest.warns(UserWarning, match="16 of 46 examples are truncated"):
        truncated = planned("--data.overlong=truncate", "--data.ctx_len=128", weights="short")[0]
    assert "16 examples left out" in dropped and "16 truncated" in truncated
    assert dropped.splitlines()[-1] != truncated.splitlines()[-1]  # Each has a folder of its own.


def test_no_recipe_cuts_an_example_by_default():
    chats([100] * 20)
    assert "data.overlong" in cli("fit", "--config=llama.yaml", "--data.path=chats.jsonl", "--dry_run", status=2).err


@pytest.mark.parametrize("overlong", ["null", "truncate"])
@pytest.mark.filterwarnings("ignore:.*truncated")
def test_a_pair_whose_sides_differ_only_past_the_context_is_left_out(overlong):
    pairs = [{"prompt": f"{n}?", "chosen": " Yes.", "rejected": " No."} for n in range(12)]
    pairs.append({"prompt": "Well?", "chosen": " Hm." * 30 + " Yes.", "rejected": " Hm." * 30 + " No."})
    write(Path("pairs.jsonl"), jsonl(pairs))
    flags = ("--config=dpo.yaml", "--data.ctx_len=48", "--data.val_fraction=0", f"--data.overlong={overlong}")
    out = planned(*flags, path="pairs.jsonl")[0]
    assert "12 pairs for training" in out and "1 pair left out" in out


def test_dpo_with_adapters_has_a_learning_rate_that_suits_both():
    write(Path("pairs.jsonl"), jsonl({"prompt": f"{n}?", "chosen": " Yes.", "rejected": " No."} for n in range(12)))
    lora, dpo = "--config=lora.yaml", "--config=dpo.yaml"
    for flags, rate in (
        ([lora, dpo], "1e-05"),
        ([dpo, lora], "1e-05"),
        ([dpo], "1e-06"),
        ([lora, dpo, "--lr.init=1"], "1"),
    ):
        assert f"cosine from {rate} to" in planned(*flags, path="pairs.jsonl")[0]


def with_memory(monkeypatch, size):
    monkeypatch.setattr("lm_modules.strategies.memory.host_memory", lambda: size)


def test_the_context_stays_within_the_memory_and_a_run_keeps_it_on_another_machine(project, monkeypatch):
    chats([30] * 44 + [450] * 2)
    assert planned()[3] == 512
    with_memory(monkeypatch, 3e6)
    out, _, _, context = planned()
    assert context == 512 and "batch 2 × accumulation 2" in out
    with_memory(monkeypatch, 1.2e6)
    out, _, _, context = planned()
    assert context < 450 and "all that the memory holds" in out and "2 examples left out" in out
    fit("--trainer.max_steps=2")
    with_memory(monkeypatch, 1e10)
    [run] = (project / "runs").iterdir()
    assert "Resuming" in cli("fit", "--config", run / "config.yaml", "--trainer.max_steps=3").out
    assert "Resuming" in fit("--trainer.max_steps=4", "--data.micro_bsz=2").out
    assert stored(run)["data"]["ctx_len"] == context


def test_a_batch_that_is_split_for_the_memory_gives_the_same_updates(project, monkeypatch):
    chats(varied(20, 400))
    flags = ("--trainer.max_steps=3", "--trainer.log_every_n_steps=1", "--checkpoint=null", "--lr.init=1e-2")
    assert "batch 4 × accumulation 1" in fit(*flags, "--run_dir=whole").out
    with_memory(monkeypatch, 1.8e6)
    assert "batch 1 × accumulation 4" in fit(*flags, "--run_dir=split").out
    whole, split = ([row["train/loss"] for row in read_rows(project / run, "train/loss")] for run in ("whole", "split"))
    assert split == pytest.approx(whole, abs=1e-5)
    assert "data.micro_bsz of 4" in fit("--data.micro_bsz=4", status=2).err


def test_packing_is_on_where_it_saves_time_and_gives_the_same_loss(project):
    chats(varied(600))
    flags = ("--trainer.max_steps=1", "--checkpoint=null")
    assert "packed into" in fit(*flags, "--run_dir=packed").out
    assert "packed into" not in fit(*flags, "--run_dir=padded", "--data.pack=false").out
    packed, padded = (read_rows(project / run, "val/loss")[0]["val/loss"] for run in ("packed", "padded"))
    assert packed == pytest.approx(padded, abs=1e-5)


class Copying(LLaMA):
    def loss(self, batch):
        return self.network(batch.inputs.clone(), batch.targets)


def test_packing_is_off_where_it_cannot_help_or_would_change_the_loss():
    chats(varied(600))
    write(Path("notes.txt"), "The tide turns at noon. " * 100)
    assert "packed into" in planned(weights="wrapped")[0]
    assert "packed into" not in planned(weights="mamba")[0]
    assert "packed" not in planned(f"--model={__name__}.Copying")[0]
    assert "packed" not in planned(path="[chats.jsonl, notes.txt]")[0]
    chats([106] * 600)  # Each fills a row.
    assert "packed" not in planned()[0]
    chats(varied(40))  # Too few rows would be left.
    assert "packed" not in planned()[0]


def test_a_run_keeps_its_packing_and_its_length_when_its_batch_changes(project):
    chats(varied(600))
    first = fit("--trainer.callbacks+=Timer", "--trainer.callbacks.duration=00:00:00:00").out
    assert "packed into" in first
    [run] = (project / "runs").iterdir()
    again = planned("--trainer.accumulate_grad_batches=16")
    assert "packed into" in again[0] and run.name in again[0] and again[2] < 4


def test_a_run_is_scored_on_its_own_split_and_on_longer_chats(project):
    chats([20] * 46)
    fit("--run_dir=run", "--seed_everything=7", "--trainer.max_steps=1")
    logged = read_rows(project / "run", "val/loss")[-1]["val/loss"]
    for flags in ((), ("--config=finetune.yaml",)):
        out = cli("validate", *flags, "--weights=run", "--trainer.accelerator=cpu").out
        assert json.loads(out.splitlines()[-1])["val/loss"] == pytest.approx(logged, abs=1e-5)
    chats([20, 300, 300])
    assert "3 examples to score" in cli("validate", "--weights=run", "--data.path=chats.jsonl").out


def test_a_run_whose_base_has_changed_is_not_begun_again_in_silence(project):
    chats([20] * 12)
    fit("--run_dir=sft", "--trainer.max_steps=1", "--checkpoint.keep_last=1")
    fit("--config=lora.yaml", "--trainer.max_steps=1", weights="sft")
    [run] = (project / "runs").iterdir()
    fit("--run_dir=sft", "--trainer.max_steps=2", "--checkpoint.keep_last=1")
    error = fit("--config=lora.yaml", "--trainer.max_steps=2", weights="sft", status=2).err
    assert run.name in error and "sft" in error and "changed" in error
    assert list((project / "runs").iterdir()) == [run]

    start = re.search(r"--ckpt_path (\S+)", error)[1]
    fit("--config=lora.yaml", "--trainer.max_steps=2", "--run_dir=on", "--ckpt_path", start, weights="sft")
    assert torch.equal(load("on").network.head.weight, load(run).network.head.weight)
    assert not torch.equal(load("on").network.head.weight, load("sft").network.head.weight)


def test_the_summary_of_a_branch_names_its_checkpoint():
    write(Path("one.txt"), "The tide turns at noon. " * 20), write(Path("two.txt"), "The noon turns at tide. " * 20)
    small = ("fit", "--config=llama.yaml", "--model.n_layer=1", "--data.ctx_len=8", "--trainer.accelerator=cpu")
    cli(*small, "--data.path=one.txt", "--run_dir=trunk", "--trainer.max_steps=1", "--lr.warmup_steps=0")
    start = "trunk/checkpoints/step-1.ckpt"
    out = cli(*small, "--data.path=two.txt", "--run_dir=branch", "--ckpt_path", start, "--dry_run").out
    assert re.search(rf"Weights +{start}", out) and "fresh" not in out


def test_auto_works_in_a_trainer_of_ones_own(tmp_path):
    chats([*varied(900, 100), 200])
    data = TokenData("chats.jsonl", tokenizer="short", ctx_len="auto", pack="auto", micro_bsz=4)
    trainer = quiet_trainer(max_steps=1, limit_val_batches=0)
    with pytest.warns(UserWarning, match="1 example left out as too long for the context of 128"):
        trainer.fit(load("short"), data)
    assert next(iter(data.train_dataloader())).positions is not None
    trainer.save_checkpoint(tmp_path / "one.ckpt")

    again = TokenData("chats.jsonl", tokenizer="short", ctx_len="auto", pack="auto", micro_bsz=256)
    quiet_trainer(max_steps=1, limit_val_batches=0).fit(load("short"), again, ckpt_path=tmp_path / "one.ckpt")
    assert again.fingerprint == data.fingerprint


@pytest.mark.filterwarnings("ignore:.*truncated")
def test_a_released_checkpoint_keeps_its_split_in_a_trainer_of_ones_own():
    folder = ROOT / "tests/fixtures/format-1-finetune"
    [checkpoint] = folder.glob("runs/*/checkpoints/step-470.ckpt")
    data = TokenData(folder / "chats.jsonl", tokenizer=folder / "base", ctx_len=256, val_tokens=50_000)
    data.load_state_dict(torch.load(checkpoint, weights_only=True)["TokenData"])
    assert "28 examples for training, 4 for validation, 1 truncated" in data.describe()
    later = TokenData(folder / "chats.jsonl", tokenizer=folder / "base", ctx_len=256, val_tokens=50_000)
    later.load_state_dict(data.state_dict())
    assert later.describe() == data.describe()
