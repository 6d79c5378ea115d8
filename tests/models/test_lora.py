"""LoRA: which projections get adapters, what trains, and the frozen model beneath."""

import copy

import pytest
import torch

from lm_modules import RWKV, LLaMA
from lm_modules.errors import UserError
from lm_modules.models import lora
from tests.harness import loader, quiet_trainer
from tests.models.tiny import LONG, batches, every_model, masked_rows, padded, train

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


def test_frozen_matrices_in_bfloat16_train_as_those_in_float32_do_under_autocast():
    losses = []
    for frozen_dtype in (None, "bfloat16"):
        torch.manual_seed(0)
        model = LLaMA(n_head=2, lora_rank=2, frozen_dtype=frozen_dtype, **LONG)
        trainer = quiet_trainer(max_steps=3, precision="bf16-mixed")
        trainer.fit(model, loader([padded(masked_rows(4))] * 3))
        losses.append(trainer.callback_metrics["train/loss"])
    assert losses[0] == losses[1]
    assert model.network.blocks[0].ffn.up.base_layer.weight.dtype == torch.bfloat16
    assert {x.dtype for x in model.plain_weights(model.state_dict()).values()} == {torch.float32}
    with pytest.raises(UserError, match="bf16-mixed"):
        quiet_trainer(max_steps=1).fit(model, loader([padded(masked_rows(4))]))


@every_model
def test_lora_trains_only_adapters_and_merges_to_the_same_logits(make):
    base = make()
    with torch.no_grad():  # RWKV starts with zero matrices, which pass no gradient on.
        for weight in base.parameters():
            weight += 0.05 * torch.randn_like(weight)
    with torch.device("meta"):
        model = make(lora_rank=2, lora_alpha=32)
    model.source = before = copy.deepcopy(base.network.state_dict())
    model.materialize()
    data = batches(1) * 5
    inputs = data[0][0]
    torch.testing.assert_close(model(inputs), base(inputs))

    history = train(model, data)
    assert history.losses[-1] < history.losses[0]
    for name, weight in model.network.named_parameters():
        assert weight.requires_grad == ("lora_" in name)
        assert weight.requires_grad or torch.equal(weight, before[name.replace("base_layer.", "")])
    base.network.load_state_dict(model.plain_weights(model.state_dict()))
    torch.testing.assert_close(base(inputs), model(inputs), atol=1e-4, rtol=0)
    with torch.no_grad():  # The adapters then add to their projections in place.
        torch.testing.assert_close(base(inputs), model(inputs), atol=1e-4, rtol=0)
