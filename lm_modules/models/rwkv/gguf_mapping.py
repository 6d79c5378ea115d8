"""RWKV-6 and RWKV-7 as llama.cpp's `rwkv6` and `rwkv7`."""

import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ..conversion import Inexpressible, rename

_NAMES = {
    "emb": "token_embd",
    "blocks.0.ln0": "token_embd_norm",
    "blocks": "blk",
    "ln_out": "output_norm",
    "head": "output",
    "ln1": "attn_norm",
    "ln2": "attn_norm_2",
    "att.ln_x": "att.ln",
    "att.time_maa_x": "att.lerp_x",
    "att.time_maa_w1": "att.w1",
    "att.time_maa_w2": "att.w2",
    "att.time_faaaa": "att.first",
    "att.time_decay": "att.decay",
    "att.time_decay_w1": "att.decay_w1",
    "att.time_decay_w2": "att.decay_w2",
    "ffn.time_maa_k": "ffn.lerp_k",
    "ffn.time_maa_r": "ffn.lerp_r",
    "ffn.x_k": "ffn.lerp_k",
}
# The blends with the previous token that llama.cpp stacks into one tensor, in its order.
_FUSED = {6: [f"time_maa_{part}" for part in "wkvrg"], 7: [f"x_{part}" for part in "rwkvag"]}
_RANKS = {
    6: {"mix": "time_mix_extra_dim", "w": "time_decay_extra_dim"},
    7: {
        "w": "attention.decay_lora_rank",
        "a": "attention.iclr_lora_rank",
        "v": "attention.value_residual_mix_lora_rank",
        "g": "attention.gate_lora_rank",
    },
}


def gguf_settings(settings: Mapping[str, Any]) -> tuple[str, dict[str, int | float]]:
    """llama.cpp's name for the architecture and the keys that go under it, or `Inexpressible`."""
    version, head_size = settings["version"], settings["head_size"]
    if version < 6:
        raise Inexpressible(f"RWKV-{version}, only versions 6 and 7")
    # Its kernel reads 32 or 64 channels at a time, by the processor, and gives wrong logits if a head has fewer left.
    if version == 7 and head_size % 32:
        raise Inexpressible(f"RWKV-7 with head_size {head_size}, only with a multiple of 32")
    if head_size % 64:
        warnings.warn(
            f"llama.cpp's RWKV kernels are written for heads of 64. Heads of {head_size} may fail or give wrong "
            "results on a GPU or with AVX-512.",
            stacklevel=2,
        )
    keys: dict[str, int | float] = {
        "context_length": 2**20,
        "feed_forward_length": settings["n_ffn"],
        "attention.head_count": 0,
        "attention.layer_norm_epsilon": 1e-5,
        "wkv.head_size": head_size,
        "rescale_every_n_layers": 0,
    }
    return f"rwkv{version}", keys | {key: settings["ranks"][name] for name, key in _RANKS[version].items()}


def gguf_tensors(settings: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """llama.cpp's names and layout, reading one tensor at a time, or `Inexpressible`."""
    fused = _FUSED[settings["version"]]
    for name, tensor in tensors.items():
        owner, _, part = name.rpartition(".")
        if part == "time_state":
            raise Inexpressible("a tuned first state (time_state)")
        if owner.endswith(".att") and part in fused:
            if part != fused[0]:
                continue
            name, tensor = f"{owner}.lerp_fused", torch.stack([tensors[f"{owner}.{other}"] for other in fused])
        elif owner == "blocks.0.att" and part in ("v0", "v1", "v2"):  # Unused, and wanted in the shapes of a0 to a2.
            tensor = torch.zeros_like(tensors[f"{owner}.a{part[1]}"])
        if part[-1] in "12":  # The low-rank pairs, which are [in, out] here.
            tensor = tensor.mT
        elif part == "r_k" or tensor.shape[:-1] == (1, 1):
            tensor = tensor.flatten()
        name = rename(name, _NAMES).replace(".att.", ".time_mix_").replace(".ffn.", ".channel_mix_")
        yield name if re.search(r"\.(weight|bias)$", name) else f"{name}.weight", tensor
