"""Building, the optimiser, LoRA and the checkpoint record."""

import copy

import pytest
import torch
from pytorch_lightning import Callback
from pytorch_lightning.strategies import ModelParallelStrategy

from lm_modules import RWKV, LLaMA, NanoGPT
from lm_modules.errors import UserError
from lm_modules.models.optimizer import build_optimizer
from tests.harness import loader, quiet_trainer
from tests.models.test_steps import MODELS, SIZES, batches, every_model, train


@every_model
def test_a_model_built_empty_fills_to_the_same_weights(make):
    torch.manual_seed(3)
    whole = make()
    torch.manual_seed(3)
    with torch.device("meta"):
        empty = make()
    assert all(weight.is_meta for weight in empty.parameters())
    empty.materialize()
    torch.testing.assert_close(empty.state_dict(), whole.state_dict(), atol=0, rtol=0)
    assert len(list(empty.parameters())) == len(list(whole.parameters()))
    assert not torch.equal(make().network.head.weight, whole.network.head.weight)


@every_model
def test_a_checkpoint_rebuilds_its_model(make, tmp_path):
    model, trainer = make(), quiet_trainer(max_steps=1)
    trainer.fit(model, loader(batches(1)))
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    record = torch.load(tmp_path / "a.ckpt", weights_only=True)["lm_modules"]
    assert (record["format_version"], record["architecture"]) == (1, model.architecture)
    again = type(model).load_from_checkpoint(tmp_path / "a.ckpt", map_location="cpu")
    assert again.settings == model.settings
    torch.testing.assert_close(again.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_a_checkpoint_of_a_later_format_is_refused():
    with pytest.raises(UserError, match="format version 99"):
        MODELS["llama"]().on_load_checkpoint({"lm_modules": {"format_version": 99}})


@pytest.mark.parametrize(
    "setting", [{"vocab_size": 0}, {"ctx_len": 0}, {"betas": (0.9, 1.0)}, {"weight_decay": -1}, {"optimizer": "sdg"}]
)
def test_an_impossible_setting_is_named(setting):
    with pytest.raises(UserError, match=next(iter(setting))):
        NanoGPT(**SIZES | setting)


def test_muon_takes_the_hidden_matrices_and_survives_a_reload():
    model = MODELS["llama"](optimizer="muon")
    twin = copy.deepcopy(model)
    hidden = [weight for weight in twin.network.blocks.parameters() if weight.ndim == 2]
    ends = [weight for weight in twin.parameters() if weight.ndim == 2 and weight not in set(hidden)]
    norms = [weight for weight in twin.parameters() if weight.ndim == 1]
    references = [
        torch.optim.Muon(hidden, lr=6e-4, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(ends, lr=6e-4, betas=(0.9, 0.95), weight_decay=0.1, fused=True),
        torch.optim.AdamW(norms, lr=6e-4, betas=(0.9, 0.95), weight_decay=0.0, fused=True),
    ]
    saved = None
    for batch in batches(3):
        optimizer = build_optimizer(model.network, model.settings)
        if saved:
            optimizer.load_state_dict(saved)
        for module, optimizers in ((model, [optimizer]), (twin, references)):
            module.zero_grad()
            module.training_step(batch, 0).backward()
            for each in optimizers:
                each.step()
        saved = copy.deepcopy(optimizer.state_dict())
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), atol=0, rtol=0)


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


def test_operations_per_token_agree_with_torchs_counter():
    from torch.utils.flop_counter import FlopCounterMode

    model = LLaMA(n_head=2, **SIZES)
    with FlopCounterMode(display=False) as counter:
        model(batches(1, rows=1)[0][0]).sum().backward()
    products = counter.get_flop_counts()["Global"][torch.ops.aten.mm]
    assert model.flops_per_token(19) == products / 19 + 6 * 2 * 32 * 19


def test_an_error_before_the_model_is_filled_comes_through():
    class Failing(Callback):
        def setup(self, *_, **__):
            raise KeyError("the cause")

    with torch.device("meta"):
        model = RWKV(**SIZES)
    with pytest.raises(KeyError, match="the cause"):
        quiet_trainer(max_steps=1, callbacks=[Failing()]).fit(model, loader(batches(1)))


def test_lightnings_own_sharding_strategy_is_refused():
    model = RWKV(**SIZES)
    model.trainer = quiet_trainer(strategy=ModelParallelStrategy(), devices=2)
    with pytest.raises(UserError, match="wrong gradients"):
        model.configure_model()
