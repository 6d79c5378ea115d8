"""RWKV to and from the hub's folders.

RWKV-4 has transformers' own `RwkvForCausalLM`. RWKV-7 has two layouts under one `model_type`, which their tensors'
names tell apart: that of RWKV's releases, which put a prefix on RWKV-LM's names, and flash-linear-attention's (fla).
"""

import re
import warnings
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..conversion import Inexpressible, renamed, require_values
from . import mapping

MODEL_TYPES = ("rwkv", "rwkv7")
Converted = tuple[dict[str, Any], dict[str, Tensor]]

_NAMES4 = {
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
_SETTINGS4 = [
    ("vocab_size", "vocab_size", 50277),
    ("n_layer", "num_hidden_layers", 32),
    ("n_embd", "hidden_size", 4096),
    ("n_ffn", "intermediate_size", None),
    ("ctx_len", "context_length", 1024),
]

_FLA_NAMES = {
    "model.embeddings": "emb",
    "model.layers": "blocks",
    "model.norm": "ln_out",
    "lm_head": "head",
    "pre_norm": "ln0",
    "attn_norm": "ln1",
    "ffn_norm": "ln2",
    "attn.r_proj": "att.receptance",
    "attn.k_proj": "att.key",
    "attn.v_proj": "att.value",
    "attn.o_proj": "att.output",
    "attn.g_norm": "att.ln_x",
    **{
        f"attn.{name}_lora.lora.{part}": f"att.{name}{number}"
        for name in "wavg"
        for number, part in enumerate(["2.bias", "0.weight", "2.weight"])
    },
    "attn": "att",
}
# By our names: the low-rank matrices, which fla holds as [out, in], and the vectors that it holds as [C].
_FLA_TRANSPOSED, _FLA_FLAT = re.compile(r"att\.[wavg][12]$"), re.compile(r"(att\.([wav]0|k_k|k_a)|ffn\.x_k)$")
_SIZES7 = {
    "vocab_size": "vocab_size",
    "n_layer": "num_hidden_layers",
    "n_embd": "hidden_size",
    "n_ffn": "intermediate_size",
    "head_size": "head_dim",
}
_RANKS7 = {"w": "decay_low_rank_dim", "a": "a_low_rank_dim", "v": "v_low_rank_dim", "g": "gate_low_rank_dim"}
_FIXED7 = {
    "norm_eps": 1e-5,
    "norm_bias": True,
    "norm_first": True,
    "hidden_act": "sqrelu",
    "attn": None,  # Blocks with attention, in a hybrid.
    "tie_word_embeddings": False,
}


def from_transformers(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Converted:
    """Settings and tensors for our module, or `Inexpressible`."""
    if config["model_type"] == "rwkv7":
        return _from_hub7(config, tensors)
    settings: dict[str, Any] = {ours: config.get(theirs, default) for ours, theirs, default in _SETTINGS4}
    width = settings["n_embd"]
    require_values(
        config, {"attention_hidden_size": (None, width), "layer_norm_epsilon": (1e-5,), "tie_word_embeddings": (False,)}
    )
    settings |= {"version": 4, "n_ffn": settings["n_ffn"] or 4 * width, "pre_ffn": False, "head_qk": 0}
    return settings, renamed(tensors, _NAMES4)


def to_transformers(settings: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Converted:
    """A config and a state dict for transformers or, from RWKV-7, for flash-linear-attention. Or `Inexpressible`."""
    if settings.get("time_state"):
        raise Inexpressible("RWKV with a tuned state")
    if settings["version"] == 7:
        return _to_fla(settings, tensors)
    if settings["version"] != 4:
        raise Inexpressible(f"RWKV-{settings['version']}")
    for name in ("pre_ffn", "head_qk"):
        if settings[name]:
            raise Inexpressible(f"RWKV-4 with {name}")
    config = {theirs: settings[ours] for ours, theirs, _ in _SETTINGS4}
    # Its halving of the residual stream, a guard for float16, changes the logits slightly through the norms' epsilon.
    return config | {"model_type": "rwkv", "rescale_every": 0}, renamed(tensors, _NAMES4, backwards=True)


def _from_hub7(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Converted:
    require_values(config, {key: (value,) for key, value in _FIXED7.items()})
    width, depth = config["hidden_size"], config["num_hidden_layers"]
    require_values(config, {"value_dim": (None, width, [width] * depth)})
    is_fla = "model.embeddings.weight" in tensors
    named = _from_fla(tensors) if is_fla else {name.removeprefix("rwkv7."): x for name, x in tensors.items()}
    # Where the config and the tensors disagree, the check of the tensors' shapes then says so.
    settings = mapping.read_settings(named) | {ours: config[key] for ours, key in _SIZES7.items() if config.get(key)}
    if is_fla:
        _note_head_norm(settings["head_size"])
    return settings, mapping.from_file(named)


def _from_fla(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    named: dict[str, Tensor] = {}
    for name, x in renamed(tensors, _FLA_NAMES).items():
        if name.endswith("att.x_x"):  # Older files stack the six blends.
            named |= {name[:-1] + part: row.view(1, 1, -1) for part, row in zip("rwkvag", x, strict=True)}
        else:
            named[name] = x.t() if _FLA_TRANSPOSED.search(name) else x.view(1, 1, -1) if _FLA_FLAT.search(name) else x
    return named


def _to_fla(settings: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Converted:
    _note_head_norm(settings["head_size"])
    config = {key: settings[ours] for ours, key in _SIZES7.items()}
    config |= {key: settings["ranks"][name] for name, key in _RANKS7.items()}
    config |= _FIXED7 | {
        "model_type": "rwkv7",
        "architectures": ["RWKV7ForCausalLM"],
        "max_position_embeddings": settings["ctx_len"],
        "fuse_norm": False,  # Its fused norm of the keys has another epsilon than RWKV-LM's.
    }
    shaped = {
        name: x.t() if _FLA_TRANSPOSED.search(name) else x.flatten() if _FLA_FLAT.search(name) else x
        for name, x in tensors.items()
        if name not in mapping.UNUSED7
    }
    return config, renamed(shaped, _FLA_NAMES, backwards=True)


def _note_head_norm(head_size: int) -> None:
    if head_size != 64:
        warnings.warn(
            f"With heads of {head_size}, flash-linear-attention norms each head with an epsilon of {head_size}e-5, "
            "where RWKV-LM and lm-modules use 64e-5. Its logits therefore differ from ours.",
            stacklevel=1,
        )
