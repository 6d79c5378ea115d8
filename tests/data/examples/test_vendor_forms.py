"""The records of other trainers and of the APIs, each laid out as its own manual has it, need no setting."""

import csv
import json

import pyarrow
import pyarrow.parquet
import pytest

from lm_modules.errors import UserError
from tests.data.templates import assistant, opened, shown, user

ASKED = "User: Tide?\n\nAssistant:"
LOW, HIGH = f"{ASKED}« Low.\n\n»", f"{ASKED}« High.\n\n»"
TERSE = f"System: Be terse.\n\n{LOW}"
THOUGHT = f"{ASKED}« <think>Look.</think>\nLow.\n\n»"
SECOND = f"User: Tide?\n\nAssistant: High.\n\n{LOW}"
SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
GAUGE = {"name": "gauge", "description": "Depth.", "parameters": SCHEMA}
CALLED = (
    f"System: Tools: {json.dumps([{'type': 'function', 'function': GAUGE}])}\n\n{ASKED}"
    '« <tool_call>\n{"name": "gauge", "arguments": {"port": "Leith"}}\n</tool_call>\n\n»'
    'Tool: {"metres": 2}\n\nAssistant:« Low.\n\n»'
)
PORT, DEPTH = {"port": "Leith"}, {"metres": 2}
QUESTION, GOOD, BAD = user("Tide?"), assistant("Low."), assistant("High.")


def gemini(role, *parts):
    return {"role": role, "parts": [{"text": part} if isinstance(part, str) else part for part in parts]}


def bedrock(role, *parts):
    return {"role": role, "content": [{"text": part} if isinstance(part, str) else part for part in parts]}


def factory(role, kind, value, weight):
    return {"role": role, "content": [{"type": kind, "value": value}], "loss_weight": weight}


def torchtune(role, text, **flags):
    return {"role": role, "content": [{"type": "text", "content": text}], "ipython": False, "eot": True, **flags}


def sharegpt(speaker, text, **more):
    return {"from": speaker, "value": text, **more}


