"""nanoGPT to and from transformers' `GPT2LMHeadModel`, which has the same names but stores its matrices transposed."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..conversion import Inexpressible, require_values
from .mapping import from_nanogpt, to_nanogpt

MODEL_TYPES = ("gpt2",)

# Each has the same name on both sides. The values are transformers' defaults.
_SIZES = {"vocab_size": 50257, "n_layer": 12, "n_embd": 768, "n_head": 12, "n_positions": 1024}
_DROPOUTS = ("embd_pdrop", "attn_pdrop", "resid_pdrop")
_GELUS = {"gelu": "exact", "gelu_new": "tanh", "gelu_pytorch_tanh": "tanh"}


def from_transformers(
    config: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Settings and tensors for our module, or `Inexpressible`."""
    settings: dict[str, Any] = {name: config.get(name, default) for name, default in _SIZES.items()}
    dropout = config.get(_DROPOUTS[0], 0.1)
    require_values(
        dict.fromkeys(_DROPOUTS, 0.1) | dict(config),
        {
            "activation_function": tuple(_GELUS),
            "n_inner": (None, 4 * settings["n_embd"]),
            "layer_norm_epsilon": (1e-5,),
            "scale_attn_weights": (True,),
            "scale_attn_by_inverse_layer_idx": (False,),
            "reorder_and_upcast_attn": (False,),
            "add_cross_attention": (False,),
            "tie_word_embeddings": (True,),
            **dict.fromkeys(_DROPOUTS, (dropout,)),  # We have one rate for all three.
        },
    )
    settings |= {"bias": True, "gelu": _GELUS[config.get("activation_function", "gelu_new")], "dropout": dropout}

    # OpenAI's own files are of the bare `GPT2Model`, without the prefix.
    named = {
        name if name.startswith(("transformer.", "lm_head.")) else f"transformer.{name}": x
        for name, x in tensors.items()
    }
    head = named.get("lm_head.weight")
    if head is not None and not torch.equal(head, named.setdefault("transformer.wte.weight", head)):
        raise Inexpressible("a head that differs from the embedding")
    return settings, _transposed(from_nanogpt(named))


def to_transformers(
    settings: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """A config and a state dict for transformers."""
    config = {name: settings[name] for name in _SIZES} | dict.fromkeys(_DROPOUTS, settings["dropout"])
    config |= {"model_type": "gpt2", "activation_function": "gelu" if settings["gelu"] == "exact" else "gelu_new"}
    # GPT-2 always has biases.
    zeros = {
        name.removesuffix("weight") + "bias": weight.new_zeros(len(weight))
        for name, weight in tensors.items()
        if name.endswith(".weight") and name not in ("head.weight", "wpe.weight")
    }
    return config, to_nanogpt(_transposed(zeros | dict(tensors)))


def _transposed(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: x.T if name.startswith("blocks.") and x.ndim == 2 else x for name, x in tensors.items()}
