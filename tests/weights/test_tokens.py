"""Added tokens get rows, and under LoRA the rows that the base model never learnt are trained and exported."""

import io

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from lm_modules import LLaMA, load
from lm_modules.data.tokenizers import from_record
from lm_modules.errors import UserError
from tests.harness import cli, read_rows
from tests.weights import tiny
from tests.weights.tuning import (
    ANSWER,
    OVER,
    TOKENS,
    TURN,
    adapter_config,
    chat_model,
    export,
    in_peft,
    tune,
    write_records,
)


def changed_rows(before, after):
    return (before != after).any(1).nonzero()[:, 0].tolist()


@pytest.mark.slow
def test_a_model_whose_end_token_has_twins_learns_to_stop(tmp_path, monkeypatch):
    import gguf

    base, run = chat_model(tmp_path / "base", untrained="twins", tie_word_embeddings=True), tmp_path / "run"
    tune(base, write_records(tmp_path)[0], run, "--lr.init=5e-3", "--lr.final=5e-3", steps=40)
    assert read_rows(run, "train/loss")[-1]["step"] == 40
    model = load(run)
    monkeypatch.setattr("sys.stdin", io.StringIO("3?\n"))
    reply = cli("chat", "--weights", run, "--temperature=0", "--max_tokens=12")
    assert reply.out == ANSWER + "\n" and "cut off" not in reply.err
    assert changed_rows(load(base).network.head.weight, model.network.head.weight) == [TURN, OVER]

    export(run, "gguf", tmp_path / "tuned.gguf")
    stored = {tensor.name: tensor.data for tensor in gguf.GGUFReader(tmp_path / "tuned.gguf").tensors}
    assert torch.equal(torch.tensor(stored["token_embd.weight"]), model.network.head.weight)


@pytest.mark.parametrize(
    ("kind", "untrained"),
    [
        ("llama", "zeros"),
        ("gpt2", "twins"),
        ("gemma2", "twins"),  # Wrapped and tied, with a scaled embedding and capped logits.
        ("gptj", "twins"),  # Wrapped, with a bias in its head.
    ],
)
@pytest.mark.slow
def test_the_rows_are_exported_as_they_were_trained(tmp_path, kind, untrained):
    base, run = chat_model(tmp_path / "base", kind, untrained), tmp_path / "run"
    tune(base, write_records(tmp_path)[0], run)
    export(run, "peft", tmp_path / "adapter")
    export(run, "hf", tmp_path / "merged")
    before, after = (AutoModelForCausalLM.from_pretrained(folder) for folder in (base, tmp_path / "merged"))
    assert changed_rows(before.get_output_embeddings().weight, after.get_output_embeddings().weight) == [TURN, OVER]
    assert TURN in changed_rows(before.get_input_embeddings().weight, after.get_input_embeddings().weight)
    for other in after, in_peft(base, tmp_path / "adapter"), load(tmp_path / "adapter"):
        tiny.assert_same_logits(other, load(run), TOKENS)


@pytest.mark.slow
def test_an_untrained_token_in_plain_documents_is_trained_too(tmp_path):
    base, notes = chat_model(tmp_path / "base", untrained="twins"), tmp_path / "notes.txt"
    notes.write_text("Yes, it is.<over>" * 40)
    tune(base, notes, tmp_path / "run", steps=2)
    assert OVER in changed_rows(load(base).network.head.weight, load(tmp_path / "run").network.head.weight)


@pytest.mark.slow
def test_a_model_that_knows_its_tokens_gets_a_plain_adapter_and_a_borrowed_template_does_not(tmp_path):
    chats = write_records(tmp_path)[0]
    for name, template in ("own", tiny.TEMPLATE), ("borrowed", None):
        base = chat_model(tmp_path / name, template=template)
        tune(base, chats, tmp_path / f"{name}-run", "--data.chat_template", tmp_path / "own", steps=1)
        export(tmp_path / f"{name}-run", "peft", tmp_path / f"{name}-adapter")
    assert "trainable_token_indices" not in adapter_config(tmp_path / "own-adapter")
    found = adapter_config(tmp_path / "borrowed-adapter")["trainable_token_indices"]
    assert found == {"model.embed_tokens": [TURN, OVER], "lm_head": [TURN, OVER]}


