"""Qwen3.5 against transformers' model, also in the layout in which it is published."""

import json

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3_5ForConditionalGeneration
from transformers.models.qwen3_5 import modeling_qwen3_5 as modeling

from lm_modules import HuggingFaceLM, Qwen35, load
from lm_modules.data.tokenizers import from_record
from lm_modules.errors import UserError
from tests.harness import cli, read_rows
from tests.models.huggingface.families import VOCAB, tiny_model
from tests.models.tiny import gradients, noisy
from tests.weights import tiny
from tests.weights.test_gguf import their_result
from tests.weights.tuning import SPECIAL, export, trained, tune, write_records

pytestmark = pytest.mark.filterwarnings("ignore:Triton is not supported")

TOKENS = torch.randint(VOCAB, (2, 71), generator=torch.Generator().manual_seed(0))  # transformers' chunks are of 64.
LENGTHS = [[1, 2, 40, 27], [69, 1]]
POSITIONS = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in LENGTHS])
SHAPES = {
    "equal heads": {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "tie_word_embeddings": True},
    "more value heads": {"linear_num_value_heads": 6, "num_key_value_heads": 1, "head_dim": 24},
    "wider values": {"linear_value_head_dim": 24, "linear_conv_kernel_dim": 2},
    "wider keys, attention first": {"linear_key_head_dim": 40, "layer_types": ["full_attention", "linear_attention"]},
}


@pytest.fixture(params=["slow", "fast"])
def decay(request, monkeypatch):
    """Under a fast decay, transformers' chunks subtract large sums, and round the decay's own gradient by up to 10%.

    Its other version, which goes token by token, does not.
    """
    if request.param == "fast":
        monkeypatch.setattr(modeling, "torch_chunk_gated_delta_rule", modeling.torch_recurrent_gated_delta_rule)
    return request.param


@pytest.mark.parametrize("is_packed", [False, True], ids=["plain", "packed"])
@pytest.mark.parametrize("shape", SHAPES)
def test_logits_and_gradients_are_those_of_transformers(tmp_path, shape, is_packed, decay):
    reference = tiny_model("qwen3_5_text", **SHAPES[shape])
    for name, weight in reference.named_parameters():
        if name.endswith("A_log") and decay == "slow":
            weight.data -= 5
    reference.save_pretrained(tmp_path)
    model = load(tmp_path)
    assert type(model) is Qwen35
    inputs, targets = TOKENS[:, :-1], TOKENS[:, 1:]
    documents = [row.split(lengths if is_packed else 70) for row, lengths in zip(inputs, LENGTHS, strict=True)]
    wanted = torch.stack([torch.cat([reference(part[None]).logits[0] for part in row]) for row in documents])
    positions = POSITIONS if is_packed else None
    torch.testing.assert_close(model(inputs, positions=positions), wanted, atol=1e-4, rtol=0)

    model.network(inputs, targets, positions=positions).loss.backward()
    F.cross_entropy(wanted.mT, targets, reduction="sum").backward()
    ours = {name: weight.grad for name, weight in model.network.named_parameters()}
    _, ours = model.spec.converter.to_hf(model.settings, ours)
    for name, weight in reference.named_parameters():
        assert (ours[name] - weight.grad).norm() <= 1e-4 * weight.grad.norm(), name
    tiny.assert_continues(model)


def test_nothing_of_one_document_reaches_the_next():
    model, tokens = noisy("qwen35"), TOKENS[:1, :70] % 23
    edited = torch.cat((tokens[:, :43].flip(1), tokens[:, 43:]), 1)
    first, second = (model(x, positions=POSITIONS[:1])[:, 43:] for x in (tokens, edited))
    assert torch.equal(first, second)


