"""RWKV-4 to and from transformers' `RwkvForCausalLM`."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..conversion import Inexpressible, renamed, require_values

_NAMES = {
    "rwkv.embeddings": "emb",
    "rwkv.blocks": "blocks",
    "rwkv.ln_out": "ln_out",
    "pre_ln": "ln0",
    "attention": "att",
    "feed_forward": "ffn",
    "time_mix_key": "time_mix_k",
    "time_mix_value": "time_mix_v",
    "time_mix_receptance": "time_mix_r",
}

# Our setting, transformers' key, and its default there.
_SETTINGS = [
    ("vocab_size", "vocab_size", 50277),
    ("n_layer", "num_hidden_layers", 32),
    ("n_embd", "hidden_size", 4096),
    ("n_ffn", "intermediate_size", None),
    ("ctx_len", "context_length", 1024),
]


def from_transformers(
    config: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Settings and tensors for our module, or `Inexpressible`."""
    settings: dict[str, Any] = {ours: config.get(theirs, default) for ours, theirs, default in _SETTINGS}
    width = settings["n_embd"]
    require_values(
        config, {"attention_hidden_size": (None, width), "layer_norm_epsilon": (1e-5,), "tie_word_embeddings": (False,)}
    )
    settings |= {"version": 4, "n_ffn": settings["n_ffn"] or 4 * width, "pre_ffn": False, "head_qk": 0}
    return settings, renamed(tensors, _NAMES)


def to_transformers(
    settings: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """A config and a state dict for transformers, or `Inexpressible`."""
    if settings["version"] != 4:
        raise Inexpressible(f"RWKV-{settings['version']}")
    for name in ("pre_ffn", "head_qk"):
        if settings[name]:
            raise Inexpressible(f"RWKV-4 with {name}")
    config = {theirs: settings[ours] for ours, theirs, _ in _SETTINGS}
    # Its halving of the residual stream, a guard for float16, changes the logits slightly through the norms' epsilon.
    return config | {"model_type": "rwkv", "rescale_every": 0}, renamed(tensors, _NAMES, backwards=True)
