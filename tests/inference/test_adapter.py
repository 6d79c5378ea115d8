"""Against lm-eval's own transformers backend, request by request."""

import json

import pytest
import yaml
from lm_eval.api.instance import Instance

from lm_modules import load
from lm_modules.data.tokenizers import open_tokenizer
from lm_modules.errors import UserError
from lm_modules.inference.adapter import LMEvalAdapter
from lm_modules.inference.tasks import evaluate
from lm_modules.inference.text import complete
from tests.harness import cli

from .local import END, OVER, TEMPLATE, WORDS, network, save_chat_model, script, write_tasks

pytestmark = pytest.mark.slow

TASKS = ["last_word", "choice", "rolling", "writing"]


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    return write_tasks(tmp_path_factory.mktemp("tasks"), records=4)


@pytest.fixture(autouse=True)
def no_description_of_the_machine(monkeypatch):
    """`simple_evaluate` spends seconds on it."""
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)


def their_model(folder, **settings):
    from lm_eval.models.huggingface import HFLM

    return HFLM(str(folder), device="cpu", dtype="float32", **settings)


def our_model(folder, **settings):
    return LMEvalAdapter(load(folder), **settings)


def run(adapter, folder, names, **settings):
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=folder, include_defaults=False)
    return simple_evaluate(adapter, tasks=names, task_manager=manager, bootstrap_iters=0, **settings)


def flat(value):
    return [leaf for item in value for leaf in flat(item)] if isinstance(value, list | tuple) else [value]


def assert_same_responses(found, expected, tolerance=2e-4):
    assert found["samples"].keys() == expected["samples"].keys()
    for name, samples in expected["samples"].items():
        for ours, theirs in zip(found["samples"][name], samples, strict=True):
            assert ours["arguments"] == theirs["arguments"]
            assert flat(ours["resps"]) == pytest.approx(flat(theirs["resps"]), abs=tolerance), name


def scores(report):
    return {
        (task, name): x
        for task, row in report.items()
        for name, x in row.items()
        if "," in name and "stderr" not in name
    }


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {}),
        ("gpt2", {"num_fewshot": 2}),
        ("gptj", {"num_fewshot": 1, "apply_chat_template": True, "system_instruction": "the fox"}),
    ],
)
def test_each_type_of_request_gets_the_response_of_lm_evals_own_backend(tmp_path, tasks, kind, settings):
    folder = save_chat_model(tmp_path, kind, positions=96, eos_token_id=[1, OVER], repetition_penalty=1.2)
    expected = run(their_model(folder), tasks, TASKS, **settings)
    with pytest.warns(UserWarning, match="lose their start"):
        found = run(our_model(folder, batch_size=3), tasks, TASKS, **settings)
    assert_same_responses(found, expected)
    assert len({sample["resps"][0][0] for sample in found["samples"]["writing"]}) > 1

    flags = [f"--{name.removesuffix('_instruction')}={value}" for name, value in settings.items()]
    *table, last = cli(
        "evaluate", "--weights", folder, "--tasks", ",".join(TASKS), "--include_path", tasks, *flags
    ).out.splitlines()
    assert scores(json.loads(last)) == pytest.approx(scores(expected["results"]), rel=1e-4)
    assert table[0].startswith("|") and "bits_per_byte" in "".join(table)


def test_rwkv_reads_a_long_context_whole_and_an_empty_one_after_bos(tmp_path):
    folder = save_chat_model(tmp_path, "rwkv", positions=16)
    requests = [
        Instance("loglikelihood", {}, args, 0) for args in [("the lazy dog " * 9, "fox"), ("", "a dog"), ("", "<s>a")]
    ]
    expected = their_model(folder, max_length=999).loglikelihood(requests)
    assert flat(our_model(folder).loglikelihood(requests)) == pytest.approx(flat(expected), abs=2e-4)


def test_a_slice_of_lambada_with_gpt2(tmp_path, shared, hub):
    from benchmarks.evaluation import write_lambada

    folder = hub("openai-community/gpt2")
    passages = (shared / "data" / "lambada_test.jsonl").read_bytes().splitlines(keepends=True)
    (tmp_path / "slice.jsonl").write_bytes(b"".join(sorted(passages[:24], key=len)[:4]))
    write_lambada(tmp_path, tmp_path / "slice.jsonl")
    found, expected = (run(side(folder, batch_size=2), tmp_path, ["lambada"]) for side in (our_model, their_model))
    assert_same_responses(found, expected, 1e-3)
    assert 0 < found["results"]["lambada"]["acc,none"] == expected["results"]["lambada"]["acc,none"]


def changed(tasks, tmp_path, name, **changes):
    path = tmp_path / "changed.yaml"
    path.write_text(yaml.safe_dump(yaml.safe_load((tasks / f"{name}.yaml").read_text()) | changes))
    return str(path)


