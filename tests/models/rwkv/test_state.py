"""State tuning, and its file. `test_rwkv.py` holds both to the `rwkv` package."""

import json

import pytest
import torch

from lm_modules import RWKV, NanoGPT, load
from lm_modules.errors import UserError
from lm_modules.models.rwkv.state import load_state
from tests.harness import cli

from .tiny import TOKENS, noisy

NAME = "blocks.1.att.time_state"


@pytest.mark.parametrize("variant", "567")
def test_tuning_starts_from_the_weights_own_results_and_trains_the_state_alone(variant, tmp_path):
    model = noisy(variant)
    torch.save(model.network.state_dict(), tmp_path / "model.pth")
    tuned = load(tmp_path / "model.pth", state_tuning=True)
    assert torch.equal(tuned(TOKENS), model(TOKENS))
    trained = {name: list(x.shape) for name, x in tuned.network.named_parameters() if x.requires_grad}
    assert trained == {f"blocks.{index}.att.time_state": [2, 32, 32] for index in (0, 1)}


@pytest.mark.parametrize("variant", "567")
def test_a_state_among_the_weights_or_beside_them_gives_the_same_model(variant, tmp_path):
    tuned = noisy(variant, state_tuning=True)
    tensors = tuned.plain_weights(tuned.state_dict())
    state = RWKV.spec.converter.tuned_state(tensors)
    torch.save(tensors, tmp_path / "merged.pth")
    torch.save({name: x for name, x in tensors.items() if name not in state}, tmp_path / "base.pth")
    assert torch.equal(load(tmp_path / "merged.pth")(TOKENS), tuned(TOKENS))

    base = load(tmp_path / "base.pth")
    assert not torch.allclose(base(TOKENS), tuned(TOKENS))
    load_state(base, state)
    assert torch.equal(base(TOKENS, base.new_state()), tuned(TOKENS))
    RWKV(**base.settings).load_state_dict(base.state_dict())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({NAME: None}, f"another model: it has no {NAME}"),
        ({"blocks.2.att.time_state": torch.zeros(2, 32, 32)}, "blocks.2.att.time_state has no place"),
        ({NAME: torch.zeros(1, 64, 64)}, r"is \[1, 64, 64\], not \[2, 32, 32\]"),
        ({NAME: torch.full((2, 32, 32), torch.nan)}, "damaged"),
        ({"emb.weight": torch.zeros(50, 64)}, "no RWKV state: it holds emb.weight"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(change, message):
    model, state = noisy("7"), {f"blocks.{index}.att.time_state": torch.ones(2, 32, 32) for index in (0, 1)}
    with pytest.raises(UserError, match=message):
        load_state(model, {name: x for name, x in (state | change).items() if x is not None})
    assert not RWKV.spec.converter.tuned_state(model.network.state_dict())


def test_weights_without_a_state_export_none(tmp_path):
    torch.save(noisy("7").network.state_dict(), tmp_path / "model.pth")
    command = ["export", "--weights", tmp_path / "model.pth", "--format", "state", "--out", tmp_path / "state.pth"]
    assert "no tuned RWKV state" in cli(*command, status=2).err


def test_other_models_take_no_state():
    for model in noisy("4"), NanoGPT(vocab_size=8, n_layer=1, n_embd=8, n_head=1):
        with pytest.raises(UserError, match="Only RWKV-5, 6 and 7"):
            load_state(model, {})


@pytest.mark.slow
def test_the_recipe_lowers_the_validation_loss_on_packed_chats_and_changes_no_weight(tmp_path):
    weights, run, chats = tmp_path / "model.pth", tmp_path / "run", tmp_path / "chats.jsonl"
    torch.save(noisy("7", vocab_size=256).network.state_dict(), weights)
    turns = ([("user", f"Is it {number}?"), ("assistant", "Arr, matey!")] for number in range(40))
    records = ({"messages": [{"role": role, "content": text} for role, text in turn]} for turn in turns)
    chats.write_text("\n".join(map(json.dumps, records)))
    data = ["--data.path", chats, "--data.tokenizer", "byte", "--data.ctx_len", 96, "--data.pack", "true"]
    recipe = ["--config", "finetune.yaml", "--config", "state-tuning.yaml", "--trainer.max_steps", 12]
    cli("fit", *recipe, "--weights", weights, *data, "--data.micro_bsz", 1, "--run_dir", run)

    def loss(source):
        printed = cli("validate", "--weights", source, *data).out
        return json.loads(printed.splitlines()[-1])["val/loss"]

    assert loss(run) < loss(weights) - 0.05
    before, after = load(weights).network.state_dict(), load(run).network.state_dict()
    torch.testing.assert_close({name: after[name] for name in before}, before, rtol=0, atol=0)

    cli("export", "--weights", run, "--format", "state", "--out", tmp_path / "state.pth")
    assert list(torch.load(tmp_path / "state.pth")) == [name for name in after if name not in before]
    prompt = ["generate", "--prompt", "U", "--temperature", 0, "--max_tokens", 8]
    base = [*prompt, "--weights", weights, "--tokenizer", "byte"]
    assert cli(*base, "--state", tmp_path / "state.pth").out == cli(*prompt, "--weights", run).out != cli(*base).out
