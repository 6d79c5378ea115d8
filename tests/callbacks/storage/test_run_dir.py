"""A run's folder: its latest checkpoint, its frozen weights and its history."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import pytorch_lightning as pl

from lm_modules.callbacks import EpochCheckpoint, RunCheckpoint
from lm_modules.callbacks.storage.run_dir import RunDir
from tests.callbacks import strangers
from tests.callbacks.damage import flip
from tests.conftest import ROOT


@pytest.fixture
def folder(tmp_path):
    """A run with the checkpoints of steps 2, 4 and 6, and the weights of two epochs."""
    callbacks = [RunCheckpoint(every_n_steps=2, keep_last=None), EpochCheckpoint()]
    strangers.fit(tmp_path / "run", callbacks, max_steps=6)
    return tmp_path / "run"


def test_the_checkpoints_come_in_order_and_the_latest_is_valid(folder):
    flip(folder / "checkpoints/step-6.ckpt")
    assert RunDir(folder).checkpoints() == [f"checkpoints/step-{step}.ckpt" for step in (6, 4, 2)]
    with pytest.warns(UserWarning, match="step-6.ckpt is damaged"):
        assert RunDir(folder).latest_checkpoint() == folder / "checkpoints/step-4.ckpt"


def test_a_url_gives_what_the_path_gives(folder):
    local, remote = RunDir(folder), RunDir(folder.as_uri())
    assert remote.checkpoints() == local.checkpoints() and remote.history() == local.history()
    assert remote.stamp("regressor-0.pth") == local.history().files["regressor-0.pth"].stamp

    def load(name):
        if "step-6" in name:
            raise FileNotFoundError
        return folder / name

    with pytest.warns(UserWarning, match="file://.*step-6.ckpt is missing"):
        assert remote.latest_checkpoint(load) == folder / "checkpoints/step-4.ckpt"


def test_a_folder_without_a_history_is_migrated_on_reading_and_its_run_prunes_as_before(folder):
    (folder / ".lineage.json").unlink()
    assert sorted(RunDir(folder).history().files) == [f"checkpoints/step-{step}.ckpt" for step in (2, 4, 6)]
    assert not (folder / ".lineage.json").exists()
    saver = RunCheckpoint(folder, every_n_steps=2)
    strangers.fit(folder, [saver], max_steps=8, ckpt_path=saver.latest())
    assert strangers.saved(folder) == strangers.steps(6, 8) and not list(folder.glob("earlier-*"))


def test_another_runs_checkpoint_claims_nothing_in_a_folder_without_a_history(folder, tmp_path):
    (folder / ".lineage.json").unlink()
    other = RunCheckpoint(tmp_path / "other", every_n_steps=2, keep_last=None)
    strangers.fit(tmp_path, [other], max_steps=6, seed=1)
    strangers.fit(folder, [RunCheckpoint(keep_last=1)], max_steps=7, ckpt_path=other.latest())
    assert strangers.saved(folder / "earlier-1") == strangers.steps(2, 4, 6)


def test_a_run_without_its_frozen_weights_is_refused_until_they_are_back(fit):
    fit("--run_dir=base")
    lora = ["--weights=base", "--model.lora_rank=2", "--checkpoint.frozen_once=true", "--epoch_checkpoint=null"]
    fit(*lora, "--run_dir=run")
    [frozen] = Path("run/checkpoints").glob("frozen-*.pt")
    frozen.unlink()
    before = sorted(Path("run").rglob("*"))
    for more in ([], ["--ckpt_path=run/checkpoints/step-2.ckpt"]):
        said = fit(*lora, "--run_dir=run", "--trainer.max_steps=6", *more, status=2).err
        assert f"{frozen.name}, which is missing" in said and sorted(Path("run").rglob("*")) == before

    fit(*lora, "--run_dir=new", "--trainer.max_steps=1")  # As the message advises.
    shutil.copy(Path("new/checkpoints", frozen.name), frozen)
    assert "from run/checkpoints/step-4.ckpt" in fit(*lora, "--run_dir=run", "--trainer.max_steps=6").out


def test_the_mirror_gives_the_frozen_weights_back(fit):
    fit("--run_dir=base")
    lora = ["--weights=base", "--model.lora_rank=2", "--checkpoint.frozen_once=true", "--checkpoint.mirror=store"]
    fit(*lora, "--run_dir=run")
    next(Path("run/checkpoints").glob("frozen-*.pt")).unlink()
    assert "from run/checkpoints/step-4.ckpt" in fit(*lora, "--run_dir=run", "--trainer.max_steps=6").out


class CallCounter(pl.Callback):
    """Counts the calls of Python functions, and of built-in ones, during each of some epochs."""

    def __init__(self, *epochs):
        self.calls = dict.fromkeys(epochs, 0)

    def on_train_batch_start(self, trainer, *_):
        epoch = trainer.current_epoch

        def count(frame, event, argument):
            self.calls[epoch] += event in ("call", "c_call")

        sys.setprofile(count if epoch in self.calls else None)


def test_an_epochs_saves_cost_the_same_however_many_epochs_came_before(tmp_path):
    """The history grows to the 525 entries of a long run, without the wait for 525 epochs."""

    def calls_with(files):
        folder, counter = tmp_path / str(files), CallCounter(3)

        def add_entries(_):
            history = json.loads((folder / ".lineage.json").read_text())
            entry = history["files"]["regressor-0.pth"]
            for number in range(files):
                os.link(folder / "regressor-0.pth", folder / f"regressor-{1000 + number}.pth")
                history["files"][f"regressor-{1000 + number}.pth"] = entry
            (folder / ".lineage.json").write_text(json.dumps(history))

        callbacks = [RunCheckpoint(), EpochCheckpoint(), strangers.At(2, add_entries), counter]
        strangers.fit(folder, callbacks, train=lambda: strangers.points(batch_size=20), max_epochs=5)
        assert len(json.loads((folder / ".lineage.json").read_text())["files"]) > files
        return counter.calls[3]

    few, many = calls_with(60), calls_with(525)
    assert few > 1000 and many - few < 100  # One call more for each file would make 465.


@pytest.mark.slow
def test_storage_is_imported_without_lightning():
    modules = [f"lm_modules.callbacks.storage.{path.stem}" for path in ROOT.glob("callbacks/storage/[!_]*.py")]
    assert len(modules) > 5
    code = f"import os, sys, {', '.join(modules)}; os._exit(any('lightning' in name for name in sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0
