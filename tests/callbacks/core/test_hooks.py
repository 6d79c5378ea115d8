"""The optional hooks of a module and a DataModule."""

from dataclasses import dataclass

import pytorch_lightning as pl
import torch

from lm_modules.callbacks import EpochCheckpoint, FileLog
from lm_modules.callbacks.core.hooks import ModuleHooks
from tests.callbacks.strangers import Bigram, Regressor, column, fit, rows, texts


def test_a_strangers_record_is_no_hook(tmp_path):
    class Recorder(Regressor):
        def record(self, name, value):
            raise AssertionError

        def plain_weights(self):
            raise AssertionError

    fit(tmp_path, [EpochCheckpoint()], Recorder, max_steps=1)
    assert [path.name for path in tmp_path.glob("[!.]*")] == ["recorder-0.pth"]


def test_a_datamodule_can_count_tokens_and_add_columns(tmp_path):
    class Padded(pl.LightningDataModule):
        tokens_per_sample = 5

        def train_dataloader(self):
            return texts()

        def derived_metrics(self, row):
            return {"passes": row["tokens"] / 40}

    fit(tmp_path, [FileLog()], Bigram, Padded, max_steps=2)
    assert [(row["tokens"], row["passes"]) for row in rows(tmp_path)] == [(10, 0.25), (20, 0.5)]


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
