"""QLoRA and 8-bit Adam, against bitsandbytes' own layers and optimiser."""

import copy
import json
import re
import sys
from unittest import mock

import pytest
import torch
from torch import nn

from lm_modules import HuggingFaceLM, load
from lm_modules.commands.loading import load_onto_device, open_model
from lm_modules.errors import UserError
from lm_modules.inference.generation import generate
from lm_modules.models import filling, lora
from lm_modules.models.layers.quantized import NF4Matrix
from lm_modules.models.optimizer import build_optimizer
from lm_modules.ops import nf4
from lm_modules.weights.loading import open_weights
from tests.harness import cli, read_rows
from tests.models.huggingface.families import tiny_model
from tests.models.tiny import NETWORKS, noisy
from tests.weights import tiny
from tests.weights.tuning import TOKENS, chat_model, export, in_peft, trained, tune, write_records

QLORA = {"lora_rank": 2, "frozen_dtype": "nf4"}
on_cuda = [pytest.mark.gpu, pytest.mark.standin]


def rounded(matrix):
    functional = nf4.import_bitsandbytes().functional
    return functional.dequantize_4bit(*functional.quantize_4bit(matrix.detach(), quant_type="nf4"))


def with_rounded_blocks(model, folder):
    """transformers' model with each projection of its blocks as bitsandbytes rounds it, also saved."""
    for name, weight in model.named_parameters():
        if ".layers." in name and name.endswith("proj.weight"):
            weight.data = rounded(weight)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("shape", [(48, 64), (7, 10), (3, 4, 32)])
def test_the_bytes_are_those_of_bitsandbytes_and_of_the_naive_version(shape, monkeypatch):
    torch.manual_seed(0)
    values = torch.randn(shape)
    values.view(-1)[:64] = 0
    packed = nf4.quantize(values)
    assert nf4._is_usable(values.device) and len(packed) == nf4.packed_size(shape)
    assert torch.equal(nf4.dequantize(packed, shape, torch.float32), rounded(values))
    monkeypatch.setattr(nf4, "_is_usable", lambda device: False)
    assert torch.equal(nf4.dequantize(nf4.quantize(values), shape, torch.float32), rounded(values))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=on_cuda)])
@pytest.mark.parametrize("name", [name for name in NETWORKS if name not in ("rwkv5", "rwkv6")])
def test_qlora_is_lora_on_the_rounded_matrices(tmp_path, name, device):
    base = tiny.save_checkpoint(noisy(name), tmp_path / "base.ckpt")
    model, plain = trained(load(base, **QLORA)), load(base, lora_rank=2)
    plain.load_state_dict({key: x for key, x in model.state_dict().items() if lora.is_adapter(key)}, strict=False)
    for key, weight in plain.named_parameters():
        if key.endswith("base_layer.weight"):
            weight.data = rounded(weight)
    batch, found = (tiny.TOKENS[:, :-1] % 23, tiny.TOKENS[:, 1:] % 23), []
    for each, place in (copy.deepcopy(model), device), (plain, "cpu"):
        loss = each.to(place).training_step([x.to(place) for x in batch])
        found.append(
            [x.cpu() for x in (loss, *torch.autograd.grad(loss, [w for w in each.parameters() if w.requires_grad]))]
        )
    torch.testing.assert_close(*found, atol=1e-5, rtol=1e-4)
    tiny.assert_same_logits(load(tiny.save_checkpoint(model, tmp_path / "a.ckpt")), plain, batch[0])
    assert list(generate(model, [1, 2], 12, temperature=0)) == list(generate(plain, [1, 2], 12, temperature=0))


@pytest.mark.parametrize("family", ["gemma3", "gpt2", "mamba", "qwen3_moe", "gpt_oss", "phi"])
def test_a_wrapped_model_and_its_experts(tmp_path, family):
    from peft import PeftModel

    reference = tiny_model(family)
    reference.save_pretrained(tmp_path / "base")
    model = trained(load(tmp_path / "base", HuggingFaceLM, **QLORA))
    layers = [name for name, layer in model.network.model.named_modules() if isinstance(layer, NF4Matrix)]
    assert layers and ("moe" not in family or any("experts" in name for name in layers))
    for name in layers:
        weight = reference.get_parameter(lora.plain_name(f"{name}.weight"))
        weight.data = rounded(weight)
    with lora.without_adapters(model.network):
        tiny.assert_same_logits(model, reference)

    checkpoint = tiny.save_checkpoint(model, tmp_path / "a.ckpt")
    tiny.assert_same_logits(load(checkpoint), model)
    tiny.assert_same_logits(load(checkpoint, **QLORA), model)
    export(checkpoint, "peft", tmp_path / "adapter")
    tiny.assert_same_logits(PeftModel.from_pretrained(reference, tmp_path / "adapter"), model)


