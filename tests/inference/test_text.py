import pytest
import torch

from lm_modules import load
from lm_modules.errors import UserError
from lm_modules.inference import generation
from lm_modules.inference.text import Conversation, TextGenerator, complete, stream, tokenizer_of
from tests.weights import tiny

from .local import END, NETWORKS, OVER, START, TEMPLATE, network, save_chat_model, script, watch

PROMPTS = ["a cat", "é", "the 12 dogs ran up a hill", "a dog", "😀 x", "", "0123456789 abc.\nxyz 0123456789"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("chat"))


def alone(model, prompt, **settings):
    return "".join(stream(model, prompt, **settings))


def chars(text):
    return [tiny.CHARS.index(char) for char in text]


@pytest.mark.slow
@pytest.mark.parametrize("name", NETWORKS)
def test_a_batch_gives_the_greedy_text_of_each_prompt_alone(name, monkeypatch):
    """Rows stop at different times, the longer ones outgrow a transformer's window, and padding spans chunks."""
    monkeypatch.setattr(generation, "PREFILL_CHUNK", 8)
    model = network(name)
    settings = {"max_tokens": 9, "temperature": 0, "repetition_penalty": 1.5}
    settings["stop"] = alone(model, PROMPTS[0], **settings)[3:5]
    expected = [alone(model, prompt, **settings) for prompt in PROMPTS]
    assert len(set(expected)) > 3 and len(set(map(len, expected))) > 1
    passes = watch(model)
    assert complete(model, PROMPTS, batch_size=5, **settings) == expected
    assert max(map(len, passes)) == 5 if model.network.separates_documents else max(map(len, passes)) >= 2


def test_each_prompt_of_a_batch_has_its_own_seed():
    model, prompts = network("llama"), ["a cat", "a", "a cat"]
    texts = complete(model, prompts, max_tokens=9, seed=5)
    assert texts == [alone(model, prompt, max_tokens=9, seed=5 + n) for n, prompt in enumerate(prompts)]
    assert texts[0] != texts[2]


@pytest.mark.parametrize(
    ("stop", "pieces"),
    [
        ([], list("xaabacd")),
        (["abc"], ["x", "a", "ab", "ac", "d"]),
        (["abac"], ["x", "a"]),
        (["cd", "bacd"], ["x", "a", "a"]),
        (["de"], list("xaabacd")),
        (["x"], []),
        (["Q"], list("xaabacd")),
    ],
)
def test_no_part_of_a_stop_string_is_ever_shown(monkeypatch, stop, pieces):
    script(monkeypatch, chars("xaabacd"))
    assert list(stream(network("llama"), "a", max_tokens=7, stop=stop)) == pieces


def test_a_stop_string_may_lie_within_tokens_and_a_character_across_them(folder, monkeypatch):
    model = load(folder)
    tokens = tokenizer_of(model).encode("中 the quick fox")
    assert len(tokens) < len("中 the quick fox".encode())
    left = script(monkeypatch, tokens)
    pieces = list(stream(model, "a", stop="e qu"))
    assert (pieces[0], "".join(pieces)) == ("中", "中 th") and left


@pytest.mark.parametrize(
    ("end", "generation_config", "stop"),
    [(END, {}, []), (OVER, {}, []), (70, {"eos_token_id": [1, 70]}, []), (2, {}, ["<turn>"])],
)
def test_every_eos_token_stops(folder, monkeypatch, end, generation_config, stop):
    model = load(folder)
    model.generation = generation_config
    left = script(monkeypatch, [*tokenizer_of(model).encode("dog"), end, 71])
    assert (alone(model, "a", stop=stop), left) == ("dog", [71])


@pytest.mark.parametrize("prompt", ["fox", "<s>fox", "", [{"role": "user", "content": "<s>fox"}]])
def test_there_is_exactly_one_bos(folder, prompt):
    model = load(folder)
    passes = watch(model)
    alone(model, prompt, max_tokens=1)
    assert passes[0][0][0] == START and passes[0][0].count(START) == 1


def test_the_repetition_penalty_is_that_of_transformers(folder):
    from transformers import AutoModelForCausalLM

    model, peer = load(folder), AutoModelForCausalLM.from_pretrained(folder)
    texts = set()
    for penalty in (0.7, 1.0, 1.8):
        generator = TextGenerator(model, 25, temperature=0, repetition_penalty=penalty)
        request = generator.request("the lazy dog")
        [text] = generator.complete([request], 1)
        ids = torch.tensor([generator.encode("the lazy dog")])
        expected = peer.generate(ids, max_new_tokens=25, do_sample=False, repetition_penalty=penalty, pad_token_id=END)
        assert request.tokens == expected[0].tolist()
        texts.add(text)
    assert len(texts) == 3


def test_the_models_own_settings_apply_only_where_none_is_given():
    model, own = network("llama"), {"temperature": 0.6, "top_k": 9, "top_p": 0.8, "repetition_penalty": 1.4}

    def text(generation_config, **settings):
        model.generation = generation_config
        return alone(model, "a", max_tokens=8, seed=0, **settings)

    assert text({"do_sample": True} | own) == text({}, **own) != text({})
    assert text(own, repetition_penalty=1) == text({}, **own | {"repetition_penalty": 1})
    for given in ({"temperature": 1}, {"temperature": 0}, {"top_k": 0}, {"top_p": 0.9}):
        assert text(own, **given) == text({}, **given)
    assert text({"do_sample": False, "temperature": 0.6}) == text({}, temperature=0)
    assert text({"stop_strings": [text({})[5:8]]}) == text({})[:5]
    with pytest.warns(UserWarning, match="have min_p, which is not applied"):
        text({"min_p": 0.1, "num_beams": 1})


def test_template_variables_are_refused_for_plain_text(tmp_path):
    model = load(save_chat_model(tmp_path, template=TEMPLATE + "{{ mood }}"))
    for function, prompt in ((stream, "a"), (complete, ["a"])):
        with pytest.raises(UserError, match=r"chat_template_kwargs \(mood\) would have no effect"):
            function(model, prompt, chat_template_kwargs={"mood": "lazy"})


def test_a_prompt_that_loses_its_start_is_reported():
    with pytest.warns(UserWarning, match="longer than the model's 32 positions"):
        assert len(alone(network("nanogpt"), "ab" * 20, max_tokens=3)) == 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stop": [""]}, "must not be empty"),
        ({"repetition_penalty": 0}, "repetition_penalty must"),
        ({"batch_size": 0}, "batch_size must"),
        ({"prompts": "a"}, "list of prompts"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        complete(network("llama"), **{"prompts": ["a"]} | settings)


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
        sampled = peer.generate(inputs["input_ids"], max_new_tokens=6, do_sample=False, pad_token_id=1)[
            0, prompts[-1] :
        ]
        history.append({"role": "assistant", "content": renderer.decode(sampled, skip_special_tokens=True).strip()})
        assert conversation.reply(turn) == history[-1]["content"] != ""
    assert conversation.messages == history
    prefilled = sum(len(rows[0]) for rows in passes if len(rows[0]) > 1)
    assert prefilled == (prompts[-1] - 1 if template == TEMPLATE else sum(prompts) - len(TURNS))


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
