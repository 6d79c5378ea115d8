"""Tiny models and batches."""

import pytest
import torch

from lm_modules import RWKV, Batch, LLaMA, NanoGPT, Qwen35
from tests.harness import History, loader, quiet_trainer, shifted

SIZES = {"vocab_size": 23, "n_layer": 2, "n_embd": 32, "ctx_len": 19}
HYBRID = {
    "n_head": 2,
    "n_kv_head": 1,
    "delta_value_heads": 4,
    "n_layer": 2,
    "layer_types": ["linear_attention", "full_attention"],
}
MODELS = {
    "rwkv4": lambda **more: RWKV(version=4, **SIZES | more),
    "rwkv7": lambda **more: RWKV(version=7, head_size=16, **SIZES | more),
    "llama": lambda **more: LLaMA(n_head=2, **SIZES | more),
    "qwen35": lambda **more: Qwen35(**SIZES | more | HYBRID),
    "nanogpt": lambda **more: NanoGPT(n_head=2, **SIZES | more),
}
every_model = pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)


LONG = SIZES | {"ctx_len": 64}  # Room for a packed row.
NETWORKS = {
    "rwkv4": (RWKV, {"version": 4}),
    **{f"rwkv{version}": (RWKV, {"version": version, "head_size": 16}) for version in (5, 6, 7)},
    "llama": (LLaMA, {"n_head": 2, "n_kv_head": 1}),
    "windowed": (LLaMA, {"n_head": 2, "sliding_window": 5, "qk_norm": True, "qkv_bias": True, "head_size": 8}),
    "qwen35": (Qwen35, HYBRID),
    "nanogpt": (NanoGPT, {"n_head": 2}),
}


def noisy(name, base=None, **more):
    """One of `NETWORKS`, with the methods of `base`. RWKV starts with zero matrices, which would hide any leak."""
    torch.manual_seed(0)
    kind, settings = NETWORKS[name]
    if base is not None:
        kind = type(base.__name__, (base, kind), {})
    model = kind(**LONG | settings | more | (HYBRID if name == "qwen35" else {}))  # One block cannot be both kinds.
    with torch.no_grad():
        for weight in filter(torch.is_floating_point, model.parameters()):
            weight += 0.1 * torch.randn_like(weight)
    return model


def batches(count, rows=4):
    return shifted(torch.randint(23, (count, rows, 20)))


def masked_rows(count):
    """Rows of unequal length, each with a masked prompt. The second has no answer at all."""
    rows = []
    for index in range(count):
        tokens = torch.randint(23, (int(torch.randint(4, 20, ())),))
        targets = tokens[1:].clone()
        targets[: len(targets) if index == 1 else int(torch.randint(len(targets), ()))] = -100
        rows.append((tokens[:-1], targets))
    return rows


def padded(rows):
    inputs, targets = zip(*rows, strict=True)
    pad = torch.nn.utils.rnn.pad_sequence
    return pad(inputs, batch_first=True), pad(targets, batch_first=True, padding_value=-100)


def train(model, data, **settings):
    history = History()
    quiet_trainer(max_epochs=1, callbacks=[history], **settings).fit(model, loader(data))
    return history


def gradients(model, loss):
    return torch.autograd.grad(loss, [weight for weight in model.parameters() if weight.requires_grad])


def packed(rows):
    """Two rows of three examples each, and their padding."""
    halves = rows[:3], rows[3:]
    inputs, targets = padded([tuple(map(torch.cat, zip(*half, strict=True))) for half in halves])
    lengths = [[len(row[0]) for row in half] for half in halves]
    positions = [torch.cat([torch.arange(n) for n in (*own, inputs.shape[1] - sum(own))]) for own in lengths]
    return Batch(inputs, targets, torch.stack(positions))


def by_hand(model, updates, objective, optimizer=None):
    """Each update's loss in a plain loop."""
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=6e-4, betas=(0.9, 0.95), weight_decay=0.0)
    losses = []
    for inputs, targets in updates:
        losses.append(objective(model(inputs).mT, targets))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return [loss.item() for loss in losses]
