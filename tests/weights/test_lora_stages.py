"""An adapter holds every stage of LoRA, and knows its base model by its fingerprint."""

import json
import math
import shutil

import pytest
import torch

from lm_modules import Batch, HuggingFaceLM, load
from tests.harness import read_rows
from tests.weights import tiny
from tests.weights.tuning import (
    TOKENS,
    adapter_config,
    chat_model,
    export,
    in_peft,
    peft_folder,
    trained,
    tune,
    write_records,
)

pytestmark = pytest.mark.slow

DPO = ("lora.yaml", "dpo.yaml")


def forget_stages(run):
    """Make a run's checkpoints those of a release that recorded no base."""
    for path in run.glob("checkpoints/*.ckpt"):
        torch.save({key: x for key, x in torch.load(path).items() if key != "lora_stages"}, path)


@pytest.fixture(scope="module")
def first_stage(tmp_path_factory):
    """A folder with a `base` that lacks its template's tokens, the LoRA run `sft` on it, and its `adapter`."""
    folder = tmp_path_factory.mktemp("stages")
    base = chat_model(folder / "base", untrained="twins")
    tune(base, write_records(folder)[0], folder / "sft", "--model.lora_targets=[query, up]")
    export(folder / "sft", "peft", folder / "adapter")
    return folder


@pytest.mark.parametrize("start", ["sft", "adapter"])
def test_dpo_after_a_fine_tune_exports_one_adapter(first_stage, tmp_path, start):
    other = ("--model.lora_rank=3", "--model.lora_alpha=5", "--model.lora_targets=[query, down]")
    run, out = tmp_path / "dpo", tmp_path / "adapter"
    tune(first_stage / start, first_stage / "pairs.jsonl", run, *other, "--trainer.log_every_n_steps=1", overlays=DPO)
    losses = [row["train/loss"] for row in read_rows(run, "train/loss")]
    assert losses[0] == pytest.approx(math.log(2), abs=1e-5) and losses[1] < 0.69  # The reference is the first stage.
    export(run, "peft", out)
    tiny.assert_same_logits(in_peft(first_stage / "base", out), load(run), TOKENS)
    tiny.assert_same_logits(load(out), load(run), TOKENS)
    assert adapter_config(out)["r"] == 11

    export(first_stage / "sft", "hf", tmp_path / "merged")
    export(run, "peft", tmp_path / "last", "--base", tmp_path / "merged")
    tiny.assert_same_logits(in_peft(tmp_path / "merged", tmp_path / "last"), load(run), TOKENS)


def test_the_reference_of_dpo_lacks_the_rows_that_dpo_trains():
    model = tiny.ours("llama", lora_rank=2, lora_tokens=[1, 2], objective="dpo")
    frozen = {name.replace(".base_layer", ""): x for name, x in model.network.state_dict().items()}
    plain = tiny.ours("llama")
    plain.network.load_state_dict({name: frozen[name] for name in plain.network.state_dict()})
    inputs, targets = tiny.TOKENS[:, :-1], tiny.TOKENS[:, 1:]
    reference = model.objective.reference_log_probs(model, Batch(inputs, targets))
    torch.testing.assert_close(reference, plain.log_probs(inputs, targets))


def test_an_earlier_stage_may_go_on_or_be_deleted(first_stage, tmp_path):
    chats, sft, second = first_stage / "chats.jsonl", tmp_path / "sft", tmp_path / "second"
    tune(first_stage / "base", chats, sft, steps=1)
    tune(sft, chats, second, steps=1)
    shutil.rmtree(sft)
    export(second, "peft", tmp_path / "adapter")
    tiny.assert_same_logits(in_peft(first_stage / "base", tmp_path / "adapter"), load(second), TOKENS)


