"""Which projections get adapters, and the frozen model beneath them."""

import pytest
import torch

from lm_modules import RWKV, LLaMA
from lm_modules.errors import UserError
from lm_modules.models import lora

SIZES = {"vocab_size": 32, "n_layer": 1, "n_embd": 32}


@pytest.mark.parametrize(
    ("model_class", "targets", "expected"),
    [
        (LLaMA, ["q_proj", "value"], {"att.query", "att.value"}),
        (LLaMA, ["self_attn.o_proj", "ffn.up"], {"att.output", "ffn.up"}),
        (RWKV, ["key"], {"att.key", "ffn.key"}),
        (RWKV, ["k_proj"], {"att.key"}),
    ],
)
def test_targets_go_by_our_names_or_those_of_transformers(model_class, targets, expected):
    network = model_class(**SIZES).network
    lora.add_adapters(network, 2, 4, targets)
    trained = {name for name, weight in network.named_parameters() if weight.requires_grad}
    assert trained == {f"blocks.0.{name}.lora_{side}.default.weight" for name in expected for side in "AB"}


@pytest.mark.parametrize("target", ["proj", "lm_head", "uery"])
def test_an_unknown_target_is_refused_by_name(target):
    with pytest.raises(UserError, match=f"names {target}, .*att.query, att.key"):
        lora.add_adapters(LLaMA(**SIZES).network, 2, 4, ["query", target])


def test_without_adapters_gives_the_frozen_model_and_freezes_nothing():
    network, tokens = LLaMA(**SIZES).network, torch.arange(8)[None]
    frozen = network(tokens)
    lora.add_adapters(network, 2, 4)
    trained = [weight for weight in network.parameters() if weight.requires_grad]
    for weight in trained:
        torch.nn.init.normal_(weight)
    tuned = network(tokens)
    with lora.without_adapters(network):
        assert torch.equal(network(tokens), frozen)
        assert all(weight.requires_grad for weight in trained)
    assert torch.equal(network(tokens), tuned)
    assert not torch.allclose(tuned, frozen)
