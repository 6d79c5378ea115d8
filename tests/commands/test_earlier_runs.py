import json
import shutil
from unittest import mock

import numpy as np
import pytest
import torch

from lm_modules import load
from lm_modules.commands.config import DEFAULTS
from lm_modules.weights.loading import AS_EARLIER
from tests.harness import cli, read_rows
from tests.models.huggingface.families import tiny_model
from tests.weights import tiny
from tests.weights.tuning import peft_folder


@pytest.mark.slow
@pytest.mark.parametrize("folder", [(), ("--run_dir", "runs/named")])
def test_a_run_that_began_as_huggingfacelm_goes_on_as_that(tmp_path, monkeypatch, folder):
    monkeypatch.chdir(tmp_path)
    tiny.theirs("qwen2", vocab_size=256).save_pretrained("base")
    data = ("--data.path", "builtin", "--data.tokenizer", "byte", "--data.ctx_len", 8, "--data.val_tokens", 16)
    data += ("--loss_plot", "null")
    command = ("fit", "--config", "finetune.yaml", "--weights", "base", *data, "--trainer.log_every_n_steps", 1)
    cli(*command, *folder, "--trainer.max_steps", 1, "--model.class_path", "HuggingFaceLM")  # Version 0.1's choice.
    [record] = (tmp_path / "runs").glob("*/run.json")
    content = json.loads(record.read_text())
    del content["defaults"], content["identity"]["model.lora_tokens"]  # That version wrote neither.
    record.write_text(json.dumps(content))
    with pytest.warns(UserWarning, match="began as HuggingFaceLM"):
        cli(*command, *folder, "--trainer.max_steps", 2)
    (run,) = (tmp_path / "runs").iterdir()
    assert [row["step"] for row in read_rows(run, "train/loss")] == [1, 2]
    if not folder:
        assert "LLaMA" in cli(*command, "--seed_everything", 7, "--dry_run", "true").out


def fit(weights, steps, *flags):
    data = ("--data.path", "tokens.npy", "--data.ctx_len", 8, "--data.val_tokens", 16, "--loss_plot", "null")
    recipe = ("--config", "finetune.yaml", "--config", "lora.yaml", "--trainer.log_every_n_steps", 1)
    cli("fit", *recipe, "--weights", weights, *data, "--trainer.max_steps", steps, *flags)


@pytest.fixture
def runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("tokens.npy", np.arange(500) % 30)
    return tmp_path / "runs"


def assert_resumes_as_a_run_of_version_0_5(runs, weights):
    [record] = runs.glob("*/run.json")
    content = json.loads(record.read_text())
    content["identity"].pop("model.multimodal", None)
    record.write_text(json.dumps(content | {"defaults": 3}))
    for steps in 2, 3:
        fit(weights, steps)
    (run,) = runs.iterdir()
    assert [row["step"] for row in read_rows(run, "train/loss")] == [1, 2, 3]
    cli("export", "--weights", run, "--format", "peft", "--out", "exported")  # Both find the base by its fingerprint.
    tokens = torch.arange(8)[None]
    torch.testing.assert_close(load("exported")(tokens), load(run)(tokens), atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", ["qwen3_5", "gemma3", "qwen3_moe"])
def test_a_wrapped_run_keeps_its_class_and_its_adapters(runs, family):
    tiny_model(family).save_pretrained("base")
    with mock.patch.dict(DEFAULTS.model, multimodal=False, lora_targets=None):
        fit("base", 1)
    assert_resumes_as_a_run_of_version_0_5(runs, "base")


@pytest.mark.slow
def test_a_run_does_not_gain_the_adapter_that_lay_beside_its_model(runs, tmp_path):
    _, adapter = peft_folder(tmp_path)
    fit("base", 1)
    shutil.copytree(adapter, "base", dirs_exist_ok=True)
    assert_resumes_as_a_run_of_version_0_5(runs, "base")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_run_keeps_an_embedding_tied_that_its_adapter_would_untie(runs, tmp_path):
    _, adapter = peft_folder(tmp_path, "llama", {"tie_word_embeddings": True}, modules_to_save=["lm_head"])
    with mock.patch.dict(DEFAULTS.weights, {AS_EARLIER: True}):
        fit(adapter, 1)
    assert_resumes_as_a_run_of_version_0_5(runs, adapter)
    assert load(next(runs.iterdir())).config.tie_head and not load(adapter).config.tie_head
