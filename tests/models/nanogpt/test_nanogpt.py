import json
import math

import pytest
import torch

from lm_modules import NanoGPT, load
from lm_modules.errors import UserError
from tests.harness import check_reference
from tests.weights import tiny


def test_matches_nanogpt(shared):
    folder = shared / "reference/nanogpt"
    model = load(folder / "weights.pth", betas=(0.9, 0.99), **json.loads((folder / "config.json").read_text()))
    check_reference(model, folder, tiny.to_nanogpt)


@pytest.mark.parametrize("activation", ["gelu", "gelu_new"])
def test_matches_transformers(tmp_path, activation):
    reference = tiny.theirs("gpt2", activation_function=activation)
    reference.save_pretrained(tmp_path)
    model = load(tmp_path)
    assert type(model) is NanoGPT
    assert model.settings["dropout"] == 0.1
    tiny.assert_same_logits(model, reference)
    tiny.assert_same_gradients(model, reference, lambda grads: model.spec.converter.to_hf(model.settings, grads)[1])


def test_drops_what_transformers_drops(tmp_path):
    reference = tiny.theirs("gpt2")
    reference.save_pretrained(tmp_path)
    results = []
    for model in (load(tmp_path), reference):
        torch.manual_seed(3)
        results.append(tiny.logits(model.train()))
    torch.testing.assert_close(*results, atol=1e-4, rtol=0)


def test_continues_from_its_cache():
    tiny.assert_continues(tiny.ours("nanogpt", bias=True))


def test_refuses_more_tokens_than_positions():
    model = tiny.ours("nanogpt")
    state = model.new_state()
    model(tiny.TOKENS, state)
    with pytest.raises(UserError, match="32 positions, so it cannot read 38"):
        model(tiny.TOKENS, state)


def test_initial_values():
    for name, weight in NanoGPT(vocab_size=100, n_layer=3, bias=True).network.state_dict().items():
        if weight.ndim == 1:
            assert (weight == name.endswith("weight")).all()
        else:
            assert weight.std().item() == pytest.approx(0.02 / math.sqrt(6 if "c_proj" in name else 1), rel=0.03)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"n_head": 0}, "n_head must be at least 1"),
        ({"n_head": 3}, "multiple of n_head"),
        ({"n_positions": 8, "ctx_len": 9}, "8 positions"),
        ({"gelu": "relu"}, "exact or tanh"),
        ({"dropout": -0.1}, "at least 0"),
    ],
)
def test_impossible_settings(settings, message):
    with pytest.raises(UserError, match=message):
        NanoGPT(vocab_size=10, **settings)