CHATS = {
    "OpenAI: calls": (
        {
            "messages": [
                QUESTION,
                {
                    "role": "assistant",
                    "tool_calls": [
                        {"id": "c1", "type": "function", "function": {"name": "gauge", "arguments": json.dumps(PORT)}}
                    ],
                },
                {"role": "tool", "tool_call_id": "c1", "content": json.dumps(DEPTH)},
                assistant("Low.", weight=1, refusal=None, annotations=[]),
            ],
            "tools": [{"type": "function", **GAUGE}],
            "parallel_tool_calls": False,
        },
        CALLED,
    ),
    "OpenAI: a bare list": ([QUESTION, GOOD], LOW),
    "Anthropic: blocks": (
        {
            "system": [{"type": "text", "text": "Be terse.", "cache_control": {"type": "ephemeral"}}],
            "messages": [QUESTION, assistant([{"type": "text", "text": "Low.", "citations": None}])],
        },
        TERSE,
    ),
    "Anthropic: calls": (
        {
            "messages": [
                QUESTION,
                assistant([{"type": "tool_use", "id": "c1", "name": "gauge", "input": PORT}]),
                user([{"type": "tool_result", "tool_use_id": "c1", "content": json.dumps(DEPTH), "is_error": False}]),
                GOOD,
            ],
            "tools": [{"name": "gauge", "description": "Depth.", "input_schema": SCHEMA}],
        },
        CALLED,
    ),
    "Gemini": (
        {
            "systemInstruction": gemini("system", "Be terse."),
            "contents": [gemini("user", "Tide?"), gemini("model", "Low.")],
        },
        TERSE,
    ),
    "Gemini: thought": (
        {"contents": [gemini("user", "Tide?"), gemini("model", {"text": "Look.", "thought": True}, "Low.")]},
        THOUGHT,
    ),
    "Gemini: calls": (
        {
            "contents": [
                gemini("user", "Tide?"),
                gemini("model", {"functionCall": {"name": "gauge", "args": PORT}, "thoughtSignature": "c2ln"}),
                {"parts": [{"functionResponse": {"name": "gauge", "response": DEPTH}}]},
                gemini("model", "Low."),
            ],
            "tools": [
                {
                    "functionDeclarations": [
                        GAUGE | {"parameters": {"type": "OBJECT", "properties": {"port": {"type": "STRING"}}}}
                    ]
                }
            ],
        },
        CALLED,
    ),
    "Vertex AI: text": ({"input_text": "Tide?", "output_text": "Low."}, LOW),
    "Bedrock": (
        {
            "schemaVersion": "bedrock-conversation-2024",
            "system": [{"text": "Be terse."}, {"cachePoint": {"type": "default"}}],
            "messages": [bedrock("user", "Tide?"), bedrock("assistant", "Low.")],
        },
        TERSE,
    ),
    "Bedrock: reasoning": (
        {
            "messages": [
                bedrock("user", "Tide?"),
                bedrock("assistant", {"reasoningContent": {"reasoningText": {"text": "Look."}}}, "Low."),
            ]
        },
        THOUGHT,
    ),
    "Bedrock: calls": (
        {
            "messages": [
                bedrock("user", "Tide?"),
                bedrock("assistant", {"toolUse": {"toolUseId": "c1", "name": "gauge", "input": PORT}}),
                bedrock("user", {"toolResult": {"toolUseId": "c1", "content": [{"json": DEPTH}], "status": "success"}}),
                bedrock("assistant", "Low."),
            ],
            "toolConfig": {
                "tools": [{"toolSpec": {"name": "gauge", "description": "Depth.", "inputSchema": {"json": SCHEMA}}}]
            },
        },
        CALLED,
    ),
    "TRL: calls": (
        {
            "prompt": [QUESTION],
            "completion": [
                {"role": "assistant", "tool_calls": [{"function": {"name": "gauge", "arguments": PORT}}]},
                {"role": "tool", "name": "gauge", "content": json.dumps(DEPTH)},
                GOOD,
            ],
            "tools": json.dumps([GAUGE]),
        },
        CALLED,
    ),
    "TRL: a prompt with its solution": ({"prompt": [QUESTION], "solution": "Low."}, LOW),
    "LangChain: calls": (
        {
            "messages": [
                QUESTION,
                {"role": "ai", "content": "", "tool_calls": [{"name": "gauge", "args": PORT, "type": "tool_call"}]},
                {"role": "tool", "content": DEPTH},
                GOOD,
            ],
            "tools": [GAUGE],
        },
        CALLED,
    ),
    "LLaMA-Factory: weights": (
        {
            "messages": [
                factory("user", "text", "Tide?", 0.0),
                factory("assistant", "text", "High.", 0.0),
                factory("user", "text", "Tide?", 0.0),
                factory("assistant", "text", "Low.", 1.0),
            ]
        },
        SECOND,
    ),
    "LLaMA-Factory: calls": (
        {
            "messages": [
                factory("user", "text", "Tide?", 0.0),
                factory("assistant", "tool_call", json.dumps({"name": "gauge", "arguments": PORT}), 1.0),
                factory("tool", "text", json.dumps(DEPTH), 0.0),
                factory("assistant", "text", "Low.", 1.0),
            ],
            "tools": json.dumps([GAUGE]),
        },
        CALLED,
    ),
    "LLaMA-Factory: KTO": (
        {"conversations": [sharegpt("human", "Tide?"), sharegpt("gpt", "Low.")], "kto_tag": True},
        LOW,
    ),
    "axolotl: oasst": ({"INSTRUCTION": "Tide?", "RESPONSE": "Low."}, LOW),
    "axolotl: question and answer": ({"question": "Tide?", "category": "sea", "answer": "Low."}, LOW),
    "axolotl: OpenOrca": ({"system_prompt": "Be terse.", "question": "Tide?", "response": "Low."}, TERSE),
    "axolotl: context": (
        {"context": "It ebbs.", "question": "Tide?", "answer": "Low."},
        LOW.replace("Tide?", "Tide?\n\nIt ebbs."),
    ),
    "axolotl: summary": ({"article": "Tide?", "summary": "Low."}, LOW),
    "axolotl: CAMEL": ({"message_1": "Tide?", "message_2": "Low."}, LOW),
    "axolotl: KTO": ({"instruction": "Tide?", "completion": "Low.", "label": True}, LOW),
    "axolotl: metharme": ({"prompt": "Tide?", "generation": " Low."}, "Tide?« Low.\n\n»"),
    "torchtune: input and output": ({"input": "Tide?", "output": "Low."}, LOW),
    "torchtune: masked": (
        {
            "messages": [
                torchtune("user", "Tide?", masked=True),
                torchtune("assistant", "High.", masked=True),
                torchtune("user", "Tide?", masked=True),
                torchtune("assistant", "Low.", masked=False),
            ]
        },
        SECOND,
    ),
    "torchtune: calls": (
        {
            "messages": [
                torchtune("user", "Tide?", masked=True),
                torchtune("assistant", json.dumps({"name": "gauge", "parameters": PORT}), ipython=True, eot=False),
                torchtune("ipython", json.dumps(DEPTH), masked=True, eot=False),
                torchtune("assistant", "Low."),
            ],
            "tools": [GAUGE],
        },
        CALLED,
    ),
}
PAIRS = {
    "OpenAI": {
        "input": {"messages": [QUESTION], "tools": [], "parallel_tool_calls": True},
        "preferred_output": [GOOD],
        "non_preferred_output": [BAD],
    },
    "Gemini": {
        "contents": [gemini("user", "Tide?")],
        "completions": [
            {"score": 0, "completion": gemini("model", "High.")},
            {"score": 1, "completion": gemini("model", "Low.")},
        ],
    },
    "Bedrock": {
        "messages": [
            bedrock("user", "Tide?"),
            {
                "role": "assistant",
                "candidates": [
                    {"content": [{"text": "High."}], "preferenceLabel": "non-preferred"},
                    {"content": [{"text": "Low."}], "preferenceLabel": "preferred"},
                ],
            },
        ]
    },
    "Anthropic": {"chosen": "\n\nHuman: Tide?\n\nAssistant: Low.", "rejected": "\n\nHuman: Tide?\n\nAssistant: High."},
    "LLaMA-Factory": {
        "chosen_messages": [factory("user", "text", "Tide?", 0.0), factory("assistant", "text", "Low.", 1.0)],
        "rejected_messages": [factory("user", "text", "Tide?", 0.0), factory("assistant", "text", "High.", 1.0)],
    },
    "axolotl": {"Input": "Tide?", "chosen_response": "Low.", "rejected_response": "High."},
    "torchtune": {"chosen_conversations": [QUESTION, GOOD], "rejected_conversations": [QUESTION, BAD]},
}


