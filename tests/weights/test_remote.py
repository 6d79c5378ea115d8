"""Weights from the hub, at a revision, and from URLs."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import fsspec
import pytest
import torch
import yaml

from lm_modules import NanoGPT, load
from lm_modules.errors import UserError
from lm_modules.weights.hub import hub_name
from lm_modules.weights.resolve import resolve
from tests.commands.tiny import write_corpus
from tests.harness import cli

from . import tiny

OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """A function that publishes a commit of owner/name, into the hub's cache, and returns its folder."""
    root = tmp_path / "hub/models--owner--name"
    (root / "refs").mkdir(parents=True)

    def model_info(_, name, revision=None, timeout=None):
        folder = root / "snapshots" / (revision if revision in (OLD, NEW) else (root / "refs/main").read_text())
        names = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
        return SimpleNamespace(sha=folder.name, siblings=[SimpleNamespace(rfilename=name) for name in names])

    def publish(commit, *names):
        (root / "refs/main").write_text(commit)
        (folder := root / "snapshots" / commit).mkdir(parents=True)
        for name in names:
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).touch()
        return folder

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.HfApi.model_info", model_info)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    return publish


def test_names_on_the_hub():
    assert hub_name("owner/name") == ("owner/name", None)
    assert hub_name("owner/name/sub/a--b.pth@refs/pr/1") == ("owner/name", "refs/pr/1")
    assert not any(map(hub_name, ["name", "out/a.pth", "a/b/c", "/a/b", "a/../b.pth", "a/b/../c.pth", Path("a/b")]))


def test_a_pth_or_an_adapter_in_a_repository(repository):
    folder = repository(OLD, "README.md", "one.pth")
    assert resolve("owner/name") == folder / "one.pth"
    shutil.copy(folder / "one.pth", folder / "two.pth")
    assert resolve("owner/name/two.pth") == folder / "two.pth"
    with pytest.raises(UserError, match=r"several weights files. Name one, as in owner/name/\w+.pth"):
        resolve("owner/name")
    adapter = repository(NEW, "adapter_config.json", "adapter_model.safetensors")
    assert resolve("owner/name") == resolve(adapter / "adapter_model.safetensors") == adapter
    assert resolve(f"owner/name/one.pth@{OLD}") == folder / "one.pth"


@pytest.mark.slow
def test_a_run_keeps_its_revision_when_the_hub_moves_on(repository):
    command = ["fit", "--weights=owner/name", "--data.path", write_corpus(Path("words.txt")), "--data.tokenizer=byte"]
    command += ["--data.ctx_len=8", "--lr.init=0.01", "--loss_plot=null", "--trainer.accelerator=cpu"]
    tiny.theirs("gpt2", vocab_size=256).save_pretrained(repository(OLD))
    cli(*command, "--trainer.max_steps=1")
    tiny.noisy(tiny.theirs("gpt2", vocab_size=256)).save_pretrained(repository(NEW))
    resumed = cli(*command, "--trainer.max_steps=2").out
    [folder] = Path("runs").iterdir()
    assert "Resuming" in resumed and f"owner/name@{OLD}" in resumed
    assert yaml.safe_load((folder / "config.yaml").read_text())["weights"] == f"owner/name@{OLD}"
    assert str(folder) not in cli(*command, "--weights=owner/name@main", "--trainer.max_steps=1", "--dry_run").out


def test_a_file_at_a_url_is_fetched_with_its_record_and_again_when_it_changes(tmp_path):
    store = fsspec.filesystem("memory")
    for width in (8, 16):
        model = NanoGPT(vocab_size=9, ctx_len=4, n_layer=1, n_head=2, n_embd=width)
        torch.save(model.plain_weights(model.state_dict()), tmp_path / "m-3.pth")
        (tmp_path / "m.json").write_text(json.dumps(model.record()))
        store.put(f"{tmp_path}/", "models", recursive=True)
        for url in ("memory://models/m-3.pth", "memory://models"):
            torch.testing.assert_close(load(url).state_dict(), model.state_dict())
    store.rm("models", recursive=True)
    with pytest.raises(UserError, match="no file or folder memory://models/m-3.pth"):
        load("memory://models/m-3.pth")


@pytest.mark.slow
def test_a_transformers_folder_at_a_url(tmp_path):
    tiny.theirs("gpt2").save_pretrained(tmp_path)
    torch.testing.assert_close(load(tmp_path.as_uri()).state_dict(), load(tmp_path).state_dict())
