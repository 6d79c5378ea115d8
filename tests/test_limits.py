"""The manual's table of limits, against the constants that enforce them."""

import re
from pkgutil import resolve_name

from tests.conftest import ROOT

# By the start of the row's description. Each limit's refusal is tested with its own subject, under `tests.capped`.
CONSTANTS = {
    "Bytes of a file,": "commands.command_line:MAX_CONFIG_BYTES",
    "Values,": "commands.command_line:MAX_CONFIG_VALUES",
    "Levels of nesting in YAML": "commands.command_line:MAX_CONFIG_DEPTH",
    "Any count": "commands.parsing:MAX_NUMBER",
    "Any real": "commands.parsing:MAX_REAL",
    "`seed_everything`": "commands.settings:MAX_GLOBAL_SEED",
    "`data.seed`": "commands.parsing:MAX_SEED",
    "`data.epoch_steps`": "commands.parsing:MAX_EPOCH_STEPS",
    "`trainer.accumulate_grad_batches`": "commands.parsing:MAX_ACCUMULATION",
    "`data.workers`": "commands.parsing:MAX_WORKERS",
    "`trainer.devices`": "strategies.layout:MAX_DEVICES",
    "Layers": "models.config:MOST_LAYERS",
    "Experts": "models.config:MOST_EXPERTS",
    "Labels": "models.config:MOST_LABELS",
    "Any other size": "models.config:LARGEST_SIZE",
    "Characters of one record": "data.files.records:MAX_SIZE",
    "Levels of nesting in JSON": "data.files.records:MAX_DEPTH",
    "Columns": "data.files.records:MAX_COLUMNS",
    "Different fields": "data.examples.prompts:MAX_FIELDS",
    "Characters of one chat": "data.examples.values:MAX_CHARACTERS",
    "Messages in a chat": "data.examples.reader:MAX_MESSAGES",
    "A chat's characters times": "data.examples.reader:MAX_CHARACTERS_TIMES_ANSWERS",
    "Seconds of processor time": "data.examples.template:MAX_SECONDS",
    "Further seconds": "data.examples.template:MAX_SECONDS_PER_MESSAGE",
    "Characters of any text": "data.examples.template:MAX_LENGTH",
    "Characters of padding": "data.examples.template:_MAX_WIDTH",
    "N in": ("data.tokenizers.choice:_BPE_SIZES", lambda sizes: sizes[-1]),
    "Bytes of token files": "data.batches.preparation:_SCAN_LIMIT",
    "Token ids": "data.batches.preparation:_LARGEST_ID",
    "Prompts": "commands.generate:MAX_PROMPTS",
    "Lines": "commands.generate:MAX_LINES",
    "Bytes of the file,": "commands.generate:MAX_BYTES",
    "Seconds for which a store": "callbacks.storage.retries:PATIENCE",
    "Tries": ("callbacks.storage.retries:RETRY_WAITS", lambda waits: len(waits) + 1),
    "Bytes a second": "callbacks.storage.retries:SLOWEST",
    "Seconds for the hub": "data.files.remote:HUB_TIMEOUT",
    "Curves": "callbacks.loss_plot:MAX_METRICS",
    "Points": "callbacks.loss_plot:MAX_POINTS",
}
NO_LIMITS = {"MAX_UNCHECKED", "MOST_NAMES", "MOST_TEXT_TOKENS"}  # An interval, a message's length and a default.


def source_of(entry):
    """A constant's name, and the function that makes it the number in the table."""
    return entry if isinstance(entry, tuple) else (entry, lambda value: value)


def test_the_table_has_each_constants_value():
    text = (ROOT / "docs" / "limits.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\|[^|]*\| (.+) \| (.+) \|$", text, re.MULTILINE)[1:]
    assert len(rows) == len(CONSTANTS)
    for (what, stated), (start, entry) in zip(rows, CONSTANTS.items(), strict=True):
        name, number = source_of(entry)
        assert what.startswith(start)
        assert stated == f"{number(resolve_name(f'lm_modules.{name}')):,}".removesuffix(".0"), what


def test_every_constant_that_is_named_as_a_limit_has_a_row():
    files = [*ROOT.glob("lm_modules/**/*.py"), *ROOT.glob("callbacks/**/*.py")]
    source = "\n".join(path.read_text(encoding="utf-8") for path in files)
    named = set(re.findall(r"^((?:MAX|MOST|LARGEST)_\w+) =", source, re.MULTILINE))
    listed = {source_of(entry)[0].partition(":")[2] for entry in CONSTANTS.values()}
    assert named - listed == NO_LIMITS & named