def test_the_whole_matrices_are_never_in_the_model(tmp_path):
    base = chat_model(tmp_path / "base", hidden_size=64, intermediate_size=128)
    with filling.empty():
        model = open_weights(base, **QLORA).build(**QLORA)
    frozen = [
        weight for weight in model.network.blocks.parameters() if not weight.requires_grad and weight.numel() > 64
    ]
    assert {weight.dtype for weight in frozen} == {torch.uint8}
    matrices = [weight for weight in load(base).network.blocks.parameters() if weight.ndim == 2]
    assert sum(weight.nbytes for weight in frozen) < sum(2 * weight.numel() for weight in matrices) / 3


@pytest.mark.slow
def test_sft_and_dpo_resume_exactly_and_export_both_stages(tmp_path):
    base, (chats, pairs) = chat_model(tmp_path / "base"), write_records(tmp_path)
    log = ("--trainer.log_every_n_steps=1", "--lr.decay=constant")
    for run, steps in ("sft", 5), ("parts", 2), ("parts", 5):
        tune(
            base, chats, tmp_path / run, *log, "--lr.init=1e-3", "--lr.final=1e-3", overlays=["qlora.yaml"], steps=steps
        )
    whole, parts = (open_weights(tmp_path / run).adapter.pairs for run in ("sft", "parts"))
    torch.testing.assert_close(whole, parts, atol=0, rtol=0)

    # Rounding the merged weights again would undo so small a first stage.
    first = load(tmp_path / "sft")
    start = with_rounded_blocks(tiny.theirs("llama", vocab_size=330), tmp_path / "rounded")
    assert not torch.allclose(tiny.logits(first, TOKENS), tiny.logits(start, TOKENS), atol=0.01)
    tiny.assert_same_logits(load(tmp_path / "sft", **QLORA), first, TOKENS)
    for steps in 1, 3:
        tune(tmp_path / "sft", pairs, tmp_path / "dpo", *log, overlays=["qlora.yaml", "dpo.yaml"], steps=steps)
    losses = [row["train/loss"] for row in read_rows(tmp_path / "dpo", "train/loss")]
    assert losses[0] == pytest.approx(0.693147, abs=1e-5) and losses[2] < 0.69
    model = load(tmp_path / "dpo")
    export(tmp_path / "dpo", "peft", tmp_path / "adapter")
    tiny.assert_same_logits(in_peft(tmp_path / "rounded", tmp_path / "adapter"), model, TOKENS)
    tiny.assert_same_logits(load(tmp_path / "adapter", **QLORA), model, TOKENS)

    assert "rounded to NF4" in export(tmp_path / "dpo", "hf", tmp_path / "merged").err
    assert "rounded to NF4" in (tmp_path / "merged/README.md").read_text()
    tiny.assert_same_logits(load(tmp_path / "merged"), model, TOKENS)
    with pytest.raises(UserError, match="would round its training away"):
        load(tmp_path / "merged", **QLORA)
    assert "NF4" not in export(tmp_path / "adapter", "hf", tmp_path / "original").err
    tiny.assert_same_logits(load(tmp_path / "original"), in_peft(base, tmp_path / "adapter"), TOKENS)
    scores = json.loads(cli("validate", "--weights", tmp_path / "sft", "--data.path", chats).out.splitlines()[-1])
    assert 0 < scores["val/loss"] < 10


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=on_cuda)])
def test_a_qlora_run_samples_in_nf4_on_a_gpu_or_on_request(tmp_path, device):
    tuned = trained(load(chat_model(tmp_path / "base"), **QLORA))
    checkpoint = str(tiny.save_checkpoint(tuned, tmp_path / "a.ckpt"))
    weights, model = open_model(checkpoint, None, {"frozen_dtype": "nf4"} if device == "cpu" else {}, device=device)
    load_onto_device(weights, model, device, None, None)
    assert torch.uint8 in {weight.dtype for weight in model.parameters()}
    found, wanted = tiny.logits(model, TOKENS.to(device)).cpu(), tiny.logits(tuned, TOKENS)
    assert (found - wanted).norm() < (1e-5 if device == "cpu" else 2e-2) * wanted.norm()
    assert len(list(generate(model, [1, 2], 12, temperature=0))) == 12

    scoring = ("test", "--weights", checkpoint, "--data.path", write_records(tmp_path)[0], "--trainer.accelerator")
    merged = json.loads(cli(*scoring, "cpu").out.splitlines()[-1])
    request = ["--model.frozen_dtype=nf4"] if device == "cpu" else []
    with mock.patch.object(nf4, "nf4_matmul", wraps=nf4.nf4_matmul) as matmul:
        packed = json.loads(cli(*scoring, device, *request).out.splitlines()[-1])
    assert matmul.called
    assert packed["test/loss"] == pytest.approx(merged["test/loss"], rel=1e-5 if device == "cpu" else 1e-2)


