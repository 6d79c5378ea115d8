"""Runs that releases 0.1 and 0.2 began. They are found by their own commands, and keep the defaults of that time."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..callbacks.storage.run_dir import RunDir
from ..data.earlier_data import EARLIER_DATA_DEFAULTS
from ..errors import UserError
from ..models.huggingface import HuggingFaceLM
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


def find_earlier_run(command_line: CommandLine, config: Config) -> Run | None:
    """The command's run under the earlier defaults, if it began under them."""
    identities = []
    for folder, info in stored_runs.candidate_runs(config):
        if info.defaults == _EARLIER_DEFAULTS.number and _may_read_the_same(config, folder):
            identities.append(info.identity)
    if not identities:
        return None
    run = _try_earlier_defaults(command_line, identities)
    # Release 0.1 ran Qwen and Mistral as HuggingFaceLM, whose tensors have other names than LLaMA's.
    may_be_wrapped = any(identity.get("model") == HuggingFaceLM.architecture for identity in identities)
    if run or not may_be_wrapped or (config.model.model_class and config.model.class_is_binding):
        return run
    flags = (*command_line.flags, ("model.class_path", "HuggingFaceLM"))
    run = _try_earlier_defaults(replace(command_line, flags=flags), identities)
    if run:
        warnings.warn(
            "This run began as HuggingFaceLM, and goes on as that. A new run on these weights is a LLaMA, "
            "which is faster and can pack: give a new --run_dir.",
            stacklevel=2,
        )
    return run


def _try_earlier_defaults(command_line: CommandLine, identities: list[dict[str, Any]]) -> Run | None:
    """The run under the earlier defaults, if it has one of these identities. Otherwise its warnings are dropped."""
    with warnings.catch_warnings(record=True) as caught:
        try:
            run = resolve_run(parse_config("fit", command_line, _EARLIER_DEFAULTS))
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
    return [Path(str(path).partition("?")[0]).absolute().name for path in paths]
