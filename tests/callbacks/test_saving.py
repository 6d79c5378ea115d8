"""How checkpoints are written: through a plugin, in the background, without frozen weights, or not at all."""

import signal
import threading
from functools import partial

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins import AsyncCheckpointIO, TorchCheckpointIO

from lm_modules.callbacks import EpochCheckpoint, FileLog, GracefulStop, RunCheckpoint
from lm_modules.callbacks.core import writer
from lm_modules.callbacks.errors import RunError, SettingError

from .damage import flip, room_for
from .strangers import At, Regressor, fit, points, same_weights, saved
from .test_checkpoints import step_of, steps


class Classifier(Regressor):
    """Its accuracy is highest after step 10. A second loader's loss is lowest after step 15."""

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_acc", 1 - abs(self.global_step - 10) / 10)
        if len(self.trainer.num_val_batches) > 1:
            self.log("val_loss", abs(self.global_step - 5.0 - 10 * dataloader_idx))


def test_the_highest_value_can_be_the_best_also_across_a_resume(tmp_path):
    for epochs in (2, 3):
        saver = RunCheckpoint(tmp_path, monitor="val_acc", mode="max")
        fit(tmp_path, [saver], Classifier, val=points, max_epochs=epochs, ckpt_path=saver.latest())
    assert step_of(tmp_path / "checkpoints/best.ckpt") == 10
    with pytest.raises(SettingError, match="min or max"):
        RunCheckpoint(mode="highest")


@pytest.mark.parametrize(("monitor", "best"), [(None, 5), ("val_loss", 5), ("val_loss/dataloader_idx_1", 15)])
def test_of_two_validation_loaders_the_first_marks_the_best_unless_another_is_named(tmp_path, monitor, best):
    fit(tmp_path, [RunCheckpoint(monitor=monitor)], Classifier, val=lambda: [points(), points()], max_epochs=3)
    assert step_of(tmp_path / "checkpoints/best.ckpt") == best


def test_nothing_to_monitor_warns(tmp_path):
    with pytest.warns(UserWarning, match=r"nothing to monitor.*val_acc"):
        fit(tmp_path / "a", [RunCheckpoint()], Classifier, val=points, max_epochs=1)
    with pytest.warns(UserWarning, match="no validation ran"):
        fit(tmp_path / "b", [RunCheckpoint(monitor="val_acc")], max_epochs=1)


def test_a_strangers_record_is_no_hook(tmp_path):
    class Recorder(Regressor):
        def record(self, name, value):
            raise AssertionError

        def plain_weights(self):
            raise AssertionError

    fit(tmp_path, [EpochCheckpoint()], Recorder, max_steps=1)
    assert [path.name for path in tmp_path.glob("[!.]*")] == ["recorder-0.pth"]


def test_a_fast_dev_run_keeps_nothing(tmp_path):
    used = [RunCheckpoint(every_n_steps=1), EpochCheckpoint(final=True), GracefulStop(), FileLog()]
    assert fit(tmp_path / "run", used, val=points, fast_dev_run=3).global_step == 3
    assert not list(tmp_path.iterdir())


class Reversing(TorchCheckpointIO):
    """A format of its own."""

    def __init__(self):
        self.removed = []

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        super().save_checkpoint(checkpoint, path)
        path.write_bytes(path.read_bytes()[::-1])

    def load_checkpoint(self, path, **_):
        (plain := path.parent.parent / "plain").write_bytes(path.read_bytes()[::-1])
        return torch.load(plain, weights_only=True)

    def remove_checkpoint(self, path):
        self.removed.append(path.name)
        super().remove_checkpoint(path)


@pytest.mark.parametrize("kind", [Reversing, AsyncCheckpointIO])
def test_a_checkpoint_io_plugin_writes_removes_and_reads(tmp_path, kind):
    for limit in (4, 6):
        plugin, saver = kind(), RunCheckpoint(tmp_path, every_n_steps=2)
        trainer = fit(tmp_path, [saver], max_steps=limit, plugins=[plugin], ckpt_path=saver.latest())
    assert len(trainer.lightning_module.losses) == 2 and same_weights(trainer, fit(tmp_path, [], max_steps=6))
    assert saved(tmp_path) == steps(4, 6)
    if kind is Reversing:
        assert plugin.removed == ["step-2.ckpt"] and saver.latest().read_bytes().endswith(b"KP")


@pytest.fixture
def gate(monkeypatch):
    """Writes wait until this is set."""
    gate, usual = threading.Event(), writer.save_file
    gate.writing = gate.most = 0

    def save_file(content, path):
        gate.writing += 1
        gate.most = max(gate.most, gate.writing)
        assert gate.wait(60)
        usual(content, path)
        gate.writing -= 1

    monkeypatch.setattr(writer, "save_file", save_file)
    return gate


def test_training_goes_on_during_a_save_which_holds_the_state_of_its_own_step(tmp_path, gate):
    def release(_):
        assert saved(tmp_path / "background") == []
        threading.Timer(0.1, gate.set).start()  # The next save has to wait for this one.

    run = {"model": partial(Regressor, dropout=0.3), "val": points, "max_steps": 7}
    fit(
        tmp_path / "background",
        [RunCheckpoint(every_n_steps=3, keep_last=None, background=True), At(5, release)],
        **run,
    )
    fit(tmp_path / "at once", [RunCheckpoint(every_n_steps=3, keep_last=None)], **run)
    assert gate.most == 1 and saved(tmp_path / "background") == ["best.ckpt", *steps(3, 6, 7)]
    for name in saved(tmp_path / "at once"):
        one, other = (torch.load(tmp_path / kind / "checkpoints" / name) for kind in ("background", "at once"))
        torch.testing.assert_close(one["state_dict"], other["state_dict"], rtol=0, atol=0)
        torch.testing.assert_close(*(each["optimizer_states"][0]["state"] for each in (one, other)), rtol=0, atol=0)


