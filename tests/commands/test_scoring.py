"""`validate` and `test`, against the loss computed window by window."""

import json
import math

import pytest
import torch
import torch.nn.functional as F

from lm_modules import load
from tests.commands.tiny import fit_args, write_corpus
from tests.harness import cli, read_rows


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scoring")
    flags = ["--run_dir", folder / "run", "--data.test_fraction=0.1", "--data.tokenizer=byte"]
    cli(*fit_args(write_corpus(folder / "words.txt"), *flags, config="rwkv.yaml"))
    return folder / "run"


def metrics(*args):
    return json.loads(cli(*args, "--trainer.accelerator=cpu").out.splitlines()[-1])


def test_without_a_path_it_scores_the_runs_own_splits(run):
    logged = read_rows(run, "val/loss")[-1]["val/loss"]
    assert metrics("validate", "--weights", run)["val/loss"] == pytest.approx(logged, abs=1e-6)
    assert metrics("validate", "--config", run / "config.yaml")["val/loss"] == pytest.approx(logged, abs=1e-6)
    assert metrics("validate", "--weights", run / "rwkv-1.pth")["val/loss"] == pytest.approx(logged, abs=1e-6)
    assert abs(metrics("test", "--weights", run)["test/loss"] - logged) > 1e-4


@pytest.mark.parametrize("command, split", [("validate", "val"), ("test", "test")])
def test_every_token_of_another_corpus_is_scored_once(run, tmp_path, monkeypatch, command, split):
    monkeypatch.chdir(tmp_path)
    text = "a lazy föx über a quick dog, " * 7
    (tmp_path / "other.txt").write_text(text, encoding="utf-8")
    tokens, model, total = torch.tensor(list(text.encode())), load(run), 0.0
    for start in range(0, len(tokens) - 1, 16):
        window = tokens[start : start + 17]
        total += F.cross_entropy(model(window[None, :-1])[0], window[1:], reduction="sum").item()
    loss = total / (len(tokens) - 1)

    found = metrics(command, "--weights", run, "--data.path=other.txt")
    assert found[f"{split}/loss"] == pytest.approx(loss, rel=1e-5)
    assert found[f"{split}/ppl"] == pytest.approx(math.exp(loss), rel=1e-4)
    assert found[f"{split}/bpb"] == pytest.approx(loss / math.log(2), rel=1e-5)
    assert [path.name for path in tmp_path.iterdir()] == ["other.txt"]


def test_what_is_missing_is_asked_for(run, tmp_path):
    assert "Give --weights" in cli("validate", "--data.path=builtin", status=2).err
    (tmp_path / "alone.pth").write_bytes((run / "rwkv-1.pth").read_bytes())
    assert "Give --data.path" in cli("validate", "--weights", tmp_path / "alone.pth", status=2).err
