"""RWKV's weights in the formats of RWKV-LM, transformers, flash-linear-attention (fla) and llama.cpp.

The network has RWKV-LM's tensor names. On the hub, RWKV-4 is transformers' `RwkvForCausalLM`. RWKV-7 has two layouts
there under one `model_type`: that of RWKV's releases, which put a prefix on RWKV-LM's names, and fla's.
"""

import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ...errors import UserError
from ..conversion import (
    Converter,
    GGUFMetadata,
    Settings,
    Tensors,
    Unsupported,
    inverted,
    rename,
    renamed,
    require_values,
)

UNUSED_IN_V7 = ("blocks.0.att.v0", "blocks.0.att.v1", "blocks.0.att.v2")  # Some files have them, and some do not.

_FLA_NAMES = {
    "emb": "model.embeddings",
    "blocks": "model.layers",
    "ln_out": "model.norm",
    "head": "lm_head",
    "ln0": "pre_norm",
    "ln1": "attn_norm",
    "ln2": "ffn_norm",
    "att.receptance": "attn.r_proj",
    "att.key": "attn.k_proj",
    "att.value": "attn.v_proj",
    "att.output": "attn.o_proj",
    "att.ln_x": "attn.g_norm",
    **{f"att.{name}0": f"attn.{name}_lora.lora.2.bias" for name in "wavg"},
    **{f"att.{name}1": f"attn.{name}_lora.lora.0.weight" for name in "wavg"},
    **{f"att.{name}2": f"attn.{name}_lora.lora.2.weight" for name in "wavg"},
    "att": "attn",
}
_FLA_TRANSPOSED = re.compile(r"att\.[wavg][12]$")  # The low-rank matrices: [in, out] here, and [out, in] in fla.
_FLA_FLAT = re.compile(r"(att\.([wav]0|k_k|k_a)|ffn\.x_k)$")  # [1, 1, width] here, and [width] in fla.
_V7_SETTINGS = {
    "vocab_size": "vocab_size",
    "n_layer": "num_hidden_layers",
    "n_embd": "hidden_size",
    "n_ffn": "intermediate_size",
    "head_size": "head_dim",
}
_V7_RANKS = {"w": "decay_low_rank_dim", "a": "a_low_rank_dim", "v": "v_low_rank_dim", "g": "gate_low_rank_dim"}
_V7_FIXED = {
    "norm_eps": 1e-5,
    "norm_bias": True,
    "norm_first": True,
    "hidden_act": "sqrelu",
    "attn": None,  # The blocks with attention, in a hybrid.
    "tie_word_embeddings": False,
}

# By version: the token-shift weights that llama.cpp stacks into one tensor, in its order, and its keys for the ranks.
_GGUF_STACKED = {6: [f"time_maa_{part}" for part in "wkvrg"], 7: [f"x_{part}" for part in "rwkvag"]}
_GGUF_RANKS = {
    6: {"mix": "time_mix_extra_dim", "w": "time_decay_extra_dim"},
    7: {
        "w": "attention.decay_lora_rank",
        "a": "attention.iclr_lora_rank",
        "v": "attention.value_residual_mix_lora_rank",
        "g": "attention.gate_lora_rank",
    },
}


