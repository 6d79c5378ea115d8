"""GracefulStop and DivergenceGuard."""

import math
import os
import signal
from functools import partial

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins import MixedPrecision
from pytorch_lightning.plugins.environments import SLURMEnvironment

from lm_modules.callbacks import DivergenceGuard, EpochCheckpoint, FileLog, GracefulStop, RunCheckpoint
from lm_modules.callbacks.errors import RunError

from .strangers import At, Regressor, TwoOptimizers, column, fit, points, same_weights, saved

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


def spoil_weights(batch):
    return At(batch, lambda trainer: trainer.lightning_module.net[3].bias.data.fill_(math.nan))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*.*") if path.is_file()}


@pytest.mark.parametrize(("log_every", "save_every"), [(3, 6), (1000, 6), (1000, 3)])
def test_a_nan_loss_ends_the_run_and_replaces_no_checkpoint(tmp_path, log_every, save_every):
    before = {}
    saver = RunCheckpoint(every_n_steps=save_every, keep_last=1)
    used = [saver, EpochCheckpoint(), DivergenceGuard(), At(8, lambda _: before.update(contents(tmp_path)))]
    with pytest.raises(RunError, match=r"loss became nan at step 8\. The last good checkpoint is .*step-6\.ckpt"):
        fit(tmp_path, [*used, spoil_weights(8)], val=points, max_steps=20, log_every_n_steps=log_every)
    assert contents(tmp_path) == before


def test_the_guard_works_alone_and_names_the_update(tmp_path):
    with pytest.raises(RunError, match="nan at step 3. No checkpoint was saved"):
        fit(tmp_path, [DivergenceGuard(), spoil_weights(10)], log_every_n_steps=50, **RUN)


def test_the_guard_finds_bad_weights_where_no_loss_is_returned(tmp_path):
    with pytest.raises(RunError, match="weights are not finite after step 4"):
        fit(tmp_path, [DivergenceGuard(), spoil_weights(3)], TwoOptimizers, max_epochs=2, log_every_n_steps=2)


def test_a_bad_gradient_is_caught_before_the_projects_own_checkpoint(tmp_path):
    overflow = At(5, lambda trainer: trainer.lightning_module.net[3].bias.register_hook(lambda grad: grad * math.inf))
    theirs = pl.callbacks.ModelCheckpoint(tmp_path / "checkpoints", "{step}", every_n_train_steps=1)
    with pytest.raises(RunError, match=r"weights are not finite after step 5\. .*step=4\.ckpt"):
        fit(tmp_path, [theirs, DivergenceGuard(), overflow], max_steps=9, enable_checkpointing=True)
    assert saved(tmp_path) == ["step=4.ckpt"]


def test_without_the_guard_bad_weights_still_replace_nothing(tmp_path):
    with pytest.warns(UserWarning, match="keeps its earlier checkpoints"):
        fit(tmp_path, [RunCheckpoint(every_n_steps=1, keep_last=1), spoil_weights(3)], max_steps=4)
    assert saved(tmp_path) == ["step-2.ckpt"]


def test_updates_that_fp16_skips_do_not_end_the_run(tmp_path):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22)
    used = [DivergenceGuard(), RunCheckpoint(every_n_steps=1)]
    trainer = fit(tmp_path, used, max_steps=12, plugins=[MixedPrecision("16-mixed", "cpu", scaler)])
    taken = next(iter(trainer.optimizers[0].state.values()))["step"]
    assert 0 < taken < 10 and saved(tmp_path) == ["step-11.ckpt", "step-12.ckpt"]
