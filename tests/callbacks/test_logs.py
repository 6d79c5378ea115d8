"""FileLog, LossPlot and Throughput, and the rows that they share."""

import csv
import json
import math
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from itertools import count

import pytest
import pytorch_lightning as pl
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

from lm_modules import callbacks
from lm_modules.callbacks import FileLog, LossPlot, LRSchedule, RunCheckpoint, Throughput, loss_plot
from lm_modules.callbacks.core import meter
from lm_modules.callbacks.core.base import Callback
from lm_modules.callbacks.core.hooks import ModuleHooks
from lm_modules.callbacks.core.metrics import add_row, add_text, run_settings
from lm_modules.callbacks.storage.secrets import without_secrets
from lm_modules.callbacks.throughput import known_peak

from .strangers import QUIET, At, Regressor, column, fit, points, rows


class Bigram(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(5, 5)

    def flops_per_token(self, ctx_len):
        return 1e9 * ctx_len

    def training_step(self, batch):
        loss = torch.nn.functional.cross_entropy(self.table(batch["input_ids"]).transpose(1, 2), batch["input_ids"])
        self.log("train/loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("val/loss", 1.0, batch_size=1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def texts(batches=200):
    """Batches of 2 x 8 tokens, behind a tensor of another shape."""
    batch = {"weight": torch.ones(3), "input_ids": torch.arange(16).view(2, 8) % 5}
    return DataLoader([batch] * batches, batch_size=None)


class Seconds(pl.Callback):
    """The meters' clock, on which a training batch takes a second and a validation batch an hour."""

    def __init__(self, monkeypatch):
        self.now = 0.0
        monkeypatch.setattr(meter, "time", self)

    def perf_counter(self):
        return self.now

    def on_train_batch_start(self, *_):
        self.now += 1

    def on_validation_batch_start(self, *_):
        self.now += 3600


@pytest.mark.parametrize("as_dict", [False, True])
def test_rows_and_epoch_lines_hold_the_returned_loss(tmp_path, as_dict):
    model = partial(Regressor, as_dict=as_dict)
    options = {"max_epochs": 2, "accumulate_grad_batches": 2, "num_sanity_val_steps": 1}
    trainer = fit(tmp_path, [LRSchedule(0.1, 0.01), FileLog()], model, partial(points, size=16), points, **options)
    losses = torch.stack(trainer.lightning_module.losses).view(4, 2).mean(1)
    assert column(tmp_path, "train/loss") == pytest.approx(losses.tolist())
    assert [(row["step"], "val_loss" in row) for row in rows(tmp_path, "step")] == [
        *[(1, False), (2, False), (2, True)],
        *[(3, False), (4, False), (4, True)],
    ]
    assert not rows(tmp_path, "tokens")
    header, settings, _, line = (tmp_path / "train_log.txt").read_text().splitlines()
    assert header.startswith("NEW RUN") and json.loads(settings)["model"]["as_dict"] is as_dict
    epoch, loss, perplexity, rate, date, time, epoch_in_run = line.split()
    assert (epoch, rate, epoch_in_run) == ("1", "0.01000000", "1") and datetime.fromisoformat(f"{date} {time}")
    assert float(loss) == pytest.approx(losses[2:].mean().item(), abs=1e-5)
    assert float(perplexity) == pytest.approx(math.exp(float(loss)), rel=1e-4)


def test_whatever_the_module_logs_is_recorded(tmp_path):
    class Talkative(Regressor):
        def training_step(self, batch, batch_idx):
            self.log("index", float(batch_idx), on_step=True, on_epoch=True)
            self.log("overflow", math.inf)
            return super().training_step(batch, batch_idx)

        def on_train_epoch_end(self):
            self.log("late", self.current_epoch + 0.5)

        def test_step(self, batch):
            self.log("score", 7.0)

    trainer = fit(tmp_path, [FileLog()], Talkative, max_epochs=2, log_every_n_steps=5)
    trainer.test(trainer.lightning_module, points(), verbose=False)
    assert [(row["index"], row["overflow"]) for row in rows(tmp_path)] == [(4, None)] * 2
    epochs = [(row["step"], row["epoch"], row["index_epoch"], row["late"]) for row in rows(tmp_path, "late")]
    assert epochs == [(5, 0, 2, 0.5), (10, 1, 2, 1.5)]
    assert [(row["step"], row["score"]) for row in rows(tmp_path, "score")] == [(10, 7)]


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


def test_a_datamodule_can_count_tokens_and_add_columns(tmp_path):
    class Padded(pl.LightningDataModule):
        tokens_per_sample = 5

        def train_dataloader(self):
            return texts()

        def derived_metrics(self, row):
            return {"passes": row["tokens"] / 40}

    fit(tmp_path, [FileLog()], Bigram, Padded, max_steps=2)
    assert [(row["tokens"], row["passes"]) for row in rows(tmp_path)] == [(10, 0.25), (20, 0.5)]


def test_a_device_of_unknown_peak_speed_gets_no_utilisation(tmp_path):
    metrics = fit(tmp_path, [Throughput()], Bigram, texts, max_steps=2).callback_metrics
    assert set(metrics) == {"train/loss", "samples_per_s", "tokens_per_s", "peak_memory_gb"}
    assert 0.05 < metrics["peak_memory_gb"] < 100
    assert known_peak("NVIDIA H100 80GB HBM3", "bf16-mixed") == 989.4
    for name in ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", "NVIDIA RTX A4000", "NVIDIA L40", "Tesla T4"):
        assert known_peak(name, "bf16-mixed") is None
    assert known_peak("NVIDIA H200", "64-true") is None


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


def test_a_resumed_run_drops_later_and_torn_rows_and_a_new_run_sets_old_ones_aside(tmp_path):
    saver = RunCheckpoint(every_n_steps=2)
    fit(tmp_path, [saver, FileLog()], max_steps=4)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 1, "train/lo')
    fit(tmp_path, [saver, FileLog()], max_steps=5, ckpt_path=tmp_path / "checkpoints/step-2.ckpt")
    assert column(tmp_path, "step") == [1, 2, 3, 4, 5]
    assert "RESUMED at step 2" in (tmp_path / "train_log.txt").read_text()
    before = (tmp_path / "metrics.jsonl").read_text()
    fit(tmp_path, [FileLog()], max_steps=1)
    assert column(tmp_path, "step") == [1] and (tmp_path / "metrics.old.jsonl").read_text() == before


def test_recorded_settings_are_plain_and_hold_no_secret(tmp_path):
    given = {
        "wandb": {"api_key": "abc", "project": "p"},
        "hf_token": "abc",
        "data": {"path": ["https://me:abc@example.org/a.txt?X-Amz-Signature=abc&part=1", tmp_path], "val_tokens": 9},
        "tokenizer": "byte",
        "plugin": object(),
    }
    assert run_settings(None, given) == {
        "wandb": {"api_key": "<hidden>", "project": "p"},
        "hf_token": "<hidden>",
        "data": {
            "path": ["https://<hidden>@example.org/a.txt?X-Amz-Signature=<hidden>&part=1", str(tmp_path)],
            "val_tokens": 9,
        },
        "tokenizer": "byte",
        "plugin": "<object>",
    }


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("s3://AKIA:ab/c+d@bucket/run", "s3://<hidden>@bucket/run"),
        ("https://me:p@ss@example.org/a", "https://<hidden>@example.org/a"),
        ("zip://a.txt::ftp://me:pass@example.org/a.zip", "zip://a.txt::ftp://<hidden>@example.org/a.zip"),
        (
            "https://example.org/a?AWSAccessKeyId=a&password=b",
            "https://example.org/a?AWSAccessKeyId=<hidden>&password=<hidden>",
        ),
        *((url, url) for url in ("hf://datasets/owner/name@main/a.txt", "http://localhost:80/a@b", "owner/name@v1")),
    ],
)
def test_no_key_in_a_url_is_shown(url, shown):
    assert without_secrets(url) == shown


