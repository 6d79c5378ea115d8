"""`metrics.jsonl` and `train_log.txt`."""

import json
import math
from datetime import datetime
from functools import partial

import pytest
import torch

from lm_modules.callbacks import FileLog, LRSchedule, RunCheckpoint
from tests.callbacks.strangers import Regressor, column, fit, points, rows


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


def test_a_resumed_run_drops_later_and_torn_rows_and_a_new_run_keeps_the_old_ones(tmp_path):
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
