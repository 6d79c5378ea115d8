"""The `Converter` of an architecture, and helpers that rename and transform state dicts without reading them."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..errors import UserError

Settings = Mapping[str, Any]
Tensors = Mapping[str, Tensor]
Transform = Callable[[Tensor], Tensor]
GGUFMetadata = dict[str, int | float | list[int]]

# For the networks that name their settings and layers as LLaMA does.
TRANSFORMER_HF_SETTINGS = {
    "vocab_size": "vocab_size",
    "n_layer": "num_hidden_layers",
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_kv_head": "num_key_value_heads",
    "n_ffn": "intermediate_size",
    "n_positions": "max_position_embeddings",
    "norm_eps": "rms_norm_eps",
    "tie_head": "tie_word_embeddings",
    "dropout": "attention_dropout",
}
TRANSFORMER_HF_NAMES = {
    "emb": "model.embed_tokens",
    "blocks": "model.layers",
    "norm": "model.norm",
    "head": "lm_head",
    "att_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "att.query": "self_attn.q_proj",
    "att.key": "self_attn.k_proj",
    "att.value": "self_attn.v_proj",
    "att.output": "self_attn.o_proj",
    "att.query_norm": "self_attn.q_norm",
    "att.key_norm": "self_attn.k_norm",
    "ffn.gate": "mlp.gate_proj",
    "ffn.up": "mlp.up_proj",
    "ffn.down": "mlp.down_proj",
}
TRANSFORMER_GGUF_NAMES = {
    "emb": "token_embd",
    "blocks": "blk",
    "norm": "output_norm",
    "head": "output",
    "att_norm": "attn_norm",
    "att.query": "attn_q",
    "att.key": "attn_k",
    "att.value": "attn_v",
    "att.output": "attn_output",
    "att.query_norm": "attn_q_norm",
    "att.key_norm": "attn_k_norm",
    "ffn.gate": "ffn_gate",
    "ffn.up": "ffn_up",
    "ffn.down": "ffn_down",
}


class Unsupported(UserError):
    """The other side of a conversion lacks a feature of the model. The message is a phrase that names the feature."""


class Converter:
    """Converts one architecture's settings and tensors to and from the formats of other programs.

    This base class supports no format. A subclass fills in the tables of a format, and overrides a method only for
    what a table cannot say. Every table maps from our name to theirs. Tables of tensor names are applied by `rename`.
    """

    # Upstream files: a state dict without settings, as the architecture's original trainer writes it.
    upstream_format: ClassVar[str | None] = None  # The `export --format` that writes one.
    settings_not_in_shapes: ClassVar[tuple[str, ...]] = ()  # These get their defaults if no .json records them.
    tokenizer_by_vocab_size: ClassVar[Mapping[int, str]] = {}  # The built-in tokenizer for weights that carry none.

    # transformers
    hf_defaults: ClassVar[Mapping[str, Settings]] = {}  # For each `model_type` that loads, the defaults of its config.
    hf_settings: ClassVar[Mapping[str, str]] = {}
    hf_allowed: ClassVar[Mapping[str, tuple[Any, ...]]] = {}  # Keys of the config, with the values that we implement.
    hf_names: ClassVar[Mapping[str, str]] = {}
    hf_passthrough: ClassVar[tuple[str, ...]] = ()  # The prefixes of tensors that only go from a source to its export.
    hf_transposes: ClassVar[bool] = False  # Whether it stores the blocks' matrices as [in, out].
    tokenizer_by_model_type: ClassVar[Mapping[str, str]] = {}  # The built-in tokenizer that a tokenizer.json may copy.

    # GGUF
    gguf_architecture: ClassVar[str | None] = None
    gguf_settings: ClassVar[Mapping[str, str]] = {}
    gguf_names: ClassVar[Mapping[str, str]] = {}
    gguf_float32: ClassVar[re.Pattern[str] | None] = None  # GGUF's names of the matrices that are never rounded.

    def recognizes(self, tensors: Tensors) -> bool:
        """Whether a state dict without settings is of this architecture."""
        return False

    def from_upstream(
        self, tensors: Tensors, n_head: int | None = None, model_args: Settings | None = None
    ) -> tuple[dict[str, Any], Tensors]:
        """The settings that the shapes imply, and the network's state dict, for tensors that `recognizes` accepts.

        Args:
            tensors: The file's state dict.
            n_head: The number of attention heads, if the user gave it.
            model_args: Any settings that the file holds beside the state dict.
        """
        raise NotImplementedError

    def to_flat(self, settings: Settings, tensors: Tensors) -> dict[str, Tensor]:
        """The network's state dict as our .pth files store it."""
        return dict(tensors)

    def from_flat(self, tensors: Tensors) -> dict[str, Tensor]:
        """The inverse of `to_flat`."""
        return dict(tensors)

    def implied_settings(self, settings: Settings) -> dict[str, Any]:
        """Settings that no file stores, but that follow from the stored ones, so that another value is refused."""
        return {}

    def is_optional(self, name: str, settings: Settings) -> bool:
        """Whether weights with these settings may lack this tensor of the network, which then starts afresh."""
        return False

    def tuned_state(self, tensors: Tensors) -> dict[str, Tensor]:
        """The trained initial state of a recurrent network, as its own file stores it. Empty if there is none."""
        return {}

    def from_hf(self, config: Settings, tensors: Tensors) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Our settings and state dict for transformers' config and tensors. Raises `Unsupported`."""
        config = {**self.hf_defaults[config["model_type"]], **config}
        require_values(config, {"is_causal": (True,), "per_layer_config": (None, {}), **self.hf_allowed})
        settings = {ours: config[theirs] for ours, theirs in self.hf_settings.items()}
        return settings, renamed(tensors, inverted(self.hf_names))

    def to_hf(self, settings: Settings, tensors: Tensors) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """transformers' config and state dict, under the first of our model types. Raises `Unsupported`."""
        if not self.hf_defaults:
            raise Unsupported("this architecture")
        config = {theirs: settings[ours] for ours, theirs in self.hf_settings.items()}
        config["model_type"] = next(iter(self.hf_defaults))
        return config, renamed(tensors, self.hf_names)

    def untied(self, settings: Settings, tensors: Tensors) -> tuple[dict[str, Any], Tensors]:
        """The same model, with its tied matrix as an embedding and a head of their own. Raises `Unsupported`."""
        if "tie_head" not in settings:
            raise Unsupported("an embedding and a head that differ")
        return {**settings, "tie_head": False}, with_tensors(tensors, {"emb.weight": tensors["head.weight"]})

    def passthrough_to_gguf(self, settings: Settings, passthrough: Tensors) -> dict[str, str]:
        """For the passthrough tensors that GGUF has a place for, the names under which `to_gguf` is to get them.

        If there are any, the settings that the next two methods get have `gguf_passthrough`.
        """
        return {}

    def gguf_metadata(self, settings: Settings) -> tuple[str, GGUFMetadata]:
        """llama.cpp's name for the architecture, and the keys that go under that name. Raises `Unsupported`."""
        if self.gguf_architecture is None:
            raise Unsupported("this architecture")
        metadata = {"block_count": settings["n_layer"], "embedding_length": settings["n_embd"]}
        for ours, theirs in self.gguf_settings.items():
            metadata[theirs] = settings[ours]
        return self.gguf_architecture, metadata

    def to_gguf(self, settings: Settings, tensors: Tensors) -> Iterator[tuple[str, Tensor]]:
        """The tensors under llama.cpp's names and in its layout, one at a time. Raises `Unsupported`."""
        for name, tensor in tensors.items():
            yield rename(name, self.gguf_names), tensor


