"""RWKV-7's two layouts on the hub."""

import json
import sys

import pytest
import torch
from safetensors.torch import save_file

from lm_modules import RWKV, load
from lm_modules.errors import UserError
from lm_modules.models.conversion import Unsupported
from lm_modules.models.rwkv.convert import RWKVConverter
from tests.conftest import missing
from tests.harness import cli

from .tiny import TOKENS, noisy

CONFIG = {
    "model_type": "rwkv7",
    "auto_map": {"AutoModelForCausalLM": "modeling_rwkv7.Absent"},  # Running it would fail.
    "vocab_size": 50,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "head_dim": 64,
    "intermediate_size": 256,
    "norm_eps": 1e-5,
    "decay_low_rank_dim": 4,
    "a_low_rank_dim": 8,
    "v_low_rank_dim": 12,
    "gate_low_rank_dim": 16,
}


@pytest.fixture(scope="module")
def model():
    return noisy("7", head_size=64)


def released(weights):
    return {name if name == "head.weight" else f"rwkv7.{name}": x for name, x in weights.items()}


def flas(weights, stacked=False):
    """Written out by hand from the description of flash-linear-attention's layout."""
    tensors = {"model.embeddings.weight": weights["emb.weight"], "lm_head.weight": weights["head.weight"]}
    norms = {"ln_out": "model.norm", "blocks.0.ln0": "model.layers.0.pre_norm"}
    for index in range(2):
        ours, theirs = f"blocks.{index}.", f"model.layers.{index}."
        norms |= {f"{ours}ln1": f"{theirs}attn_norm", f"{ours}ln2": f"{theirs}ffn_norm"}
        norms[f"{ours}att.ln_x"] = f"{theirs}attn.g_norm"
        block = {f"ffn.{name}.weight": weights[f"{ours}ffn.{name}.weight"] for name in ("key", "value")}
        block |= {"ffn.x_k": weights[f"{ours}ffn.x_k"][0, 0], "attn.r_k": weights[f"{ours}att.r_k"]}
        block |= {f"attn.{name}": weights[f"{ours}att.{name}"][0, 0] for name in ("k_k", "k_a")}
        for name in ("receptance", "key", "value", "output"):
            block[f"attn.{name[0]}_proj.weight"] = weights[f"{ours}att.{name}.weight"]
        for name in "wagv"[: 3 + index]:
            block[f"attn.{name}_lora.lora.0.weight"] = weights[f"{ours}att.{name}1"].T
            block[f"attn.{name}_lora.lora.2.weight"] = weights[f"{ours}att.{name}2"].T
            if name != "g":
                block[f"attn.{name}_lora.lora.2.bias"] = weights[f"{ours}att.{name}0"][0, 0]
        blends = {f"attn.x_{name}": weights[f"{ours}att.x_{name}"] for name in "rwkvag"}
        block |= {"attn.x_x": torch.cat(list(blends.values()))[:, 0]} if stacked else blends
        tensors |= {theirs + name: x for name, x in block.items()}
    for part in ("weight", "bias"):
        tensors |= {f"{theirs}.{part}": weights[f"{ours}.{part}"] for ours, theirs in norms.items()}
    return tensors


def folder_of(tensors, folder, **config):
    save_file({name: x.contiguous() for name, x in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG | config))
    return folder


@pytest.mark.parametrize("layout", [released, flas, lambda x: flas(x, stacked=True)], ids=["RWKV", "fla", "old fla"])
def test_a_folder_gives_the_logits_of_the_same_weights_as_a_pth(model, layout, tmp_path):
    torch.save(model.network.state_dict(), tmp_path / "model.pth")
    loaded = load(folder_of(layout(model.network.state_dict()), tmp_path))
    assert isinstance(loaded, RWKV)
    assert torch.equal(loaded(TOKENS), load(tmp_path / "model.pth")(TOKENS))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"norm_eps": 1e-6}, "norm_eps"),
        ({"attn": {"layers": [1]}}, "attn"),
        ({"value_dim": [64, 128]}, "value_dim"),
        ({"num_hidden_layers": 3}, "has no blocks.2"),
    ],
)
def test_what_we_would_compute_otherwise_is_refused(model, config, message, tmp_path):
    with pytest.raises(UserError, match=message):
        load(folder_of(flas(model.network.state_dict()), tmp_path, **config))


def test_an_export_never_drops_a_state_or_hides_another_epsilon():
    tuned, narrow = noisy("7", time_state=True), noisy("7")
    with pytest.raises(Unsupported, match="tuned state"):
        RWKVConverter().to_hf(tuned.settings, tuned.network.state_dict())
    with pytest.warns(UserWarning, match="epsilon of 32e-5"):
        RWKVConverter().to_hf(narrow.settings, narrow.network.state_dict())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_flash_linear_attention_takes_our_export(model, tmp_path):
    if sys.platform != "linux":
        missing("needs flash-linear-attention")
    from fla.models import RWKV7ForCausalLM

    torch.save(model.network.state_dict(), tmp_path / "model.pth")
    cli("export", "--weights", tmp_path / "model.pth", "--format", "hf", "--out", tmp_path / "hf")
    theirs, report = RWKV7ForCausalLM.from_pretrained(tmp_path / "hf", output_loading_info=True)
    assert not any(report.values()), report
    torch.testing.assert_close(theirs.state_dict(), flas(model.network.state_dict()), rtol=0, atol=0)
    assert torch.equal(load(tmp_path / "hf")(TOKENS), model(TOKENS))
