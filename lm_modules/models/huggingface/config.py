"""The wrapper's settings, and the way from a config.json to transformers' model, on which no untrusted code runs."""

import copy
import json
import math
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from ...errors import UserError
from ..config import TRAINING, Count, ModelConfig, check_sizes, run_setting, setting

REVISION = "_revision"  # The commit of the hub that the weights came from, and so must their code.
# With these, a config can make transformers fetch a kernel from the hub and run it.
_KERNEL_KEYS = ("attn_implementation", "experts_implementation")
_TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")


@dataclass(frozen=True, kw_only=True)
class HuggingFaceConfig(ModelConfig):
    config: dict[str, Any] | str = setting(
        None,
        "The keys of a config.json, with `model_type`, or the folder or hub name of a model whose config to take. "
        "A `vocab_size` beside it replaces the config's.",
    )
    trust_remote_code: bool = run_setting(
        False, "Run the Python code that some models come with. No file can turn this on."
    )
    ctx_len: Count = setting(
        None, "The sequence length of training. By default 1024, or the model's limit if that is less.", TRAINING
    )
    multimodal: bool = setting(
        False,
        "Build transformers' class for images and text, without the parts that text never reaches. Weights that have "
        "such parts set this.",
    )
    lora_targets: list[str] | Literal["auto"] | None = run_setting(  # type: ignore[assignment]
        "auto",
        "The projections that get adapters, by the ends of their names. `auto` is the experts, and all projections in "
        "the blocks whose adapters would have a gradient.",
    )

    def __post_init__(self) -> None:
        if self.config is None:
            raise UserError("HuggingFaceLM needs pretrained --weights, or a config such as {model_type: gptj}.")
        config = plain_config(self.config, self.trust_remote_code)
        theirs = config_object(config, self.trust_remote_code, self.vocab_size)
        if self.lora_targets == "auto" and not self.lora_rank:
            self.resolve(lora_targets=None)
        if not (self.multimodal or _has_causal_class(theirs, self.trust_remote_code)):
            self.resolve(multimodal=True)
        limit = max_positions(theirs) or math.inf
        self.resolve(config=config, vocab_size=self.vocab_size or theirs.get_text_config().vocab_size)
        self.resolve_defaults(ctx_len=min(limit, ModelConfig.ctx_len))
        super().__post_init__()
        if self.ctx_len > limit:
            raise UserError(f"This model has {limit} positions, so ctx_len cannot be {self.ctx_len}. Lower it.")


def read_config(path: Path) -> dict[str, Any]:
    """The settings in a config.json."""
    try:
        config = json.loads(path.read_text(encoding="utf-8-sig"), object_hook=_decode_float)
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"{path} cannot be read as a transformers config: {error}.") from error
    if not isinstance(config, dict) or not isinstance(config.get("model_type"), str):
        raise UserError(f"{path} is no transformers config: it has no model_type.")
    check_sizes(config, str(path))
    return config


def _decode_float(value: dict[str, Any]) -> Any:
    """transformers writes infinities as objects."""
    return float(value["__float__"]) if set(value) == {"__float__"} else value


def plain_config(config: Any, trust_remote_code: bool) -> dict[str, Any]:
    """Plain data from a mapping, a transformers config object, or the folder or hub name of a model."""
    if isinstance(config, str | Path):
        from transformers import PreTrainedConfig

        try:
            config = PreTrainedConfig.get_config_dict(config)[0] | {"_name_or_path": str(config)}
        except (OSError, ValueError) as error:
            raise UserError(f"{config} is neither a folder with a config.json nor a model on the hub.") from error
    elif not isinstance(config, Mapping):
        config = config.to_dict()
    if "model_type" not in config:
        raise UserError("The config needs a model_type, such as gptj, to name one of transformers' models.")
    if config.get("quantization_config"):
        raise UserError("This model is quantized, and cannot be trained here. Use its unquantized weights.")
    check_sizes(config, "The model's config")
    plain = json.loads(json.dumps(_without_private_keys(config)))
    if trust_remote_code and "auto_map" in plain:
        plain["_name_or_path"] = config.get("_name_or_path", "")  # Where the code is.
        if config.get(REVISION):
            plain[REVISION] = config[REVISION]
    return plain


