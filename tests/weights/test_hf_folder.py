"""transformers folders, also those whose config is absurd, mistyped or brings code."""

import dataclasses
import inspect

import pytest
import torch
from safetensors.torch import load_file, save_file

from lm_modules import RWKV, HuggingFaceLM, LLaMA, NanoGPT, load
from lm_modules.data.tokenizers import from_record
from lm_modules.data.tokenizers.choice import choose_tokenizer
from lm_modules.errors import UserError
from lm_modules.inference.generation import generate
from lm_modules.weights.hf_export import write_hf_folder
from lm_modules.weights.hf_folder import native_class
from lm_modules.weights.loading import open_weights
from tests.capped import refusal
from tests.harness import cli
from tests.weights import tiny
from tests.weights.tiny import NEW_COMMIT, OLD_COMMIT, edit_config


@pytest.mark.parametrize(("kind", "model_class"), [("llama", LLaMA), ("gpt2", NanoGPT), ("rwkv", RWKV)])
def test_shards_load_into_our_own_modules(tmp_path, kind, model_class):
    reference = tiny.theirs(kind)
    reference.save_pretrained(tmp_path, max_shard_size="20kB")
    model = load(tmp_path)
    assert type(model) is model_class
    tiny.assert_same_logits(model, reference)

    sorted(tmp_path.glob("model-*.safetensors"))[1].unlink()
    with pytest.raises(UserError, match="model-00002-of.*cannot be read"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {"head_dim": 4}),
        ("mistral", {}),
        ("mistral", {"sliding_window": None, "head_dim": 6}),
        ("qwen2", {"tie_word_embeddings": True}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 0}),
        ("qwen3", {}),
    ],
)
def test_llamas_relatives_load_as_llama_and_leave_as_what_they_were(tmp_path, kind, changes):
    from transformers import AutoModelForCausalLM

    reference = tiny.theirs(kind, **changes)
    reference.save_pretrained(tmp_path / "in")
    model = load(tmp_path / "in")
    assert type(model) is LLaMA
    tiny.assert_same_logits(model, reference, atol=1e-5)

    checkpoint = tiny.save_checkpoint(model, tmp_path / "a.ckpt")
    cli("export", "--weights", checkpoint, "--format", "hf", "--out", tmp_path / "out")
    exported, report = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert type(exported) is type(reference)
    assert not any(report.values())
    tiny.assert_same_logits(exported, reference, atol=0)


@pytest.mark.parametrize("text", ["{", '{"eos_token_id": "</s>"}'])
def test_damaged_generation_settings_do_not_cost_the_weights(tmp_path, text):
    tiny.theirs("llama", eos_token_id=[4, 5]).save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").write_text(text)
    with pytest.warns(UserWarning, match="without their generation settings.*generation_config.json"):
        assert load(tmp_path).generation == {"eos_token_id": [4, 5]}


def test_a_setting_that_only_huggingfacelm_has_chooses_it(tmp_path):
    tiny.theirs("qwen2").save_pretrained(tmp_path)
    assert type(load(tmp_path, trust_remote_code=True)) is HuggingFaceLM


@pytest.mark.parametrize("layout", ["fla", pytest.param("rwkv", marks=pytest.mark.slow)])
def test_rwkv7_folders_need_no_code_and_get_world(tmp_path, layout):
    model = tiny.ours("rwkv", version=7, vocab_size=65536, n_embd=8, n_layer=2)
    tensors, folder = model.plain_weights(model.state_dict()), tmp_path / "hub"
    torch.save(tensors, tmp_path / "a.pth")
    assert "World" in choose_tokenizer(None, open_weights(tmp_path / "a.pth").vocabulary).note
    assert load(tmp_path / "a.pth").tokenizer_record == {"kind": "world"}

    with pytest.warns(UserWarning, match="epsilon"):
        folder.mkdir()
        write_hf_folder(model, tensors, None, folder)
    if layout == "rwkv":
        named = {name if name == "head.weight" else f"rwkv7.{name}": x for name, x in tensors.items()}
        save_file(named, folder / "model.safetensors")
        from_record({"kind": "world"}).save_pretrained(folder)
    (folder / "code.py").write_text("raise SystemExit")
    edit_config(folder, auto_map={"AutoConfig": "code.Config", "AutoModelForCausalLM": "code.Model"})
    loaded = load(folder)
    assert (type(loaded), loaded.tokenizer_record) == (RWKV, {"kind": "world"})
    tiny.assert_same_logits(loaded, model, atol=1e-6)