@pytest.mark.slow
def test_a_run_resumes_exactly_and_a_branch_keeps_its_rows(tmp_path):
    base, chats = chat_model(tmp_path / "base", untrained="twins"), write_records(tmp_path)[0]
    tune(base, chats, tmp_path / "whole", steps=4)
    tune(base, chats, tmp_path / "parts", steps=2)
    assert "Resuming" in tune(base, chats, tmp_path / "parts", steps=4).out
    whole, parts = (load(tmp_path / name).state_dict() for name in ("whole", "parts"))
    torch.testing.assert_close(parts, whole, atol=0, rtol=0)
    assert changed_rows(load(base).network.head.weight, whole["network.head.weight"]) == [TURN, OVER]
    last = tmp_path / "parts/checkpoints/step-4.ckpt"
    assert all(len(tensor) < 330 for tensor in torch.load(last)["state_dict"].values())  # The rest is frozen once.

    (tmp_path / "text.txt").write_text(tiny.TEXT * 5)
    tune(base, tmp_path / "text.txt", tmp_path / "branch", "--ckpt_path", last, steps=5)
    assert changed_rows(whole["network.head.weight"], load(tmp_path / "branch").network.head.weight) == [TURN, OVER]


@pytest.mark.parametrize("chunk", [2**24, 5 * tiny.VOCAB])
@pytest.mark.parametrize("kind", ["llama", "nanogpt", "rwkv", "hf-gemma2"])
def test_the_rows_get_the_gradient_of_the_whole_matrix(kind, chunk, monkeypatch):
    monkeypatch.setattr("lm_modules.ops.loss.CPU_CHUNK", chunk)
    monkeypatch.setattr("lm_modules.models.rwkv.model.LOGIT_PENALTY", 0.0)
    ids = tiny.TOKENS[0, 2:5].unique().tolist()
    model, whole = tiny.ours(kind, lora_rank=2, lora_tokens=ids), tiny.ours(kind)
    whole.network.load_state_dict(model.plain_weights(model.state_dict()))
    inputs, targets = tiny.TOKENS[:, :-1], tiny.TOKENS[:, 1:].clone()
    targets[1, :4] = -100
    expected = F.cross_entropy(whole(inputs).mT, targets, reduction="sum")
    expected.backward()
    trained = {name: x for name, x in model.network.named_modules() if name.endswith("token_rows")}
    assert trained
    for loss in model.loss((inputs, targets)).loss, -model.log_probs(inputs, targets).sum():
        model.zero_grad()
        loss.backward()
        torch.testing.assert_close(loss, expected)
        for name, rows in trained.items():
            gradient = whole.network.get_parameter(name.replace("token_rows", "weight")).grad
            torch.testing.assert_close(rows.weight.grad, gradient[ids] * rows.scale, atol=1e-4, rtol=1e-4)
        first = next(x for name, x in model.network.named_parameters() if "lora_A" in name)
        assert first.grad.any()


@pytest.mark.parametrize(
    "settings", [{"lora_tokens": [tiny.VOCAB]}, {"lora_tokens": [1, 1]}, {"lora_tokens": [1], "lora_rank": 0}]
)
def test_impossible_ids_are_refused(settings):
    with pytest.raises(UserError, match="lora_tokens"):
        tiny.ours("llama", **{"lora_rank": 2} | settings)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("llama", {}), ("llama", {"vocab_size": 48}), ("nanogpt", {"n_positions": 41}), ("rwkv", {}), ("hf-gptj", {})],
)
def test_added_tokens_get_rows_and_change_no_other_logit(tmp_path, kind, settings):
    model = tiny.ours(kind, **settings)
    path = tiny.save_checkpoint(model, tmp_path / "a.ckpt")
    grown = load(path, added_tokens=["cat", "a dog"])
    assert from_record(grown.tokenizer_record).encode("a dogcat") == [42, 41]
    assert grown.vocab_size == settings.get("vocab_size", 43)
    before, after = tiny.logits(model)[..., :41], tiny.logits(grown)
    torch.testing.assert_close(after[..., :41], before)
    torch.testing.assert_close(after[..., 42], before.mean(-1))
    if kind == "llama":
        rows = grown.network.emb.weight
        torch.testing.assert_close(rows[41], rows[[tiny.CHARS.index(char) for char in "cat"]].mean(0))

    again = load(tiny.save_checkpoint(tiny.noisy(grown), path.with_name("b.ckpt")), added_tokens=["cat"])
    tiny.assert_same_logits(again, grown, torch.tensor([[41, 42]]), atol=0)


def test_added_tokens_need_a_tokenizer(tmp_path):
    with pytest.raises(UserError, match="added_tokens needs the tokenizer"):
        load(
            tiny.save_checkpoint(LLaMA(vocab_size=tiny.VOCAB, n_layer=1, n_embd=16), tmp_path / "a.ckpt"),
            added_tokens=["a"],
        )
