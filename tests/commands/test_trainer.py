"""Each argument of `Trainer`, and each stock callback and logger, does under `fit` what Lightning says or is refused.

To keep this quick, a few runs take many of them at once, and each row of the tables looks at one of those runs.
"""

import csv
import inspect
import json
from functools import cache
from importlib.util import find_spec
from types import SimpleNamespace

import lightning.pytorch
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins import TorchCheckpointIO

from lm_modules import load
from tests.commands.tiny import fit_args, write_corpus
from tests.harness import cli, read_rows


class Probe(lightning.pytorch.Callback):
    """A user's callback, derived from the other Lightning package."""

    latest = None

    def __init__(self):
        Probe.latest, self.batches, self.scored, self.rates, self.loaders = self, [], [], [], []

    def on_train_epoch_start(self, trainer, pl_module):
        self.loaders.append(trainer.train_dataloader)

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        self.trainer = trainer
        self.batches.append(batch.inputs.tolist())
        self.rates.append([group["lr"] for group in trainer.optimizers[0].param_groups])

    def on_before_backward(self, trainer, pl_module, loss):
        self.anomaly, self.dtype = torch.is_anomaly_enabled(), next(pl_module.parameters()).dtype
        self.deterministic, self.benchmark = (
            torch.are_deterministic_algorithms_enabled(),
            torch.backends.cudnn.benchmark,
        )

    def on_train_batch_end(self, trainer, pl_module, *_):
        self.largest = max(
            weight.grad.abs().max().item() for weight in pl_module.parameters() if weight.grad is not None
        )

    def on_validation_batch_start(self, trainer, *_, **__):
        self.scored.append("sanity" if trainer.sanity_checking else trainer.global_step)


class CountedIO(TorchCheckpointIO):
    saves = 0

    def save_checkpoint(self, *args, **kwargs):
        CountedIO.saves += 1
        super().save_checkpoint(*args, **kwargs)


called = []


def note(trainer, pl_module):
    called.append(trainer.global_step)


def rows_of(batch):
    return len(batch.inputs)


def spec(name, **arguments):
    return {"class_path": name, "init_args": arguments}


PROBE = spec(f"{__name__}.Probe")
RUNS = {
    "most": {
        **{"accelerator": "cpu", "strategy": "auto", "devices": 1, "num_nodes": 1, "precision": "64-true"},
        **{"max_steps": -1, "max_epochs": 4, "accumulate_grad_batches": 2, "limit_train_batches": 4},
        **{"limit_val_batches": 1, "limit_test_batches": 1, "limit_predict_batches": 1, "num_sanity_val_steps": 1},
        **{"val_check_interval": 1, "check_val_every_n_epoch": 2, "log_every_n_steps": 2, "logger": True},
        **{"gradient_clip_val": 1e-4, "gradient_clip_algorithm": "value", "deterministic": "warn", "benchmark": True},
        **{"profiler": "simple", "detect_anomaly": True, "reload_dataloaders_every_n_epochs": 2},
        **{"inference_mode": False, "use_distributed_sampler": False, "sync_batchnorm": True},
        "plugins": spec(f"{__name__}.CountedIO"),
        "callbacks": [
            *(
                PROBE,
                spec("pytorch_lightning.Callback"),
                spec("Checkpoint"),
                spec("ModelSummary"),
                spec("TQDMProgressBar"),
            ),
            spec("lightning.pytorch.callbacks.ModelCheckpoint", filename="mine-{step}", monitor="val/loss"),
            spec("LambdaCallback", on_train_end=f"{__name__}.note"),
        ],
    },
    "stopped": {
        **{"max_steps": 30, "min_steps": 7, "min_epochs": 2, "enable_autolog_hparams": False},
        "logger": [
            spec("CSVLogger", save_dir="csv"),
            spec("TensorBoardLogger", save_dir="board"),
        ],
        "callbacks": [
            *(PROBE, spec("RichProgressBar"), spec("RichModelSummary"), spec("LearningRateMonitor")),
            *(spec("DeviceStatsMonitor"), spec("ThroughputMonitor", batch_size_fn=f"{__name__}.rows_of")),
            spec("EarlyStopping", monitor="val/loss", min_delta=100, patience=1),
        ],
    },
    "timed": {
        **{"max_time": "00:00:00:00", "enable_progress_bar": False, "enable_model_summary": True},
        **{"enable_checkpointing": True, "callbacks": PROBE, "min_epochs": 1},
    },
    "timer": {"min_epochs": 1, "callbacks": [spec("Timer", duration="00:00:00:00"), spec("ProgressBar")]},
    "overfit": {"overfit_batches": 1, "accumulate_grad_batches": 2, "max_steps": 4, "callbacks": PROBE},
    "trial": {"fast_dev_run": 2, "accumulate_grad_batches": 2, "callbacks": PROBE},
    "finder": {"max_steps": 2, "callbacks": [PROBE, spec("LearningRateFinder", num_training_steps=16, min_lr=1e-5)]},
    "spike": {"callbacks": spec("SpikeDetection", mode="max", window=1, warmup=1, rtol=None)},
    "wandb": {"max_steps": 1, "logger": spec("WandbLogger", offline=True, save_dir=".")},
}


