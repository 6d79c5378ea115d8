import math

import pytest
import torch
import torch.nn.functional as F

from lm_modules import LLaMA, TokenData
from lm_modules.callbacks import FileLog, RunCheckpoint
from lm_modules.errors import UserError
from tests.data.files import jsonl, scoring, write
from tests.harness import History, quiet_trainer, read_rows

PAIRS = [{"prompt": f"Say {'ab ' * (i % 7)}:", "completion": " yes" * (1 + i % 4)} for i in range(40)]
CHAT = [
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "Hello"},
    {"role": "user", "content": "2+2?"},
    {"role": "assistant", "content": "It is 4. "},
]
MNLI = {
    "prompt_template": "{premise} {{so}} {hypothesis}?",
    "answer_template": " {label}",
    "label_words": {0: "yes", "1": "maybe", 2: "no", -1: None},
}


def rows_of(data):
    """For each example, its tokens and those that are scored."""
    rows = []
    for inputs, targets in data.val_dataloader():
        for row, wanted in zip(inputs, targets, strict=True):
            last = int((wanted >= 0).nonzero()[-1])
            assert torch.equal(row[1 : last + 1][wanted[:last] >= 0], wanted[:last][wanted[:last] >= 0])
            rows.append(([*row[: last + 1].tolist(), int(wanted[last])], wanted[wanted >= 0].tolist()))
    return rows


def texts_of(tmp_path, records, **settings):
    data = scoring(write(tmp_path / "a.jsonl", jsonl(records)), **settings)
    assert data.has_answers
    return [tuple(map(data.tokenizer.decode, row)) for row in rows_of(data)]


@pytest.mark.parametrize("tokenizer", ["char", "byte"])
def test_only_the_completion_and_its_end_are_scored(tmp_path, tokenizer):
    records = [{"prompt": "Café? ", "completion": "Oui"}, {"prompt": "", "completion": "Hi"}]
    assert texts_of(tmp_path, records, tokenizer=tokenizer) == [("Café? Oui\n\n", "Oui\n\n"), ("\n\nHi\n\n", "Hi\n\n")]


def test_an_example_has_the_tokens_of_its_whole_text_unless_one_would_straddle(tmp_path, sentencepiece_files, bpe_file):
    path = write(tmp_path / "a.jsonl", jsonl([{"prompt": "The value:", "completion": " the class"}]))
    data = scoring(path, tokenizer=sentencepiece_files["bpe"])
    encode = data.tokenizer.encode
    assert rows_of(data) == [([1, *encode("The value: the class"), 2], [*encode("the class"), 2])]
    data = scoring(write(path, jsonl([{"prompt": "See ", "completion": "the"}])), tokenizer=bpe_file)
    encode = data.tokenizer.encode
    assert encode("See the") != encode("See ") + encode("the")
    assert rows_of(data) == [([*encode("See "), *encode("the"), 0], [*encode("the"), 0])]


def test_a_template_maps_labels_to_words(tmp_path):
    records = [{"premise": "P {x}", "hypothesis": i, "label": label} for i, label in enumerate([0, 1, -1, "2", 2.0])]
    assert [text for text, _ in texts_of(tmp_path, records, **MNLI)] == [
        f"P {{x}} {{so}} {i}? {word}\n\n" for i, word in [(0, "yes"), (1, "maybe"), (3, "no"), (4, "no")]
    ]
    assert "4 examples to score, 0 truncated, 1 records left out" in scoring(tmp_path / "a.jsonl", **MNLI).describe()


@pytest.mark.parametrize(
    ("record", "settings", "message"),
    [
        ({"premise": "a", "hypothesis": "b", "label": 3}, MNLI, "line 1: label is 3, which data.label_words lacks"),
        ({"premise": "a", "label": 0}, MNLI, "line 1: there is no field 'hypothesis'"),
        ({"premise": None, "hypothesis": "b", "label": 0}, MNLI, "line 1: the field 'premise' is null"),
        ({"premise": "a", "hypothesis": "b", "label": -1}, MNLI, "no example with an answer"),
        ({"a": "b"}, {"prompt_template": "{a.__class__}", "answer_template": "x"}, "no field 'a.__class__'"),
        ({"a": "b"}, {"prompt_template": "{a", "answer_template": "x"}, "data.prompt_template"),
        ({"a": "b"}, {"prompt_template": "{a}"}, "Set both"),
        ({"messages": "hi"}, {}, "line 1: `messages` must be a list"),
        ({"messages": [{"role": "bot", "content": "a"}]}, {}, "line 1: .*role 'bot'"),
    ],
)
def test_bad_examples(tmp_path, record, settings, message):
    with pytest.raises(UserError, match=message):
        texts_of(tmp_path, [record], tokenizer="byte", **settings)


def test_a_chat_without_a_template(tmp_path):
    whole = "User: Hello\n\nAssistant: Hello\n\nUser: 2+2?\n\nAssistant: It is 4. \n\n"
    records = [{"messages": CHAT + CHAT[:1]}, {"messages": CHAT[:1]}, {"prompt": CHAT[:3], "completion": CHAT[3:]}]
    assert texts_of(tmp_path, records) == [(whole, " Hello\n\n It is 4. \n\n"), (whole, " It is 4. \n\n")]
    shared = {"id": "a", "conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yes"}]}
    assert texts_of(tmp_path, [shared]) == [("User: Hi\n\nAssistant: Yes\n\n", " Yes\n\n")]