def test_runs_that_recorded_no_base_export_every_stage(first_stage, tmp_path):
    sft, second = shutil.copytree(first_stage / "sft", tmp_path / "sft"), tmp_path / "second"
    forget_stages(sft)
    tune(sft, first_stage / "chats.jsonl", second, steps=1)
    forget_stages(second)
    (tmp_path / "moved").mkdir()
    sft, second = (run.rename(tmp_path / "moved" / run.name) for run in (sft, second))
    export(second, "peft", tmp_path / "adapter")
    tiny.assert_same_logits(in_peft(first_stage / "base", tmp_path / "adapter"), load(second), TOKENS)

    shutil.rmtree(sft)
    with pytest.warns(UserWarning, match="is not there to be checked"):
        export(second, "peft", tmp_path / "unchecked")


@pytest.mark.parametrize(
    ("kind", "config", "settings"),
    [
        ("llama", {"use_rslora": True, "rank_pattern": {"up_proj": 5}, "alpha_pattern": {"k_proj": 3}}, {}),
        ("llama", {"target_modules": ["lm_head"], "modules_to_save": ["input_layernorm"]}, {"lora_tokens": [4]}),
        ("qwen2", {"bias": "lora_only"}, {"added_tokens": ["<new>"]}),
        ("gpt2", {"fan_in_fan_out": True}, {"model_class": HuggingFaceLM, "lora_tokens": [4]}),
    ],
)
def test_two_more_stages_on_an_adapter_of_peft(tmp_path, kind, config, settings):
    source, model_class = peft_folder(tmp_path, kind, **config)[1], settings.get("model_class")
    second = tiny.save_checkpoint(trained(load(source, lora_rank=3, lora_alpha=7, **settings)), tmp_path / "2.ckpt")
    model = trained(load(second, model_class, lora_rank=1, lora_tokens=[6]))
    export(tiny.save_checkpoint(model, tmp_path / "3.ckpt"), "peft", tmp_path / "all")

    from peft import PeftModel

    original = tiny.theirs(kind)
    original.resize_token_embeddings(model.vocab_size, mean_resizing=False)
    tiny.assert_same_logits(PeftModel.from_pretrained(original, tmp_path / "all"), model)
    tiny.assert_same_logits(load(tmp_path / "all"), model)


def test_a_base_that_was_trained_on_is_found_or_its_change_is_named(first_stage, tmp_path):
    chats, sft, run = first_stage / "chats.jsonl", tmp_path / "sft", tmp_path / "run"
    tune(first_stage / "base", chats, sft, overlays=(), steps=1)
    tune(sft, chats, run, steps=1)
    export(run, "peft", tmp_path / "before")
    tune(first_stage / "base", chats, sft, overlays=(), steps=2)

    with pytest.warns(UserWarning, match="sft has changed.*step-1.ckpt"):
        export(run, "peft", tmp_path / "after")
    tiny.assert_same_logits(load(tmp_path / "after"), load(run), TOKENS)
    with pytest.warns(UserWarning, match="sft has changed.*step-1.ckpt"):
        tiny.assert_same_logits(load(tmp_path / "before"), load(run), TOKENS)

    (sft / "checkpoints/step-1.ckpt").unlink()
    assert "was at step 1 and is at step 2" in export(run, "peft", tmp_path / "never", status=2).err
    with pytest.raises(ValueError, match="was at step 1 and is at step 2"):
        load(tmp_path / "before")
    with pytest.warns(UserWarning, match="is not the model that the adapter was trained on"):
        export(run, "peft", tmp_path / "named", "--base", sft)


def test_an_adapter_refuses_other_weights_in_the_place_of_its_base_until_it_names_them(first_stage, tmp_path):
    base = chat_model(tmp_path / "base", hidden_size=16)
    tune(base, first_stage / "chats.jsonl", tmp_path / "run", steps=1)
    export(tmp_path / "run", "peft", tmp_path / "adapter")
    chat_model(base, hidden_size=16, initializer_range=0.5)
    with pytest.raises(ValueError, match="has changed since the adapter was trained"):
        load(tmp_path / "adapter")
    config = adapter_config(tmp_path / "adapter") | {"base_model_name_or_path": str(base)}
    (tmp_path / "adapter/adapter_config.json").write_text(json.dumps(config))
    assert torch.equal(load(tmp_path / "adapter").network.head.weight, load(base).network.head.weight)
