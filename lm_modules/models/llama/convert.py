"""LLaMA's weights in the formats of lit-llama, transformers (Llama, Mistral, Qwen2, Qwen3) and llama.cpp."""

import warnings
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...errors import UserError
from ..conversion import (
    TRANSFORMER_GGUF_NAMES,
    TRANSFORMER_HF_NAMES,
    TRANSFORMER_HF_SETTINGS,
    Converter,
    GGUFMetadata,
    LazyTensors,
    Settings,
    Tensors,
    Unsupported,
    count_blocks,
    inverted,
    rename,
    renamed,
    require_heads,
    require_values,
    tie_head,
    with_base_prefix,
)
from ..layers.rope import LLAMA3_SCALING, rope_cos_sin
from .config import SIZES

LIT_LLAMA_NAMES = {
    "emb": "transformer.wte",
    "blocks": "transformer.h",
    "norm.weight": "transformer.ln_f.scale",
    "head": "lm_head",
    "att_norm.weight": "rms_1.scale",
    "ffn_norm.weight": "rms_2.scale",
    "att.qkv": "attn.c_attn",  # It stacks the query, key and value projections.
    "att.output": "attn.c_proj",
    "ffn.gate": "mlp.c_fc1",
    "ffn.up": "mlp.c_fc2",
    "ffn.down": "mlp.c_proj",
}

_LLAMA_DEFAULTS = {
    "vocab_size": 32000,
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_key_value_heads": None,
    "intermediate_size": 11008,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "attention_dropout": 0.0,
}
_MISTRAL_DEFAULTS = _LLAMA_DEFAULTS | {
    "num_key_value_heads": 8,
    "intermediate_size": 14336,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}
_QWEN_DEFAULTS = _LLAMA_DEFAULTS | {
    "vocab_size": 151936,
    "num_key_value_heads": 32,
    "intermediate_size": 22016,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}


