"""What the wrapper makes of the settings that change a model's results: heads, routers, caches and RoPE."""

import json

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM, AutoTokenizer

from lm_modules import Batch, HuggingFaceLM, load
from lm_modules.data.tokenizers import from_record
from lm_modules.errors import UserError
from lm_modules.models.huggingface import probe
from lm_modules.ops import loss
from tests.harness import read_rows
from tests.weights import tiny
from tests.weights.tuning import SPECIAL, export, tune, write_records

from .families import VOCAB, tiny_model
from .test_families import INPUTS, TARGETS, TOKENS, assert_close, check_gradients, their_logits

pytestmark = pytest.mark.filterwarnings("ignore:Triton is not supported")


def opened(folder, family, **changes):
    reference = tiny_model(family, **changes)
    reference.save_pretrained(folder)
    return load(folder, HuggingFaceLM), reference


def with_chat_tokenizer(folder):
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": tiny.TEMPLATE}
    from_record(tiny.bpe_record(tiny.bpe(SPECIAL), **config)).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma3_text", {"final_logit_softcapping": 0.7}),
        ("granite", {"logits_scaling": 0.3}),
        ("cohere", {}),
        ("phi", {}),
    ],
)
def test_the_chunked_loss_has_the_heads_cap_scale_and_bias(tmp_path, monkeypatch, family, changes):
    shapes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            shapes.extend(x.shape for x in tree_leaves(result) if isinstance(x, torch.Tensor))
            return result

    monkeypatch.setattr(loss, "CPU_CHUNK", 4 * VOCAB)
    model, reference = opened(tmp_path, family, **changes)
    check_gradients(model, reference)
    with Watch():
        log_probs = model.log_probs(INPUTS, TARGETS)
        log_probs.sum().backward()
    assert_close(log_probs, -F.cross_entropy(their_logits(reference).mT, TARGETS, reduction="none"), "log_probs")
    assert {shape[:-1].numel() for shape in shapes if shape[-1:] == (VOCAB,)} <= {1, 2, 3, 4, 32}  # 32: the weight.


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3_text", "smollm3", "mistral3", "lfm2"])
def test_packing_gives_the_unpacked_loss_or_is_refused_by_name(tmp_path, family):
    changes = {"text_config": {"vocab_size": 330}} if family == "mistral3" else {"vocab_size": 330}
    tiny_model(family, **changes).save_pretrained(tmp_path / "base")
    base, chats = with_chat_tokenizer(tmp_path / "base"), write_records(tmp_path)[0]
    flags = ("--data.ctx_len=64", "--data.val_path", chats.with_name("val.jsonl"))
    flags[-1].write_text(chats.read_text().replace("?", "!"))
    plain = tune(base, chats, tmp_path / "plain", *flags, "--data.pack=false")
    packed = tune(base, chats, tmp_path / "packed", *flags, "--data.pack=true", status=2 if family == "lfm2" else 0)
    if family == "lfm2":
        assert "cannot pack" in plain.out and "data.pack" in packed.err and "packed into" not in packed.out
        return
    assert "packed into" in packed.out
    before = [read_rows(tmp_path / run, "val/loss")[0] for run in ("plain", "packed")]
    assert before[0]["step"] == 0 and before[1]["val/loss"] == pytest.approx(before[0]["val/loss"], abs=1e-5)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("mixtral", {"output_router_logits": True, "router_aux_loss_coef": 0.5}),
        ("qwen3_moe", {"output_router_logits": True, "router_aux_loss_coef": 0.5}),
        ("jetmoe", {"output_router_logits": True, "aux_loss_coef": 0.5}),
        ("dbrx", {"output_router_logits": True, "ffn_config": {"moe_loss_weight": 0.5}}),
        ("bamba", {"z_loss_coefficient": 0.1}),
    ],
)
def test_an_auxiliary_loss_has_the_gradient_that_transformers_gives_it(tmp_path, family, changes):
    model, reference = opened(tmp_path, family, **changes)
    is_token = torch.arange(13) < torch.tensor([[13], [5]])
    targets = TARGETS.masked_fill(~is_token, -100)
    value = model.training_step((INPUTS, targets))
    value.backward()
    output = reference(INPUTS, attention_mask=is_token.long(), labels=targets, shift_labels=targets.contiguous())
    output.loss.backward()
    assert value.item() == pytest.approx(F.cross_entropy(output.logits.mT, targets).item(), abs=1e-5)
    assert output.loss.item() > value.item() + 0.1
    for name, weight in reference.named_parameters():
        error = (model.network.model.get_parameter(name).grad - weight.grad).norm()
        assert error <= 1e-4 * weight.grad.norm(), name


