"""Our own files, and those of RWKV-LM, nanoGPT and lit-llama."""

import json
import os
import pickle

import pytest
import torch
from safetensors.torch import save_file

from lm_modules import LLaMA, load
from lm_modules.callbacks import EpochCheckpoint, RunCheckpoint
from lm_modules.errors import UserError
from lm_modules.weights.loading import open_weights
from tests.capped import refusal
from tests.harness import loader, quiet_trainer, shifted
from tests.weights import tiny


def plain(model):
    return model.plain_weights(model.state_dict())


@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.parametrize("kind", ["rwkv", "llama", "nanogpt", "hf-gpt2"])
@pytest.mark.slow
def test_all_that_a_run_writes_loads(tmp_path, kind, lora_rank):
    model = tiny.ours(kind, lora_rank=lora_rank, weight_decay=0.3)
    callbacks = [EpochCheckpoint(tmp_path), RunCheckpoint(tmp_path)]
    quiet_trainer(max_epochs=1, callbacks=callbacks).fit(model, loader(shifted(tiny.TOKENS[None])))
    (epoch,) = tmp_path.glob("*-0.pth")
    for source in (tmp_path, tmp_path / "checkpoints", tmp_path / "checkpoints/step-1.ckpt", epoch):
        loaded = load(source)
        tiny.assert_same_logits(loaded, model.eval(), atol=1e-4 if lora_rank else 0)
        assert loaded.settings == model.settings | {"lora_rank": 0, "lora_targets": None}
        assert loaded.tokenizer_record == model.tokenizer_record
        assert not loaded.training
        assert all(weight.requires_grad for weight in loaded.parameters())


@pytest.mark.parametrize(
    "settings",
    [
        {"version": 4, "n_layer": 1, "n_ffn": 40},
        {"version": 4, "pre_ffn": True, "head_qk": 8},
        {"version": 5, "head_size": 8},
        {"version": 6, "head_size": 16, "ranks": {"mix": 4, "w": 6}},
        {"version": 7, "head_size": 8, "ranks": {"w": 3, "a": 4, "v": 5, "g": 6}},
    ],
)
def test_only_a_pth_is_given(tmp_path, settings):
    model = tiny.ours("rwkv", **settings).bfloat16()
    torch.save({f"_forward_module.{name}": x for name, x in plain(model).items()}, tmp_path / "any.pth")
    loaded = load(tmp_path / "any.pth", ctx_len=32)
    assert loaded.settings == model.settings
    assert loaded.tokenizer_record is None
    tiny.assert_same_logits(loaded, model.float(), atol=0)


@pytest.mark.parametrize("kind", ["llama", "nanogpt"])
def test_our_pth_without_its_json_needs_the_heads(tmp_path, kind):
    model = tiny.ours(kind)
    torch.save(plain(model), tmp_path / "alone-3.pth")
    with pytest.raises(UserError, match="--model.n_head"):
        load(tmp_path / "alone-3.pth")
    with pytest.warns(UserWarning, match="defaults stand for"):
        tiny.assert_same_logits(load(tmp_path / "alone-3.pth", n_head=4), model, atol=0)


def test_a_nanogpt_folder_with_biases_and_masks_in_the_older_file_format(tmp_path):
    model = tiny.ours("nanogpt", bias=True, n_head=2)
    tensors = tiny.to_nanogpt(plain(model)) | {"transformer.h.0.attn.bias": torch.ones(1, 1, 32, 32).tril()}
    content = {"model": tensors, "model_args": {"n_head": 2, "dropout": 0.2}, "config": {"dataset": "x"}}
    torch.save(content, tmp_path / "ckpt.pt", _use_new_zipfile_serialization=False)
    loaded = load(tmp_path)
    assert loaded.settings == model.settings | {"dropout": 0.2}
    tiny.assert_same_logits(loaded, model, atol=0)


def test_lit_llama_heads_are_asked_for_unless_the_size_is_published(tmp_path):
    model = tiny.ours("llama", n_kv_head=4)
    save_file(tiny.to_lit_llama(plain(model), 4), tmp_path / "small.safetensors")
    for n_head, message in (None, "--model.n_head"), (3, "does not divide"):
        with pytest.raises(UserError, match=message):
            load(tmp_path / "small.safetensors", n_head=n_head)
    tiny.assert_same_logits(load(tmp_path / "small.safetensors", n_head=4), model, atol=0)

    with torch.device("meta"):
        large = LLaMA(size="7B", vocab_size=32_000)
    shapes = tiny.to_lit_llama(plain(large), 32)
    torch.save({name: torch.ones(()).expand(x.shape) for name, x in shapes.items()}, tmp_path / "lit-llama.pth")
    with torch.device("meta"):
        assert open_weights(tmp_path / "lit-llama.pth").build(size="7B").settings == large.settings


