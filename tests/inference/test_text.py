import pytest
import torch

from lm_modules import load
from lm_modules.errors import UserError
from lm_modules.inference import reading
from lm_modules.inference.reading import tokenizer_of
from lm_modules.inference.text import Writer, complete, stream
from tests.weights import tiny

from .local import END, NETWORKS, OVER, START, network, save_chat_model, script, watch

PROMPTS = ["a cat", "é", "the 12 dogs ran", "a dog", "😀 x", "", "0123456789 abc.\nxyz"]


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
    monkeypatch.setattr(reading, "PROMPT_CHUNK", 8)
    model = network(name)
    settings = {"max_tokens": 20, "temperature": 0, "repetition_penalty": 1.5}
    settings["stop"] = alone(model, PROMPTS[0], **settings)[5:7]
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
    ("end", "generation", "stop"),
    [(END, {}, []), (OVER, {}, []), (70, {"eos_token_id": [1, 70]}, []), (2, {}, ["<turn>"])],
)
def test_every_end_token_stops(folder, monkeypatch, end, generation, stop):
    model = load(folder)
    model.generation = generation
    left = script(monkeypatch, [*tokenizer_of(model).encode("dog"), end, 71])
    assert (alone(model, "a", stop=stop), left) == ("dog", [71])


@pytest.mark.parametrize("prompt", ["fox", "<s>fox", "", [{"role": "user", "content": "<s>fox"}]])
def test_there_is_exactly_one_start_token(folder, prompt):
    model = load(folder)
    passes = watch(model)
    alone(model, prompt, max_tokens=1)
    assert passes[0][0][0] == START and passes[0][0].count(START) == 1


def test_the_repetition_penalty_is_that_of_transformers(folder):
    from transformers import AutoModelForCausalLM

    model, peer = load(folder), AutoModelForCausalLM.from_pretrained(folder)
    texts = set()
    for penalty in (0.7, 1.0, 1.8):
        writer = Writer(model, 25, temperature=0, repetition_penalty=penalty)
        [completion] = writer.finish([writer.begin("the lazy dog")], 1)
        ids = torch.tensor([writer.encode("the lazy dog")])
        expected = peer.generate(ids, max_new_tokens=25, do_sample=False, repetition_penalty=penalty, pad_token_id=END)
        assert completion.tokens == expected[0].tolist()
        texts.add(completion.text)
    assert len(texts) == 3


def test_the_models_own_settings_apply_only_where_none_is_given():
    model, own = network("llama"), {"temperature": 0.6, "top_k": 9, "top_p": 0.8, "repetition_penalty": 1.4}

    def text(generation, **settings):
        model.generation = generation
        return alone(model, "a", max_tokens=12, seed=0, **settings)

    assert text({"do_sample": True} | own) == text({}, **own) != text({})
    assert text(own, repetition_penalty=1) == text({}, **own | {"repetition_penalty": 1})
    for given in ({"temperature": 1}, {"temperature": 0}, {"top_k": 0}, {"top_p": 0.9}):
        assert text(own, **given) == text({}, **given)
    assert text({"do_sample": False, "temperature": 0.6}) == text({}, temperature=0)
    assert text({"stop_strings": [text({})[9:12]]}) == text({})[:9]
    with pytest.warns(UserWarning, match="have min_p, which is not applied"):
        text({"min_p": 0.1, "num_beams": 1})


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