def test_a_dataclass_is_counted_and_a_sample_may_be_two_rows(tmp_path):
    @dataclass
    class Rows:
        input_ids: torch.Tensor

        def __getitem__(self, key):
            return getattr(self, key)

    class Pairs(pl.LightningDataModule):
        tokens_per_sample, rows_per_sample = 11, 2

        def train_dataloader(self):
            return iter([Rows(torch.zeros(4, 8, dtype=torch.long))] * 2)

    fit(tmp_path, [FileLog()], Bigram, Pairs, max_steps=2)
    assert column(tmp_path, "tokens") == [22, 44]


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


def test_a_common_name_is_a_hook_only_in_the_documented_form():
    class Stranger(Regressor):
        settings, flops_per_token = "fast", 7

        def record(self, name, value):
            raise AssertionError

    class Offering(Regressor):
        settings = {"width": 8}

        def record(self):
            return {"kind": "regressor"}

    stranger, layered = Stranger(), Regressor()
    layered.record = torch.nn.Linear(1, 1)
    assert ModuleHooks(stranger).record() is ModuleHooks(layered).record() is None
    assert ModuleHooks(stranger).flops_per_token(8) is None
    assert ModuleHooks(stranger).settings is stranger.hparams
    hooks = ModuleHooks(Offering())
    assert (hooks.record(), hooks.settings) == ({"kind": "regressor"}, {"width": 8})


def test_the_plot_is_drawn_during_the_run_and_spans_a_resume(tmp_path, monkeypatch):
    from matplotlib.figure import Figure

    drawn, savefig = [], Figure.savefig

    def note(figure, *args, **kwargs):
        drawn.append([line.get_xydata().tolist() for axes in figure.axes for line in axes.lines])
        savefig(figure, *args, **kwargs)

    def run(max_steps, *more):
        saver = RunCheckpoint(tmp_path)
        used = [LossPlot(), FileLog(), saver, *more]
        fit(tmp_path, used, val=points, max_steps=max_steps, ckpt_path=saver.latest())

    monkeypatch.setattr(Figure, "savefig", note)
    ticks = count(step=loss_plot.REDRAW_SECONDS / 4)
    monkeypatch.setattr(loss_plot, "time", type("Clock", (), {"monotonic": partial(next, ticks)}))
    seen = []
    run(6, At(5, lambda _: seen.append((tmp_path / "loss.png").read_bytes()[:4])))
    assert seen == [b"\x89PNG"]
    run(7)
    keys = ("train/loss", "val_loss", "lr")
    assert drawn[-1] == [[[row["step"], row[key]] for row in rows(tmp_path, key)] for key in keys]


def test_a_long_curve_is_thinned_evenly():
    curve = []
    for step in range(1, 7001):
        curve = loss_plot._thinned([*curve, (step, float(step))])
    assert len(curve) <= loss_plot.MAX_POINTS and curve[0][0] < 10 and curve[-1][0] == 7000
    assert all(0 <= step - value < 10 for step, value in curve)
