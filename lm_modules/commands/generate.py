"""The `generate` command, and its files of prompts."""

import argparse
import codecs
import json
import os
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..data.examples.forms import prompt_of
from ..data.examples.settings import RecordSettings
from ..data.examples.values import refuse_long, shown, size_of
from ..data.files.formats import recognise
from ..data.files.records import at_record
from ..data.files.source import Source
from ..errors import UserError
from ..inference.text import TextGenerator, TextRequest
from ..strategies.cpu_threads import sharing_cores
from .loading import Dtype, load_onto_device, open_model
from .memory import inference_memory_errors
from .parsing import run_function

# Limits for a file of prompts. It is held in memory, so that every prompt is checked before the first is answered.
MAX_PROMPTS = 1_000_000
MAX_BYTES = 1 << 28  # After decompression.
MAX_LINES = 10_000_000

# The errors of the data readers may end in advice on a `data.` setting, which this command does not have.
_TRAINING_ADVICE = re.compile(r"(?<=\.) [A-Z][^.]* data\.\w.*")


def main(argv: list[str]) -> None:
    run_function(generate, collect_stop_options(argv))


def generate(
    weights: str,
    prompt: str = "",
    max_tokens: int = 200,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    tokenizer: str | None = None,
    device: str | None = None,
    dtype: Dtype | None = None,
    model: dict[str, Any] | None = None,
    stop: list[str] | None = None,
    repetition_penalty: float | None = None,
    prompts: str | None = None,
    batch_size: int = 16,
    state: str | None = None,
    chat_template_kwargs: dict[str, Any] | None = None,
    ignore_keys: list[str] | None = None,
) -> None:
    """Print a prompt and stream its continuation, or complete every prompt of a file.

    Args:
        weights: A run folder, checkpoint, weight file, transformers folder or hub name.
        prompt: The text to continue. Without one, the model starts a new document.
        max_tokens: The most tokens to generate. EOS stops sooner.
        temperature: Divides the logits. 0 is greedy decoding. Without this, top_k and top_p, the model's own
            generation settings apply, or else a temperature of 1.
        top_k: Sample from this many of the likeliest tokens.
        top_p: Then, from the fewest whose probabilities add up to this.
        seed: Fixes the samples. By default, each run differs.
        tokenizer: For weights that carry none: byte, world, a path or a hub name.
        device: One of torch's devices. By default, cuda where there is one, else cpu.
        dtype: The weights' precision. By default float32, and on a GPU the card's fast one.
        model: Settings that the weights do not record, as in --model.n_head 8.
        stop: End before this text. Repeat the option for several.
        repetition_penalty: Above 1, it makes each token of the prompt and of the text so far less likely.
        prompts: A file of records, or of one prompt a line. Each is printed as JSON, with its `completion`.
        batch_size: How many of those to complete at once.
        state: An RWKV state file to start from.
        chat_template_kwargs: For the chats in --prompts, as in --chat_template_kwargs.enable_thinking false.
        ignore_keys: Keys to leave out of the records and messages in --prompts, as data.ignore_keys does in training.
    """
    if prompt and prompts is not None:
        raise UserError("Give either --prompt or --prompts, not both.")
    if ignore_keys and prompts is None:
        raise UserError("--ignore_keys concerns the records of a file. Give --prompts, or leave it out.")
    checkpoint, module = open_model(weights, tokenizer, model, needs_tokenizer=True, device=device)
    sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "repetition_penalty": repetition_penalty}
    generator = TextGenerator(module, max_tokens, seed, stop, chat_template_kwargs, **sampling)
    if prompts is None:
        requests = [generator.request(prompt)]
    else:
        records, requests = _read_prompt_file(prompts, generator, ignore_keys or ())
    generator.refuse_unused_template_kwargs(requests)

    load_onto_device(checkpoint, module, device, dtype, state)
    memory_errors = inference_memory_errors(module, min(batch_size, len(requests)))
    with exit_quietly_on_broken_pipe(), memory_errors, sharing_cores():
        if prompts is None:
            _print_stream(generator, prompt, requests[0])
        else:
            _print_records(records, generator.complete(requests, batch_size))


def _print_stream(generator: TextGenerator, prompt: str, request: TextRequest) -> None:
    tokenizer = generator.tokenizer
    print("".join(tokenizer.stream(tokenizer.encode_prompt(prompt))), end="", flush=True)  # Without special tokens.
    try:
        for piece in generator.stream(request):
            print(piece, end="", flush=True)
    finally:
        if sys.stdout.isatty():
            print()


