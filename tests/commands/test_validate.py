"""`validate` and `test`, against the loss computed window by window."""

import json
import math

import pytest
import torch
import torch.nn.functional as F
import yaml

from lm_modules import load
from lm_modules.commands.command_line import read_config
from lm_modules.models.rwkv.state import load_state
from tests.commands.tiny import QUICK, fit_args, write_corpus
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


@pytest.mark.slow
def test_lists_and_named_sets_are_scored_from_any_folder_and_an_edit_is_noticed(tmp_path, monkeypatch, recwarn):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate("abcd"):
        write_corpus(tmp_path / f"{name}.txt", seed)
    cli(*fit_args("[a.txt, b.txt]", "--data.val_path={web: c.txt, code: d.txt}", "--run_dir=run", steps=1))
    logged = read_rows(tmp_path / "run", "val/loss")[-1]
    monkeypatch.chdir(tmp_path / "run")
    found = metrics("validate", "--weights", tmp_path / "run")
    for key in ("val/loss", "val/web/loss", "val/code/loss"):
        assert found[key] == pytest.approx(logged[key], abs=1e-6)
    assert not [warning for warning in recwarn if "has changed" in str(warning.message)]

    write_corpus(tmp_path / "c.txt", seed=9)
    with pytest.warns(UserWarning, match="The data has changed"):
        metrics("validate", "--weights", tmp_path / "run")


def test_a_list_of_paths_that_the_first_release_stored_as_a_string_is_a_list(tmp_path):
    (tmp_path / "config.yaml").write_text(yaml.safe_dump({"data": {"path": str(["a.txt", "b c.txt"])}}))
    assert read_config(str(tmp_path / "config.yaml")).settings["data"]["path"] == ["a.txt", "b c.txt"]


@pytest.mark.slow
def test_a_state_and_whole_documents_are_scored_as_the_model_reads_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    corpus = write_corpus(tmp_path / "words.txt")
    cli(*fit_args(corpus, "--run_dir=run", "--data.tokenizer=byte", "--lr.init=2e-2", config="rwkv7.yaml"))
    state = {"blocks.0.att.time_state": torch.randn(1, 32, 32, generator=torch.Generator().manual_seed(0))}
    torch.save(state, "state.pth")
    text = "a lazy fox over a quick dog " * 3
    (tmp_path / "other.txt").write_text(text)
    tokens, model = torch.tensor([list(text.encode())]), load("run")
    without = F.cross_entropy(model(tokens[:, :-1])[0], tokens[0, 1:]).item()
    load_state(model, state)
    losses = F.cross_entropy(model(tokens[:, :-1])[0], tokens[0, 1:], reduction="none")
    assert abs(losses.mean() - without) > 1e-3

    flags = ["--state=state.pth", "--whole_documents", "--position_plot=plots/positions.png"]
    found = metrics("test", "--weights=run", "--data.path=other.txt", *flags)
    assert found["test/loss"] == pytest.approx(losses.mean().item(), rel=1e-5)
    last = found["test/loss_by_position"][-1]
    assert (last["first"], last["loss"]) == (65, pytest.approx(losses[64:].mean().item(), rel=1e-5))
    assert (tmp_path / "plots" / "positions.png").read_bytes().startswith(b"\x89PNG")

    start = ["fit", "--config=finetune.yaml", "--weights=run", "--data.path", corpus, "--data.ctx_len=16", *QUICK]
    cli(*start, "--state=state.pth", "--lr.init=0", "--lr.final=0", "--trainer.max_steps=1", "--run_dir=tuned")
    torch.testing.assert_close(load("tuned").state_dict(), model.state_dict(), atol=0, rtol=0)
    assert "different run" in cli(*start, "--run_dir=tuned", status=2).err
