"""What holds for every transformer network."""

import json

import pytest
import torch

from tests.weights import tiny

pytestmark = pytest.mark.parametrize("kind", ["llama", "nanogpt", "hf-gptj"])
BATCH = (tiny.TOKENS[:, :-1], tiny.TOKENS[:, 1:])


def test_recomputing_gives_the_same_gradients_and_keeps_less(kind):
    results = []
    for grad_cp in (False, True):
        model = tiny.ours(kind, grad_cp=grad_cp, **({} if kind == "hf-gptj" else {"dropout": 0.2})).train()
        kept = []
        torch.manual_seed(0)
        with torch.autograd.graph.saved_tensors_hooks(lambda x, kept=kept: kept.append(x.numel()) or x, lambda x: x):
            loss = model.training_step(BATCH, 0)
        loss.backward()
        results.append(([weight.grad for weight in model.parameters()], sum(kept)))
    torch.testing.assert_close(results[0][0], results[1][0])
    assert results[1][1] < results[0][1] / 2


@pytest.mark.parametrize("mixed", [False, True])
def test_trains_in_bfloat16(kind, mixed):
    model = tiny.ours(kind)
    exact = model.training_step(BATCH, 0).item()
    with torch.autocast("cpu", torch.bfloat16, enabled=mixed):
        loss = (model if mixed else model.bfloat16()).training_step(BATCH, 0)
    loss.backward()
    assert loss.item() == pytest.approx(exact, abs=0.03)
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


def test_settings_rebuild_the_model(kind):
    model = tiny.ours(kind)
    again = type(model)(**json.loads(json.dumps(model.settings))).eval()
    again.load_state_dict(model.state_dict())
    assert again.settings == model.settings
    tiny.assert_same_logits(again, model, atol=0)
