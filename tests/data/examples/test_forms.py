"""What each form of record means, and that no field changes it in silence."""

import csv
import json

import pyarrow
import pyarrow.parquet
import pytest

from lm_modules.errors import UserError
from tests.data.files import jsonl, write
from tests.data.templates import CHATML, CLOCK, TOOLS, assistant, call, opened, shown, system, tokenizer_for, user

ASKED = "User: Sky?\n\nAssistant:"
BLUE = f"{ASKED}« Blue.\n\n»"
BRIEF = f"System: Be brief.\n\n{BLUE}"
AGAIN = f"User: Hi\n\nAssistant: Yo\n\n{BLUE}"
SKY, HISTORY = [user("Sky?"), assistant("Blue.")], [user("Hi"), assistant("Yo")]
CALLED = (
    f"System: Tools: {json.dumps(TOOLS)}\n\nUser: Time?\n\nAssistant:"
    '« <tool_call>\n{"name": "clock", "arguments": {"city": "Oslo"}}\n</tool_call>\n\n»'
    "Tool: 09:00\n\nAssistant:« Nine.\n\n»"
)
ARGUMENTS = {"name": "clock", "arguments": '{"city": "Oslo"}'}


def said(*pairs):
    return [{"from": speaker, "value": text} for speaker, text in zip(pairs[::2], pairs[1::2], strict=True)]


def calling(made, role="tool"):
    return [user("Time?"), made, {"role": role, "content": "09:00"}, assistant("Nine.")]


FORMS = {
    "messages": ({"messages": SKY}, BLUE),
    "ShareGPT": ({"system": "Be brief.", "conversations": said("human", "Sky?", "gpt", "Blue.")}, BRIEF),
    "the same system prompt twice": ({"system": "Be brief.", "messages": [system("Be brief."), *SKY]}, BRIEF),
    "parts": (
        {"messages": [user([{"type": "text", "text": "Sk"}, {"text": "y?"}]), assistant([{"text": "Blue."}])]},
        BLUE,
    ),
    "weights": ({"messages": [user("Hi"), assistant("Yo", weight=0), SKY[0], assistant("Blue.", weight=1)]}, AGAIN),
    "train": ({"messages": [user("Hi", train=False), assistant("Yo", train=False), *SKY]}, AGAIN),
    "a last question": ({"messages": [*SKY, user("Thanks")]}, BLUE),
    "a greeting": ({"messages": [assistant("Yo"), *SKY]}, f"Assistant:« Yo\n\n»{BLUE}"),
    "reasoning": (
        {"messages": [SKY[0], assistant("Blue.", reasoning="Look.")]},
        f"{ASKED}« <think>Look.</think>\nBlue.\n\n»",
    ),
    "reasoning in parts": (
        {"messages": [SKY[0], assistant([{"type": "thinking", "thinking": "Look."}, {"type": "text", "text": "Up."}])]},
        f"{ASKED}« <think>Look.</think>\nUp.\n\n»",
    ),
    "tool_calls": (
        {"messages": calling(assistant(None, tool_calls=[{"function": ARGUMENTS}])), "tools": TOOLS},
        CALLED,
    ),
    "function_call": (
        {"messages": calling(assistant("", function_call=ARGUMENTS), "function"), "functions": [CLOCK]},
        CALLED,
    ),
    "ShareGPT's calls": (
        {
            "conversations": said(
                *("human", "Time?", "function_call", json.dumps(call("Oslo")["function"])),
                *("observation", "09:00", "gpt", "Nine."),
            ),
            "tools": json.dumps([CLOCK]),
        },
        CALLED,
    ),
    "Alpaca": ({"instruction": "Sky?", "input": "", "output": "Blue.", "text": "### Instruction"}, BLUE),
    "Alpaca with an input": (
        {"instruction": "Add.", "input": "2 2", "output": 4},
        "User: Add.\n\n2 2\n\nAssistant:« 4\n\n»",
    ),
    "Alpaca with history": ({"instruction": "Sky?", "output": "Blue.", "history": [["Hi", "Yo"]]}, AGAIN),
    "Dolly": ({"instruction": "Sky?", "context": "", "response": "Blue.", "system": "Be brief."}, BRIEF),
    "text": ({"prompt": "[1]", "completion": " [2]"}, "[1]« [2]\n\n»"),
    "messages beside their parts": ({"messages": SKY, "prompt": "Sky?", "completion": "Blue."}, BLUE),
    "JSON as text": ({"prompt": "{}", "completion": '[{"role": 1}]'}, '{}«[{"role": 1}]\n\n»'),
    "text with a system prompt": ({"prompt": "Sky?", "completion": "Blue.", "system": "Be brief."}, BRIEF),
    "prompt as messages": ({"prompt": [*HISTORY, SKY[0]], "completion": SKY[1:]}, AGAIN),
    "prompt as messages, completion as text": ({"prompt": SKY[:1], "completion": "Blue."}, BLUE),
    "a good answer": ({"prompt": SKY[:1], "completion": SKY[1:], "label": True}, BLUE),
    "a pair of texts": ({"prompt": "Sky?", "chosen": " Blue.", "rejected": " Red."}, "Sky?« Blue.\n\n»"),
    "a pair of whole texts": ({"chosen": "Sky? Blue.", "rejected": "Sky? Red."}, "Sky?« Blue.\n\n»"),
    "a pair of messages": ({"prompt": SKY[:1], "chosen": SKY[1:], "rejected": [assistant("Red.")]}, BLUE),
    "a pair of whole chats": (
        {"prompt": "Sky?", "chosen": [*HISTORY, *SKY], "rejected": [*HISTORY, SKY[0], assistant("Red.")]},
        AGAIN,
    ),
    "ShareGPT's pair": (
        {
            "conversations": said("human", "Hi", "gpt", "Yo", "human", "Sky?"),
            "chosen": said("gpt", "Blue.")[0],
            "rejected": said("gpt", "Red.")[0],
        },
        AGAIN,
    ),
    "Orca's pair": ({"system": "Be brief.", "question": "Sky?", "chosen": "Blue.", "rejected": "Red."}, BRIEF),
}


