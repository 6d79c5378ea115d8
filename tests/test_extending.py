"""The examples of docs/extending.md, and subclasses that override what Lightning lets them."""

import copy
import importlib
import json
import re
import sys

import pytest
import torch
import torch.nn.functional as F
import yaml
from pytorch_lightning import LightningModule
from pytorch_lightning.cli import LightningCLI
from pytorch_lightning.loggers import CSVLogger

from lm_modules import LanguageModel, LLaMA, Scores, TokenData, complete, load
from lm_modules.errors import UserError
from lm_modules.models.filling import empty
from tests.commands.tiny import fit_args, write_corpus
from tests.conftest import ROOT
from tests.harness import cli, loader, quiet_trainer, read_rows
from tests.models.tiny import SIZES, batches, by_hand, masked_rows, packed, padded, train
from tests.strategies.ranks import on_ranks

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    """A folder on the import path with the page's files, and a corpus."""
    folder = tmp_path_factory.mktemp("examples")
    page = (ROOT / "docs" / "extending.md").read_text(encoding="utf-8")
    for name, source in re.findall(r"```\w+\n# (\w+\.(?:py|yaml))\n(.*?)```", page, re.DOTALL):
        (folder / name).write_text(source)
    write_corpus(folder / "words.txt")
    sys.path.insert(0, str(folder))
    yield folder
    sys.path.remove(str(folder))


@pytest.fixture(autouse=True)
def seed_and_folder(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)


def example(path):
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)


def column(folder, key):
    return [row[key] for row in read_rows(folder, key)]


def test_the_smoothed_loss_is_a_mean_over_the_update_and_reports_no_perplexity(examples, tmp_path):
    model, rows = example("smoothed.Smoothed")(n_head=2, weight_decay=0.0, **SIZES), masked_rows(12)
    updates = [padded(rows[first : first + 4]) for first in (0, 4, 8)]
    wanted = by_hand(copy.deepcopy(model), updates, lambda *pair: F.cross_entropy(*pair, label_smoothing=0.1))
    assert train(model, [padded([row]) for row in rows], accumulate_grad_batches=4).losses == pytest.approx(wanted)

    cli(*fit_args(examples / "words.txt", "--model=smoothed.Smoothed", "--run_dir=run", steps=1))
    assert not {"val/ppl", "val/bpc"} & set(read_rows(tmp_path / "run", "val/loss")[-1])
    assert type(load("run")) is LLaMA


@pytest.fixture(scope="module")
def distil(examples):
    """The flags of a distillation from a small RWKV."""
    teacher = examples / "teacher"
    cli(*fit_args(examples / "words.txt", "--run_dir", teacher, config="rwkv.yaml", steps=3))
    flags = ["--model=distilled.Distilled", f"--model.teacher={teacher}", "--lr.total_steps=4"]
    return lambda steps, *more: [str(word) for word in fit_args(examples / "words.txt", *flags, *more, steps=steps)]


@pytest.fixture(scope="module")
def distilled(examples, distil):
    cli(*distil(4, "--run_dir", examples / "whole"))
    return examples / "whole"


def test_the_distillation_trains_resumes_and_reloads(examples, distil, distilled, tmp_path):
    for steps in (2, 4):
        cli(*distil(steps, "--run_dir=parts"))
    assert column(tmp_path / "parts", "train/loss") == column(distilled, "train/loss")
    for row in read_rows(distilled, "train/loss"):
        assert row["train/loss"] == pytest.approx((row["train/kl"] + row["train/nll"]) / 2)
    assert column(distilled, "val/kl")[-1] < column(distilled, "train/kl")[0]

    tokens, kind = torch.randint(20, (2, 9)), example("distilled.Distilled")
    again = load("parts", kind, alpha=0.1)
    assert again.alpha == 0.1
    assert torch.equal(again.teacher(tokens), load(examples / "teacher")(tokens))
    stock = kind.load_from_checkpoint("parts/checkpoints/step-4.ckpt", alpha=0.2)
    for model in (load("parts"), load(next(distilled.glob("*-1.pth"))), stock):
        assert torch.equal(model(tokens), again(tokens))


def _run(folder, commands):
    sys.path.insert(0, str(folder))
    for command in commands:
        cli(*command)