def test_a_task_that_samples_gives_the_same_texts_again(tasks, tmp_path):
    options = {"until": [], "max_gen_toks": 5, "do_sample": True, "temperature": 1.0}
    task, model = changed(tasks, tmp_path, "writing", generation_kwargs=options, repeats=2), network("llama")
    first, again = (run(LMEvalAdapter(model), tasks, [task])["samples"]["writing"] for _ in range(2))
    assert first == again and all(len(set(sample["resps"][0])) == 2 for sample in first)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("writing", {"generation_kwargs": {"num_beams": 4}}, "have num_beams"),
        ("writing", {"unsafe_code": True}, "runs the code that the model writes"),
        ("choice", {"dataset_kwargs": {"data_files": "absent.jsonl"}}, "Cannot load .*absent.jsonl"),
        ("last_word", {"doc_to_target": "{{long}}"}, "the model reads at most 32"),
    ],
)
def test_what_cannot_run_is_refused_by_name(tasks, tmp_path, name, changes, message):
    with pytest.raises(UserError, match=message):
        evaluate(network("llama"), changed(tasks, tmp_path, name, **changes))


def writing(context, **options):
    return Instance("generate_until", {}, (context, {"until": [], "max_gen_toks": 12} | options), 0)


def test_a_continuation_keeps_its_indentation_under_sentencepiece(tmp_path, monkeypatch):
    import sentencepiece

    options = {"vocab_size": 60, "hard_vocab_limit": False, "remove_extra_whitespaces": False, "minloglevel": 2}
    lines = iter([" ".join(WORDS), "User: Assistant:"])
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_prefix=tmp_path / "tokenizer", model_type="char", **options
    )
    tokenizer = open_tokenizer(str(tmp_path / "tokenizer.model"))
    model = network("llama", vocab_size=tokenizer.vocab_size)
    model.tokenizer_record = tokenizer.record()
    adapter, answer = LMEvalAdapter(model), [*tokenizer.encode("   fox"), tokenizer.eos_id]
    script(monkeypatch, answer * 2 + [*tokenizer.encode("fox"), tokenizer.eos_id])
    assert adapter.generate_until([writing("dog")]) == complete(model, ["dog"]) == ["    fox"]
    assert adapter.generate_until([writing(adapter.apply_chat_template([{"role": "user", "content": "a"}]))]) == ["fox"]


THINKING = {
    "opened by the prompt": TEMPLATE.replace("assistant\n{% endif", "assistant\n<think>\n{% endif"),
    "closed by the prompt": TEMPLATE.replace("assistant\n{% endif", "assistant\n<think>\n\n</think>\n\n{% endif"),
    "trimmed": TEMPLATE.replace("m.content", "m.content | trim"),
}


@pytest.mark.parametrize("template", THINKING)
def test_an_answer_prefix_under_a_thinking_template(template, tmp_path):
    folder = save_chat_model(tmp_path, template=THINKING[template])
    ours, theirs = our_model(folder), their_model(folder)
    for prefix in ("The answer is", "Answer: "):
        chat = [{"role": "user", "content": "the fox"}, {"role": "assistant", "content": prefix}]
        assert ours.apply_chat_template(chat, False) == theirs.apply_chat_template(chat, False)


@pytest.mark.parametrize("tokenizer_limit", [None, 40])
def test_mambas_rolling_window(tokenizer_limit, tmp_path):
    from transformers import MambaConfig, MambaForCausalLM

    folder = save_chat_model(tmp_path)
    config = MambaConfig(vocab_size=290, hidden_size=8, state_size=2, num_hidden_layers=1, initializer_range=0.5)
    MambaForCausalLM(config).save_pretrained(folder)
    if tokenizer_limit:
        path = folder / "tokenizer_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"model_max_length": tokenizer_limit}))
    ours, theirs = our_model(folder), their_model(folder)
    request = Instance("loglikelihood_rolling", {}, ("the lazy dog jumps " * 8,), 0)
    assert ours.max_length == theirs.max_length == (tokenizer_limit or 2048)
    assert ours.loglikelihood_rolling([request]) == pytest.approx(theirs.loglikelihood_rolling([request]), abs=2e-4)


BANS = [
    {"no_repeat_ngram_size": 1},
    {"suppress_tokens": list(range(4, 200))},
    {"begin_suppress_tokens": list(range(4, 280))},
    {"bad_words_ids": [[token] for token in range(100, 290)]},
    {"min_new_tokens": 8, "suppress_tokens": list(range(7, 290))},
]


@pytest.mark.parametrize("settings", BANS, ids=lambda settings: next(iter(settings)))
def test_a_models_settings_that_ban_tokens(settings, tmp_path):
    folder = save_chat_model(tmp_path, **{"eos_token_id": [END, OVER]} | settings)
    contexts = ["the fox", "a lazy dog and a fox", "over", "quick brown café"]
    ours, theirs = our_model(folder), their_model(folder)
    found = ours.generate_until([writing(context, max_gen_toks=10) for context in contexts])
    assert found == theirs.generate_until([writing(context, max_gen_toks=10) for context in contexts])
    without = {next(iter(settings)): None, "max_gen_toks": 10}
    assert found != ours.generate_until([writing(context, **without) for context in contexts])


def test_a_models_setting_that_is_not_applied_is_refused(tmp_path):
    adapter = LMEvalAdapter(load(save_chat_model(tmp_path, num_beams=4)))
    with pytest.raises(UserError, match="generation settings have num_beams"):
        adapter.generate_until([writing("the fox")])
    assert adapter.generate_until([writing("the fox", num_beams=None)]) != [""]