def test_a_signal_waits_for_the_save_in_flight(tmp_path, gate):
    def interrupt(_):
        signal.raise_signal(signal.SIGTERM)
        threading.Timer(0.1, gate.set).start()

    with pytest.raises(SystemExit, match="143"):
        fit(tmp_path, [RunCheckpoint(every_n_steps=2, background=True), GracefulStop(), At(3, interrupt)], max_steps=9)
    assert saved(tmp_path) == steps(2, 3)


def test_an_error_in_training_lets_the_save_in_flight_finish(tmp_path, gate):
    def crash(_):
        threading.Timer(0.1, gate.set).start()
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        fit(tmp_path, [RunCheckpoint(every_n_steps=2, background=True), At(3, crash)], max_steps=9)
    assert saved(tmp_path) == steps(2)


@pytest.mark.parametrize("limit", [10, 14])
def test_a_failure_in_the_background_is_reported(tmp_path, limit):
    saver = RunCheckpoint(background=True)
    with room_for(1000) as fill_disk, pytest.raises(RunError, match="Could not write .*step-10.ckpt: File too large"):
        fit(tmp_path, [saver, At(7, lambda _: (saver.latest(), fill_disk()))], max_steps=limit)
    assert saved(tmp_path) == steps(5)


class HalfFrozen(Regressor):
    def __init__(self):
        super().__init__()
        self.net[0].requires_grad_(False)


def test_frozen_weights_are_written_once_and_follow_their_checkpoints(tmp_path):
    def run(limit, ckpt_path, seed):
        saver = RunCheckpoint(tmp_path, every_n_steps=2, frozen_once=True)
        return fit(tmp_path, [saver], HalfFrozen, max_steps=limit, ckpt_path=ckpt_path, seed=seed)

    run(4, None, seed=0)
    [frozen] = tmp_path.glob("checkpoints/frozen-*.pt")
    assert list(torch.load(tmp_path / "checkpoints/step-4.ckpt")["state_dict"]) == ["net.3.weight", "net.3.bias"]
    whole = fit(tmp_path, [], HalfFrozen, max_steps=5)
    assert same_weights(run(5, tmp_path / "checkpoints/step-2.ckpt", seed=1), whole)
    assert same_weights(run(5, tmp_path / "earlier-1/checkpoints/step-4.ckpt", seed=1), whole)
    assert list(tmp_path.glob("checkpoints/frozen-*.pt")) == [frozen]
    flip(frozen)
    with pytest.raises(SettingError, match="frozen-.*which is damaged"):
        RunCheckpoint(tmp_path).latest()


def weights_in(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.pth")}


def test_old_epochs_are_pruned_but_only_the_runs_own(tmp_path):
    (tmp_path / "other-0.pth").write_text("the user's")
    for epochs in (3, 4):
        saver, pruner = RunCheckpoint(tmp_path), EpochCheckpoint(prefix="m", keep_last=2, final=True)
        fit(tmp_path, [saver, pruner], max_epochs=epochs, ckpt_path=saver.latest())
    found = weights_in(tmp_path)
    assert sorted(found) == ["m-2.pth", "m-3.pth", "m-final.pth", "other-0.pth"]
    assert found["m-final.pth"] == found["m-3.pth"] and not list(tmp_path.glob("earlier-*"))


def test_a_second_run_keeps_the_first_ones_weights(tmp_path):
    fit(tmp_path, [EpochCheckpoint()], max_epochs=2)
    first = weights_in(tmp_path)
    with pytest.warns(UserWarning, match="earlier-1"):
        fit(tmp_path, [EpochCheckpoint()], max_epochs=1, seed=1)
    assert weights_in(tmp_path / "earlier-1") == first and list(weights_in(tmp_path)) == ["regressor-0.pth"]


def test_going_back_through_a_stock_checkpoint_keeps_the_later_weights(tmp_path):
    def run(**more):
        stock = pl.callbacks.ModelCheckpoint(tmp_path / "stock", "{epoch}", save_top_k=-1)
        fit(tmp_path, [stock, EpochCheckpoint()], max_epochs=3, enable_checkpointing=True, **more)

    run()
    first = weights_in(tmp_path)
    run(ckpt_path=tmp_path / "stock/epoch=0.ckpt", train=partial(points, 2))
    assert weights_in(tmp_path / "earlier-1") == {name: first[name] for name in ("regressor-1.pth", "regressor-2.pth")}
    assert weights_in(tmp_path)["regressor-0.pth"] == first["regressor-0.pth"]


def test_a_file_that_appears_during_the_run_is_not_replaced(tmp_path):
    theirs = At(2, lambda _: (tmp_path / "regressor-0.pth").write_text("the user's"))
    fit(tmp_path, [EpochCheckpoint(), theirs], max_epochs=1)
    assert weights_in(tmp_path / "earlier-1") == {"regressor-0.pth": b"the user's"}


def test_after_a_crash_the_run_writes_its_own_files_again_and_sets_nothing_aside(tmp_path):
    saver = RunCheckpoint(tmp_path, every_n_steps=4)
    with pytest.raises(ZeroDivisionError):
        fit(tmp_path, [saver, EpochCheckpoint(), At(7, lambda _: 1 / 0)], val=points, max_epochs=2)
    fit(tmp_path, [saver, EpochCheckpoint()], val=points, max_epochs=2, ckpt_path=saver.latest())
    assert len(weights_in(tmp_path)) == 2 and not list(tmp_path.glob("earlier-*"))
