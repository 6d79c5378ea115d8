"""Inputs for the recurrences, and the distance of a kernel from its naive version in float64."""

from itertools import accumulate

import torch
import torch.nn.functional as F

from lm_modules.ops import wkv

OPS = ["wkv4", "wkv6", "wkv7"]
INPUTS = {"wkv4": "wukv", "wkv6": "rkwuv", "wkv7": "rwkabv"}  # In the order that a backend takes.


def on(backend, op):
    """`op` as a function of named arguments that runs on this backend."""

    def function(state=None, cu_seqlens=None, **inputs):
        return wkv.run_on(backend, op, [inputs[name] for name in INPUTS[op]], state, cu_seqlens)

    return function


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
    cu_seqlens = torch.tensor([0, *accumulate(lengths)])
    return make_inputs(op, sum(lengths), batch=1, **settings) | {"state": states, "cu_seqlens": cu_seqlens}


def in_float64(inputs):
    return {name: x if name == "cu_seqlens" else x.double() for name, x in inputs.items()}


def results(function, inputs, device="cpu", grad_type=None):
    """Both outputs and every gradient, by name."""
    leaves = {name: x.to(device, copy=True).requires_grad_() for name, x in inputs.items() if name != "cu_seqlens"}
    y, state = function(**inputs | leaves)
    generator = torch.Generator().manual_seed(1)
    y_grad, state_grad = (torch.randn(x.shape, generator=generator) for x in (y, state))
    grads = y_grad.to(grad_type or y.dtype).to(y), state_grad.to(state)
    grads = torch.autograd.grad((y, state), list(leaves.values()), grads)
    return {"y": y.detach(), "state": state.detach()} | {f"d{name}": x for name, x in zip(leaves, grads, strict=True)}


def errors(function, op, inputs, device="cpu"):
    """|ours - naive| / |naive| for each result, or |ours| where the naive one is zero."""
    ours = results(function, inputs, device)
    assert (ours["y"].dtype, ours["state"].dtype) == (inputs["v"].dtype, torch.float32)
    wanted = results(on("naive", op), in_float64(inputs), grad_type=inputs["v"].dtype)
    assert [x.shape for x in ours.values()] == [x.shape for x in wanted.values()]
    return {name: float((ours[name].cpu() - x).norm() / (x.norm() or 1)) for name, x in wanted.items()}


def assert_within(errors, limit):
    assert all(error <= limit for error in errors.values()), errors


def outputs_and_gradients(function, inputs):
    """For a function of positional tensors. The outputs' gradients are not contiguous."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    outputs = function(*leaves)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    generator = torch.Generator().manual_seed(1)
    grads = [torch.randn(y.mT.shape, generator=generator).mT.to(y.dtype) for y in outputs]
    return [*outputs, *torch.autograd.grad(outputs, leaves, grads)]


def assert_kernel_matches(function, naive, inputs, limit=1e-5):
    ours = outputs_and_gradients(function, inputs)
    wanted = outputs_and_gradients(naive, [x.double() for x in inputs])
    assert isinstance(ours[0].grad_fn, torch.autograd.function.BackwardCFunction), "the kernel did not run"
    for index, (x, y) in enumerate(zip(ours, wanted, strict=True)):
        assert x.shape == y.shape
        assert (x - y).norm() <= limit * y.norm(), index
