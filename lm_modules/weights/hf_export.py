"""Write a transformers folder: config.json, the weights, the tokenizer and generation_config.json."""

import json
import shutil
import sys
import warnings
from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..data.tokenizers import Tokenizer, read_json
from ..errors import UserError
from ..imports import hidden_package
from ..models.conversion import Settings, Tensors, Unsupported
from ..models.huggingface import HuggingFaceLM
from ..models.huggingface.config import REVISION, causal_model, config_object
from ..models.module import LanguageModel
from .generation_config import GENERATION_CONFIG, TOKEN_KEYS, generation_as_trained
from .hf_folder import MERGED_INTO, PROCESSOR_FILES, transformers_has

_SHARD_SIZE = "5GB"
_PROBE_TEXT = "It's 12345 o'clock,  naïve señor!\n\n東京 the end"
_TOKENIZER_MODULE = """from transformers import PreTrainedTokenizerFast


class Tokenizer(PreTrainedTokenizerFast):
    pass
"""


def to_hf(model: LanguageModel, tensors: Tensors) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """transformers' config and state dict for a model with these network tensors, or a message that says why not."""
    converter = model.spec.converter
    try:
        return converter.to_hf(model.settings, tensors)
    except Unsupported as error:
        message = f"This {type(model).__name__} cannot be exported: transformers has no class for {error}."
        if converter.upstream_format:
            message += f" Use --format {converter.upstream_format}."
        raise UserError(message) from error


def write_hf_folder(
    model: LanguageModel,
    tensors: Tensors,
    tokenizer: Tokenizer | None,
    folder: Path,
    passthrough: Tensors | None = None,
    merged_into_nf4: bool = False,
) -> None:
    """Write a transformers folder. `model` may be empty, since the values come from `tensors` and `passthrough`."""
    config, tensors = to_hf(model, tensors)
    is_wrapped = isinstance(model, HuggingFaceLM)
    is_text_only = "text_config" not in config
    if not is_text_only:
        config["text_config"] = config["text_config"] | {"vocab_size": model.vocab_size}
    elif not is_wrapped or config.get("vocab_size") != model.vocab_size:
        # The special tokens of a published vocabulary mean nothing in another.
        config |= dict.fromkeys(TOKEN_KEYS) | {"vocab_size": model.vocab_size}
    in_config = {key: config[key] for key in TOKEN_KEYS if config.get(key) is not None}
    generation = generation_as_trained(in_config | model.generation, tokenizer)
    if is_text_only:
        config |= {key: generation[key] for key in ("bos_token_id", "eos_token_id") if key in generation}

    folder.mkdir(exist_ok=True)
    sizes: Counter[str] = Counter()
    for tensor in tensors.values():
        sizes[str(tensor.dtype).removeprefix("torch.")] += tensor.numel()
    tensors = {name: tensor.contiguous() for name, tensor in {**(passthrough or {}), **tensors}.items()}
    for name in tensors.keys() & PROCESSOR_FILES:
        (folder / name).write_bytes(tensors.pop(name).numpy().tobytes())
    if is_wrapped or (is_text_only and transformers_has(config)):
        config = _save_in_transformers(config, tensors, model.settings, folder)
    else:
        from huggingface_hub import save_torch_state_dict

        if config.get("tie_word_embeddings"):
            del tensors["lm_head.weight"]
        save_torch_state_dict(tensors, folder, max_shard_size=_SHARD_SIZE)

    for key in (REVISION, "_name_or_path"):
        config.pop(key, None)
    config = _with_older_rope_keys(_with_dtype(config, max(sizes, key=sizes.__getitem__)))
    if merged_into_nf4:
        config[MERGED_INTO] = "nf4"
    finish_folder(folder / "config.json", config, generation, tokenizer)
    if tokenizer is not None:
        _check_auto_tokenizer(folder, tokenizer)


