"""The model that a loaded checkpoint builds: with other settings, with more layers, or as a user's subclass."""

import json
import shutil
import warnings

import pytest
import torch

from lm_modules import RWKV, LLaMA, NanoGPT, load
from lm_modules.errors import UserError
from lm_modules.models.filling import empty
from lm_modules.weights.loading import open_weights
from tests.weights import tiny

SIZES = {"vocab_size": tiny.VOCAB, "n_layer": 1, "n_embd": 16, "n_ffn": 16}


class Student(LLaMA):
    def __init__(self, teacher=None, alpha=0.5, width=3, **kwargs):
        super().__init__(**kwargs)
        second = load(teacher) if teacher else NanoGPT(vocab_size=tiny.VOCAB, n_layer=1, n_embd=8)
        self.teacher, self.alpha = second.requires_grad_(False), alpha
        self.probe = torch.nn.Linear(16, width)


@pytest.fixture
def student(tmp_path):
    teacher = tiny.save_checkpoint(tiny.ours("nanogpt"), tmp_path / "teacher.ckpt")
    return Student(str(teacher), alpha=0.25, **SIZES).eval()


@pytest.mark.parametrize("kind", ["checkpoint", "epoch"])
def test_it_loads_as_its_own_class_or_as_the_plain_one(tmp_path, student, kind):
    path = tiny.save_checkpoint(student, tmp_path / "a.ckpt")
    if kind == "epoch":
        torch.save(student.plain_weights(student.state_dict()), path := tmp_path / "a-1.pth")
        (tmp_path / "a.json").write_text(json.dumps(student.record()))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        loaded = load(path, Student)
    torch.testing.assert_close(loaded.state_dict(), student.state_dict(), atol=0, rtol=0)
    assert (loaded.alpha, load(path, Student, alpha=0.75).alpha) == (0.25, 0.75)
    with pytest.raises(UserError, match=r"probe.bias is \[3\], not \[4\]"):
        load(path, Student, width=4)

    (tmp_path / "teacher.ckpt").unlink()
    with pytest.warns(UserWarning, match="without the trained probe.bias, probe.weight, for which LLaMA"):
        plain = load(path)
    assert type(plain) is LLaMA
    assert "alpha" not in plain.settings
    tiny.assert_same_logits(plain, student, atol=0)


def test_built_empty_only_its_networks_wait_for_their_values(tmp_path, student):
    with empty():
        loaded = open_weights(tiny.save_checkpoint(student, tmp_path / "a.ckpt"), Student).build()
    assert {name.partition(".")[0] for name, x in loaded.named_parameters() if x.is_meta} == {"network", "teacher"}
    loaded.materialize()
    torch.testing.assert_close(loaded.state_dict(), student.state_dict(), atol=0, rtol=0)


def test_a_teacher_comes_from_the_constructor_unless_that_builds_a_fresh_one(tmp_path, student):
    other = tiny.ours("nanogpt", n_layer=1)
    path = tiny.save_checkpoint(student, tmp_path / "a.ckpt")
    loaded = load(path, Student, teacher=tiny.save_checkpoint(other, tmp_path / "other.ckpt"))
    tiny.assert_same_logits(loaded.teacher, other, atol=0)

    fresh = Student(**SIZES).eval()
    tiny.assert_same_logits(load(tiny.save_checkpoint(fresh, path), Student).teacher, fresh.teacher, atol=0)


def test_a_checkpoint_of_version_0_1_with_a_setting_that_the_subclass_added(tmp_path, student):
    path = tiny.save_checkpoint(student, tmp_path / "a.ckpt")
    content = torch.load(path)
    for key in ("own_settings", "own_weights", "generation"):
        del content["lm_modules"][key]
    content["lm_modules"]["settings"]["no_argument"] = 1
    torch.save(content, path)
    loaded = load(path, Student, alpha=0.75)
    assert loaded.alpha == 0.75
    assert torch.equal(loaded.probe.weight, student.probe.weight)
    with pytest.warns(UserWarning, match="trained probe.bias, probe.weight, for"):
        tiny.assert_same_logits(load(path), student, atol=0)


def test_plain_weights_start_a_subclass_and_say_what_is_fresh(tmp_path):
    path = tiny.save_checkpoint(LLaMA(**SIZES), tmp_path / "a.ckpt")
    with pytest.warns(UserWarning, match="has no probe.bias, probe.weight, which Student starts afresh"):
        assert type(load(path, Student)) is Student


def test_no_file_chooses_an_optimiser_or_an_objective(tmp_path):
    model = LLaMA(**SIZES, objective="dpo", optimizer={"class_path": "torch.optim.SGD"})
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        settings = load(tiny.save_checkpoint(model, tmp_path / "a.ckpt")).settings
    assert (settings["objective"], settings["optimizer"]) == ("lm", "adamw")


def test_plain_rwkv_weights_gain_a_state_or_more_blocks(tmp_path):
    model = tiny.ours("rwkv", version=7)
    torch.save(model.plain_weights(model.state_dict()), tmp_path / "a.pth")
    tiny.assert_same_logits(load(tmp_path / "a.pth", state_tuning=True), model, atol=1e-6)
    deeper = open_weights(tmp_path / "a.pth").build(partial=True, n_layer=3)
    tiny.assert_same_logits(deeper, model, atol=1e-6)  # A fresh block's outputs start at zero.
    with pytest.raises(UserError, match="blocks.1.* has no place"):
        open_weights(tmp_path / "a.pth").build(partial=True, n_layer=1)


def test_keywords_override_training_settings_but_not_sizes(tmp_path):
    path = tiny.save_checkpoint(tiny.ours("llama", compile=True), tmp_path / "a.ckpt")
    settings = load(path, weight_decay=0.5, ctx_len=8, n_layer=2).settings
    assert (settings["weight_decay"], settings["ctx_len"], settings["n_positions"]) == (0.5, 8, 32)
    assert settings["compile"] is False
    for change, message in [
        ({"n_layer": 3}, "n_layer 2, not 3"),
        ({"size": "7B"}, "not 7B"),
        ({"version": 7}, "no setting version"),
        ({"model_class": RWKV}, "holds a LLaMA, not a RWKV"),
    ]:
        with pytest.raises(UserError, match=message):
            load(path, **change)


def test_the_fingerprint_follows_the_content(tmp_path):
    model = tiny.ours("nanogpt")
    first = tiny.save_checkpoint(model, tmp_path / "a.ckpt")
    copy = shutil.copy(first, tmp_path / "b.ckpt")
    model.network.ln_f.weight.data += 1e-3
    other = tiny.save_checkpoint(model, tmp_path / "c.ckpt")
    assert open_weights(first).fingerprint == open_weights(copy).fingerprint != open_weights(other).fingerprint
