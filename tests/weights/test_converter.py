"""An architecture outside the package, whose converter is tables alone."""

import dataclasses
import json

import pytest
import torch
from safetensors.torch import load_file

from lm_modules import LLaMA, load
from lm_modules.errors import UserError
from lm_modules.models.conversion import Converter
from tests.conftest import ROOT
from tests.weights import tiny
from tests.weights.tuning import export


def converter_of_the_manual():
    page = (ROOT / "docs/weights.md").read_text(encoding="utf-8")
    [source] = [block for block in page.split("```") if "class MyConverter" in block]
    names = {}
    exec(source.removeprefix("python"), names)
    return names["MyConverter"]


class WithGGUF(converter_of_the_manual()):
    gguf_architecture = "outside"
    gguf_settings = {"n_positions": "context_length"}
    gguf_names = {"emb": "token_embd", "blocks": "blk", "head": "output"}

    def gguf_metadata(self, settings):
        architecture, metadata = super().gguf_metadata(settings)
        return architecture, metadata | {"rope.dimension_sections": [1, 2]}


class Outside(LLaMA):
    spec = dataclasses.replace(LLaMA.spec, name="outside", converter=WithGGUF())


class WithoutConverter(LLaMA):
    spec = dataclasses.replace(LLaMA.spec, name="without_converter", converter=Converter())


def saved(model_class, path):
    model = tiny.noisy(model_class(vocab_size=256, n_layer=1, n_embd=16))
    model.tokenizer_record = {"kind": "byte"}
    return model, tiny.save_checkpoint(model, path)


def test_it_goes_to_transformers_format_and_back(tmp_path):
    model, checkpoint = saved(Outside, tmp_path / "a.ckpt")
    export(checkpoint, "hf", tmp_path / "hf")
    config = json.loads((tmp_path / "hf/config.json").read_text())
    assert (config["model_type"], config["hidden_size"]) == ("my_model", 16)
    assert torch.equal(load_file(tmp_path / "hf/model.safetensors")["lm_head.weight"], model.network.head.weight)
    loaded = load(tmp_path / "hf", Outside)
    assert type(loaded) is Outside
    tiny.assert_same_logits(loaded, model, atol=0)

    tiny.edit_config(tmp_path / "hf", hidden_act="relu")
    with pytest.raises(UserError, match="hidden_act = 'relu', which Outside does not implement"):
        load(tmp_path / "hf", Outside)


def test_it_goes_to_gguf(tmp_path):
    from gguf import GGUFReader

    export(saved(Outside, tmp_path / "a.ckpt")[1], "gguf", tmp_path / "a.gguf")
    file = GGUFReader(tmp_path / "a.gguf")
    keys = ("block_count", "context_length", "rope.dimension_sections")
    assert [file.fields[f"outside.{key}"].contents() for key in keys] == [1, 1024, [1, 2]]
    assert {"token_embd.weight", "blk.0.att.query.weight"} < {tensor.name for tensor in file.tensors}


@pytest.mark.parametrize(("format", "program"), [("hf", "transformers has no class"), ("gguf", "llama.cpp cannot run")])
def test_without_a_converter_an_export_is_refused_by_the_name_of_the_class(tmp_path, format, program):
    checkpoint = saved(WithoutConverter, tmp_path / "a.ckpt")[1]
    assert (
        f"WithoutConverter cannot be exported: {program}" in export(checkpoint, format, tmp_path / "out", status=2).err
    )
