"""`chunk_len` changes the memory that a sample takes, and nothing else."""

import gc
import weakref

import pytest
import torch

from lm_modules import RWKV
from lm_modules.batch import IGNORE

from .tiny import BATCH, PACKED, TOKENS, assert_same_gradients, every_variant, loss_and_gradients, noisy


def assert_chunks_change_nothing(variant, loss, chunk_len=8, **settings):
    models = (noisy(variant, chunk_len=size, **settings) for size in (chunk_len, 0))
    assert_same_gradients(*(loss_and_gradients(model, loss(model)) for model in models), 1e-5)


@every_variant
@pytest.mark.parametrize("batch", [BATCH, PACKED], ids=["plain", "packed"])
def test_chunked_and_whole_samples_give_the_same_loss_and_gradients(variant, batch):
    assert_chunks_change_nothing(variant, lambda model: model.loss(batch).loss)


@pytest.mark.parametrize("settings", [{"grad_cp": True}, {"state_tuning": True}, {"lora_rank": 2}], ids=str)
def test_a_target_in_the_last_chunk_alone_teaches_the_first(settings):
    targets = BATCH[1].masked_fill(torch.arange(21) < 20, IGNORE)
    assert_chunks_change_nothing("7", lambda model: model.loss((BATCH[0], targets)).loss, 10, **settings)


def test_losses_of_tokens_and_logits_are_differentiable():
    weights = torch.arange(21.0)
    assert_chunks_change_nothing("6", lambda model: (model.log_probs(*BATCH) * weights).sum())
    assert_chunks_change_nothing("6", lambda model: (model(BATCH[0]).square().sum(2) * weights).sum())


@pytest.mark.parametrize("variant", ["4 with extras", "7"])
@torch.no_grad()
def test_scores_logits_and_a_carried_state(variant):
    chunked, whole = (noisy(variant, chunk_len=size).eval() for size in (4, 0))
    torch.testing.assert_close(*(model.loss(BATCH)[:2] for model in (chunked, whole)))
    state = chunked.new_state()
    parts = [chunked(TOKENS[:, :9], state), chunked.network(TOKENS[:, 9:], state=state, last_only=True)]
    torch.testing.assert_close(torch.cat(parts, 1), whole(TOKENS)[:, [*range(9), 21]], atol=1e-4, rtol=0)
    assert state.position == 22


def test_dropout_repeats_when_a_chunk_is_recomputed(monkeypatch):
    def found():
        model = noisy("7", chunk_len=8, dropout=0.3)
        return loss_and_gradients(model, model.loss(BATCH).loss)

    ours = found()
    monkeypatch.setattr("lm_modules.models.chunks.checkpointed", lambda function, *inputs: function(*inputs))
    assert_same_gradients(ours, found(), 1e-5)


def test_only_one_chunks_activations_and_the_states_are_held():
    model, activations, states, most = noisy("7", chunk_len=4), [], [], 0

    def note(block, inputs, outputs):
        nonlocal most
        activations.append(weakref.ref(outputs[0].untyped_storage()))
        states.append(weakref.ref(outputs[2]["att"]["wkv"].untyped_storage()))
        most = max(most, sum(reference() is not None for reference in activations))

    model.network.blocks[0].register_forward_hook(note)
    gc.disable()  # It could not free a cycle through the graph, and might hide one that it can.
    try:
        model.loss(PACKED).loss.backward()
        assert (len(activations), most) == (2 * 6, 1)
        assert not any(reference() for reference in states)
    finally:
        gc.enable()


@pytest.mark.slow
def test_chunks_learn_an_answer_that_lies_too_far_back_for_windows():
    """A sample opens with one of four keys. Three chunks later, the answer is that key."""

    def samples(rows):
        tokens = torch.randint(4, 8, (rows, 3 * 4 + 2))
        tokens[:, 0], tokens[:, -1] = torch.randint(4, (rows,)), 8
        targets = torch.full_like(tokens, IGNORE)
        targets[:, -1] = tokens[:, 0]
        return tokens, targets

    def accuracy(chunk_len, window):
        torch.manual_seed(0)
        model = RWKV(version=7, vocab_size=9, n_layer=1, n_embd=32, chunk_len=chunk_len)
        optimizer = torch.optim.Adam(model.parameters(), 1e-2, fused=True)
        for _ in range(40):
            optimizer.zero_grad()
            (model.loss([x[:, window] for x in samples(32)]).loss / 32).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
        tokens, targets = samples(400)
        with torch.no_grad():  # Both are given the whole sample here.
            return (model(tokens)[:, -1].argmax(1) == targets[:, -1]).float().mean()

    assert accuracy(4, slice(None)) > 0.95
    assert accuracy(0, slice(-4, None)) < 0.4  # The one window that has a target. Chance is 0.25.


@pytest.mark.slow
def test_a_compiled_block_recomputes_with_the_graph_that_it_first_ran():
    """The short last chunk compiles a graph for any length, which would then serve the other chunks too."""
    graphs, calls = [], []

    def backend(graph, _):
        graphs.append(graph)
        return lambda *inputs: calls.append(graphs.index(graph)) or graph(*inputs)

    torch.compiler.reset()
    chunked, whole = (noisy("4", n_layer=1, chunk_len=size) for size in (8, 0))
    chunked.network.blocks[0].compile(backend=backend, fullgraph=True)
    assert_same_gradients(*(loss_and_gradients(model, model.loss(BATCH).loss) for model in (chunked, whole)), 1e-5)
    assert calls == [0, 1, 2, 2, 1, 0]
