"""Load the model that a command's `--weights`, `--tokenizer` and `--model` name, and put it on a device.

Loading has two steps. The model is first built empty, so that a command can check its other options against the
settings and the tokenizer. Only `load_onto_device` reads the tensors.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import torch

from ..callbacks.core.console import say
from ..callbacks.errors import RunError
from ..callbacks.storage.checkpoints import WEIGHTS, peek
from ..callbacks.storage.secrets import without_secrets
from ..data.tokenizers.choice import choose_tokenizer
from ..errors import UserError
from ..models.filling import empty
from ..models.frozen import CastWeights
from ..models.module import LanguageModel
from ..models.rwkv.state import load_state
from ..ops import cuda
from ..weights.checkpoint import LoadedCheckpoint
from ..weights.loading import open_weights
from ..weights.resolve import is_local
from ..weights.rounding import survives_rounding
from ..weights.tensor_files import read_state_dict
from .memory import format_bytes
from .model_settings import find_class

Dtype = Literal["float32", "bfloat16", "float16"]


def open_model(
    source: str,
    tokenizer: str | None,
    settings: dict[str, Any] | None,
    needs_tokenizer: bool = False,
    device: str | None = "cpu",
) -> tuple[LoadedCheckpoint, LanguageModel]:
    """Open the weights at `source`, and build their model empty, with its tokenizer.

    Args:
        source, tokenizer, settings: The values of `--weights`, `--tokenizer` and `--model`.
        needs_tokenizer: Whether it is an error that neither the weights nor the user supply one.
        device: Where it will run.
    """
    settings = dict(settings or {})
    model_class = find_class(settings.pop("class_path")) if "class_path" in settings else None
    weights = open_weights(source, model_class, **settings)
    is_on_gpu = device.startswith("cuda") if device else torch.cuda.is_available()
    if added := nf4_settings(weights, settings, is_on_gpu):
        settings |= added
        weights = open_weights(source, model_class, **settings)
    try:
        with empty():
            model = weights.build(**settings)
    except TypeError as error:  # The parser does not know these settings' types.
        suspects = f"the --model settings {settings}" if settings else f"the settings in {weights.path}"
        raise UserError(f"One of {suspects} has the wrong type.") from error

    if weights.step is not None:
        say(_describe_checkpoint(weights))
    elif weights.run_dir and Path(source).expanduser().is_dir():  # A run that keeps only its epochs' weights.
        say(f"Opened {weights.path}.")

    choice = choose_tokenizer(tokenizer, weights.vocabulary, required=needs_tokenizer)
    model.tokenizer_record = choice.record
    if choice.note:
        say(choice.note)
    return weights, model


def nf4_settings(weights: LoadedCheckpoint, given: Mapping[str, Any], is_on_gpu: bool) -> dict[str, Any]:
    """The further settings for inference in NF4. On a GPU, a QLoRA run stays so, and fits where it trained."""
    is_qlora_run = weights.merged_into_nf4 and weights.adapter and weights.earlier_stages
    if given.get("frozen_dtype", "nf4" if is_on_gpu and is_qlora_run else None) != "nf4":
        return {}
    return {"frozen_dtype": "nf4", "lora_rank": given.get("lora_rank") or 1}  # NF4 is LoRA's. New adapters are zero.


def load_onto_device(
    weights: LoadedCheckpoint, model: LanguageModel, device: str | None, dtype: Dtype | None, state_file: str | None
) -> None:
    """Read an empty model's weights, and any tuned RWKV state, and move it to the device in eval mode.

    Without a `dtype`, it computes in float32 on a CPU, and on a GPU in the card's fast precision, unless that
    would undo what a fine-tune has changed.
    """
    try:
        target = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        if target.type == "cuda":
            cuda.check_supported(target)
        target = torch.zeros(1, device=target).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UserError(f"This machine's torch has no device {device!r}. Try cpu.") from error
    if state_file is not None and not Path(state_file).expanduser().is_file():
        raise UserError(f"There is no state file {state_file}.")

    fast = cuda.fast_dtype(target) if dtype is None and target.type == "cuda" else None
    if fast is not None and model.config.frozen_dtype != "nf4" and not survives_rounding(weights, fast):
        say("Computing in float32, since 16 bits would round a part of the fine-tuning away.")
        fast = None
    # Our networks run as they train, in mixed precision. transformers' models are made to be cast as a whole.
    is_mixed = fast is not None and model.network.transformers_config is None
    stored = torch.float32 if is_mixed else fast or getattr(torch, dtype or "float32")
    for parameter in model.parameters():  # Not the buffers: RoPE's frequencies need float32.
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(stored)
    model.materialize()
    model.source = None  # Frees the files' tensors.
    if state_file is not None:
        path = Path(state_file).expanduser()
        load_state(model, read_state_dict(path), path)
    if fast is not None:
        say(f"Computing in {str(fast).removeprefix('torch.')} on {target}. --dtype float32 is exact, and slower.")
        if is_mixed:
            CastWeights([model.network.requires_grad_(False)], fast, keep_exact=False)
    try:
        model.to(target).eval()
    except torch.OutOfMemoryError:
        size = format_bytes(sum(weight.nbytes for weight in model.parameters()))
        smaller = "--dtype bfloat16 or " if dtype == "float32" else ""
        raise RunError(
            f"The memory ran out: {target} has no room for {size} of weights. Try {smaller}--device cpu."
        ) from None


def _describe_checkpoint(weights: LoadedCheckpoint) -> str:
    """Say which step was opened, and how to open the run's best if that is another."""
    if not is_local(weights.source):
        return f"Opened step {weights.step:,}, from {without_secrets(weights.source)}."
    checkpoint = weights.path
    if checkpoint.name == WEIGHTS:  # A sharded checkpoint is the folder around this file.
        checkpoint = checkpoint.parent
    opened = f"Opened step {weights.step:,}, from {checkpoint}."
    best = checkpoint.with_name("best.ckpt")
    best_step = peek(best).get("global_step") if weights.run_dir else None
    if best_step is None:
        return opened
    if best_step == weights.step:
        return f"{opened} It has the run's best validation score."
    return f"{opened} Step {best_step:,} has the best validation score. To open that, give --weights {best}"