def test_a_routers_mask_leaves_packed_documents_apart(tmp_path):
    model, reference = opened(tmp_path, "mixtral", output_router_logits=True)
    positions = torch.cat((torch.arange(4), torch.arange(9))).repeat(2, 1)
    apart = torch.cat([their_logits(reference, part) for part in INPUTS.split([4, 9], 1)], 1)
    assert_close(model.training_step(Batch(INPUTS, TARGETS, positions)), F.cross_entropy(apart.mT, TARGETS), "loss")


LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "rope_theta": 100.0}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 24}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 24}),
        ("qwen3", {"rope_parameters": {"rope_type": "yarn", "factor": 2.0}, "max_position_embeddings": 16}),
    ],
)
def test_cached_reading_goes_past_the_length_at_which_rope_is_scaled(tmp_path, family, changes):
    model, reference = opened(tmp_path, family, **changes)
    assert model.network.abilities.cache == "many"
    tokens, state = torch.cat((TOKENS, TOKENS.flip(1)), 1), model.new_state()
    for piece in tokens.split([22, 1, 1, 1, 2, 1], 1):
        found = model(piece, state)[:, -1]
        assert_close(found, their_logits(reference, tokens[:, : state.position])[:, -1], state.position)


def test_a_state_takes_packed_pieces(tmp_path):
    model, _ = opened(tmp_path, "gemma3_text")
    positions = torch.stack((torch.cat((torch.arange(6), torch.arange(7))), torch.arange(13)))
    state, sizes = model.new_state(), [3, 5, 1, 4]
    pieces = [model(x, state, at) for x, at in zip(INPUTS.split(sizes, 1), positions.split(sizes, 1), strict=True)]
    assert_close(torch.cat(pieces, 1), model(INPUTS, positions=positions).detach(), "pieces")


def test_mistral_with_layer_types_is_what_transformers_makes_of_it(tmp_path):
    tiny.theirs("mistral", head_dim=8).save_pretrained(tmp_path / "base")
    tiny.edit_config(tmp_path / "base", layer_types=["full_attention", "sliding_attention"])
    with pytest.warns(UserWarning, match="layer_types"):
        tiny.assert_same_logits(
            model := load(tmp_path / "base"), AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        )
        export(tmp_path / "base", "hf", tmp_path / "out")
    tiny.assert_same_logits(model, AutoModelForCausalLM.from_pretrained(tmp_path / "out"))


@pytest.mark.filterwarnings("ignore:.*loads as HuggingFaceLM")
@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("llama", "is_causal", False),
        ("qwen3_5_text", "is_causal", False),
        ("gemma3_text", "use_bidirectional_attention", True),
    ],
)
def test_a_model_that_would_see_its_targets_is_refused(tmp_path, family, key, value):
    tiny_model(family).save_pretrained(tmp_path)
    tiny.edit_config(tmp_path, **{key: value})
    with pytest.raises(UserError, match=f"sees those after it.*{key}"):
        load(tmp_path)


def test_a_model_that_cannot_be_probed_takes_the_plain_path_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(probe, "_probe", probe._probe.__wrapped__)
    monkeypatch.setattr(probe._Trials, "run", lambda self: torch.zeros(1, device="no such device"))
    with pytest.warns(UserWarning, match="takes no fast path.*RuntimeError"):
        model, reference = opened(tmp_path, "granite")
    assert "cannot pack and holds all logits and generates without" in model.network.kernel(torch.device("cpu"))
    check_gradients(model, reference)
    tiny.assert_continues(model)


@pytest.mark.parametrize("family", ["granite", "olmo2"])
@pytest.mark.parametrize("is_older", [True, False])
def test_an_export_keeps_the_keys_that_transformers_4_reads(tmp_path, family, is_older):
    reference = tiny_model(family, rope_parameters={"rope_type": "default", "rope_theta": 50.0})
    reference.save_pretrained(tmp_path / "base")
    if is_older:
        tiny.edit_config(tmp_path / "base", ["rope_parameters"], rope_theta=50.0, torch_dtype="float32", own_key=1)
    export(tmp_path / "base", "hf", tmp_path / "out", "--dtype", "bfloat16")
    given, written = (json.loads((tmp_path / name / "config.json").read_text()) for name in ("base", "out"))
    assert written == given | {"rope_theta": 50.0} | {key: "bfloat16" for key in given if "dtype" in key}


