"""The element-wise work between RWKV's matrix products."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .reference import precise

HEAD_NORM_EPS = 64e-5
FASTEST_DECAY = -math.exp(-0.5)  # RWKV-7's bound on the logarithm of the decay.


def blend(x: Tensor, last: Tensor, shares: Tensor, offsets: Tensor | None = None) -> tuple[Tensor, ...]:
    """Move each position of x [B, T, C] towards the one before it, once for each row of `shares` [J, C].

    `last` [B, C] comes before the first position. `offsets` [J, B, T, C] are added to the shares.
    """
    step = torch.cat([last[:, None], x[:, :-1]], 1) - x
    return tuple(
        torch.addcmul(x, share, step) for share in (shares if offsets is None else shares[:, None, None] + offsets)
    )


def squared_relu(x: Tensor) -> Tensor:
    x = F.relu(x)
    return x * x  # CUDA's autocast would run a power in float32.


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    return x * torch.sigmoid(gate)


def head_norm(y: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Normalise each head of y [B, T, H, N], and join the heads."""
    return torch.addcmul(bias, F.layer_norm(y, y.shape[-1:], eps=HEAD_NORM_EPS).flatten(2), weight)


def output6(y: Tensor, gate: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """What versions 5 and 6 make of the recurrence's result y [B, T, H, N] and the gate [B, T, C]."""
    return head_norm(y, weight, bias) * F.silu(gate)


def mix_values7(v: Tensor, v_first: Tensor, gate: Tensor, v0: Tensor) -> Tensor:
    """Move RWKV-7's values towards those of block 0."""
    return v + (v_first - v) * torch.sigmoid(v0 + gate).to(v.dtype)


def inputs7(
    w: Tensor, k: Tensor, a: Tensor, w0: Tensor, a0: Tensor, k_k: Tensor, k_a: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The arguments w, k, a and b of `wkv7`, from three projections [B, T, H, N] and four parameters [H, N]."""
    log_decay = FASTEST_DECAY * torch.sigmoid(precise(w) + w0)
    rate = torch.sigmoid(a0 + a)
    kappa = F.normalize(precise(k * k_k), dim=-1, eps=1e-12)
    return log_decay, (k * (1 + (rate - 1) * k_a)).to(k.dtype), -kappa.to(k.dtype), (kappa * rate).to(k.dtype)


def output7(
    y: Tensor, gate: Tensor, weight: Tensor, bias: Tensor, r: Tensor, k: Tensor, v: Tensor, r_k: Tensor
) -> Tensor:
    """Version 7's counterpart of `output6`, with a bonus for the newest token from r, k, v [B, T, H, N]."""
    bonus = (r * k * r_k).sum(-1, keepdim=True) * v
    return (head_norm(y, weight, bias) + bonus.flatten(2)) * gate
