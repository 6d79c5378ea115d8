"""The loss by position, against the cross-entropy of the logits."""

import json

import pytest
import torch
import torch.nn.functional as F

from lm_modules import Batch, NanoGPT
from lm_modules.errors import UserError
from lm_modules.inference.by_position import LossByPosition, read_any_length
from tests.harness import cli, quiet_trainer

from .local import network

TOKENS = torch.randint(41, (2, 22), generator=torch.Generator().manual_seed(0))
INPUTS, TARGETS = TOKENS[:, :-1], TOKENS[:, 1:]
# The first row holds three documents, and the second one.
POSITION_IDS = torch.tensor([[*range(5), 0, *range(15)], [*range(21)]])


@pytest.mark.parametrize("command", ["validate", "test"])
def test_spans_hold_the_mean_loss_of_their_positions(command):
    model, report = network("rwkv7"), LossByPosition()
    packed = Batch(INPUTS.clone(), TARGETS, POSITION_IDS)
    masked = Batch(INPUTS.clone(), TARGETS.masked_fill(torch.arange(21) < 3, -100))
    losses, contexts = [], []
    for batch, positions in (packed, POSITION_IDS), (masked, torch.arange(21).expand(2, -1)):
        scored = batch.targets != -100
        logits = model(batch.inputs, positions=batch.positions)
        losses.append(F.cross_entropy(logits[scored], batch.targets[scored], reduction="none").detach())
        contexts.append(positions[scored] + 1)
    losses, contexts = torch.cat(losses), torch.cat(contexts)

    read_any_length(model, 8)
    (metrics,) = getattr(quiet_trainer(callbacks=[report]), command)(model, iter([packed, masked]), verbose=False)
    assert [span[:2] for span in report.spans] == [(1, 1), (2, 2), (3, 4), (5, 8), (9, 16), (17, 32)]
    for span in report.spans:
        inside = losses[(span.first <= contexts) & (contexts <= span.last)]
        assert span[2:] == (len(inside), pytest.approx(inside.mean().item(), abs=1e-5))
    assert next(value for name, value in metrics.items() if name.endswith("/loss")) == pytest.approx(losses.mean())
    assert model.loss(packed).loss.ndim == 0  # No hook is left.


def test_a_transformer_has_no_state_to_carry():
    with pytest.raises(UserError, match="Only RWKV .* NanoGPT"):
        read_any_length(NanoGPT(vocab_size=8, n_layer=1, n_embd=8, n_head=1), 8)


@pytest.mark.slow
def test_validate_carries_the_state_through_each_document_and_plots_the_spans(tmp_path):
    model = network("rwkv6", vocab_size=256)
    texts = ["A short one.", "A document that fills several windows of eight."]
    torch.save(model.network.state_dict(), tmp_path / "model.pth")
    for index, text in enumerate(texts):
        (tmp_path / f"{index}.txt").write_text(text)
    data = ["--data.path", tmp_path / "*.txt", "--data.tokenizer", "byte", "--data.ctx_len", 8]
    options = ["--whole_documents", "--position_plot", tmp_path / "plot.png"]
    printed = cli("validate", "--weights", tmp_path / "model.pth", *data, *options).out
    metrics = json.loads(printed.splitlines()[-1])

    documents = [torch.tensor([list(text.encode())]) for text in texts]
    short, long = (-model.log_probs(ids[:, :-1], ids[:, 1:])[0].detach() for ids in documents)
    assert metrics["val/loss"] == pytest.approx(torch.cat([short, long]).mean().item(), abs=1e-5)
    last = {"first": 33, "last": 64, "tokens": len(long) - 32, "loss": pytest.approx(long[32:].mean().item(), abs=1e-5)}
    assert metrics["val/loss_by_position"][-1] == last
    assert "33 to 64" in printed
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