def _with_dtype(config: Settings, dtype: str) -> dict[str, Any]:
    """The config with the weights' type, also in each part and under each name that records one."""
    parts = {key: _with_dtype(value, dtype) for key, value in config.items() if key == "text_config"}
    return {**config, **parts, "dtype": dtype} | {key: dtype for key in config if key == "torch_dtype"}


def _with_older_rope_keys(config: Settings) -> dict[str, Any]:
    """transformers 4, and the converters built on it, read RoPE's settings only under their older names."""
    config = dict(config)
    if "text_config" in config:
        config["text_config"] = _with_older_rope_keys(config["text_config"])
    rope = dict(config.get("rope_parameters") or {})
    if "rope_theta" not in rope or config.get("rope_scaling"):
        return config
    config["rope_theta"] = rope.pop("rope_theta")
    if "partial_rotary_factor" in rope:
        config["partial_rotary_factor"] = rope["partial_rotary_factor"]
    if rope.get("rope_type", "default") != "default":
        config["rope_scaling"] = rope
    return config


def _check_auto_tokenizer(folder: Path, tokenizer: Tokenizer) -> None:
    """See that `AutoTokenizer` gives our ids.

    For some model types, such as qwen2, it takes the family's own class whatever the folder says, and that class
    splits text in its own way. It does not if the folder names code for its tokenizer, and it runs none unasked.
    """
    from transformers import AutoTokenizer

    wanted = tokenizer.to_huggingface()[0].encode(_PROBE_TEXT).ids

    def agrees() -> bool:
        try:
            return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)(_PROBE_TEXT).input_ids == wanted
        except Exception:  # A family's class may fail on another vocabulary in any way.
            return False

    if agrees():
        return
    (folder / "tokenization.py").write_text(_TOKENIZER_MODULE, encoding="utf-8")
    config_file = folder / "tokenizer_config.json"
    _write_json(read_json(config_file) | {"auto_map": {"AutoTokenizer": [None, "tokenization.Tokenizer"]}}, config_file)
    if not agrees():
        warnings.warn(
            "transformers' AutoTokenizer gives other ids for this folder than the model was trained on. "
            "Read its tokenizer.json with tokenizers.Tokenizer.from_file.",
            stacklevel=2,
        )


def finish_folder(config_file: Path, config: Settings, generation: Settings, tokenizer: Tokenizer | None) -> None:
    """Write what goes beside the weights in a transformers or peft folder, and make the weights as readable."""
    folder = config_file.parent
    _write_json(config, config_file)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    if generation:
        _write_json(generation, folder / GENERATION_CONFIG)
    for shard in folder.glob("*.safetensors"):
        shutil.copymode(config_file, shard)  # safetensors ignores the umask, and lets only the owner read.


def _write_json(content: Settings, file: Path) -> None:
    file.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def _save_in_transformers(config: Settings, tensors: Tensors, settings: Settings, folder: Path) -> dict[str, Any]:
    """Save through transformers' own model, which knows what is tied or fused. Returns the config to write.

    A published config keeps its own keys, which the programs that read the source understand.
    """
    trust_remote_code = settings.get("trust_remote_code", False)
    with torch.device("meta"):
        model = causal_model(
            config_object(config, trust_remote_code), trust_remote_code, settings.get("multimodal", False)
        )
    model.load_state_dict(tensors, assign=True, strict=False)
    model.tie_weights()
    state = {name: tensor for name, tensor in model.state_dict().items() if not tensor.is_meta}
    # transformers would import DeepSpeed only to see if it wraps the model. That is slow, and warns.
    with nullcontext() if "deepspeed" in sys.modules else hidden_package("deepspeed"):
        model.save_pretrained(folder, state_dict={**tensors, **state}, max_shard_size=_SHARD_SIZE)
    written = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    if "architectures" not in config or ("text_config" in config and "text_config" not in written):
        return written
    return {**config} | {key: written[key] for key in ("architectures", "auto_map", "rescale_every") if key in written}
