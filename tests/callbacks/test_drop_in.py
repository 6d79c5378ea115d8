"""The callbacks in other people's projects."""

import ast
import json
import re
import shutil
import signal
import subprocess
import sys
from functools import partial
from importlib import metadata

import pytest
import pytorch_lightning as pl
import yaml
from torch.utils.data import DataLoader

from lm_modules import __version__, callbacks
from lm_modules.callbacks import EpochCheckpoint, FileLog, LRSchedule

from ..conftest import ROOT
from .strangers import Regressor, Stream, TwoOptimizers, column, fit, points, rows, saved

# LossPlot and WandbLog take most of a second each. They have their own tests, and join in the subprocesses below.
QUICK = [name for name in callbacks.__all__ if name not in ("LossPlot", "WandbLog")]


def example(language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / "docs/callbacks.md").read_text(), re.DOTALL)[1]


@pytest.mark.parametrize(
    "options",
    [
        {"max_steps": 6},
        {"max_steps": 6, "model": partial(Regressor, as_dict=True), "accumulate_grad_batches": 3},
        {"max_steps": 12, "model": TwoOptimizers},
        {"max_steps": 12, "model": partial(TwoOptimizers, every=2)},
        {"max_steps": 6, "train": lambda: DataLoader(Stream(), batch_size=4)},
    ],
    ids=["a tensor", "a dict, accumulated", "two optimisers", "manual accumulation", "no length"],
)
def test_all_together_beside_a_logger_and_a_model_checkpoint(tmp_path, options):
    theirs, logger = pl.callbacks.ModelCheckpoint(monitor="val_loss"), pl.loggers.CSVLogger(tmp_path, "csv", "v")
    used = [theirs, *(getattr(callbacks, name)() for name in QUICK)]
    trainer = fit(tmp_path, used, val=points, logger=logger, enable_checkpointing=True, **options)
    assert column(tmp_path, "step", of="samples_per_s") == [1, 2, 3, 4, 5, 6]
    assert column(tmp_path, "lr", of="lr")[::5] == pytest.approx([0.01, 0.001])
    assert {"best.ckpt", "step-6.ckpt"} <= set(saved(tmp_path))
    assert "samples_per_s" in (tmp_path / "csv/v/metrics.csv").read_text()
    [scores] = trainer.validate(dataloaders=points(), ckpt_path="best", verbose=False)
    assert trainer.ckpt_path == theirs.best_model_path and scores["val_loss"] == theirs.best_model_score


def test_a_run_resumes_from_the_projects_own_checkpoint(tmp_path):
    def run(folder, max_epochs, **more):
        used = [pl.callbacks.ModelCheckpoint(folder, "theirs"), LRSchedule(0.1, total_steps=10), FileLog()]
        fit(folder, used, TwoOptimizers, max_epochs=max_epochs, enable_checkpointing=True, **more)
        return [(row["step"], row["lr"], row["fit_loss"]) for row in rows(folder, "lr")]

    run(tmp_path / "parts", 1)
    assert run(tmp_path / "parts", 2, ckpt_path=tmp_path / "parts/theirs.ckpt") == run(tmp_path / "whole", 2)


def test_the_manuals_own_callback_is_given_each_row(tmp_path, capsys):
    names = {}
    exec(example("py"), names)
    fit(tmp_path, [names["PrintRows"](), FileLog()], max_steps=4)
    printed = [line.split(" ", 1) for line in capsys.readouterr().out.splitlines()]
    assert [int(step) for step, _ in printed] == [1, 2, 3, 4]
    assert [ast.literal_eval(row) for _, row in printed] == rows(tmp_path)


def test_three_callbacks_write_the_documented_files(tmp_path):
    fit(tmp_path, [LRSchedule(init=6e-4, final=1e-5), EpochCheckpoint(tmp_path), FileLog(tmp_path)], max_steps=7)
    names = sorted(path.name for path in tmp_path.glob("[!.]*"))
    assert names == ["metrics.jsonl", "regressor-0.pth", "regressor-1.pth", "train_log.txt"]


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_the_documented_classifier_learns_and_continues_after_ctrl_c(tmp_path, monkeypatch, package):
    def run(folder, interrupt_at=None):
        def training_step(module, batch):
            if module.global_step == interrupt_at:
                signal.raise_signal(signal.SIGINT)
            return usual(module, batch)

        monkeypatch.chdir(folder)
        setup, last_line = example("python").replace("lightning.pytorch", package).rstrip().rsplit("\n", 1)
        exec(setup.replace("pl.Trainer(", "pl.Trainer(accelerator='cpu', "), names := {"__name__": "example"})
        usual, names["Classifier"].training_step = names["Classifier"].training_step, training_step
        exec(last_line, names)
        return column(folder / "stripes", "val_loss", of="val_loss")

    (tmp_path / "stopped").mkdir()
    with pytest.raises(SystemExit, match="130"):
        run(tmp_path / "stopped", interrupt_at=32)
    assert run(tmp_path / "stopped") == run(tmp_path)
    assert rows(tmp_path / "stripes", "val_accuracy")[-1]["val_accuracy"] > 0.95


