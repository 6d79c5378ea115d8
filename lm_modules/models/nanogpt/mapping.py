"""nanoGPT's weights in its own layout, or in the network's."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..conversion import count_blocks, renamed, require_heads

UNRECORDED = ("gelu",)  # What no shape tells.

_NAMES = {"transformer.wte": "head", "transformer.wpe": "wpe", "transformer.h": "blocks", "transformer.ln_f": "ln_f"}
_MASKS = (".attn.bias", ".attn.masked_bias")

# OpenAI's four sizes, by depth and width.
_HEADS = {(12, 768): 12, (24, 1024): 16, (36, 1280): 20, (48, 1600): 25}


def recognises(tensors: Mapping[str, Tensor]) -> bool:
    return "transformer.wpe.weight" in tensors or ("wpe.weight" in tensors and "head.weight" in tensors)


def read(
    tensors: Mapping[str, Tensor], n_head: int | None, model_args: Mapping[str, Any] | None = None
) -> tuple[dict[str, Any], Mapping[str, Tensor]]:
    """The settings that the shapes and a checkpoint's `model_args` tell, and the tensors under the network's names."""
    ours = from_nanogpt(tensors)
    vocab_size, n_embd = ours["head.weight"].shape
    n_layer, n_positions = count_blocks(ours), len(ours["wpe.weight"])
    model_args = model_args or {}
    settings = {
        "vocab_size": vocab_size,
        "n_layer": n_layer,
        "n_embd": n_embd,
        "n_head": require_heads(model_args.get("n_head", _HEADS.get((n_layer, n_embd)) if n_head is None else n_head)),
        "n_positions": n_positions,
        "ctx_len": n_positions,
        "bias": "ln_f.bias" in ours,
        "dropout": model_args.get("dropout", 0.0),
    }
    return settings, ours


def from_nanogpt(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Rename, and leave out the causal masks and the second name of the tied matrix."""
    kept = {name: x for name, x in tensors.items() if not name.endswith(_MASKS) and name != "lm_head.weight"}
    return renamed(kept, _NAMES)


def to_nanogpt(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return renamed(tensors, _NAMES, backwards=True) | {"lm_head.weight": tensors["head.weight"]}