class RWKVConverter(Converter):
    upstream_format = "rwkv"
    tokenizer_by_vocab_size = {65536: "world"}

    # These tables are RWKV-4's.
    hf_defaults = {
        "rwkv": {
            "vocab_size": 50277,
            "num_hidden_layers": 32,
            "hidden_size": 4096,
            "intermediate_size": None,
            "context_length": 1024,
        },
        "rwkv7": {},
    }
    hf_settings = {
        "vocab_size": "vocab_size",
        "n_layer": "num_hidden_layers",
        "n_embd": "hidden_size",
        "n_ffn": "intermediate_size",
        "ctx_len": "context_length",
    }
    hf_allowed = {"layer_norm_epsilon": (1e-5,), "tie_word_embeddings": (False,)}
    hf_names = {
        "emb": "rwkv.embeddings",
        "blocks": "rwkv.blocks",
        "ln_out": "rwkv.ln_out",
        "ln0": "pre_ln",
        "att": "attention",
        "ffn": "feed_forward",
        "time_mix_k": "time_mix_key",
        "time_mix_v": "time_mix_value",
        "time_mix_r": "time_mix_receptance",
    }
    tokenizer_by_model_type = {"rwkv7": "world"}

    gguf_architecture = "rwkv"  # The version follows.
    gguf_settings = {"n_ffn": "feed_forward_length", "head_size": "wkv.head_size"}
    gguf_names = {
        "emb": "token_embd",
        "blocks.0.ln0": "token_embd_norm",
        "blocks": "blk",
        "ln_out": "output_norm",
        "head": "output",
        "ln1": "attn_norm",
        "ln2": "attn_norm_2",
        "att.ln_x": "att.ln",
        "att.time_maa_x": "att.lerp_x",
        "att.time_maa_w1": "att.w1",
        "att.time_maa_w2": "att.w2",
        "att.time_faaaa": "att.first",
        "att.time_decay": "att.decay",
        "att.time_decay_w1": "att.decay_w1",
        "att.time_decay_w2": "att.decay_w2",
        "ffn.time_maa_k": "ffn.lerp_k",
        "ffn.time_maa_r": "ffn.lerp_r",
        "ffn.x_k": "ffn.lerp_k",
    }
    gguf_float32 = re.compile(r"time_mix_(first|[wavg][12]|decay_w[12])\.weight$")  # They are small and sensitive.

    def recognizes(self, tensors: Tensors) -> bool:
        return _is_state_file(tensors) or ("emb.weight" in tensors and "blocks.0.ln0.weight" in tensors)

    def from_upstream(
        self, tensors: Tensors, n_head: int | None = None, model_args: Settings | None = None
    ) -> tuple[dict[str, Any], Tensors]:
        if _is_state_file(tensors):
            raise UserError("it is an RWKV state. Give it with --state, beside the --weights that it was tuned on.")
        settings = _settings_from_shapes(tensors)
        if "copy_mask" in tensors:
            settings["ctx_len"] = len(tensors["copy_mask"])
        return settings, self.from_flat(tensors)

    def to_flat(self, settings: Settings, tensors: Tensors) -> dict[str, Tensor]:
        flat = dict(tensors)
        if "head_q.weight" in flat:  # RWKV-LM's trainer expects the causal mask of the copying head.
            flat["copy_mask"] = flat["head_q.weight"].new_ones(settings["ctx_len"], settings["ctx_len"]).tril()
        return flat

    def from_flat(self, tensors: Tensors) -> dict[str, Tensor]:
        ours = {name: tensor for name, tensor in tensors.items() if name != "copy_mask"}
        settings = _settings_from_shapes(ours)
        if settings["version"] == 7:
            width, rank = settings["n_embd"], settings["ranks"]["v"]
            for name, shape in zip(UNUSED_IN_V7, [(1, 1, width), (width, rank), (rank, width)], strict=True):
                ours.setdefault(name, ours["emb.weight"].new_zeros(shape))
        return ours

    def is_optional(self, name: str, settings: Settings) -> bool:
        return is_state(name) and not settings.get("time_state")  # State tuning adds it.

    def tuned_state(self, tensors: Tensors) -> dict[str, Tensor]:
        names = sorted(filter(is_state, tensors), key=lambda name: int(name.split(".")[1]))  # In the blocks' order.
        return {name: tensors[name] for name in names}

    def from_hf(self, config: Settings, tensors: Tensors) -> tuple[dict[str, Any], dict[str, Tensor]]:
        if config["model_type"] == "rwkv7":
            return self._v7_from_hf(config, tensors)
        settings, ours = super().from_hf(config, tensors)
        width = settings["n_embd"]
        require_values(config, {"attention_hidden_size": (None, width)})
        settings |= {"version": 4, "n_ffn": settings["n_ffn"] or 4 * width, "pre_ffn": False, "head_qk": 0}
        return settings, ours

    def _v7_from_hf(self, config: Settings, tensors: Tensors) -> tuple[dict[str, Any], dict[str, Tensor]]:
        require_values(config, {key: (value,) for key, value in _V7_FIXED.items()})
        width, depth = config["hidden_size"], config["num_hidden_layers"]
        require_values(config, {"value_dim": (None, width, [width] * depth)})
        is_fla = "model.embeddings.weight" in tensors
        if is_fla:
            ours = _from_fla(tensors)
        else:
            ours = {name.removeprefix("rwkv7."): tensor for name, tensor in tensors.items()}
        # The config wins, so that tensors which contradict it fail the check of their shapes.
        settings = _settings_from_shapes(ours)
        settings |= {name: config[key] for name, key in _V7_SETTINGS.items() if config.get(key)}
        if is_fla:
            _warn_of_fla_epsilon(settings["head_size"])
        return settings, self.from_flat(ours)

    def to_hf(self, settings: Settings, tensors: Tensors) -> tuple[dict[str, Any], dict[str, Tensor]]:
        if settings.get("time_state"):
            raise Unsupported("RWKV with a tuned state")
        if settings["version"] == 7:
            return _to_fla(settings, tensors)
        if settings["version"] != 4:
            raise Unsupported(f"RWKV-{settings['version']}")
        for name in ("pre_ffn", "head_qk"):
            if settings[name]:
                raise Unsupported(f"RWKV-4 with {name}")
        config, theirs = super().to_hf(settings, tensors)
        # Halving the residual stream guards float16, but changes the logits slightly through the norms' epsilon.
        config["rescale_every"] = 0
        return config, theirs

    def gguf_metadata(self, settings: Settings) -> tuple[str, GGUFMetadata]:
        version, head_size = settings["version"], settings["head_size"]
        if version < 6:
            raise Unsupported(f"RWKV-{version}, only versions 6 and 7")
        # Its kernel reads 32 or 64 channels at a time, by the processor, and gives wrong logits if fewer are left.
        if version == 7 and head_size % 32:
            raise Unsupported(f"RWKV-7 with head_size {head_size}, only with a multiple of 32")
        if head_size % 64:
            warnings.warn(
                f"llama.cpp's RWKV kernels are written for heads of 64. Heads of {head_size} may fail or give wrong "
                "results on a GPU or with AVX-512.",
                stacklevel=2,
            )
        architecture, metadata = super().gguf_metadata(settings)
        metadata["context_length"] = 2**20
        metadata["attention.head_count"] = 0
        metadata["attention.layer_norm_epsilon"] = 1e-5
        metadata["rescale_every_n_layers"] = 0
        for name, key in _GGUF_RANKS[version].items():
            metadata[key] = settings["ranks"][name]
        return f"{architecture}{version}", metadata

    def to_gguf(self, settings: Settings, tensors: Tensors) -> Iterator[tuple[str, Tensor]]:
        stacked = _GGUF_STACKED[settings["version"]]
        for name, tensor in tensors.items():
            layer, _, part = name.rpartition(".")
            if is_state(name):
                raise Unsupported("a tuned first state (time_state)")
            if layer.endswith(".att") and part in stacked:
                if part != stacked[0]:
                    continue
                name = f"{layer}.lerp_fused"
                tensor = torch.stack([tensors[f"{layer}.{other}"] for other in stacked])
            elif name in UNUSED_IN_V7:  # llama.cpp wants them in the shapes of a0, a1 and a2.
                tensor = torch.zeros_like(tensors[name.replace(".v", ".a")])
            if part.endswith(("1", "2")):  # The low-rank matrices, which are [in, out] here.
                tensor = tensor.mT
            elif part == "r_k" or tensor.shape[:-1] == (1, 1):
                tensor = tensor.flatten()
            name = rename(name, self.gguf_names).replace(".att.", ".time_mix_").replace(".ffn.", ".channel_mix_")
            if not name.endswith((".weight", ".bias")):
                name += ".weight"
            yield name, tensor