def _print_records(records: list[dict[str, Any]], completions: Iterator[str]) -> None:
    # Other programs read JSON as UTF-8. In any other encoding, only ASCII means the same to them.
    is_utf8 = codecs.lookup(sys.stdout.encoding or "utf-8").name == "utf-8"
    for record, completion in zip(records, completions, strict=True):
        print(json.dumps(record | {"completion": completion}, ensure_ascii=not is_utf8, default=str), flush=True)


def _read_prompt_file(
    name: str, generator: TextGenerator, ignore_keys: Sequence[str]
) -> tuple[list[dict[str, Any]], list[TextRequest]]:
    """Each record as it will be printed, and a request for its prompt."""
    path = Path(name).expanduser()
    if not path.is_file():
        raise UserError(f"{name} must be an ordinary file." if path.exists() else f"There is no file {name}.")

    settings = RecordSettings(ignore_keys=tuple(ignore_keys))
    records, requests = [], []
    try:
        for source, numbered_records in _load_records(path, settings).items():
            has_chats = settings.has_chats(source)
            for number, raw in numbered_records:
                with at_record(source, number):
                    requests.append(_request_for(raw, source, settings, has_chats, generator))
                    records.append(_output_record(raw))
    except UserError as error:
        raise UserError(_TRAINING_ADVICE.sub("", str(error))) from None
    if not records:
        raise UserError(f"{name} holds no prompts.")
    return records, requests


def _load_records(path: Path, settings: RecordSettings) -> dict[Source, list[tuple[int, Any]]]:
    """The records of the file, or of each file in an archive, with their line numbers. It enforces the limits."""

    def check_limit(count: int, limit: int, unit: str) -> None:
        if count > limit:
            raise UserError(f"{path} holds more than {limit:,} {unit}, the limit for a file of prompts. Split it.")

    sources = [source for source in recognise(path, "auto", None, False) if isinstance(source, Source)]
    if not sources:
        raise UserError(f"{path} holds tokens, not prompts.")
    size = line_count = 0
    for source in sources:
        for block in source.blocks():
            size += len(block)
            line_count += block.count(b"\n")
            check_limit(size, MAX_BYTES, "bytes")
            check_limit(line_count, MAX_LINES, "lines")

    records: dict[Source, list[tuple[int, Any]]] = {source: [] for source in sources}
    prompt_count = 0
    for source in sources:
        for number, record in replace(settings, prompts=True).raw_records(source):
            prompt_count += 1
            check_limit(prompt_count, MAX_PROMPTS, "prompts")
            if source.is_table:  # Parquet compresses its columns, so only the rows show their size.
                size += size_of(record)
                check_limit(size, MAX_BYTES, "bytes")
            if isinstance(record, str):
                record = {"prompt": record}
            records[source].append((number, record))
    return records


def _request_for(
    raw: Any, source: Source, settings: RecordSettings, has_chats: bool, generator: TextGenerator
) -> TextRequest:
    """A record's prompt is what would precede its last answer in training."""
    record = settings.to_record(raw, source)
    if record is None:
        raise UserError(f"the record is {shown(raw)}, which holds no prompt.")
    refuse_long(record.known_values())
    prompt = prompt_of(record, as_chat=has_chats and record.form is not None)
    if isinstance(prompt, str):
        return generator.request(prompt)
    return generator.request(prompt.messages, prompt.options)


def _output_record(raw: Any) -> dict[str, Any]:
    """The record, with its own `completion` renamed to `reference` to make room for the model's."""
    if not isinstance(raw, dict):  # A bare list of messages.
        return {"messages": raw}
    if "completion" in raw and "reference" in raw:
        raise UserError("its own `completion` would be lost, since `reference` is taken. Rename either.")
    return {"reference" if key == "completion" else key: value for key, value in raw.items()}


def collect_stop_options(argv: list[str]) -> list[str]:
    """Turn every `--stop TEXT` into one JSON list. jsonargparse would read each as YAML, and keep only the last."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--stop", action="append")
    try:
        options, other_arguments = parser.parse_known_args(argv)
    except argparse.ArgumentError:
        raise UserError("--stop needs a text. Give one that starts with a dash as --stop=TEXT.") from None
    if not options.stop:
        return argv
    if any("\\n" in text for text in options.stop):
        warnings.warn(r"--stop has a backslash and an n. For a line break, type $'\n' in bash or zsh.", stacklevel=1)
    return other_arguments + [f"--stop={json.dumps(options.stop, ensure_ascii=False)}"]


@contextmanager
def exit_quietly_on_broken_pipe() -> Iterator[None]:
    """Leave the block without an error when the reader of standard output, such as `head`, has closed it."""
    try:
        yield
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python would flush again at exit.
