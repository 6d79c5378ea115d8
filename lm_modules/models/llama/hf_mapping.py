"""LLaMA to and from transformers' `LlamaForCausalLM`."""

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
    "mlp.gate_proj": "ffn.gate",
    "mlp.up_proj": "ffn.up",
    "mlp.down_proj": "ffn.down",
}

# Our setting, transformers' key, and its default there.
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


def from_transformers(
    config: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Settings and tensors for our module, or `Inexpressible`."""
    settings: dict[str, Any] = {ours: config.get(theirs, default) for ours, theirs, default in _SETTINGS}
    settings["n_kv_head"] = settings["n_kv_head"] or settings["n_head"]
    settings["dropout"] = settings["dropout"] or 0.0
    require_values(
        config,
        {
            "hidden_act": ("silu", "swish"),
            "attention_bias": (False,),
            "mlp_bias": (False,),
            "head_dim": (None, settings["n_embd"] // settings["n_head"]),
            "partial_rotary_factor": (None, 1),
            "sliding_window": (None,),
        },
    )
    settings |= _read_rotary(config)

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
    """A config and a state dict for transformers."""
    rotary = {"rope_type": "llama3" if settings["rope_scaling"] else "default", "rope_theta": settings["rope_base"]}
    config = {theirs: settings[ours] for ours, theirs, _ in _SETTINGS}
    config |= {"model_type": "llama", "rope_parameters": rotary | (settings["rope_scaling"] or {})}
    if settings["rope_scaling"]:  # transformers wants an integer here, and floats for the rest.
        config["rope_parameters"] |= {name: float(settings["rope_scaling"][name]) for name in LLAMA3_SCALING[:-1]}
        config["rope_parameters"][LLAMA3_SCALING[-1]] = int(settings["rope_scaling"][LLAMA3_SCALING[-1]])
    return config, renamed({"emb.weight": tensors["head.weight"], **tensors}, _NAMES, backwards=True)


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
