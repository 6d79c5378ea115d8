"""The element-wise work between the networks' matrix products.

Each function here is the definition. On a CPU, a kernel of the same name does its work in one pass over
memory, and keeps no intermediate result for the backward pass. Under `torch.compile` the compiler fuses instead.
"""

import functools
import math
from collections.abc import Callable
from importlib import import_module
from typing import Any, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from .cpu import LANES, takes
from .reference import precise

HEAD_NORM_EPS = 64e-5
FASTEST_DECAY = -math.exp(-0.5)  # RWKV-7's bound on the logarithm of the decay.
SHORTEST = 1e-12  # RWKV-7 scales no key up by more than the reciprocal of this.

Function = TypeVar("Function", bound=Callable[..., Any])


def fused(home: str, only_with_grad: bool = False) -> Callable[[Function], Function]:
    """Send calls to the function of the same name in `cpu/<home>.py`, where that can take them.

    `only_with_grad` spares a model that needs no other kernel the second that Numba takes to load, unless it trains.
    """

    def decorate(plain: Function) -> Function:
        kernel = functools.cache(lambda: getattr(import_module(f".cpu.{home}", __package__), plain.__name__))

        @functools.wraps(plain)
        def choose(*tensors: Any, **numbers: float) -> Any:
            if (
                takes(*tensors)
                and tensors[0].shape[-1] % LANES == 0
                and (torch.is_grad_enabled() or not only_with_grad)
            ):
                return kernel()(*tensors, **numbers)
            return plain(*tensors, **numbers)

        return cast(Function, choose)

    return decorate


@fused("blend")
def blend(
    x: Tensor, last: Tensor, shares: Tensor, offsets: Tensor | None, starts: Tensor | None = None
) -> tuple[Tensor, ...]:
    """Move each position of x [B, T, C] towards the one before it, once for each row of `shares` [J, C].

    `last` [B, C] comes before the first position. `offsets` [J, B, T, C] are added to the shares. Where `starts`
    [B, T], in float32, is 1, a document starts, and zeros come before it.
    """
    if torch.is_autocast_enabled(x.device.type):  # The products that read the results would round them anyway.
        x, last, shares = (tensor.to(torch.get_autocast_dtype(x.device.type)) for tensor in (x, last, shares))
    before = torch.cat([last[:, None], x[:, :-1]], 1)
    step = (before if starts is None else before.masked_fill(starts[..., None] != 0, 0)) - x
    shares = shares if offsets is None else shares[:, None, None] + offsets
    return tuple(torch.addcmul(x, share, step) for share in shares.unbind())


@fused("gates")
def squared_relu(x: Tensor) -> Tensor:
    x = F.relu(x)
    return x * x  # CUDA's autocast would run a power in float32.


@fused("gates")
def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    return x * torch.sigmoid(gate)


@fused("gates")
def mix_values7(v: Tensor, v_first: Tensor, gate: Tensor, v0: Tensor) -> Tensor:
    """Move RWKV-7's values towards those of block 0."""
    return v + (v_first - v) * torch.sigmoid(v0.to(v.dtype) + gate)


@fused("heads")
def inputs7(
    w: Tensor, k: Tensor, a: Tensor, w0: Tensor, a0: Tensor, k_k: Tensor, k_a: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The arguments w, k, a and b of `wkv7`, from three projections [B, T, H, N] and four parameters of H × N."""
    log_decay = FASTEST_DECAY * torch.sigmoid(precise(w) + w0.view(k.shape[2:]))
    a0, k_k, k_a = (parameter.view(k.shape[2:]).to(k.dtype) for parameter in (a0, k_k, k_a))
    rate = torch.sigmoid(a0 + a)
    kappa = F.normalize(precise(k * k_k), dim=-1, eps=SHORTEST).to(k.dtype)
    return log_decay, k * (1 + (rate - 1) * k_a), -kappa, kappa * rate


def _head_norm(y: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    normal = F.layer_norm(y, y.shape[-1:], eps=HEAD_NORM_EPS)
    return torch.addcmul(bias.view(y.shape[2:]), normal, weight.view(y.shape[2:])).to(y.dtype)


@fused("heads")
def output6(y: Tensor, gate: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Versions 5 and 6: normalise each head of the recurrence's y [B, T, H, N], and apply a gate [B, T, C]."""
    return _head_norm(y, weight, bias) * F.silu(gate).view(y.shape)


@fused("heads")
def output7(
    y: Tensor, gate: Tensor, r: Tensor, k: Tensor, v: Tensor, r_k: Tensor, weight: Tensor, bias: Tensor
) -> Tensor:
    """Version 7's counterpart of `output6`, with a bonus for the newest token from r, k, v [B, T, H, N]."""
    bonus = (r * k * r_k.to(v.dtype)).sum(-1, keepdim=True).to(v.dtype) * v
    return (_head_norm(y, weight, bias) + bonus) * gate.view(y.shape)


@fused("llama", only_with_grad=True)
def rms_norm(x: Tensor, weight: Tensor, *, eps: float) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, eps)


@fused("llama", only_with_grad=True)
def silu_gate(x: Tensor, gate: Tensor) -> Tensor:
    return x * F.silu(gate)


@fused("llama", only_with_grad=True)
def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn the pairs (i, i + N/2) of x [B, T, H, N] by fixed angles [T, 1, N], which are negated in the first half."""
    return torch.addcmul(x * cos.to(x.dtype), x.roll(x.shape[-1] // 2, -1), sin.to(x.dtype))
