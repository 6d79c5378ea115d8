"""Tiny models of every version, and ways to compare them."""

import pytest
import torch

from lm_modules import RWKV, Batch

VARIANTS = {
    "4": {"version": 4},
    "4 with extras": {"version": 4, "pre_ffn": True, "head_qk": 8},
    "5": {"version": 5, "head_size": 32},
    "6": {"version": 6, "head_size": 32, "ranks": {"mix": 4, "w": 12}},
    "7": {"version": 7, "head_size": 32, "ranks": {"w": 4, "a": 8, "v": 12, "g": 16}},
}
every_variant = pytest.mark.parametrize("variant", VARIANTS)
TOKENS = torch.randint(50, (2, 22), generator=torch.Generator().manual_seed(0))
BATCH = TOKENS[:, :-1], TOKENS[:, 1:]


def noisy(variant, kind=RWKV, **settings):
    """A model in which no tensor is zero, so that every part counts."""
    torch.manual_seed(0)
    model = kind(**{"vocab_size": 50, "n_layer": 2, "n_embd": 64, "ctx_len": 21} | VARIANTS[variant] | settings)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    return model


def from_weights(tensors, **settings):
    """The model that a file of RWKV-LM's holds."""
    found, named = RWKV.spec.converter.from_upstream(tensors)
    model = RWKV(**found | settings)
    model.network.load_state_dict(named)
    return model


def gradients(model, batch=BATCH):
    trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    # This fails if one of them is unused, which would make DDP wait for ever.
    return dict(zip(trainable, torch.autograd.grad(model.training_step(batch), list(trainable.values())), strict=True))


def assert_same_gradients(ours, wanted, limit=1e-4):
    for name, gradient in wanted.items():
        assert (ours[name] - gradient).norm() <= limit * gradient.norm(), name


def loss_and_gradients(model, loss):
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    return {"loss": loss.detach(), **dict(zip(weights, torch.autograd.grad(loss, list(weights.values())), strict=True))}


LENGTHS = [[5, 1, 15], [21]]  # Of the documents in each row of `PACKED`.
POSITIONS = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in LENGTHS])
PACKED = Batch(*BATCH, POSITIONS)


def unpacked_loss(model):
    """The summed loss of `PACKED`, from one call for each document."""
    documents = (
        zip(inputs.split(lengths), targets.split(lengths), strict=True)
        for inputs, targets, lengths in zip(*BATCH, LENGTHS, strict=True)
    )
    return sum(model.loss((inputs[None], targets[None])).loss for row in documents for inputs, targets in row)
