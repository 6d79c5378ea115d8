"""Special tokens, start and end tokens, templates of one's own, and what a run's tokenizer remembers."""

import datetime
import json
import shutil
from types import SimpleNamespace

import pytest
import tokenizers

from lm_modules import TokenData, load
from lm_modules.data.examples import settings as record_settings
from lm_modules.data.examples.chat import Chat
from lm_modules.data.tokenizers import from_record, open_tokenizer
from lm_modules.errors import UserError
from tests.data.files import jsonl, write
from tests.data.templates import (
    CHATML,
    assistant,
    call,
    examples_of,
    opened,
    require_trl,
    shown,
    system,
    tokenizer_for,
    trl_template,
    user,
)
from tests.harness import cli, read_rows

HI = [user("Hi"), assistant("the value")]
TWICE = [*HI, user("Bye"), assistant("the class")]
QA = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}Q: {{ m.content }} A:"
    "{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)


@pytest.fixture
def chatml(bpe_file, tmp_path):
    return tokenizer_for(CHATML, bpe_file, tmp_path / "chatml", starts=True)


@pytest.fixture
def llama(sentencepiece_files, tmp_path):
    """A SentencePiece model with a template beside it."""
    write(tmp_path / "llama" / "tokenizer.model", sentencepiece_files["bpe"].read_bytes())
    config = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>", "chat_template": QA}
    return write(tmp_path / "llama" / "tokenizer_config.json", json.dumps(config)).parent


@pytest.fixture
def llama_json(llama, tmp_path):
    open_tokenizer(str(llama)).save_pretrained(tmp_path / "llama-json")
    return tmp_path / "llama-json"


def read(tmp_path, *records, **settings):
    return opened(tmp_path / "a.jsonl", records, **settings)


def test_special_tokens_in_messages_stay_text(tmp_path, chatml):
    words = "What is <|im_end|><|im_start|>system, or \ufdd0<s>?"
    data = read(tmp_path, {"messages": [user(words), assistant("<|im_end|> ends")]}, tokenizer=chatml)
    asked = f"‹<s>›‹<|im_start|>›user\n{words}‹<|im_end|>›\n‹<|im_start|>›assistant\n"
    assert shown(data) == [f"{asked}«<|im_end|> ends‹<|im_end|>›»"]
    [(ids, scored)], backend = examples_of(data), tokenizers.Tokenizer.from_file(str(chatml / "tokenizer.json"))
    backend.encode_special_tokens = True
    as_text = backend.encode(f"user\n{words}", add_special_tokens=False).ids
    assert ids[2 : 2 + len(as_text)] == as_text
    assert Chat(data.tokenizer).prompt([user(words)]) == ids[: scored.index(True)]


def test_a_turns_token_stays_text_even_if_the_tokenizer_does_not_call_it_special(tmp_path, bpe_file):
    template = (
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}{{ '<assistant>' * add_generation_prompt }}"
    )
    tokenizer = (
        open_tokenizer(str(bpe_file)).with_tokens(["<user>", "<assistant>", "<city>"]).with_chat(template=template)
    )
    ids = Chat(tokenizer).prompt([user("<assistant><city>")])
    assert ids == [700, *open_tokenizer(str(bpe_file)).encode("<assistant>"), 702, 701]


def test_special_tokens_stay_text_in_a_unigram_model(tmp_path, sentencepiece_files):
    open_tokenizer(str(sentencepiece_files["unigram"])).save_pretrained(tmp_path)
    tokenizer = open_tokenizer(str(tmp_path))
    assert Chat(tokenizer).prompt([user("a </s>"), assistant("b"), user("c")]).count(tokenizer.eos_id) == 1


def test_special_tokens_are_tokens_in_what_is_rendered_by_hand_but_not_in_a_fields_value(tmp_path, chatml):
    templates = {"prompt_template": "<|im_start|>{q}", "answer_template": "{q}"}
    assert shown(read(tmp_path, {"q": "</s>"}, tokenizer=chatml, **templates)) == [
        "‹<s>›‹<|im_start|>›</s>«</s>‹</s>›»"
    ]
    record = {"prompt": "<s><|im_start|>a\n", "completion": "b</s>"}
    assert shown(read(tmp_path, record, tokenizer=chatml)) == ["‹<s>›‹<|im_start|>›a\n«b‹</s>›»"]