def is_state(name: str) -> bool:
    """Whether a tensor is a block's tuned initial state."""
    return name.endswith(".att.time_state")


def _is_state_file(tensors: Tensors) -> bool:
    return bool(tensors) and all(map(is_state, tensors))


def _settings_from_shapes(tensors: Tensors) -> dict[str, Any]:
    shapes = {}
    n_layer = 0
    for name, tensor in tensors.items():
        in_block = re.fullmatch(r"blocks\.(\d+)\.(.+)", name)
        if in_block:  # Block 0 may lack what the others have, so all blocks count as one.
            n_layer = max(n_layer, int(in_block[1]) + 1)
            name = in_block[2]
        shapes[name] = tensor.shape

    def size(name: str, axis: int, default: int | None = None) -> int:
        if name not in shapes and default is not None:
            return default
        if len(shapes.get(name, ())) < 2:
            raise UserError(f"These RWKV weights are incomplete: they have no matrix {name}.")
        return shapes[name][axis]

    version = _version_from_shapes(shapes)
    settings: dict[str, Any] = {
        "version": version,
        "vocab_size": size("emb.weight", 0),
        "n_layer": n_layer,
        "n_embd": size("emb.weight", 1),
        "n_ffn": size("ffn.key.weight", 0),
        "pre_ffn": "ffnPre.key.weight" in shapes,
        "head_qk": size("head_q.weight", 0, default=0),
    }
    if version > 4:
        settings["head_size"] = size("att.r_k" if version == 7 else "att.time_faaaa", 1)
        settings["time_state"] = "att.time_state" in shapes
    if version == 6:
        settings["ranks"] = {"mix": size("att.time_maa_w2", 1), "w": size("att.time_decay_w2", 0)}
    if version == 7:
        settings["ranks"] = {name: size(f"att.{name}1", 1) for name in "wag"}
        settings["ranks"]["v"] = size("att.v1", 1, default=32)  # A model of one block never uses it.
    return settings


