"""Runs that earlier releases began. They are found by their own commands, and keep the defaults of that time."""

import re
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..callbacks.storage.run_dir import RunDir
from ..data.earlier_data import EARLIER_DATA_DEFAULTS
from ..errors import UserError
from ..models.huggingface import HuggingFaceLM
from ..models.qwen35 import Qwen35
from ..weights.hf_folder import native_class
from . import stored_runs
from .command_line import CommandLine
from .config import Config, Defaults, parse_config
from .resolve import Run, resolve_run
from .resume import BRANCH_MAY_CHANGE

_EARLIER_DEFAULTS = Defaults(
    number=1,
    settings={"data": EARLIER_DATA_DEFAULTS},
    model={"allow_bf16_true": True, "lora_tokens": []},
    recipes={
        "finetune.yaml": {
            "data": {"ctx_len": 256, "micro_bsz": 4, "epoch_steps": 100, "val_tokens": 50_000},
            "lr": {"init": 5e-5, "final": 5e-6, "warmup_steps": 0.05, "decay": "cosine"},
            "epoch_checkpoint": None,
            "trainer": {"max_steps": 500},
        }
    },
)


# Up to 0.5, the wrapper built transformers' causal class, and LoRA took every linear layer and no experts.
_EARLIER_WRAPPER = {"multimodal": False, "lora_targets": None}


def find_earlier_run(command_line: CommandLine, config: Config) -> Run | None:
    """The command's run under the earlier defaults, if it began under them."""
    oldest, later = [], []
    for folder, info in stored_runs.candidate_runs(config):
        if info.defaults == _EARLIER_DEFAULTS.number and _may_read_the_same(config, folder):
            oldest.append(info.identity)
        elif _is_wrapped_as_earlier(info.identity) and _may_read_the_same(config, folder):
            later.append(info.identity)
    run = _try_defaults(command_line, _EARLIER_DEFAULTS, oldest)
    if run:
        return run
    for defaults, identities in (_EARLIER_DEFAULTS, oldest), (config.defaults, later):
        wrapped = [identity for identity in identities if identity.get("model") == HuggingFaceLM.architecture]
        run = _try_defaults(command_line, replace(defaults, model=defaults.model | _EARLIER_WRAPPER), wrapped)
        if run:
            native = native_class(run.model.config.config["model_type"])
            if native and not (config.model.model_class and config.model.class_is_binding):
                warnings.warn(
                    f"This run began as HuggingFaceLM, and goes on as that. A new run on these weights is a "
                    f"{native.__name__}, which is faster: give a new --run_dir.",
                    stacklevel=2,
                )
            return run
    return None


def _is_wrapped_as_earlier(identity: dict[str, Any]) -> bool:
    """Whether today's defaults might build another model for this run. The tensors would then have other names."""
    config = identity.get("model.config")
    if identity.get("model") != HuggingFaceLM.architecture or not isinstance(config, dict):
        return False
    if identity.get("model.lora_rank") and identity.get("model.lora_targets") is None:
        return True
    is_qwen35 = config.get("model_type") in Qwen35.spec.converter.hf_defaults
    return (is_qwen35 or "text_config" in config) and not identity.get("model.multimodal")


def _try_defaults(command_line: CommandLine, defaults: Defaults, identities: list[dict[str, Any]]) -> Run | None:
    """The run under these defaults, if it has one of these identities. Otherwise its warnings are dropped."""
    if not identities:
        return None
    with warnings.catch_warnings(record=True) as caught:
        try:
            run = resolve_run(parse_config("fit", command_line, defaults))
        except UserError:  # A command that those defaults refuse is not that run's.
            return None
    may_change = BRANCH_MAY_CHANGE if run.config.ckpt_path else set()
    if not any(run.command.differences(identity).keys() <= may_change for identity in identities):
        return None
    for warning in caught:
        warnings.warn(warning.message, stacklevel=2)
    return run


def _may_read_the_same(config: Config, folder: Path | None) -> bool:
    """Whether a stored run may be on the command's data. To tell for certain means tokenizing by the earlier rules."""
    if folder is None or config.run_dir or config.ckpt_path:
        return True
    theirs = (RunDir(folder).config().get("data") or {}).get("path")
    return theirs is None or _file_names(theirs) == _file_names(config.data["path"])


def _file_names(paths: Any) -> list[str]:
    if not isinstance(paths, list):
        paths = [paths]
    return [Path(re.split("[?@]", str(path))[0]).absolute().name for path in paths]
