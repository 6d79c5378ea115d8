"""Qwen3.5's weights in the formats of transformers and llama.cpp.

A published checkpoint has the language model beside a vision tower and a block that drafts further tokens (`mtp`).
Those two pass through training unchanged.
"""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..conversion import (
    TRANSFORMER_GGUF_NAMES,
    TRANSFORMER_HF_NAMES,
    TRANSFORMER_HF_SETTINGS,
    Converter,
    GGUFMetadata,
    Settings,
    Tensors,
    Unsupported,
    rename,
    require_values,
    tie_head,
    with_base_prefix,
)
from .config import ATTENTION, periodic_layer_types

_WHOLE, _TEXT = "qwen3_5", "qwen3_5_text"  # The model types with and without the vision tower.
_TEXT_PREFIX = "model.language_model."
_DEFAULTS = {
    "vocab_size": 248320,
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "intermediate_size": 12288,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "attention_dropout": 0.0,
    "layer_types": None,
}
# What the drafting block has beside the tensors of an attention block, by llama.cpp's names.
_DRAFT_NAMES = {
    "mtp.fc.weight": "nextn.eh_proj.weight",
    "mtp.pre_fc_norm_embedding.weight": "nextn.enorm.weight",
    "mtp.pre_fc_norm_hidden.weight": "nextn.hnorm.weight",
    "mtp.norm.weight": "nextn.shared_head_norm.weight",
}


class Qwen35Converter(Converter):
    hf_defaults = {_TEXT: _DEFAULTS, _WHOLE: _DEFAULTS}
    hf_settings = TRANSFORMER_HF_SETTINGS | {
        "head_size": "head_dim",
        "layer_types": "layer_types",
        "delta_key_heads": "linear_num_key_heads",
        "delta_value_heads": "linear_num_value_heads",
        "delta_key_size": "linear_key_head_dim",
        "delta_value_size": "linear_value_head_dim",
        "conv_size": "linear_conv_kernel_dim",
    }
    hf_allowed = {"hidden_act": ("silu", "swish"), "attention_bias": (False,), "attn_output_gate": (True,)}
    hf_names = TRANSFORMER_HF_NAMES | {"linear_attn.out_norm": "linear_attn.norm"}
    hf_passthrough = ("model.visual.", "mtp.")

    gguf_architecture = "qwen35"
    gguf_settings = {
        "n_positions": "context_length",
        "n_ffn": "feed_forward_length",
        "n_head": "attention.head_count",
        "n_kv_head": "attention.head_count_kv",
        "head_size": "attention.key_length",
        "conv_size": "ssm.conv_kernel",
        "delta_key_size": "ssm.state_size",
        "delta_key_heads": "ssm.group_count",
        "delta_value_heads": "ssm.time_step_rank",
    }
    gguf_names = TRANSFORMER_GGUF_NAMES | {
        "ffn_norm": "post_attention_norm",
        "linear_attn.in_proj_qkv": "attn_qkv",
        "linear_attn.in_proj_z": "attn_gate",
        "linear_attn.in_proj_b": "ssm_beta",
        "linear_attn.in_proj_a": "ssm_alpha",
        "linear_attn.dt_bias": "ssm_dt.bias",
        "linear_attn.A_log": "ssm_a",
        "linear_attn.conv1d": "ssm_conv1d",
        "linear_attn.out_norm": "ssm_norm",
        "linear_attn.out_proj": "ssm_out",
    }
    gguf_float32 = re.compile(r"ssm_conv1d")

    def from_hf(self, config: Settings, tensors: Tensors) -> tuple[dict[str, Any], dict[str, Tensor]]:
        text = {**(config.get("text_config") or {})} if config["model_type"] == _WHOLE else dict(config)
        text["model_type"] = _TEXT
        text["tie_word_embeddings"] = bool(config.get("tie_word_embeddings") or text.get("tie_word_embeddings"))
        tensors = {name.replace(_TEXT_PREFIX, "model.", 1): tensor for name, tensor in tensors.items()}
        settings, ours = super().from_hf(text, with_base_prefix(tensors, "model."))
        if settings["layer_types"] is None:
            settings["layer_types"] = periodic_layer_types(settings["n_layer"], text.get("full_attention_interval", 4))
        settings |= _rope_from_hf(text) | {"source_config": dict(config), "dropout": settings["dropout"] or 0.0}
        return settings, tie_head(settings, ours)

    def to_hf(self, settings: Settings, tensors: Tensors) -> tuple[dict[str, Any], dict[str, Tensor]]:
        text, theirs = super().to_hf(settings, {"emb.weight": tensors["head.weight"], **tensors})
        source = settings["source_config"] or {}
        is_whole = source.get("model_type") == _WHOLE
        source_text = (source.get("text_config") or {}) if is_whole else source
        rope = {"rope_type": "default", "rope_theta": settings["rope_base"]}
        rope["partial_rotary_factor"] = settings["rope_share"]
        text = source_text | text | {"rope_parameters": (source_text.get("rope_parameters") or {}) | rope}
        if not is_whole:
            return text, theirs
        config = source | {"text_config": text, "tie_word_embeddings": settings["tie_head"]}
        return config, {re.sub(r"^model\.", _TEXT_PREFIX, name): tensor for name, tensor in theirs.items()}

    def passthrough_to_gguf(self, settings: Settings, passthrough: Tensors) -> dict[str, str]:
        """llama.cpp takes the drafting block as one more block, if it is all there."""
        block = f"blocks.{settings['n_layer']}."
        names = {name: block + ours for name, ours in _DRAFT_NAMES.items()}
        for ours, theirs in self.hf_names.items():
            if ours.startswith(("att", "ffn")):
                names[f"mtp.layers.0.{theirs}.weight"] = f"{block}{ours}.weight"
        return names if names.keys() <= passthrough.keys() else {}

    def gguf_metadata(self, settings: Settings) -> tuple[str, GGUFMetadata]:
        kinds = settings["layer_types"]
        interval = kinds.index(ATTENTION) + 1 if ATTENTION in kinds else 0
        if interval < 2 or kinds != periodic_layer_types(len(kinds), interval):
            raise Unsupported("layer_types in which attention does not follow Gated DeltaNet at a fixed interval")
        if settings["delta_key_size"] != settings["delta_value_size"]:
            raise Unsupported("a delta_key_size other than delta_value_size")
        architecture, metadata = super().gguf_metadata(settings)
        pairs = int(settings["head_size"] * settings["rope_share"]) // 2
        metadata |= {
            "attention.value_length": settings["head_size"],
            "attention.layer_norm_rms_epsilon": float(settings["norm_eps"]),
            "full_attention_interval": interval,
            "ssm.inner_size": settings["delta_value_heads"] * settings["delta_value_size"],
            "rope.freq_base": float(settings["rope_base"]),
            "rope.dimension_count": 2 * pairs,
            # The pairs take turns between time, height and width, which for text are all the position.
            "rope.dimension_sections": [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0],
        }
        if settings.get("gguf_passthrough"):
            metadata |= {"block_count": settings["n_layer"] + 1, "nextn_predict_layers": 1}
        return architecture, metadata

    def to_gguf(self, settings: Settings, tensors: Tensors) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in tensors.items():
            if ".linear_attn." in name:
                tensor = _delta_to_gguf(name, tensor, settings)
            elif name.endswith("norm.weight"):
                tensor = tensor.float() + 1
            if name == "head.weight" and settings["tie_head"]:
                name = "emb.weight"
            yield rename(name, self.gguf_names), tensor


