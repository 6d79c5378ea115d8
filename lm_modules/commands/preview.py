"""`preview`: the first examples of a corpus as they are trained on, with their loss masks."""

import argparse
import re
from collections.abc import Iterator, Sequence
from itertools import groupby, islice

from ..batch import IGNORE
from ..data.datamodule import TokenData
from ..data.examples.values import shown
from ..data.tokenizers import Tokenizer
from ..data.tokenizers.choice import bpe_size
from ..errors import UserError
from ..models.llama import LLaMA
from .build import ModelChoice, choose_model, config_as_yaml, make_data
from .command_line import read_command_line
from .config import Config, exit_with_help, parse_config
from .parsing import short_errors

_OPEN, _CLOSE = "⟦", "⟧"
_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # A terminal would obey them.

Example = list[tuple[int, bool]]  # Each token's id, and whether the loss counts it as a target.


def main(argv: list[str]) -> None:
    options, fit_argv = _parse_own_options(argv)
    exit_with_help("fit", fit_argv)
    command_line = read_command_line(fit_argv)
    config = parse_config("fit", command_line)
    if not config.data["path"]:
        raise UserError("There is nothing to preview. Give --data.path.")
    choice = choose_model(config, config.weights, default_class=LLaMA)  # The data does not depend on the class.
    if command_line.print_config:
        print(config_as_yaml(config, choice), end="")
        return

    data, pairs = _open_unpacked(config, choice), config.data["pairs"]
    print(data.describe())
    if data.settings.records.prompts:
        _print_prompts(data, options.count, options.tokens)
        return
    count = 2 * options.count if pairs else options.count
    for i, example in enumerate(islice(_examples(data), count)):
        title = f"example {i + 1}"
        if pairs:
            title = f"pair {i // 2 + 1}, {('chosen', 'rejected')[i % 2]}"
        print(f"\n--- {title}: {len(example):,} tokens, {sum(scored for _, scored in example):,} scored")
        if options.tokens:
            _print_tokens(example, data.tokenizer)
        else:
            _print_text(example, data.tokenizer)


def _parse_own_options(argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """The options of `preview` itself, and the remaining arguments, which are those of `fit`."""
    parser = argparse.ArgumentParser(
        prog="lm-modules preview",
        usage="%(prog)s --data.path FILE [--data.tokenizer NAME | --weights SOURCE] [--name value] ...",
        description=f"Print the first examples as they are trained on, with the scored tokens {_OPEN}marked{_CLOSE}.",
        epilog="It takes the configs and settings of `fit` too. `lm-modules fit --data.help` lists the data's.",
        exit_on_error=False,
        allow_abbrev=False,
    )
    parser.add_argument("--count", type=int, default=5, help="How many examples, or pairs, to print (default: 5).")
    parser.add_argument("--tokens", action="store_true", help="Print each token on a line of its own, with its id.")
    with short_errors():
        options, rest = parser.parse_known_args(argv)
    if options.count < 0:
        raise UserError(f"--count must be at least 0, not {options.count}.")
    return options, rest


def _open_unpacked(config: Config, choice: ModelChoice) -> TokenData:
    """The data that `fit` would open, but with one example a row and in the order of the files."""
    settings = {**config.data, "pack": False, "micro_bsz": 1}
    settings["overlong"] = settings["overlong"] or "drop"  # The examples that fit are worth seeing either way.
    return make_data(
        settings,
        choice,
        hold_every_example="ctx_len" not in config.data_overrides,
        score_all=not bpe_size(settings["tokenizer"]),  # A new BPE is trained on the training split, so that must stay.
    )


def _print_prompts(data: TokenData, count: int, as_tokens: bool) -> None:
    splits = data.open()
    rows = (rows[index] for rows in splits.train or splits.val for index in range(len(rows)))
    for number, row in enumerate(islice(rows, count), 1):
        print(f"\n--- prompt {number}: {len(row.inputs):,} tokens")
        (_print_tokens if as_tokens else _print_text)([(token, False) for token in row.inputs.tolist()], data.tokenizer)
        for name, value in row.record[1].items() if row.record else ():
            print(f"--- {name}: {shown(value)}")


def _examples(data: TokenData) -> Iterator[Example]:
    splits = data.open()
    for rows in splits.train or splits.val:
        for index in range(len(rows)):
            row = rows[index]
            ids, loss_mask = row.inputs.tolist(), [False, *(row.targets != IGNORE).tolist()]
            if loss_mask[-1]:  # The last token is no input, and is known only if it is a target.
                ids.append(int(row.targets[-1]))
            yield list(zip(ids, loss_mask, strict=False))


def _print_text(example: Example, tokenizer: Tokenizer | None) -> None:
    parts = []
    for is_scored, run in groupby(example, lambda token: token[1]):
        text = _decode([index for index, _ in run], tokenizer)
        text = _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)
        parts.append(f"{_OPEN}{text}{_CLOSE}" if is_scored else text)
    print("".join(parts))


def _print_tokens(example: Example, tokenizer: Tokenizer | None) -> None:
    for index, is_scored in example:
        text = repr(_decode([index], tokenizer))
        print(f"{index:>7}", f"{_OPEN}{text}{_CLOSE}" if is_scored else f" {text}")


def _decode(ids: Sequence[int], tokenizer: Tokenizer | None) -> str:
    """The text of these ids, with special tokens by name. An id that no tokenizer explains stands as a number."""
    if tokenizer is None:
        return "".join(f" {index}" for index in ids)
    names = {index: name.encode() for name, index in tokenizer.named_ids.items()}
    pieces = []
    for index in ids:
        if index < tokenizer.vocab_size:
            pieces.append(tokenizer.pieces[index] or names.get(index, b""))
        else:
            pieces.append(f"<{index}>".encode())
    return b"".join(pieces).decode(errors="backslashreplace")
