"""The optimisers, and the refusal to train 16-bit weights that have no float32 copy."""

import copy
import shutil

import pytest
import torch
import torch.nn.functional as F

from lm_modules import LLaMA, NanoGPT, load
from lm_modules.errors import UserError
from lm_modules.models.optimizer import build_optimizer
from tests.commands.tiny import fit_args, write_corpus
from tests.conftest import ROOT
from tests.harness import cli, loader, quiet_trainer, shifted
from tests.models.tiny import MODELS, SIZES, batches, by_hand, train


@pytest.mark.parametrize(("precision", "remedy"), [("bf16-true", "bf16-mixed"), ("16-true", "16-mixed")])
@pytest.mark.parametrize("how", ["precision", "cast"])
def test_a_trainer_of_ones_own_refuses_pure_half_precision(precision, remedy, how):
    model = NanoGPT(vocab_size=10, ctx_len=4, n_layer=1, n_embd=8, n_head=2)
    if how == "cast":
        model.to(torch.bfloat16 if precision == "bf16-true" else torch.float16)
    trainer = quiet_trainer(max_steps=1, precision=precision if how == "precision" else "32-true")
    with pytest.raises(UserError, match=remedy):
        trainer.fit(model, loader(shifted(torch.ones(1, 2, 5))))


def test_fit_refuses_pure_bf16_before_writing_unless_it_is_allowed_and_scoring_takes_it(tmp_path):
    run = tmp_path / "run"
    command = fit_args(write_corpus(tmp_path / "words.txt"), "--run_dir", run, "--trainer.precision=bf16-true", steps=1)
    assert "lost to rounding" in cli(*command, status=2).err and not run.exists()
    assert "Finished at step 1" in cli(*command, "--model.allow_bf16_true=true").out
    assert not load(run).settings["allow_bf16_true"]  # A run from these weights must ask again.
    assert "val/loss" in cli("validate", "--weights", run, "--trainer.precision=bf16-true").out


def test_a_run_that_a_release_began_may_go_on_in_pure_bf16(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path / "copy"))
    printed = cli("fit", "--config=nanogpt/config.yaml", "--trainer.max_steps=4", "--trainer.precision=bf16-true").out
    assert "Resuming" in printed and "Finished at step 4" in printed


def test_muon_takes_the_hidden_matrices_and_survives_a_reload():
    model = MODELS["llama"](optimizer="muon")
    twin = copy.deepcopy(model)
    hidden = [weight for weight in twin.network.blocks.parameters() if weight.ndim == 2]
    ends = [weight for weight in twin.parameters() if weight.ndim == 2 and weight not in set(hidden)]
    norms = [weight for weight in twin.parameters() if weight.ndim == 1]
    references = [
        torch.optim.Muon(hidden, lr=6e-4, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(ends, lr=6e-4, betas=(0.9, 0.95), weight_decay=0.1, fused=True),
        torch.optim.AdamW(norms, lr=6e-4, betas=(0.9, 0.95), weight_decay=0.0, fused=True),
    ]
    saved = None
    for batch in batches(3):
        optimizer = build_optimizer(model.network, model.config)
        if saved:
            optimizer.load_state_dict(saved)
        for module, optimizers in ((model, [optimizer]), (twin, references)):
            module.zero_grad()
            module.training_step(batch, 0).backward()
            for each in optimizers:
                each.step()
        saved = copy.deepcopy(optimizer.state_dict())
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), atol=0, rtol=0)


def test_a_named_optimiser_steps_as_torchs_own_with_decay_on_matrices():
    model, data = LLaMA(n_head=2, optimizer={"class_path": "rmsprop", "init_args": {"lr": 1e-3}}, **SIZES), batches(4)
    twin = copy.deepcopy(model)
    groups = [{"params": [x for x in twin.parameters() if x.ndim == n], "weight_decay": 0.1 * (n - 1)} for n in (1, 2)]
    wanted = by_hand(twin, data, F.cross_entropy, torch.optim.RMSprop(groups, lr=1e-3))
    assert train(model, data).losses == pytest.approx(wanted, abs=1e-5)


@pytest.mark.parametrize(
    "optimizer, words",
    [
        ("LBFGS", "several times"),
        ("Rprop", "no weight decay"),
        ("os.getcwd", "no subclass"),
        ({"class_path": "SGD", "init_args": {"momentun": 1}}, "momentun"),
    ],
)
def test_an_optimiser_that_cannot_work_is_refused_by_name(optimizer, words):
    with pytest.raises(UserError, match=words):
        train(LLaMA(n_head=2, optimizer=optimizer, **SIZES), batches(1))