@pytest.mark.parametrize("model_class", [None, HuggingFaceLM])
def test_an_older_folder(tmp_path, model_class):
    """A pickled state dict of the model without its head, with its constants, and the rotary settings' older names."""
    rotary = {"rope_type": "llama3", **tiny.LLAMA3}
    reference = tiny.theirs("llama", tie_word_embeddings=True, rope_parameters=rotary | {"rope_theta": 30.0})
    reference.config.save_pretrained(tmp_path)
    edit_config(tmp_path, without=["rope_parameters", "head_dim"], rope_scaling=rotary, rope_theta=30)
    constants = {"layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}
    torch.save(reference.model.state_dict() | constants, tmp_path / "pytorch_model.bin")
    model = load(tmp_path / "pytorch_model.bin", model_class)
    assert type(model) is (model_class or LLaMA)
    tiny.assert_same_logits(model, reference)


def test_a_head_that_differs_is_not_tied(tmp_path):
    reference = tiny.theirs("llama")
    reference.save_pretrained(tmp_path)
    edit_config(tmp_path, tie_word_embeddings=True)
    tiny.assert_same_logits(load(tmp_path), reference)
    with pytest.raises(UserError, match="but they differ"):
        load(tmp_path, HuggingFaceLM)


UNIMPLEMENTED = [
    ("llama", "hidden_act", "gelu"),
    ("llama", "attention_bias", True),
    ("llama", "mlp_bias", True),
    ("qwen3", "attention_bias", True),
    ("qwen2", "layer_types", ["full_attention", "sliding_attention"]),
    ("llama", "rope_parameters", {"rope_type": "linear", "factor": 2.0, "rope_theta": 100.0}),
    ("gpt2", "activation_function", "relu"),
    ("gpt2", "n_inner", 24),
    ("gpt2", "layer_norm_epsilon", 0.1),
    ("gpt2", "scale_attn_weights", False),
    ("gpt2", "scale_attn_by_inverse_layer_idx", True),
    ("gpt2", "reorder_and_upcast_attn", True),
    ("gpt2", "add_cross_attention", True),
    ("gpt2", "tie_word_embeddings", False),
    ("gpt2", "attn_pdrop", 0.3),
    ("gpt2", "resid_pdrop", 0.3),
    ("rwkv", "layer_norm_epsilon", 0.1),
    ("rwkv", "tie_word_embeddings", True),
]


@pytest.mark.parametrize(("kind", "key", "value"), UNIMPLEMENTED)
def test_a_setting_that_we_lack_goes_to_transformers_and_says_so(tmp_path, kind, key, value):
    window = {"use_sliding_window": True, "sliding_window": 3} if key == "layer_types" else {}
    reference = tiny.theirs(kind, **{key: value} | window)
    reference.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match=f"has {key[:5]}.* loads as HuggingFaceLM"):
        tiny.assert_same_logits(load(tmp_path), reference)
    with pytest.raises(UserError, match="does not implement"):
        load(tmp_path, native_class(kind))


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen2", "qwen3", "gpt2", "rwkv"])
def test_every_setting_of_transformers_is_read(kind):
    """Fails when a new version of transformers adds one."""
    from transformers import CONFIG_MAPPING, PreTrainedConfig

    # These concern initial values, special tokens, other heads, and the way in which the same result is computed.
    harmless = ("initializer_range", "bos_", "eos_", "pad_", "summary_", "use_cache", "pretraining_tp", "rescale_every")
    fields = {field.name for field in dataclasses.fields(CONFIG_MAPPING[kind])}
    fields -= {field.name for field in dataclasses.fields(PreTrainedConfig)}
    source = inspect.getsource(inspect.getmodule(native_class(kind).spec.converter))
    assert len(fields) > 8
    assert [name for name in fields if f'"{name}"' not in source and not name.startswith(harmless)] == []


@pytest.mark.parametrize("kind", ["llama", "gptj"])
def test_a_missing_tensor_is_never_left_random(tmp_path, kind):
    tiny.theirs(kind).save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(UserError, match="neither model.safetensors"):
        load(tmp_path)
    del tensors["lm_head.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match="has no .*head.weight"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "cannot be read"),
        ("[]", "no model_type"),
        ('{"model_type": "llama", "num_attention_heads": 0}', "impossible"),
    ],
)
def test_a_broken_config(tmp_path, text, message):
    tiny.theirs("llama").save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(UserError, match=message):
        load(tmp_path)


