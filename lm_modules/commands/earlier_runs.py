"""Runs that earlier releases began. They are found by their own commands, and keep the defaults of that time."""

import re
import warnings
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..callbacks.storage.run_dir import RunDir
from ..data.earlier_data import EARLIER_DATA_DEFAULTS
from ..errors import UserError
from ..models.huggingface import HuggingFaceLM
from ..weights.loading import AS_EARLIER
from . import stored_runs
from .build import choose_model
from .command_line import CommandLine
from .config import DEFAULTS, Config, Defaults, parse_config
from .resolve import Run, resolve_run
from .resume import BRANCH_MAY_CHANGE

_EARLIER_WEIGHTS = {AS_EARLIER: True}
_EARLIER_DEFAULTS = Defaults(
    number=1,
    weights=_EARLIER_WEIGHTS,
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
_DEFAULTS_BEFORE_PROBES = replace(DEFAULTS, number=3, weights=_EARLIER_WEIGHTS)
# Under both, the wrapper built transformers' causal class, and LoRA took every linear layer and no experts.
_EARLIER_WRAPPER = {"multimodal": False, "lora_targets": None}


def find_earlier_run(command_line: CommandLine, config: Config) -> Run | None:
    """The command's run under the earlier defaults, if it began under them."""
    oldest, later = [], []
    for folder, info in stored_runs.candidate_runs(config):
        if info.defaults < DEFAULTS.number and _may_read_the_same(config, folder):
            if info.defaults == _EARLIER_DEFAULTS.number:
                oldest.append(info.identity)
            elif info.identity.get("weights") or _is_wrapped(info.identity):
                later.append(info.identity)
    for defaults, identities in (_EARLIER_DEFAULTS, oldest), (_DEFAULTS_BEFORE_PROBES, later):
        if run := _try_defaults(command_line, defaults, identities):
            return run
        wrapping = replace(defaults, model=defaults.model | _EARLIER_WRAPPER)
        if run := _try_defaults(command_line, wrapping, list(filter(_is_wrapped, identities))):
            _tell_of_native_class(config, run)
            return run
    return None


def _is_wrapped(identity: dict[str, Any]) -> bool:
    return identity.get("model") == HuggingFaceLM.architecture


def _tell_of_native_class(config: Config, run: Run) -> None:
    with suppress(UserError):
        today = choose_model(config, run.config.weights).model_class
        if not issubclass(today, HuggingFaceLM):
            warnings.warn(
                f"This run began as HuggingFaceLM, and goes on as that. A new run on these weights is a "
                f"{today.__name__}, which is faster: give a new --run_dir.",
                stacklevel=2,
            )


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
