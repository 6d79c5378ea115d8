import pytest

from lm_modules import load
from lm_modules.inference.conversation import Conversation
from lm_modules.inference.reading import tokenizer_of
from lm_modules.inference.text import stream

from .local import OVER, TEMPLATE, network, save_chat_model, script, watch

TURNS = ["the fox", "a lazy dog", "and?"]
# As Mistral Nemo's does, it moves the system prompt to the last of the user's turns.
REWRITING = TEMPLATE.replace("in messages", "in messages if m.role != 'system'").replace(
    "{{ m.content }}", "{{ messages[0].content if loop.last and m.role == 'user' else '' }}{{ m.content }}"
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "template"),
    [("llama", TEMPLATE), ("gptj", TEMPLATE), ("llama", REWRITING)],
    ids=["ours", "hf", "rewriting"],
)
def test_each_reply_is_what_transformers_gives_the_whole_history(tmp_path, kind, template):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = save_chat_model(tmp_path, kind, template, positions=256, eos_token_id=[1, OVER])
    model, peer, renderer = (
        load(folder),
        *(auto.from_pretrained(folder) for auto in (AutoModelForCausalLM, AutoTokenizer)),
    )
    passes = watch(model)
    conversation, history = Conversation(model, "café", 6, temperature=0), [{"role": "system", "content": "café"}]
    prompts = []
    for turn in TURNS:
        history.append({"role": "user", "content": turn})
        inputs = renderer.apply_chat_template(
            history, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
        prompts.append(inputs["input_ids"].shape[1])
        drawn = peer.generate(inputs["input_ids"], max_new_tokens=6, do_sample=False, pad_token_id=1)[0, prompts[-1] :]
        history.append({"role": "assistant", "content": renderer.decode(drawn, skip_special_tokens=True).strip()})
        assert conversation.reply(turn) == history[-1]["content"] != ""
    assert conversation.messages == history
    read = sum(len(rows[0]) for rows in passes if len(rows[0]) > 1)
    assert read == (prompts[-1] - 1 if template == TEMPLATE else sum(prompts) - len(TURNS))


def test_rwkv_keeps_its_state_and_follows_an_edited_history():
    model = network("rwkv7", vocab_size=256)
    model.tokenizer_record = {"kind": "byte"}
    conversation, passes = Conversation(model, max_tokens=5, temperature=0), watch(model)
    for number, turn in enumerate(TURNS):
        if number == 2:
            conversation.messages[0]["content"] = "something else"
        asked = [*conversation.messages, {"role": "user", "content": turn}]
        expected = "".join(stream(model, asked, max_tokens=5, temperature=0))
        passes.clear()
        assert conversation.reply(turn) == expected
        assert bytes(passes[0][0]).startswith(b"User: ") == (number != 1)


def test_world_replies_stop_before_the_next_turn(monkeypatch):
    model = network("rwkv4", vocab_size=65536, n_embd=8, n_layer=1)
    model.tokenizer_record = {"kind": "world"}
    tokenizer, passes = tokenizer_of(model), watch(model)
    script(monkeypatch, tokenizer.encode(" One.\n\nTwo.\n\nUser: more"))
    conversation = Conversation(model)
    assert (conversation.reply("Count"), conversation.cut_off) == ("One.\n\nTwo.", False)
    assert tokenizer.decode(passes[0][0] + passes[1][0]) == "User: Count\n\nAssistant:"


def test_a_full_window_drops_the_oldest_turns_and_keeps_the_system_prompt(tmp_path, monkeypatch):
    model = load(save_chat_model(tmp_path, positions=80))
    tokenizer, passes = tokenizer_of(model), watch(model)
    script(monkeypatch, [*tokenizer.encode("a"), OVER] * 9)
    conversation = Conversation(model, "café", 4)
    with pytest.warns(UserWarning, match="oldest turns are left out"):
        for number in range(5):
            passes.clear()
            conversation.reply(str(number))
    assert tokenizer.decode(passes[0][0]).startswith("system\ncaféuser\n2assistant\nauser\n3")
    assert len(conversation.messages) == 11


def test_a_reply_that_is_broken_off_stays_in_the_history(tmp_path, monkeypatch):
    model = load(save_chat_model(tmp_path))
    script(monkeypatch, [*tokenizer_of(model).encode("x"), *tokenizer_of(model).encode("y"), OVER])
    conversation = Conversation(model)
    pieces = conversation.stream("a")
    assert next(pieces) == "x"
    pieces.close()
    assert conversation.cut_off and conversation.reply("b") == "y" and not conversation.cut_off
    assert [message["content"] for message in conversation.messages] == ["a", "x", "b", "y"]
