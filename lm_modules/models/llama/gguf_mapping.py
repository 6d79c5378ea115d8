"""LLaMA as llama.cpp's `llama`, `qwen2` or `qwen3`."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ..conversion import Inexpressible, rename
from .mapping import to_neighbours
from .rotary import rotation

_NAMES = {
    "emb": "token_embd",
    "blocks": "blk",
    "norm": "output_norm",
    "att_norm": "attn_norm",
    "att.query": "attn_q",
    "att.key": "attn_k",
    "att.value": "attn_v",
    "att.output": "attn_output",
    "att.query_norm": "attn_q_norm",
    "att.key_norm": "attn_k_norm",
    "ffn.gate": "ffn_gate",
    "ffn.up": "ffn_up",
    "ffn.down": "ffn_down",
}


def gguf_settings(settings: Mapping[str, Any]) -> tuple[str, dict[str, int | float]]:
    """llama.cpp's name for the architecture and the keys that go under it, or `Inexpressible`."""
    context, window = settings["n_positions"], settings["sliding_window"]
    if window and window < context:
        warnings.warn(
            f"llama.cpp has no sliding window for this model, so the file's context is the window's {window:,} tokens.",
            stacklevel=2,
        )
    return _architecture(settings), {
        "context_length": min(context, window or context),
        "feed_forward_length": settings["n_ffn"],
        "vocab_size": settings["vocab_size"],
        "attention.head_count": settings["n_head"],
        "attention.head_count_kv": settings["n_kv_head"],
        "attention.key_length": _head_size(settings),
        "attention.value_length": _head_size(settings),
        "attention.layer_norm_rms_epsilon": float(settings["norm_eps"]),
        "rope.dimension_count": _head_size(settings),
        "rope.freq_base": float(settings["rope_base"]),
    }


def gguf_tensors(settings: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """llama.cpp's names and layout, reading one tensor at a time."""
    names = _NAMES | {"head": "token_embd" if settings["tie_head"] else "output"}
    # Its `llama` turns neighbouring channels together, and its Qwens turn halves, as we do.
    turned = {"query": settings["n_head"], "key": settings["n_kv_head"]} if _architecture(settings) == "llama" else {}
    for name, tensor in tensors.items():
        heads = turned.get(name.split(".")[-2])
        yield rename(name, names), to_neighbours(tensor, heads) if heads else tensor
    if settings["rope_scaling"]:
        yield "rope_freqs.weight", _frequencies(settings, None) / _frequencies(settings, settings["rope_scaling"])


def _architecture(settings: Mapping[str, Any]) -> str:
    if settings["qk_norm"]:
        for name in ("qkv_bias", "rope_scaling"):
            if settings[name]:
                raise Inexpressible(f"a LLaMA with both qk_norm and {name}")
        return "qwen3"
    # `llama` takes biases too, and has what `qwen2` lacks.
    is_usual = not settings["rope_scaling"] and _head_size(settings) * settings["n_head"] == settings["n_embd"]
    return "qwen2" if settings["qkv_bias"] and is_usual else "llama"


def _head_size(settings: Mapping[str, Any]) -> int:
    return settings["head_size"] or settings["n_embd"] // settings["n_head"]


def _frequencies(settings: Mapping[str, Any], scaling: Mapping[str, float] | None) -> Tensor:
    """The angles at position 1."""
    cos, sin = rotation(torch.ones(1), _head_size(settings), settings["rope_base"], scaling)
    return torch.atan2(sin, cos).flatten().chunk(2)[1]
