import json
import math
from functools import partial

import pytest
import torch

from lm_modules import LLaMA, load
from lm_modules.errors import UserError
from tests.harness import check_reference
from tests.weights import tiny


def test_matches_lit_llama(shared):
    folder = shared / "reference/lit-llama"
    model = load(folder / "weights.pth", betas=(0.9, 0.99), **json.loads((folder / "config.json").read_text()))
    check_reference(model, folder, partial(tiny.to_lit_llama, n_head=4))


@pytest.mark.parametrize(
    "changes",
    [
        {"num_key_value_heads": 4},
        {"num_key_value_heads": 1, "tie_word_embeddings": True, "rms_norm_eps": 1e-2},
        {"rope_parameters": {"rope_type": "llama3", "rope_theta": 30.0, **tiny.LLAMA3}},
    ],
    ids=["plain", "grouped-tied", "llama3"],
)
def test_matches_transformers(tmp_path, changes):
    reference = tiny.theirs("llama", **changes)
    reference.save_pretrained(tmp_path)
    model = load(tmp_path)
    assert type(model) is LLaMA
    tiny.assert_same_logits(model, reference)
    tiny.assert_same_gradients(model, reference, lambda grads: model.spec.converter.to_hf(model.settings, grads)[1])


@pytest.mark.parametrize("settings", [{}, {"n_kv_head": 4, "tie_head": True, "rope_scaling": tiny.LLAMA3}])
def test_continues_from_its_cache(settings):
    tiny.assert_continues(tiny.ours("llama", **settings))


@pytest.mark.parametrize(
    ("size", "parameters"),
    [("7B", 6_738_415_616), ("13B", 13_015_864_320), ("30B", 32_528_943_616), ("65B", 65_285_660_672)],
)
def test_published_sizes(size, parameters):
    with torch.device("meta"):
        model = LLaMA(size=size, vocab_size=32_000)
    assert sum(weight.numel() for weight in model.parameters()) == parameters


def test_initial_values():
    for name, weight in LLaMA(vocab_size=100, n_layer=3).network.state_dict().items():
        if "norm" in name:
            assert (weight == 1).all()
        else:
            assert weight.std().item() == pytest.approx(0.02 / math.sqrt(6), rel=0.03)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"size": "8B"}, "7B, 13B"),
        ({"n_layer": 0}, "n_layer must be at least 1"),
        ({"n_embd": 12}, "twice n_head"),
        ({"n_kv_head": 3}, "multiple of n_kv_head"),
        ({"rope_base": 0}, "rope_base must be above 0"),
        ({"dropout": 1.0}, "below 1"),
        ({"rope_scaling": {"factor": 2.0}}, "takes exactly"),
        ({"rope_scaling": tiny.LLAMA3 | {"low_freq_factor": 4.0}}, "below high_freq_factor"),
        ({"emb_lr_scale": 0}, "emb_lr_scale must be above 0"),
        ({"head_lr_scale": 2, "tie_head": True}, "must be equal"),
        ({"head_lr_scale": 2, "lora_rank": 2}, "head_lr_scale must be 1"),
    ],
)
def test_impossible_settings(settings, message):
    with pytest.raises(UserError, match=message):
        LLaMA(vocab_size=10, **settings)