# The order of imports is the subject, so each project is forked from an interpreter that has loaded no Lightning.
PROJECTS = """
import gc, importlib, json, os, sys, traceback
gc.disable()
import jsonargparse, matplotlib.figure, torch._dynamo, torchmetrics, wandb

def run(package, ours, order):
    wandbs = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "wandb"}
    assert not {"lightning", "pytorch_lightning", "lm_modules"} & set(sys.modules)
    for name in order:
        if name.startswith("without:"):
            sys.modules[name.removeprefix("without:")] = None
        else:
            importlib.import_module(name)
    allowed = (ours, "lm_modules.version")
    loaded = [name for name in sys.modules if name.startswith("lm_modules.") and not name.startswith(allowed)]
    loaded += [name for name in ("wandb", "deepspeed") if name in sys.modules]
    sys.modules.update(wandbs)
    boring = importlib.import_module(package + ".demos.boring_classes")
    cli = importlib.import_module(package + ".cli")
    cli.LightningCLI(boring.BoringModel, args=["fit", "--config", "project.yaml"])
    wandb.teardown()
    return loaded

for line in sys.stdin:
    folder, path, *arguments = json.loads(line)
    if not os.fork():
        answer = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)
        os.chdir(folder)
        sys.path.insert(0, path)
        try:
            print(json.dumps(run(*arguments)), file=answer, flush=True)
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    if os.wait()[1]:
        print(json.dumps("It failed."), flush=True)
"""


@pytest.fixture(scope="module")
def run_project(tmp_path_factory):
    """Runs a project's LightningCLI in a new process, and returns the needless modules that its imports loaded."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", PROJECTS], cwd=tmp_path_factory.mktemp("empty"), **pipes) as server:

        def run(*arguments):
            print(json.dumps(arguments, default=str), file=server.stdin, flush=True)
            return json.loads(server.stdout.readline())

        yield run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("package", "ours", "order"),
    [
        ("lightning.pytorch", "lm_modules.callbacks", ["lm_modules.callbacks", "lightning.pytorch"]),
        ("lightning.pytorch", "copied", ["without:pytorch_lightning", "lightning.pytorch", "copied"]),
        ("pytorch_lightning", "copied", ["without:lightning", "copied", "pytorch_lightning"]),
        ("pytorch_lightning", "lm_modules.callbacks", ["lightning", "pytorch_lightning", "lm_modules.callbacks"]),
    ],
    ids=["ours first", "a copy, lightning alone", "a copy, pytorch_lightning alone", "ours last"],
)
def test_a_projects_own_command_line_takes_them_from_yaml(tmp_path, run_project, package, ours, order):
    if ours == "copied":
        shutil.copytree(ROOT / "callbacks", tmp_path / ours)
    config = yaml.safe_load(example("yaml").replace("lm_modules.callbacks", ours))
    listed = [entry["class_path"] for entry in config["trainer"]["callbacks"]]
    others = [f"{ours}.{name}" for name in callbacks.__all__ if f"{ours}.{name}" not in listed]
    config["trainer"]["callbacks"] += [{"class_path": path} for path in others]
    config["trainer"] |= {"accelerator": "cpu", "max_steps": 20, "log_every_n_steps": 10}
    (tmp_path / "project.yaml").write_text(yaml.safe_dump(config))
    assert run_project(tmp_path, tmp_path if ours == "copied" else ROOT, package, ours, order) == []
    assert column(tmp_path, "lr")[-1] == pytest.approx(1e-4) and saved(tmp_path) == ["step-20.ckpt"]
    assert all(any(tmp_path.glob(name)) for name in ("loss.png", "boringmodel-0.pth", "wandb/offline-run-*"))


@pytest.mark.slow
def test_the_folder_installs_alone_and_needs_only_what_lightning_brings(tmp_path, monkeypatch):
    source = shutil.copytree(ROOT / "callbacks", tmp_path / "source", ignore=shutil.ignore_patterns("__pycache__"))
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--target", site := tmp_path / "site"]
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", *options, source], check=True)
    [found] = metadata.distributions(path=[str(site)])
    assert found.version == __version__ and {path.name for path in site.glob("*[!o]")} == {"lm_callbacks"}
    ours = {path.relative_to(ROOT / "callbacks") for path in (ROOT / "callbacks").rglob("*.py")}
    assert {path.relative_to(site / "lm_callbacks") for path in site.rglob("*.py")} == ours

    declared = {re.match(r"[\w-]+", line)[0].replace("-", "_") for line in found.requires}
    text = "\n".join(path.read_text() for path in site.rglob("*.py"))
    imported = set(re.findall(r"^ *(?:import|from) ([a-z]\w+)[\w.]*(?: import .*| as \w+)?$", text, re.MULTILINE))
    lightnings = {"pytorch_lightning", "torch", "fsspec", "lightning_utilities", "deepspeed"}
    declared = {"yaml" if name == "pyyaml" else name for name in declared}
    assert imported - set(sys.stdlib_module_names) - lightnings == declared

    monkeypatch.syspath_prepend(site)
    import lm_callbacks

    fit(tmp_path, [lm_callbacks.FileLog(), lm_callbacks.RunCheckpoint()], max_steps=2)
    assert column(tmp_path, "step") == [1, 2] and saved(tmp_path) == ["step-2.ckpt"]
