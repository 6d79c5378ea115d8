"""Inputs for the recurrences, and a backend's distance from the float64 reference on them."""

import torch
import torch.nn.functional as F

from lm_modules.ops import reference

OPS = ["wkv4", "wkv6", "wkv7"]


def make_inputs(op, length, kind="ordinary", batch=2, heads=(2, 16), dtype=torch.float32, state=True, floor=-1e4):
    """Named arguments for `op`. Decays and bonuses are float32, as they are under autocast.

    `kind` is `ordinary`, `slow` (nothing is forgotten), `decays` (every log decay from 0 to `floor`, side by side),
    `keys` (in the hundreds) or `repeats` (one token over and over, as in a run of spaces).
    """
    generator = torch.Generator().manual_seed(length)
    shape = (heads[0] * heads[1],) if op == "wkv4" else heads

    def normal(*size):
        if kind == "repeats" and not size:
            return normal(batch, 1, *shape) + 0.1 * normal(batch, length, *shape)
        return torch.randn(size or (batch, length, *shape), generator=generator)

    w = normal(*shape) if op == "wkv4" else normal()
    scale = {"slow": 1e-6, "repeats": 0.01}.get(kind, 0.6)
    w = (6 * w - 3).exp().clamp(max=-floor) if kind == "decays" else scale * (2 * w).sigmoid()
    inputs = {"k": (normal() * (200 if kind == "keys" else 1)).to(dtype), "v": normal().to(dtype)}
    if op == "wkv4":
        inputs |= {"w": w, "u": normal(*shape)}
        start = torch.stack([normal(batch, *shape), normal(batch, *shape).abs() + 1, normal(batch, *shape)], 1)
    else:
        inputs |= {"r": normal().to(dtype), "w": -w}
        start = normal(batch, *heads, heads[1])
    if op == "wkv6":
        inputs["u"] = normal(*heads)
    if op == "wkv7":
        kappa, rate = F.normalize(normal(), dim=-1), (normal() + (3 if kind == "repeats" else 0)).sigmoid()
        inputs |= {"a": -kappa.to(dtype), "b": (kappa * rate).to(dtype)}
    return inputs | {"state": start} if state else inputs


def packed(op, lengths, **settings):
    """Arguments for documents of these lengths in one row, each with a state of its own."""
    states = make_inputs(op, 1, batch=len(lengths), **settings)["state"]
    return make_inputs(op, sum(lengths), batch=1, **settings) | {"state": states, "lengths": torch.tensor(lengths)}


def results(function, inputs, device="cpu", grad_type=None):
    """Both outputs and every gradient, by name."""
    leaves = {name: x.to(device, copy=True).requires_grad_() for name, x in inputs.items() if name != "lengths"}
    y, state = function(**inputs | leaves)
    generator = torch.Generator().manual_seed(1)
    y_grad, state_grad = (torch.randn(x.shape, generator=generator) for x in (y, state))
    grads = y_grad.to(grad_type or y.dtype).to(y), state_grad.to(state)
    grads = torch.autograd.grad((y, state), list(leaves.values()), grads)
    return {"y": y.detach(), "state": state.detach()} | {f"d{name}": x for name, x in zip(leaves, grads, strict=True)}


def errors(function, op, inputs, device="cpu"):
    """|ours - reference| / |reference| for each result, or |ours| where the reference is zero."""
    ours = results(function, inputs, device)
    assert (ours["y"].dtype, ours["state"].dtype) == (inputs["v"].dtype, torch.float32)
    exact = {name: x if name == "lengths" else x.double() for name, x in inputs.items()}
    wanted = results(getattr(reference, op), exact, grad_type=inputs["v"].dtype)
    assert [x.shape for x in ours.values()] == [x.shape for x in wanted.values()]
    return {name: float((ours[name].cpu() - x).norm() / (x.norm() or 1)) for name, x in wanted.items()}


def assert_within(errors, limit):
    assert all(error <= limit for error in errors.values()), errors