def read(tmp_path, *records, **settings):
    return shown(opened(tmp_path / "a.jsonl", records, tokenizer="byte", **settings))


@pytest.mark.parametrize("form", CHATS)
def test_a_form_needs_no_setting(tmp_path, form):
    record, expected = CHATS[form]
    assert read(tmp_path, record, record) == [expected] * 2


@pytest.mark.parametrize("form", PAIRS)
def test_a_pair_needs_no_setting(tmp_path, form):
    as_chat = form == "Anthropic"  # Its transcripts are otherwise trained on as they stand.
    assert read(tmp_path, PAIRS[form], pairs=True, as_chat=as_chat) == [LOW, HIGH]
    assert read(tmp_path, PAIRS[form], as_chat=as_chat) == [LOW]


@pytest.mark.parametrize("form", ["Gemini: calls", "Bedrock: calls", "torchtune: masked"])
def test_a_form_survives_parquet(tmp_path, form):
    """Arrow gives each part the keys of all the others."""
    record, expected = CHATS[form]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), tmp_path / "a.parquet")
    assert shown(opened(tmp_path / "a.parquet", tokenizer="byte")) == [expected]


@pytest.mark.parametrize("cell", [json.dumps, repr])
def test_the_forms_survive_a_spreadsheet(tmp_path, cell):
    rows = [row for row in CHATS.values() if isinstance(row[0], dict) and row[1].startswith(("User", "System"))]
    rows += [(PAIRS[name], LOW) for name in PAIRS if name != "axolotl"]
    with (tmp_path / "a.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, dict.fromkeys(name for record, _ in rows for name in record))
        writer.writeheader()
        writer.writerows({k: v if isinstance(v, str) else cell(v) for k, v in record.items()} for record, _ in rows)
    assert shown(opened(tmp_path / "a.csv", tokenizer="byte")) == [expected for _, expected in rows]


@pytest.mark.parametrize("indent", [None, 1])
def test_bare_lists_as_one_array_or_as_one_chat(tmp_path, indent):
    for content, count in ([[QUESTION, GOOD]] * 3, 3), ([QUESTION, GOOD], 1):
        (tmp_path / "a.json").write_text(json.dumps(content, indent=indent))
        assert shown(opened(tmp_path / "a.json", tokenizer="byte")) == [LOW] * count


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"contents": [gemini("user", {"fileData": {"fileUri": "a.png"}}), gemini("model", "Low.")]}, "fileData"),
        ({"messages": [bedrock("user", {"image": {"format": "png"}}, "Tide?"), GOOD]}, "image"),
        ({"messages": [QUESTION, assistant([{"type": "redacted_thinking", "data": "x"}])]}, "redacted_thinking"),
        ({"messages": [torchtune("user", "Tide?", masked=False), GOOD]}, "`masked` asks to score a user message"),
        ({"messages": [torchtune("user", "Tide?", eot=False), GOOD]}, "`eot` is false"),
        ({"prompt": "Tide?", "completions": ["It ebbs.", "Low."], "labels": [True, False]}, "'completions', 'labels'"),
        ({"segments": [{"label": True, "text": "Low."}]}, "'segments'"),
        ({"question": "Tide?", "choices": ["High.", "Low."], "answer": 1}, "without its `choices`.*prompt_template"),
        ({"question": "Tide?", "answer": {"text": ["Low."]}}, "'answer' is .*data.answer_template"),
        (PAIRS["Gemini"] | {"completions": PAIRS["Gemini"]["completions"][:1] * 2}, "two with unequal scores"),
    ],
)
def test_what_a_form_holds_and_training_cannot_use_is_refused_by_name(tmp_path, record, message):
    with pytest.raises(UserError, match=f"a.jsonl, line 1: .*{message}"):
        read(tmp_path, record)
