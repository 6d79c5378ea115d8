"""The `export` command."""

import re
import sys
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors import SafetensorError

from ..callbacks.files import atomic
from ..errors import UserError
from ..weights.exporting import rwkv_files, save_transformers, transformers_model
from .opening import open_model
from .parsing import run_function


def export(
    weights: str,
    format: Literal["rwkv", "hf"],
    out: str,
    dtype: Literal["float32", "bfloat16", "float16"] | None = None,
    tokenizer: str | None = None,
    model: dict[str, Any] | None = None,
) -> None:
    """Write weights for RWKV-LM or transformers, with any LoRA adapters merged in.

    Args:
        weights: A run folder, checkpoint, weight file, transformers folder or hub name.
        format: `rwkv` writes RWKV-LM's .pth, and a .json of the settings and tokenizer beside it.
            `hf` writes a transformers folder with safetensors and the tokenizer.
        out: The file or folder to write. Nothing is overwritten.
        dtype: By default, that of the weights.
        tokenizer: For weights that carry none: byte, world, a path or a hub name.
        model: Settings that the weights do not record, as in --model.n_head 8.
    """
    target = Path(out).expanduser()
    if format == "rwkv" and target.suffix != ".pth":
        raise UserError(f"RWKV's programs expect a name that ends in .pth, so give --out {target.name or 'model'}.pth.")
    for path in [target, target.with_suffix(".json")] if format == "rwkv" else [target]:
        if path.exists() and not (format == "hf" and path.is_dir() and not any(path.iterdir())):
            raise UserError(f"{path} exists already. Remove it, or choose another --out.")

    empty = open_model(weights, tokenizer, model)
    chosen = getattr(torch, dtype) if dtype else None
    try:
        if format == "rwkv":
            tensors, record = rwkv_files(empty, chosen)
            with atomic(target) as partial, atomic(target.with_suffix(".json")) as beside:
                torch.save(tensors, partial)
                beside.write_text(record, encoding="utf-8")
        else:
            result = transformers_model(empty, chosen)
            with atomic(target.resolve()) as partial:
                save_transformers(result, empty.tokenizer_record, partial)
    except (OSError, RuntimeError, SafetensorError) as error:
        # On a full disk torch.save and safetensors raise their own classes.
        if isinstance(error, RuntimeError) and not re.search("file write failed|unexpected pos", str(error)):
            raise
        raise UserError(f"{target} cannot be written. Check the path and the free space. ({error})") from error
    if format == "hf" and empty.tokenizer_record is None:
        print("These weights carry no tokenizer, so the folder has none. --tokenizer adds one.", file=sys.stderr)
    print(f"Wrote {target}")


def main(argv: list[str]) -> None:
    run_function(export, argv)