def test_8_bit_adam_is_that_of_bitsandbytes_and_close_to_adamw():
    changes = {}
    for name in "adamw", "adamw8bit", "theirs":
        model = noisy("llama", n_embd=64, optimizer="adamw" if name == "adamw" else "adamw8bit")
        start = nn.utils.parameters_to_vector(model.parameters()).detach()
        optimizer = build_optimizer(model.network, model.config)
        step = nf4.import_bitsandbytes().optim.AdamW8bit.step if name == "theirs" else type(optimizer).step
        for _ in range(6):
            optimizer.zero_grad()
            model.training_step((tiny.TOKENS[:, :-1] % 23, tiny.TOKENS[:, 1:] % 23)).backward()
            step(optimizer)
        size = sum(x.nbytes for state in optimizer.state.values() for x in state.values() if torch.is_tensor(x))
        changes[name] = nn.utils.parameters_to_vector(model.parameters()).detach() - start, size
    assert torch.equal(changes["adamw8bit"][0], changes["theirs"][0])
    assert (changes["adamw8bit"][0] - changes["adamw"][0]).norm() < 0.05 * changes["adamw"][0].norm()
    assert changes["adamw8bit"][1] < 0.4 * changes["adamw"][1]


FIT = (
    "fit",
    "--config=llama.yaml",
    "--model.n_embd=64",
    "--model.n_layer=1",
    "--data.val_tokens=64",
    "--loss_plot=null",
)


@pytest.mark.slow
def test_8_bit_adam_resumes_exactly(tmp_path):
    for run, steps in ("whole", 6), ("parts", 2), ("parts", 6):
        cli(
            *FIT,
            "--optimizer=adamw8bit",
            "--lr.warmup_steps=1",
            "--lr.decay=constant",
            "--run_dir",
            tmp_path / run,
            "--trainer.max_steps",
            steps,
        )
    torch.testing.assert_close(*(load(tmp_path / run).state_dict() for run in ("whole", "parts")), atol=0, rtol=0)


@pytest.mark.filterwarnings("ignore:.*freezes the weights")
@pytest.mark.parametrize(
    ("flag", "strategy", "message"),
    [
        ("--optimizer=adamw8bit", "fsdp", "adamw8bit.*FSDP cannot shard"),
        ("--optimizer=adamw8bit", "deepspeed_stage_1", "adamw8bit.*ZeRO cannot shard"),
        ("--optimizer=bitsandbytes.optim.Lion8bit", "fsdp", "Lion8bit.*FSDP cannot shard"),
        ("--config=qlora.yaml", "deepspeed_stage_3", "ZeRO-3.*nf4"),
        ("--optimizer=adamw8bit", "auto", "pip install bitsandbytes"),
        ("--config=qlora.yaml", "auto", "pip install bitsandbytes"),
    ],
)
def test_refusals(monkeypatch, flag, strategy, message):
    if strategy == "auto":
        monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    assert re.search(message, cli(*FIT, flag, "--trainer.strategy", strategy, "--dry_run", status=2).err)
