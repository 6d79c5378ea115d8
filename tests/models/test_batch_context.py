"""A batch's context keeps packed examples apart, whatever a loss does with its inputs."""

import copy
import dataclasses
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from lm_modules import Batch, Scores
from lm_modules.batch import BatchContext
from lm_modules.errors import UserError
from tests.conftest import ROOT
from tests.harness import loader, quiet_trainer
from tests.models.tiny import gradients, masked_rows, noisy, packed, padded


def summed(logits, targets):
    return Scores(F.cross_entropy(logits.mT, targets, reduction="sum"))


def edited(inputs):
    return inputs.masked_fill(inputs % 5 == 0, 1)


class Editing:
    def loss(self, batch):
        return summed(self(edited(batch.inputs)), batch.targets)


class EditingInPlace:
    def loss(self, batch):
        batch = copy.deepcopy(batch)
        batch.inputs.masked_fill_(batch.inputs % 5 == 0, 1)
        return super().loss(batch)


class Rebatching:
    def loss(self, batch):
        return super().loss((edited(batch.inputs), batch.targets))


class Replacing:
    def loss(self, batch):
        return super().loss(dataclasses.replace(batch, inputs=edited(batch.inputs)))


class Checkpointing:
    """The backward pass calls the model again, after `loss` has returned."""

    def loss(self, batch):
        return summed(checkpoint(lambda x: self(edited(x)), batch.inputs, use_reentrant=False), batch.targets)


class OnFeatures:
    def loss(self, batch):
        return summed(self.network.head(self.network.features(edited(batch.inputs), None)), batch.targets)


class OwnStep:
    def training_step(self, batch, batch_idx=0):
        inputs, targets = batch
        return F.cross_entropy(self(edited(inputs)).mT, targets)


def assert_apart(model, rows):
    apart = model.training_step(Batch(*padded(rows)))
    wanted = gradients(model, apart)
    together = model.training_step(packed(rows))
    with ThreadPoolExecutor(1) as pool:  # As autograd does on CUDA.
        found = pool.submit(gradients, model, together).result()
    torch.testing.assert_close((together, found), (apart, wanted), atol=1e-5, rtol=0)


@pytest.mark.parametrize("base", [Editing, EditingInPlace, Rebatching, Replacing, Checkpointing, OnFeatures, OwnStep])
@pytest.mark.parametrize("name", ["rwkv7", "llama", "qwen35", "nanogpt"])
def test_a_loss_that_edits_its_inputs_keeps_examples_apart(name, base):
    assert_apart(noisy(name, base, grad_cp=base is Editing), masked_rows(6))


@pytest.mark.parametrize("base", [Editing, Replacing, Checkpointing])
def test_they_stay_apart_when_read_in_chunks(base):
    assert_apart(noisy("rwkv7", base, chunk_len=8, grad_cp=True), masked_rows(6))


@pytest.mark.slow
@pytest.mark.parametrize("part", ["block", "network"])
def test_they_stay_apart_when_compiled(part):
    torch.compiler.reset()
    model, rows = noisy("nanogpt", Editing, n_layer=1), masked_rows(6)
    wanted = model.training_step(Batch(*padded(rows)))
    (model.network if part == "network" else model.network.blocks[0]).compile(backend="eager", fullgraph=True)
    torch.testing.assert_close(model.training_step(packed(rows)), wanted, atol=1e-5, rtol=0)


def test_a_teacher_keeps_them_apart_in_a_direct_call_and_in_validation():
    teacher, rows = noisy("rwkv4"), masked_rows(6)

    class Taught:
        def loss(self, batch):
            return summed(teacher(batch.inputs.clone()), batch.targets)

    model = noisy("llama", Taught)
    wanted = summed(teacher(padded(rows)[0]), padded(rows)[1]).loss
    torch.testing.assert_close(model.loss(packed(rows)).loss, wanted)
    [metrics] = quiet_trainer().validate(model, loader([packed(rows)]), verbose=False)
    assert metrics["val/loss"] == pytest.approx(wanted.item() / (padded(rows)[1] != -100).sum().item())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x[:, 1:], "do not fit the tokens"),
        (lambda x: x[:1], "do not fit the tokens"),
        (lambda x: x.reshape(1, -1), "do not fit the tokens"),
        (lambda x: x.flip(0), "another order"),
    ],
)
def test_inputs_that_the_context_cannot_fit_are_refused_unless_they_bring_positions(change, message):
    model, batch = noisy("llama"), packed(masked_rows(6))
    tokens, positions = change(batch.inputs), change(batch.positions)
    unpacked, repacked = model(tokens), model(tokens, positions=positions)
    with batch.context:
        with pytest.raises(UserError, match=message):
            model(tokens)
        assert torch.equal(model(tokens, positions=positions), repacked)
        with BatchContext():
            assert torch.equal(model(tokens), unpacked)
    assert torch.equal(model(tokens), unpacked)


def test_a_later_backward_pass_is_outside_the_context():
    model, batch = noisy("llama"), packed(masked_rows(6))
    tokens = batch.inputs.clone()
    wanted = gradients(model, model(tokens).sum())
    gradients(model, model.loss(batch).loss)
    found = gradients(model, checkpoint(model, tokens, use_reentrant=False).sum())
    torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize("how", ["in place", "assigned"])
def test_a_loss_may_score_other_targets_than_the_loader_did(how):
    class Unmasking:
        def loss(self, batch):
            if how == "assigned":
                batch.targets = batch.targets.clamp(min=0)
            else:
                batch.targets.clamp_(min=0)
            return super().loss(batch)

    model, batch = noisy("llama", Unmasking), packed(masked_rows(6))
    wanted = summed(model(batch.inputs), batch.targets.clamp(min=0)).loss
    torch.testing.assert_close(model.loss(batch).loss, wanted)


@pytest.mark.parametrize("carry", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x.to("cpu")))])
def test_the_context_is_made_with_the_batch_and_travels_with_it(carry):
    targets = torch.tensor([[1, -100, 3], [-100, 5, 6]])
    batch = carry(Batch(targets.abs(), targets, torch.tensor([[0, 1, 0], [4, 0, 1]])))
    assert batch.context.cu_seqlens.tolist() == [0, 2, 3, 4, 6]
    assert batch.context.scored.tolist() == [0, 2, 4, 5]
    assert batch.context.positions is batch.positions is batch.inputs.positions


WAITS = """
import standin, torch
from tests.models.test_batch_context import Editing
from tests.models.tiny import masked_rows, noisy, packed

for name, base, settings in [("llama", Editing, {}), ("rwkv7", Editing, {})]:
    model = noisy(name, base, n_layer=1, **settings)
    batch = packed(masked_rows(6))
    wanted = model.training_step(batch)
    model = model.to("cuda")
    model.training_step(batch.to("cuda"))  # A kernel's check on first use waits.
    standin.waits.clear()
    loss = model.training_step(model.transfer_batch_to_device(batch, model.device, 0))
    loss.backward()
    assert not standin.waits, (name, standin.waits)
    torch.testing.assert_close(loss.cpu(), wanted)
"""


@pytest.mark.slow
def test_a_loss_that_edits_packed_tokens_never_waits_for_the_gpu(shared):
    """On a stand-in device, which has to be set up before torch is imported."""
    script = f"import sys; sys.path.insert(0, {str(shared / 'standin')!r})" + WAITS
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
