"""Load the model that a command's `--weights`, `--tokenizer` and `--model` name, and put it on a device.

Loading has two steps. The model is first built empty, so that a command can check its other options against the
settings and the tokenizer. Only `load_onto_device` reads the tensors.
"""

from pathlib import Path
from typing import Any, Literal

import torch

from ..callbacks._shared.output import say
from ..callbacks.storage.secrets import without_secrets
from ..data.tokenizers import from_record, open_tokenizer
from ..data.tokenizers.vocabulary import guess_from_size
from ..errors import UserError
from ..models.filling import empty
from ..models.module import LanguageModel
from ..models.rwkv.state import load_state
from ..weights.base_model import is_local
from ..weights.loading import Weights, open_weights
from ..weights.tensor_files import as_tensors, read_file
from .run.identity import small_state
from .run.model_choice import find_class

Dtype = Literal["float32", "bfloat16", "float16"]


def open_model(source: str, tokenizer: str | None, settings: dict[str, Any] | None) -> tuple[Weights, LanguageModel]:
    """Open the weights at `source`, and build their model empty. It has a tokenizer if either they or the user do."""
    settings = dict(settings or {})
    model_class = None
    if "class_path" in settings:
        model_class = find_class(settings.pop("class_path"))
    weights = open_weights(source, model_class, **settings)
    try:
        with empty():
            model = weights.build(**settings)
    except TypeError as error:  # The parser does not know these settings' types.
        if settings:
            raise UserError(f"One of the --model settings {settings} has the wrong type.") from error
        raise UserError(f"One of the settings in {weights.origin} has the wrong type.") from error

    if weights.step is not None:
        say(_describe_checkpoint(weights))
    elif weights.run_dir and Path(source).expanduser().is_dir():  # A run that keeps only its epochs' weights.
        say(f"Opened {weights.origin}.")

    if tokenizer is None:
        for note in weights.notes:
            say(note)
    else:
        given = open_tokenizer(tokenizer)
        if weights.tokenizer_record is not None and not given.agrees_with(from_record(weights.tokenizer_record)):
            raise UserError(
                f"{source} has a tokenizer of its own, which differs from {tokenizer}. Leave --tokenizer out."
            )
        if given.vocab_size > model.vocab_size:
            raise UserError(
                f"The tokenizer {tokenizer} has {given.vocab_size:,} ids and the model only {model.vocab_size:,}, "
                "so it is not the one that the model was trained with."
            )
        model.tokenizer_record = given.record()
    return weights, model


def open_with_tokenizer(source: str, tokenizer: str | None, settings: dict[str, Any] | None) -> LanguageModel:
    """The empty model, for a command that works on text. One without a tokenizer is refused."""
    _, model = open_model(source, tokenizer, settings)
    if model.tokenizer_record is None:
        raise UserError(
            f"{source} carries no tokenizer. Give the one that it was trained with as --tokenizer: byte, world, a "
            f"path or a hub name.{guess_from_size(model.vocab_size)}"
        )
    return model


def load_onto_device(model: LanguageModel, device: str | None, dtype: Dtype, state_file: str | None) -> None:
    """Read an empty model's weights, and any tuned RWKV state, and move it to the device in eval mode."""
    target = _find_device(device)
    if state_file is not None and not Path(state_file).expanduser().is_file():
        raise UserError(f"There is no state file {state_file}.")

    for parameter in model.parameters():  # Not the buffers: RoPE's frequencies need float32.
        parameter.data = parameter.data.to(getattr(torch, dtype))
    model.materialize()
    model.source = None  # Frees the files' tensors.
    if state_file is not None:
        path = Path(state_file).expanduser()
        load_state(model, as_tensors(read_file(path), path), path)
    model.to(target).eval()


def _find_device(name: str | None) -> torch.device:
    if not name:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UserError(f"This machine's torch has no device {name!r}. Try cpu.") from error


def _describe_checkpoint(weights: Weights) -> str:
    """Say which step was opened, and how to open the run's best if that is another."""
    if not is_local(weights.source):
        return f"Opened step {weights.step:,}, from {without_secrets(weights.source)}."
    checkpoint = weights.origin
    if checkpoint.name == "weights.ckpt":  # A sharded checkpoint is the folder around this file.
        checkpoint = checkpoint.parent
    opened = f"Opened step {weights.step:,}, from {checkpoint}."
    if not weights.run_dir:
        return opened

    best = checkpoint.with_name("best.ckpt")
    best_step = small_state(best).get("global_step")
    if best_step is None:
        return opened
    if best_step == weights.step:
        return f"{opened} It has the run's best validation score."
    return f"{opened} Step {best_step:,} has the best validation score. To open that, give --weights {best}"
