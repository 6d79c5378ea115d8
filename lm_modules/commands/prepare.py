"""`prepare`: tokenize ahead of time, into binidx."""

import re
import warnings
from pathlib import Path

from ..data.batches.ahead_of_time import write_binidx
from ..data.batches.contents import Settings
from ..data.examples.fields import Fields
from ..errors import UserError
from .run.parsing import run_function


def prepare(
    files: list[str],
    tokenizer: str,
    out: str,
    format: str = "auto",
    encoding: str | None = None,
    text_key: str | None = None,
) -> None:
    """Tokenize text or records into binidx, which fit, RWKV-LM and Megatron read.

    Args:
        files: Files, folders, globs or URLs.
        tokenizer: char, byte, world, bpe:SIZE, a path or a hub name.
        out: The prefix of the files to write: OUT.bin, OUT.idx, and the tokenizer in OUT.meta.json.
        format: text, jsonl, csv, tsv, parquet or arrow. By default each file is recognised by its content.
        encoding: The encoding of text that is not UTF-8 or UTF-16, such as cp1252.
        text_key: The field of a record that holds its text. By default `text`, or the only field with a string.
    """
    settings = Settings(files, {}, None, format.lower(), encoding, Fields(text_key), tokenizer, val_fraction=0)
    prefix = Path(out).expanduser()
    if prefix.suffix.lower() in (".bin", ".idx"):
        prefix = prefix.with_suffix("")
    try:
        summary = write_binidx(settings, prefix)
    except UserError as error:  # The readers name the settings as `fit` spells them.
        raise UserError(re.sub(r"(?<= )data\.(?=(format|encoding|text_key|tokenizer)\b)", "--", str(error))) from None
    print(f"Wrote {summary['documents']:,} documents, {summary['tokens']:,} tokens, to {prefix}.bin and {prefix}.idx.")
    for note in summary["notes"]:
        print(f"Read {note}.")
    for warning in summary["warnings"]:
        warnings.warn(warning, stacklevel=2)
    if summary["left_out"]:
        print(f"Left out {summary['left_out']:,} records with no text.")
    if summary["files_left_out"]:
        print(f"Left out {summary['files_left_out']:,} other files. Name them to include them.")


def main(argv: list[str]) -> None:
    run_function(prepare, argv, positional="files")
