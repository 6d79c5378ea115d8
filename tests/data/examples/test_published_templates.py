"""Real chat templates, against transformers' own rendering."""

import json
import random
from itertools import groupby

import pytest

from lm_modules.data.examples.chat import Chat
from lm_modules.errors import UserError
from tests.data.templates import TOOLS, assistant, call, examples_of, opened, system, tokenizer_for, trl_template, user

pytestmark = pytest.mark.slow

# The tokens that stop the real model, its tokenizer's own first, and what its template can write.
FAMILIES = {
    "llama3": (["<|eot_id|>"], "system"),
    "llama3_1": (["<|eot_id|>"], "system tools"),
    "llama3_2": (["<|eot_id|>"], "system tools"),
    "qwen2_5": (["<|im_end|>"], "system tools"),
    "qwen3": (["<|im_end|>"], "system tools reasoning"),
    "qwen3_5_think": (["<|im_end|>"], "system tools reasoning"),
    "gemma": (["</s>", "<end_of_turn>"], ""),
    "gemma3": (["</s>", "<end_of_turn>"], "system"),
    "gemma4_v5": (["</s>", "<turn|>", "<|tool_response>"], "system tools reasoning"),
    "phi3": (["<|endoftext|>", "<|end|>"], "system"),
    "phi4": (["<|im_end|>"], "system"),
    "mistral": (["</s>"], "system"),
    "mistral_medium_3_5": (["</s>"], "system tools reasoning"),
    "deepseekv3_v2": (["<｜end▁of▁sentence｜>"], "system tools"),
    "deepseekv4_1_flash": (["<｜end▁of▁sentence｜>"], "system tools reasoning"),
    "gptoss": (["<|return|>", "<|call|>"], "system tools reasoning"),
    "glm4moe": (["<|endoftext|>"], "system tools reasoning"),
    "cohere2": (["<|END_OF_TURN_TOKEN|>"], "system"),
    "smollm2": (["<|im_end|>"], "system"),
    "olmo3_instruct": (["<|endoftext|>", "<|im_end|>"], "system tools"),
}
WORDS = ["the", "class", "Value", "x=1", "naïve", "今天", "😀", "{{ a }}", "{% b %}", "50%", "'it'", "a\nb", "c\n\nd"]


def conversation(rng, can):
    """Each text holds a word of its own, which says whose it is and how many came before."""
    count = iter(range(100))

    def text(role):
        return " ".join([*rng.choices(WORDS, k=rng.randrange(3)), f"Q{role}{next(count)}Q", *rng.choices(WORDS, k=1)])

    def answer(content, **more):
        reasoning = {"reasoning_content": text("A")} if "reasoning" in can and rng.random() < 0.6 else {}
        return assistant(content, **more, **reasoning, **({"weight": 0} if rng.random() < 0.15 else {}))

    messages = [system(text("U"))] if "system" in can and rng.random() < 0.5 else []
    tools = "tools" in can and rng.random() < 0.5
    for _ in range(rng.randint(1, 3)):
        messages.append(user(text("U")))
        if tools and rng.random() < 0.7:
            messages.append(answer("", tool_calls=[call(f"QA{next(count)}Q")]))
            messages.append({"role": "tool", "name": "clock", "tool_call_id": "abc123xyz", "content": text("U")})
        messages.append(answer(text("A")))
    messages[-1].pop("weight", None)
    return {"messages": messages} | ({"tools": TOOLS} if tools else {})


def answers_of(data):
    """For each scored run, all the ids before it, and its own."""
    for ids, scored in examples_of(data):
        start = 0
        for flag, run in groupby(scored):
            end = start + len(list(run))
            if flag:
                yield ids[:start], ids[start:end]
            start = end


