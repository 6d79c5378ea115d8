"""RWKV-LM's weight files: flat state dicts with no settings. The network has the same tensor names."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...errors import UserError

PREFIX = "_forward_module."  # Lightning's DeepSpeed wrapper leaves this on every key.
UNRECORDED = ()  # The shapes tell every setting.
UNUSED7 = ("blocks.0.att.v0", "blocks.0.att.v1", "blocks.0.att.v2")


def recognises(tensors: Mapping[str, Tensor]) -> bool:
    """Whether these are the weights of some RWKV."""
    return {"emb.weight", "blocks.0.ln0.weight"} <= {name.removeprefix(PREFIX) for name in tensors}


def read(tensors: Mapping[str, Tensor], **_: Any) -> tuple[dict[str, Any], Mapping[str, Tensor]]:
    """The settings that the shapes tell, and the tensors under the network's names."""
    context = {"ctx_len": len(tensors["copy_mask"])} if "copy_mask" in tensors else {}
    return read_settings(tensors) | context, from_file(tensors)


def read_settings(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """The arguments of `RWKV` that the names and shapes settle."""
    shapes = {name.removeprefix(PREFIX): tensor.shape for name, tensor in tensors.items()}
    # Block 0 may lack what the others have, so look at all blocks as one.
    blocks = {name: match for name in shapes if (match := re.fullmatch(r"blocks\.(\d+)\.(.+)", name))}
    shapes |= {match[2]: shapes[name] for name, match in blocks.items()}

    def size(name: str, axis: int) -> int:
        if len(shapes.get(name, ())) < 2:
            raise UserError(f"These RWKV weights are incomplete: they have no matrix {name}.")
        return shapes[name][axis]

    version = _version(shapes)
    settings: dict[str, Any] = {
        "version": version,
        "vocab_size": size("emb.weight", 0),
        "n_layer": 1 + max(int(match[1]) for match in blocks.values()),
        "n_embd": size("emb.weight", 1),
        "n_ffn": size("ffn.key.weight", 0),
        "pre_ffn": "ffnPre.key.weight" in shapes,
        "head_qk": size("head_q.weight", 0) if "head_q.weight" in shapes else 0,
    }
    if version > 4:
        settings["head_size"] = size("att.r_k" if version == 7 else "att.time_faaaa", 1)
        settings["time_state"] = "att.time_state" in shapes
    if version == 6:
        settings["ranks"] = {"mix": size("att.time_maa_w2", 1), "w": size("att.time_decay_w2", 0)}
    if version == 7:
        settings["ranks"] = {name: size(f"att.{name}1", 1) for name in "wag"}
        settings["ranks"]["v"] = size("att.v1", 1) if "att.v1" in shapes else 32  # One block alone never uses it.
    return settings


def _version(shapes: Mapping[str, torch.Size]) -> int:
    for mark, version in ("att.k_k", 7), ("att.time_maa_x", 6), ("att.gate.weight", 5):
        # Version 5.1 has the gate too, but one decay a head.
        if mark in shapes and (version != 5 or shapes.get("att.time_decay", ())[1:] not in ((), (1,))):
            return version
    if "att.ln_x.weight" not in shapes and ("att.time_first" in shapes or "ffnPre.key.weight" in shapes):
        return 4
    raise UserError("These weights are of an RWKV other than 4, 5.2, 6 and 7, which are the versions that load here.")


def from_file(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A file's tensors as the network's state dict. Nothing is copied or read."""
    named = {name.removeprefix(PREFIX): tensor for name, tensor in tensors.items()}
    named.pop("copy_mask", None)
    settings = read_settings(named)
    if settings["version"] == 7:
        width, rank = settings["n_embd"], settings["ranks"]["v"]
        for name, shape in zip(UNUSED7, [(1, 1, width), (width, rank), (rank, width)], strict=True):
            named.setdefault(name, named["emb.weight"].new_zeros(shape))
    return named


def to_file(tensors: Mapping[str, Tensor], ctx_len: int) -> dict[str, Tensor]:
    """The network's state dict as RWKV-LM's trainer expects it for that context length."""
    if "head_q.weight" not in tensors:
        return dict(tensors)
    return {**tensors, "copy_mask": tensors["head_q.weight"].new_ones(ctx_len, ctx_len).tril()}
