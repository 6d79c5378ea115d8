"""A file as people save it gives what the clean file gives, and no part of a message is lost in silence."""

import json
import math
import re
from itertools import groupby

import numpy as np
import pytest

from lm_modules import TokenData
from lm_modules.data.examples.names import NAMES
from lm_modules.data.files.folders import SPLIT_WORDS
from lm_modules.data.tokenizers import from_record, open_tokenizer
from lm_modules.errors import UserError
from tests.conftest import ROOT
from tests.data.files import jsonl, write
from tests.data.templates import CHATML, TOOLS, assistant, call, opened, shown, tokenizer_for, trl_template, user

OAK = "User: Tree?\n\nAssistant:« Oak.\n\n»"
TREE = [user("Tree?"), assistant("Oak.")]
PLAIN = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
PLAIN += "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
CALLS = PLAIN.replace("{{ m.content }}", "{{ m.content }}{{ m.tool_calls[0].function | tojson if m.tool_calls }}")
WITH_TOOLS = "{{ tools[0].function.name if tools }}:" + CALLS
CALLING = {"messages": [user("Time?"), assistant("", tool_calls=[call("Oslo")])], "tools": TOOLS}


def read(tmp_path, *records, **settings):
    return opened(tmp_path / "a.jsonl", records, **{"tokenizer": "byte", **settings})


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "\ufeffInstruction,Input,Output\r\nName it,A tree,Oak.\r\n"),
        ("a.csv", "instruction,INPUT,output\nName it,A tree,Oak.\n"),
        ("a.txt", "Instruction\tInput\tOutput\r\nName it\tA tree\tOak.\r\n"),
        ("a.jsonl", '{" instruction": "Name it", "Input ": "A tree", "output": "Oak."}'),
        (
            "a.jsonl",
            '{"Messages": [{"Role": "User", "Content ": "Name it\\n\\nA tree"}, {"ROLE": "AI", "Value": "Oak."}]}',
        ),
    ],
    ids=["capitals", "one capital", "Excel's text", "padding", "messages"],
)
def test_case_and_padding_in_a_name_do_not_matter(tmp_path, name, content):
    data = opened(write(tmp_path / name, content), tokenizer="byte")
    assert shown(data) == ["User: Name it\n\nA tree\n\nAssistant:« Oak.\n\n»"]


def test_nor_do_they_in_a_name_that_a_setting_gives(tmp_path):
    record = {"Full Name": "Oak.", "Leaf": {"Shape": "Tree?"}}
    templates = {"prompt_template": "{leaf.shape}", "answer_template": "{full_name}"}
    assert shown(read(tmp_path, record, as_chat=True, **templates)) == [OAK]
    assert shown(read(tmp_path, record, text_key="full name")) == ["O«ak.\n\n»"]


def test_two_spellings_of_one_field_must_agree(tmp_path):
    with pytest.raises(UserError, match="line 1: the fields 'input' and 'Input'"):
        read(tmp_path, {"instruction": "Name it", "input": "A tree", "Input": "A bush", "output": "Oak."})


@pytest.mark.parametrize(
    "missing",
    [
        {"prompt": "Bush?", "completion": math.nan},
        {"prompt": "Bush?", "completion": None},
        {"prompt": "Bush?", "completion": ""},
        {"prompt": "Bush?"},
        {"prompt": math.nan, "completion": "Box."},
        {"instruction": "Bush?", "output": math.nan},
        {"prompt": "Bush?", "chosen": math.nan, "rejected": "Box."},
        {"messages": [user("Bush?"), assistant("")]},
    ],
    ids=json.dumps,
)
def test_a_missing_answer_is_left_out_and_counted(tmp_path, missing):
    data = read(tmp_path, {"prompt": "Tree?", "completion": "Oak."}, missing, as_chat=True)
    assert shown(data) == [OAK] and "1 records left out" in data.describe()


