"""Whole programs, as a user starts them: Lightning's launcher and torchrun."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

from ..conftest import ROOT
from .ranks import free_port
from .test_commands import assert_same_losses, losses, one_process, tiny_fit  # noqa: F401

pytestmark = pytest.mark.slow

# Two ranks that wait, as under NCCL, in a way that a peer's death does not interrupt.
STUCK = """
import os, time
from pytorch_lightning.plugins.environments import LightningEnvironment
from lm_modules.strategies import launcher

def wait():
    open("ready-" + os.environ["LOCAL_RANK"], "w").close()
    time.sleep(600)

launcher._GRACE = 0.5
launcher.Launcher(LightningEnvironment(), 2, 1).launch(wait)
"""

# The main thread keeps the GIL until it exits, as it may on a busy machine, while Gloo waits to free a tensor.
LATE_GLOO = """
import os, sys, time
import torch, torch.distributed as dist
from lm_modules.callbacks import GracefulStop

os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
sys.setswitchinterval(100)
dist.all_gather([torch.empty(2**24)], torch.ones(2**24), async_op=True)
end = time.monotonic() + 1
while time.monotonic() < end:
    pass
sys.exit(143)
"""


@contextmanager
def started(*arguments, cwd):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, *arguments], cwd=cwd, env=environment, start_new_session=True, **pipes
    ) as run:
        try:
            yield run
        finally:
            with suppress(ProcessLookupError):
                os.killpg(run.pid, signal.SIGKILL)


def wait_for(path, process):
    deadline = time.monotonic() + 240
    while not path.exists():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.1)


def other_rank(process):
    (rank,) = (child for child in psutil.Process(process.pid).children() if child.cmdline()[1:] == process.args[1:])
    return rank


@contextmanager
def endless_run(folder, strategy):
    argv = tiny_fit(folder, strategy, "--trainer.max_steps", "1000000")
    with started(str(ROOT / "cli.py"), *argv, cwd=folder) as process:
        wait_for(folder / "checkpoints" / "best.ckpt", process)
        yield process


def test_sigterm_to_the_first_process_stops_every_rank_cleanly(tmp_path):
    with endless_run(tmp_path, "zero3") as process:
        process.terminate()
        out, err = process.communicate(timeout=120)  # The pipes close when every rank has gone.
    assert process.returncode == 143 and out.count("Parameters") == 1, err
    last = max(losses(tmp_path))
    assert (out + err).count(f"Stopped by SIGTERM after step {last}") == 1 and len(err.strip().splitlines()) <= 1
    assert (tmp_path / "checkpoints" / f"step-{last}.ckpt" / "weights.ckpt").is_file()


def test_a_late_gloo_thread_does_not_abort_the_exit(tmp_path):
    (tmp_path / "late.py").write_text(LATE_GLOO)
    with started(str(tmp_path / "late.py"), cwd=tmp_path) as process:
        _, err = process.communicate(timeout=120)
    assert process.returncode == 143, err


def test_a_killed_rank_ends_the_run_with_one_message(tmp_path):
    with endless_run(tmp_path, "fsdp") as process:
        other_rank(process).kill()
        _, err = process.communicate(timeout=120)
    assert process.returncode == 1 and "Rank 1 of this node was killed" in err and "Traceback" not in err


@pytest.mark.parametrize("victim", [0, 1])
def test_a_death_ends_a_rank_that_cannot_notice_it(tmp_path, victim):
    (tmp_path / "stuck.py").write_text(STUCK)
    with started(str(tmp_path / "stuck.py"), cwd=tmp_path) as process:
        wait_for(tmp_path / "ready-1", process)
        (other_rank(process) if victim else process).kill()
        process.communicate(timeout=60)
    assert process.returncode == (1 if victim else -signal.SIGKILL)


def test_two_torchrun_nodes_train_one_model(tmp_path, one_process):  # noqa: F811
    torchrun = (
        f"-m torch.distributed.run --nnodes 2 --nproc-per-node 1 --master-addr 127.0.0.1 --master-port {free_port()}"
    )
    fit = [str(ROOT / "cli.py"), *tiny_fit(tmp_path / "run", "fsdp")]
    with (
        started(*torchrun.split(), "--node-rank", "0", *fit, cwd=tmp_path) as first,
        started(*torchrun.split(), "--node-rank", "1", *fit, cwd=tmp_path) as second,
    ):
        (out, err), silent = first.communicate(timeout=300), second.communicate(timeout=60)
    assert (first.returncode, second.returncode, err, silent) == (0, 0, "", ("", ""))
    assert "FSDP on 2 CPU processes over 2 nodes" in out
    assert_same_losses(tmp_path / "run", one_process)