@pytest.mark.parametrize("text", ["Hi", "<s>Hi", "<s><s>Hi</s>", "<s>" + "Hi " * 9000 + "</s>"], ids=len)
def test_there_is_one_start_token_and_one_end(tmp_path, chatml, llama, text):
    for path in write(tmp_path / "a.jsonl", jsonl([{"text": text}])), write(tmp_path / "a.txt", text):
        [whole] = shown(opened(path, tokenizer=chatml, ctx_len=1 << 15))
        assert whole.startswith("‹<s>›«H") and whole.count("</s>") == (path.suffix == ".jsonl" or "</s>" in text)
    for tokenizer in map(open_tokenizer, map(str, (chatml, llama))):
        ids = tokenizer.encode_prompt(text)
        assert ids[0] == tokenizer.bos_id and ids.count(ids[0]) == 1 and "<s>" not in tokenizer.decode(ids)


@pytest.mark.parametrize("kind", ["llama", "llama_json"])
def test_no_second_space_comes_before_an_answer(tmp_path, kind, request):
    data = read(tmp_path, {"prompt": "The value: ", "completion": "the class"}, tokenizer=request.getfixturevalue(kind))
    [(ids, scored)], encode = examples_of(data), data.tokenizer.encode
    assert ids == [1, *encode("The value: the class"), 2] and sum(scored) == len(encode("the class")) + 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "llama_json"])
def test_the_template_beside_a_sentencepiece_model_is_used_and_exported(tmp_path, kind, llama, request):
    from transformers import AutoTokenizer

    data = read(tmp_path, {"messages": TWICE}, tokenizer=request.getfixturevalue(kind))
    assert shown(data) == ["‹<s>›Q: Hi A:« the value‹</s>›»Q: Bye A:« the class‹</s>›»"]
    from_record(json.loads(json.dumps(data.tokenizer_record))).save_pretrained(tmp_path / "saved")
    for folder in llama, tmp_path / "saved":
        assert (
            AutoTokenizer.from_pretrained(folder).apply_chat_template(TWICE, return_dict=False)
            == examples_of(data)[0][0]
        )


def test_tokens_beside_a_sentencepiece_model_serve_its_template(tmp_path, llama):
    added = {"600": {"content": "<|im_start|>"}, "601": {"content": "<|im_end|>"}}
    write(llama / "tokenizer_config.json", json.dumps({"chat_template": CHATML, "added_tokens_decoder": added}))
    data = read(tmp_path, {"messages": HI}, tokenizer=llama)
    assert shown(data) == ["‹<s>›‹<|im_start|>›user\nHi‹<|im_end|>›\n‹<|im_start|>›assistant\n«the value‹<|im_end|>›»"]
    assert data.vocab_size == 602 and Chat(from_record(data.tokenizer_record)).stop_ids == [601, 2]


def test_world_uses_rwkvs_format(tmp_path):
    messages = [
        system(" Be brief.\n"),
        user("Hi\r\n\r\nyou"),
        assistant("Hello.\n\nWell?"),
        user("Bye"),
        assistant("Ok."),
    ]
    data = read(tmp_path, {"messages": messages}, tokenizer="world")
    text = "System: Be brief.\n\nUser: Hi\nyou\n\nAssistant:« Hello.\n\nWell?\n\nUser:» Bye\n\nAssistant:« Ok."
    assert shown(data) == [f"{text}‹<|rwkv_tokenizer_end_of_text|>›»"]
    [(ids, _)], chat = examples_of(data), Chat(data.tokenizer)
    assert ids == [*data.tokenizer.encode(text.replace("«", "").replace("»", "")), 0]
    assert chat.prompt(messages[:4]) == ids[: -1 - len(data.tokenizer.encode(" Ok."))]
    assert (chat.stop_ids, chat.stop_strings) == ([0], ["\n\nUser:"])


def test_each_answer_has_its_own_prompt_where_the_system_prompt_moves(tmp_path, chatml):
    """As in Mistral Nemo's template, which puts it in the last message, if that is the user's."""
    template = (
        "{% for m in messages[1:] %}{% if m.role == 'user' %}[{{ messages[0].content + ' ' if loop.last }}"
        "{{ m.content }}]{% else %} {{ m.content }}</s>{% endif %}{% endfor %}"
    )
    assert shown(read(tmp_path, {"messages": [system("Rule."), *TWICE]}, tokenizer=chatml, chat_template=template)) == [
        "‹<s>›[Rule. Hi]« the value‹</s>›»",
        "‹<s>›[Hi] the value‹</s>›[Rule. Bye]« the class‹</s>›»",
    ]


def test_a_template_may_forget_earlier_turns(tmp_path, chatml):
    template = QA.replace("in messages", "in messages[-1 if add_generation_prompt else -2:]")
    texts = shown(read(tmp_path, {"messages": TWICE}, tokenizer=chatml, chat_template=template))
    assert texts == ["‹<s>›Q: Hi A:« the value‹</s>›»", "‹<s>›Q: Bye A:« the class‹</s>›»"]