@pytest.mark.parametrize("field", ["answer", "output", "completion"])
def test_an_answer_without_its_question_is_left_out_and_counted(tmp_path, field):
    data = read(tmp_path, {field: "Elm."}, {"prompt": "Tree?", "completion": "Oak."}, as_chat=True)
    assert shown(data) == [OAK] and "1 records left out" in data.describe()


def test_nan_is_no_word_anywhere(tmp_path):
    record = {"instruction": "Tree?", "output": "Oak."} | dict.fromkeys(["input", "system", "tools"], math.nan)
    assert shown(read(tmp_path, record)) == [OAK]
    assert shown(read(tmp_path, {"text": math.nan}, {"text": "Oak."})) == ["O«ak.\n\n»"]
    records = {"q": "Bush?", "a": math.nan}, {"q": "Tree?", "a": "Oak."}
    assert shown(read(tmp_path, *records, prompt_template="{q}", answer_template="{a}", as_chat=True)) == [OAK]


@pytest.mark.parametrize(
    ("prompt", "chosen", "rejected"),
    [
        ("\n\nHuman: Tree?\n\nAssistant:", " Oaks grow here.", " Oases have palms."),
        ("\n\nHuman: Tree?\n\nAssistant: Which?\n\nHuman: That.\n\nAssistant:", " An oak.", " An oak. Or an elm."),
        ("### Instruction:\nTree?\n\n### Response:", "\nIt is an oak.", "\nIt is an elm."),
        ("<|im_start|>user\nTree?<|im_end|>\n<|im_start|>assistant\n", "It is an oak.", "It is an elm."),
        ("The tree is an", " alder.", " ash."),
    ],
)
def test_the_whole_last_answer_of_a_transcript_is_scored(tmp_path, prompt, chosen, rejected):
    data = read(tmp_path, {"chosen": prompt + chosen, "rejected": prompt + rejected})
    assert shown(data) == [f"{prompt}«{chosen}\n\n»"]


@pytest.mark.parametrize("before", [1, 1200])
def test_a_file_has_one_format(tmp_path, before):
    bare = {"system": "", "prompt": "Tree?", "chosen": "Oak.", "rejected": "Elm."}
    texts = shown(read(tmp_path, *[bare] * before, bare | {"system": "Be brief."}, micro_bsz=2000))
    assert texts == [OAK] * before + [f"System: Be brief.\n\n{OAK}"]


def test_messages_as_pandas_prints_them(tmp_path):
    import pandas

    sides = {"chosen": TREE, "rejected": [user("Tree?"), assistant("It's an\n'elm'.")]}
    expected = [OAK, OAK.replace("Oak.", "It's an\n'elm'.")]
    for container in (list, np.array):  # `datasets` hands pandas arrays, which print without commas.
        frame = pandas.DataFrame([{"prompt": "Tree?"} | {name: container(side) for name, side in sides.items()}])
        frame.to_csv(tmp_path / "a.csv")
        assert shown(opened(tmp_path / "a.csv", tokenizer="byte", pairs=True)) == expected
    frame.assign(chosen=repr(TREE)[:-9] + "...").to_csv(tmp_path / "a.csv")
    with pytest.raises(UserError, match="a.csv, line 2: each of `chosen` must be an object"):
        opened(tmp_path / "a.csv", tokenizer="byte", pairs=True)


def test_a_pair_with_equal_sides_is_left_out_and_counted(tmp_path):
    pair = {"prompt": TREE[:1], "chosen": "Oak.", "rejected": "Elm."}
    trimming = PLAIN.replace("m.content", "m.content | trim")
    records = pair | {"rejected": "Oak."}, pair | {"rejected": " Oak.\n"}, pair
    data = read(tmp_path, *records, pairs=True, chat_template=trimming)
    assert ["Oak" in text for text in shown(data)] == [True, False]
    assert "2 pairs with equal sides left out" in data.describe()


