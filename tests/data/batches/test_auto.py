"""Resolving `ctx_len: auto` and `pack: auto`. tests/test_finetune_defaults.py has them in whole runs."""

import pytest

from lm_modules import LLaMA, TokenData
from lm_modules.data.batches.auto import TrainingStep, choose_row_format
from lm_modules.data.batches.settings import LengthLimit

from ..files import jsonl, write

MODEL, MEMORY = LengthLimit(100, "the model's limit"), LengthLimit(96, "the memory")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """The examples need from 5 to 94 tokens."""
    records = [{"prompt": f"{i:03}", "completion": "a" * (1 + i % 90)} for i in range(400)]
    return write(tmp_path_factory.mktemp("auto") / "a.jsonl", jsonl(records))


@pytest.mark.parametrize(
    ("settings", "own_limit", "options", "expected"),
    [
        ({}, None, {}, (128, True, "")),
        ({}, None, {"step": None}, (128, False, "")),
        ({}, MODEL, {}, (100, True, MODEL.reason)),
        ({}, MODEL, {"limit": MEMORY}, (96, True, MEMORY.reason)),
        ({}, MEMORY, {"limit": MODEL}, (96, True, MEMORY.reason)),
        ({}, None, {"limit": MEMORY, "stored": {"ctx_len": 192, "pack": False}}, (192, False, "")),
        ({"ctx_len": 200, "pack": False}, None, {"stored": {"ctx_len": 192, "pack": True}}, (200, False, "")),
        ({"ctx_len": 200}, None, {"limit": MEMORY}, (200, True, "")),
    ],
)
def test_given_values_come_first_then_stored_ones_then_the_limits(path, settings, own_limit, options, expected):
    arguments = {"path": path, "tokenizer": "byte", "ctx_len": "auto", "pack": "auto"} | settings
    data = TokenData.for_command(arguments, limit=own_limit)
    step = TrainingStep(LLaMA(vocab_size=256, n_layer=1, n_head=2, n_embd=16), 4, 4, "cpu")
    chosen = choose_row_format(data.corpus, **{"step": step} | options)
    assert (chosen.ctx_len, chosen.pack, chosen.limited_by) == expected
    data.set_row_format(chosen)
    assert data.ctx_len == chosen.ctx_len and ("packed into" in data.describe()) == chosen.pack
