import pytest
import torch

from lm_modules import HuggingFaceLM, load
from lm_modules.errors import UserError
from tests.harness import History, loader, quiet_trainer, shifted
from tests.weights import tiny

# Between them: buffers, tied heads, transposed matrices, renamed and fused tensors, capped logits, and each cache.
KINDS = ["gptj", "llama", "gpt2", "mixtral", "gemma2", "gpt_neox", "mamba", "openai-gpt"]


@pytest.mark.parametrize("kind", KINDS)
def test_pretrained_matches_transformers(tmp_path, kind):
    reference = tiny.theirs(kind)
    reference.save_pretrained(tmp_path, max_shard_size="20kB")
    model = load(tmp_path, model_class=HuggingFaceLM)
    tiny.assert_same_logits(model, reference)
    tiny.assert_same_gradients(model, reference, lambda grads: {k.removeprefix("model."): v for k, v in grads.items()})
    tiny.assert_continues(model)
    assert len(model.network.blocks) == 2


@pytest.mark.parametrize("kind", KINDS)
def test_fresh_values_are_those_of_transformers(kind):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    reference = AutoModelForCausalLM.from_config(AutoConfig.for_model(**tiny.config_of(kind)))
    with torch.device("meta"):
        model = HuggingFaceLM(tiny.config_of(kind))
    assert all(tensor.is_meta for tensor in model.parameters())
    before = torch.get_rng_state()
    model.materialize()
    assert torch.equal(torch.get_rng_state(), before)

    torch.testing.assert_close(dict(model.network.model.named_buffers()), dict(reference.named_buffers()))
    weights = dict(model.network.model.named_parameters())
    assert weights.keys() == dict(reference.named_parameters()).keys()
    for name, expected in reference.named_parameters():
        spread = 4 * expected.std().item() / expected.numel() ** 0.5 * 2**0.5 + 1e-7  # Four standard errors.
        assert weights[name].mean().item() == pytest.approx(expected.mean().item(), abs=spread), name
        assert weights[name].std().item() == pytest.approx(expected.std().item(), abs=spread), name


@pytest.mark.parametrize("kind", ["gptj", "llama"])
def test_trains_as_a_plain_loop_over_transformers_does(tmp_path, kind):
    reference = tiny.theirs(kind).train()
    reference.save_pretrained(tmp_path)
    history = History()
    model = load(tmp_path, model_class=HuggingFaceLM, weight_decay=0.0)
    quiet_trainer(max_steps=4, callbacks=[history]).fit(model, loader(shifted(tiny.TOKENS.expand(4, -1, -1))))

    optimizer = torch.optim.AdamW(reference.parameters(), 6e-4, (0.9, 0.95), weight_decay=0)
    for found in history.losses:
        loss = reference(tiny.TOKENS, labels=tiny.TOKENS).loss
        assert found == pytest.approx(loss.item(), abs=1e-5)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert len(history.losses) == 4


def test_a_router_loss_is_logged_and_trained(tmp_path):
    reference = tiny.theirs("mixtral", output_router_logits=True, router_aux_loss_coef=0.5)
    reference.save_pretrained(tmp_path)
    inputs, targets = tiny.TOKENS[:, :-1], tiny.TOKENS[:, 1:]
    output = reference(inputs)
    entropy = torch.nn.functional.cross_entropy(output.logits.transpose(1, 2), targets)
    (entropy + 0.5 * output.aux_loss).backward()

    history = History()
    quiet_trainer(max_steps=1, callbacks=[history]).fit(load(tmp_path), loader([(inputs, targets)]))
    norm = torch.stack([weight.grad.norm() for weight in reference.parameters()]).norm()
    expected = {"train/loss": entropy.item(), "train/aux_loss": output.aux_loss.item(), "train/grad_norm": norm.item()}
    assert history.updates[1] == pytest.approx(expected, rel=1e-5)


def test_takes_a_folders_config_with_another_vocabulary(tmp_path):
    tiny.theirs("llama", pad_token_id=40).config.save_pretrained(tmp_path)
    model = HuggingFaceLM(str(tmp_path), vocab_size=7)
    assert model(torch.tensor([[6]])).shape == (1, 1, 7)
    assert model.ctx_len == 32


@pytest.mark.parametrize(
    ("config", "settings", "message"),
    [
        (None, {}, "needs pretrained --weights"),
        ({"n_layer": 2}, {}, "needs a model_type"),
        ({"model_type": "gpt-j"}, {}, "no model_type 'gpt-j'"),
        ({"model_type": "bert"}, {}, "not a causal"),
        ({"model_type": "t5"}, {}, "not a causal"),
        (tiny.config_of("llama", num_attention_heads=5), {}, "refuses this llama config"),
        (tiny.config_of("gptj", quantization_config={"bits": 4}), {}, "quantized"),
        (tiny.config_of("gptj"), {"ctx_len": 33}, "32 positions"),
    ],
)
def test_refusals(config, settings, message):
    with pytest.raises(UserError, match=message):
        HuggingFaceLM(config, **settings)


def test_a_config_cannot_choose_a_kernel_to_fetch():
    keys = ["attn_implementation", "_attn_implementation", "_attn_implementation_internal"]
    model = HuggingFaceLM(tiny.config_of("llama", **dict.fromkeys(keys, "eager")))
    assert model.network.model.config._attn_implementation == "sdpa"