@pytest.mark.usefixtures("own_code_cache")
def test_a_models_own_code_runs_only_on_request(tmp_path):
    folder, marker = tmp_path / "model", tmp_path / "ran"
    reference = tiny.theirs("gptj")
    reference.save_pretrained(folder)
    tiny.give_own_code(folder, marker)
    with pytest.raises(UserError, match="trust_remote_code"):
        load(folder)
    assert not marker.exists()

    model = load(folder, trust_remote_code=True)
    assert marker.exists()
    tiny.assert_same_logits(model, reference)
    checkpoint = tiny.save_checkpoint(model, tmp_path / "a.ckpt")
    with pytest.raises(UserError, match="trust_remote_code"):
        load(checkpoint)
    tiny.assert_same_logits(load(checkpoint, trust_remote_code=True), reference)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "model_class"), [("openai-community/gpt2", NanoGPT), ("HuggingFaceTB/SmolLM2-135M", LLaMA)]
)
def test_published_models_give_the_logits_and_greedy_text_of_transformers(hub, name, model_class):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = hub(name)
    model, reference = load(name), AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert type(model) is model_class
    text = "Shall I compare thee to a summer's day? Thou art more lovely and"
    prompt = AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt")
    ids = from_record(model.tokenizer_record).encode(text)
    assert ids == prompt.input_ids[0].tolist()

    greedy = list(generate(model, ids, 20, temperature=0))
    tokens = torch.tensor([ids + greedy])
    expected = tiny.logits(reference, tokens)
    assert len(greedy) == 20 and expected[0, len(ids) - 1 : -1].argmax(-1).tolist() == greedy
    torch.testing.assert_close(tiny.logits(model, tokens), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("kind", "key", "value", "limit"),
    [
        ("llama", "num_hidden_layers", 10**6, "2,048"),
        ("qwen2", "num_hidden_layers", 10**12, "2,048"),
        ("gptj", "n_layer", 10**6, "2,048"),
        ("gptj", "n_positions", 10**10, "16,777,216"),
        ("gptj", "num_labels", 10**9, "100,000"),
        ("mixtral", "num_local_experts", 10**6, "16,384"),
        ("llama", "hidden_size", 2**62, "16,777,216"),
    ],
)
def test_an_absurd_size_is_refused_at_once(tmp_path, kind, key, value, limit):
    tiny.theirs(kind).save_pretrained(tmp_path)
    edit_config(tmp_path, **{key: value})
    message = refusal("export", "--weights", tmp_path, "--format=hf", "--out", tmp_path / "out", seconds=5)
    assert f"{key} = {value}, and the limit is {limit}" in message


@pytest.mark.parametrize(
    ("kind", "changes", "key"),
    [
        ("llama", {"rms_norm_eps": "x"}, "rms_norm_eps"),
        ("llama", {"rms_norm_eps": None}, "rms_norm_eps"),
        ("llama", {"num_hidden_layers": 2.5}, "num_hidden_layers"),
        ("llama", {"tie_word_embeddings": "false"}, "tie_word_embeddings"),
        ("qwen3", {"rope_parameters": {"rope_theta": [1]}}, "rope_theta"),
        ("gpt2", {"n_head": "4"}, "n_head"),
        ("rwkv", {"context_length": "long"}, "context_length"),
        ("gemma2", {"rms_norm_eps": "x"}, "rms_norm_eps"),
    ],
)
def test_a_value_of_the_wrong_type_is_refused_by_its_key(tmp_path, kind, changes, key):
    tiny.theirs(kind).save_pretrained(tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(UserError, match=key) as caught:
        load(tmp_path)
    assert "UserError" not in str(caught.value)


@pytest.mark.usefixtures("own_code_cache")
def test_a_models_own_code_comes_from_the_revision_of_its_weights(repository, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for commit in OLD_COMMIT, NEW_COMMIT:
        tiny.theirs("gptj").save_pretrained(folder := repository(commit))
        tiny.give_own_code(folder, tmp_path / commit)
    model = load(f"owner/name@{OLD_COMMIT}", trust_remote_code=True)
    again = load(tiny.save_checkpoint(model, tmp_path / "a.ckpt"), trust_remote_code=True)
    assert (tmp_path / OLD_COMMIT).exists() and not (tmp_path / NEW_COMMIT).exists()
    assert OLD_COMMIT in type(again.network.model).__module__