@pytest.mark.slow
def test_smollm2s_template_gives_the_tokens_of_transformers(tmp_path, hub):
    from transformers import AutoTokenizer

    folder = hub("HuggingFaceTB/SmolLM2-135M-Instruct")
    data = scoring(write(tmp_path / "a.jsonl", jsonl([{"messages": CHAT}])), tokenizer=folder)
    reference = AutoTokenizer.from_pretrained(folder)
    [(tokens, scored)] = rows_of(data)
    assert tokens == reference.apply_chat_template(CHAT, return_dict=False)[:-1]  # Less the newline after the end.
    assert reference.decode(scored) == "Hello<|im_end|>It is 4. <|im_end|>"


def test_truncated_examples_keep_an_answer_and_are_reported(tmp_path):
    pairs = [("0123456", "AB"), ("0123456789", "AB"), ("0123456789", "ABCDEFGHIJ"), ("0", "ABCDEFGHIJKL")]
    records = [{"prompt": prompt, "completion": answer} for prompt, answer in pairs]
    with pytest.warns(UserWarning, match="3 of 4 examples are truncated to a context of 10.* 21 would hold"):
        rows = texts_of(tmp_path, records, ctx_len=10, overlong="truncate")
        data = scoring(tmp_path / "a.jsonl", ctx_len=10, overlong="truncate")
    assert [whole for whole, _ in rows] == ["0123456AB\n\n", "3456789AB\n\n", "56789ABCDEF", "0ABCDEFGHIJ"]
    assert "3 truncated" in data.describe()
    scored = sum(int((targets >= 0).sum()) for _, targets in data.val_dataloader())
    assert scored == sum(len(answer) for _, answer in rows) == 24


def test_whole_examples_are_held_out(tmp_path):
    path = write(tmp_path / "a.jsonl", jsonl({"prompt": f"{i:02}", "completion": "="} for i in range(40)))
    for val_tokens, first in (1000, 36), (15, 37), (14, 38), (1, 39):
        data = TokenData(path, val_tokens=val_tokens, micro_bsz=first, tokenizer="byte", holdout="end")
        assert [int(bytes(row[:2])) for row, _ in rows_of(data)] == list(range(first, 40))
        inputs, _ = next(iter(data.train_dataloader()))
        assert sorted(int(bytes(row[:2])) for row in inputs.tolist()) == list(range(first))


def new_model(**settings):
    torch.manual_seed(0)
    return LLaMA(vocab_size=256, n_layer=1, n_head=2, n_embd=16, **settings)


def test_padding_never_changes_the_loss(tmp_path):
    path, model, total, count = write(tmp_path / "a.jsonl", jsonl(PAIRS)), new_model(), 0.0, 0
    with torch.no_grad():
        for pair in PAIRS:
            tokens, start = (
                torch.tensor(list(f"{pair['prompt']}{pair['completion']}\n\n".encode())),
                len(pair["prompt"]),
            )
            total += float(F.cross_entropy(model(tokens[None, :-1])[0, start - 1 :], tokens[start:], reduction="sum"))
            count += len(tokens) - start
    for micro_bsz in (1, 7):
        data = scoring(path, tokenizer="byte", micro_bsz=micro_bsz)
        [metrics] = quiet_trainer().validate(model, data, verbose=False)
        assert metrics["val/loss"] == pytest.approx(total / count, abs=1e-5)
    answer_bytes = sum(len(pair["completion"]) for pair in PAIRS)
    assert data.derived_metrics(metrics)["val/bpb"] == pytest.approx(total / math.log(2) / answer_bytes, rel=1e-5)


def test_a_one_word_answer_can_be_right_without_its_end_token(tmp_path):
    path = write(tmp_path / "a.jsonl", jsonl({"prompt": "Which?", "completion": word} for word in "\0\0\0a"))
    model = new_model()
    torch.nn.init.zeros_(model.network.head.weight)  # So it always answers with id 0, and never stops.
    for score_end, accuracy in (True, 0), (False, 0.75):
        data = scoring(path, tokenizer="byte", score_end=score_end)
        assert quiet_trainer().test(model, data, verbose=False)[0]["test/accuracy"] == accuracy


def fit(tmp_path, name, steps, micro_bsz=2, accumulation=4, resume=False):
    data = TokenData(write(tmp_path / "a.jsonl", jsonl(PAIRS)), tokenizer="byte", micro_bsz=micro_bsz, epoch_steps=4)
    model, history, saver = new_model(), History(), RunCheckpoint(tmp_path / name)
    trainer = quiet_trainer(
        max_steps=steps,
        accumulate_grad_batches=accumulation,
        log_every_n_steps=1,
        callbacks=[history, FileLog(tmp_path / name), saver],
    )
    trainer.fit(model, data, ckpt_path=saver.latest() if resume else None)
    return model, read_rows(tmp_path / name, "train/loss")


def test_accumulation_and_resume_with_examples_of_unequal_length(tmp_path):
    model, rows = fit(tmp_path, "whole", 9)
    _, large = fit(tmp_path, "large", 9, micro_bsz=8, accumulation=1)
    assert [row["train/loss"] for row in large] == pytest.approx([row["train/loss"] for row in rows], abs=1e-5)
    assert [row["tokens"] for row in large] == [row["tokens"] for row in rows]
    assert rows[-1]["passes"] == 2
    fit(tmp_path, "broken", 3)
    resumed, _ = fit(tmp_path, "broken", 9, resume=True)
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), atol=0, rtol=0)