@pytest.fixture(scope="module")
def fit(tmp_path_factory):
    corpus = write_corpus(tmp_path_factory.mktemp("corpus") / "words.txt", words=1000)

    def fit(trainer, *more, status=0, folder=None):
        folder = folder or tmp_path_factory.mktemp("lightning")
        flags = [f"--trainer.{k}={v if isinstance(v, str) else json.dumps(v)}" for k, v in trainer.items()]
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(folder)
            patch.setattr(torch.backends.cudnn, "benchmark", False)
            try:
                result = cli(*fit_args(corpus, "--trainer.default_root_dir=run", *flags, *more), status=status)
            finally:
                torch.use_deterministic_algorithms(False)
        return SimpleNamespace(**result._asdict(), cwd=folder, folder=folder / "run", probe=Probe.latest)

    return fit


@pytest.fixture(scope="module")
def runs(fit):
    return cache(lambda name: fit(RUNS[name], status=1 if name == "spike" else 0))


def steps(run, key="train/loss"):
    return [row["step"] for row in read_rows(run.folder, key)]


def csv_rows(run, key):
    with next(run.cwd.glob("csv/**/metrics.csv")).open() as file:
        return [row for row in csv.DictReader(file) if any(name.startswith(key) and row[name] for name in row)]


def on_one_cpu(run):
    return run.probe.trainer.strategy.root_device.type == "cpu" and run.probe.trainer.world_size == 1


def changes_nothing(name, value):
    """For what concerns only `test` and `predict`. The Trainer has it, and the run is whole."""
    return "most", lambda run: getattr(run.probe.trainer, name) == value and steps(run)[-1] == 8


def wandb_got_the_loss(run):
    import wandb

    wandb.finish()
    return any(b"train/loss" in path.read_bytes() for path in run.cwd.glob("wandb/*/*.wandb"))


# Each row names a run and what holds of it, or has a value that is refused and words of the message.
ARGUMENTS = {
    # tests/strategies has these four on several processes.
    **dict.fromkeys(("accelerator", "strategy", "devices", "num_nodes"), ("most", on_one_cpu)),
    "precision": ("most", lambda run: run.probe.dtype == torch.float64),
    "logger": ("most", lambda run: "n_layer" in (run.folder / "lightning_logs/version_0/hparams.yaml").read_text()),
    "callbacks": ("most", lambda run: run.probe.batches),
    "fast_dev_run": ("trial", lambda run: len(run.probe.batches) == 4 and not list(run.cwd.iterdir())),
    "max_epochs": ("most", lambda run: run.probe.trainer.current_epoch == 4),
    "min_epochs": ("stopped", lambda run: run.probe.trainer.current_epoch >= 2),
    "max_steps": ("overfit", lambda run: steps(run) == [1, 2, 3, 4]),
    "min_steps": ("stopped", lambda run: steps(run)[-1] == 7),
    "max_time": ("timed", lambda run: steps(run) == [1, 2, 3] and "Time limit reached" in run.err),
    "limit_train_batches": ("most", lambda run: len(run.probe.batches) == 16 and "2 steps an epoch, 8" in run.out),
    "limit_val_batches": ("most", lambda run: run.probe.scored.count(8) == 1),
    "limit_test_batches": changes_nothing("limit_test_batches", 1),
    "limit_predict_batches": changes_nothing("limit_predict_batches", 1),
    "overfit_batches": ("overfit", lambda run: run.probe.batches == run.probe.batches[:1] * 8),
    "val_check_interval": ("most", lambda run: steps(run, "val/loss")[:2] == [3, 4]),
    "check_val_every_n_epoch": ("most", lambda run: steps(run, "val/loss") == [3, 4, 7, 8]),
    "num_sanity_val_steps": ("most", lambda run: run.probe.scored.count("sanity") == 1),
    "log_every_n_steps": ("most", lambda run: steps(run) == [2, 4, 6, 8]),
    "enable_checkpointing": ("timed", lambda run: list(run.folder.glob("checkpoints/epoch=*.ckpt"))),
    "enable_progress_bar": ("timed", lambda run: "Training" not in run.err),
    "enable_model_summary": ("timed", lambda run: "Trainable params" in run.out + run.err),
    "accumulate_grad_batches": ("most", lambda run: read_rows(run.folder, "tokens")[0]["tokens"] == 2 * 2 * 4 * 16),
    "gradient_clip_val": ("most", lambda run: run.probe.largest <= 1e-4),
    "gradient_clip_algorithm": ("most", lambda run: run.probe.largest == 1e-4),
    "deterministic": ("most", lambda run: run.probe.deterministic),
    "benchmark": ("most", lambda run: run.probe.benchmark),
    "inference_mode": ("most", lambda run: not run.probe.trainer.test_loop.inference_mode),
    # TokenData divides the samples among the ranks itself, as Lightning asks of those who turn this off.
    "use_distributed_sampler": ("most", lambda run: len({str(batch) for batch in run.probe.batches}) == 16),
    "profiler": ("most", lambda run: "FIT Profiler Report" in run.err),
    "detect_anomaly": ("most", lambda run: run.probe.anomaly),
    "barebones": (True, "barebones cannot be used"),
    "plugins": ("most", lambda run: CountedIO.saves > 1),
    "sync_batchnorm": ("most", lambda run: steps(run)[-1] == 8),  # No model has a batch norm.
    "reload_dataloaders_every_n_epochs": ("most", lambda run: len(set(map(id, run.probe.loaders))) == 2),
    "default_root_dir": ("most", lambda run: (run.folder / "config.yaml").is_file()),
    "enable_autolog_hparams": ("stopped", lambda run: not list(run.cwd.glob("csv/**/hparams.yaml"))),
    "model_registry": ("mine", "model_registry cannot be used"),
}