TEXTS = ("text", "JSON as text", "a pair of texts", "a pair of whole texts")  # The others are chats.


def read(tmp_path, *records, **settings):
    return opened(tmp_path / "a.jsonl", records, **{"tokenizer": "byte", **settings})


@pytest.mark.parametrize("form", FORMS)
def test_forms_that_need_no_setting(tmp_path, form):
    record, expected = FORMS[form]
    assert shown(read(tmp_path, record)) == [expected]


@pytest.mark.parametrize("suffix", ["csv", "tsv"])
@pytest.mark.parametrize("are_texts", [False, True])
def test_every_form_in_the_cells_of_one_table(tmp_path, suffix, are_texts):
    forms = [FORMS[name] for name in FORMS if (name in TEXTS) == are_texts]
    records = [record for record, _ in forms]
    with (path := tmp_path / f"a.{suffix}").open("w", newline="", encoding="utf-8") as file:
        names = list(dict.fromkeys(name for record in records for name in record))
        writer = csv.DictWriter(file, names, delimiter=",\t"[suffix == "tsv"])
        writer.writeheader()
        writer.writerows({k: v if isinstance(v, str) else json.dumps(v) for k, v in r.items()} for r in records)
    assert shown(opened(path, tokenizer="byte")) == [expected for _, expected in forms]


def test_the_nulls_that_parquet_adds_are_no_part_of_a_record(tmp_path):
    other = {"function": {"name": "add", "arguments": {"x": 1}}}
    records = [
        {"messages": calling(assistant(None, tool_calls=[call("Oslo")])), "tools": TOOLS, "text": None},
        {"messages": calling(assistant(None, tool_calls=[other])), "tools": [{"function": {"name": "add"}}]},
        {"text": "A document."},
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    texts = shown(opened(tmp_path / "a.parquet", tokenizer="byte"))
    assert texts == shown(read(tmp_path, *records)) and texts[0] == CALLED


def test_documents_and_chats_share_a_file(tmp_path):
    data = read(tmp_path, {"text": "A document."}, {"messages": SKY})
    assert shown(data) == ["A« document.\n\n»", BLUE]
    assert "documents and chats from text, messages" in data.describe()
    with pytest.raises(UserError, match="line 1001: chats start here.*Shuffle"):
        read(tmp_path, *[{"text": "a"}] * 1000, {"text": None, "messages": SKY})


def test_only_preferred_answers_are_trained_on_and_the_summary_says_so(tmp_path):
    bad = [user("Sky?"), assistant("Red.")]
    records = [
        {"messages": bad, name: value} for name, value in [("label", False), ("kto_tag", "False"), ("weight", 0)]
    ]
    data = read(tmp_path, *records, FORMS["a pair of messages"][0])
    assert shown(data) == [BLUE] and "only preferred answers (4 rejected left out)" in data.describe()


def test_an_instruction_or_an_output_that_is_empty_is_left_out(tmp_path):
    data = read(tmp_path, {"instruction": "", "output": "a"}, {"instruction": "a", "output": ""}, FORMS["Alpaca"][0])
    assert shown(data) == [BLUE] and "2 records left out" in data.describe()


def test_the_summary_names_the_form_and_the_fields(tmp_path):
    record = {"id": 7, "instruction": "Sky?", "input": "Up.", "output": "Blue.", "category": "qa", "note": None}
    assert (
        "Alpaca instructions from instruction, input, output; unread: id, category;"
        in read(tmp_path, record).describe()
    )
    assert "documents from text; unread: title" in read(tmp_path, {"title": "A", "text": "Words."}).describe()


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"sum": "2+2?", "total": 4}, "no field `text` among 'sum', 'total'.*data.as_chat"),
        ({"sum": "0+0?", "total": 0}, "no field `text`"),
        ({"messages": [SKY[0], assistant("Blue.", weight=0.5)]}, "`weight` is 0.5"),
        ({"messages": SKY, "weight": 2}, "`weight` is 2"),
        ({"messages": [user("Sky?", train=True), SKY[1]]}, "`train` asks to score a user message"),
        ({"messages": [SKY[0], assistant("Blue.", train_detail=[{"train": False}])]}, "`train_detail` is not"),
        ({"messages": SKY, "images": ["a.png"]}, "`images` cannot be trained on"),
        ({"messages": [user([{"type": "image_url", "image_url": "a"}]), SKY[1]]}, 'type "image_url"'),
        ({"messages": [SKY[0], assistant(None)]}, "needs text"),
        ({"messages": [SKY[0], assistant("a", thinking="b", reasoning="c")]}, "`thinking` and `reasoning`"),
        ({"messages": [user("a", tool_calls=[call("b")]), SKY[1]]}, "a user message has tool calls"),
        ({"messages": [SKY[0], assistant("", function_call={"name": "f", "arguments": "{"})]}, "`arguments` of .* f"),
        ({"messages": [SKY[0], assistant("", tool_calls=[{"id": "a"}])]}, "needs a function's `name`"),
        ({"messages": [system("A"), *SKY], "system": "B"}, "different system prompts"),
        ({"messages": SKY, "tools": '[{"a":' + "[" * 700 + "]" * 700 + "}]"}, "nested too deep"),
        ({"messages": SKY, "tools": "a clock"}, "`tools` must be a list"),
        ({"messages": SKY, "chat_template_kwargs": {"messages": []}}, "`chat_template_kwargs`"),
        ({"instruction": "Sky?", "output": ["Blue."]}, "'output' is .*not text"),
        ({"instruction": "Sky?", "output": "Blue.", "history": ["Hi"]}, "`history` must be"),
        ({"chosen": SKY[1:], "rejected": SKY[1:]}, "no prompt for `chosen`"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tmp_path, record, message):
    with pytest.raises(UserError, match=f"a.jsonl, line 1: .*{message}"):
        read(tmp_path, record)


