"""NanoGPT's weights in the formats of nanoGPT itself, transformers' GPT-2 and llama.cpp."""

import re
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..conversion import (
    Converter,
    GGUFMetadata,
    Settings,
    Tensors,
    Unsupported,
    count_blocks,
    inverted,
    rename,
    renamed,
    require_heads,
    require_values,
    with_base_prefix,
)

# nanoGPT and transformers share these. Both also store the tied matrix under a second name, `lm_head`.
NAMES = {"head": "transformer.wte", "wpe": "transformer.wpe", "blocks": "transformer.h", "ln_f": "transformer.ln_f"}

_PUBLISHED_HEADS = {(12, 768): 12, (24, 1024): 16, (36, 1280): 20, (48, 1600): 25}  # By depth and width.
_GPT2_SIZES = {"vocab_size": 50257, "n_layer": 12, "n_embd": 768, "n_head": 12, "n_positions": 1024}
_GPT2_DROPOUTS = ("embd_pdrop", "attn_pdrop", "resid_pdrop")  # We have one rate for all three.
_GELU_BY_ACTIVATION = {"gelu": "exact", "gelu_new": "tanh", "gelu_pytorch_tanh": "tanh"}


class NanoGPTConverter(Converter):
    settings_not_in_shapes = ("gelu",)

    hf_defaults = {"gpt2": {**_GPT2_SIZES, **dict.fromkeys(_GPT2_DROPOUTS, 0.1), "activation_function": "gelu_new"}}
    hf_settings = {name: name for name in _GPT2_SIZES} | {"dropout": "embd_pdrop"}
    hf_allowed = {
        "activation_function": tuple(_GELU_BY_ACTIVATION),
        "layer_norm_epsilon": (1e-5,),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "reorder_and_upcast_attn": (False,),
        "add_cross_attention": (False,),
        "tie_word_embeddings": (True,),
    }
    hf_names = NAMES
    hf_transposes = True

    gguf_architecture = "gpt2"
    gguf_settings = {"n_positions": "context_length", "n_head": "attention.head_count"}
    gguf_names = {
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
    gguf_float32 = re.compile(r"position_embd\.weight$")  # llama.cpp adds this matrix, and does not multiply by it.

    def recognizes(self, tensors: Tensors) -> bool:
        return "transformer.wpe.weight" in tensors or ("wpe.weight" in tensors and "head.weight" in tensors)

    def from_upstream(
        self, tensors: Tensors, n_head: int | None = None, model_args: Settings | None = None
    ) -> tuple[dict[str, Any], Tensors]:
        ours = renamed(_without_masks_and_head(tensors), inverted(NAMES))
        vocab_size, n_embd = ours["head.weight"].shape
        n_layer = count_blocks(ours)
        n_positions = len(ours["wpe.weight"])
        if n_head is None:
            n_head = _PUBLISHED_HEADS.get((n_layer, n_embd))
        model_args = model_args or {}
        settings = {
            "vocab_size": vocab_size,
            "n_layer": n_layer,
            "n_embd": n_embd,
            "n_head": require_heads(model_args.get("n_head", n_head)),
            "n_positions": n_positions,
            "ctx_len": n_positions,
            "bias": "ln_f.bias" in ours,
            "dropout": model_args.get("dropout", 0.0),
        }
        return settings, ours

    def from_hf(self, config: Settings, tensors: Tensors) -> tuple[dict[str, Any], dict[str, Tensor]]:
        config = {**self.hf_defaults["gpt2"], **config}
        tensors = with_base_prefix(tensors, "transformer.")
        head = tensors.get("lm_head.weight")
        if head is not None:
            tensors.setdefault("transformer.wte.weight", head)
        settings, ours = super().from_hf(config, _without_masks_and_head(tensors))
        require_values(config, {"n_inner": (None, 4 * settings["n_embd"])})
        require_values(config, dict.fromkeys(_GPT2_DROPOUTS, (settings["dropout"],)))
        if head is not None and not torch.equal(head, ours["head.weight"]):
            raise Unsupported("a head that differs from the embedding")
        settings["bias"] = True
        settings["gelu"] = _GELU_BY_ACTIVATION[config["activation_function"]]
        return settings, _with_blocks_transposed(ours)

    def to_hf(self, settings: Settings, tensors: Tensors) -> tuple[dict[str, Any], dict[str, Tensor]]:
        config, theirs = super().to_hf(settings, _with_blocks_transposed(dict(_with_biases(settings, tensors))))
        config |= dict.fromkeys(_GPT2_DROPOUTS, settings["dropout"])
        config["activation_function"] = "gelu" if settings["gelu"] == "exact" else "gelu_new"
        theirs["lm_head.weight"] = theirs["transformer.wte.weight"]
        return config, theirs

    def gguf_metadata(self, settings: Settings) -> tuple[str, GGUFMetadata]:
        if settings["gelu"] == "exact":
            warnings.warn(
                "llama.cpp has only GELU's tanh form, which is within 5e-4 of this model's exact one. "
                "A model trained with gelu: tanh avoids that difference.",
                stacklevel=2,
            )
        architecture, metadata = super().gguf_metadata(settings)
        metadata["feed_forward_length"] = 4 * settings["n_embd"]
        metadata["attention.layer_norm_epsilon"] = 1e-5
        return architecture, metadata

    def to_gguf(self, settings: Settings, tensors: Tensors) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in _with_biases(settings, tensors):
            yield rename(name, self.gguf_names), tensor


def _without_masks_and_head(tensors: Tensors) -> dict[str, Tensor]:
    """Leave out the causal masks, and the second name of the tied matrix."""
    unused = (".attn.bias", ".attn.masked_bias", "lm_head.weight")
    return {name: tensor for name, tensor in tensors.items() if not name.endswith(unused)}


def _with_biases(settings: Settings, tensors: Tensors) -> Iterator[tuple[str, Tensor]]:
    """The tensors, with zeros for the biases of a model that has none. transformers and llama.cpp require them."""
    for name, tensor in tensors.items():
        yield name, tensor
        if not settings["bias"] and name not in ("head.weight", "wpe.weight"):
            yield name.removesuffix("weight") + "bias", tensor.new_zeros(len(tensor))


def _with_blocks_transposed(tensors: Tensors) -> dict[str, Tensor]:
    result = dict(tensors)
    for name, tensor in tensors.items():
        if name.startswith("blocks.") and tensor.ndim == 2:
            result[name] = tensor.T
    return result