@pytest.fixture(scope="module")
def fit_example(examples):
    """A function from a run's name, its length and further flags to a `fit` command."""

    def command(name, steps, *flags):
        return fit_args(examples / "words.txt", *flags, "--lr.total_steps=4", "--run_dir", examples / name, steps=steps)

    return command


MIXER, PARALLEL = "--model=mixer.Mixer", "--model=parallel.Parallel"
ANCHORED = ("--objective=anchored.Anchored", "--objective.strength=0.5")


@pytest.fixture(scope="module")
def sharded(examples, distil, fit_example):
    """The folder of the runs on two ranks, which all share one start of them."""
    commands = []
    for strategy in ("fsdp", "deepspeed_stage_3"):
        flags = [f"--trainer.strategy={strategy}", "--data.micro_bsz=2", "--run_dir", examples / strategy]
        commands += [distil(2, *flags), distil(4, *flags)]
    fsdp = ["--trainer.strategy=fsdp", "--data.micro_bsz=2"]
    for name, steps in [("mixer-fsdp", 4), ("mixer-fsdp-parts", 2), ("mixer-fsdp-parts", 4)]:
        commands.append(fit_example(name, steps, MIXER, *fsdp))
    commands.append(fit_example("anchored-fsdp", 4, *ANCHORED, *fsdp))
    commands.append(fit_example("parallel-split", 4, PARALLEL, "--trainer.strategy=tensor_parallel"))
    on_ranks(2, _run, examples, commands)
    return examples


def assert_same_losses(folder, wanted):
    assert column(folder, "train/loss") == pytest.approx(column(wanted, "train/loss"), abs=1e-5)


@pytest.mark.parametrize("strategy", ["fsdp", "deepspeed_stage_3"])
def test_the_distillation_gives_the_same_sharded(sharded, distilled, strategy):
    assert_same_losses(sharded / strategy, distilled)
    tokens = torch.randint(20, (2, 9))
    student = load(sharded / strategy, example("distilled.Distilled"))
    torch.testing.assert_close(student(tokens), load(distilled)(tokens))


def test_the_example_architecture_trains_under_fsdp_resumes_exactly_generates_and_reloads(sharded, fit_example):
    cli(*fit_example("mixer", 4, MIXER))
    assert_same_losses(sharded / "mixer-fsdp", sharded / "mixer")
    names = ("mixer", "mixer-fsdp", "mixer-fsdp-parts")
    alone, whole, resumed = (load(sharded / name, example("mixer.Mixer")) for name in names)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), atol=0, rtol=0)
    tokens = torch.randint(20, (2, 9))
    torch.testing.assert_close(resumed(tokens), alone(tokens))

    greedy = ["--prompt=the", "--temperature=0", "--max_tokens=8"]
    printed = cli("generate", "--weights", sharded / "mixer-fsdp-parts", "--model.class_path=mixer.Mixer", *greedy).out
    [text] = complete(alone, ["the"], temperature=0, max_tokens=8)
    assert len(text) == 8 and text in printed


def test_the_architecture_with_a_spec_has_flags_splits_and_packs(sharded, fit_example):
    assert "The number of attention heads" in cli("fit", "--model.help", "parallel.Parallel").out
    cli(*fit_example("parallel", 4, PARALLEL))
    assert_same_losses(sharded / "parallel-split", sharded / "parallel")
    model, rows = load(sharded / "parallel", example("parallel.Parallel"), dropout=0.1), masked_rows(6)
    assert (model.config.n_embd, model.config.dropout) == (32, 0.1)
    torch.testing.assert_close(model.training_step(packed(rows)), model.training_step(padded(rows)))


def test_the_example_objective_trains_resumes_and_shards_its_reference(sharded, fit_example):
    for name, steps in [("anchored", 4), ("anchored-parts", 2), ("anchored-parts", 4)]:
        cli(*fit_example(name, steps, *ANCHORED))
    assert column(sharded / "anchored-parts", "train/loss") == column(sharded / "anchored", "train/loss")
    assert_same_losses(sharded / "anchored-fsdp", sharded / "anchored")
    first, *later = column(sharded / "anchored", "train/kl")
    assert first == pytest.approx(0, abs=1e-7) and min(later) > 1e-6
    assert "objective" in cli(*fit_example("anchored", 5, ANCHORED[0], "--objective.strength=0.2"), status=2).err
    assert load(sharded / "anchored").settings["objective"] == "lm"


