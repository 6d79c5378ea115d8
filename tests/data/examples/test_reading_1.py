"""With `reading=1`, files that are now read otherwise keep the fingerprint that version 0.2 gave them."""

import math

import numpy as np
import pytest

from lm_modules import TokenData
from tests.data.files import jsonl, write, write_numpy
from tests.data.templates import assistant, user
from tests.data.test_same_tokens import DATED, TEMPLATE, tokenizer_json

HISTORY = "\n\nHuman: the tree?\n\nAssistant: "
EVERY_KEY = (
    "{{ tools | tojson }}{% for m in messages %}{{ m.role }}:{{ m.tool_calls | tojson if m.tool_calls }}"
    "{{ m.loss_weight }}{{ m.content }}.{% endfor %}"
)
REWRITING = TEMPLATE.replace("{{ m.content }}", "{{ m.reasoning_content if loop.last }}{{ m.content }}")
ANSWERED = [user("the tree?"), assistant("an oak")]
CALL = assistant("", tool_calls=[{"name": "wind", "args": {"at": "sea"}, "id": "c1"}])
PAIR = {"prompt": "the tree?", "chosen": "an oak", "rejected": "an elm"}

RECORDS = {
    "arguments": ([{"messages": [ANSWERED[0], CALL]}], {"chat_template": EVERY_KEY}),
    "calls with no place": ([{"messages": [ANSWERED[0], CALL]}], {"chat_template": TEMPLATE}),
    "schemas": ([{"messages": ANSWERED, "tools": [{"name": "f", "input_schema": {}}]}], {"chat_template": EVERY_KEY}),
    "weights": ([{"messages": [ANSWERED[0], assistant("an elm", loss_weight=0.0)]}], {"chat_template": EVERY_KEY}),
    "lost keys": ([{"messages": [user("a", hint="b"), assistant("c", thinking="d")]}], {"chat_template": TEMPLATE}),
    "missing answers": ([{"prompt": "a", "completion": math.nan}, {"prompt": "b", "completion": ""}], {}),
    "transcripts": ([{"chosen": HISTORY + "oaks", "rejected": HISTORY + "oases"}], {}),
    "two formats": ([PAIR | {"system": "be brief"}, PAIR | {"system": ""}], {}),
    "equal sides": ([PAIR, PAIR | {"rejected": "an oak"}], {"pairs": True}),
    "capitals": ([{"instruction": "name it", "Input": "a tree", "question": "which?", "output": "an oak"}], {}),
    "printed messages": ([PAIR | {"chosen": repr(ANSWERED)}], {}),
    "a prompt alone": ([{"prompt": "a", "completion": "b"}, {"prompt": "the tree?"}], {}),
}
FILES = {
    "splits": {"train.txt": "the tree " * 30, "eval.txt": "an oak " * 30, "test.txt": "an elm " * 30},
    "configs": {"en/train.txt": "the tree " * 30, "de/train.txt": "der baum " * 30, "de/test.txt": "eiche " * 30},
    "a header": {"a.txt": "Prompt,Completion\n" + "the tree?,an oak\n" * 30},
}
# What version 0.2 gave as `TokenData.fingerprint`.
RELEASED = {
    "arguments": "9f112b1f9363cfb4",
    "calls with no place": "a40f21b875f3d397",
    "schemas": "0fc0ae8149fe57e3",
    "weights": "82fb8913456803ac",
    "lost keys": "bd75962135e17607",
    "missing answers": "0c7ed0dc29c7a911",
    "transcripts": "ebf73d189a12b9e9",
    "two formats": "0e7717a3eb4ac140",
    "equal sides": "fb093b50ed4602ce",
    "capitals": "5e74e718e0ff4abc",
    "printed messages": "95f515e84bb03a17",
    "a prompt alone": "eeb0c78db272b8ae",
    "splits": "39892524e271bb7c",
    "configs": "dd8bbe4e061a93f2",
    "a header": "968820e8a9b5ccfc",
    "many tokens": "33f10d1ff568ce13",
    "dated": "fae851e8642a585b",
    "rewritten": "4f55325f6d956783",
    "a template for tools": "7a90c7d88c91ab5f",
}


def corpus(folder, case):
    """A path, and the settings to read it with."""
    if case in RECORDS:
        records, settings = RECORDS[case]
        return write(folder / "a.jsonl", jsonl(records * 30)), settings
    if case in FILES:
        for name, text in FILES[case].items():
            write(folder / "corpus" / name, text)
        return folder / "corpus", {}
    if case == "many tokens":
        return write_numpy(folder / "a.npy", np.resize(np.arange(251, dtype="u1"), 1_100_000)), {}
    tokenizer = tokenizer_json(folder / "tokenizer", {"dated": DATED, "rewritten": REWRITING}.get(case, TEMPLATE))
    if case == "a template for tools":
        write(folder / "tokenizer/additional_chat_templates/tool_use.jinja", "the " + TEMPLATE)
    chat = [ANSWERED[0], assistant("an oak", reasoning="the leaf")] * 3
    records = [{"messages": chat, "tools": [{"name": "wind"}]}] * 30
    return write(folder / "a.jsonl", jsonl(records)), {"tokenizer": tokenizer}


@pytest.mark.filterwarnings("ignore:The chat template")
@pytest.mark.parametrize("case", RELEASED)
def test_the_fingerprint_is_the_releases(tmp_path, case):
    path, settings = corpus(tmp_path, case)
    earlier = {"reading": 1, "holdout": "end", "overlong": "truncate"}
    assert TokenData(path, **{"tokenizer": "byte", "ctx_len": 200} | settings | earlier).fingerprint == RELEASED[case]