CALLBACKS = {
    "BackboneFinetuning": ({}, "cannot be used"),
    "BaseFinetuning": ({}, "cannot be used"),
    "BasePredictionWriter": ({}, "cannot be used"),
    "BatchSizeFinder": ({}, "cannot be used"),
    "Callback": ("most", lambda run: pl.Callback in map(type, run.probe.trainer.callbacks)),
    "Checkpoint": ("most", lambda run: len(run.probe.trainer.checkpoint_callbacks) == 2),
    "DeviceStatsMonitor": ("stopped", lambda run: csv_rows(run, "DeviceStatsMonitor")),
    "EarlyStopping": ("stopped", lambda run: "EarlyStopping: Monitored metric val/loss did not improve" in run.out),
    "EMAWeightAveraging": ({}, "cannot be used"),
    "GradientAccumulationScheduler": ({"scheduling": {0: 2}}, "cannot be used"),
    "LambdaCallback": ("most", lambda run: called == [8]),
    "LearningRateFinder": ("finder", lambda run: f"learning rate of {run.probe.rates[0][0]:.3g}" in run.err),
    "LearningRateMonitor": ("stopped", lambda run: csv_rows(run, "lr-AdamW")),
    "ModelCheckpoint": ("most", lambda run: load(next(run.folder.glob("**/mine-step=*.ckpt")))),
    "ModelPruning": ({"pruning_fn": "l1_unstructured"}, "cannot be used"),
    "ModelSummary": ("most", lambda run: "Trainable params" in run.err),
    "OnExceptionCheckpoint": ({"dirpath": "."}, "cannot be used"),
    "ProgressBar": ("timer", lambda run: "Training" not in run.err),  # The base class shows nothing.
    "RichModelSummary": ("stopped", lambda run: "Trainable params" in run.out),
    "RichProgressBar": ("stopped", lambda run: "━" in run.out and "Training:" not in run.err),
    "SpikeDetection": ("spike", lambda run: "SpikeDetection ended the run" in run.err),
    "StochasticWeightAveraging": ({"swa_lrs": 0.1}, "cannot be used"),
    "ThroughputMonitor": ("stopped", lambda run: csv_rows(run, "train/samples")),
    "Timer": ("timer", lambda run: steps(run) == [1, 2, 3]),
    "TQDMProgressBar": ("most", lambda run: "Epoch 3" in run.out),
    "WeightAveraging": ({}, "cannot be used"),
}

LOGGERS = {
    "CometLogger": ({}, "comet"),
    "CSVLogger": ("stopped", lambda run: [int(row["step"]) for row in csv_rows(run, "train/bpc")] == steps(run)),
    "LitLogger": ({}, "LitLogger"),
    "Logger": ({}, "Logger"),  # It is abstract.
    "MLFlowLogger": ({}, "mlflow"),
    "TensorBoardLogger": ("stopped", lambda run: b"train/bpc" in next(run.cwd.glob("board/**/events.*")).read_bytes()),
    "WandbLogger": ("wandb", wandb_got_the_loss),
}
OTHER_PACKAGES = {"CometLogger": "comet_ml", "LitLogger": "litlogger", "MLFlowLogger": "mlflow"}