def test_the_example_objective_keeps_packed_examples_apart_in_its_reference_too(examples):
    model, rows = LLaMA(n_head=2, objective=example("anchored.Anchored")(0.5), **SIZES), masked_rows(6)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight)
    together, apart = model.training_step(packed(rows)), model.training_step(padded(rows))
    torch.testing.assert_close(together, apart)


def test_the_optimiser_and_the_callback_work_from_the_command_line(examples, tmp_path):
    flags = ["--config", examples / "sgd.yaml", "--trainer.callbacks+=weight_norm.WeightNorm", "--run_dir=run"]
    cli(*fit_args(examples / "words.txt", *flags, config="rwkv7.yaml", steps=2))
    cli(*fit_args(examples / "words.txt", *flags, config="rwkv7.yaml", steps=3))
    groups = torch.load("run/checkpoints/step-3.ckpt", weights_only=True)["optimizer_states"][0]["param_groups"]
    assert {(group["momentum"], group["nesterov"]) for group in groups} == {(0.9, True)}
    assert {round(group["lr"] / groups[0]["lr"], 6) for group in groups} == {1, 2}
    norm = torch.nn.utils.get_total_norm(load("run").parameters())
    assert column(tmp_path / "run", "weight_norm")[-1] == pytest.approx(norm.item())


def test_the_example_architecture_trains_loads_and_continues_from_a_state(examples, tmp_path):
    flags = ["--model=mixer.Mixer", "--model.grad_cp=true", "--run_dir=run", "--lr.init=2e-2", "--data.epoch_steps=30"]
    assert "Sample" in cli(*fit_args(examples / "words.txt", *flags, steps=30)).out
    loss = column(tmp_path / "run", "val/loss")[-1]
    assert loss < 2
    scored = cli("validate", "--model=mixer.Mixer", "--weights=run", "--trainer.accelerator=cpu").out
    assert json.loads(scored.splitlines()[-1])["val/loss"] == pytest.approx(loss, abs=1e-6)

    model, tokens = load("run/mixer-0.pth", example("mixer.Mixer")).train(), torch.randint(20, (2, 9))
    assert model.network.grad_cp
    state = model.new_state()
    whole, parts = model(tokens), torch.cat([model(part, state) for part in tokens.split(4, 1)], 1)
    torch.testing.assert_close(parts, whole)
    gradients = [torch.autograd.grad(logits.square().mean(), list(model.parameters())) for logits in (parts, whole)]
    torch.testing.assert_close(*gradients)
    with pytest.raises(UserError, match="MixerNetwork cannot keep the documents"):
        model(tokens, positions=torch.zeros_like(tokens))


