"""`prepare`: tokenize ahead of time, into a binidx pair outside the cache."""

import json
import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from ..callbacks.storage.files import begin, discard, flush
from ..data.batches.preparation import META_SUFFIX, META_VERSION, Contents, tokenize_into
from ..data.batches.settings import DataSettings
from ..data.examples.settings import RecordSettings
from ..data.files.cache import digest, locked
from ..data.files.locate import SplitFiles, locate
from ..data.files.token_files import write_index
from ..errors import UserError
from .parsing import run_function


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
        encoding: The encoding of text that is not UTF-8 and has no byte-order mark, such as cp1252.
        text_key: The field of a record that holds its text. By default `text`, or the only field with a string.
    """
    records = RecordSettings(text_key=text_key)
    settings = DataSettings(
        files, format=format.lower(), encoding=encoding, records=records, tokenizer=tokenizer, val_fraction=0
    )
    prefix = Path(out).expanduser()
    if prefix.suffix.lower() in (".bin", ".idx"):
        prefix = prefix.with_suffix("")
    try:
        settings.check()
        targets = _output_files(prefix)
        found = locate(files)
        summary = _write_binidx(_documents_in(found, settings), records, prefix, targets)
    except UserError as error:  # The readers name the settings as `fit` spells them.
        raise UserError(re.sub(r"(?<= )data\.(?=(format|encoding|text_key|tokenizer)\b)", "--", str(error))) from None
    print(f"Wrote {summary['documents']:,} documents, {summary['tokens']:,} tokens, to {prefix}.bin and {prefix}.idx.")
    for note in summary["notes"]:
        print(f"Read {note}.")
    for warning in summary["warnings"]:
        warnings.warn(warning, stacklevel=2)
    if summary["left_out"]:
        print(f"Left out {summary['left_out']:,} records with no text.")
    if found.left_out:
        print(f"Left out {found.left_out:,} other files. Name them to include them.")


def _output_files(prefix: Path) -> dict[str, Path]:
    """The three files to write, in the order in which they appear. None may be another program's."""
    if prefix.name in ("", ".."):
        raise UserError(f"--out is a folder. Give the start of the files' names too, as in {prefix / 'corpus'}.")
    suffixes = {"meta": META_SUFFIX, "tokens": ".bin", "index": ".idx"}
    targets = {name: prefix.with_name(prefix.name + suffix) for name, suffix in suffixes.items()}
    for path in targets.values():
        if path.exists() and not targets["meta"].exists():
            raise UserError(f"{path} exists, and `prepare` did not write it. Choose another --out, or move it away.")
    return targets


def _documents_in(files: SplitFiles, settings: DataSettings) -> Contents:
    """Recognise the files, and refuse what binidx cannot keep."""
    if files.val or files.test:
        raise UserError(
            f"{(files.val + files.test)[0]} is held-out data, which would be mixed into the training tokens. "
            "Prepare the files of each split by themselves."
        )
    contents = Contents([files], [], settings)
    if contents.token_files:
        raise UserError(f"{contents.token_files[0].path} holds tokens already. Give it to `fit` as it is.")
    if contents.with_answers:
        raise UserError(
            f"{contents.of_kind(files.train, answers=True)[0]} holds prompts and answers, and binidx cannot mark "
            "answers. Give it to `fit` as it is, or name one field in data.text_key."
        )
    return contents


def _write_binidx(
    contents: Contents, records: RecordSettings, prefix: Path, targets: dict[str, Path]
) -> dict[str, Any]:
    """Tokenize into a temporary folder, and move the files into place. The index comes last, so no half pair opens."""
    tokenizer = contents.tokenizer
    assert tokenizer is not None
    with locked("outputs", digest(str(prefix.resolve()))):
        try:
            partial = begin(prefix)
            partial.mkdir()
            summary = tokenize_into(partial, contents.sources, records, tokenizer, answers=False, binidx=True)
            if not summary["bytes"]:
                raise UserError(f"{contents.sources[0]} is empty: it holds no text.")
            write_index(partial / "index", np.dtype(summary["dtype"]), partial / "ends")
            meta = {"format_version": META_VERSION, "tokens": summary["tokens"], "scale": summary["scale"]}
            (partial / "meta").write_text(json.dumps(meta | {"tokenizer": tokenizer.record()}))
            flush(prefix)
            targets["index"].unlink(missing_ok=True)
            for name, target in targets.items():
                (partial / name).replace(target)
        except OSError as error:
            reason = error.strerror or error
            raise UserError(f"Cannot write {targets['tokens']}: {reason}. Choose another --out.") from None
        finally:
            discard(prefix)
    return summary


def main(argv: list[str]) -> None:
    run_function(prepare, argv, positional="files")