def test_any_fields_can_be_a_chat(tmp_path):
    templates = {"prompt_template": "{question}", "answer_template": "{answer}."}
    assert shown(read(tmp_path, {"question": "Sky?", "answer": "Blue"}, as_chat=True, **templates)) == [BLUE]
    assert shown(read(tmp_path, {"prompt": "Sky?", "completion": "Blue."}, as_chat=True)) == [BLUE]
    with pytest.raises(UserError, match="data.as_chat concerns answers"):
        read(tmp_path, {"text": "Words."}, as_chat=True)


def test_a_typed_backslash_and_n_is_warned_of_on_every_start(tmp_path):
    for _ in range(2):
        with pytest.warns(UserWarning, match="data.prompt_template holds a backslash"):
            read(tmp_path, {"q": "a"}, prompt_template="{q}\\nA:", answer_template="{q}")


def test_an_answer_can_be_scored_without_its_end(tmp_path):
    assert shown(read(tmp_path, FORMS["text"][0], score_end=False)) == ["[1]« [2]»"]
    data = read(tmp_path, {"messages": [*HISTORY, *SKY]}, score_end=False)
    assert shown(data) == ["User: Hi\n\nAssistant:« Yo»", AGAIN.replace(".\n\n»", ".»")]
    assert "end token not scored" in data.describe()


def test_a_pair_gives_both_answers_for_dpo(tmp_path):
    for record, chosen in (FORMS[name] for name in FORMS if "pair" in name):
        assert shown(read(tmp_path, record, pairs=True)) == [chosen, chosen.replace("Blue", "Red")]
    with pytest.raises(UserError, match="line 1: data.pairs is set, and this record has no `chosen`"):
        read(tmp_path, {"messages": SKY}, pairs=True)


def test_calls_are_written_in_tags_for_a_template_that_asks_for_them(tmp_path, bpe_file):
    folder = tokenizer_for(CHATML.replace("tools: ", "Call these in <tool_call>: "), bpe_file, tmp_path / "tokenizer")
    record = {"messages": calling(assistant("", tool_calls=[call("Oslo")])), "tools": TOOLS}
    with pytest.warns(UserWarning, match="JSON in <tool_call>"):
        data = read(tmp_path, record, tokenizer=folder)
    assert '«<tool_call>\n{"name": "clock", "arguments": {"city": "Oslo"}}\n</tool_call>‹<|im_end|>›»' in shown(data)[0]


def test_a_records_options_reach_the_template(tmp_path):
    template = "{{ mood }}{{ documents[0].text }}{% for m in messages %}{{ m.name }}{{ m.content }}\n{% endfor %}"
    record = {"messages": [user("a", name="N"), assistant("b")], "documents": [{"text": "D"}]}
    assert shown(read(tmp_path, record | {"chat_template_kwargs": {"mood": "M"}}, chat_template=template)) == [
        "MDNa\n«b\n\n»"
    ]


def test_a_json_array_of_alpaca_records(tmp_path):
    path = write(tmp_path / "a.json", json.dumps([FORMS["Alpaca"][0]] * 2, indent=1))
    assert shown(opened(path, tokenizer="byte")) == [BLUE] * 2
    assert shown(opened(write(path, jsonl([FORMS["Alpaca"][0]])), tokenizer="byte", text_key="text")) == [
        "#«## Instruction\n\n»"
    ]