def reference_for(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


def as_text(messages):
    """DeepSeek-V3's template joins a call's arguments to a string."""

    def written(call):
        return call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}

    return [m | {"tool_calls": list(map(written, m["tool_calls"]))} if "tool_calls" in m else m for m in messages]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_answer_follows_its_prompt_in_use_and_ends_where_the_model_stops(family, bpe_file, tmp_path):
    stops, can = FAMILIES[family]
    folder = tokenizer_for(trl_template(family), bpe_file, tmp_path / "tokenizer", eos=stops[0])
    rng = random.Random(family)
    records = [conversation(rng, can) for _ in range(8)]
    ignored = {"ignore_keys": ["tools"]} if family == "deepseekv3_v2" else {}  # It writes calls, and no schemas.
    data, reference = opened(tmp_path / "chats.jsonl", records, tokenizer=folder, **ignored), reference_for(folder)
    found, chat, compared = answers_of(data), Chat(data.tokenizer), 0
    for record in records:
        messages, tools = record["messages"], record.get("tools")
        given = as_text(messages) if family == "deepseekv3_v2" else messages
        for i, message in enumerate(messages):
            if message["role"] != "assistant" or message.get("weight") == 0:
                continue
            prompt, answer = next(found)
            in_use = reference.apply_chat_template(given[:i], tools, add_generation_prompt=True, return_dict=False)
            assert prompt == in_use == chat.prompt(messages[:i], tools=None if ignored else tools)
            assert reference.decode(answer[-1]) in stops and answer[-1] in chat.stop_ids
            assert not set(answer[:-1]) & set(chat.stop_ids)

            whole = reference.apply_chat_template(given[: i + 1], tools, tokenize=False)
            text = reference.decode(answer[:-1] if family == "glm4moe" else answer)  # GLM's template writes no end.
            # After its stop token a template may write a line break, or the end of the text.
            whole = whole.removesuffix("<|endoftext|>" if family == "phi3" else "").removesuffix("\n")
            assert whole.endswith(text)
            expected = reference.encode(whole, add_special_tokens=False)
            if expected[: len(in_use)] == in_use:
                assert (prompt + answer)[: len(expected)] == expected
                compared += 1
            own = [message["content"], message.get("reasoning_content", "")]
            own += [made["function"]["arguments"]["city"] for made in message.get("tool_calls", [])]
            assert all(part in text for part in own) and "QU" not in text
            assert text.count("QA") == sum(map(bool, own))
    assert next(found, None) is None and compared >= 5


@pytest.mark.parametrize(("family", "examples"), [("llama3_1", 1), ("qwen2_5", 1), ("qwen3", 2), ("gptoss", 2)])
def test_a_chat_is_split_only_where_the_template_rewrites_it(family, examples, bpe_file, tmp_path):
    folder = tokenizer_for(trl_template(family), bpe_file, tmp_path / "tokenizer", eos=FAMILIES[family][0][0])
    messages = [system("Be brief."), user("One?"), assistant("Two."), user("Three?"), assistant("Four.")]
    data = opened(tmp_path / "chat.jsonl", [{"messages": messages}], tokenizer=folder)
    rows, whole = examples_of(data), reference_for(folder).apply_chat_template(messages, return_dict=False)
    assert len(rows) == examples and rows[-1][0] in (whole, whole[:-1])
    assert ("1 chats split" in data.describe()) == (examples > 1)


@pytest.mark.parametrize(
    ("answer", "reasoning"),
    [
        (assistant("Four.", reasoning_content="Add."), "Add."),
        (assistant("<think>\nAdd.\n</think>Four."), "Add."),
        (assistant("Four."), ""),
    ],
)
def test_reasoning_that_the_prompt_opens_and_the_template_drops_is_trained_on(answer, reasoning, bpe_file, tmp_path):
    """DeepSeek-R1's template writes the reasoning of no answer, though its prompt asks for some."""
    stop = "<｜end▁of▁sentence｜>"
    folder = tokenizer_for(trl_template("deepseek_r1_distill"), bpe_file, tmp_path / "tokenizer", eos=stop)
    [(prompt, scored)] = answers_of(
        opened(tmp_path / "a.jsonl", [{"messages": [user("2+2?"), answer]}], tokenizer=folder)
    )
    reference = reference_for(folder)
    assert prompt == reference.apply_chat_template([user("2+2?")], add_generation_prompt=True, return_dict=False)
    assert reference.decode(scored) == f"{reasoning}\n</think>\n\nFour.{stop}"


def test_an_answer_with_reasoning_follows_the_prompt_that_allows_it(bpe_file, tmp_path):
    folder = tokenizer_for(trl_template("qwen3_5_nothink"), bpe_file, tmp_path / "tokenizer", eos="<|im_end|>")
    records = [{"messages": [user("2+2?"), assistant("4", **more)]} for more in ({}, {"thinking": "Add."})]
    reference = reference_for(folder)
    assert [ids for ids, _ in examples_of(opened(tmp_path / "a.jsonl", records, tokenizer=folder))] == [
        reference.apply_chat_template(record["messages"], return_dict=False)[:-1] for record in records
    ]


@pytest.mark.parametrize(
    ("family", "messages", "message"),
    [
        ("gemma", [system("Be brief."), user("Hi"), assistant("Yo")], "System role not supported"),
        ("gptoss", [user("Hi"), assistant("", tool_calls=[call("Oslo"), call("Rome")])], "drops a tool call"),
        ("gptoss", [user("Hi"), system("Be brief."), assistant("Yo")], "drops a system message"),
        ("phi3", [user("Hi"), assistant("?"), {"role": "tool", "content": "9"}, assistant("Yo")], "drops a tool mes"),
    ],
)
def test_what_a_template_cannot_write_is_refused(family, messages, message, bpe_file, tmp_path):
    folder = tokenizer_for(trl_template(family), bpe_file, tmp_path / "tokenizer")
    with pytest.raises(UserError, match=f"a.jsonl, line 1: .*{message}.*data.chat_template"):
        opened(tmp_path / "a.jsonl", [{"messages": messages}], tokenizer=folder)