def test_built_on_meta_it_stays_empty_and_survives_pickling(tmp_path):
    model = tiny.ours("llama", n_kv_head=4)
    torch.save(tiny.to_lit_llama(plain(model), 4), tmp_path / "a.pth")
    with torch.device("meta"):
        empty = open_weights(tmp_path / "a.pth", n_head=4).build()
    assert all(weight.is_meta for weight in empty.parameters())
    copy = pickle.loads(pickle.dumps(empty))
    copy.materialize()
    tiny.assert_same_logits(copy, model, atol=0)


def test_an_architecture_of_the_users_own(tmp_path):
    class Mine(LLaMA):
        architecture = "mine"

    model = Mine(vocab_size=tiny.VOCAB, n_layer=1, n_embd=8)
    assert type(load(tiny.save_checkpoint(model, tmp_path / "a.ckpt"))) is Mine


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("name", ["a.pth", "plain.pkl", "pytorch_model.bin"])
def test_no_file_runs_code(tmp_path, name):
    path, content = tmp_path / name, {"emb.weight": Trap(tmp_path / "ran")}
    path.write_bytes(pickle.dumps(content)) if name == "plain.pkl" else torch.save(content, path)
    (tmp_path / "config.json").write_text(json.dumps(tiny.config_of("llama")))
    with pytest.raises(UserError, match="could run code|holds no weights"):
        load(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("save", [torch.save, save_file])
def test_a_file_cut_anywhere_is_refused(tmp_path, save):
    path = tmp_path / "a.pth"
    save(plain(tiny.ours("rwkv")), path)
    size = path.stat().st_size
    for length in (size - 1, size // 2, 100, 9, 1, 0):
        os.truncate(path, length)
        with pytest.raises(UserError, match="a.pth is (truncated|empty|no weights file)"):
            load(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"To be, or not to be", "no weights file"),
        (b"GGUF\3\0\0\0", "GGUF"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<!DOCTYPE html>", "web page"),
        ([1, 2], "no state dict"),
        ({"epoch": 3}, "'epoch' is not a tensor"),
        ({"state_dict": {"fc.weight": torch.ones(2, 2)}}, "such as fc.weight"),
        ({"transformer.wpe.weight": torch.ones(2, 2)}, "incomplete"),
        ({"state_dict": {"a": torch.ones(1)}, "lm_modules": "?"}, "record of the model"),
    ],
)
def test_foreign_files(tmp_path, content, message):
    path = tmp_path / "a.pth"
    path.write_bytes(content) if isinstance(content, bytes) else torch.save(content, path)
    with pytest.raises(UserError, match=message):
        load(path)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda record, tensors: record.update(format_version=2), "format version 2.*Upgrade"),
        (lambda record, tensors: record.update(architecture="os.system"), "does not have"),
        (lambda record, tensors: record["settings"].update(window=3), "setting window"),
        (lambda record, tensors: record["settings"].update(n_layer="2"), "do not match the settings"),
        (lambda record, tensors: record["settings"].update(n_ffn=7), r"is \[48, 32\], not \[7, 32\]"),
        (lambda record, tensors: tensors.pop("network.norm.weight"), "has no norm.weight"),
        (lambda record, tensors: tensors.update({"network.x": torch.ones(1)}), "x has no place"),
        (lambda record, tensors: tensors.update({"network.norm.weight": torch.ones(32).char()}), "quantized"),
    ],
)
def test_a_checkpoint_that_does_not_add_up(tmp_path, spoil, message):
    path = tiny.save_checkpoint(tiny.ours("llama"), tmp_path / "a.ckpt")
    content = torch.load(path)
    spoil(content["lm_modules"], content["state_dict"])
    torch.save(content, path)
    with pytest.raises(UserError, match=message):
        load(path)


def test_an_absurd_size_is_refused_at_once(tmp_path):
    checkpoint = torch.load(path := tiny.save_checkpoint(tiny.ours("llama"), tmp_path / "a.ckpt"))
    checkpoint["lm_modules"]["settings"]["n_layer"] = 10**6
    torch.save(checkpoint, path)
    message = refusal("export", "--weights", path, "--format=hf", "--out", tmp_path / "out", seconds=5)
    assert "the limit is 2,048" in message
