"""What `generate`, `chat` and `evaluate` share: a model with a tokenizer, on its device, and their text options."""

import argparse
import json
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import torch

from ...data.tokenizers.vocabulary import guess_from_size
from ...errors import UserError
from ...models.module import LanguageModel
from ...models.rwkv.state import load_state
from ...weights.tensor_files import as_tensors, read_file
from .opening import open_model

Dtype = Literal["float32", "bfloat16", "float16"]


def open_with_tokenizer(weights: str, tokenizer: str | None, settings: dict[str, Any] | None) -> LanguageModel:
    """The model, still empty, so that mistakes in the other options show before its weights are read."""
    model = open_model(weights, tokenizer, settings)
    if model.tokenizer_record is None:
        raise UserError(
            f"{weights} carries no tokenizer. Give the one that it was trained with as --tokenizer: byte, world, a "
            f"path or a hub name.{guess_from_size(model.vocab_size)}"
        )
    return model


def place(model: LanguageModel, device: str | None, dtype: Dtype, state: str | None) -> None:
    """Fill an empty model with its weights, and any RWKV state, on the device."""
    try:
        target = torch.zeros(1, device=device or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UserError(f"This machine's torch has no device {device!r}. Try cpu.") from error
    path = None if state is None else Path(state).expanduser()
    if path and not path.is_file():
        raise UserError(f"There is no state file {state}.")
    for parameter in model.parameters():  # Not the buffers: rotary frequencies need all their digits.
        parameter.data = parameter.data.to(getattr(torch, dtype))
    model.materialize()
    model.source = None
    if path:
        load_state(model, as_tensors(read_file(path), path), path)
    model.to(target).eval()


def with_stop_list(argv: list[str]) -> list[str]:
    """Gather every `--stop TEXT` into one list. jsonargparse would read each as YAML, and keep only the last."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--stop", action="append")
    try:
        found, rest = parser.parse_known_args(argv)
    except argparse.ArgumentError:
        raise UserError("--stop needs a text. Give one that starts with a dash as --stop=TEXT.") from None
    if any("\\n" in text for text in found.stop or ()):
        warnings.warn(r"--stop has a backslash and an n. For a line break, type $'\n' in bash or zsh.", stacklevel=1)
    return [*rest, f"--stop={json.dumps(found.stop, ensure_ascii=False)}"] if found.stop else argv


@contextmanager
def until_the_reader_leaves() -> Iterator[None]:
    """End quietly when the reader of standard output, such as `head`, has had enough."""
    try:
        yield
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python would flush again at exit.
