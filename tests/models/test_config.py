"""A model's settings: the config's fields, the constructor's arguments and flags, and those of a subclass."""

import dataclasses
import inspect
import pickle
from pathlib import Path
from typing import Any

import pytest
import torch
from jsonargparse import ArgumentParser

from lm_modules import RWKV, HuggingFaceLM, LLaMA, NanoGPT
from lm_modules.errors import UserError
from lm_modules.models.config import Affects
from tests.models.tiny import SIZES


@pytest.mark.parametrize(
    "setting", [{"vocab_size": 0}, {"ctx_len": 0}, {"betas": (0.9, 1.0)}, {"weight_decay": -1}, {"optimizer": "sdg"}]
)
def test_an_impossible_setting_is_named(setting):
    with pytest.raises(UserError, match=next(iter(setting))):
        NanoGPT(**SIZES | setting)


def test_a_config_is_resolved_and_frozen_and_a_misspelt_setting_is_refused():
    model = LLaMA("7B", 1, n_embd=64, vocab_size=5)
    assert (model.config.n_layer, model.config.n_head, model.config.n_kv_head) == (1, 32, 32)
    assert "size" not in model.settings and model.defaults()["size"] is None
    with pytest.raises(dataclasses.FrozenInstanceError):
        model.config.n_layer = 2
    with pytest.raises(TypeError, match="n_layers"):
        LLaMA(vocab_size=5, n_layers=1)
    assert pickle.loads(pickle.dumps(model)).settings == model.settings


def test_the_fields_say_what_they_affect():
    assert RWKV.setting_names(Affects.SPEED) == {"grad_cp", "compile", "chunk_len", "allow_bf16_true"}
    assert NanoGPT.setting_names(Affects.WEIGHTS) == {
        *("vocab_size", "n_layer", "n_embd", "n_head", "n_positions", "bias", "gelu")
    }
    assert LLaMA.setting_names(Affects.TRAINING, inherited=True) == {
        *("ctx_len", "weight_decay", "betas", "adam_eps", "optimizer", "dropout")
    }
    assert {"trust_remote_code", "objective", "lora_rank"} <= HuggingFaceLM.setting_names(inherited=False)


class Tagged(RWKV):
    def __init__(self, folder: Path, tag: str = "plain", helper: Any = None, **settings: Any):
        super().__init__(**settings)


class Retagged(Tagged):
    def __init__(self, tag: str = "other", n_layer: int = 1, **settings: Any):
        super().__init__(tag=tag.upper(), n_layer=n_layer, **settings)


@pytest.mark.parametrize("kind", [RWKV, LLaMA, NanoGPT, HuggingFaceLM, Retagged])
def test_every_field_is_a_flag_with_its_help(kind):
    parser = ArgumentParser()
    parser.add_class_arguments(kind, "model")
    printed = " ".join(parser.format_help().split())
    for field in dataclasses.fields(kind.spec.config):
        assert f"--model.{field.name} " in printed
        is_redeclared = kind is Retagged and field.name == "n_layer"
        assert is_redeclared or field.metadata["help"][:12] in printed


def test_the_signature_has_an_architectures_own_defaults():
    parameters = inspect.signature(RWKV).parameters
    assert list(parameters)[:3] == ["version", "n_layer", "n_embd"]
    assert (parameters["betas"].default, RWKV.defaults()["betas"]) == ((0.9, 0.99), (0.9, 0.99))


def test_a_subclass_has_its_own_plain_arguments_recorded():
    model = Retagged(folder=Path("a"), helper=torch.nn.ReLU(), vocab_size=5)
    record = model.record()
    own = {name: record["settings"][name] for name in record["own_settings"]}
    assert own == {"tag": "other", "folder": "a"}
    assert model.config.n_layer == record["settings"]["n_layer"] == 1
