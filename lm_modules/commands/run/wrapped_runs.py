"""Runs that began as `HuggingFaceLM` on weights that now load as `LLaMA`, as Qwen's and Mistral's did in version 0.1.

The two classes name their tensors differently, so such a run has another default folder and other checkpoints.
"""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ...errors import UserError
from ...models.huggingface.module import HuggingFaceLM
from ...models.llama.module import LLaMA
from ...weights.finding import run_folder
from ...weights.loading import open_weights
from .identity import RunFile, named_folder
from .settled import Run


def settle(argv: Sequence[str]) -> Run:
    """The run that a command asks for, in the class that it began in."""
    run = Run(argv)
    weights, arguments = run.program.choice.weights, run.program.arguments
    is_chosen = arguments.typed("model") or arguments.typed("model.class_path")
    if is_chosen or not weights or not weights.origin.is_dir() or type(run.model) is not LLaMA:
        return run
    if _identity(run.folder.path).get("model") == LLaMA.architecture:
        return run
    named, start = named_folder(run.program), run.config.ckpt_path and run_folder(Path(run.config.ckpt_path))
    folders = [*([named] if named else Path("runs").glob("*")), *([start] if start else [])]
    began = [found["weights"] for found in map(_identity, folders) if found.get("model") == HuggingFaceLM.architecture]
    with suppress(UserError):  # A command that `HuggingFaceLM` refuses is not that run's.
        if began and open_weights(weights.origin, HuggingFaceLM).fingerprint in began:
            wrapped = Run([*argv, "--model.class_path", "HuggingFaceLM"])
            if start or _identity(wrapped.folder.path):
                warnings.warn(
                    "This run began as HuggingFaceLM, and goes on as that. A new run on these weights is a LLaMA, "
                    "which is faster and can pack: give a new --run_dir.",
                    stacklevel=2,
                )
                return wrapped
    return run


def _identity(folder: Path) -> dict[str, object]:
    with suppress(UserError):  # It may be any other run's.
        return (RunFile.read(folder) or RunFile({})).identity
    return {}
