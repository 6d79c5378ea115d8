"""Rotary position embeddings (RoPE). As in transformers, channel i of a head pairs with channel i + head size / 2."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from ...ops.cuda import to_compute_type

LLAMA3_SCALING = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


def rope_cos_sin(
    positions: Tensor, head_size: int, base: float, scaling: Mapping[str, float] | None
) -> tuple[Tensor, Tensor]:
    """The cosines and signed sines that `apply_rope` takes, each [tokens, 1, head size], for position ids [tokens].

    They are computed for each call, not kept in a buffer, which half precision would round with the weights.
    """
    frequency = 1.0 / base ** (torch.arange(0, head_size, 2, device=positions.device, dtype=torch.float32) / head_size)
    if scaling is not None:
        # Llama 3 slows the pairs that rotate few times in the original context, keeps the fast, and blends between.
        factor, low, high, context = (scaling[name] for name in LLAMA3_SCALING)
        kept = ((frequency * context / (2 * math.pi) - low) / (high - low)).clamp(0, 1)
        frequency = kept * frequency + (1 - kept) * frequency / factor
    angle = positions[:, None, None].float() * frequency
    cos, sin = angle.cos(), angle.sin()
    return to_compute_type(torch.cat((cos, cos), -1)), to_compute_type(torch.cat((-sin, sin), -1))
