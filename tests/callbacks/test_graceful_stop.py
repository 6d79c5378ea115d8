"""Saving and stopping on a signal."""

import os
import signal
import time
from functools import partial

import pytest
from pytorch_lightning.plugins.environments import SLURMEnvironment

from lm_modules.callbacks import FileLog, GracefulStop, RunCheckpoint
from lm_modules.callbacks.errors import RunError
from tests.callbacks.strangers import At, Regressor, column, fit, points, same_weights, saved

RUN = {
    "model": partial(Regressor, dropout=0.3),
    "train": partial(points, 1, shuffle=True),
    "val": points,
    "accumulate_grad_batches": 4,
    "max_steps": 8,
}


def send(number, batch):
    return At(batch, lambda _: signal.raise_signal(number))


def stop(folder, callbacks, **options):
    with pytest.raises(SystemExit) as exit:
        fit(folder, callbacks, **RUN | options)
    return exit.value.code


@pytest.mark.parametrize(
    ("number", "batch", "step"), [(signal.SIGTERM, 10, 3), (signal.SIGUSR1, 18, 5), (signal.SIGINT, 21, 6)]
)
def test_a_signal_inside_an_accumulation_saves_at_the_updates_end(tmp_path, capsys, number, batch, step):
    handler, saver = signal.getsignal(number), RunCheckpoint(tmp_path, every_n_steps=100)
    assert stop(tmp_path, [GracefulStop(), saver, FileLog(), send(number, batch)]) == 128 + number
    assert f"Stopped by {number.name} after step {step}. Saved {saver.latest()}" in capsys.readouterr().err
    assert signal.getsignal(number) == handler
    resumed = fit(tmp_path, [GracefulStop(), saver, FileLog()], ckpt_path=saver.latest(), **RUN)
    assert same_weights(resumed, fit(tmp_path, [], **RUN))
    assert column(tmp_path, "step") == list(range(1, 9)) and column(tmp_path, "step", of="val_loss") == [5]


def test_it_saves_and_resumes_alone(tmp_path):
    assert stop(tmp_path, [GracefulStop(), send(signal.SIGTERM, 6)]) == 143
    resumed = fit(tmp_path, [GracefulStop()], ckpt_path=tmp_path / "checkpoints/step-2.ckpt", **RUN)
    assert same_weights(resumed, fit(tmp_path, [], **RUN)) and saved(tmp_path) == ["step-2.ckpt"]


def test_sigterm_while_the_loader_opens_is_not_lost(tmp_path):
    class Late(Regressor):
        def train_dataloader(self):
            signal.raise_signal(signal.SIGTERM)
            return points(1)

    assert stop(tmp_path, [GracefulStop()], model=Late, train=lambda: None) == 143
    assert saved(tmp_path) == ["step-1.ckpt"]


def test_a_second_ctrl_c_stops_at_once(tmp_path):
    assert stop(tmp_path, [GracefulStop(), send(signal.SIGINT, 5), send(signal.SIGINT, 6)]) == 130
    assert not (tmp_path / "checkpoints").exists()


def test_a_signal_in_the_last_update_lets_the_run_complete(tmp_path):
    assert fit(tmp_path, [GracefulStop(), send(signal.SIGTERM, 30)], **RUN).state.finished


def test_slurm_requeues_after_the_save_and_the_job_resumes_exactly(tmp_path, monkeypatch, request):
    request.addfinalizer(partial(signal.signal, signal.SIGHUP, signal.signal(signal.SIGHUP, signal.SIG_DFL)))  # nohup.
    unbroken = fit(tmp_path, [], **RUN)
    scontrol = tmp_path / "scontrol"
    scontrol.write_text(f'#!/bin/sh\necho "$@" $(ls {tmp_path}/checkpoints) > {tmp_path}/called\n')
    scontrol.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    job = {"JOB_ID": "77", "NTASKS": "1", "PROCID": "0", "LOCALID": "0", "NODEID": "0", "JOB_NAME": "train"}
    for name, value in job.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    plugins = [SLURMEnvironment(requeue_signal=signal.SIGHUP)]
    assert stop(tmp_path, [GracefulStop(), send(signal.SIGHUP, 10)], plugins=plugins) == 128 + signal.SIGHUP
    assert (tmp_path / "called").read_text() == "requeue 77 step-3.ckpt\n"
    requeued = fit(tmp_path, [GracefulStop()], plugins=plugins, **RUN)  # Lightning finds its own file.
    assert len(requeued.lightning_module.losses) == 20 and same_weights(requeued, unbroken)
    assert not list(tmp_path.glob("hpc_ckpt_*"))  # The next job must not take it for its own.


def test_a_folder_that_is_moved_stops_the_run_and_loses_nothing(tmp_path):
    old, new, store = tmp_path / "old", tmp_path / "new", tmp_path / "store"

    def used(folder):
        return [RunCheckpoint(folder, every_n_steps=2, keep_last=1, mirror=str(store)), GracefulStop()]

    def move(_):
        while not (store / ".lineage.json").exists() or (old / ".mirroring").exists():
            time.sleep(0.01)
        old.rename(new)

    with pytest.raises(RunError, match=r"old was moved or deleted.* after step 3. Saved .*old/checkpoints/step-3.ckpt"):
        fit(tmp_path, [*used(old), At(10, move)], **RUN)
    assert saved(new) == saved(store) == ["step-2.ckpt"]
    resumed = fit(tmp_path, used(new), ckpt_path=old / "checkpoints/step-3.ckpt", **RUN)
    assert len(resumed.lightning_module.losses) == 20 and same_weights(resumed, fit(tmp_path, [], **RUN))
    assert saved(store) == ["best.ckpt", "step-8.ckpt"]