@pytest.mark.parametrize("settings", [{}, {"grad_cp": True, "lora_rank": 2}], ids=str)
@pytest.mark.parametrize("positions", [None, POSITIONS], ids=["plain", "packed"])
def test_chunks_change_no_loss_or_gradient(settings, positions):
    found = []
    for chunk_len in 0, 2, 33:
        model = noisy("qwen35", chunk_len=chunk_len, **settings)
        loss = model.network(TOKENS[:, :-1] % 23, TOKENS[:, 1:] % 23, positions=positions).loss
        found.append([loss, *gradients(model, loss)])
    for chunked in found[1:]:
        assert all((x - y).norm() <= 1e-4 * y.norm() for x, y in zip(chunked, found[0], strict=True))


def test_a_state_goes_on_through_chunks():
    tiny.assert_continues(noisy("qwen35", chunk_len=4, vocab_size=tiny.VOCAB))


def test_chunks_keep_each_key_once():
    model = noisy("qwen35", chunk_len=10)
    state = model.new_state()
    model(TOKENS[:, :70] % 23, state)
    assert [piece.untyped_storage().nbytes() for piece in state.memory[1]["key"]] == [2 * 10 * 16 * 4] * 7


@pytest.fixture
def published(tmp_path):
    """A checkpoint with a vision tower, a drafting block and a processor, and transformers' model of it."""
    text = {"vocab_size": 330, "hidden_size": 64, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
    text |= {"linear_num_value_heads": 4, "tie_word_embeddings": True, "mtp_num_hidden_layers": 1}
    reference, folder = tiny_model("qwen3_5", text_config=text, tie_word_embeddings=True), tmp_path / "base"
    reference.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    draft = {"mtp.fc.weight": torch.randn(64, 128)}
    draft |= {f"mtp.{name}.weight": torch.randn(64) for name in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding")}
    for name in (name for name in tensors if "language_model.layers.1." in name):
        draft[name.replace("model.language_model.layers.1", "mtp.layers.0")] = torch.randn(tensors[name].shape)
    save_file(tensors | draft, folder / "model.safetensors", {"format": "pt"})
    (folder / "preprocessor_config.json").write_text('{"patch_size": 16}')
    record = tiny.bpe_record(tiny.bpe(SPECIAL), bos_token="<s>", eos_token="</s>", chat_template=tiny.TEMPLATE)
    from_record(record).save_pretrained(folder)
    return reference, folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overlays", "flags"),
    [
        (["lora.yaml"], []),
        (["lora.yaml"], ["--model.class_path=HuggingFaceLM"]),
        ([], ["--epoch_checkpoint.every_n_epochs=1"]),
    ],
)
def test_exports_fit_the_published_model_and_lose_nothing(published, tmp_path, overlays, flags):
    from peft import PeftModel

    reference, base = published
    run, chats = tmp_path / "run", write_records(tmp_path)[0]
    for steps in 2, 3:
        tune(base, chats, run, *flags, overlays=overlays, steps=steps)
    source, model = load_file(base / "model.safetensors"), load(run)
    assert not torch.allclose(tiny.logits(model), tiny.logits(reference), atol=0.01)
    if overlays:
        export(run, "peft", tmp_path / "adapter")
        tiny.assert_same_logits(PeftModel.from_pretrained(reference, tmp_path / "adapter"), model)
        last = torch.load(run / "checkpoints/step-3.ckpt", weights_only=True)
        assert not any("visual" in name for name in last["state_dict"])  # It is written once, with the frozen weights.

    given = json.loads(base.rename(tmp_path / "gone").joinpath("config.json").read_text())
    for number, weights in enumerate([run, *run.glob("*.pth")]):
        export(weights, "hf", out := tmp_path / f"hf{number}")
        exported = load_file(out / "model.safetensors")
        assert exported.keys() == source.keys()
        assert all(torch.equal(exported[name], source[name]) for name in source if "language_model" not in name)
    config = json.loads((out / "config.json").read_text())
    assert config["text_config"].items() >= given.pop("text_config").items() and config.items() >= given.items()
    assert (out / "preprocessor_config.json").read_text() == '{"patch_size": 16}'
    for their_class in Qwen3_5ForConditionalGeneration, AutoModelForCausalLM:
        tiny.assert_same_logits(their_class.from_pretrained(out), model)
    ids = from_record(model.tokenizer_record).encode_prompt(tiny.TEXT)
    assert AutoTokenizer.from_pretrained(out)(tiny.TEXT).input_ids == ids


@pytest.mark.slow
def test_the_published_model_as_gguf_has_its_drafting_block_and_our_logits(published, tmp_path):
    from gguf import GGUFReader

    reference, base = published
    with pytest.warns(UserWarning, match="no place for .* model.visual"):
        export(base, "gguf", path := tmp_path / "a.gguf")
    sizes = [x.numel() for name, x in load_file(base / "model.safetensors").items() if "visual" not in name]
    assert sorted(tensor.n_elements for tensor in GGUFReader(path).tensors) == sorted(sizes)
    ids, logits = their_result(path)
    torch.testing.assert_close(logits, tiny.logits(reference, torch.tensor([ids]))[0, -1], atol=1e-3, rtol=0)


@pytest.mark.parametrize("their_class", [Qwen3_5ForConditionalGeneration, AutoModelForCausalLM])
def test_we_open_the_adapters_that_peft_makes_on_either_class(published, tmp_path, their_class):
    from peft import LoraConfig, PeftModel, get_peft_model

    adapted = trained(
        get_peft_model(their_class.from_pretrained(published[1]), LoraConfig(target_modules="all-linear"))
    )
    adapted.save_pretrained(tmp_path / "adapter")
    tiny.assert_same_logits(load(tmp_path / "adapter"), adapted)
    export(tmp_path / "adapter", "hf", tmp_path / "out")
    merged = PeftModel.from_pretrained(their_class.from_pretrained(published[1]), tmp_path / "adapter")
    wanted = merged.merge_and_unload().state_dict()
    torch.testing.assert_close(their_class.from_pretrained(tmp_path / "out").state_dict(), wanted)


@pytest.mark.parametrize(
    "changes",
    [
        {"attention_bias": True},
        {"hidden_act": "gelu"},
        {"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "rope_theta": 100.0}},
    ],
    ids=str,
)
def test_a_setting_that_we_lack_goes_to_transformers_and_says_so(tmp_path, changes):
    reference = tiny_model("qwen3_5_text", **changes)
    reference.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match=f"has {next(iter(changes))[:4]}.* loads as HuggingFaceLM"):
        model = load(tmp_path)
    assert type(model) is HuggingFaceLM
    tiny.assert_same_logits(model, reference)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"layer_types": ["full_attention"]}, "each of the 4 blocks"),
        ({"delta_value_heads": 6}, "multiple of delta_key_heads"),
        ({"n_kv_head": 3}, "multiple of n_kv_head"),
        ({"head_size": 12}, "rope_share"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(UserError, match=message):
        Qwen35(vocab_size=8, **settings)


@pytest.mark.slow
def test_the_recipe_learns_resumes_exactly_and_exports(tmp_path):
    command = ("fit", "--config=qwen35.yaml", "--data.val_tokens=500", "--model.n_embd=32", "--loss_plot=null")
    command += ("--trainer.log_every_n_steps=1", "--lr.warmup_steps=0", "--lr.decay=constant", "--lr.init=1e-2")
    for run, steps in ("whole", 20), ("parts", 7), ("parts", 20):
        cli(*command, "--run_dir", tmp_path / run, "--trainer.max_steps", steps)
    whole, parts = (
        [row["train/loss"] for row in read_rows(tmp_path / run, "train/loss")] for run in ("whole", "parts")
    )
    assert whole == parts and whole[-1] < whole[0] - 1
    export(tmp_path / "whole", "hf", tmp_path / "out")
    tiny.assert_same_logits(AutoModelForCausalLM.from_pretrained(tmp_path / "out"), load(tmp_path / "whole"))