@pytest.mark.parametrize("trust", [None, True])
@pytest.mark.parametrize("record", [{"kind": "byte"}, tiny.bpe_record()], ids=["byte", "bpe"])
def test_auto_tokenizer_gives_our_ids_where_the_family_has_a_tokenizer_of_its_own(tmp_path, monkeypatch, record, trust):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    model = tiny.ours("llama", qkv_bias=True, vocab_size=330)
    model.tokenizer_record = record
    export(tiny.save_checkpoint(model, tmp_path / "a.ckpt"), "hf", tmp_path / "out")
    theirs = AutoTokenizer.from_pretrained(tmp_path / "out", trust_remote_code=trust)
    assert theirs(tiny.TEXT).input_ids == from_record(record).encode_prompt(tiny.TEXT)
    theirs.save_pretrained(tmp_path / "again")
    again = AutoTokenizer.from_pretrained(tmp_path / "again", trust_remote_code=trust)
    assert again(tiny.TEXT).input_ids == theirs(tiny.TEXT).input_ids


@pytest.mark.parametrize("block", [None, [16, 8]])
def test_ministral_3_in_fp8(tmp_path, block):
    reference = tiny_model("mistral3", text_config={"model_type": "ministral3"})
    reference.save_pretrained(tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    for name, matrix in list(stored.items()):
        if "language_model" in name and name.endswith("proj.weight"):
            scales = torch.rand(()) if block is None else torch.rand(-(-len(matrix) // 16), matrix.shape[1] // 8)
            each = scales if block is None else torch.kron(scales, torch.ones(block))[: len(matrix)]
            stored[name] = (matrix / each).clamp(-448, 448).to(torch.float8_e4m3fn)
            stored |= {f"{name}_scale_inv": scales, name.replace("weight", "activation_scale"): torch.ones(())}
            reference.get_parameter(name.replace("language_model.model", "model.language_model")).data = (
                stored[name].float() * each
            )
    save_file(stored, tmp_path / "model.safetensors")
    tiny.edit_config(tmp_path, quantization_config={"quant_method": "fp8", "weight_block_size": block})
    assert_close(load(tmp_path)(INPUTS), their_logits(reference), "logits")


def test_a_vision_tower_stays_on_the_host_and_added_tokens_reach_the_text_config(tmp_path):
    tiny_model("gemma3", text_config={"vocab_size": 330}).save_pretrained(tmp_path / "base")
    model = load(with_chat_tokenizer(tmp_path / "base"), added_tokens=["<new>"])
    assert not any("vision" in name for name, _ in model.named_parameters())
    export(tiny.save_checkpoint(model, tmp_path / "a.ckpt"), "hf", tmp_path / "out")
    theirs, report = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    tiny.assert_same_logits(theirs, model, torch.tensor([[5, 330, 7]]))


def test_targets_choose_among_experts_and_the_summary_names_what_is_left(tmp_path):
    tiny_model("qwen3_moe", vocab_size=330).save_pretrained(tmp_path / "base")
    base, chats = with_chat_tokenizer(tmp_path / "base"), write_records(tmp_path)[0]

    def left_out(*flags):
        lines = tune(base, chats, tmp_path / "run", "--dry_run", *flags).out.splitlines()
        return [line.strip() for line in lines if "no adapter" in line]

    assert left_out() == left_out("--model.lora_targets=[all-linear,experts]") == []
    assert left_out("--model.lora_targets=[all-linear]") == [
        "no adapter on mlp.experts.gate_up_proj, mlp.experts.down_proj"
    ]
    assert "gate_up" not in left_out("--model.lora_targets=[gate_proj,up_proj]")[0]
    assert "lora_dropout" in tune(base, chats, tmp_path / "run", "--model.lora_dropout=0.1", status=2).err


def test_an_adapter_that_would_have_no_effect_is_named(tmp_path):
    tiny_model("mamba").save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="mixer.dt_proj, mixer.out_proj may have no effect"):
        load(tmp_path, lora_rank=2, lora_targets=["all-linear"])


def test_nan_in_a_config_is_refused_by_its_key():
    with pytest.raises(UserError, match="initializer_range = NaN"):
        HuggingFaceLM({"model_type": "gemma3", "text_config": {"initializer_range": float("nan")}})
