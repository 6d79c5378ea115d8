"""The `export` command."""

from pathlib import Path
from typing import Any, Literal

from ..callbacks.core.console import say
from ..errors import UserError
from ..weights.export import export_checkpoint
from ..weights.model_card import MERGED_INTO_NF4
from .loading import open_model
from .parsing import run_function

_FOLDER_FORMATS = ("hf", "peft")  # The other formats are files.


def export(
    weights: str,
    format: Literal["rwkv", "hf", "peft", "state", "gguf"],
    out: str,
    dtype: Literal["float32", "bfloat16", "float16", "q8_0", "Q8_0"] | None = None,
    tokenizer: str | None = None,
    model: dict[str, Any] | None = None,
    base: str | None = None,
) -> None:
    """Write weights for transformers, peft, llama.cpp or RWKV's programs.

    Args:
        weights: A run folder, checkpoint, weight file, transformers or peft folder, or hub name.
        format: `hf` writes a transformers folder, and `peft` a folder with a LoRA run's adapter alone.
            `gguf` writes a file for llama.cpp and Ollama. `rwkv` writes RWKV-LM's .pth, and `state` a tuned RWKV state
            alone. All but `peft` merge any adapters into the weights.
        out: The file or folder to write. Nothing is overwritten.
        dtype: By default, the type in which the weights are stored, so that nothing is rounded: float32 after training
            in float32 or mixed precision, whatever the run started from. `q8_0` quantizes a GGUF file to 8 bits.
        tokenizer: For weights that carry none: byte, world, a path or a hub name.
        model: Settings that the weights do not record, as in --model.n_head 8.
        base: The model that an adapter or a model card names as its start. By default, that of the first stage.
    """
    target = Path(out).expanduser()
    _check_target(target, format)
    dtype_name = dtype and dtype.lower()
    if dtype_name == "q8_0" and format != "gguf":
        raise UserError(f"Only --format gguf is quantized. For {format}, choose float32, bfloat16 or float16.")
    if base is not None and format not in _FOLDER_FORMATS:
        raise UserError(f"--base is recorded by the formats hf and peft, and {format} has no place for it.")

    checkpoint, empty_model = open_model(weights, tokenizer, model)
    if checkpoint.own_weights & empty_model.own_weights().keys():
        say(f"This format has no place for the subclass's own {', '.join(sorted(checkpoint.own_weights))}.")
    export_checkpoint(checkpoint, empty_model, format, target, dtype_name, base)
    if checkpoint.merged_into_nf4 and format != "peft":
        say(f"{MERGED_INTO_NF4} To merge into the original, export --format peft, and then export that adapter.")
    if format == "hf" and empty_model.tokenizer_record is None:
        say("These weights carry no tokenizer, so the folder has none. --tokenizer adds one.")
    print(f"Wrote {target}")


def _check_target(target: Path, format: str) -> None:
    """Refuse an --out that would overwrite something. An empty folder may be filled."""
    if format in ("rwkv", "state") and target.suffix != ".pth":
        raise UserError(f"RWKV's programs expect a name that ends in .pth, so give --out {target.name or 'model'}.pth.")
    if format in _FOLDER_FORMATS and target.is_dir() and not any(target.iterdir()):
        return
    paths = [target]
    if format == "rwkv":
        paths.append(target.with_suffix(".json"))
    for path in paths:
        if path.exists():
            raise UserError(f"{path} exists already. Remove it, or choose another --out.")


def main(argv: list[str]) -> None:
    run_function(export, argv)
