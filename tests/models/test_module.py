"""Building a model, and its checkpoint record."""

import pytest
import torch
from pytorch_lightning import Callback
from pytorch_lightning.strategies import ModelParallelStrategy

from lm_modules import RWKV, LLaMA
from lm_modules.errors import UserError
from tests.harness import loader, quiet_trainer
from tests.models.tiny import MODELS, SIZES, batches, every_model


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
