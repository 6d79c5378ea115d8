"""RWKV's tests that need no shared files."""

import copy
import os

import pytest
import torch

from lm_modules import RWKV, load
from lm_modules.errors import UserError
from lm_modules.models.rwkv.convert import UNUSED_IN_V7
from lm_modules.ops import loss
from tests.harness import cli, loader, quiet_trainer, shifted
from tests.strategies.ranks import on_ranks

from .tiny import (
    BATCH,
    TOKENS,
    VARIANTS,
    assert_same_gradients,
    every_variant,
    from_weights,
    gradients,
    noisy,
)


@every_variant
@pytest.mark.parametrize("sizes", [[1] * 22, [5, 1, 16]])
@torch.no_grad()
def test_one_pass_chunks_and_single_tokens_agree(variant, sizes):
    model = noisy(variant)
    state = model.new_state()
    logits = torch.cat([model(chunk, state) for chunk in TOKENS.split(sizes, 1)], 1)
    torch.testing.assert_close(logits, model(TOKENS), atol=1e-4, rtol=0)
    torch.testing.assert_close(model.network(TOKENS, last_only=True), logits[:, -1:], atol=1e-4, rtol=0)
    assert state.position == 22


@every_variant
@pytest.mark.parametrize("settings", [{"grad_cp": True}, {"n_layer": 1}, {"n_embd": 24, "n_ffn": 50}])
def test_the_kernels_give_the_gradients_of_the_plain_network_in_float64(variant, settings):
    heads = {"head_size": 12} if "n_embd" in settings and variant[0] != "4" else {}
    model = noisy(variant, **settings, **heads)
    exact = copy.deepcopy(model).double()
    exact.network.grad_cp = False
    assert_same_gradients(gradients(model), gradients(exact))


def test_dropout_acts_in_training_only_and_repeats_under_checkpointing():
    model, found = noisy("7", dropout=0.3), []
    for model.network.grad_cp in False, True:
        torch.manual_seed(1)
        found.append(gradients(model))
    assert_same_gradients(*found)
    assert not torch.allclose(model(TOKENS), model(TOKENS))
    assert torch.equal(model.eval()(TOKENS), noisy("7")(TOKENS))


@every_variant
def test_masked_positions_count_in_neither_loss_nor_penalty(variant):
    model, targets = noisy(variant), BATCH[1].clone()
    targets[:, 9:] = -100
    assert_same_gradients(gradients(model, (BATCH[0], targets)), gradients(model, (BATCH[0][:, :9], targets[:, :9])))


@every_variant
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [True, False])
@pytest.mark.slow
def test_half_precision_stays_close(variant, dtype, autocast):
    model = noisy(variant)
    wanted = torch.cat([x.flatten() for x in gradients(model).values()])
    with torch.autocast("cpu", dtype, enabled=autocast):
        ours = torch.cat([x.flatten() for x in gradients(model if autocast else model.to(dtype)).values()])
    assert (ours - wanted).norm() <= 5 * torch.finfo(dtype).eps * wanted.norm()


@every_variant
@pytest.mark.slow
def test_the_whole_network_compiles_to_one_graph(variant, monkeypatch):
    monkeypatch.setattr(loss, "CPU_CHUNK", 25 * 50)
    torch.compiler.reset()
    model = noisy(variant, n_layer=2 if variant in ("4 with extras", "7") else 1)  # Their block 0 is special.
    wanted = gradients(model)
    model.network.compile(backend="aot_eager", fullgraph=True)
    assert_same_gradients(gradients(model), wanted)


@every_variant
def test_weights_alone_rebuild_the_model(variant):
    model = noisy(variant, n_ffn=96)
    tensors = model.plain_weights(model.state_dict())
    assert ("copy_mask" in tensors) == (variant == "4 with extras")
    rebuilt = from_weights(tensors, ctx_len=21)
    assert rebuilt.settings == model.settings
    assert torch.equal(rebuilt(TOKENS), model(TOKENS))


@pytest.mark.parametrize("n_layer", [1, 2])
def test_version_7_loads_without_the_tensors_that_it_never_uses(n_layer):
    model = noisy("7", n_layer=n_layer)
    tensors = {name: x for name, x in model.network.state_dict().items() if name not in UNUSED_IN_V7}
    assert torch.equal(from_weights(tensors)(TOKENS), model(TOKENS))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda name, x: None if "gate" in name else x, "other than 4, 5.2, 6 and 7"),  # 5.0
        (lambda name, x: x[:, 0] if "time_decay" in name else x, "other than 4, 5.2, 6 and 7"),  # 5.1
        (lambda name, x: None if "ffn.key" in name else x, "no matrix ffn.key.weight"),
    ],
)
def test_other_files_are_refused(change, message):
    tensors = {name: change(name, x) for name, x in noisy("5").network.state_dict().items()}
    with pytest.raises(UserError, match=message):
        from_weights({name: x for name, x in tensors.items() if x is not None})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"version": 3}, "4, 5, 6 or 7"),
        ({"n_layer": 0}, "n_layer must be at least 1"),
        ({"dropout": 1}, "dropout must be"),
        ({"head_qk": -1}, "head_qk must be"),
        ({"head_size": 64}, "RWKV-4 has no heads"),
        ({"chunk_len": -1}, "chunk_len must be"),
        ({"state_tuning": True}, "RWKV-4 has no matrix state"),
        ({"version": 7, "state_tuning": True, "lora_rank": 2}, "cannot go with lora_rank"),
        ({"version": 5, "pre_ffn": 1}, "Only RWKV-4"),
        ({"version": 6, "n_embd": 96}, r"n_embd \(96\) must be a multiple of head_size \(64\)"),
        ({"version": 7, "ranks": {"mix": 8}}, "no rank 'mix'. Its ranks: w, a, v, g"),
        ({"version": 7, "ranks": {"w": 0}}, "ranks.w must be at least 1"),
    ],
)
def test_impossible_settings_are_named(settings, message):
    with pytest.raises(UserError, match=message):
        RWKV(vocab_size=50, **settings)


