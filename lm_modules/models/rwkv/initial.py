"""RWKV-LM's initial values. Most vectors are ramps over the channels whose shape changes with depth."""

import math

import torch
from torch import Tensor, nn

from .config import RWKVConfig

ZERO_MATRICES = {"att.output", "ffn.value", "ffn.receptance", "head_q"}
ZERO_MATRICES4 = {"att.key", "att.receptance"}  # Version 4 starts these at zero too.
GAINS = {"att.key": 0.1, "att.gate": 0.1, "head": 0.5, "head_k": 0.1}


def initial_value(config: RWKVConfig, name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
    """A fresh float32 value for the tensor that RWKV-LM calls `name`."""
    layer = 0
    if name.startswith("blocks."):
        _, number, name = name.replace("ffnPre", "ffn").split(".", 2)
        layer = int(number)

    if name == "att.ln_x.weight":
        return torch.full(shape, ((layer + 1) / config.n_layer) ** 0.7)
    if name.endswith((".bias", "time_state", "1")):  # A name that ends in 1 is the first factor of a low-rank pair.
        return torch.zeros(shape)
    if name.startswith("ln"):
        return torch.ones(shape)
    if name.endswith(".weight"):
        return _matrix(config.version, name.removesuffix(".weight"), shape, generator)
    if name.endswith("2") and config.version == 6:
        return torch.empty(shape).uniform_(-0.01, 0.01, generator=generator)
    if name.endswith("2"):
        return _orthogonal(shape, 0.1 * _tall_gain(shape), generator)
    return _vectors(config, layer)[name].float().view(shape)


def _matrix(version: int, name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
    if name == "emb" and version == 4:
        return torch.empty(shape).normal_(0, 0.015, generator=generator)
    if name == "emb":
        return torch.empty(shape).uniform_(-1e-4, 1e-4, generator=generator)
    if name in ZERO_MATRICES or (version == 4 and name in ZERO_MATRICES4):
        return torch.zeros(shape)
    gain = GAINS.get(name, 1.0)
    if version == 4 or name == "head":
        gain *= _tall_gain(shape)
    return _orthogonal(shape, gain, generator)


def _tall_gain(shape: torch.Size) -> float:
    """The factor that gives a tall orthogonal matrix rows of unit length on average."""
    return math.sqrt(max(1, shape[0] / shape[1]))


def _orthogonal(shape: torch.Size, gain: float, generator: torch.Generator) -> Tensor:
    # In float32 the factorisation's rounding, and so the whole run, would depend on the number of threads.
    return nn.init.orthogonal_(torch.empty(shape, dtype=torch.float64), gain, generator).float()  # type: ignore[arg-type]


def _vectors(config: RWKVConfig, layer: int) -> dict[str, Tensor]:
    """The per-channel parameters of one block, by name."""
    version, width, head_size = config.version, config.n_embd, config.head_size
    deep = layer / max(1, config.n_layer - 1)  # From 0 in the first block to 1 in the last.
    shallow = 1 - layer / config.n_layer  # From 1 to almost 0.
    index = torch.arange(width, dtype=torch.float64)
    ramp, full_ramp = index / width, index / max(1, width - 1)
    zigzag = (index + 1) % 3 - 1

    if version == 7:
        centred = full_ramp - 0.5
        in_head = (2 * (index % head_size) - (head_size - 1)) / max(1, head_size - 1)
        swing = in_head * in_head.abs()
        powers = {"r": 0.2, "g": 0.2, "w": 0.9, "a": 0.9, "k": 0.7, "v": 0.7}
        return {f"att.x_{part}": 1 - ramp ** (power * shallow) for part, power in powers.items()} | {
            "ffn.x_k": 1 - ramp ** (shallow**4),
            "att.w0": -5.5 + 6 * full_ramp ** (1 + deep**0.3) + 2.5 * swing,
            "att.a0": -0.19 + 0.3 * swing + 0.4 * centred,
            "att.v0": 0.73 - 0.4 * centred,
            "att.k_k": 0.71 - 0.1 * centred,
            "att.k_a": torch.full((width,), 1.02),
            "att.r_k": torch.full((width,), -0.04),
        }

    k, r = ramp**shallow, ramp ** (shallow / 2)
    kept = {"x": k, "w": k, "k": k, "v": k + 0.3 * deep, "r": r, "g": r}
    if version == 6:
        values = {f"att.time_maa_{part}": 1 - share for part, share in kept.items()}
        values |= dict.fromkeys(["ffn.time_maa_k", "ffn.time_maa_r"], 1 - ramp ** (shallow**3))
    else:
        values = {f"att.time_mix_{part}": share for part, share in kept.items()}
        values |= dict.fromkeys(["ffn.time_mix_k", "ffn.time_mix_r"], k)

    speed = full_ramp ** (0.7 + 1.3 * deep)
    if version == 4:
        return values | {"att.time_decay": -5 + 8 * speed, "att.time_first": math.log(0.3) + zigzag / 2}
    return values | {"att.time_decay": -6 + 5 * speed, "att.time_faaaa": deep * (1 - full_ramp) + zigzag / 10}
