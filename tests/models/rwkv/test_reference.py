"""RWKV against values that were recorded from RWKV-LM."""

import json

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from lm_modules import RWKV, load
from tests.harness import check_reference

from .tiny import from_weights

NAMES = ["rwkv4", "rwkv4-preffn-headqk", "rwkv5", "rwkv6", "rwkv7"]


def from_config(folder):
    return RWKV(version=int(folder.name[4]), **json.loads((folder / "config.json").read_text()))


def weights(path):
    return torch.load(path, weights_only=True)


@pytest.mark.parametrize("name", NAMES)
def test_logits_gradients_and_twelve_updates(shared, name):
    folder = shared / "reference" / name
    model = from_config(folder)
    model.network.load_state_dict(model.spec.converter.from_flat(weights(folder / "weights.pth")))
    check_reference(model, folder)


@pytest.mark.parametrize("name", NAMES)
def test_initial_values(shared, name):
    folder = shared / "reference" / name
    torch.manual_seed(0)
    model = from_config(folder)
    ours, theirs = model.plain_weights(model.state_dict()), weights(folder / "init.pth")
    assert {key: value.shape for key, value in ours.items()} == {key: value.shape for key, value in theirs.items()}
    for key, value in theirs.items():
        if key == "emb.weight" or key.endswith("_w2"):
            quantiles = torch.tensor([0.02, 0.25, 0.75, 0.98])
            torch.testing.assert_close(ours[key].quantile(quantiles), value.quantile(quantiles), rtol=0.2, atol=0)
            assert ours[key].std().item() == pytest.approx(value.std().item(), rel=0.05), key
        elif value.dim() == 2 and key.endswith((".weight", "2")):
            torch.testing.assert_close(torch.linalg.svdvals(ours[key]), torch.linalg.svdvals(value), msg=key)
        else:
            torch.testing.assert_close(ours[key], value, atol=1e-6, rtol=1e-6, msg=key)


@pytest.mark.parametrize("name", NAMES)
def test_a_file_gives_its_settings(shared, name, tmp_path):
    folder = shared / "reference" / name
    tensors = {f"_forward_module.{key}": value for key, value in weights(folder / "weights.pth").items()}
    torch.save(tensors, tmp_path / "weights.pth")
    configured = from_config(folder)
    read = load(tmp_path / "weights.pth", ctx_len=37, weight_decay=configured.settings["weight_decay"])
    assert type(read) is RWKV and read.settings == configured.settings
    assert read.state_dict().keys() == configured.state_dict().keys()


@pytest.mark.parametrize("name", ["trained-rwkv4", "trained-rwkv7"])
@torch.no_grad()
def test_trained_models_give_their_published_logits(shared, name):
    folder = shared / "reference" / name
    tensors, expected = weights(folder / "weights.pth"), load_file(folder / "expected.safetensors")
    model = from_weights(tensors)

    torch.testing.assert_close(model(expected["prompt"][None])[0, -1], expected["prompt_logits"], atol=1e-4, rtol=0)
    logits = model(expected["tokens"][:, :-1])[0]
    torch.testing.assert_close(logits[-1], expected["last_logits"], atol=1e-4, rtol=0)
    assert F.cross_entropy(logits, expected["tokens"][0, 1:]).item() == pytest.approx(expected["loss"].item(), abs=1e-5)
