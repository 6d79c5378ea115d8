"""nanoGPT as llama.cpp's `gpt2`."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from ..conversion import rename

_NAMES = {
    "head": "token_embd",
    "wpe": "position_embd",
    "blocks": "blk",
    "ln_f": "output_norm",
    "ln_1": "attn_norm",
    "ln_2": "ffn_norm",
    "attn.c_attn": "attn_qkv",
    "attn.c_proj": "attn_output",
    "mlp.c_fc": "ffn_up",
    "mlp.c_proj": "ffn_down",
}


def gguf_settings(settings: Mapping[str, Any]) -> tuple[str, dict[str, int | float]]:
    """llama.cpp's name for the architecture, and the keys that go under it."""
    if settings["gelu"] == "exact":
        warnings.warn(
            "llama.cpp has only GELU's tanh form, which is within 5e-4 of this model's exact one. "
            "A model trained with gelu: tanh avoids that difference.",
            stacklevel=2,
        )
    return "gpt2", {
        "context_length": settings["n_positions"],
        "feed_forward_length": 4 * settings["n_embd"],
        "attention.head_count": settings["n_head"],
        "attention.layer_norm_epsilon": 1e-5,
    }


def gguf_tensors(settings: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """llama.cpp's names, reading one tensor at a time. It always wants biases."""
    for name, tensor in tensors.items():
        theirs = rename(name, _NAMES)
        yield theirs, tensor
        if not settings["bias"] and name not in ("head.weight", "wpe.weight"):
            yield theirs.removesuffix("weight") + "bias", tensor.new_zeros(len(tensor))