def _rope_from_hf(text: Settings) -> dict[str, float]:
    rope = dict(text.get("rope_scaling") or text.get("rope_parameters") or {})
    base = rope.pop("rope_theta", text.get("rope_theta", 10_000))
    share = rope.pop("partial_rotary_factor", text.get("partial_rotary_factor", 0.25))
    for key in ("mrope_section", "mrope_interleaved"):  # They concern images.
        rope.pop(key, None)
    require_values(rope, dict.fromkeys(["rope_type", "type"], ("default",)))
    require_values(rope, {key: (None,) for key in rope if key not in ("rope_type", "type")})
    return {"rope_base": float(base), "rope_share": float(share)}


def _delta_to_gguf(name: str, tensor: Tensor, settings: Settings) -> Tensor:
    """Here a key head serves consecutive value heads. In llama.cpp the key heads repeat, one after another."""

    def tiled(x: Tensor, dim: int = 0) -> Tensor:
        groups = settings["delta_key_heads"], settings["delta_value_heads"] // settings["delta_key_heads"]
        return x.unflatten(dim, (*groups, -1)).transpose(dim, dim + 1).flatten(dim, dim + 2)

    if name.endswith(".out_norm.weight"):
        return tensor
    if name.endswith(".out_proj.weight"):
        return tiled(tensor, 1)
    if name.endswith((".in_proj_qkv.weight", ".conv1d.weight")):
        values = settings["delta_value_heads"] * settings["delta_value_size"]
        return torch.cat((tensor[:-values], tiled(tensor[-values:]))).flatten(1)
    return tiled(-tensor.float().exp() if name.endswith(".A_log") else tensor)