def test_the_tables_have_all_that_lightning_has():
    assert set(ARGUMENTS) == set(inspect.signature(pl.Trainer).parameters)
    assert set(CALLBACKS) == set(pl.callbacks.__all__)
    assert set(LOGGERS) == set(pl.loggers.__all__)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*ARGUMENTS, *CALLBACKS, *LOGGERS])
def test_it_does_what_lightning_says_or_is_refused_in_a_sentence(name, runs, fit):
    given, expected = (ARGUMENTS | CALLBACKS | LOGGERS)[name]
    if callable(expected):
        assert f"'{name}'" in str(RUNS[given]) or f".{name}'" in str(RUNS[given]) or name == "default_root_dir"
        assert expected(runs(given))
        return
    if name in OTHER_PACKAGES and find_spec(OTHER_PACKAGES[name]):
        pytest.skip("its service is not ours to call")
    if name == "GradientAccumulationScheduler":
        trainer = {"callbacks": f"{{class_path: {name}, init_args: {given}}}"}  # JSON has no numbers as keys.
    elif name not in ARGUMENTS:
        trainer = {"callbacks" if name in CALLBACKS else "logger": spec(name, **given)}
    else:
        trainer = {name: given}
    run = fit(trainer, status=2)
    assert expected in run.err
    assert run.err.count("\n") == 1
    assert not run.folder.exists()


@pytest.mark.slow
def test_a_run_that_stopped_early_is_complete(runs, fit):
    first = runs("stopped")
    before = steps(first)
    assert "complete" in fit(RUNS["stopped"], folder=first.cwd).out
    assert steps(first) == before


@pytest.mark.slow
def test_the_learning_rate_that_was_found_keeps_the_groups_ratios_and_outlasts_a_resume(fit):
    flags = ["--model=RWKV", "--model.version=7", "--lr.decay=constant"]
    first = fit(RUNS["finder"], *flags)
    rates = first.probe.rates[0]
    assert rates[0] != 2e-3
    assert {rate / rates[0] for rate in rates} == {1, 2}
    again = fit(RUNS["finder"] | {"max_steps": 3}, *flags, folder=first.cwd)
    assert "suggests" not in again.err
    assert again.probe.rates == [rates]


def test_the_finder_needs_the_schedule(fit):
    assert "leave `lr` on" in fit(RUNS["finder"], "--lr=null", status=2).err


@pytest.mark.slow
def test_a_debugging_run_leaves_nothing_for_the_real_one(fit, tmp_path):
    def default_folder(*flags):
        return fit({}, "--trainer.default_root_dir=null", "--dry_run", *flags).out.split()[-1]

    assert default_folder("--trainer.overfit_batches=1") != default_folder()
    fit({"max_steps": 2}, folder=tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    assert "nothing is kept" in fit({"max_steps": 2, "fast_dev_run": 3}, folder=tmp_path).out
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


@pytest.mark.slow
@pytest.mark.parametrize(
    "trainer, words",
    [
        ({"callbacks": "LearningRateMonitor"}, "add --trainer.logger true"),
        ({"callbacks": spec("EarlyStopping", monitor="val_loss")}, "`val/loss`"),
        ({"logger": "CSVLogger"}, "trainer.logger: the following arguments are required: save_dir"),
        ({"callbacks": spec("EarlyStopping", monitor="a", patience="x")}, "callbacks.patience must be of type int"),
        ({"callbacks": "EarlyStop"}, "cannot be EarlyStop. Check the spelling"),
        ({"logger": spec("torch.nn.Linear")}, "does not derive from Logger"),
        ({"limit_train_batches": 3, "accumulate_grad_batches": 4}, "Give a multiple"),
    ],
)
def test_what_does_not_go_together_gets_one_message(fit, trainer, words):
    last = fit(trainer, status=2).err.splitlines()[-1]
    assert last.startswith("error:") and words in last


@pytest.mark.slow
def test_lightnings_optimizer_flags_choose_the_models_optimiser(fit):
    run = fit(
        {"max_steps": 1, "callbacks": PROBE}, "--optimizer=SGD", "--optimizer.lr=0.05", "--optimizer.momentum=0.5"
    )
    [optimizer] = run.probe.trainer.optimizers
    assert type(optimizer) is torch.optim.SGD
    groups = {(group["momentum"], group["weight_decay"]) for group in optimizer.param_groups}
    assert groups == {(0.5, 0.1), (0.5, 0)}
    assert read_rows(run.folder, "lr")[0]["lr"] == 0.05
    assert "is complete" in cli("fit", "--config", run.folder / "config.yaml").out
    assert "Give one of them" in fit({}, "--optimizer.lr=0.05", "--lr.init=0.1", status=2).err
