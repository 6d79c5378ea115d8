"""The `generate` command."""

import os
import sys
from itertools import chain
from typing import Any, Literal

import torch

from ..data.tokenizers import from_record
from ..data.vocabulary import guess_from_size
from ..errors import UserError
from ..models import generation
from .opening import open_model
from .parsing import run_function


def generate(
    weights: str,
    prompt: str = "",
    max_tokens: int = 200,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    seed: int | None = None,
    tokenizer: str | None = None,
    device: str | None = None,
    dtype: Literal["float32", "bfloat16", "float16"] = "float32",
    model: dict[str, Any] | None = None,
) -> None:
    """Print a prompt and its continuation, as that is drawn.

    Args:
        weights: A run folder, checkpoint, weight file, transformers folder or hub name.
        prompt: The text to continue. Without one, the model starts a new document.
        max_tokens: The most tokens to draw. The tokenizer's end token stops sooner.
        temperature: Divides the logits. 0 always takes the likeliest token.
        top_k: Draw from this many of the likeliest tokens. 0 sets no limit.
        top_p: Then, from the fewest whose probabilities add up to this.
        seed: Fixes the draws. By default, each run differs.
        tokenizer: For weights that carry none: byte, world, a path or a hub name.
        device: One of torch's devices. By default, cuda where there is one, else cpu.
        dtype: The weights' precision while generating.
        model: Settings that the weights do not record, as in --model.n_head 8.
    """
    place = _device(device)
    module = open_model(weights, tokenizer, model)
    if module.tokenizer_record is None:
        raise UserError(
            f"{weights} carries no tokenizer. Give the one that it was trained with as --tokenizer: byte, world, a "
            f"path or a hub name.{guess_from_size(module.vocab_size)}"
        )
    vocabulary = from_record(module.tokenizer_record)
    shown = vocabulary.encode(prompt)
    ids = vocabulary.start_ids + shown or _document_start(vocabulary)
    tokens = generation.generate(
        module, ids, max_tokens, temperature, top_k, top_p, seed, vocabulary.vocab_size, vocabulary.eos_id
    )

    for parameter in module.parameters():  # Not the buffers: rotary frequencies need all their digits.
        parameter.data = parameter.data.to(getattr(torch, dtype))
    module.materialize()
    module.source = None
    module.to(place).eval()
    try:
        for text in vocabulary.stream(chain(shown, tokens)):
            print(text, end="", flush=True)
    except BrokenPipeError:  # The reader, such as `head`, has had enough. Python would flush again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    finally:
        if sys.stdout.isatty():
            print()


def _document_start(vocabulary: Any) -> list[int]:
    try:
        return vocabulary.end_ids
    except UserError as error:
        raise UserError("This model's characters include no line break to start from. Give a --prompt.") from error


def _device(name: str | None) -> torch.device:
    try:
        return torch.zeros(1, device=name or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UserError(f"This machine's torch has no device {name!r}. Try cpu.") from error


def main(argv: list[str]) -> None:
    run_function(generate, argv)