def _without_private_keys(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    public = [key for key in value if not str(key).startswith("_") and key not in _KERNEL_KEYS]
    return {key: _without_private_keys(value[key]) for key in public}


def config_object(config: Mapping[str, Any], trust_remote_code: bool, vocab_size: int = 0) -> Any:
    """transformers' config for the result of `plain_config`, if it is that of a causal model."""
    from transformers import CONFIG_MAPPING, MODEL_FOR_MASKED_LM_MAPPING

    kind, remote = config["model_type"], config.get("auto_map", {})
    if kind == "mistral" and "layer_types" in config:  # As `AutoConfig` reads it. Mistral's class ignores that key.
        kind = "ministral"
    if trust_remote_code and "AutoConfig" in remote:
        config_class = _remote_class(remote["AutoConfig"], config["_name_or_path"], config.get(REVISION))
    elif kind in CONFIG_MAPPING:
        config_class = own_config_class(kind)
    elif remote:
        raise UserError(
            f"This {kind} model comes with Python code of its own, which would run on this machine. "
            "If you trust that code, allow it with --model.trust_remote_code true."
        )
    else:
        raise UserError(f"transformers has no model_type {kind!r}. Check its spelling, or upgrade transformers.")

    values = copy.deepcopy(dict(config)) | {"model_type": kind}
    if vocab_size and isinstance(values.get("text_config"), dict):
        values["text_config"]["vocab_size"] = vocab_size
    if vocab_size and "text_config" not in values and values.get("vocab_size") != vocab_size:
        # BOS, EOS and padding ids mean nothing in another vocabulary, unless they were given without one.
        for key in _TOKEN_KEYS:
            if "vocab_size" in values or key not in values:
                values[key] = None
        values["vocab_size"] = vocab_size
    try:
        result = config_class.from_dict(values)
    except Exception as error:  # Its validators raise classes of their own.
        raise UserError(f"transformers refuses this {kind} config: {error}") from error
    if hasattr(result, "rescale_every"):
        result.rescale_every = 0  # Otherwise validation halves weights in place, and a checkpoint keeps that.

    is_causal = _has_causal_class(result, trust_remote_code) or has_multimodal_class(config)
    # Encoders such as BERT have a causal class too, which sees the future unless is_decoder is set.
    is_encoder = config_class in MODEL_FOR_MASKED_LM_MAPPING and not getattr(result, "is_decoder", False)
    if not is_causal or is_encoder or result.is_encoder_decoder:
        raise UserError(f"A {kind} model is not a causal language model, and only those can be trained here.")
    return result


def own_config_class(kind: str) -> Any:
    """transformers' own, if it has one. Importing flash-linear-attention, for one, registers others for Mamba."""
    import transformers
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

    if kind in CONFIG_MAPPING_NAMES:
        return getattr(transformers, CONFIG_MAPPING_NAMES[kind])
    return transformers.CONFIG_MAPPING[kind]


def _has_causal_class(config: Any, trust_remote_code: bool) -> bool:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    remote = getattr(config, "auto_map", None) or {}
    return type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or (trust_remote_code and "AutoModelForCausalLM" in remote)


def has_multimodal_class(config: Mapping[str, Any]) -> bool:
    """Whether this config.json has a language model inside a model for images and text."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

    return "text_config" in config and config["model_type"] in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


def rope_of(config: Any) -> dict[str, Any]:
    """RoPE's settings in a config object. Empty if it has none."""
    return getattr(config.get_text_config(), "rope_parameters", None) or {}


def max_positions(config: Any) -> int | None:
    """The longest sequence that a config object allows, if it sets a limit. Scaled RoPE reaches beyond the config's."""
    limit, rope = getattr(config.get_text_config(), "max_position_embeddings", None), rope_of(config)
    if limit and rope.get("rope_type") in ("yarn", "linear", "dynamic"):
        unscaled = rope.get("original_max_position_embeddings") or limit
        return max(limit, int(unscaled * (rope.get("factor") or 1)))
    return limit if limit and limit > 0 else None


def causal_model(config: Any, trust_remote_code: bool, multimodal: bool = False) -> Any:
    """transformers' model for a config object, on the default device."""
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    config = copy.deepcopy(config)
    remote = (getattr(config, "auto_map", None) or {}).get("AutoModelForCausalLM")
    try:
        if not (remote and trust_remote_code):
            auto_class: Any = AutoModelForImageTextToText if multimodal else AutoModelForCausalLM
            return auto_class.from_config(config, trust_remote_code=trust_remote_code, dtype=torch.float32)
        model_class = _remote_class(remote, config.name_or_path, getattr(config, REVISION, None))
        model_class.register_for_auto_class("AutoModelForCausalLM")  # An export then has a copy of the code.
        config.dtype = torch.float32
        return model_class(config).float()
    except (ValueError, KeyError, ImportError) as error:
        raise UserError(f"transformers cannot build this {config.model_type} model: {error}") from error


def _remote_class(reference: str, name: str, revision: str | None) -> Any:
    """A class from a model's own code. `revision` does not apply to a `reference` into another repository."""
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    return get_class_from_dynamic_module(reference, name, revision=revision)


# The keys of a config.json that our own architectures read.
_COUNTS = {"vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "max_position_embeddings"}
_COUNTS |= {"n_layer", "n_embd", "n_head", "n_positions", "context_length"}
_COUNTS |= {"linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim"}
_COUNTS |= {"linear_conv_kernel_dim", "full_attention_interval"}
_OPTIONAL_COUNTS = {"intermediate_size", "num_key_value_heads", "head_dim", "sliding_window", "max_window_layers"}
_OPTIONAL_COUNTS |= {"n_inner", "attention_hidden_size"}
_NUMBERS = {"rms_norm_eps", "layer_norm_epsilon", "norm_eps", "rope_theta", "embd_pdrop", "attn_pdrop", "resid_pdrop"}
_NUMBERS |= {"factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"}
_SWITCHES = {"tie_word_embeddings", "use_sliding_window"}
_SECTIONS = {"rope_scaling", "rope_parameters", "text_config"}


def check_types(config: Mapping[str, Any], where: str) -> None:
    """Refuse a config.json value of the wrong type, as transformers does for the models that it runs itself."""
    for key, value in config.items():
        if value is None and key not in _COUNTS | _NUMBERS:
            continue
        if key in _COUNTS | _OPTIONAL_COUNTS:
            wanted, fits = "a whole number", type(value) is int
        elif key in _NUMBERS or key == "attention_dropout":
            wanted, fits = "a number", type(value) is int or (type(value) is float and math.isfinite(value))
        elif key in _SWITCHES:
            wanted, fits = "true or false", type(value) is bool
        elif key in _SECTIONS:
            wanted, fits = "a mapping", isinstance(value, Mapping)
        else:
            continue
        if not fits:
            raise UserError(f"In {where}, {key} must be {wanted}, not {reprlib.repr(value)}.")
        if key in _SECTIONS:
            check_types(value, where)
