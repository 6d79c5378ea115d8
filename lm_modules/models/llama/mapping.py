"""LLaMA's weights in a file without settings: lit-llama's layout, or the network's own."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...errors import UserError
from ..conversion import Converted, count_blocks, renamed, require_heads
from .module import SIZES

UNRECORDED = ("rope_base", "rope_scaling", "norm_eps", "sliding_window")  # What no shape tells.

_LIT_LLAMA = {
    "transformer.wte": "emb",
    "transformer.h": "blocks",
    "transformer.ln_f.scale": "norm.weight",
    "lm_head": "head",
    "rms_1.scale": "att_norm.weight",
    "rms_2.scale": "ffn_norm.weight",
    "attn.c_attn": "att.stacked",
    "attn.c_proj": "att.output",
    "mlp.c_fc1": "ffn.gate",
    "mlp.c_fc2": "ffn.up",
    "mlp.c_proj": "ffn.down",
}
_STACKED = ("query", "key", "value")


def recognises(tensors: Mapping[str, Tensor]) -> bool:
    return "transformer.h.0.rms_1.scale" in tensors or "blocks.0.att_norm.weight" in tensors


def read(tensors: Mapping[str, Tensor], n_head: int | None, **_: Any) -> tuple[dict[str, Any], Mapping[str, Tensor]]:
    """The settings that the shapes tell, and the tensors under the network's names."""
    ours = renamed(tensors, _LIT_LLAMA)
    stacked = [name for name in ours if ".stacked." in name]
    for name in stacked:
        ours |= {
            name.replace("stacked", part): rows for part, rows in zip(_STACKED, ours.pop(name).chunk(3), strict=True)
        }

    vocab_size, n_embd = ours["head.weight"].shape
    n_layer = count_blocks(ours)
    published = {(depth, width): heads for depth, heads, width in SIZES.values()}
    n_head = require_heads(published.get((n_layer, n_embd)) if n_head is None else n_head)
    width, kv_width = len(ours["blocks.0.att.query.weight"]), len(ours["blocks.0.att.key.weight"])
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
    turned = [name.replace("stacked", part) for name in stacked for part in ("query", "key")]
    return settings, Converted(ours, dict.fromkeys(turned, partial(_regroup, n_head=n_head, inner=(-1, 2))))


def to_lit_llama(tensors: Mapping[str, Tensor], n_head: int) -> dict[str, Tensor]:
    """The inverse of `read`, for a model without grouped queries or a tied head."""
    theirs = dict(tensors)
    for index in range(count_blocks(tensors)):
        query, key, value = (theirs.pop(f"blocks.{index}.att.{part}.weight") for part in _STACKED)
        turned = [to_neighbours(rows, n_head) for rows in (query, key)]
        theirs[f"blocks.{index}.att.stacked.weight"] = torch.cat([*turned, value])
    return renamed(theirs, _LIT_LLAMA, backwards=True)


def to_neighbours(rows: Tensor, n_head: int) -> Tensor:
    """A query's or key's rows, for code that turns neighbouring channels together."""
    return _regroup(rows, n_head, inner=(2, -1))


def _regroup(weight: Tensor, n_head: int, inner: tuple[int, int]) -> Tensor:
    """Transpose each head's rows, seen as `inner`: lit-llama pairs neighbouring channels, and we pair halves."""
    return weight.unflatten(0, (n_head, *inner)).transpose(1, 2).flatten(0, 2)
