"""Configs past the limits, absurd numbers and unknown names."""

import pytest
import yaml

from tests.capped import refusal
from tests.harness import cli

from .tiny import fit_args, write_corpus


def doubling(first, levels):
    """Aliases that each stand for two of the one before."""
    lists = [f"&n{level} [*n{level - 1}, *n{level - 1}]" for level in range(1, levels)]
    return f"data: {{path: [&n0 {first}, {', '.join(lists)}]}}"


CONFIGS = {
    "an alias inside itself": ("lr: &self {init: [*self]}", "50 levels"),
    "many values": (doubling("a", 40), "100,000 values"),
    "many characters": (doubling("a" * 50_000, 15), "10,000,000 characters"),
    "deep": ("data: {path: " + "[" * 300 + "]" * 300 + "}", "50 levels"),
    "deep by aliases": (
        "data: {path: [&n0 a, " + ", ".join(f"&n{n + 1} [*n{n}]" for n in range(400)) + "]}",
        "50 levels",
    ),
}


@pytest.mark.parametrize("case", CONFIGS)
def test_a_config_past_a_limit(case, tmp_path):
    text, words = CONFIGS[case]
    (tmp_path / "a.yaml").write_text(text)
    message = refusal("fit", "--config=rwkv.yaml", "--config", tmp_path / "a.yaml", "--dry_run", seconds=3)
    assert "a.yaml, line 1: " in message and words in message


def test_a_value_that_is_left_out_is_the_default(tmp_path):
    (tmp_path / "a.yaml").write_text("data:\n  ctx_len:\n  workers: null\nseed_everything: null")
    out = cli("fit", "--config=rwkv.yaml", "--config", tmp_path / "a.yaml", "--dry_run").out
    assert "context 1,024" in out and "from seed 42" in out


@pytest.mark.parametrize("text", ["data: null", "data: 5", "trainer: null"])
def test_a_section_that_cannot_be_off_must_hold_settings(text, tmp_path):
    (tmp_path / "a.yaml").write_text(text)
    assert "must hold settings" in cli("fit", "--config=rwkv.yaml", "--config", tmp_path / "a.yaml", status=2).err


def test_a_misspelt_word_for_a_number_gets_the_words_that_there_are():
    assert "int or auto, not AUTO" in cli("fit", "--config=rwkv.yaml", "--data.ctx_len=AUTO", status=2).err


def test_a_corpus_given_as_the_config_is_not_read(tmp_path):
    with (tmp_path / "corpus.jsonl").open("wb") as file:
        file.truncate(2**31)
    assert "larger than 10,000,000 bytes" in refusal("fit", "--config", tmp_path / "corpus.jsonl", seconds=3)


def test_aliases_within_the_limits_work(tmp_path):
    (tmp_path / "a.yaml").write_text("checkpoint: &often {every_n_steps: &n 7}\ntrainer: {max_steps: *n}")
    settings = yaml.safe_load(cli("fit", "--config=rwkv.yaml", "--config", tmp_path / "a.yaml", "--print_config").out)
    assert settings["trainer"]["max_steps"] == settings["checkpoint"]["every_n_steps"] == 7


@pytest.mark.parametrize(
    "flag",
    [
        *("data.epoch_steps=1e30", "data.epoch_steps=1e18", "data.micro_bsz=1e18", "data.workers=1e9"),
        *(
            "model.n_embd=1e18",
            "lr.init=1e300",
            "max_passes=1e300",
            "trainer.gradient_clip_val=1e30",
            "epoch_begin=1e30",
        ),
        *("trainer.accumulate_grad_batches=1e9", "trainer.devices=" + "9" * 30, "magic_prime=" + "9" * 5000),
    ],
    ids=lambda flag: flag[:40],
)
def test_an_absurd_number_is_refused_by_name(flag, tmp_path):
    command = fit_args(write_corpus(tmp_path / "words.txt"), "--run_dir", tmp_path / "run", f"--{flag}")
    assert flag.partition("=")[0] in refusal(*command, seconds=5)
    assert not (tmp_path / "run").exists()


def test_an_absurd_number_in_another_command():
    assert "Lower top_k" in refusal("generate", "--weights=absent", f"--top_k={10**30}")


def test_numbers_at_their_limits_train(tmp_path):
    flags = ["--data.epoch_steps=1e12", f"--data.seed={2**64 - 1}", "--trainer.gradient_clip_val=1e18"]
    command = fit_args(write_corpus(tmp_path / "words.txt"), "--run_dir", tmp_path, *flags, config="nanogpt.yaml")
    assert "Finished at step 6" in cli(*command).out


@pytest.mark.parametrize("name", ["model.load_in_4bit", "use_flash_attention", "data.dataset_name", "push_to_hub"])
def test_no_hint_is_given_unless_it_is_near(name):
    assert cli("fit", "--config=rwkv.yaml", f"--{name}=1", status=2).err == (
        f"error: There is no setting {name}. --help all lists the settings.\n"
    )