def test_the_summary_says_that_a_chat_model_gets_bare_text(tmp_path, bpe_file):
    record, folder = {"prompt": "Tree?", "completion": "Oak."}, tokenizer_for(CHATML, bpe_file, tmp_path / "chatml")
    assert re.search("without the chat template.*data.as_chat", read(tmp_path, record, tokenizer=folder).describe())
    assert "as_chat" not in read(tmp_path, record, tokenizer=folder, as_chat=True).describe()
    assert "as_chat" not in read(tmp_path, record, tokenizer=bpe_file).describe()


def calling(made):
    return [user("Time?"), assistant("", tool_calls=[made])]


@pytest.mark.parametrize(
    ("messages", "key"),
    [
        ([TREE[0], assistant("Oak.", score=0.0)], "score"),
        ([TREE[0], assistant("Oak.", skip=False)], "skip"),
        ([user("Tree?", hint="It has acorns."), TREE[1]], "hint"),
        ([TREE[0], assistant([{"type": "text", "text": "Oak.", "train": False}])], "train"),
        ([TREE[0], assistant("Oak.", reasoning="Acorns.")], "reasoning"),
        (calling({"name": "clock", "kwargs": {"city": "Oslo"}}), "kwargs"),
        (calling({"function": {"name": "clock", "arguments": {"a": 1}, "args": {"a": 2}}}), "args"),
        (calling(call("Oslo") | {"reason": "To know."}), "reason"),
        ([user([{"type": "tool_result", "content": "No.", "is_error": True}]), TREE[1]], "is_error"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_key_with_content_is_used_or_refused(tmp_path, messages, key):
    with pytest.raises(UserError, match=rf"line 1: .*no place for `?{key}.*data.ignore_keys '\[{key}\]'"):
        read(tmp_path, {"messages": messages}, chat_template=WITH_TOOLS)
    assert len(shown(read(tmp_path, {"messages": messages}, chat_template=WITH_TOOLS, ignore_keys=[key]))) == 1


def test_a_key_that_the_template_reads_is_used_and_bookkeeping_is_named(tmp_path):
    messages = [user("Tree?", mood=3, timestamp=1700000000, name="Ann"), assistant("Oak.", id="m2")]
    data = read(tmp_path, {"messages": messages}, chat_template=PLAIN.replace("m.content", "m.mood ~ m.content"))
    assert "3Tree?" in shown(data)[0] and "unread by the chat template: id, name, timestamp" in data.describe()


@pytest.mark.parametrize(
    ("template", "record", "lost"),
    [
        (PLAIN, {"messages": CALLING["messages"]}, "calls"),
        ("{{ tools | tojson }}" + PLAIN, CALLING, "calls"),
        (CALLS, CALLING, "tools"),
    ],
)
def test_calls_are_refused_where_the_template_has_no_place_for_them_or_their_tools(tmp_path, template, record, lost):
    with pytest.raises(UserError, match=f"line 1: .*no place for {lost}.*data.chat_template"):
        read(tmp_path, record, chat_template=template)


@pytest.mark.parametrize(
    ("fields", "names"),
    [
        ({"documents": [{"text": "An oak has acorns."}]}, ["documents"]),
        ({"tools": TOOLS}, ["tools"]),
        ({"functions": TOOLS}, ["tools"]),
        (
            {"chat_template_kwargs": {"mood": "glad", "enable_thinking": False, "style": ""}},
            ["enable_thinking", "mood"],
        ),
    ],
)
def test_a_variable_that_the_template_does_not_read_is_refused(tmp_path, fields, names):
    template = "{# mood #}No documents.{{ messages[0].tools if 'tools' in messages[0] }}" + PLAIN
    record, listed = {"messages": TREE} | fields, ", ".join(names)
    with pytest.raises(UserError, match=rf"line 1: .*no place for {listed},.*data.ignore_keys '\[{listed}\]'"):
        read(tmp_path, record, chat_template=template)
    without = shown(read(tmp_path, {"messages": TREE}, chat_template=template))
    assert shown(read(tmp_path, record, chat_template=template, ignore_keys=names)) == without
    with pytest.warns(UserWarning, match=f"no place .* {listed}"):
        earlier = read(tmp_path, record, chat_template=template, reading=1)
    assert shown(earlier) == without and f"unread by the chat template: {listed}" in earlier.describe()


@pytest.mark.parametrize(
    ("family", "record", "lost"),
    [("phi4_mini", {"messages": TREE, "tools": TOOLS}, "tools"), ("lfm2", CALLING, "calls")],
)
def test_published_templates_that_would_lose_tools_or_calls_are_refused(tmp_path, bpe_file, family, record, lost):
    folder = tokenizer_for(trl_template(family), bpe_file, tmp_path / "tokenizer")
    with pytest.raises(UserError, match=f"no place for {lost}"):
        read(tmp_path, record, tokenizer=folder)


def with_tool_template(folder):
    write(folder / "chat_template.jinja", PLAIN)
    write(folder / "additional_chat_templates/tool_use.jinja", WITH_TOOLS)
    return folder


@pytest.mark.slow
def test_the_template_for_tools_is_used_and_exported_as_in_transformers(tmp_path, bpe_file):
    from transformers import AutoTokenizer

    folder = with_tool_template(tokenizer_for(None, bpe_file, tmp_path / "tokenizer"))
    records = [CALLING, {"messages": TREE}]
    reference = AutoTokenizer.from_pretrained(folder)
    expected = [reference.apply_chat_template(r["messages"], r.get("tools"), tokenize=False) for r in records]
    assert expected[0].startswith("clock:") and not expected[1].startswith(":")
    for settings in {"tokenizer": folder}, {"tokenizer": bpe_file, "chat_template": str(folder)}:
        data = read(tmp_path, *records, **settings)
        assert [re.sub("[«»‹›]", "", text) for text in shown(data)] == expected
        from_record(data.tokenizer_record).save_pretrained(tmp_path / "saved")
        saved = AutoTokenizer.from_pretrained(tmp_path / "saved")
        assert [saved.apply_chat_template(r["messages"], r.get("tools"), tokenize=False) for r in records] == expected


def test_the_template_for_tools_goes_with_any_kind_of_tokenizer_and_with_its_own_default(tmp_path, sentencepiece_files):
    write(tmp_path / "tokenizer.model", sentencepiece_files["bpe"].read_bytes())
    tokenizer = open_tokenizer(str(with_tool_template(tmp_path))).with_tokens(["<|im_start|>"])
    assert from_record(tokenizer.record()).tool_template == WITH_TOOLS
    assert from_record(tokenizer.with_chat(template=CHATML).record()).tool_template is None


def test_twins_have_one_key_whatever_their_form_and_tokenizer(tmp_path, bpe_file):
    """So a record and its twin are held out together, and a file is divided alike for any model."""

    def held_out(name, records, tokenizer):
        data = TokenData(write(tmp_path / name, jsonl(records)), tokenizer=tokenizer, ctx_len=64, val_fraction=0.3)
        return sorted(re.search(r"\d+", text)[0] for text in shown(data))

    chats = [{"id": i, "messages": [user(f"Tree {i}?"), assistant("Oak.")]} for i in range(30)]
    questions = [{"Question": f"Tree {i}?", "Answer": "Oak."} for i in reversed(range(30))]
    assert held_out("a.jsonl", chats, "byte") == held_out("b.jsonl", questions, bpe_file)


def test_the_manual_lists_the_table_of_names():
    section = (ROOT / "docs/records.md").read_text("utf-8").partition("\n## Names\n")[2].partition("\n## ")[0]
    rows = [re.findall("`([^`]+)`", row.split("|")[1]) for row in section.splitlines() if row.startswith("| `")]
    splits = [list(words) for _, words in groupby(SPLIT_WORDS, SPLIT_WORDS.get)]
    assert rows == [list(names) for meanings in NAMES.values() for names in meanings.values()] + splits
