"""Distillation: its loss against TRL's and against whole logits, and what it does with the teacher."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from lm_modules import Batch, LLaMA, load
from lm_modules.data.tokenizers import from_record
from lm_modules.errors import UserError
from lm_modules.objectives import Distill
from lm_modules.ops import divergence
from tests.data.templates import require_trl
from tests.harness import loader, quiet_trainer
from tests.models.tiny import gradients, masked_rows, packed, padded
from tests.weights.tiny import save_checkpoint

from .tiny import LETTERS, NAMES, VOCAB, data_of, make, save, write_prompts


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("distill")
    for name in ("qwen35", "gemma", "head_qk", "chunks"):
        save(name, folder / f"{name}.ckpt")
    save("nanogpt", folder / "dropout.ckpt", dropout=0.5)
    write_prompts(folder / "prompts.jsonl")
    return folder


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(divergence, "CPU_CHUNK", 5 * VOCAB * divergence._COPIES)
    torch.manual_seed(0)


def from_logits(student, teacher, beta, temperature):
    s, t = (student / temperature).softmax(-1), (teacher / temperature).softmax(-1)

    def kl(p, q):
        return F.kl_div(q.log(), p, reduction="sum")

    if beta in (0, 1):
        return kl(s, t) if beta else kl(t, s)
    return beta * kl(t, beta * t + (1 - beta) * s) + (1 - beta) * kl(s, beta * t + (1 - beta) * s)


def assert_loss_of_whole_logits(model, teacher, found, inputs, targets, beta, temperature):
    scored = targets != -100
    wanted = from_logits(model(inputs)[scored], teacher(inputs)[scored].detach(), beta, temperature)
    torch.testing.assert_close(found, wanted, atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(gradients(model, found), gradients(model, wanted), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("student", "teacher"),
    [(name, "qwen35") for name in NAMES if "gpt2" not in name]
    + [("rwkv7", name) for name in ("gemma", "head_qk", "chunks", "dropout")],
)
def test_any_student_learns_from_any_teacher(student, teacher, folder):
    path = folder / f"{teacher}.ckpt"
    model = make(student, objective=Distill(path, beta=0.3, temperature=2.0)).train()
    model.teacher.load_state_dict(load(path).state_dict())  # `make` has added noise.
    inputs, targets = padded(masked_rows(4))
    assert_loss_of_whole_logits(model, load(path), model.loss(Batch(inputs, targets)).loss, inputs, targets, 0.3, 2.0)


def test_packed_rows_have_the_loss_of_separate_ones(folder):
    model, rows = make("llama", objective=Distill(folder / "chunks.ckpt")), masked_rows(6)
    torch.testing.assert_close(model.loss(packed(rows)).loss, model.loss(Batch(*padded(rows))).loss)


@pytest.mark.parametrize("name", ["rwkv7", "lora", "mamba"])
def test_on_policy_it_is_the_reverse_kl_on_the_students_samples(name, folder):
    model = make(name, objective=Distill(folder / "gemma.ckpt", on_policy=True, max_new_tokens=9))
    batch = next(iter(data_of(folder / "prompts.jsonl", micro_bsz=5).train_dataloader()))
    scores, rows = model.loss(batch), []
    for each in batch.prompts.rollouts:
        masked = [-100] * (len(each.prompt.ids) - 1)
        rows.append((torch.tensor(each.prompt.ids + each.ids[:-1]), torch.tensor(masked + each.ids)))
    assert scores.count == sum(len(each.ids) for each in batch.prompts.rollouts) > 20
    assert_loss_of_whole_logits(model, model.teacher, scores.loss, *padded(rows), 1, 1.0)


@pytest.mark.slow
@pytest.mark.parametrize("beta", [0, 0.3, 1])
@pytest.mark.parametrize("temperature", [1, 2])
def test_the_loss_and_its_gradient_are_trls(beta, temperature, tmp_path):
    require_trl()
    from trl.trainer.distillation_trainer import _chunked_divergence_loss

    path = save("llama", tmp_path / "teacher.ckpt", n_embd=16)
    model = make("llama", objective=Distill(path, beta=beta, temperature=temperature))
    inputs, targets = padded(masked_rows(4))
    networks = model.network, model.teacher.network
    hidden, heads = [each.features(inputs, None) for each in networks], [each.head.weight for each in networks]
    wanted = _chunked_divergence_loss(*hidden, *heads, (targets != -100).long(), beta, temperature=temperature)[0]
    found = model.training_step(Batch(inputs, targets))
    torch.testing.assert_close(found, wanted, atol=1e-5, rtol=0)
    torch.testing.assert_close(gradients(model, found), gradients(model, wanted), atol=1e-5, rtol=0)


@pytest.mark.parametrize(("student", "teacher"), [("llama", "gemma"), ("gemma", "qwen35")])
def test_no_tensor_holds_the_logits_of_more_than_a_chunk(student, teacher, folder):
    rows = []

    class Logits(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.shape[-1:] == (VOCAB,) and result.shape != (32, VOCAB):
                rows.append(result.numel() // VOCAB)
            return result

    model, tokens = make(student, objective=Distill(folder / f"{teacher}.ckpt")), torch.randint(VOCAB, (2, 20))
    with Logits():
        model.loss(Batch(tokens, tokens)).loss.backward()
    assert max(rows) == 5


def test_the_teacher_is_frozen_is_in_no_checkpoint_and_is_known_on_resume(folder, tmp_path):
    def fit(teacher, steps, **options):
        model = LLaMA(vocab_size=VOCAB, n_layer=1, n_embd=16, n_head=2, objective=Distill(teacher))
        trainer = quiet_trainer(max_steps=steps)
        trainer.fit(model, loader([padded(masked_rows(4))] * 2), **options)
        return model, trainer

    model, trainer = fit(folder / "qwen35.ckpt", 2)
    torch.testing.assert_close(model.teacher.state_dict(), load(folder / "qwen35.ckpt").state_dict(), atol=0, rtol=0)
    trainer.save_checkpoint(tmp_path / "student.ckpt")
    saved = torch.load(tmp_path / "student.ckpt", weights_only=True)
    assert all(name.startswith("network.") for name in saved["state_dict"]) and str(folder) not in str(saved)

    moved = tmp_path / "moved.ckpt"
    moved.write_bytes((folder / "qwen35.ckpt").read_bytes())
    assert fit(moved, 4, ckpt_path=tmp_path / "student.ckpt")[1].global_step == 4
    with pytest.raises(UserError, match="trained with another teacher than .*gemma.ckpt"):
        fit(folder / "gemma.ckpt", 4, ckpt_path=tmp_path / "student.ckpt")


def test_another_vocabulary_is_refused_by_name_and_padding_is_not(tmp_path):
    def check(teacher):
        save_checkpoint(teacher, tmp_path / "teacher.ckpt")
        model = make("llama", objective=Distill(tmp_path / "teacher.ckpt"))
        quiet_trainer(max_steps=1).fit(model, loader([padded(masked_rows(4))]))

    teacher = make("llama", vocab_size=32)
    check(teacher)
    teacher.tokenizer_record = from_record({"kind": "char", "chars": "A" + LETTERS}).record()
    with pytest.raises(UserError, match="teacher.ckpt has another vocabulary than the student: id 0 is 'A' there"):
        check(teacher)
    teacher.tokenizer_record = None
    with pytest.raises(UserError, match="it has 32 ids, and the student 23"):
        check(teacher)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"teacher": None}, "needs a teacher"),
        ({"teacher": "./nowhere"}, "The teacher does not open"),
        ({"beta": 2}, "beta must be from 0 to 1"),
        ({"temperature": 0}, "temperature must be"),
        ({"max_new_tokens": 8}, "max_new_tokens is a setting of on_policy"),
    ],
)
def test_bad_settings_are_refused_by_name(settings, message, folder):
    with pytest.raises(UserError, match=message):
        Distill(**{"teacher": folder / "qwen35.ckpt"} | settings)