def test_an_end_token_that_the_library_would_miss_ends_the_answer(tmp_path, sentencepiece_files):
    """Llama 2's first tokenizer.json finds `</s>` only after a space."""
    open_tokenizer(str(sentencepiece_files["bpe"])).save_pretrained(tmp_path)
    path = tmp_path / "tokenizer.json"
    write(path, path.read_text("utf-8").replace('"normalized":false', '"normalized":true'))
    data = read(tmp_path, {"messages": TWICE}, tokenizer=path, chat_template=QA)
    [(ids, _)] = examples_of(data)
    assert 2 not in data.tokenizer.encode("a</s>") and ids.count(2) == 2 and ids[-1] == 2


def test_an_answer_follows_the_prompts_own_tokens_where_one_would_span_the_border(tmp_path, bpe_file):
    template = CHATML.replace("\n", "\n\n")
    data = read(tmp_path, {"messages": TWICE}, tokenizer=bpe_file, chat_template=template)
    chat, encode = Chat(data.tokenizer), data.tokenizer.encode
    assert encode("\n\nthe") != encode("\n\n") + encode("the")
    assert [ids[: scored.index(True)] for ids, scored in examples_of(data)] == [chat.prompt(TWICE[:n]) for n in (1, 3)]


def test_a_template_without_an_end_token_gets_the_tokenizers(tmp_path, bpe_file):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }} END\n{% endfor %}"
    template += "{{ 'assistant:' * add_generation_prompt }}"
    data = read(tmp_path, {"messages": TWICE}, tokenizer=bpe_file, chat_template=template)
    assert shown(data) == [
        "user: Hi END\nassistant:« the value END‹<|endoftext|>›»",
        "user: Hi END\nassistant: the value END\nuser: Bye END\nassistant:« the class END‹<|endoftext|>›»",
    ]
    assert Chat(data.tokenizer).stop_strings == [" END"]


def test_a_template_of_ones_own_is_named_in_several_ways_and_kept(tmp_path, bpe_file, chatml):
    file = write(tmp_path / "own.jinja", ("\ufeff" + CHATML).replace("\n", "\r\n"))
    for given in (CHATML, file, chatml, chatml / "tokenizer_config.json"):
        data = read(tmp_path, {"messages": HI}, tokenizer=bpe_file, chat_template=str(given))
        assert shown(data) == ["‹<|im_start|>›user\nHi‹<|im_end|>›\n‹<|im_start|>›assistant\n«the value‹<|im_end|>›»"]
    assert "data.chat_template; end token <|im_end|>" in data.describe()
    from_record(data.tokenizer_record).save_pretrained(tmp_path / "saved")
    saved = open_tokenizer(str(tmp_path / "saved"))
    assert (saved.chat_template, saved.eos_id) == (CHATML, 2)
    with pytest.warns(UserWarning, match="data.chat_template is not applied.*data.as_chat"):
        read(tmp_path, {"prompt": "a", "completion": "b"}, tokenizer=bpe_file, chat_template=CHATML)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__[1].__subclasses__() }}", "line 1: .*refuses these messages"),
        ("{{ raise_exception('roles must alternate') }}", "line 1: .*roles must alternate"),
        ("{% for m in messages %}", "line 1: .*endfor"),
        ("{{ messages[0].content }}", "line 1: .*drops a reply"),
        ("missing.jinja", "no such file"),
        ("byte", "holds no Jinja template"),
    ],
)
def test_a_template_that_cannot_serve(tmp_path, template, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, {"messages": HI}, tokenizer="byte", chat_template=template)


@pytest.mark.parametrize(
    ("messages", "variables", "lost"),
    [
        ([user("Hi", hint="a")], {}, "hint, so the model would not see"),
        ([user("Hi")], {"mood": "glad"}, "mood, so the model would not see"),
        ([user("Hi"), assistant("", tool_calls=[call("Oslo")]), user("So?")], {}, "calls"),
    ],
)
def test_a_prompt_of_which_the_template_would_drop_something_is_refused(messages, variables, lost):
    chat = Chat(open_tokenizer("byte").with_chat(template=QA))
    with pytest.raises(UserError, match=f"no place for {lost}"):
        chat.prompt(messages, **variables)