class LazyTensors(Mapping[str, Tensor]):
    """A state dict that transforms some tensors as they are read, so that a whole model is never copied at once.

    A transform keeps the shape of its tensor.
    """

    def __init__(self, stored: Tensors, transforms: Mapping[str, Transform]) -> None:
        self.stored = stored
        self.transforms = transforms

    def __getitem__(self, name: str) -> Tensor:
        if name in self.transforms:
            return self.transforms[name](self.stored[name])
        return self.stored[name]

    def __contains__(self, name: object) -> bool:
        return name in self.stored

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored)

    def __len__(self) -> int:
        return len(self.stored)


def stored_tensors(tensors: Tensors) -> Tensors:
    """The tensors before any lazy transform. They have the same names and shapes, and cost nothing to look at."""
    while isinstance(tensors, LazyTensors):
        tensors = tensors.stored
    return tensors


def with_tensors(tensors: Tensors, new: Tensors) -> Tensors:
    """`tensors | new`, without running any lazy transform."""
    if not isinstance(tensors, LazyTensors):
        return {**tensors, **new}
    transforms = {name: transform for name, transform in tensors.transforms.items() if name not in new}
    return type(tensors)(with_tensors(tensors.stored, new), transforms)


def rename(name: str, table: Mapping[str, str]) -> str:
    """Replace whole dotted parts of a tensor's name, in the table's order."""
    name = f".{name}."
    for old, new in table.items():
        name = name.replace(f".{old}.", f".{new}.")
    return name[1:-1]


def renamed(tensors: Tensors, table: Mapping[str, str]) -> dict[str, Tensor]:
    return {rename(name, table): tensor for name, tensor in tensors.items()}


def inverted(table: Mapping[str, str]) -> dict[str, str]:
    return {new: old for old, new in table.items()}


def with_base_prefix(tensors: Tensors, prefix: str) -> dict[str, Tensor]:
    """Add the prefix that transformers leaves out when it saves a model without its head."""
    named = {}
    for name, tensor in tensors.items():
        if not name.startswith((prefix, "lm_head.")):
            name = prefix + name
        named[name] = tensor
    return named


def tie_head(settings: dict[str, Any], tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Leave a tied matrix as `head.weight` alone. If there are two that differ, untie them, as transformers does."""
    if settings["tie_head"] and "emb.weight" in tensors:
        if "head.weight" not in tensors or torch.equal(tensors["head.weight"], tensors["emb.weight"]):
            tensors["head.weight"] = tensors.pop("emb.weight")
        else:
            settings["tie_head"] = False
    return tensors


def split_by_prefix(tensors: Tensors, prefix: str) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The tensors whose names have the prefix, with it removed, and the others."""
    inside = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
    others = {name: tensor for name, tensor in tensors.items() if not name.startswith(prefix)}
    return inside, others


def count_blocks(tensors: Tensors) -> int:
    """The depth of a network, from its tensors' names."""
    return len({name.split(".")[1] for name in tensors if name.startswith("blocks.")})


def require_values(config: Settings, allowed: Mapping[str, tuple[Any, ...]]) -> None:
    """Raise `Unsupported` if one of these keys has another value in transformers' config. An absent key passes."""
    for key, values in allowed.items():
        if key in config and config[key] not in values:
            raise Unsupported(f"{key} = {config[key]!r}")


def require_heads(n_head: Any) -> int:
    """Check the number of attention heads of an upstream file, whose shapes do not imply it."""
    if n_head is None:
        raise UserError(
            "it does not record the number of attention heads. Give that with --model.n_head, or to `load` as n_head."
        )
    if not isinstance(n_head, int) or n_head < 1:
        raise UserError(f"n_head must be a whole number of at least 1, not {n_head!r}.")
    return n_head