class LLaMAConverter(Converter):
    settings_not_in_shapes = ("rope_base", "rope_scaling", "norm_eps", "sliding_window")

    hf_defaults = {
        "llama": _LLAMA_DEFAULTS,
        "mistral": _MISTRAL_DEFAULTS,
        "qwen2": _QWEN_DEFAULTS,
        "qwen3": _QWEN_DEFAULTS | {"head_dim": 128},
    }
    hf_settings = TRANSFORMER_HF_SETTINGS
    hf_allowed = {"hidden_act": ("silu", "swish"), "mlp_bias": (False,), "partial_rotary_factor": (None, 1)}
    hf_names = TRANSFORMER_HF_NAMES

    gguf_architecture = "llama"
    gguf_settings = {
        "n_positions": "context_length",
        "n_ffn": "feed_forward_length",
        "vocab_size": "vocab_size",
        "n_head": "attention.head_count",
        "n_kv_head": "attention.head_count_kv",
    }
    gguf_names = TRANSFORMER_GGUF_NAMES

    def recognizes(self, tensors: Tensors) -> bool:
        return "transformer.h.0.rms_1.scale" in tensors or "blocks.0.att_norm.weight" in tensors

    def from_upstream(
        self, tensors: Tensors, n_head: int | None = None, model_args: Settings | None = None
    ) -> tuple[dict[str, Any], Tensors]:
        ours = renamed(tensors, inverted(LIT_LLAMA_NAMES))
        interleaved = []
        for name in [name for name in ours if ".qkv." in name]:
            query, key, value = (name.replace("qkv", part) for part in ("query", "key", "value"))
            ours[query], ours[key], ours[value] = ours.pop(name).chunk(3)
            interleaved += [query, key]

        vocab_size, n_embd = ours["head.weight"].shape
        n_layer = count_blocks(ours)
        if n_head is None:
            published = {(depth, width): heads for depth, heads, width in SIZES.values()}
            n_head = published.get((n_layer, n_embd))
        n_head = require_heads(n_head)
        width = len(ours["blocks.0.att.query.weight"])
        kv_width = len(ours["blocks.0.att.key.weight"])
        if width % (2 * n_head) or kv_width % (width // n_head):
            raise UserError(f"its width of {width} does not divide into {n_head} heads. Check n_head.")
        settings = {
            "vocab_size": vocab_size,
            "n_layer": n_layer,
            "n_embd": n_embd,
            "n_head": n_head,
            "n_kv_head": kv_width // (width // n_head),
            "n_ffn": len(ours["blocks.0.ffn.up.weight"]),
            "tie_head": "emb.weight" not in ours,
            "head_size": None if width == n_embd else width // n_head,
            "qkv_bias": "blocks.0.att.query.bias" in ours,
            "qk_norm": "blocks.0.att.query_norm.weight" in ours,
        }
        return settings, LazyTensors(ours, dict.fromkeys(interleaved, partial(_deinterleave, n_head=n_head)))

    def implied_settings(self, settings: Settings) -> dict[str, Any]:
        shape = tuple(settings.get(name) for name in ("n_layer", "n_head", "n_embd"))
        size_by_shape: dict[Any, str] = {published: size for size, published in SIZES.items()}
        return {"size": size_by_shape.get(shape)}

    def from_hf(self, config: Settings, tensors: Tensors) -> tuple[dict[str, Any], dict[str, Tensor]]:
        model_type = config["model_type"]
        config = {**self.hf_defaults[model_type], **config}
        # Older files hold RoPE's frequencies.
        tensors = {name: tensor for name, tensor in tensors.items() if not name.endswith(".inv_freq")}
        settings, ours = super().from_hf(config, with_base_prefix(tensors, "model."))
        if model_type != "qwen2":  # This key gives the output projection a bias too. Qwen2 does not read it.
            require_values(config, {"attention_bias": (False,)})
        head_size = config.get("head_dim")
        if head_size == settings["n_embd"] // settings["n_head"]:
            head_size = None
        settings |= _rope_from_hf(config) | {
            "n_kv_head": settings["n_kv_head"] or settings["n_head"],
            "dropout": settings["dropout"] or 0.0,
            "head_size": head_size,
            "qkv_bias": model_type == "qwen2",
            "qk_norm": model_type == "qwen3",
            "sliding_window": _window_from_hf(config),
            "model_type": "mistral" if model_type == "mistral" else None,
        }
        return settings, tie_head(settings, ours)

    def to_hf(self, settings: Settings, tensors: Tensors) -> tuple[dict[str, Any], dict[str, Tensor]]:
        if settings["qkv_bias"] and settings["qk_norm"]:
            raise Unsupported("a LLaMA with both qkv_bias and qk_norm")
        config, theirs = super().to_hf(settings, {"emb.weight": tensors["head.weight"], **tensors})
        config["head_dim"] = _head_size(settings)
        config["rope_parameters"] = _rope_to_hf(settings)
        window = settings["sliding_window"]
        if settings["qkv_bias"] or settings["qk_norm"]:
            config["model_type"] = "qwen2" if settings["qkv_bias"] else "qwen3"
            if window:
                config |= {"use_sliding_window": True, "sliding_window": window, "max_window_layers": 0}
        elif window or settings["model_type"] == "mistral":
            config |= {"model_type": "mistral", "sliding_window": window}
        return config, theirs

    def gguf_metadata(self, settings: Settings) -> tuple[str, GGUFMetadata]:
        _, metadata = super().gguf_metadata(settings)
        window = settings["sliding_window"]
        if window and window < settings["n_positions"]:
            metadata["context_length"] = window
            warnings.warn(
                "llama.cpp has no sliding window for this model, "
                f"so the file's context is the window's {window:,} tokens.",
                stacklevel=2,
            )
        for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            metadata[key] = _head_size(settings)
        metadata["attention.layer_norm_rms_epsilon"] = float(settings["norm_eps"])
        metadata["rope.freq_base"] = float(settings["rope_base"])
        return _gguf_architecture(settings), metadata

    def to_gguf(self, settings: Settings, tensors: Tensors) -> Iterator[tuple[str, Tensor]]:
        interleaves = _gguf_architecture(settings) == "llama"  # Its Qwens pair RoPE's channels as we do.
        heads = {"query": settings["n_head"], "key": settings["n_kv_head"]}
        for name, tensor in tensors.items():
            layer = name.split(".")[-2]
            if interleaves and layer in heads:
                tensor = interleave(tensor, heads[layer])
            if name == "head.weight" and settings["tie_head"]:
                name = "emb.weight"
            yield rename(name, self.gguf_names), tensor
        if settings["rope_scaling"]:
            scaled = _rope_frequencies(settings, settings["rope_scaling"])
            yield "rope_freqs.weight", _rope_frequencies(settings, None) / scaled


def interleave(rows: Tensor, n_head: int) -> Tensor:
    """Reorder a query or key projection for a RoPE that pairs neighbouring channels. Ours pairs a head's halves."""
    return rows.unflatten(0, (n_head, 2, -1)).transpose(1, 2).flatten(0, 2)


def _deinterleave(rows: Tensor, n_head: int) -> Tensor:
    return rows.unflatten(0, (n_head, -1, 2)).transpose(1, 2).flatten(0, 2)


def _head_size(settings: Settings) -> int:
    return settings["head_size"] or settings["n_embd"] // settings["n_head"]


def _window_from_hf(config: Settings) -> int | None:
    """The sliding window. Our model has one in every block or in none."""
    if config["model_type"] == "llama":
        require_values(config, {"sliding_window": (None,)})
    if config["model_type"] in ("llama", "mistral"):
        require_values(config, {"layer_types": (None,)})
        return config.get("sliding_window")

    window = None
    if config.get("use_sliding_window"):
        window = config["sliding_window"]
    layer_types = set(config.get("layer_types") or ())
    if not layer_types:
        for index in range(config["num_hidden_layers"]):
            slides = window and index >= config["max_window_layers"]
            layer_types.add("sliding_attention" if slides else "full_attention")
    if layer_types == {"sliding_attention"}:
        return window
    if layer_types == {"full_attention"}:
        return None
    raise Unsupported("layer_types that differ between its blocks")


def _rope_from_hf(config: Settings) -> dict[str, Any]:
    """RoPE's settings, from transformers 5's `rope_parameters` or the earlier `rope_theta` and `rope_scaling`."""
    rope = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    base = rope.pop("rope_theta", config.get("rope_theta", 10_000))
    rope_type = rope.pop("rope_type", rope.pop("type", "default"))
    scaling = None
    if rope_type == "llama3":
        scaling = {name: rope.pop(name) for name in LLAMA3_SCALING}
    elif rope_type != "default":
        raise Unsupported(f"rope_type = {rope_type!r}")
    require_values(rope, dict.fromkeys(rope, (None,)) | {"partial_rotary_factor": (None, 1)})  # Any key that is left.
    return {"rope_base": float(base), "rope_scaling": scaling}


def _rope_to_hf(settings: Settings) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": settings["rope_base"]}
    if settings["rope_scaling"]:
        rope["rope_type"] = "llama3"
        rope |= {name: float(value) for name, value in settings["rope_scaling"].items()}
        rope["original_max_position_embeddings"] = int(rope["original_max_position_embeddings"])
    return rope


def _rope_frequencies(settings: Settings, scaling: Mapping[str, float] | None) -> Tensor:
    """Each channel pair's angle at position 1."""
    cos, sin = rope_cos_sin(torch.ones(1), _head_size(settings), settings["rope_base"], scaling)
    return torch.atan2(sin, cos).flatten().chunk(2)[1]


def _gguf_architecture(settings: Settings) -> str:
    if settings["qk_norm"]:
        for name in ("qkv_bias", "rope_scaling"):
            if settings[name]:
                raise Unsupported(f"a LLaMA with both qk_norm and {name}")
        return "qwen3"
    # `llama` takes biases too, and unlike `qwen2` it takes RoPE scaling and any head size.
    heads_fill_width = _head_size(settings) * settings["n_head"] == settings["n_embd"]
    if settings["qkv_bias"] and heads_fill_width and not settings["rope_scaling"]:
        return "qwen2"
    return "llama"