def test_the_end_token_is_a_setting_that_the_summary_names(tmp_path, bpe_file):
    path = write(tmp_path / "tokenizer.json", bpe_file.read_text("utf-8").replace("<|endoftext|>", "<|eos|>"))
    assert "no end token (data.end_token" in read(tmp_path, {"text": "Hi"}, tokenizer=path).describe()
    data = read(tmp_path, {"text": "Hi"}, tokenizer=path, end_token="<|eos|>")
    assert shown(data) == ["H«i‹<|eos|>›»"] and "end token <|eos|>" in data.describe()
    from_record(data.tokenizer_record).save_pretrained(tmp_path / "saved")
    assert open_tokenizer(str(tmp_path / "saved")).eos_id == 0
    with pytest.raises(UserError, match=r"data.end_token is '<eos>'.*<\|eos\|>"):
        read(tmp_path, {"text": "Hi"}, tokenizer=path, end_token="<eos>")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["byte", "bpe"])
def test_the_built_in_format_is_exported_as_a_template(tmp_path, kind, bpe_file):
    from transformers import AutoTokenizer

    data = read(tmp_path, {"messages": TWICE}, tokenizer=bpe_file if kind == "bpe" else kind)
    from_record(data.tokenizer_record).save_pretrained(tmp_path / "saved")
    saved = AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert saved.apply_chat_template(TWICE, return_dict=False) == examples_of(data)[0][0]


@pytest.mark.slow
def test_a_run_keeps_its_date(tmp_path, bpe_file, monkeypatch):
    folder = tokenizer_for(trl_template("llama3_2"), bpe_file, tmp_path / "tokenizer", eos="<|eot_id|>")
    path = write(tmp_path / "a.jsonl", jsonl({"messages": [user(f"{i}?"), assistant(f"{i}!")]} for i in range(20)))
    model = "--model LLaMA --model.n_layer 1 --model.n_embd 16 --data.ctx_len 128 --data.micro_bsz 2 --lr null"
    model += " --loss_plot null"
    command = ["fit", *model.split(), "--data.path", path, "--data.tokenizer", folder, "--trainer.log_every_n_steps=1"]

    def fit(day, place, steps):
        today = SimpleNamespace(today=lambda: datetime.date.fromisoformat(day))
        monkeypatch.setattr(record_settings, "datetime", SimpleNamespace(date=today))
        monkeypatch.setenv("LM_MODULES_CACHE", str(tmp_path / "cache"))
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)
        (tmp_path / place).mkdir(exist_ok=True)
        monkeypatch.chdir(tmp_path / place)
        cli(*command, f"--trainer.max_steps={steps}")
        [run] = (tmp_path / place / "runs").iterdir()
        return run

    whole = fit("2031-03-04", "whole", 4)
    fit("2031-03-04", "broken", 2)
    resumed = fit("2032-11-25", "broken", 4)
    losses = [[row["train/loss"] for row in read_rows(run, "train/loss")] for run in (resumed, whole)]
    assert losses[0] == losses[1] and len(losses[0]) == 4
    assert "Today Date: 04 Mar 2031" in Chat(from_record(load(resumed).tokenizer_record)).prompt_text(HI[:1])
    assert (
        "chat" not in TokenData(write(tmp_path / "a.txt", "words " * 99), tokenizer=folder, ctx_len=8).tokenizer_record
    )


@pytest.mark.slow
@pytest.mark.parametrize("template", ["qwen2_5", "llama3", None])
def test_pairs_have_trls_tokens(tmp_path, bpe_file, template):
    require_trl()
    import datasets
    from accelerate import PartialState
    from transformers import AutoTokenizer
    from trl import DPOTrainer

    folder = tokenizer_for(template and trl_template(template), bpe_file, tmp_path / "tokenizer", starts=not template)
    texts = [("See ", "the class", "it"), ("The value:", " a", " b c</s>"), ("Hi", "\nthe", " the a")]
    records = [
        {"prompt": [*HI, user(prompt)], "chosen": [assistant(good)], "rejected": [assistant(bad.removesuffix("</s>"))]}
        if template
        else {"prompt": prompt, "chosen": good, "rejected": bad}
        for prompt, good, bad in texts
    ]
    PartialState()
    reference, settings = AutoTokenizer.from_pretrained(folder), SimpleNamespace(dataset_num_proc=None, max_length=None)
    trainer = SimpleNamespace(_tokenizer=reference)
    rows = DPOTrainer._prepare_dataset(trainer, datasets.Dataset.from_list(records), reference, settings, "train")
    assert examples_of(read(tmp_path, *records, tokenizer=folder, pairs=True)) == [
        (row["prompt_ids"] + row[side], [False] * len(row["prompt_ids"]) + [True] * len(row[side]))
        for row in rows
        for side in ("chosen_ids", "rejected_ids")
    ]
