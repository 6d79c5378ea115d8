"""Frozen matrices in the compute type: the results and the files of plain autocast, in less memory."""

from unittest import mock

import pytest
import torch
from pytorch_lightning import Callback

from lm_modules import Batch
from lm_modules.models import module
from tests.harness import History, loader, quiet_trainer

from .tiny import masked_rows, noisy, padded

KINDS = {
    "lora": ("llama", {"lora_rank": 2}),
    "tied": ("nanogpt", {"lora_rank": 2, "lora_tokens": [3]}),
    "rwkv": ("rwkv7", {"lora_rank": 2}),
    "state": ("rwkv6", {"state_tuning": True}),
}


class Look(Callback):
    def on_train_end(self, trainer, model):
        self.narrow = {name for name, weight in model.named_parameters() if weight.dtype == torch.bfloat16}
        self.logits = model(torch.tensor([[1, 2, 3]]))  # Outside the Trainer's autocast.
        self.state = {name: x.clone() for name, x in model.state_dict().items()}


def make(kind, published=False):
    name, settings = KINDS[kind]
    model = noisy(name, **settings)
    for weight in model.parameters():
        if published:
            weight.data = weight.data.bfloat16().float()
    return model


def train(model, **options):
    torch.manual_seed(0)
    history, look = History(), Look()
    trainer = quiet_trainer(max_steps=3, precision="bf16-mixed", callbacks=[history, look])
    trainer.fit(model, loader([padded(masked_rows(4))] * 3), **options)
    return history.losses, look, trainer


@pytest.mark.parametrize("published", [False, True], ids=["float32", "published in bfloat16"])
@pytest.mark.parametrize("kind", KINDS)
def test_nothing_changes_but_the_memory(kind, published):
    plain, cast = make(kind, published), make(kind, published)
    with mock.patch.object(module, "COMPUTE_TYPES", {}):
        wanted, unchanged, _ = train(plain)
    losses, look, _ = train(cast)
    assert losses == wanted and not unchanged.narrow
    assert sum(".blocks." in name for name in look.narrow) >= 8
    embedding = "network.head.weight" if kind == "tied" else "network.emb.weight"
    assert (embedding in look.narrow) == published
    torch.testing.assert_close(look.state, unchanged.state, rtol=0, atol=0, check_dtype=not published)
    torch.testing.assert_close(
        look.logits.float(), unchanged.logits, rtol=0, atol=0.05 * unchanged.logits.abs().max().item()
    )
    torch.testing.assert_close(cast.state_dict(), plain.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(cast(torch.tensor([[1, 2]])), plain(torch.tensor([[1, 2]])), rtol=0, atol=0)


def test_a_checkpoints_own_values_are_those_that_are_kept(tmp_path):
    first = make("lora")
    train(first)[2].save_checkpoint(tmp_path / "a.ckpt")
    other = make("lora")
    for weight in other.parameters():
        weight.data += 1
    train(other, ckpt_path=tmp_path / "a.ckpt")
    torch.testing.assert_close(other.state_dict(), first.state_dict(), rtol=0, atol=0)


def test_dpos_reference_is_cast_and_a_frozen_layer_of_the_users_is_not():
    def narrow(model, batch):
        look = Look()
        quiet_trainer(max_steps=1, precision="bf16-mixed", callbacks=[look]).fit(model, loader([batch]))
        return {name.partition(".")[0] for name in look.narrow}

    model = noisy("llama", objective="dpo")
    model.network.blocks[0].requires_grad_(False)
    assert narrow(model, Batch(*padded(masked_rows(4)), paired=True)) == {"reference"}


def test_a_weight_that_is_unfrozen_or_overwritten_keeps_what_it_gains():
    class Meddle(Callback):
        def on_train_batch_end(self, trainer, model, *_):
            ffn = model.network.blocks[0].ffn
            if trainer.global_step == 1:
                ffn.up.weight.data.fill_(0.25)
                assert model.state_dict()["network.blocks.0.ffn.up.base_layer.weight"].eq(0.25).all()
                trainer.optimizers[0].add_param_group(
                    {"params": [("down", ffn.down.weight.requires_grad_())], "lr": 1e-6}
                )

    model = make("lora")
    ffn = model.network.blocks[0].ffn
    before = ffn.down.weight.clone()
    trainer = quiet_trainer(max_steps=2, precision="bf16-mixed", callbacks=[Meddle()])
    trainer.fit(model, loader([padded(masked_rows(4))] * 2))
    assert ffn.up.weight.eq(0.25).all()
    assert 0 < (ffn.down.weight - before).abs().max() < 2e-6  # Far less than bfloat16 holds.


def test_after_an_error_the_next_trainer_has_the_exact_values():
    class Fail(Callback):
        def on_train_start(self, *_):
            raise ZeroDivisionError

    model, data = make("lora"), loader([padded(masked_rows(4))])
    wanted = quiet_trainer().validate(model, data, verbose=False)
    with pytest.raises(ZeroDivisionError):
        quiet_trainer(precision="bf16-mixed", callbacks=[Fail()]).fit(model, data)
    assert quiet_trainer().validate(model, data, verbose=False) == wanted
