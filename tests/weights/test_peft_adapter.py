"""peft's folders, against peft itself."""

import json
import shutil

import pytest
import torch

from lm_modules import HuggingFaceLM, load
from lm_modules.errors import UserError
from lm_modules.weights.loading import open_weights
from tests.harness import cli
from tests.weights import tiny
from tests.weights.tuning import base_folder, export, in_peft, peft_folder, trained


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "changes", "settings"),
    [
        ("llama", {}, {"lora_targets": ["q_proj", "down"], "lora_dropout": 0.1}),
        ("llama", {}, {"added_tokens": ["<new>"]}),
        ("qwen2", {"tie_word_embeddings": True}, {"added_tokens": ["<new>"]}),
        ("gpt2", {}, {"lora_targets": ["attn.c_proj", "c_attn"]}),
        ("gpt2", {}, {"model_class": HuggingFaceLM}),
        ("rwkv", {"rescale_every": 0}, {}),
        ("gptj", {}, {}),
    ],
)
def test_peft_opens_our_adapter_on_the_original_model_and_so_do_we(tmp_path, kind, changes, settings):
    from peft import PeftModel

    original, base = base_folder(tmp_path, kind, **changes)
    model, out = trained(load(base, lora_rank=3, lora_alpha=5, **settings)), tmp_path / "adapter"
    checkpoint = tiny.save_checkpoint(model, tmp_path / "a.ckpt")
    cli("export", "--weights", checkpoint, "--format", "peft", "--out", out, "--base", base)
    assert not torch.allclose(tiny.logits(model)[..., : tiny.VOCAB], tiny.logits(original), atol=0.01)

    tokens = torch.cat((tiny.TOKENS, torch.full((2, 1), model.vocab_size - 1)), 1)
    original.resize_token_embeddings(model.vocab_size, mean_resizing=False)
    tiny.assert_same_logits(PeftModel.from_pretrained(original, out), model, tokens)
    tiny.assert_same_logits(load(out), model, tokens)
    assert open_weights(out).fingerprint != open_weights(base).fingerprint


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("llama", {"use_rslora": True, "rank_pattern": {"up_proj": 5}, "alpha_pattern": {"1.self_attn.k_proj": 3}}),
        ("llama", {"target_modules": ["q_proj", "lm_head"], "modules_to_save": ["embed_tokens", "input_layernorm"]}),
        ("qwen2", {"bias": "lora_only"}),
        ("gpt2", {"fan_in_fan_out": True}),
    ],
)
def test_we_open_the_adapters_of_peft(tmp_path, kind, config):
    reference, folder = peft_folder(tmp_path, kind, **config)
    tiny.assert_same_logits(load(folder), reference)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2"])
@pytest.mark.parametrize(
    "config",
    [
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["EMBEDDING"]},
        {"modules_to_save": ["EMBEDDING"], "ensure_weight_tying": True},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["EMBEDDING"]},
        {"target_modules": ["EMBEDDING"], "modules_to_save": ["lm_head"]},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore")
def test_an_adapter_on_one_side_of_a_tied_matrix(tmp_path, kind, config):
    config = json.loads(json.dumps(config).replace("EMBEDDING", "wte" if kind == "gpt2" else "embed_tokens"))
    reference, folder = peft_folder(tmp_path, kind, {"tie_word_embeddings": True}, **config)
    tiny.assert_same_logits(load(folder), reference.eval())

    second = trained(load(folder, lora_rank=2))
    export(tiny.save_checkpoint(second, tmp_path / "a.ckpt"), "peft", tmp_path / "both")
    tiny.assert_same_logits(in_peft(tmp_path / "base", tmp_path / "both"), second)


def test_an_adapter_on_an_embedding_that_is_not_tied(tmp_path):
    reference, folder = peft_folder(tmp_path, "llama", target_modules=["embed_tokens", "q_proj"], lora_alpha=3)
    tiny.assert_same_logits(load(folder), reference)


def test_an_adapter_goes_on_the_model_in_its_own_folder(tmp_path):
    reference, folder = peft_folder(tmp_path)
    shutil.copy(tmp_path / "base/config.json", folder)  # As some trainers do. The base is still the one that it names.
    tiny.assert_same_logits(load(folder), reference)
    shutil.copytree(folder, tmp_path / "base", dirs_exist_ok=True)
    tiny.assert_same_logits(load(tmp_path / "base"), reference)
    tiny.assert_same_logits(load((tmp_path / "base").rename(tmp_path / "moved")), reference)


@pytest.mark.parametrize("config", [{}, {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj"]}])
def test_we_open_the_adapters_of_peft_on_experts(tmp_path, config):
    reference, folder = peft_folder(tmp_path, "mixtral", **config)
    tiny.assert_same_logits(load(folder), reference)


def test_a_variant_of_lora_is_refused(tmp_path):
    with pytest.raises(UserError, match="use_dora = True"):
        load(peft_folder(tmp_path, use_dora=True)[1])


def test_a_base_that_is_wrong_or_gone(tmp_path):
    folder = peft_folder(tmp_path)[1]
    tiny.theirs("llama", intermediate_size=8).save_pretrained(tmp_path / "other")
    config = json.loads((folder / "adapter_config.json").read_text())
    for change, message in [
        ({"base_model_name_or_path": str(tmp_path / "other")}, r"does not fit .*other: its .*mlp.* the model has"),
        ({"base_model_name_or_path": str(tmp_path / "gone")}, "base model that .* names does not open.*gone"),
        ({"base_model_name_or_path": str(folder)}, "names itself"),
        ({"base_model_name_or_path": None}, "Set base_model_name_or_path"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights = 'pissa'"),
        ({"lora_alpha": "8"}, "impossible lora_alpha"),
        ({"lora_alpha": float("nan")}, "impossible lora_alpha"),
    ]:
        (folder / "adapter_config.json").write_text(json.dumps(config | change))
        with pytest.raises(UserError, match=message):
            load(folder)


def test_merging_into_bfloat16_weights_loses_no_update(tmp_path):
    model = tiny.ours("llama", lora_rank=2, frozen_dtype="bfloat16")
    loaded = load(tiny.save_checkpoint(model, tmp_path / "a.ckpt"))
    tiny.assert_same_logits(loaded, model.float())


@pytest.mark.parametrize(("tied", "indices"), [(True, [3, 7]), (False, {"embed_tokens": [3], "lm_head": [5, 7]})])
def test_we_open_the_trainable_tokens_of_peft(tmp_path, tied, indices):
    reference, folder = peft_folder(tmp_path, "llama", {"tie_word_embeddings": tied}, trainable_token_indices=indices)
    tiny.assert_same_logits(load(folder), reference)