def test_default_sizes_are_rwkv_lms():
    with torch.device("meta"):
        six, seven = (RWKV(version=version, vocab_size=50, n_layer=1, n_embd=1024).settings for version in (6, 7))
    assert (six["n_ffn"], seven["n_ffn"], seven["head_size"]) == (3584, 4096, 64)
    assert seven["ranks"] == {"w": 64, "a": 64, "v": 64, "g": 160}  # 80 / 32 is a tie, and goes to the even side.
    assert (seven["weight_decay"], seven["betas"]) == (0, [0.9, 0.99])


@pytest.mark.slow
@pytest.mark.parametrize("key_scale", [1, 300])
@torch.no_grad()
def test_matches_transformers(key_scale):
    from transformers import RwkvConfig, RwkvForCausalLM

    model = noisy("4")
    for block in model.network.blocks:
        block.att.key.weight *= key_scale  # Keys in the hundreds reach the guard against overflow.
    renames = {"emb.": "embeddings.", "ln0": "pre_ln", ".att.": ".attention.", ".ffn.": ".feed_forward."}
    renames |= {"mix_k": "mix_key", "mix_v": "mix_value", "mix_r": "mix_receptance"}
    tensors = {}
    for name, tensor in model.network.state_dict().items():
        for old, new in renames.items():
            name = name.replace(old, new)
        tensors[name if name == "head.weight" else f"rwkv.{name}"] = tensor
    peer = RwkvForCausalLM(RwkvConfig(vocab_size=50, hidden_size=64, num_hidden_layers=2, rescale_every=0))
    peer.load_state_dict(tensors)
    torch.testing.assert_close(model(TOKENS), peer.eval()(TOKENS).logits, atol=1e-4, rtol=0)


def package_logits(cases, is_seven):
    """The `rwkv` package's logits for the first row of `TOKENS`, for each weights file and state file or None."""
    os.environ |= {"RWKV_V7_ON": str(int(is_seven)), "RWKV_JIT_ON": "0", "RWKV_CUDA_ON": "0"}
    from rwkv.model import RWKV

    found = []
    for weights, state in cases:
        model = RWKV(model=str(weights.with_suffix("")), strategy="cpu fp32")
        if state:  # As RWKV-Runner reads the file.
            matrices, state = torch.load(state), []
            for index in range(len(matrices)):
                matrix = matrices[f"blocks.{index}.att.time_state"]
                state += [torch.zeros(64), matrix if is_seven else matrix.mT.contiguous(), torch.zeros(64)]
        found.append(model.forward(TOKENS[0].tolist(), state, full_output=True)[0])
    return found


@pytest.mark.slow
@pytest.mark.parametrize("variants", ["456", "7"])  # The package reads either these or that, for a whole process.
def test_the_rwkv_package_gives_our_logits_from_weights_and_a_state_that_we_trained(variants, tmp_path):
    from lm_modules.callbacks import EpochCheckpoint, LRSchedule

    def train(model, folder):
        callbacks = [LRSchedule(init=1e-2, final=1e-2), EpochCheckpoint(folder)]
        quiet_trainer(max_epochs=1, callbacks=callbacks).fit(model, loader(shifted(torch.randint(50, (8, 4, 22)))))
        return folder / "rwkv-0.pth"

    cases = {}
    for variant in variants:
        model = RWKV(vocab_size=50, n_layer=2, n_embd=64, **VARIANTS[variant])
        weights = train(model, tmp_path / variant)
        cases[weights, None] = model
        if variant != "4":
            tuned = load(weights, state_tuning=True)
            merged, state = train(tuned, tmp_path / f"tuned{variant}"), tmp_path / f"state{variant}.pth"
            cli("export", "--weights", merged, "--format", "state", "--out", state)
            assert (tuned(TOKENS) - model(TOKENS)).abs().max() > 1e-2
            cases[weights, state] = tuned
            if variant != "7":  # For version 7, the package ignores a state among the weights.
                cases[merged, None] = tuned
    [found] = on_ranks(1, package_logits, list(cases), variants == "7")
    for model, logits in zip(cases.values(), found, strict=True):
        torch.testing.assert_close(logits, model(TOKENS)[0], atol=1e-4, rtol=0)
