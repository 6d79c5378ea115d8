"""Which file a name stands for: in a folder, on the hub at a revision, or at a URL."""

import json
import os
import shutil
import socket
from pathlib import Path
from types import SimpleNamespace

import fsspec
import pytest
import torch
import yaml

from lm_modules import LLaMA, NanoGPT, load
from lm_modules.errors import UserError
from lm_modules.weights.hub import hub_name
from lm_modules.weights.loading import open_weights
from lm_modules.weights.resolve import resolve
from tests.commands.tiny import write_corpus
from tests.harness import cli
from tests.weights import tiny
from tests.weights.tiny import NEW_COMMIT, OLD_COMMIT


def test_names_on_the_hub():
    assert hub_name("owner/name") == ("owner/name", None)
    assert hub_name("owner/name/sub/a--b.pth@refs/pr/1") == ("owner/name", "refs/pr/1")
    assert not any(map(hub_name, ["name", "out/a.pth", "a/b/c", "/a/b", "a/../b.pth", "a/b/../c.pth", Path("a/b")]))


def test_a_pth_or_an_adapter_in_a_repository(repository):
    folder = repository(OLD_COMMIT, "README.md", "one.pth")
    assert resolve("owner/name") == folder / "one.pth"
    shutil.copy(folder / "one.pth", folder / "two.pth")
    assert resolve("owner/name/two.pth") == folder / "two.pth"
    with pytest.raises(UserError, match=r"several weights files. Name one, as in owner/name/\w+.pth"):
        resolve("owner/name")
    adapter = repository(NEW_COMMIT, "adapter_config.json", "adapter_model.safetensors")
    assert resolve("owner/name") == resolve(adapter / "adapter_model.safetensors") == adapter
    assert resolve(f"owner/name/one.pth@{OLD_COMMIT}") == folder / "one.pth"


@pytest.mark.slow
def test_a_run_keeps_its_revision_when_the_hub_moves_on(repository):
    command = ["fit", "--weights=owner/name", "--data.path", write_corpus(Path("words.txt")), "--data.tokenizer=byte"]
    command += ["--data.ctx_len=8", "--lr.init=0.01", "--loss_plot=null", "--trainer.accelerator=cpu"]
    tiny.theirs("gpt2", vocab_size=256).save_pretrained(repository(OLD_COMMIT))
    cli(*command, "--trainer.max_steps=1")
    tiny.noisy(tiny.theirs("gpt2", vocab_size=256)).save_pretrained(repository(NEW_COMMIT))
    resumed = cli(*command, "--trainer.max_steps=2").out
    [folder] = Path("runs").iterdir()
    assert "Resuming" in resumed and f"owner/name@{OLD_COMMIT}" in resumed
    assert yaml.safe_load((folder / "config.yaml").read_text())["weights"] == f"owner/name@{OLD_COMMIT}"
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


@pytest.mark.parametrize(
    "name", ["rwkv-5.pth", "out/rwkv-5.pth", "runs/typo", "./a/b", "a/b/c", "a/b--c", "gpt2", Path("a/b")]
)
def test_a_mistyped_path_never_reaches_the_network(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("a request was made"))
    with pytest.raises(UserError, match="no file or folder .* to take weights from"):
        load(name)


@pytest.mark.parametrize(("status", "message"), [(404, "has no such model"), (None, "cannot be reached")])
def test_a_hub_that_fails(tmp_path, monkeypatch, status, message):
    def fail(*_, **__):
        error = OSError()
        error.response = SimpleNamespace(status_code=status)
        raise error

    monkeypatch.setattr("huggingface_hub.HfApi.model_info", fail)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(UserError, match=f"no file or folder owner/name, and the Hugging Face hub {message}"):
        load("owner/name")

    cached = tmp_path / "models--owner--name"
    tiny.theirs("llama").save_pretrained(cached / "snapshots" / ("0" * 40))
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("0" * 40)
    assert type(load("owner/name")) is LLaMA


def test_a_run_folder_means_its_latest_valid_checkpoint(tmp_path):
    (tmp_path / "config.yaml").touch()
    names = {2: "step-2.ckpt", 10: "step-10.ckpt/weights.ckpt", 11: "step-11.ckpt"}
    paths = {n: tiny.save_checkpoint(tiny.ours("rwkv"), tmp_path / "checkpoints" / name) for n, name in names.items()}
    assert open_weights(tmp_path).path == paths[11]
    os.truncate(paths[11], 1000)
    with pytest.warns(UserWarning, match="step-11.ckpt is damaged"):
        weights = open_weights(tmp_path)
    assert (weights.path, weights.run_dir) == (paths[10], tmp_path)
    assert open_weights(paths[10].parent).path == paths[10]


def test_folders_without_clear_weights(tmp_path):
    with pytest.raises(UserError, match="holds no checkpoint"):
        load(tmp_path)
    for name in ("a.pth", "b.pth"):
        (tmp_path / name).touch()
    with pytest.raises(UserError, match="Name one"):
        load(tmp_path)