class OwnStep(LLaMA):
    def training_step(self, batch, batch_idx):
        inputs, targets = batch
        loss = F.cross_entropy(self(inputs).mT, targets)
        self.log("train/loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Manual(OwnStep):
    def __init__(self, **settings):
        super().__init__(**settings)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        loss = LLaMA.training_step(self, batch, batch_idx)
        self.log("train/loss", loss)
        self.manual_backward(loss)
        self.optimizers().step()
        self.optimizers().zero_grad()


@pytest.mark.parametrize("kind", [OwnStep, Manual])
def test_a_subclass_trains_with_its_own_step_and_optimiser(kind):
    model, data = kind(n_head=2, **SIZES), batches(4)
    twin = copy.deepcopy(model)
    wanted = by_hand(twin, data, F.cross_entropy, torch.optim.SGD(twin.parameters(), lr=0.1))
    assert train(model, data).losses == pytest.approx(wanted, abs=1e-5)


def test_no_hook_needs_a_call_to_super():
    hooks = [name for name in dir(LightningModule) if name.startswith("on_") and callable(getattr(LLaMA, name))]
    hooks = [name for name in (*hooks, "setup", "teardown") if not re.search("transfer|model_", name)]
    deaf = type("Deaf", (LLaMA,), {name: lambda self, *args, **kwargs: None for name in hooks})
    rows, results = [padded([row]) for row in masked_rows(8)], []
    for kind in (LLaMA, deaf):
        torch.manual_seed(1)
        model, trainer = kind(n_head=2, **SIZES).eval(), quiet_trainer(max_epochs=1, accumulate_grad_batches=4)
        trainer.fit(model, loader(rows), loader(rows))
        trainer.save_checkpoint("last.ckpt", weights_only=False)
        results.append((dict(trainer.callback_metrics), load("last.ckpt").state_dict()))
    assert {"train/loss", "train/grad_norm", "val/loss"} <= set(results[0][0])
    torch.testing.assert_close(*results, atol=0, rtol=0)


class Scaled(LLaMA):
    def __init__(self, start: float = 1.0, **settings):
        super().__init__(**settings)
        self.scale = torch.nn.Parameter(torch.tensor(start))

    def loss(self, batch):
        return Scores(F.cross_entropy(self.scale * self(batch.inputs).mT, batch.targets, reduction="sum"))


def test_a_layer_of_the_subclass_is_trained_and_saved():
    with empty():
        model = Scaled(2.0, n_head=2, **SIZES)
    assert model.network.head.weight.is_meta and model.scale == 2
    trainer = quiet_trainer(max_epochs=1)
    trainer.fit(model, loader(batches(3)))
    trainer.save_checkpoint("last.ckpt")
    assert load("last.ckpt", Scaled).scale == model.scale != 2


def test_a_loss_that_is_no_sum_is_refused():
    unsummed = type("Unsummed", (LLaMA,), {"loss": lambda self, batch: self.log_probs(*batch).mean()})
    with pytest.raises(UserError, match=r"Unsummed.loss must return Scores"):
        train(unsummed(n_head=2, **SIZES), batches(1))


def test_each_validation_loader_has_its_metrics_beside_those_of_all():
    model, first, second = LLaMA(n_head=2, **SIZES), batches(1), batches(3)
    one, other = (quiet_trainer().validate(model, loader(x), verbose=False)[0]["val/loss"] for x in (first, second))
    for loaders, names in (
        ([loader(first), loader(second)], ("val/loss/dataloader_idx_0", "val/loss/dataloader_idx_1")),
        ({"web": loader(first), "code": loader(second)}, ("val/web/loss", "val/code/loss")),
    ):
        trainer = quiet_trainer()
        trainer.validate(model, loaders, verbose=False)
        found = [trainer.callback_metrics[name].item() for name in (*names, "val/loss")]
        assert found == pytest.approx([one, other, (one + 3 * other) / 4])


@pytest.mark.parametrize("subclass_mode", [True, False])
def test_a_stock_command_line_trains_resumes_and_logs_the_settings(examples, monkeypatch, subclass_mode):
    model = {"vocab_size": 40, "n_layer": 1, "n_embd": 16, "dropout": 0.0}
    config = {
        "model": {"class_path": "lm_modules.LLaMA", "init_args": model} if subclass_mode else model,
        "data": {"path": str(examples / "words.txt"), "ctx_len": 8, "micro_bsz": 2, "epoch_steps": 2},
        "trainer": {"accelerator": "cpu", "enable_progress_bar": False},
        "seed_everything": 1,
    }
    config["trainer"]["logger"] = {"class_path": "CSVLogger", "init_args": {"save_dir": "logs"}}
    with open("stock.yaml", "w") as file:
        yaml.safe_dump(config, file)
    monkeypatch.setattr(sys, "argv", ["stock"])

    def fit(*flags):
        kind = LanguageModel if subclass_mode else LLaMA
        return LightningCLI(kind, TokenData, subclass_mode_model=subclass_mode, args=["fit", "-c=stock.yaml", *flags])

    whole, saved = (
        fit("--trainer.max_steps=4"),
        fit("--trainer.max_steps=2").trainer.checkpoint_callback.best_model_path,
    )
    resumed = fit("--trainer.max_steps=4", f"--ckpt_path={saved}")
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), atol=0, rtol=0)
    assert LLaMA.load_from_checkpoint(saved).settings == whole.model.settings
    assert isinstance(whole.trainer.logger, CSVLogger)
    with open(f"{whole.trainer.log_dir}/hparams.yaml") as file:
        logged = file.read()
    assert "n_embd: 16" in logged and "micro_bsz: 2" in logged
    assert whole.model.hparams.n_ffn == whole.model.settings["n_ffn"]
