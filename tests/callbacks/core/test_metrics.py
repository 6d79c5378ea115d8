"""The rows of metrics that all logs share."""

import csv
from functools import partial

import pytest
import pytorch_lightning as pl
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lm_modules import callbacks
from lm_modules.callbacks import FileLog, LossPlot, LRSchedule, Throughput
from lm_modules.callbacks.core import base
from lm_modules.callbacks.core.base import Callback
from lm_modules.callbacks.core.metrics import add_row, add_text
from tests.callbacks.strangers import QUIET, Bigram, Regressor, column, fit, points, rows, texts


class Seconds(pl.Callback):
    """A wall clock, on which a training batch takes a second and a validation batch an hour."""

    def __init__(self, monkeypatch):
        self.now = 0.0
        monkeypatch.setattr(base, "time", self)

    def perf_counter(self):
        return self.now

    def on_train_batch_start(self, *_):
        self.now += 1

    def on_validation_batch_start(self, *_):
        self.now += 3600


@pytest.mark.parametrize("throughput", [[], [Throughput(peak_tflops=1.28)]], ids=["alone", "with Throughput"])
def test_a_row_every_50_steps_counts_all_50_and_shows_the_applied_rate(tmp_path, monkeypatch, throughput):
    used = [Seconds(monkeypatch), FileLog(), LRSchedule(0.99, 0.0), *throughput]
    fit(tmp_path, used, Bigram, texts, partial(texts, 1), max_steps=100, log_every_n_steps=50, val_check_interval=30)
    assert [(row["step"], row["tokens"], row["tokens_per_s"]) for row in rows(tmp_path)] == [
        (50, 800, 16),
        (100, 1600, 16),
    ]
    assert column(tmp_path, "lr") == pytest.approx([0.5, 0])
    if throughput:
        assert column(tmp_path, "samples_per_s") == [2, 2]
        assert column(tmp_path, "utilization") == pytest.approx([0.1, 0.1])


def test_nothing_is_read_from_a_tensor_between_logged_steps(tmp_path, monkeypatch):
    reads = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default):
                reads.append(trainer.global_step)
            return op(*args, **kwargs or {})

    for name in ("cpu", "tolist", "numpy"):  # On a CPU these dispatch nothing.
        original = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda x, f=original: reads.append(trainer.global_step) or f(x))
    used = [getattr(callbacks, name)() for name in callbacks.__all__ if name not in ("WandbLog", "LossPlot")]
    options = {"log_every_n_steps": 5, "max_steps": 10, "accumulate_grad_batches": 2, "default_root_dir": tmp_path}
    trainer = pl.Trainer(**QUIET | options, callbacks=used)
    with Watch():
        trainer.fit(Bigram(), texts())
    assert set(reads) - {0} == {5, 10}


class Scorer(Callback):
    """Spends an hour on a benchmark and a sample after the second update."""

    def __init__(self, seconds):
        self.seconds = seconds

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 2:
            with self.clock.paused():
                self.seconds.now += 3600
            add_row(trainer, {"benchmark/quiz/acc": 0.25, "benchmark/$_$/perplexity": 90.0})
            add_text(trainer, "sample", "two\n3 lines")


def test_another_callback_adds_rows_texts_and_curves_off_the_clock(tmp_path, monkeypatch):
    clock, plot = Seconds(monkeypatch), LossPlot()
    fit(tmp_path, [clock, Scorer(clock), FileLog(), Throughput(), plot], Bigram, texts, max_steps=3)
    assert [(row["step"], row["benchmark/quiz/acc"]) for row in rows(tmp_path, "benchmark/quiz/acc")] == [(2, 0.25)]
    assert column(tmp_path, "tokens_per_s") == [16] * 3
    assert 'sample at step 2: "two\\n3 lines"' in (tmp_path / "train_log.txt").read_text().splitlines()
    assert plot.state_dict()["points"]["benchmark/quiz/acc"] == [(2, 0.25)] and (tmp_path / "loss.png").exists()


def test_each_of_two_validation_loaders_reaches_the_rows_and_the_plot(tmp_path, monkeypatch):
    class Twice(Regressor):
        def validation_step(self, batch, batch_idx, dataloader_idx):
            self.log("val_loss", self.global_step + dataloader_idx / 2)

    monkeypatch.setattr(LossPlot, "_draw", lambda _: None)
    plot, names = LossPlot(), [f"val_loss/dataloader_idx_{index}" for index in (0, 1)]
    fit(tmp_path, [FileLog(), plot], Twice, val=lambda: [points(), points()], max_epochs=2)
    assert [[row[name] for name in names] for row in rows(tmp_path, names[0])] == [[5, 5.5], [10, 10.5]]
    assert plot.state_dict()["points"][names[1]] == [(5, 5.5), (10, 10.5)]


def csv_rows(logger):
    with open(f"{logger.log_dir}/metrics.csv") as file:
        return [{name: float(text) for name, text in row.items() if text} for row in csv.DictReader(file)]


def test_loggers_get_the_files_rows_once_if_the_module_asks_and_else_keep_their_own(tmp_path, monkeypatch):
    class Asks(Bigram):
        rows_to_loggers = True

    def run(folder, model, *used):
        logger = pl.loggers.CSVLogger(folder)
        options = {"max_steps": 6, "log_every_n_steps": 2, "val_check_interval": 3, "logger": logger}
        trainer = fit(folder, list(used), model, texts, partial(texts, 1), **options)
        trainer.validate(trainer.lightning_module, texts(1), verbose=False)
        return csv_rows(logger)

    clock = Seconds(monkeypatch)
    assert run(tmp_path, Asks, clock, Scorer(clock), FileLog(), Throughput()) == rows(tmp_path, "step")
    assert column(tmp_path, "step", of="step") == [2, 2, 3, 4, 6, 6, 6]
    assert run(tmp_path / "with", Bigram, clock, FileLog()) == run(tmp_path / "without", Bigram)


def test_a_fast_dev_run_leaves_no_file(tmp_path):
    fit(tmp_path, [getattr(callbacks, name)() for name in callbacks.__all__], val=points, fast_dev_run=3)
    assert list(tmp_path.iterdir()) == []
