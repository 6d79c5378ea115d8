"""DeepSpeed's config: a user's JSON, completed from the Trainer and the model. Nothing here imports DeepSpeed."""

import copy
import json
import os
from pathlib import Path
from typing import Any

from torch import nn

from ..errors import UserError
from ..models.network import Network, whole_shape

_PATH_VARIABLE = "PL_DEEPSPEED_CONFIG_PATH"  # Lightning's own way to name a file.
_PRECISION_SECTIONS = {"bf16": "bf16", "bfloat16": "bf16", "fp16": "16"}  # To the start of Lightning's names.
# The sections that a user's config may not set, and our settings that decide the same.
_OWNED_SECTIONS = {"optimizer": "model.betas, model.adam_eps and model.weight_decay", "scheduler": "the `lr` settings"}
_MIN_BUCKET = 10_000_000  # In weights. Below this, a collective's latency outweighs the memory saved.


def load_config(
    source: str | Path | dict[str, Any] | None,
    stage: int = 2,
    offload_optimizer: bool = False,
    offload_parameters: bool = False,
) -> dict[str, Any]:
    """A checked copy of a user's config, or a fresh one. The other arguments apply where it is silent."""
    if source is None:
        source = os.environ.get(_PATH_VARIABLE, {})
    if not isinstance(source, dict):
        source = _read_json(Path(source))
    config = copy.deepcopy(source)
    for name, settings in _OWNED_SECTIONS.items():
        section = _section(config, name)
        if section and not _is_left_to_trainer(section):
            raise UserError(f'Remove "{name}" from the DeepSpeed config: it would silently replace {settings}.')
        config.pop(name, None)

    config = _without_auto(config)
    if _section(config, "checkpoint").get("load_universal"):
        raise UserError(
            'Remove "load_universal" from the DeepSpeed config: it would run any code in a checkpoint. '
            "A run resumes on another number of ranks without it."
        )
    zero = {"stage": stage} | _section(config, "zero_optimization")
    config["zero_optimization"] = zero
    if zero["stage"] not in (1, 2, 3):
        raise UserError(
            f"The ZeRO stage must be 1, 2 or 3, not {zero['stage']!r}. For none, use --trainer.strategy ddp."
        )
    if offload_optimizer:
        zero.setdefault("offload_optimizer", {"device": "cpu"})
    if offload_parameters:
        zero.setdefault("offload_param", {"device": "cpu"})
    if "weights" in offloaded(config) and zero["stage"] != 3:
        raise UserError(f"Only ZeRO stage 3 can offload the weights, and this is stage {zero['stage']}.")
    return config


def offloaded(config: dict[str, Any]) -> list[str]:
    """Which of `optimizer` and `weights` the config moves off the device."""
    zero = config["zero_optimization"]
    sections = {"optimizer": "offload_optimizer", "weights": "offload_param"}
    return [name for name, section in sections.items() if _section(zero, section).get("device", "none") != "none"]


def precision_of(config: dict[str, Any]) -> str | None:
    """The half precision that the config turns on, by Lightning's name."""
    for key, name in _PRECISION_SECTIONS.items():
        if _section(config, key).get("enabled"):
            return f"{name}-mixed"
    return None


def gives_precision(config: dict[str, Any]) -> bool:
    """Whether the config turns a half precision on or off."""
    return any("enabled" in _section(config, key) for key in _PRECISION_SECTIONS)


def with_trainer_settings(
    config: dict[str, Any], precision: str, accumulation: int, clipping: float | None
) -> dict[str, Any]:
    """A copy of the config with what the Trainer decides. It may repeat those settings, but not contradict them."""
    config = copy.deepcopy(config)
    set_or_match(config, "gradient_accumulation_steps", accumulation, "trainer.accumulate_grad_batches")
    set_or_match(config, "gradient_clipping", clipping or 0.0, "trainer.gradient_clip_val")
    for key, name in _PRECISION_SECTIONS.items():
        section, wanted = _section(config, key), precision.startswith(name)
        if section.get("enabled", wanted) != wanted:
            raise UserError(
                f"The DeepSpeed config turns {key} {'off' if wanted else 'on'}, but trainer.precision is {precision}. "
                "Make them agree."
            )
        if key in config or (wanted and key != "bfloat16"):  # That one is an older name for "bf16".
            config[key] = section | {"enabled": wanted}
    return config


def set_or_match(config: dict[str, Any], key: str, value: float, setting: str) -> None:
    """Set a key whose value our own `setting` decides. If the config has it already, the two must be equal."""
    if config.setdefault(key, value) != value:
        raise UserError(
            f'The DeepSpeed config sets "{key}" to {config[key]}, but {setting} makes it {value}. '
            'Make them agree, or set it to "auto".'
        )


def add_bucket_sizes(config: dict[str, Any], network: Network) -> None:
    """Size ZeRO's buffers to about one block. With DeepSpeed's defaults, a model under 1B weights stays gathered."""
    largest_block = max(_count_weights(block) for block in network.blocks)
    size = min(max(largest_block, _MIN_BUCKET), _count_weights(network))
    size += -size % 64  # ZeRO-1 and 2 want aligned buckets.
    zero = config["zero_optimization"]
    sizes = {"reduce_bucket_size": size, "allgather_bucket_size": size}
    if zero["stage"] == 3:
        sizes |= {"sub_group_size": size, "stage3_prefetch_bucket_size": size}
        sizes |= {"stage3_max_live_parameters": 3 * size, "stage3_max_reuse_distance": size}
    for key, value in sizes.items():
        if key.removeprefix("stage3_") not in zero:  # DeepSpeed takes these keys with or without the prefix.
            zero.setdefault(key, value)


def _count_weights(module: nn.Module) -> int:
    return sum(whole_shape(weight).numel() for weight in module.parameters())


def _read_json(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read the DeepSpeed config {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"The DeepSpeed config {path} is not valid JSON: {error}.") from None
    if not isinstance(config, dict):
        raise UserError(f"The DeepSpeed config {path} must hold one JSON object.")
    return config


def _section(config: dict[str, Any], key: str) -> dict[str, Any]:
    section = config.get(key) or {}
    if not isinstance(section, dict):
        raise UserError(f'In the DeepSpeed config, "{key}" must be an object, not {section!r}.')
    return section


def _is_left_to_trainer(section: dict[str, Any]) -> bool:
    """Whether an optimiser or a scheduler is as in files written for transformers: Adam or a warm-up, all "auto"."""
    params = _section(section, "params")
    if not params or section.get("type") not in ("Adam", "AdamW", "WarmupLR", "WarmupDecayLR"):
        return False
    return all(value == "auto" for value in params.values())


def _without_auto(config: dict[str, Any]) -> dict[str, Any]:
    """A copy without the keys whose value is "auto", at any depth."""
    kept = {}
    for key, value in config.items():
        if isinstance(value, dict):
            kept[key] = _without_auto(value)
        elif value != "auto":
            kept[key] = value
    return kept
