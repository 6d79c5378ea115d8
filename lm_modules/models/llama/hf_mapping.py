"""LLaMA to and from transformers' Llama, Mistral, Qwen2 and Qwen3, which share their tensors' names."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..conversion import Inexpressible, renamed, require_values
from .rotary import LLAMA3_SCALING

_NAMES = {
    "model.embed_tokens": "emb",
    "model.layers": "blocks",
    "model.norm": "norm",
    "lm_head": "head",
    "input_layernorm": "att_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "att.query",
    "self_attn.k_proj": "att.key",
    "self_attn.v_proj": "att.value",
    "self_attn.o_proj": "att.output",
    "self_attn.q_norm": "att.query_norm",
    "self_attn.k_norm": "att.key_norm",
    "mlp.gate_proj": "ffn.gate",
    "mlp.up_proj": "ffn.up",
    "mlp.down_proj": "ffn.down",
}

# Our setting, transformers' key, and its default for Llama.
_SETTINGS = [
    ("vocab_size", "vocab_size", 32000),
    ("n_layer", "num_hidden_layers", 32),
    ("n_embd", "hidden_size", 4096),
    ("n_head", "num_attention_heads", 32),
    ("n_kv_head", "num_key_value_heads", None),
    ("n_ffn", "intermediate_size", 11008),
    ("n_positions", "max_position_embeddings", 2048),
    ("norm_eps", "rms_norm_eps", 1e-6),
    ("tie_head", "tie_word_embeddings", False),
    ("dropout", "attention_dropout", 0.0),
]
_QWEN = {
    "vocab_size": 151936,
    "num_key_value_heads": 32,
    "intermediate_size": 22016,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
# The defaults in which each model_type differs from Llama.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {
        "num_key_value_heads": 8,
        "intermediate_size": 14336,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    },
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}
MODEL_TYPES = tuple(_DEFAULTS)


def from_transformers(
    config: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Settings and tensors for our module, or `Inexpressible`."""
    kind = config["model_type"]
    config = _DEFAULTS[kind] | dict(config)
    settings: dict[str, Any] = {ours: config.get(theirs, default) for ours, theirs, default in _SETTINGS}
    settings["n_kv_head"] = settings["n_kv_head"] or settings["n_head"]
    settings["dropout"] = settings["dropout"] or 0.0
    require_values(config, {"hidden_act": ("silu", "swish"), "mlp_bias": (False,), "partial_rotary_factor": (None, 1)})
    if kind != "qwen2":  # This key gives the output projection a bias too. Qwen2 does not read it.
        require_values(config, {"attention_bias": (False,)})
    usual_head = settings["n_embd"] // settings["n_head"]
    settings |= _read_rotary(config) | {
        "head_size": None if config.get("head_dim") in (None, usual_head) else config["head_dim"],
        "qkv_bias": kind == "qwen2",
        "qk_norm": kind == "qwen3",
        "sliding_window": _read_window(config, settings["n_layer"]),
        "model_type": "mistral" if kind == "mistral" else None,
    }

    # A bare `LlamaModel` is saved without the prefix, and older files hold the rotary frequencies.
    named = {name if name.startswith(("model.", "lm_head.")) else f"model.{name}": x for name, x in tensors.items()}
    ours = renamed({name: x for name, x in named.items() if not name.endswith(".inv_freq")}, _NAMES)
    if settings["tie_head"] and "emb.weight" in ours:
        if "head.weight" not in ours or torch.equal(ours["head.weight"], ours["emb.weight"]):
            ours["head.weight"] = ours.pop("emb.weight")
        else:
            settings["tie_head"] = False  # transformers too keeps two matrices that differ.
    return settings, ours


def to_transformers(
    settings: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """A config and a state dict for transformers, or `Inexpressible`."""
    config = {theirs: settings[ours] for ours, theirs, _ in _SETTINGS}
    config["head_dim"] = settings["head_size"] or settings["n_embd"] // settings["n_head"]
    window = settings["sliding_window"]
    if settings["qkv_bias"] and settings["qk_norm"]:
        raise Inexpressible("a LLaMA with both qkv_bias and qk_norm")
    if settings["qkv_bias"] or settings["qk_norm"]:
        config["model_type"] = "qwen2" if settings["qkv_bias"] else "qwen3"
        config |= {"use_sliding_window": True, "sliding_window": window, "max_window_layers": 0} if window else {}
    elif window or settings["model_type"] == "mistral":
        config |= {"model_type": "mistral", "sliding_window": window}
    else:
        config["model_type"] = "llama"

    rotary = {"rope_type": "llama3" if settings["rope_scaling"] else "default", "rope_theta": settings["rope_base"]}
    if settings["rope_scaling"]:  # transformers wants an integer for the last, and floats for the rest.
        rotary |= {name: float(settings["rope_scaling"][name]) for name in LLAMA3_SCALING[:-1]}
        rotary[LLAMA3_SCALING[-1]] = int(settings["rope_scaling"][LLAMA3_SCALING[-1]])
    config["rope_parameters"] = rotary
    return config, renamed({"emb.weight": tensors["head.weight"], **tensors}, _NAMES, backwards=True)


def _read_window(config: Mapping[str, Any], n_layer: int) -> int | None:
    """The sliding window, which here is that of every block or of none."""
    if config["model_type"] == "llama":
        require_values(config, {"sliding_window": (None,)})
    if config["model_type"] in ("llama", "mistral"):
        require_values(config, {"layer_types": (None,)})
        return config.get("sliding_window")
    window = config["sliding_window"] if config.get("use_sliding_window") else None
    kinds = config.get("layer_types") or [
        "sliding_attention" if window and index >= config["max_window_layers"] else "full_attention"
        for index in range(n_layer)
    ]
    if set(kinds) not in ({"full_attention"}, {"sliding_attention"}):
        raise Inexpressible("layer_types that differ between its blocks")
    return window if "sliding_attention" in kinds else None


def _read_rotary(config: Mapping[str, Any]) -> dict[str, Any]:
    """transformers 5 has `rope_parameters`. Before it there were `rope_theta` and `rope_scaling`."""
    rotary = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    base = rotary.pop("rope_theta", config.get("rope_theta", 10_000))
    kind = rotary.pop("rope_type", rotary.pop("type", "default"))
    if kind not in ("default", "llama3"):
        raise Inexpressible(f"rope_type = {kind!r}")
    scaling = {name: rotary.pop(name) for name in LLAMA3_SCALING} if kind == "llama3" else None
    require_values(rotary, dict.fromkeys(rotary, (None,)) | {"partial_rotary_factor": (None, 1)})
    return {"rope_base": float(base), "rope_scaling": scaling}
