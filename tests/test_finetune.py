"""Pretrained weights in, `fit`, and weights out, through the command line."""

import json
import math

import pytest
import torch

from lm_modules import load
from lm_modules.data.tokenizers import from_record
from tests.harness import cli, read_rows
from tests.weights import tiny

CPU = ("--trainer.accelerator", "cpu", "--trainer.devices", 1)
NO_PLOT = ("--loss_plot", "null")
LORA = ("--config", "lora.yaml")
ANSWERS = {"same": (0, "entailment"), "other": (1, "neutral"), "not": (2, "contradiction")}


def pretrained(kind, folder, words):
    """A tiny transformers folder whose tokenizer has an id for each of these words."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.train_from_iterator([words], trainers.BpeTrainer(special_tokens=["<end>"], show_progress=False))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>")
    tokenizer.save_pretrained(folder)
    tiny.theirs(kind, vocab_size=len(tokenizer) + 3, eos_token_id=0).save_pretrained(folder)
    return folder


def metrics(*args):
    return json.loads(cli("validate", *args, *CPU).out.splitlines()[-1])


def check_fine_tuning(weights, text, held_out, folder, overlay, *flags):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    run, out = folder / "run", folder / "exported"
    shape = ("--data.ctx_len", 32, "--data.micro_bsz", 4)
    before = metrics("--weights", weights, "--data.path", held_out, *shape)["val/loss"]
    data = ("--data.path", text, "--data.val_path", held_out, *shape)
    settings = (*data, "--run_dir", run, *CPU, *NO_PLOT, *flags)
    cli("fit", "--config", "finetune.yaml", *overlay, "--weights", weights, *settings)
    after = read_rows(run, "val/loss")[-1]["val/loss"]
    assert after < before - 0.05

    cli("export", "--weights", run, "--format", "hf", "--out", out)
    assert metrics("--weights", out, "--data.path", held_out, *shape)["val/loss"] == pytest.approx(after, abs=1e-4)
    sample, model = held_out.read_text()[:60], load(run)
    tokens = AutoTokenizer.from_pretrained(out)(sample, return_tensors="pt").input_ids
    assert tokens[0].tolist() == AutoTokenizer.from_pretrained(weights)(sample).input_ids
    assert tokens[0].tolist() == from_record(model.tokenizer_record).encode(sample)
    assert torch.equal(model.network.head.weight, load(weights).network.head.weight) == bool(overlay)
    # In float32, rounding alone puts transformers' logits for SmolLM2 1e-4 from their own value in float64.
    tiny.assert_same_logits(AutoModelForCausalLM.from_pretrained(out).double(), model.double(), tokens)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "overlay"), [("llama", ()), ("gpt2", LORA), ("rwkv", LORA), ("gptj", LORA)])
def test_fine_tuning_lowers_the_loss_and_exports(tmp_path, kind, overlay):
    line = "the quick brown fox jumps over the lazy dog\n"
    (tmp_path / "train.txt").write_text(line * 60)
    (tmp_path / "val.txt").write_text(line * 8)
    weights = pretrained(kind, tmp_path / "pretrained", line)
    flags = ("--trainer.max_steps", 6, "--lr.init", 1e-2)
    check_fine_tuning(weights, tmp_path / "train.txt", tmp_path / "val.txt", tmp_path, overlay, *flags)


@pytest.mark.slow
def test_the_mnli_recipe_teaches_a_tiny_gptj_its_answers(tmp_path):
    rows = [
        {"premise": f"a {animal}", "hypothesis": word, "label": label, "idx": 0}
        for animal in ("cat", "dog", "hen")
        for word, (label, _) in ANSWERS.items()
    ]
    data, run = tmp_path / "mnli.jsonl", tmp_path / "run"
    data.write_text("".join(json.dumps(row) + "\n" for row in [*rows, rows[0] | {"label": -1}]))
    (tmp_path / "val.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows[:6]))
    words = "Premise: a cat dog hen\nHypothesis: same other not\nAnswer: entailment neutral contradiction"
    weights = pretrained("gptj", tmp_path / "gptj", words)
    flags = {
        "weights": weights,
        "run_dir": run,
        "data.path": data,
        "data.val_path": tmp_path / "val.jsonl",
        "data.ctx_len": 32,
        "lr.init": 1e-2,
        "lr.warmup_steps": 19,
        "checkpoint.every_n_steps": 40,
        "trainer.max_steps": 80,
        "trainer.val_check_interval": 40,
    }
    cli("fit", "--config", "gptj-mnli.yaml", *CPU, *NO_PLOT, *(f"--{name}={value}" for name, value in flags.items()))

    assert read_rows(run, "lr")[0]["lr"] == pytest.approx(5e-3)
    assert {"step-40.ckpt", "step-80.ckpt"} <= {path.name for path in (run / "checkpoints").iterdir()}
    last = read_rows(run, "val/accuracy")[-1]
    assert (last["step"], last["val/accuracy"]) == (80, 1)
    assert last["val/loss"] < math.log(3) / 4  # Guessing the first of an answer's two tokens would cost twice this.
    for word, (_, answer) in ANSWERS.items():
        prompt = f"Premise: a dog\nHypothesis: {word}\nAnswer:"
        assert cli("generate", "--weights", run, "--prompt", prompt, "--temperature", 0).out == f"{prompt} {answer}"


@pytest.mark.slow
def test_smollm2_on_tiny_shakespeare(hub, shared, tmp_path, monkeypatch):
    """All of its weights. test_tuned_chat.py gives it adapters."""
    text = (shared / "data/tinyshakespeare.txt").read_text()
    (tmp_path / "train.txt").write_text(text[-30_000:-600])
    (tmp_path / "val.txt").write_text(text[-600:])
    weights = hub("HuggingFaceTB/SmolLM2-135M")
    monkeypatch.setattr("lm_modules.commands.fit._SHORT_SAMPLE_TOKENS", 2)
    flags = ["--trainer.max_steps", 3, "--lr.final", 5e-5, "--lr.init", 5e-5, "--validations", "null"]
    flags += ["--checkpoint", "null", "--epoch_checkpoint.final", "true"]  # A third of the bytes, with no optimiser.
    check_fine_tuning(weights, tmp_path / "train.txt", tmp_path / "val.txt", tmp_path, (), *flags)
