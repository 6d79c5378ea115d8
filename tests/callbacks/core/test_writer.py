"""How checkpoints are written: through a plugin, in the background, or without frozen weights."""

import signal
import threading
from functools import partial

import pytest
import torch
from pytorch_lightning.plugins import AsyncCheckpointIO, TorchCheckpointIO

from lm_modules.callbacks import GracefulStop, RunCheckpoint
from lm_modules.callbacks.core import writer
from lm_modules.callbacks.errors import RunError, SettingError
from tests.callbacks.damage import flip, room_for
from tests.callbacks.strangers import At, Regressor, fit, points, same_weights, saved, steps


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