def _version_from_shapes(shapes: Mapping[str, torch.Size]) -> int:
    if "att.k_k" in shapes:
        return 7
    if "att.time_maa_x" in shapes:
        return 6
    # Version 5.1 has the gate too, but only one decay for each head.
    decays_by_channel = shapes.get("att.time_decay", ())[1:] not in ((), (1,))
    if "att.gate.weight" in shapes and decays_by_channel:
        return 5
    if "att.ln_x.weight" not in shapes and ("att.time_first" in shapes or "ffnPre.key.weight" in shapes):
        return 4
    raise UserError("These weights are of an RWKV other than 4, 5.2, 6 and 7, which are the versions that load here.")


def _from_fla(tensors: Tensors) -> dict[str, Tensor]:
    ours = {}
    for name, tensor in renamed(tensors, inverted(_FLA_NAMES)).items():
        if name.endswith("att.x_x"):  # Older files stack the six token-shift weights.
            for part, row in zip("rwkvag", tensor, strict=True):
                ours[name.removesuffix("x") + part] = row.view(1, 1, -1)
        elif _FLA_TRANSPOSED.search(name):
            ours[name] = tensor.t()
        elif _FLA_FLAT.search(name):
            ours[name] = tensor.view(1, 1, -1)
        else:
            ours[name] = tensor
    return ours


def _to_fla(settings: Settings, tensors: Tensors) -> tuple[dict[str, Any], dict[str, Tensor]]:
    _warn_of_fla_epsilon(settings["head_size"])
    config = {key: settings[name] for name, key in _V7_SETTINGS.items()}
    config |= {key: settings["ranks"][name] for name, key in _V7_RANKS.items()}
    config |= _V7_FIXED | {
        "model_type": "rwkv7",
        "architectures": ["RWKV7ForCausalLM"],
        "max_position_embeddings": settings["ctx_len"],
        "fuse_norm": False,  # Its fused norm of the keys has another epsilon than RWKV-LM's.
    }
    theirs = {}
    for name, tensor in tensors.items():
        if _FLA_TRANSPOSED.search(name):
            tensor = tensor.t()
        elif _FLA_FLAT.search(name):
            tensor = tensor.flatten()
        if name not in UNUSED_IN_V7:
            theirs[rename(name, _FLA_NAMES)] = tensor
    return config, theirs


def _warn_of_fla_epsilon(head_size: int) -> None:
    if head_size != 64:
        warnings.warn(
            f"With heads of {head_size}, flash-linear-attention norms each head with an epsilon of {head_size}e-5, "
            "where RWKV-LM and lm-modules use 64e-5. Its logits therefore differ from ours.",
            stacklevel=1,
        )
