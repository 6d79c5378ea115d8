"""Documents that share a row see nothing of each other."""

import pytest
import torch

from lm_modules import Batch
from lm_modules.ops import wkv

from .tiny import PACKED, TOKENS, assert_same_gradients, every_variant, loss_and_gradients, noisy, unpacked_loss


def assert_packing_changes_nothing(model):
    wanted = loss_and_gradients(model, unpacked_loss(model))
    assert_same_gradients(loss_and_gradients(model, model.loss(PACKED).loss), wanted, 1e-5)


@every_variant
@pytest.mark.parametrize("grad_cp", [False, True])
def test_packed_and_unpacked_examples_give_the_same_loss_and_gradients(variant, grad_cp):
    assert_packing_changes_nothing(noisy(variant, grad_cp=grad_cp))


@pytest.mark.slow
@every_variant
@pytest.mark.parametrize("backend", ["chunked", "naive"])
def test_on_the_other_kernels(variant, backend, monkeypatch):
    monkeypatch.setattr(wkv, "choose_backend", lambda *_: backend)
    heads = {} if variant[0] == "4" else {"head_size": 12}
    assert_packing_changes_nothing(noisy(variant, n_embd=24, n_ffn=50, **heads))  # No fused kernel takes these.


@pytest.mark.parametrize("variant", "567")
@pytest.mark.parametrize("grad_cp", [False, True])
def test_each_document_starts_from_a_tuned_state(variant, grad_cp):
    assert_packing_changes_nothing(noisy(variant, state_tuning=True, grad_cp=grad_cp))


@every_variant
@torch.no_grad()
def test_documents_go_on_and_start_anew_across_calls(variant):
    model = noisy(variant, time_state=variant[0] != "4")
    state, sizes = model.new_state(), [3, 2, 1, 9, 6]  # The third call is a whole document of row 0.
    calls = zip(PACKED.inputs.split(sizes, 1), PACKED.positions.split(sizes, 1), strict=True)
    logits = [model(tokens, state, positions) for tokens, positions in calls] + [model(TOKENS[:, -1:], state)]
    logits = torch.cat(logits, 1)
    torch.testing.assert_close(logits[0, 6:], model(TOKENS[:1, 6:])[0], atol=1e-4, rtol=0)
    torch.testing.assert_close(logits[0, 5:6], model(TOKENS[:1, 5:6])[0], atol=1e-4, rtol=0)
    torch.testing.assert_close(logits[1], model(TOKENS[1:])[0], atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["4", "7"])
def test_compiled_blocks_take_any_documents(variant):
    torch.compiler.reset()
    model, plain = (noisy(variant, n_layer=1, time_state=variant == "7") for _ in range(2))
    model.network.blocks[0].compile(backend="aot_eager", fullgraph=True)
    for length, stance in (7, "default"), (5, "default"), (2, "fail_on_recompile"):
        batch = Batch(PACKED.inputs.clone(), PACKED.targets, torch.arange(21).expand(2, -1) % length)
        with torch.compiler.set_stance(stance):
            ours = loss_and_gradients(model, model.loss(batch).loss)
        assert_same_gradients(ours, loss_and_gradients(plain, plain.loss(batch).loss), 1e-5)
