"""What all six networks do alike: packed rows, a loss for each token, and a state under checkpointing."""

import pytest
import torch
import torch.nn.functional as F
from pytorch_lightning import LightningDataModule

from lm_modules import Batch, HuggingFaceLM, LLaMA, Scores
from tests.harness import loader, quiet_trainer
from tests.models.tiny import LONG, NETWORKS, gradients, masked_rows, noisy, packed, padded


@pytest.fixture(params=NETWORKS)
def model(request):
    return noisy(request.param)


@pytest.mark.parametrize("grad_cp", [False, True])
def test_packed_examples_give_the_loss_and_gradients_of_separate_ones(model, grad_cp):
    rows = masked_rows(6)
    apart = model.training_step(padded(rows))
    model.network.grad_cp, batch = grad_cp, packed(rows)
    together = model.training_step(batch)
    torch.testing.assert_close(together, apart, atol=1e-5, rtol=0)
    torch.testing.assert_close(gradients(model, together), gradients(model, apart), atol=1e-5, rtol=0)

    inputs, targets = batch.to("cpu")  # Outside a loss, the inputs bring their positions along, and a copy does not.
    torch.testing.assert_close(F.cross_entropy(model(inputs).mT, targets), apart)
    assert abs(F.cross_entropy(model(inputs.clone()).mT, targets) - apart) > 1e-4


def test_log_probs_are_those_of_the_logits_and_keep_none_of_them(model):
    inputs, targets = padded(masked_rows(4))
    wanted = -F.cross_entropy(model(inputs).mT, targets, reduction="none")
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.shape) or x, lambda x: x):
        found = model.log_probs(inputs, targets)
    assert kept and not [shape for shape in kept if len(shape) > 1 and shape[-1] == 23]
    torch.testing.assert_close(found, wanted)
    weights = torch.randn_like(found) / 10
    torch.testing.assert_close(*(gradients(model, (x * weights).sum()) for x in (found, wanted)), atol=1e-4, rtol=1e-4)


def test_blocks_are_recomputed_with_a_state_and_give_the_gradients_of_the_whole(model):
    tokens = torch.randint(23, (2, 12))
    whole = gradients(model, model(tokens).square().mean())
    model.network.grad_cp, state, calls = True, model.new_state(), []
    model.network.blocks[1].register_forward_pre_hook(lambda *_: calls.append(1))
    logits = torch.cat([model(part, state) for part in tokens.split(5, 1)], 1)
    torch.testing.assert_close(gradients(model, logits.square().mean()), whole, atol=1e-5, rtol=1e-4)
    assert (len(calls), state.position) == (6, 12)


@torch.no_grad()
def test_rows_that_are_padded_on_the_left_go_on_as_they_would_alone(model):
    short, long, more = torch.randint(23, (1, 3)), torch.randint(23, (1, 8)), torch.randint(23, (3, 4))
    positions = torch.tensor([[0, 1, 2, 3, 4, 0, 1, 2], list(range(8))])
    state = model.new_state()
    model(torch.cat([F.pad(short, (5, 0)), long]), state, positions)
    chosen = state.select(torch.tensor([1, 0, 0]))
    found = torch.cat([model(more[:, :3], chosen), model(more[:, 3:], chosen)], 1)
    for row, prompt in enumerate((long, short, short)):
        wanted = model(torch.cat([prompt, more[row : row + 1]], 1))[0, -4:]
        torch.testing.assert_close(found[row], wanted, atol=1e-4, rtol=0)
    assert state.position == 8


def test_accuracy_counts_each_example_of_a_packed_row():
    targets, predictions = torch.tensor([[1, 2, -100, 3, -100, 4]]), torch.tensor([[1, 2, 9, 0, 9, 4]])
    batch = Batch(targets.abs(), targets, torch.tensor([[0, 1, 0, 1, 0, 0]]))

    class Predicting(LLaMA):
        def loss(self, batch):
            return Scores(torch.zeros(()), predictions)

    class Answers(LightningDataModule):
        has_answers = True

        def val_dataloader(self):
            return loader([batch])

    [metrics] = quiet_trainer().validate(Predicting(n_head=2, **LONG), Answers(), verbose=False)
    assert metrics["val/accuracy"] == pytest.approx(2 / 3)


def test_a_transformers_model_keeps_its_rotary_frequencies_in_half_precision():
    config = {"model_type": "olmo", "num_hidden_layers": 1, "hidden_size": 16, "num_attention_heads": 2}
    model = HuggingFaceLM(config | {"intermediate_size": 16}, vocab_size=23, allow_bf16_true=True)
    before = {name: buffer.clone() for name, buffer in model.named_buffers()}
    quiet_trainer(max_steps=1, precision="bf16-true").fit(model, loader([padded(masked_rows(2))]))
    assert before and model.network.head.weight.dtype == torch.bfloat16
    torch.testing.assert_close(dict(model.named_buffers()), before, atol=0, rtol=0)
